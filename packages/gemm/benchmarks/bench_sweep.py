"""A search for cliffs: random sizes, and both sides of each threshold, against cuBLAS and cuBLASLt."""

from functools import partial

import pytest
import torch

from tileops import bench, gemm
from tileops.bench.sweep import SECONDS, Size, sweep


def product(layout, m, n, k):
    layouts = {"trans_a": layout[0] == "t", "trans_b": layout[1] == "t"}
    return bench.Case(gemm.GemmFwdOp, {"M": m, "N": n, "K": k, "T": torch.bfloat16, **layouts})


def batched(batch, m, n, k):
    return bench.Case(gemm.BmmFwdOp, {"B": batch, "M": m, "N": n, "K": k, "T": torch.bfloat16})


def products():
    """M has an alignment to keep only where it is the contiguous axis."""
    widths = {"n": Size(8, 65536, 8), "k": Size(8, 65536, 8)}
    for layout in ("nt", "nn", "tn", "tt"):
        axes = {"layout": [layout], "m": Size(1, 32768, 8 if layout[0] == "t" else 1), **widths}
        yield from sweep(layout, product, axes, 40)


def batches():
    axes = {"batch": Size(1, 1024), "m": Size(1, 4096), "n": Size(8, 4096, 8), "k": Size(8, 8192, 8)}
    return sweep("bmm", batched, axes, 40)


def through(library, function, *inputs):
    before = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library(library)
    try:
        return function(*inputs)
    finally:
        torch.backends.cuda.preferred_blas_library(before)


@pytest.mark.survey(cases=lambda: [*products(), *batches()])
def test_sweep(case):
    peers = {f"torch-{name}": partial(through, name, case.reference) for name in ("cublas", "cublaslt")}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, seconds=SECONDS)
