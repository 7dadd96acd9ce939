# A diagnostic: the increase in scores when training and test clips share speakers.
extends: fedemonet.yaml
grid:
  variants:
    unseen speakers:
    leaky: {data.leaky: true}
  seeds: [0, 1, 2]
