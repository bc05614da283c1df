"""`patch` on models with hyper-connections, and on those with an indexer."""

import copy
import pickle
from collections import Counter

import pytest
import torch
from transformers import AutoConfig, AutoModel
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

from tileops.transformers import patch, unpatch
from tileops.transformers.parts import hyper_connections

IDS = torch.randint(512, (2, 40), generator=torch.Generator().manual_seed(0))
# Each token takes every expert, so that rounding cannot pick another.
COMMON = {
    "q_lora_rank": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "index_n_heads": 32,
    "index_topk": 8,
}
INDEXED = {
    **COMMON,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "n_group": 1,
    "topk_group": 1,
    "mlp_layer_types": ["dense", "sparse"],
}
MODELS = {
    "deepseek_v32": INDEXED,
    "glm_moe_dsa": {**INDEXED, "indexer_types": ["full", "shared"]},
    "deepseek_v4": {
        **COMMON,
        "num_key_value_heads": 1,
        "intermediate_size": 128,
        "index_topk": 4,
        "sliding_window": 6,
        "o_groups": 2,
        "o_lora_rank": 32,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
        "mlp_layer_types": ["hash_moe", "moe"],
    },
    "glm5_next_text": {
        **INDEXED,
        "layer_types": ["linear_attention", "deepseek_sparse_attention"],
        "index_kpool": 2,
        "linear_num_heads": 2,
        "linear_head_dim": 64,
    },
}
CONNECTED = ("deepseek_v4", "glm5_next_text")


@pytest.fixture
def build(tiny):
    def make(kind, device="cpu", dtype=torch.float32, **changes):
        if kind != "glm5_next_text":
            return tiny(kind, device, dtype, **MODELS[kind] | changes).model
        sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
        config = AutoConfig.for_model(kind, **sizes, **MODELS[kind], num_hidden_layers=2, pad_token_id=None)
        torch.manual_seed(0)
        model = AutoModel.from_config(config, experts_implementation="eager")  # It has no causal LM.
        for weight in model.parameters():
            weight.data = (weight + torch.randn_like(weight) / 16).bfloat16()
        return model.to(device, dtype).eval()

    return make


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def counted(name, function):
        return lambda *given, **named: counts.update([name]) or function(*given, **named)

    for name in "mhc_pre", "mhc_post":
        monkeypatch.setattr(hyper_connections, name, counted(name, getattr(hyper_connections, name)))
    return counts


def states_and_gradients(model, ids=IDS):
    """The gradients of the hyper-connections are apart, or they would be lost among the others."""
    model.zero_grad()
    states = model(ids.to(model.device), use_cache=False).last_hidden_state
    noise = torch.randn(states.shape, generator=torch.Generator().manual_seed(1))
    (states * noise.to(model.device)).sum().backward()
    groups = {}
    for name, weight in model.named_parameters():
        if weight.grad is not None:
            groups.setdefault(name.rpartition("_hc.")[2] if "_hc." in name else "", []).append(weight.grad)
    return [states.detach(), *(torch.cat([one.flatten() for one in group]) for group in groups.values())]


@torch.no_grad()
def states_after_a_cache(model):
    cache = model(IDS[:, :-1], use_cache=True).past_key_values
    return [model(IDS[:, -1:], past_key_values=cache).last_hidden_state]


def assert_close(results, truths, tolerance=1e-4):
    for found, truth in zip(results, truths, strict=True):
        assert found.dtype == truth.dtype
        assert (found - truth).norm() <= tolerance * truth.norm()


@pytest.mark.parametrize("kind", MODELS)
def test_in_float32_a_model_computes_what_it_did_past_its_top_k(build, kind, calls):
    model = build(kind)
    expected = states_and_gradients(model) + states_after_a_cache(model)
    dense = copy.deepcopy(model)
    for module in dense.modules():
        if "index_topk" in vars(module):
            module.index_topk = 64
    assert (states_after_a_cache(dense)[0] - expected[-1]).norm() > 0.01 * expected[-1].norm()
    assert patch(model).replaced
    calls.clear()
    assert_close(states_and_gradients(model) + states_after_a_cache(model), expected)
    assert calls == ({"mhc_pre": 12, "mhc_post": 12} if kind in CONNECTED else {})


