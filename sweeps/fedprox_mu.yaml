# Search FedProx's μ. Each trial runs all its clients in one process.
extends: ../jobs/federated.yaml
federated:
  pso: {fit: none}
sweep:
  trials: 8
  select: validation
  space:
    federated.mu: {low: 1e-4, high: 1, log: true}
