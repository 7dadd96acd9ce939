"""Audio decoding, feature extraction, and the HDF5 feature cache."""
