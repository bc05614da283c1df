"""The kernels of Engram."""
