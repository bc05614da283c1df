"""The quantized GEMMs against DeepGEMM, and vLLM's CUTLASS, Marlin and Machete, where they are installed.

A peer gets the op's weights and scales in the layout that it wants, made outside the timing.
"""

from importlib import import_module

import pytest
import torch

from tileops import bench, gemm
from tileops.bench.peers import Filled, installed, per_inputs, specialist
from tileops.gemm.reference import dequantize_repacked

BF16, GROUP = torch.bfloat16, 128
DEEP_GEMM, VLLM_OPS = ("deep_gemm", "vllm.third_party.deep_gemm"), "vllm._custom_ops"
VLLM_UTILS = "vllm.model_executor.layers.quantization.utils"


def block_fp8():
    """Projections of DeepSeek-V3; then Qwen3-8B's QKV and down, and Qwen3-32B's output."""
    for n, k in ((4096, 7168), (7168, 2048), (24576, 1536), (6144, 4096), (4096, 12288), (5120, 8192)):
        for m in (1, 16, 32, 64, 128, 4096):
            values = {"L": (m,), "N": n, "K": k, "per": "block"}
            yield bench.Case(gemm.GemmFP8FwdOp, values, id=f"{m}x{n}x{k}", group="block FP8")


def grouped_fp8():
    """Gate and up of DeepSeek-V3, Qwen3-30B and Qwen3-235B, and DeepSeek-V3's down.

    Each expert has a multiple of 128 rows, which DeepGEMM requires.
    """
    rows = (32, 256, 4096, 7168), (128, 256, 1536, 2048), (16, 1024, 3072, 4096), (32, 128, 7168, 2048)
    for experts, m, n, k in rows:
        values, contents = (
            {"E": experts, "M": experts * m, "N": n, "K": k},
            {"offsets": range(m, experts * m + 1, m)},
        )
        name = f"{experts}-of-{m}x{n}x{k}"
        yield Filled(gemm.GroupedGemmFP8FwdOp, values, contents.copy, id=name, group="grouped FP8")


def symmetric(m, n, k):
    def contents():
        scales = 0.005 + 0.01 * torch.rand(k // GROUP, n)
        return {"factors": torch.stack([scales, torch.full_like(scales, 8)], 2)}

    values = {"L": (m,), "N": n, "S": k // 64, "G": k // GROUP, "T": BF16}
    return Filled(gemm.GemmW4A16FwdOp, values, contents, id=f"{m}x{n}x{k}", group="W4A16")


def w4a16():
    """Symmetric GPTQ: Qwen3-8B's gate and up, and its down; Llama-3-70B's QKV; Qwen2-7B's down."""
    widths = (24576, 4096), (4096, 12288), (10240, 8192), (3584, 18944)
    return [symmetric(m, n, k) for n, k in widths for m in (1, 16, 64, 128, 512, 2048)]


def on_deep_gemm(library, product, *layout):
    library.set_pdl(True)
    by_column = per_inputs(library.get_mn_major_tma_aligned_tensor)

    def peer(x, weight, x_scale, weight_scale, _):
        y = x.new_empty(len(x), weight.shape[-2], dtype=BF16)
        product((x, by_column(x_scale)), (weight, weight_scale), y, *layout)
        return y

    return peer


@specialist("deepgemm", *DEEP_GEMM)
def deep_gemm(library, case):
    return on_deep_gemm(library, library.fp8_gemm_nt)


@specialist("deepgemm", *DEEP_GEMM)
def deep_gemm_grouped(library, case):
    rows, experts = (case.binding.indices[name] for name in "ME")
    owners = torch.arange(rows, dtype=torch.int32, device="cuda") // (rows // experts)
    peer = on_deep_gemm(library, library.m_grouped_fp8_gemm_nt_contiguous, owners)
    return lambda x, weight, offsets, *rest: peer(x, weight, *rest)


@specialist("cutlass", VLLM_OPS)
def cutlass(ops, case):
    by_column = per_inputs(lambda scale: scale.T.clone(memory_format=torch.contiguous_format).T)
    return lambda x, weight, x_scale, weight_scale, _: ops.cutlass_scaled_mm(
        x, weight.T, by_column(x_scale), weight_scale.T, BF16
    )


def unpacked(case):
    """Return the ``[N, K]`` codes, the scales of their groups, and vLLM's type for codes whose zero is 8."""
    _, packed, factors, _ = case.inputs()
    codes = dequantize_repacked(packed, factors.new_tensor([1, 0]).expand_as(factors), BF16).int()
    return codes, factors[..., 0].contiguous(), import_module("vllm.scalar_type").scalar_types.uint4b8


@specialist("marlin", VLLM_OPS)
def marlin(ops, case):
    """The weights are repacked by vLLM's Python, since its kernel for that needs the newest driver."""
    utils, packing = (import_module(f"{VLLM_UTILS}.{name}") for name in ("marlin_utils", "marlin_utils_test"))
    codes, scales, kind = unpacked(case)
    n, k = codes.shape
    words = packing.marlin_weights(codes.T, k, n, 4, packing.get_weight_perm(4))
    scales, locks = (
        utils.marlin_permute_scales(scales, k, n, GROUP),
        utils.marlin_make_workspace_new(codes.device),
    )
    own = per_inputs(lambda _: {"b_q_weight": words.clone(), "b_scales": scales.clone()})
    fixed = dict.fromkeys(("c", "b_bias", "global_scale", "b_zeros"))
    fixed |= {"workspace": locks, "b_q_type": kind, "size_n": n, "size_k": k, "use_fp32_reduce": True}
    return lambda x, packed, *_: ops.marlin_gemm(x, size_m=len(x), **own(packed), **fixed)


@specialist("machete", VLLM_OPS)
def machete(ops, case):
    codes, scales, kind = unpacked(case)
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=codes.device)
    words = (codes.unflatten(1, (-1, 8)) << shifts).sum(2, dtype=torch.int32).T
    own = per_inputs(
        lambda _: {"b_q": ops.machete_prepack_B(words, BF16, kind, BF16), "b_group_scales": scales.clone()}
    )
    return lambda x, packed, *_: ops.machete_mm(x, b_type=kind, b_group_size=GROUP, **own(packed))


def compare(case, specialists):
    bench.Runner(case.op_type(**case.arguments), case).compare(installed(case, specialists))


@pytest.mark.survey(cases=block_fp8)
def test_block_fp8(case):
    compare(case, [deep_gemm, cutlass])


@pytest.mark.survey(cases=grouped_fp8)
def test_grouped_fp8(case):
    compare(case, [deep_gemm_grouped])


@pytest.mark.survey(cases=w4a16)
def test_w4a16(case):
    compare(case, [marlin, machete])
