# The Pareto front of ε against validation UAR at the paper's size.
extends: ../../jobs/paper/fedemonet.yaml
data:
  target: null
  public: crema-d
privacy:
  unit: utterance
sweep:
  trials: 16
  select: validation
  space:
    privacy.noise_multiplier: {low: 1, high: 30, log: true}
    privacy.clip_norm: {low: 0.1, high: 5, log: true}
resources:
  train: {minutes: 480, memory_gb: 12}
