# HDA sized for a GPU, on the paper's ablation task. The paper gives no sizes, so these are ours.
method: hda
data:
  source: [enterface]
  target: emodb
  closed_set: true
hda:
  window_segments: 32
  frame_width: 64
  segment_width: 256
  utterance_width: 256
  depth: 4
  heads: 4
  dropout: 0.1
  steps: 4000
  learning_rate: 5e-4
resources:
  train: {memory_gb: 12}
