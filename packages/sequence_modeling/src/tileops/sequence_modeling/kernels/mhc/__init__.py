"""The kernels of hyper-connections."""
