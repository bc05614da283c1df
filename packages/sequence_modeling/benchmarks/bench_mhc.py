"""Hyper-connections against torch.compile, and against TileKernels and flash-linear-attention if installed.

Neither library has the projection. TileKernels gets DeepGEMM's if that imports, and else compiled torch's.
"""

import importlib
from contextlib import suppress

import pytest
import torch

from tileops import bench
from tileops.bench.peers import backward_of, installed, per_inputs, specialist
from tileops.sequence_modeling import MHCPostBwdOp, MHCPostFwdOp, MHCPreBwdOp, MHCPreFwdOp


def compare(case, *specialists):
    peers = {"torch": case.reference, "torch.compile": case.compiled()}
    with suppress(pytest.skip.Exception):
        peers |= installed(case, specialists)
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)


def project(flat, weight):
    """Return the projection and the sum of squares, each as one split."""
    return (flat.float() @ weight.float().T)[None], flat.float().square().sum(-1)[None]


def fastest_projection():
    for name in ("deep_gemm", "vllm.third_party.deep_gemm"):
        with suppress(ImportError, AttributeError):
            return split_among_sms(importlib.import_module(name).tf32_hc_prenorm_gemm)
    return torch.compile(project, fullgraph=True, dynamic=False)


def split_among_sms(gemm):
    sm_count = torch.cuda.get_device_properties().multi_processor_count

    def projection(flat, weight):
        tokens, width = flat.shape
        splits = max(1, min(sm_count // ((tokens + 63) // 64), width // 256))
        products = weight.new_empty(splits, tokens, len(weight))
        squares = weight.new_empty(splits, tokens)
        gemm(flat, weight, products, squares, splits)
        return products, squares

    return projection


@specialist("pre_big_fuse", "tile_kernels.mhc")
def tile_kernels_pre(library, case):
    projection = fastest_projection()
    in_float32 = per_inputs(lambda *tensors: [tensor.to(torch.float32, copy=True) for tensor in tensors])
    iters, eps, norm_eps = (case.arguments[name] for name in ("sinkhorn_iters", "eps", "norm_eps"))

    def peer(streams, *parameters):
        weight, scale, base = in_float32(*parameters)
        *leading, count, channels = streams.shape
        rows = streams.view(-1, count, channels)
        sums = projection(rows.flatten(1), weight)
        post = weight.new_empty(len(rows), count)
        mix = weight.new_empty(len(rows), count * count)
        x = rows.new_empty(len(rows), channels)
        settings = norm_eps, eps, eps, 2.0, iters, len(sums[0])
        library.mhc_pre_big_fuse_fwd(*sums, scale, base, rows, post, mix, x, *settings)
        return post.view(*leading, count), mix.view(*leading, count, count), x.view(*leading, channels)

    return peer


@specialist("fused_hc_pre", "fla.ops.hc")
def fla_pre(library, case):
    @torch.compile(fullgraph=True, dynamic=False)
    def coefficients(streams, weight, scale, base):
        # The compiler shares the projection with the reference's, and drops that one's sum of the streams.
        count = streams.shape[-2]
        flat = streams.float().flatten(-2)
        rstd = torch.rsqrt(flat.square().mean(-1, keepdim=True) + case.arguments["norm_eps"])
        logits = (flat @ weight.float().T * rstd)[..., :count] * scale[0] + base[:count]
        return logits.sigmoid() + case.arguments["eps"], *case.reference(streams, weight, scale, base)[:2]

    def peer(streams, *parameters):
        pre, post, mix = coefficients(streams, *parameters)
        return post, mix, library.fused_hc_pre(streams, pre)

    return peer


@specialist("mhc_post", "tile_kernels.mhc")
def tile_kernels_post(library, case):
    def forward(y, streams, post, mix):
        return library.mhc_post_fwd(y, streams, post[..., None], mix)

    def backward(grad, y, streams, post, mix):
        grad_y, grad_streams, grad_post, grad_mix = library.mhc_post_bwd(
            y, streams, post[..., None], mix, grad
        )
        return grad_y, grad_streams, grad_post[..., 0], grad_mix

    return forward if case.op_type is MHCPostFwdOp else backward


@specialist("fused_hc_post", "fla.ops.hc")
def fla_post(library, case):
    if case.op_type is MHCPostBwdOp:
        return backward_of(case, lambda y, x, post, mix: [library.fused_hc_post(x, y, post, mix.mT)])
    transposed = per_inputs(lambda mix: mix.mT.contiguous())  # Its rows are those of the new streams.
    return lambda y, x, post, mix: library.fused_hc_post(x, y, post, transposed(mix))


@pytest.mark.parametrize("case", bench.cases(MHCPreFwdOp), ids=str)
def test_pre(case):
    compare(case, tile_kernels_pre, fla_pre)


@pytest.mark.parametrize("case", bench.cases(MHCPreBwdOp), ids=str)
def test_pre_backward(case):
    compare(case)


@pytest.mark.parametrize("case", [*bench.cases(MHCPostFwdOp), *bench.cases(MHCPostBwdOp)], ids=str)
def test_post(case):
    compare(case, tile_kernels_post, fla_post)
