# Table 10: each component removed in turn.
extends: fedemonet.yaml
grid:
  variants:
    FedEmoNet:
    without PSO: {federated.pso.fit: none}
    without CNN: {federated.model.cnn: false}
    without phase space: {federated.model.tcn: false}
    without handcrafted: {federated.model.dense: false}
    without fusion: {federated.model.fusion: false}
    without Transformer: {federated.model.transformer: false}
    mean pooling only: {federated.model.multi_pool: false}
    without augmentation: {federated.augment: 0}
    FedAvg: {federated.algorithm: fedavg}
  seeds: [0, 1, 2]
