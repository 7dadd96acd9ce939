# Table 2: each level of adaptation removed in turn.
extends: hda.yaml
grid:
  variants:
    backbone: {hda.lambda_f: 0, hda.lambda_s: 0, hda.lambda_u: 0}
    without FDA: {hda.lambda_f: 0}
    without SDA: {hda.lambda_s: 0}
    without UDA: {hda.lambda_u: 0}
    HDA:
  seeds: [0, 1, 2]
