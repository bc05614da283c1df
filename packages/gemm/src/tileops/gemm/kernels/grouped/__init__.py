"""The offsets of a grouped GEMM, and the gradient of its weights. Its forward pass is in `swap_ab`."""
