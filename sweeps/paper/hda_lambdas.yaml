# The λs of the GPU-sized model, selected without target labels.
extends: ../../jobs/paper/hda.yaml
hda:
  checks: 10
sweep:
  trials: 64
  random_trials: 10
  space:
    hda.lambda_f: {low: 0.01, high: 10, log: true}
    hda.lambda_s: {low: 0.01, high: 10, log: true}
    hda.lambda_u: {low: 0.01, high: 10, log: true}
resources:
  train: {minutes: 240}
