# Figure 12: increasing fractions of the training clips.
extends: fedemonet.yaml
grid:
  variants:
    20%: {data.train_fraction: 0.2}
    40%: {data.train_fraction: 0.4}
    60%: {data.train_fraction: 0.6}
    80%: {data.train_fraction: 0.8}
    100%:
  seeds: [0, 1, 2]
