"""The file names and typed records of a workspace."""
