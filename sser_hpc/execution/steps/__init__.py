"""One module for each kind of step, and the registry that workers dispatch through."""
