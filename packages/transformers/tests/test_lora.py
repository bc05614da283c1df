"""PEFT's LoRA layers."""

import copy

import pytest
import torch

from tileops import gemm
from tileops.transformers import generate, patch, unpatch

peft = pytest.importorskip("peft")

IDS = torch.randint(512, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def fused(monkeypatch):
    calls, function = [], gemm.lora_linear

    def counting(x, *given, **named):
        calls.extend([] if x.is_meta else [1])  # A first step on a GPU has a dry run.
        return function(x, *given, **named)

    monkeypatch.setattr(gemm, "lora_linear", counting)
    return calls


def config(**options):
    return peft.LoraConfig(
        target_modules=["q_proj", "up_proj"], init_lora_weights=False, lora_alpha=3, **options
    )


def adapted(model, *, float32=False, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, config(**options), autocast_adapter_dtype=float32).train()


def gradients(model, *, autocast=False):
    ids = IDS.to(model.device)
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=autocast):
        loss = model(ids, labels=ids).loss
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([one.flatten() for one in torch.autograd.grad(loss, weights)]).float().cpu()


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_are_as_near_to_float32_as_pefts(tiny, device, autocast, fused):
    """Gemma 2's layers call their modules in training, as they are not arranged as Llama's."""
    model = adapted(tiny("gemma2"), float32=autocast)
    truth, theirs = gradients(copy.deepcopy(model).float()), gradients(model, autocast=autocast)
    assert "base_model.model.model.layers.0.mlp.up_proj" in patch(model.to(device)).replaced
    assert (gradients(model, autocast=autocast) - truth).norm() <= 1.5 * (theirs - truth).norm()
    assert len(fused) == 4


def two_adapters(model):
    model.add_adapter("other", config(), autocast_adapter_dtype=False)
    model.base_model.set_adapter(["default", "other"])


def hooked(model):
    model.model.model.layers[0].mlp.up_proj.lora_B.default.register_forward_hook(lambda _, x, y: 2 * y)


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"float32": True}, None),
        ({"lora_dropout": 0.5}, None),
        ({"use_dora": True}, None),
        ({"lora_bias": True}, None),
        ({}, two_adapters),
        ({}, hooked),
        ({}, lambda model: model.merge_adapter()),
        ({}, lambda model: model.base_model.disable_adapter_layers()),
    ],
)
def test_what_is_not_plain_lora_stays_pefts(tiny, options, change, fused):
    model, x = adapted(tiny(num_hidden_layers=1), **options), torch.randn(5, 256).bfloat16()
    patch(model)
    if change:
        change(model)
    layer = model.model.model.layers[0].mlp.up_proj
    torch.manual_seed(0)
    found = layer(x)
    torch.manual_seed(0)
    assert found.equal(peft.tuners.lora.Linear.forward(layer, x))
    assert not fused


@torch.no_grad()
def test_a_patched_model_evaluates_and_merges(tiny, fused):
    model = adapted(tiny(), lora_dropout=0.5).eval()
    expected = model(IDS).logits
    patch(model)
    assert (model(IDS).logits - expected).norm() <= 0.03 * expected.norm()
    assert len(fused) == 4
    twin = copy.deepcopy(model)
    unpatch(twin)
    assert twin(IDS).logits.equal(expected)
    merged = model.merge_and_unload()
    assert (merged(IDS).logits - expected).norm() <= 0.03 * expected.norm()
    assert len(generate(merged, IDS, max_new_tokens=1)) == 2
