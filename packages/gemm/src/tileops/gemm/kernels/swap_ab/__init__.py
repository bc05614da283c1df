"""The persistent swap-AB GEMM, which serves FP8, int8 and int4 operands and grouped GEMMs."""
