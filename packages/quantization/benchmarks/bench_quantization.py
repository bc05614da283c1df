"""The family against torch, and against torch.compile, which may round a value the other way."""

import pytest

from tileops import bench, quantization

CASES = [
    *bench.cases(quantization.QuantizeFwdOp),
    *bench.cases(quantization.DequantizeFwdOp),
    *bench.cases(quantization.FusedAddRMSNormQuantizeFwdOp),
    *bench.cases(quantization.SiLUAndMulQuantizeFwdOp),
    *bench.cases(quantization.SmoothQuantFwdOp),
    *bench.cases(quantization.QuantizeInt4FwdOp),
    *bench.cases(quantization.DequantizeInt4FwdOp),
]


def similar(result, ours):
    for one, other in zip(*(r if isinstance(r, tuple) else (r,) for r in (result, ours)), strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        if one.is_floating_point():
            assert (one.float() - other.float()).norm() <= 0.02 * other.float().norm()
        else:
            assert (one != other).sum() <= 0.2 * one.numel()  # A word has eight int4 values.


@pytest.mark.parametrize("case", CASES, ids=str)
def test_quantization(case):
    peers = {"torch": case.reference, "torch.compile": case.compiled()}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, check_peer=similar)
