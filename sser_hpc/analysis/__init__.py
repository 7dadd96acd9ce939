"""Analyses of a finished run: statistics of its scores, explanations of its model, and privacy audits."""
