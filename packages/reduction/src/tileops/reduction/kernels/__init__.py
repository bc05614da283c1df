"""The kernels, in a folder for each algorithm."""
