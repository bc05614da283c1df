"""Models after `quantize_fp8`, against the same ones in float32."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from tileops.transformers import generate, load_quantized, patch, quantize_fp8
from tileops.transformers.quantized import QuantizedModule

IDS = torch.randint(512, (3, 40), generator=torch.Generator().manual_seed(0))


def assert_near_the_truth(model, truth, can_generate=True):
    new = torch.tensor(generate(model, IDS, max_new_tokens=6)) if can_generate else IDS[:, :6]
    ids = torch.cat([IDS, new], 1)
    expected = truth(ids, use_cache=False).logits
    for _ in ("as it is", "patched"):
        found = model(ids.to(model.device), use_cache=False).logits.cpu()
        assert (found - expected).norm() <= 0.15 * expected.norm()
        patch(model)
    shortfall = expected[:, 39:-1].amax(-1) - expected[:, 39:-1].gather(-1, new[..., None])[..., 0]
    assert not can_generate or shortfall.mean() < 0.1  # That of a token taken at random is about 3.


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
@torch.no_grad()
def test_the_model_and_generate_stay_near_the_truth(tiny, kind, device):
    model = tiny(kind, device)
    quantize_fp8(model)
    assert_near_the_truth(model, tiny(kind, dtype=torch.float32))


@torch.no_grad()
def test_experts_are_quantized_and_routers_are_not(sparse, moe_kind, device):
    model, truth = sparse(moe_kind, device), sparse(moe_kind, dtype=torch.float32)
    quantize_fp8(model)
    matrices = {name for name, weight in model.named_parameters() if weight.dim() > 1}
    assert any("router" in name or ".gate." in name for name in matrices)
    assert all(any(part in name for part in ("router", ".gate.", "embed", "lm_head")) for name in matrices)
    x, (weights, ids) = torch.randn(24, 256).bfloat16(), torch.rand(24, 8).topk(8)
    inputs = (x,) if moe_kind == "llama4_text" else (x, ids, weights)
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            expected = truth.get_submodule(name)(x.float(), *inputs[1:])
            found = module(*(one.to(device) for one in inputs)).cpu()
            assert (found - expected).norm() <= 0.08 * expected.norm()  # Four roundings, of 2.7% each.
    assert_near_the_truth(model, truth, moe_kind != "nemotron_h")


@torch.no_grad()
def test_it_is_saved_as_compressed_tensors_and_loads_again(sparse, moe_kind, tmp_path):
    model = sparse(moe_kind)
    quantize_fp8(model)
    model.save_pretrained(tmp_path)
    settings, stored = (
        AutoConfig.from_pretrained(tmp_path).quantization_config,
        load_file(tmp_path / "model.safetensors"),
    )
    assert (settings["quant_method"], settings["format"]) == ("compressed-tensors", "float-quantized")
    assert "lm_head" in settings["ignore"]
    down = "block_sparse_moe.experts.7.w2" if moe_kind == "mixtral" else "experts.7.down_proj"
    assert {stored[key].shape for key in stored if key.endswith(f"{down}.weight_scale")} == {(256, 1)}
    loaded = load_quantized(tmp_path)
    assert loaded(IDS, use_cache=False).logits.equal(model(IDS, use_cache=False).logits)


@torch.no_grad()
def test_a_model_that_was_quantized_through_a_part_is_saved_only_once_it_is_whole(tiny, tmp_path):
    model = tiny("qwen3_moe")
    quantize_fp8(model.model)
    tokens = generate(model, IDS[:1], max_new_tokens=2)
    with pytest.raises(ValueError, match="only a part"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
    assert nn.Sequential(model.model).state_dict()  # Only transformers would misread it.
    quantize_fp8(model)
    quantize_fp8(model.model)
    model.save_pretrained(tmp_path)
    loaded = load_quantized(tmp_path)
    assert loaded(IDS).logits.equal(model(IDS).logits)
    assert generate(loaded, IDS[:1], max_new_tokens=2) == tokens


def test_weights_are_held_once_and_a_copy_generates_alike(tiny):
    model = tiny("qwen2")
    quantize_fp8(model)
    quantize_fp8(model)
    tokens = generate(model, IDS, max_new_tokens=3)
    layer = model.model.layers[0]
    assert {name for name, _ in layer.named_parameters()} == {
        "input_layernorm.weight",
        "post_attention_layernorm.weight",
    }
    assert layer.self_attn.q_proj.weight.untyped_storage() is layer.self_attn.v_proj.weight.untyped_storage()
    assert generate(copy.deepcopy(model), IDS, max_new_tokens=3) == tokens


def test_it_follows_autocast(tiny):
    model = tiny("qwen2", dtype=torch.float16)
    quantize_fp8(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(IDS).logits.dtype == torch.bfloat16


def test_a_model_with_the_same_config_is_not_affected(tiny):
    model = tiny("qwen2")
    other = AutoModelForCausalLM.from_config(model.config)
    quantize_fp8(model)
    assert not hasattr(other.config, "quantization_config")
    assert model.model.layers[0].self_attn.config is model.config


def test_a_layer_whose_weight_the_model_reads_stays(tiny):
    model = tiny("jamba", attn_layer_period=2, attn_layer_offset=1, num_experts=1, num_experts_per_tok=1)
    quantize_fp8(model)
    mixer = model.model.layers[0].mamba
    assert type(mixer.dt_proj) is nn.Linear
    assert isinstance(model.model.layers[0].feed_forward.up_proj, QuantizedModule)


@torch.no_grad()
def test_a_model_that_version_0_1_0_pickled_runs_and_is_not_saved(tiny, tmp_path):
    model, new = tiny("qwen2"), tiny("qwen2")
    quantize_fp8(new)
    for name, layer in new.named_modules():
        if isinstance(layer, QuantizedModule):
            old = object.__new__(pickle.loads(b"ctileops.transformers.fp8\nFP8Linear\n."))
            nn.Module.__init__(old)
            old.out_features, old.in_features = layer.weight.shape
            for buffer in "weight", "weight_scale", "bias":
                old.register_buffer(buffer, copy.deepcopy(getattr(layer, buffer)))
            model.set_submodule(name, old)
    torch.save(model, tmp_path / "model.pt")
    model = torch.load(tmp_path / "model.pt", weights_only=False)
    assert model(IDS).logits.equal(new(IDS).logits)
    assert generate(model, IDS, max_new_tokens=3) == generate(new, IDS, max_new_tokens=3)
    with pytest.raises(RuntimeError, match="cannot be saved"):
        model.save_pretrained(tmp_path)


def hooked(model):
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, inputs, output: -output)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda tiny: tiny("qwen3_moe", hidden_act="tanh"), "Tanh"),
        (lambda tiny: tiny("gpt2"), "no linear layers"),
        (lambda tiny: tiny(dtype=torch.float32), "float32"),
        (lambda tiny: tiny(intermediate_size=504), "multiples of 16"),
        (lambda tiny: hooked(tiny()), r"layers\.1\.mlp\.up_proj"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_model_is_left_untouched(tiny, make, message):
    model = make(tiny)
    before = list(model.modules())
    with pytest.raises(ValueError, match=message):
        quantize_fp8(model)
    assert list(model.modules()) == before
