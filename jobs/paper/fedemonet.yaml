# The main run: five clients on EmoDB and RAVDESS, then zero-shot CREMA-D. All three corpora are open.
# The defaults are the paper's sizes, rounds and epochs. Privacy is in fedemonet_privacy.yaml.
method: federated
data:
  source: [emodb, ravdess]
  target: crema-d
federated:
  augment: 2
resources:
  train: {minutes: 120}
