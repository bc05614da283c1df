"""A patched model's step of decoding, in which the layers give their norms and residuals to the GEMMs."""

import copy
from collections import Counter

import pytest
import torch
from transformers import CompileConfig, DynamicCache
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from tileops.core import Op
from tileops.transformers import patch

IDS = torch.randint(512, (2, 9), generator=torch.Generator().manual_seed(0))
# The fused GEMVs take no smaller layers.
WIDE = {"hidden_size": 2048, "intermediate_size": 2048, "num_attention_heads": 32, "num_hidden_layers": 1}
A_LAYER = {"FusedGemvFwdOp": 4, "FusedQKNormRoPEFwdOp": 1, "GQADenseLseFwdOp": 1}


@torch.no_grad()
def step(model, ids, before=lambda: None, **options):
    ids, cache = ids.to(model.device), DynamicCache(config=model.config)
    model(ids[:, :-1], past_key_values=cache)
    before()
    return model(ids[:, -1:], past_key_values=cache, **options)


@pytest.mark.parametrize(
    ("kind", "changes", "batch"),
    [
        ("qwen3", WIDE, 1),
        ("qwen3", {}, 2),
        ("qwen2", {}, 1),
        ("qwen3_moe", {}, 2),
        ("llama", {"mlp_bias": True}, 2),
    ],
    ids=["wide", "batch", "biases", "experts", "mlp_bias"],
)
def test_a_step_is_as_near_to_float32_as_it_was(tiny, kind, changes, batch, device):
    model = tiny(kind, device, **changes)
    exact, patched = copy.deepcopy(model).float(), copy.deepcopy(model)
    assert "model.layers.0" in patch(patched).replaced
    ours, theirs, truth = (
        step(one, IDS[:batch], output_hidden_states=True) for one in (patched, model, exact)
    )
    for found, other, true in zip(
        *[(one.logits, *one.hidden_states) for one in (ours, theirs, truth)], strict=True
    ):
        assert found.shape == true.shape
        assert (found - true).norm() <= 2 * (other - true).norm() + 2**-7 * true.norm()


def test_a_layer_is_six_ops_eagerly_and_with_a_static_cache(tiny, monkeypatch):
    model, calls, call, graphs = tiny("qwen3", **WIDE), Counter(), Op.__call__, []
    patch(model)
    with monkeypatch.context() as context:
        context.setattr(Op, "__call__", lambda op, *inputs: calls.update([op.spec.name]) or call(op, *inputs))
        step(model, IDS[:1], calls.clear)
    assert calls == {**A_LAYER, "RMSNormFwdOp": 1, "LinearFwdOp": 1}

    config = CompileConfig(
        backend=lambda graph, inputs: graphs.append(graph) or graph, mode=None, fullgraph=True
    )
    config._compile_all_devices = True
    options = {"max_new_tokens": 4, "do_sample": False}
    tokens = model.generate(IDS[:1], cache_implementation="static", compile_config=config, **options)
    assert torch.equal(tokens, model.generate(IDS[:1], **options))
    (graph,) = graphs
    assert sum("tileops" in str(node.target) for node in graph.graph.nodes) == calls.total()


@pytest.mark.parametrize(
    "name",
    [
        "input_layernorm",
        "self_attn",
        "self_attn.k_norm",
        "self_attn.o_proj",
        "post_attention_layernorm",
        "mlp",
        "mlp.act_fn",
        "mlp.down_proj",
    ],
)
def test_a_module_with_a_hook_is_called(tiny, name):
    model, calls = tiny("qwen3"), []
    patch(model)
    expected = step(model, IDS).logits
    model.model.layers[0].get_submodule(name).register_forward_hook(lambda *call: calls.append(call))
    torch.testing.assert_close(step(model, IDS, calls.clear).logits, expected, atol=0.1, rtol=0)
    assert len(calls) == 1


class ParallelLayer(LlamaDecoderLayer):
    def forward(self, hidden_states, *given, **named):
        own = super().forward(hidden_states, *given, **named)
        return own + self.mlp(self.input_layernorm(hidden_states))

    forward.__wrapped__ = LlamaDecoderLayer.forward


def test_a_layer_that_is_arranged_otherwise_is_left(tiny):
    model = tiny("llama", "meta")
    model.model.layers[0].__class__ = ParallelLayer
    assert patch(model).replaced.keys() & {"model.layers.0", "model.layers.1"} == {"model.layers.1"}
    assert "model.layers.0" not in patch(tiny("granite", "meta", residual_multiplier=0.5)).replaced
