"""The kernels, one schedule a file."""
