# The search of hda_lambdas.yaml on RAVDESS → EmoDB.
extends: hda_lambdas.yaml
data:
  source: [ravdess]
