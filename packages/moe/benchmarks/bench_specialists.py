"""The experts, from given routing, against vLLM's Triton kernel with the configs that vLLM ships."""

from functools import partial
from importlib import import_module

import pytest
import torch

from tileops import bench, moe
from tileops.bench.peers import Filled, installed, specialist

FUSED_MOE = "vllm.model_executor.layers.fused_moe"
MODELS = {  # The router's experts; those of this rank and of a token; the outer and inner widths.
    "qwen3-30b": (128, {"E": 128, "K": 8, "H": 2048, "I": 768}),
    "ds-v3-ep8": (256, {"E": 32, "K": 8, "H": 7168, "I": 2048}),
    "ds-v3-tp8": (256, {"E": 256, "K": 8, "H": 7168, "I": 256}),
    "qwen3-235b-tp4": (128, {"E": 128, "K": 8, "H": 4096, "I": 384}),
    "mixtral-8x7b-tp2": (8, {"E": 8, "K": 2, "H": 4096, "I": 7168}),
    "qwen3-next-80b": (512, {"E": 512, "K": 10, "H": 2048, "I": 512}),
}


def layer(model, tokens, fp8):
    total, sizes = MODELS[model]

    def routing():
        scores = torch.randn(tokens, total)
        if tokens == 1 and sizes["E"] < total:  # One expert of this rank, which is the mean.
            scores[:, : sizes["E"]], scores[:, 0] = -torch.inf, 3
        best, ids = scores.topk(sizes["K"])
        return {"weights": best.softmax(1), "ids": ids}

    kind, stored = ("FP8", torch.float8_e4m3fn) if fp8 else ("bf16", torch.bfloat16)
    values, some = (
        {**sizes, "M": tokens, "T": torch.bfloat16, "W": stored},
        ["gate_up_scale", "down_scale"] * fp8,
    )
    name = f"{model}-{kind.lower()}-{tokens}"
    case = Filled(moe.FusedMoEExpertsFwdOp, values, routing, some=some, id=name, group=f"MoE in {kind}")
    case.total = total
    return case


def layers(fp8):
    return [layer(model, tokens, fp8) for model in MODELS for tokens in (1, 32, 512, 4096)]


@pytest.fixture(autouse=True)
def _unrounded_scales(monkeypatch):
    """Where DeepGEMM is installed, vLLM would round its FP8 scales to powers of two."""
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM_E8M0", "0")


@specialist("triton", f"{FUSED_MOE}.fused_moe")
def triton(vllm, case):
    held, config = case.binding.indices["E"], import_module(f"{FUSED_MOE}.config")
    places = torch.tensor([*range(held), *[-1] * (case.total - held)], dtype=torch.int32, device="cuda")
    experts = {"global_num_experts": case.total, "expert_map": places if held < case.total else None}

    def peer(x, weights, ids, gate_up, down, gate_up_scale, down_scale, *_):
        scales = None
        if down_scale is not None:
            scales = config.fp8_w8a8_moe_quant_config(gate_up_scale, down_scale, block_shape=[128, 128])
        return vllm.fused_experts(x, gate_up, down, weights, ids, **experts, quant_config=scales)

    return peer


def requantized_alike(result, ours):
    """The peer rounds its activations to bfloat16 before FP8, so some of them get a neighbouring code."""
    assert (result.float() - ours.float()).norm() <= 0.04 * ours.float().norm()


def compare(case, check=None):
    bench.Runner(case.op_type(**case.arguments), case).compare(installed(case, [triton]), check_peer=check)


@pytest.mark.survey(cases=partial(layers, fp8=False))
def test_bf16(case):
    compare(case)


@pytest.mark.survey(cases=partial(layers, fp8=True))
def test_fp8(case):
    compare(case, requantized_alike)