@pytest.mark.parametrize("kind", CONNECTED)
@pytest.mark.parametrize("autocast", [False, True])
def test_in_16_bits_training_is_as_near_to_float32_as_unpatched(build, kind, autocast, device):
    ids = IDS[:, :8]  # All keys are among the top k, so that rounding cannot pick another.
    truths = states_and_gradients(build(kind, device), ids)
    models = [build(kind, device, torch.float32 if autocast else torch.bfloat16).train() for _ in range(2)]
    assert {"layers.1", "layers.1.ffn_hc"} <= patch(models[1]).replaced.keys()
    for model in models:
        model.gradient_checkpointing_enable()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        unpatched, patched = (states_and_gradients(model, ids) for model in models)
    for ours, theirs, truth in zip(patched, unpatched, truths, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm() + 2**-7 * truth.norm()


@torch.no_grad()
def test_a_connection_takes_parameters_of_any_floats(build, device):
    model = build("deepseek_v4", device, torch.bfloat16)
    module = model.layers[0].attn_hc
    module.base.data = module.base.float()
    streams = torch.randn(2, 5, 4, 256, generator=torch.Generator().manual_seed(0)).to(device).bfloat16()
    expected = module(streams)
    patch(model)
    assert_close(module(streams), expected, 2**-8)


class TransposedHyperConnection(v4.DeepseekV4HyperConnection):
    def forward(self, hidden_streams):
        post, mix, x = super().forward(hidden_streams)
        return post, mix.mT, x


class ExactHyperConnection(v4.DeepseekV4HyperConnection):
    def forward(self, hidden_streams):
        post, mix, x = super().forward(hidden_streams)
        return post, mix / mix.sum(-2, keepdim=True), x


class FrozenHyperConnection(v4.DeepseekV4HyperConnection):
    def forward(self, hidden_streams):
        post, mix, x = super().forward(hidden_streams)
        return post, mix.detach(), x


class ScaledLayer(v4.DeepseekV4DecoderLayer):
    def forward(self, hidden_states, input_ids=None, **kwargs):
        return super().forward(hidden_states, input_ids, **kwargs) * 1.01


class UnmaskedLayer(v4.DeepseekV4DecoderLayer):
    def forward(self, hidden_states, input_ids=None, **kwargs):
        return super().forward(hidden_states, input_ids, **kwargs | {"attention_mask": None})


@pytest.mark.parametrize(
    "kind",
    [TransposedHyperConnection, ExactHyperConnection, FrozenHyperConnection, ScaledLayer, UnmaskedLayer],
)
def test_a_near_miss_is_left(build, kind):
    model = build("deepseek_v4", "meta")
    name = "layers.1" if issubclass(kind, v4.DeepseekV4DecoderLayer) else "layers.1.attn_hc"
    model.get_submodule(name).__class__ = kind
    replaced = patch(model).replaced
    assert name not in replaced
    assert name.replace("1", "0") in replaced


@pytest.mark.parametrize("changes", [{"hc_mult": 5}, {"hc_sinkhorn_iters": 65}, {"hidden_size": 36}], ids=str)
def test_sizes_that_the_kernels_do_not_take_are_reported(build, changes):
    report = patch(build("deepseek_v4", "meta", **changes))
    assert "no mHC of 2 to 4 streams" in report.left["layers.0.attn_hc"]
    assert "layers.0" not in report.replaced


@torch.no_grad()
def test_hooks_run_and_the_model_pickles_and_is_unpatched(build, calls):
    model = build("deepseek_v4")
    layer = model.layers[0]
    hooks = [
        layer.attn_hc.input_norm.register_forward_hook(lambda module, given, out: 2 * out),
        layer.ffn_hc.register_forward_hook(lambda module, given, out: (out[0] / 2, *out[1:])),
    ]
    expected = states_after_a_cache(model)
    patch(model)
    assert_close(states_after_a_cache(model), expected)
    for hook in hooks:
        hook.remove()
    copied = pickle.loads(pickle.dumps(model))
    unpatch(model)
    calls.clear()
    expected = states_after_a_cache(model)
    assert not calls
    assert_close(states_after_a_cache(copied), expected)
    assert calls == {"mhc_pre": 8, "mhc_post": 8}


@pytest.mark.nightly
def test_a_layer_compiles_whole(build):
    model = build("deepseek_v4", layer_types=["sliding_attention"] * 2)
    patch(model)
    layer = model.layers[1]
    layer.mlp.forward = lambda x, input_ids: x.sin()  # Transformers' experts have shapes that depend on data.
    expected = states_and_gradients(model)
    layer.compile(fullgraph=True, backend="aot_eager")
    assert_close(states_and_gradients(model), expected)
