# The Pareto front of ε against validation UAR. results.json also states the sweep's total ε.
extends: ../jobs/federated_private.yaml
privacy:
  epsilon: null
sweep:
  trials: 8
  select: validation
  space:
    privacy.noise_multiplier: {low: 1, high: 16, log: true}
