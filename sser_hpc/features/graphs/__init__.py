"""Trimming and feature extraction as parts of an exported graph. Tests compare each with the code that it mirrors."""
