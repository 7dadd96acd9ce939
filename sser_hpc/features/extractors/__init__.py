"""A module for each `features.set`, and the registry that lists them. Importing them loads no numerical library."""
