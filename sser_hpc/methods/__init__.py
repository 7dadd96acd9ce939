"""A directory for each family of methods, with its definitions, its config section and its training code."""
