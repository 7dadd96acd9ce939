"""Building ONNX graphs. This package needs the `export` extra, so other modules import it only for annotations."""
