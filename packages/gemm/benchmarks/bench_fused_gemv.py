"""The fused GEMVs against the family's GEMMs, between torch's kernels for the norm, quantization and gate."""

import pytest
import torch
from torch.nn import functional

from tileops import bench, gemm


def normalized(x, norm_weight):
    return x if norm_weight is None else functional.rms_norm(x, x.shape[1:], norm_weight, 1e-6)


def half_peer(case):
    def peer(x, weight, _bias, norm_weight, _x_residual, residual, weight2, _bias2, weight3, _bias3):
        x = normalized(x, norm_weight)
        if weight3 is not None:
            return gemm.qkv_linear(x, weight, weight2, weight3)
        return [
            gemm.linear(x, weight, residual=residual)
            if weight2 is None
            else gemm.gated_linear(x, weight, weight2)
        ]

    return peer


def quantized(x, norm_weight, group_size):
    groups = normalized(x.float(), None if norm_weight is None else norm_weight.float()).view(
        1, -1, group_size
    )
    scale = groups.abs().amax(2) * (1 / 448)
    return (groups / scale[..., None]).to(torch.float8_e4m3fn).flatten(1), scale


def finish(case):
    """Return a function from the layers' outputs and the residual to a list of the results."""
    gated = case.compiled(lambda gate, up: functional.silu(gate) * up)

    def of(outputs, residual):
        if case.arguments["activation"]:
            return [gated(*(outputs if len(outputs) == 2 else outputs[0].chunk(2, 1)))]
        return outputs if residual is None else [outputs[0] + residual]

    return of


def fp8_peer(case):
    per = case.arguments["per"]
    before = case.compiled(quantized)
    after = finish(case)

    def peer(x, weight, weight_scale, _bias, norm_weight, _x_residual, residual):
        values, scale = before(x, norm_weight, 128 if per == "block" else x.shape[1])
        return after([gemm.fp8_linear(values, weight, scale, weight_scale, per=per)], residual)

    return peer


def int4_peer(case):
    after = finish(case)

    def peer(x, packed, factors, _bias, norm_weight, _x_residual, residual, *further):
        x = normalized(x, norm_weight)
        layers = (packed, factors), further[:2], further[3:5]
        return after([gemm.int4_linear(x, *layer) for layer in layers if layer[0] is not None], residual)

    return peer


def alike(parts, ours):
    """A peer leaves the outputs of separate weights apart."""
    assert (torch.cat(list(parts), 1).float() - ours[0]).norm() <= 0.02 * ours[0].float().norm()


PEERS = {
    gemm.FusedGemvFwdOp: half_peer,
    gemm.FusedGemvFP8FwdOp: fp8_peer,
    gemm.FusedGemvW4A16FwdOp: int4_peer,
}
CASES = [
    *bench.cases(gemm.FusedGemvFwdOp),
    *bench.cases(gemm.FusedGemvFP8FwdOp),
    *bench.cases(gemm.FusedGemvW4A16FwdOp),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_fused_gemv(case):
    peers = {"tileops-unfused": PEERS[case.op_type](case)}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, check_peer=alike)
