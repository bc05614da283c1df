"""The text layers of vision-language models, whose positions have three axes, rotate by the op."""

import pytest
import torch
from transformers import AutoConfig, AutoModel

from tileops import rope
from tileops.transformers import patch


@pytest.mark.parametrize("kind", ["qwen2_5_vl_text", "qwen3_vl_text"])
def test_three_axes(kind, device, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "vocab_size": 64}
    config = AutoConfig.for_model(
        kind,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10]},
        **sizes,
    )
    torch.manual_seed(0)
    model = AutoModel.from_config(config).to(device)
    ids, positions = torch.randint(64, (2, 9)).to(device), torch.randint(30, (3, 2, 9)).to(device)
    grad = torch.randn(2, 9, 256).to(device)

    def run():
        first = model(ids, position_ids=positions, use_cache=True)
        states = first.last_hidden_state
        later = model(ids[:, :1], position_ids=positions[..., :1], past_key_values=first.past_key_values)
        weight = model.layers[0].self_attn.k_proj.weight
        return states, later.last_hidden_state, *torch.autograd.grad(states, weight, grad)

    expected = run()
    patch(model)
    name = "fused_qk_norm_rope" if hasattr(model.layers[0].self_attn, "q_norm") else "apply_rope"
    calls, rotate = [], getattr(rope, name)
    monkeypatch.setattr(rope, name, lambda q, *rest, **named: calls.append(q) or rotate(q, *rest, **named))
    torch.testing.assert_close(run(), expected, rtol=1e-3, atol=1e-3)
    assert sum(not q.is_meta for q in calls) == 4
