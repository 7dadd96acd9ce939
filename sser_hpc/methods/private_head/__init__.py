"""A nearest-mean classifier from clients' noised sums."""
