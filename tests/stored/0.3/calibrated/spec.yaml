name: calibrated
method: source_only
seed: 0
data:
  root: null
  source:
  - mine.csv
  target: null
  public: null
  columns: {}
  audio_root: null
  speaker_pattern: null
  labels: null
  class_set: common
  merge: {}
  votes: distribution
  dimensions: null
  metric: null
  closed_set: false
  validation: 0.15
  test: null
  test_with_target: false
  official_split: null
  folds: null
  fold_column: null
  fold: 0
  validation_folds: null
  validation_fold: 0
  split_seed: 0
  train_fraction: 1.0
  leaky: false
  distinct_speakers: false
  synthetic:
    seed: 0
    speakers: 8
    takes: 4
features:
  set: logmel
  mel_bands: 8
  delay: 13
  encoder:
    model: openai/whisper-small
    revision: null
    layers: null
    output: pooled
    frozen_layers: null
    precision: auto
  plugin:
    extractor: null
    output: vector
    options: {}
  trim_db: 35.0
hda:
  steps: 800
  batch_size: 32
  learning_rate: 0.002
  weight_decay: 0.05
  label_smoothing: 0.1
  ramp: 0.3
  checks: 5
  dropout: 0.0
  lambda_f: 0.3
  lambda_s: 0.3
  lambda_u: 1.0
  clip_centring: 0.8
  scaling: corpus
  segment_frames: 8
  window_segments: 12
  frame_width: 32
  segment_width: 64
  utterance_width: 64
  depth: 1
  heads: 2
  augment: 0.5
federated:
  algorithm: fedprox
  mu: 0.01
  clients: 5
  partition: auto
  client_column: null
  sites: null
  local_site: null
  alpha: 0.5
  rounds: 30
  client_fraction: 1.0
  secure_aggregation: false
  compression_bits: null
  local_epochs: 5
  batch_size: 16
  nominal_client_size: 256
  learning_rate: 0.0001
  weight_decay: 0.0001
  label_smoothing: 0.1
  augment: 0
  degraded_copies: 0
  trainable: all
  scaling: auto
  pso:
    fit: auto
    particles: 20
    iterations: 50
    folds: 5
  model:
    size: paper
    frames: 256
    clip_centring: 0.0
    cnn: true
    tcn: true
    dense: true
    fusion: true
    transformer: true
    multi_pool: true
    adapter: false
  pretraining:
    epochs: 0
    batch_size: 16
    learning_rate: 0.002
    label_smoothing: 0.3
probe:
  scaling: auto
  class_aware_scaling: true
  penalty: 1.0
  deviation_weight: 1.0
  copies: 0
  invariance_fraction: 0.0
  discriminant: false
  vote_exponent: 2.0
  components: 64
self_training:
  rounds: 30
  balance: 0.0
  relative_penalty: 1.0
  on_drift: revert
subspace:
  weight: 0.1
  sparsity: 0.001
  rounds: 10
network:
  steps: 40
  batch_size: 64
  learning_rate: 0.001
  weight_decay: 0.05
  label_smoothing: 0.1
  ramp: 0.3
  checks: 3
  dropout: 0.3
  scaling: auto
  class_aware_scaling: false
  window: null
  width: 4
  weight: null
finetune:
  steps: 100
  batch_size: 16
  learning_rate: null
  weight_decay: 0.05
  label_smoothing: 0.1
  ramp: 0.3
  checks: 2
  dropout: 0.1
  weights: lora
  rank: 16
  crop: 0.5
  max_seconds: 10.0
  augmentation: none
  augmented_fraction: 0.5
  copies: 2
  loss: null
  loss_weight: null
  keep: auto
  refit: true
private_head:
  components: 32
  discriminant_share: 0.5
  centring_share: 0.2
  deviation_weight: 0.5
plugins:
  model: null
  loss: null
  loss_needs_target: true
  aggregator: null
  options: {}
privacy: null
sweep: null
grid:
  variants: {}
  pairs: []
  folds: []
  seeds:
  - 0
  - 1
ensemble:
  trials: 3
report:
  figures: false
  arousal: usual
  by: null
  baseline: null
explain: null
audit: null
resources:
  extract:
    cpus: 1
    gpus: 0
    memory_gb: null
    minutes: 10
    shard_mb: 16.0
  train:
    cpus: 2
    gpus: 1
    memory_gb: 6.0
    minutes: 60
    stack_size: null
    cuda_graphs: true
    runs_per_gpu: 1
    parallel: null
    runs_per_task: 1
    clients_per_task: 1
    tasks: 1
    nodes: 1
    max_gpus: null
  stall_minutes: 10.0
