"""Predictions for the speech segments of long recordings, and their CSV, Audacity and HTML files."""
