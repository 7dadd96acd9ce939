# A first model for your own recordings: a linear classifier on Whisper-small, which is downloaded once (1 GB).
# It trains on four fifths of the speakers and scores the rest. To score them all in turn: data.folds=5 grid.folds=all
method: probe
data:
  source: [mine.csv]
  validation: 0
