"""Quantized checkpoints and an FP8 cache under vLLM, against the same arithmetic in plain torch."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
ROW = {"num_bits": 8, "type": "float", "symmetric": True}
INT4 = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}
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


def compressed(form, weights, inputs=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    settings = {"format": form, "ignore": ["lm_head"], "config_groups": {"group_0": group}}
    return {"quant_method": "compressed-tensors", **settings}


CONFIGS = {
    "block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "row": compressed(
        "float-quantized", ROW | {"strategy": "channel"}, ROW | {"strategy": "token", "dynamic": True}
    ),
    "tensor": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"},
    "packed": compressed("pack-quantized", INT4),
}


def words(values, order=range(8)):
    """Return int4 values, eight to a word along the last axis."""
    return (values.unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def in_fp8(x, rows, columns):
    """Return the quantized values, the scale of each block, and what they stand for."""
    blocks = x.reshape(-1, rows, x.shape[-1] // columns, columns)
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    values = (blocks / scale).to(FP8)
    return values.view(x.shape), scale[:, 0, :, 0], (values.float() * scale).view(x.shape)


def stored(weight, form):
    """Return a checkpoint's tensors for a weight, and the weight that they stand for."""
    if form == "tensor":
        values, scale, rounded = in_fp8(weight, *weight.shape)
        return {"weight": values, "weight_scale": scale.squeeze()}, rounded
    if form in ("block", "row"):
        values, scale, rounded = in_fp8(weight, *(128, 128) if form == "block" else (1, weight.shape[1]))
        return {"weight": values, "weight_scale_inv" if form == "block" else "weight_scale": scale}, rounded
    groups = weight.unflatten(1, (-1, 64))
    scale = (groups.abs().amax(2) / 7).bfloat16().float()
    zeros = (
        torch.full(scale.shape, 8) if form == "gptq" else torch.arange(scale.numel()).view(scale.shape) % 16
    )
    values = (groups / scale[..., None] + zeros[..., None]).round().clamp(0, 15).long()
    rounded = ((values - zeros[..., None]) * scale[..., None]).flatten(1)
    values = values.flatten(1)
    if form == "gptq":
        return {"qweight": words(values).T, "qzeros": words(zeros.T - 1), "scales": scale.T}, rounded
    if form == "awq":
        order = 0, 2, 4, 6, 1, 3, 5, 7
        return {
            "qweight": words(values.T, order),
            "qzeros": words(zeros.T, order),
            "scales": scale.T,
        }, rounded
    shape = torch.tensor(weight.shape)
    packed = {"weight_packed": words(values), "weight_zero_point": words(zeros.T).T, "weight_shape": shape}
    return packed | {"weight_scale": scale}, rounded


def quantize(model, form):
    """Quantize a model's checkpoint, and return the model with the weights that it now stands for."""
    plain, tensors, rounded = load_file(model.folder / "model.safetensors"), {}, {}
    for name, tensor in plain.items():
        own, rounded[name] = stored(tensor, form) if name.endswith("_proj.weight") else ({}, tensor)
        named = {name.removesuffix("weight") + key: one.contiguous() for key, one in own.items()}
        tensors |= named or {name: tensor}
    save_file(rounded, model.folder / "model.safetensors", {"format": "pt"})
    truth = type(model).from_pretrained(model.folder, experts_implementation="eager")
    save_file(tensors, model.folder / "model.safetensors", {"format": "pt"})
    routers = [f"model.layers.{layer}.mlp.gate" for layer in range(2)]
    settings = CONFIGS[form] | ({"ignored_layers": routers} if form == "block" else {})
    config = json.loads((model.folder / "config.json").read_text()) | {"quantization_config": settings}
    (model.folder / "config.json").write_text(json.dumps(config))
    return truth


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
