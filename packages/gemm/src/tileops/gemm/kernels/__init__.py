"""The kernels of the gemm family, one schedule a file."""
