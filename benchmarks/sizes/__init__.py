"""Each feature through the command line and the Python API, at one size and at ten times that size."""
