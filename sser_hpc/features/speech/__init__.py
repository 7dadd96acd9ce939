"""Detecting speech in a clip, and finding its segments in a long recording. Nothing here imports torch."""
