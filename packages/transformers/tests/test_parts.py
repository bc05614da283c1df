"""A module is replaced for what it computes, whatever it is called."""

import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama import modeling_llama as llama

from tileops.transformers import patch

IDS = torch.randint(512, (2, 9), generator=torch.Generator().manual_seed(0))


class Renamed(llama.LlamaRMSNorm):
    def forward(self, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)


class EpsilonOutsideNorm(llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class Float32Norm(llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x).float()


class ClampedMLP(llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=10)) * self.up_proj(x))


class SwappedMLP(llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


class DropoutMLP(llama.LlamaMLP):
    def forward(self, x):
        return torch.nn.functional.dropout(super().forward(x), 0.1, self.training)


class DetachedMLP(llama.LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).detach()) * self.up_proj(x))


class InterleavedRotaryEmbedding(llama.LlamaRotaryEmbedding):
    def forward(self, x, position_ids):
        return tuple(one[..., :32].repeat_interleave(2, -1) for one in super().forward(x, position_ids))


@pytest.mark.parametrize(
    ("name", "kind", "is_replaced"),
    [
        ("model.norm", Renamed, True),
        ("model.norm", EpsilonOutsideNorm, False),
        ("model.norm", Float32Norm, False),
        ("model.layers.1.mlp", ClampedMLP, False),
        ("model.layers.1.mlp", SwappedMLP, False),
        ("model.layers.1.mlp", DropoutMLP, False),
        ("model.layers.1.mlp", DetachedMLP, False),
        ("model.rotary_emb", InterleavedRotaryEmbedding, False),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@torch.no_grad()
def test_a_near_miss_is_left(tiny, name, kind, is_replaced):
    model = tiny("llama", dtype=torch.float32)
    model.get_submodule(name).__class__ = kind
    expected, state = model(IDS).logits, torch.get_rng_state()
    report = patch(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert (name in report.replaced, name in report.left) == (is_replaced, not is_replaced)
    torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "changes", "fused"),
    [
        ("smollm3", {"no_rope_layers": [1, 0]}, [True, False]),
        ("olmo", {"clip_qkv": 8.0}, [False, False]),
        ("olmo", {}, [True, True]),
        ("gemma2", {}, [True, True]),
        ("gemma3_text", {}, [True, True]),
        ("cohere", {}, [False, False]),
    ],
    ids=str,
)
def test_attention_layers_are_told_apart_by_their_settings(tiny, kind, changes, fused):
    report = patch(tiny(kind, "meta", **changes))
    assert [f"model.layers.{at}.self_attn" in report.replaced for at in range(2)] == fused
    assert "attention" in report.replaced


@pytest.mark.parametrize("kind", [llama.LlamaRMSNorm, Gemma3RMSNorm, torch.nn.LayerNorm])
def test_a_norm_with_float32_weights_returns_the_dtype_that_it_did(tiny, kind):
    model, x = tiny("llama"), torch.randn(3, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    model.model.norm = kind(256)
    expected = model.model.norm(x)
    assert "model.norm" in patch(model).replaced
    torch.testing.assert_close(model.model.norm(x), expected, atol=0.02, rtol=0.01)
