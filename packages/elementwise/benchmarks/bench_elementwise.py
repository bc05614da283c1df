"""The family against torch's own kernels, torch.compile, and Liger where it has the op."""

import pytest
import torch

from tileops import bench, elementwise


def liger_peers(case):
    """Liger takes gate and up as two tensors, and its GELU is the tanh form."""
    name = {
        (elementwise.SiLUAndMulFwdOp, None): "liger_swiglu",
        (elementwise.SwiGLUFwdOp, None): "liger_swiglu",
        (elementwise.GELUAndMulFwdOp, "tanh"): "liger_geglu",
    }.get((case.op_type, case.arguments.get("approximate")))
    if name is None:
        return {}
    function = getattr(pytest.importorskip("liger_kernel.transformers.functional"), name)
    return {
        "liger": function if case.op_type is elementwise.SwiGLUFwdOp else lambda x: function(*x.chunk(2, -1))
    }


CASES = [
    *bench.cases(elementwise.SiLUAndMulFwdOp),
    *bench.cases(elementwise.GELUAndMulFwdOp),
    *bench.cases(elementwise.SiLUAndMulBwdOp),
    *bench.cases(elementwise.GELUAndMulBwdOp),
    *bench.cases(elementwise.SwiGLUFwdOp),
    *bench.cases(elementwise.SwiGLUBwdOp),
    *bench.cases(elementwise.ReluFwdOp),
    *bench.cases(elementwise.GeluFwdOp),
    *bench.cases(elementwise.SiluFwdOp),
    *bench.cases(elementwise.SigmoidFwdOp),
    *bench.cases(elementwise.TanhFwdOp),
    *bench.cases(elementwise.LeakyReluFwdOp),
    *bench.cases(elementwise.EluFwdOp),
    *bench.cases(elementwise.SeluFwdOp),
    *bench.cases(elementwise.SoftplusFwdOp),
    *bench.cases(elementwise.MishFwdOp),
    *bench.cases(elementwise.HardswishFwdOp),
    *bench.cases(elementwise.HardsigmoidFwdOp),
    *bench.cases(elementwise.HardtanhFwdOp),
    *bench.cases(elementwise.ExpFwdOp),
    *bench.cases(elementwise.Expm1FwdOp),
    *bench.cases(elementwise.LogFwdOp),
    *bench.cases(elementwise.Log1pFwdOp),
    *bench.cases(elementwise.SqrtFwdOp),
    *bench.cases(elementwise.RsqrtFwdOp),
    *bench.cases(elementwise.ReciprocalFwdOp),
    *bench.cases(elementwise.AbsFwdOp),
    *bench.cases(elementwise.NegFwdOp),
    *bench.cases(elementwise.SignFwdOp),
    *bench.cases(elementwise.SinFwdOp),
    *bench.cases(elementwise.CosFwdOp),
    *bench.cases(elementwise.ErfFwdOp),
    *bench.cases(elementwise.FloorFwdOp),
    *bench.cases(elementwise.CeilFwdOp),
    *bench.cases(elementwise.RoundFwdOp),
    *bench.cases(elementwise.TruncFwdOp),
    *bench.cases(elementwise.IsnanFwdOp),
    *bench.cases(elementwise.IsinfFwdOp),
    *bench.cases(elementwise.IsfiniteFwdOp),
    *bench.cases(elementwise.NanToNumFwdOp),
    *bench.cases(elementwise.LogicalNotFwdOp),
    *bench.cases(elementwise.BitwiseNotFwdOp),
    *bench.cases(elementwise.AddFwdOp),
    *bench.cases(elementwise.SubFwdOp),
    *bench.cases(elementwise.MulFwdOp),
    *bench.cases(elementwise.DivFwdOp),
    *bench.cases(elementwise.PowFwdOp),
    *bench.cases(elementwise.RemainderFwdOp),
    *bench.cases(elementwise.FloorDivideFwdOp),
    *bench.cases(elementwise.MaximumFwdOp),
    *bench.cases(elementwise.MinimumFwdOp),
    *bench.cases(elementwise.EqFwdOp),
    *bench.cases(elementwise.NeFwdOp),
    *bench.cases(elementwise.LtFwdOp),
    *bench.cases(elementwise.LeFwdOp),
    *bench.cases(elementwise.GtFwdOp),
    *bench.cases(elementwise.GeFwdOp),
    *bench.cases(elementwise.LogicalAndFwdOp),
    *bench.cases(elementwise.LogicalOrFwdOp),
    *bench.cases(elementwise.LogicalXorFwdOp),
    *bench.cases(elementwise.BitwiseAndFwdOp),
    *bench.cases(elementwise.BitwiseOrFwdOp),
    *bench.cases(elementwise.BitwiseXorFwdOp),
    *bench.cases(elementwise.WhereFwdOp),
    *bench.cases(elementwise.ClampFwdOp),
    *bench.cases(elementwise.LerpFwdOp),
    *bench.cases(elementwise.MaskedFillFwdOp),
    *bench.cases(elementwise.MaskedFillTensorFwdOp),
    *bench.cases(elementwise.PReLUFwdOp),
    *bench.cases(elementwise.PointwiseBwdOp),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_elementwise(case):
    peers = {"torch": case.reference, "torch.compile": case.compiled(), **liger_peers(case)}
    if case.arguments.get("formula") == "gelu":  # The reference upcasts first.
        peers["torch"] = lambda grad_y, a, b, c: torch.ops.aten.gelu_backward(grad_y, a)
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)


@pytest.mark.parametrize("case", bench.cases(elementwise.DropoutFwdOp), ids=str)
def test_dropout(case):
    def dropout(x, seed):
        return torch.nn.functional.dropout(x, **case.arguments)

    def drops_as_many(theirs, ours):
        assert (theirs == 0).float().mean().item() == pytest.approx(
            (ours == 0).float().mean().item(), abs=0.01
        )

    peers = {"torch": dropout, "torch.compile": case.compiled(dropout)}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, check_peer=drops_as_many)
