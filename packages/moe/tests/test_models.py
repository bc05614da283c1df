"""The references in float32 against the modules of transformers, whose maths they are to have."""

import pytest
import torch

from tileops import moe

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_experts_per_tok": 2}


@pytest.fixture(autouse=True)
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def module_of(model, name, config):
    modeling = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    config._experts_implementation = "eager"
    module = getattr(modeling, name)(config)
    for parameter in module.parameters():
        parameter.normal_(std=0.5)
    return module


def route(logits, **options):
    return moe.FusedTopKFwdOp(2, **options).reference(logits)


def assert_same(ours, theirs):
    assert (ours - theirs.view(ours.shape)).abs().max() < 1e-5 * theirs.abs().max()


@pytest.mark.parametrize("quantized", [False, True], ids=["transposed", "mxfp4"])
def test_gpt_oss(quantized):
    mlp = module_of("gpt_oss", "GptOssMLP", transformers.GptOssConfig(**SIZES, num_local_experts=4))
    experts = mlp.experts
    if quantized:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        shapes = (4, 256, 2), (4, 64, 4)
        blocks = [torch.randint(256, (*shape, 16), dtype=torch.uint8) for shape in shapes]
        scales = [torch.randint(122, 127, shape, dtype=torch.uint8) for shape in shapes]
        for weight, *stored in zip((experts.gate_up_proj, experts.down_proj), blocks, scales, strict=True):
            weight.copy_(convert_moe_packed_tensors(*stored, dtype=torch.float32))
        op = moe.FusedMoEExpertsMXFP4FwdOp(activation="clamped_swiglu")
        weights = (*blocks, *scales)
    else:
        op = moe.FusedMoEExpertsFwdOp(activation="clamped_swiglu", transposed=True)
        weights = (experts.gate_up_proj, experts.down_proj, None, None)
    x = torch.randn(9, 64)
    routing = route(x @ mlp.router.weight.T + mlp.router.bias)
    y = op.reference(x, *routing, *weights, experts.gate_up_proj_bias, experts.down_proj_bias)
    assert_same(y, mlp(x[None])[0])


def test_llama4():
    mlp = module_of("llama4", "Llama4TextMoe", transformers.Llama4TextConfig(**SIZES, num_local_experts=4))
    x = torch.randn(9, 64)
    op = moe.FusedMoEFwdOp(2, scoring="sigmoid", renormalize=False, weights_on_input=True, transposed=True)
    weights = mlp.experts.gate_up_proj, mlp.experts.down_proj
    y = op.reference(x, x @ mlp.router.weight.T, *weights, *[None] * 5, mlp.shared_expert(x))
    assert_same(y, mlp(x)[0])


def test_deepseek_v3():
    config = transformers.DeepseekV3Config(
        **SIZES, moe_intermediate_size=32, n_routed_experts=8, n_group=2, topk_group=1
    )
    mlp = module_of("deepseek_v3", "DeepseekV3MoE", config)
    x = torch.randn(9, 64) / 4
    shared = mlp.shared_experts
    op = moe.FusedMoEFwdOp(2, scoring="sigmoid", scale=config.routed_scaling_factor, groups=2)
    weights = mlp.experts.gate_up_proj, mlp.experts.down_proj
    shared_weights = torch.cat([shared.gate_proj.weight, shared.up_proj.weight]), shared.down_proj.weight
    assert_same(op.reference(x, x @ mlp.gate.weight.T, *weights, *[None] * 6, *shared_weights), mlp(x[None]))


def test_gemma4():
    config = transformers.Gemma4TextConfig(hidden_size=64, num_experts=4, moe_intermediate_size=32)
    experts = module_of("gemma4", "Gemma4TextExperts", config)
    x = torch.randn(9, 64) / 4
    weights, ids = route(torch.randn(9, 4))
    op = moe.FusedMoEExpertsFwdOp(activation="gelu_tanh")
    assert_same(
        op.reference(x, weights, ids, experts.gate_up_proj, experts.down_proj),
        experts(x, ids.long(), weights),
    )


def test_nemotron_h():
    config = transformers.NemotronHConfig(hidden_size=64, n_routed_experts=4, moe_intermediate_size=32)
    experts = module_of("nemotron_h", "NemotronHExperts", config)
    x = torch.randn(9, 64)
    weights, ids = route(torch.randn(9, 4))
    op = moe.FusedMoEExpertsFwdOp(activation="relu2")
    assert_same(
        op.reference(x, weights, ids, experts.up_proj, experts.down_proj), experts(x, ids.long(), weights)
    )
