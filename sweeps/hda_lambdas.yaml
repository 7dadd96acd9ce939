# Search HDA's three λs, without target labels. For real speech: data.root=DIR 'data.source=[ravdess]' data.target=emodb
extends: ../jobs/hda.yaml
hda:
  steps: 400
  checks: 3  # the first comes just after the λ ramp, when ASHA may prune
sweep:
  trials: 10
  space:
    hda.lambda_f: {low: 0.03, high: 3, log: true}
    hda.lambda_s: {low: 0.03, high: 3, log: true}
    hda.lambda_u: {low: 0.03, high: 3, log: true}
