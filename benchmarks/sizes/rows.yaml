# In a row, $name is one of these fragments, and {w.name} is an attribute of `Workspace`.
fragments:
  wide: features.set=plugin features.plugin.extractor=benchmarks.sizes.wide_vectors:WideVectors
  pair: data.source={w.inputs.source} data.target={w.inputs.target}
  probe: launch jobs/own_recordings.yaml data.source={w.inputs.source}
  network: >-
    launch jobs/own_recordings.yaml data.source={w.inputs.public} features.set=logmel method=source_only network.steps=3
  federation: >-
    data.source={w.inputs.subset} data.target=null federated.rounds=2 federated.local_epochs=1 federated.degraded_copies=0
    federated.model.frames=32 federated.pso.fit=none
  clients: federated.clients={w.client_count} federated.partition=speaker data.validation=0
  private: data.public={w.inputs.public} privacy.epsilon=3
  dp_sgd: federated.nominal_client_size={w.client_size} federated.batch_size=8 federated.clients=2
  model: sser_hpc.load("{w.experiments[logmel]}")
  grid: sser_hpc.load_experiment("grid", output_directory="{w.output_directory}")
  out: --out={w.output_directory}

# name: [the smaller size, the command's arguments, the equivalent Python statement, the rows whose output it reads]
# A `launch` also runs through the API, as an experiment with the row's name.
rows:
  check-manifest: [60 clips, "corpus check {w.inputs.subset}"]
  check-annotators: [60 clips, "corpus check {w.inputs.annotators}"]
  check-stereo: [60 clips, "corpus check {w.inputs.stereo}"]
  check-mp3-spans: [60 clips, "corpus check {w.inputs.spans}"]
  check-nemo: [60 clips, "corpus check {w.inputs.nemo}"]
  check-audformat: [60 clips, "corpus check {w.inputs.audformat}"]
  check-audiofolder: [60 clips, "corpus check {w.inputs.audiofolder}"]
  check-class-directories: [60 clips, "corpus check {w.inputs.class_directories}"]
  check-iemocap: [60 clips, "corpus check {w.inputs.iemocap}"]
  check-meld: [60 clips, "corpus check {w.inputs.meld}"]
  check-emobox: [60 clips, "corpus check {w.inputs.emobox}"]
  plan-msp-podcast:
    - 2000 rows
    - launch jobs/protocols/msp_podcast.yaml data.source={w.inputs.msp_podcast} features.set=logmel --dry-run

  plugin-features: [480 clips, launch jobs/extract.yaml $pair $wide]
  cached-clips: [60 clips, "launch jobs/extract.yaml data.source={w.inputs.subset} data.target=null $wide", null, plugin-features]
  logmel: [240 clips, $probe features.set=logmel]
  probe: [480 clips, $probe $pair $wide, null, plugin-features]
  votes: [240 clips, "$probe data.source={w.inputs.votes} $wide", null, plugin-features]
  dimensions: [240 clips, "$probe $wide data.dimensions=[arousal,valence]", null, plugin-features]
  feature-sets: [240 clips, $probe $wide features.extra.mel.set=logmel, null, plugin-features logmel]
  safe-adaptation: [480 clips, launch jobs/best_cross_corpus.yaml $pair $wide grid=null, null, plugin-features]
  subspace:
    - 480 clips
    - >-
      $probe $pair $wide 'grid.variants={a: {method: jdar}, b: {method: dosl_style}, c: {method: jiasl_style}}'
    - null
    - plugin-features
  neural-baselines:
    - 480 clips
    - >-
      $probe $pair $wide method=dann network.steps=10
      'grid.variants={a: null, b: {method: cdan}, c: {method: didan_style}, d: {method: dttrn_style}}'
    - null
    - plugin-features
  private-speakers: [10 speakers, $probe $wide $private method=private_head privacy.unit=speaker data.test=0, null, plugin-features]
  finetune:
    - 60 clips
    - >-
      launch jobs/finetune.yaml data.source={w.inputs.subset} features.encoder.model=openai/whisper-tiny
      features.encoder.layers=[1,2] finetune.steps=4 finetune.batch_size=4

  federated: [60 clips, launch jobs/federated.yaml $federation]
  sites: [2 sites, launch jobs/federated.yaml $federation federated.client_column=site, null, federated]
  secure-aggregation: [5 clients, launch jobs/federated.yaml $federation $clients federated.secure_aggregation=true, null, federated]
  compression:
    - 5 clients
    - launch jobs/federated.yaml $federation $clients federated.compression_bits=4 federated.client_fraction=0.6
    - null
    - federated
  speaker-dp-sgd:
    - 10 speakers
    - launch jobs/federated.yaml $federation $private $dp_sgd privacy.unit=speaker data.test=0 data.validation=0
    - null
    - federated
  inversion-audit:
    - 1 clips
    - >-
      launch jobs/inversion_audit.yaml $federation $private $dp_sgd audit.inversion.steps=10
      audit.inversion.clips={w.inputs.scale}
    - null
    - federated

  grid: [12 runs, "$network data.target={w.inputs.fixed_target} grid.variants={w.variants} grid.seeds=[0,1,2]"]
  ensemble: [2 members, "$network grid.seeds={w.member_seeds} ensemble={}"]
  repeated-sweep:
    - 6 seeds
    - "$network data.validation=0.2 sweep.trials=2 'sweep.space={network.width: [16, 32]}' sweep.seeds={w.repeat_seeds}"
  status: [12 runs, status grid $out, $grid.get_status(), grid]
  results: [12 runs, null, $grid.load_results().to_dataframe(), grid]
  logs: [12 runs, logs grid $out, null, grid]
  resume: [12 runs, resume grid --backend=local $out, null, grid]
  report-tables: [12 runs, report grid --no-figures $out, null, grid]
  report-runs: [12 runs, report grid $out, null, grid]
  report-clips: [480 clips, report probe $out, null, probe]
  list: [20 experiments, "list --out={w.copies}", 'sser_hpc.list_experiments("{w.copies}")', logmel]
  doctor: [20 experiments, "doctor --out={w.copies}", null, logmel]
  clean: [20 experiments, "clean --yes --out={w.copies}", null, logmel]

  # The speech check refuses a few generated clips, for which the command would exit with status 1.
  predict:
    - 240 clips
    - predict {w.experiments[logmel]} {w.inputs.source} --csv --allow-non-speech
    - $model.predict("{w.inputs.source}", require_speech=False)
    - logmel
  speech-check: [240 clips, null, '$model.predict("{w.inputs.source}")', logmel]
  predict-ensemble:
    - 2 members
    - predict {w.experiments[ensemble]} {w.inputs.public} --csv --allow-non-speech
    - sser_hpc.load("{w.experiments[ensemble]}").predict("{w.inputs.public}", require_speech=False)
    - ensemble
  embed: [240 clips, null, '$model.embed("{w.inputs.source}")', logmel]
  evaluate: [240 clips, "evaluate {w.experiments[probe]} {w.inputs.target} $out", null, probe]
  explain:
    - 6 clips
    - explain {w.experiments[federated]} {w.inputs.source} --clips={w.inputs.scale} --samples=400 --to={w.output_directory}/a.html $out
    - null
    - federated
  segments:
    - 60 s
    - predict {w.experiments[logmel]} {w.inputs.recording} --segments --to={w.output_directory}/timeline.html
    - $model.predict_segments("{w.inputs.recording}").write("{w.output_directory}/timeline.html")
    - logmel
  corpus-segment: [60 s, "corpus segment {w.inputs.recording} --to={w.inputs.directory}/segments.csv"]
  export:
    - 2 members
    - export {w.experiments[ensemble]} {w.output_directory}/model.onnx
    - sser_hpc.load("{w.experiments[ensemble]}").export("{w.output_directory}/model.onnx")
    - ensemble
