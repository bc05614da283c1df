"""Quantized checkpoints and an FP8 cache under vLLM, against the same arithmetic in plain torch."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from tiny_checkpoints import FP8, in_fp8, quantize

# Layers that are not fused are traced by torch.compile.
TRACED = {
    "enforce_eager": False,
    "compilation_config": {
        "mode": 3,
        "backend": "eager",
        "cudagraph_mode": "NONE",
        "compile_sizes": [],
        "pass_config": {"fuse_norm_quant": False, "fuse_act_quant": False},
    },
}


def with_fp8_inputs(model, form):
    """Return a copy of the model that rounds the inputs of its linear layers as the FP8 GEMMs do."""
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            columns = 128 if form == "block" else module.in_features
            module.register_forward_pre_hook(lambda _, given, columns=columns: in_fp8(*given, 1, columns)[2])
    return model


@pytest.mark.parametrize(
    ("form", "kind", "settings"),
    [
        ("gptq", "qwen3", {}),
        ("awq", "llama", {}),
        ("awq", "qwen3", {"tensor_parallel_size": 2}),
        ("packed", "qwen3", {}),
        ("packed", "phi3", TRACED),
    ],
)
def test_int4(form, kind, settings, tiny, engine, prompts, complete, error, log):
    model = tiny(kind, **{"head_dim": 32} if kind == "phi3" else {})
    truth = quantize(model, form)
    with engine(model.folder, dtype="float16", **settings) as llm:
        outputs = complete(llm, prompts(40, 1))
        assert kind == "phi3" or set(llm.collective_rpc("count_fused_layers")) == {2}
    assert kind != "phi3" or "9 linear layers" in log[0]
    half = type(truth).from_pretrained(
        None, config=model.config, state_dict=truth.state_dict(), dtype="float16"
    )
    assert error(outputs, truth) < 3 * error(outputs, truth, of=half)


@pytest.mark.parametrize(
    ("form", "kind", "settings"),
    [
        ("block", "qwen3", {}),
        ("block", "qwen3_moe", {"tensor_parallel_size": 2}),
        ("row", "llama", {}),
        ("row", "phi3", TRACED),
        ("block", "phi3", TRACED),
        ("tensor", "phi3", {}),
    ],
)
def test_fp8(form, kind, settings, tiny, engine, prompts, complete, error, log):
    """Each token takes every expert, so that rounding cannot pick another."""
    changes = {"hidden_size": 256} if kind == "phi3" else {"head_dim": 128}
    model = tiny(kind, **changes | ({"num_experts_per_tok": 4} if kind == "qwen3_moe" else {}))
    truth = quantize(model, form)
    with engine(model.folder, dtype="bfloat16", **settings) as llm:
        outputs = complete(llm, prompts(40, 1))
        assert kind == "phi3" or set(llm.collective_rpc("count_fused_layers")) == {2}
    assert kind != "phi3" or "9 linear layers" in log[0]
    assert error(outputs, truth) < 2 * error(outputs, truth, of=with_fp8_inputs(truth, form))


def test_fp8_stays_ours_under_batch_invariance(tiny, engine, prompts, complete, error, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr("vllm.model_executor.determinism.batch_invariant.init_batch_invariance", lambda: None)
    monkeypatch.setattr("tileops.vllm.loading.set_batch_invariant", lambda enabled: None)
    model = tiny("phi3", hidden_size=256)
    truth = quantize(model, "tensor")
    with engine(model.folder, dtype="bfloat16") as llm:
        outputs = complete(llm, prompts(40, 1))
    assert error(outputs, truth) < 2 * error(outputs, truth, of=with_fp8_inputs(truth, "tensor"))


@pytest.mark.parametrize("architectures", [("Qwen3ForCausalLM",), ()], ids=["fused", "unfused"])
def test_fp8_cache(architectures, tiny, engine, prompts, complete, error, log, monkeypatch):
    """The checkpoint has scales. With those of 1, the values would saturate."""
    from transformers.models.qwen3 import modeling_qwen3

    monkeypatch.setattr("tileops.vllm.binding.ARCHITECTURES", architectures)
    model = tiny()
    scales = {"k_scale": torch.tensor(1 / 32), "v_scale": torch.tensor(16.0)}
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data *= 1024
        layer.self_attn.o_proj.weight.data /= 1024
    named = {
        f"model.layers.{at}.self_attn.{key}": one.clone() for at in range(2) for key, one in scales.items()
    }
    save_file(model.state_dict() | named, model.folder / "model.safetensors", {"format": "pt"})
    truth = quantize(model, "block")
    with engine(model.folder, dtype="bfloat16", kv_cache_dtype="fp8") as llm:
        outputs = complete(llm, prompts(40, 1))
    assert ("2 fused decoder layers" if architectures else "2 attention layers") in log[0]

    rounding = with_fp8_inputs(truth, "block")
    rounding.set_attn_implementation("eager")
    attend = modeling_qwen3.eager_attention_forward

    def on_fp8_cache(module, q, k, v, *others, **named):
        k, v = [
            (one / scale).to(FP8).float() * scale for one, scale in zip((k, v), scales.values(), strict=True)
        ]
        return attend(module, q, k, v, *others, **named)

    monkeypatch.setattr(modeling_qwen3, "eager_attention_forward", on_fp8_cache)
    assert truth.config._attn_implementation == "sdpa"
    assert error(outputs, truth) < 2 * error(outputs, truth, of=rounding)
