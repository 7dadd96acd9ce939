"""Hierarchical distribution adaptation."""
