"""The kernels of the gemm family: a folder for each algorithm, and a file for each schedule."""
