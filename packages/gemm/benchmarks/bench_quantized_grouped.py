"""The quantized and grouped GEMMs against torch's own: cuBLAS, CUTLASS and its int4 kernel.

A peer gets its weights and scales in the layout that it wants, made outside the timing.
"""

import pytest
import torch

from tileops import bench, gemm
from tileops.bench.peers import Filled, per_inputs
from tileops.gemm.reference import dequantize_mxfp4, dequantize_repacked


def fp8_peers(case):
    per = case.arguments["per"]

    @per_inputs
    def scales(weight, x_scale, weight_scale):
        if per in ("row", "tensor"):
            return x_scale, weight_scale.T if per == "row" else weight_scale
        return x_scale.T.contiguous().T, weight_scale.T if per == "block" else weight_scale.T.contiguous()

    def peer(x, weight, x_scale, weight_scale, bias):
        return torch._scaled_mm(
            x, weight.T, *scales(weight, x_scale, weight_scale), bias, None, torch.bfloat16
        )

    return {"scaled_mm": peer}


def int8_peers(case):
    def scaled(acc, x_scale, weight_scale, bias):
        y = acc * x_scale * weight_scale.T
        return (y if bias is None else y + bias).bfloat16()

    scaled = case.compiled(scaled)
    return {"int_mm": lambda x, weight, *rest: scaled(torch._int_mm(x, weight.T), *rest)}


def int4_peers(case):
    """Each set of inputs has the same values, so they are unpacked once."""
    x, packed, factors, _ = case.inputs()
    identity, plain = torch.eye(x.shape[1], dtype=x.dtype, device=x.device), torch.zeros_like(factors)
    plain[..., 0] = 1
    q, weight = (
        case.reference(identity, packed, plain).T.byte(),
        case.reference(identity, packed, factors).T,
    )
    theirs = torch._convert_weight_to_int4pack((q[:, ::2] << 4 | q[:, 1::2]).contiguous(), 8)
    scales, zeros = factors.unbind(2)
    shifted = torch.stack([scales, (8 - zeros) * scales], 2)
    own, dense = (
        per_inputs(lambda _: (theirs.clone(), shifted.clone())),
        per_inputs(lambda _: weight.clone(memory_format=torch.contiguous_format)),
    )

    def peer(x, packed, *_):
        words, factors = own(packed)
        return torch._weight_int4pack_mm(x, words, 128, factors)

    return {"int4pack_mm": peer, "tileops-bfloat16": lambda x, packed, *_: gemm.linear(x, dense(packed))}


def grouped_backward(grad, x, weight, offsets):
    return torch._grouped_mm(grad, weight, offsets), torch._grouped_mm(grad.T, x, offsets)


def with_scales_by_row(case):
    """Return the case with scales that do not change along K, since torch's grouped GEMM takes no others.

    The op reads and applies them by blocks all the same.
    """
    shapes = {name: case.binding.inputs[name].shape for name in ("x_scale", "weight_scale")}
    values = {index.name: case.binding.indices[index.name] for index in case.op_type.spec.forall}

    def contents():
        return {name: 0.01 + 0.09 * torch.rand(*shape[:-1], 1) for name, shape in shapes.items()}

    return Filled(case.op_type, values | case.arguments, contents, id=case.id, group=case.group)


def scaled_grouped_mm():
    @per_inputs
    def by_row(weight, x_scale, weight_scale):
        repeats = weight.shape[1] // weight_scale.shape[1]
        return x_scale[:, 0].clone(), weight_scale[..., 0].repeat_interleave(repeats, 1)

    def peer(x, weight, offsets, x_scale, weight_scale, bias=None):
        scales = by_row(weight, x_scale, weight_scale)
        return torch._scaled_grouped_mm(x, weight.mT, *scales, offsets, out_dtype=torch.bfloat16)

    return peer


def gated_fp8_peers(case):
    def gate_and_quantize(both):
        gate, up = both.float().unflatten(1, (2, -1, 128)).unbind(1)
        groups = torch.nn.functional.silu(gate) * up
        scale = groups.abs().amax(2).clamp(min=2.0**-100) / 448
        return (groups / scale[..., None]).flatten(1).to(torch.float8_e4m3fn), scale

    grouped, gate_and_quantize = scaled_grouped_mm(), case.compiled(gate_and_quantize)
    return {"scaled_grouped_mm": lambda *inputs: gate_and_quantize(grouped(*inputs))}


def same_when_dequantized(result, ours):
    """Each side rounds to FP8 by itself, which moves a value by 2.6% on average."""
    theirs, ours = (y.float().unflatten(1, (-1, 128)) * scale[..., None] for y, scale in (result, ours))
    assert (theirs - ours).norm() <= 0.04 * ours.norm()


