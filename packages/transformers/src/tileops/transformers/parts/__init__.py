"""The modules that `patch` replaces. Each keeps its parameters, name and hooks, and gets a subclass."""
