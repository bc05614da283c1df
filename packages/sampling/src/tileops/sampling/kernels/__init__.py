"""The kernels, and the device code that they share."""