def biased_grouped_peers(case, matrices):
    """Torch's grouped GEMM on the ``[E, K, N]`` bfloat16 ``matrices`` of the weights, and then any bias."""
    dense = per_inputs(matrices)

    def add(y, bias, offsets):
        return y + bias[(offsets[:-1] <= torch.arange(len(y), device=y.device)[:, None]).sum(1)]

    add = case.compiled(add)

    def peer(x, weight, offsets, *rest):
        *scales, bias = rest
        y = torch._grouped_mm(x, dense(weight, *scales), offsets)
        return y if bias is None else add(y, bias, offsets)

    return {"grouped_mm": peer}


def int4_matrices(packed, factors):
    return torch.stack(
        [dequantize_repacked(*pair, factors.dtype) for pair in zip(packed, factors, strict=True)]
    ).mT


def mxfp4_matrices(blocks, scales):
    return dequantize_mxfp4(blocks, scales, torch.bfloat16).mT


PEERS = {
    gemm.GemmFP8FwdOp: fp8_peers,
    gemm.GemmINT8FwdOp: int8_peers,
    gemm.GemmW4A16FwdOp: int4_peers,
    gemm.RepackInt4FwdOp: lambda case: {"torch": case.reference},
    gemm.GroupedGemmFwdOp: lambda _: {
        "grouped_mm": lambda x, weight, offsets: torch._grouped_mm(x, weight.mT, offsets)
    },
    gemm.GroupedGemmBwdOp: lambda _: {"grouped_mm": grouped_backward},
    gemm.GroupedWeightBwdOp: lambda _: {
        "grouped_mm": lambda grad, x, offsets: torch._grouped_mm(grad.T, x, offsets)
    },
    gemm.GroupedGemmFP8FwdOp: lambda _: {"scaled_grouped_mm": scaled_grouped_mm()},
    gemm.GroupedGatedLinearFP8FwdOp: gated_fp8_peers,
    gemm.GroupedLinearFwdOp: lambda case: biased_grouped_peers(case, lambda weight: weight),
    gemm.GroupedGemmW4A16FwdOp: lambda case: biased_grouped_peers(case, int4_matrices),
    gemm.GroupedGemmMXFP4FwdOp: lambda case: biased_grouped_peers(case, mxfp4_matrices),
}
CASES = [
    *bench.cases(gemm.GemmFP8FwdOp),
    *bench.cases(gemm.GemmINT8FwdOp),
    *bench.cases(gemm.GemmW4A16FwdOp),
    *bench.cases(gemm.RepackInt4FwdOp),
    *bench.cases(gemm.GroupedGemmFwdOp),
    *bench.cases(gemm.GroupedGemmBwdOp),
    *bench.cases(gemm.GroupedWeightBwdOp),
    *map(with_scales_by_row, bench.cases(gemm.GroupedGemmFP8FwdOp)),
    *map(with_scales_by_row, bench.cases(gemm.GroupedGatedLinearFP8FwdOp)),
    *bench.cases(gemm.GroupedLinearFwdOp),
    *bench.cases(gemm.GroupedGemmW4A16FwdOp),
    *bench.cases(gemm.GroupedGemmMXFP4FwdOp),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_quantized_or_grouped(case):
    check = same_when_dequantized if case.op_type is gemm.GroupedGatedLinearFP8FwdOp else None
    bench.Runner(case.op_type(**case.arguments), case).compare(PEERS[case.op_type](case), check_peer=check)


@pytest.mark.parametrize("case", bench.cases(gemm.BmmFP8FwdOp), ids=str)
def test_bmm_fp8(case):
    """Torch has no batched FP8 GEMM, so the peer is its 16-bit one, on dequantized operands."""

    @per_inputs
    def dequantized(x, weight, x_scale, weight_scale):
        return (x.float() * x_scale).bfloat16(), (weight.float() * weight_scale).bfloat16().mT

    peers = {
        "bmm-bfloat16": lambda *inputs: torch.bmm(*dequantized(*inputs)),
        "torch.compile": case.compiled(),
    }
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)


@pytest.mark.parametrize("case", bench.cases(gemm.GemmW4A8FwdOp), ids=str)
def test_w4a8(case):
    """Torch has no W4A8 GEMM, so the peer is its 16-bit one, on dequantized operands."""

    @per_inputs
    def dequantized(x, packed, factors, x_scale, weight_scale):
        weight = dequantize_repacked(packed, factors, factors.dtype) * weight_scale
        return (x.float() * x_scale).to(factors.dtype), weight.to(factors.dtype)

    peers = {"linear-bfloat16": lambda *inputs: torch.nn.functional.linear(*dequantized(*inputs[:5]))}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)
