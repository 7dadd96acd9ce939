"""The schema of specs and site profiles, and their loader."""
