"""Each architecture of `generate`, tiny, against one pass of transformers in float32 over what it wrote."""

import re
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tileops.transformers import generate, patch, quantize_fp8
from tileops.transformers.engine import scheduler
from tileops.transformers.models import registry

WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
MLA = {"kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
DEEPSEEK = {**MLA, **GROUPED, **EXPERTS, "num_key_value_heads": 4, "max_position_embeddings": 256}
SPARSE = {**DEEPSEEK, "q_lora_rank": 128, "kv_lora_rank": 512, "index_n_heads": 32, "index_topk": 24}
GEMMA4 = {**WINDOWS, "vocab_size_per_layer_input": 512, "final_logit_softcapping": 3.0}
# By the model's type, with a word after a slash for a second model of it. The rest is as in `tiny`.
MODELS = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {**EXPERTS, "mlp_only_layers": [0], "norm_topk_prob": False},
    "qwen2_moe": {**EXPERTS, **WINDOWS, "use_sliding_window": True, "shared_expert_intermediate_size": 512},
    "ministral3": {"rope_parameters": {**YARN, "llama_4_scaling_beta": 0.5}, "max_position_embeddings": 256},
    "mixtral": {"num_local_experts": 8, "intermediate_size": 128, "sliding_window": 20, **EXPERTS},
    "gemma2": {**WINDOWS, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": WINDOWS,
    "gemma4_text": {
        **GEMMA4,
        "num_hidden_layers": 4,
        "layer_types": WINDOWS["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 64,
        "global_head_dim": 512,
    },
    "gemma4_text/experts": {
        **GEMMA4,
        "hidden_size_per_layer_input": 0,
        "global_head_dim": 64,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 128,
    },
    "gpt_oss": {**WINDOWS, "num_local_experts": 8, "intermediate_size": 128, **EXPERTS},
    "deepseek_v3": {**DEEPSEEK, "q_lora_rank": 128, "rope_parameters": {**YARN, "mscale_all_dim": 1.0}},
    "deepseek_v3/plain_q": {**DEEPSEEK, "q_lora_rank": None, "rope_interleave": False},
    "deepseek_v32": {**SPARSE, "rope_parameters": {**YARN, "mscale_all_dim": 1.0}},
    "glm_moe_dsa": {**SPARSE, "num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2},
    "glm4_moe": {**GROUPED, **EXPERTS, "use_qk_norm": True, "attention_bias": True},
    "llama4_text": {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "intermediate_size": 128,
        "intermediate_size_mlp": 512,
        "moe_layers": [1],
        "no_rope_layers": [1, 0],
        "attention_chunk_size": 64,
        "floor_scale": 16,
    },
    "minimax_m2": {"num_local_experts": 8, "intermediate_size": 128, **EXPERTS},
    "qwen3_5_text": {},
    "qwen3_5_moe_text": EXPERTS,
    "qwen3_next": {**EXPERTS, "norm_topk_prob": False},
    "kimi_linear": EXPERTS,
    "nemotron_h": EXPERTS,
    "nemotron_h/latent": {**EXPERTS, "moe_latent_size": 128, "use_bias": True, "mlp_bias": True},
    "granitemoehybrid": {"num_experts_per_tok": 2, "time_step_limit": (0.5, 1.0)},
    "granitemoehybrid/dense": {"num_local_experts": 0, "position_embedding_type": "rope"},
    "falcon_h1": {},
    "falcon_h1/norm": {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "mamba_proj_bias": True},
    "lfm2": {"conv_bias": True},
    "lfm2_moe": EXPERTS,
}
# With every expert and every key chosen, rounding cannot pick another.
ALL_EXPERTS = {"num_experts_per_tok": 8, "top_k_experts": 8, "topk_group": 4, "index_topk": 160}


def build(tiny, name, device, dtype, routing=None):
    changes = {key: (routing or {}).get(key, value) for key, value in MODELS[name].items()}
    model = tiny(name.partition("/")[0], device, dtype, **changes)
    model.set_attn_implementation("eager")  # SDPA has no softcap.
    for key, buffer in model.named_buffers():
        if key.endswith(("e_score_correction_bias", "layer_scalar", "expert_bias")):
            buffer += torch.linspace(-0.25, 0.25, len(buffer), device=device).bfloat16()
    return model


@torch.no_grad()
def logprobs_along(model, given, results):
    passes = [
        model(torch.tensor([prompt + new], device=model.device)).logits[0, len(prompt) - 1 : -1]
        for prompt, new in zip(given, results, strict=True)
    ]
    return torch.cat(passes).float().log_softmax(-1).cpu()


def generated(model, given, **options):
    tokens, logprobs = generate(model, given, max_new_tokens=9, logprobs=True, **options)
    return tokens, torch.tensor(tokens).view(-1, 1), torch.tensor(logprobs).view(-1, 1)


def assert_exact(model, given):
    tokens, chosen, logprobs = generated(model, given, max_batch=4)
    truth = logprobs_along(model, given, tokens)
    torch.testing.assert_close(logprobs, truth.gather(1, chosen), atol=1e-3, rtol=0)
    torch.testing.assert_close(logprobs, truth.amax(1, keepdim=True), atol=1e-3, rtol=0)


@pytest.fixture
def given(prompts, monkeypatch):
    """They cross pages, windows and chunks, in prefill and in decoding."""
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 128)
    return prompts(1, 124, 3, 150, 60)


def test_each_architecture_is_tested():
    apart = {"deepseek_v4"}  # It has `test_deepseek_v4.py`.
    assert {name.partition("/")[0] for name in MODELS} | apart == set(registry.architectures())


@pytest.mark.parametrize("name", MODELS)
def test_in_float32_generate_computes_what_the_model_does(tiny, given, name):
    assert_exact(build(tiny, name, "cpu", torch.float32), given)


@pytest.mark.parametrize("name", MODELS)
def test_in_bfloat16_it_is_as_near_to_float32_as_the_model(tiny, given, name, device):
    model, exact = (
        build(tiny, name, device, dtype, ALL_EXPERTS) for dtype in (torch.bfloat16, torch.float32)
    )
    tokens, chosen, logprobs = generated(model, given)
    truth = logprobs_along(exact, given, tokens)
    errors = logprobs_along(model, given, tokens) - truth
    assert (logprobs - truth.gather(1, chosen)).norm() <= 2 * errors.gather(1, chosen).norm() + 0.02
    assert (truth.amax(1, keepdim=True) - truth.gather(1, chosen)).max() <= 2 * errors.abs().max()


@pytest.mark.parametrize("quantized", [False, True])
def test_norms_and_routers_may_be_kept_in_float32(tiny, given, device, quantized):
    model = build(tiny, "qwen3_moe", device, torch.bfloat16, ALL_EXPERTS)
    if quantized:
        quantize_fp8(model)
    expected = generated(model, given[:1])
    for name, weight in model.named_parameters():
        if name.endswith(("norm.weight", "gate.weight")):
            weight.data = weight.data.float()
    tokens, _, logprobs = generated(model, given[:1])
    assert tokens[0][0] == expected[0][0][0]
    assert logprobs[0].item() == pytest.approx(expected[2][0].item(), abs=0.1)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("gemma3", "gemma3_text"),
        ("gemma4", "gemma4_text"),
        ("llama4", "llama4_text"),
        ("mistral3", "ministral3"),
        ("qwen3_5", "qwen3_5_text"),
    ],
)
def test_a_multimodal_model_generates_from_text(tiny, given, kind, text):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = AutoConfig.for_model(kind).vision_config
    config = AutoConfig.for_model(
        kind,
        text_config=build(tiny, text, "meta", torch.float32).config.to_dict() | {"pad_token_id": 0},
        vision_config=None if vision is None else {"model_type": vision.model_type, **sizes},
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    model.generation_config.eos_token_id = None
    patch(model)
    assert_exact(model, given[:3])


def test_another_package_adds_an_architecture_as_the_manual_says(tiny, given, tmp_path, monkeypatch):
    page = Path(__file__).parents[3].joinpath("docs/adding-an-architecture.md").read_text()
    source = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(source.splitlines()) < 80
    (tmp_path / "my_models.py").write_text(source)
    (tmp_path / "my_models-1.dist-info").mkdir()
    (tmp_path / "my_models-1.dist-info/METADATA").write_text("Name: my-models\nVersion: 1\n")
    (tmp_path / "my_models-1.dist-info/entry_points.txt").write_text(
        f"[{registry.GROUP}]\nsmollm3 = my_models\n"
    )
    model = tiny("smollm3", dtype=torch.float32, no_rope_layers=[1, 0])
    with pytest.raises(ValueError, match="model_type must be one of"):
        generate(model, given)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "architectures", registry.architectures.__wrapped__)
    assert_exact(model, given)
    del sys.modules["my_models"]
