"""Quantizing a tiny model's checkpoint, in the formats that vLLM reads."""

import json

import torch
from safetensors.torch import load_file, save_file

FP8 = torch.float8_e4m3fn
ROW = {"num_bits": 8, "type": "float", "symmetric": True}
INT4 = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}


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
