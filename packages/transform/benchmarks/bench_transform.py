"""The transform against butterflies in torch, and against two small cuBLAS GEMMs."""

import pytest
import torch

from tileops import bench
from tileops.transform import HadamardTransformBwdOp, HadamardTransformFwdOp, reference

CASES = bench.cases(HadamardTransformFwdOp) + bench.cases(HadamardTransformBwdOp)


def as_two_gemms(case):
    """The matrix is the Kronecker product of two smaller ones."""
    width, dtype = case.binding.indices["N"], case.binding.indices["T"]
    inner = min(width, 128)
    left, right = (
        reference.hadamard_transform_fwd(torch.eye(size, dtype=dtype, device="cuda"), scale=scale)
        for size, scale in ((width // inner, 1.0), (inner, case.arguments["scale"]))
    )
    if width == inner:
        return lambda x: x @ right
    return lambda x: (left @ (x.unflatten(-1, (-1, inner)) @ right)).flatten(-2)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_hadamard_transform(case):
    peers = {"torch": case.reference, "compiled": case.compiled(), "cublas": as_two_gemms(case)}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)
