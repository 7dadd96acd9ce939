# Feature extraction only. Later experiments with the same feature settings read the cache.
method: extract
data:
  source: [synthetic-studio]
  target: synthetic-phone
