"""`patch` on DeepSeek V4's attention, with a layer of each kind, held to transformers in float32."""

import copy
import inspect

import pytest
import torch
from transformers import AutoModel, DynamicCache
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

from tileops.core import building_for, dispatch, stated_facts
from tileops.transformers import patch
from tileops.transformers.decoder import sparse_attention
from tileops.transformers.parts import compressed_attention

SIZES = {
    "num_hidden_layers": 3,
    "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    "mlp_layer_types": ["moe"] * 3,
    "head_dim": 512,
    "num_key_value_heads": 1,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 6,
    "index_n_heads": 32,
    "index_topk": 4,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "intermediate_size": 128,
}
IDS = torch.randint(512, (2, 37), generator=torch.Generator().manual_seed(1))
REAL = torch.arange(37) >= torch.tensor([[0], [9]])
POSITIONS = (REAL.cumsum(1) - 1).clamp(min=0)
LAYERS = [f"layers.{index}.self_attn" for index in range(3)]

pytestmark = pytest.mark.skipif(
    "cache" in inspect.signature(v4.DeepseekV4Attention.forward).parameters,
    reason="this transformers has another compressor",
)


@pytest.fixture
def build(tiny, monkeypatch):
    monkeypatch.setattr(sparse_attention, "_MOST_LOGITS", 300)
    monkeypatch.setenv("TILEOPS_CHECK_CONTENTS", "1")
    return lambda device="cpu", dtype=torch.float32, **changes: (
        tiny("deepseek_v4", device, dtype, **SIZES | changes).model
    )


@pytest.fixture
def served(monkeypatch):
    """Has an item for each call of attention that goes to the op."""
    calls, run = [], compressed_attention.run
    monkeypatch.setattr(
        compressed_attention, "run", lambda *given: calls.append(given[1].is_meta) or run(*given)
    )
    return calls


def error(found, truth):
    return ((found.float().cpu() - truth).norm() / truth.norm()).item()


def training_step(model):
    inputs = [one.to(model.device) for one in (IDS, REAL, POSITIONS)]
    states = model.train()(*inputs, use_cache=False).last_hidden_state
    noise = torch.randn(states.shape, generator=torch.Generator().manual_seed(1))
    weights = [one for name, one in model.named_parameters() if "self_attn" in name and "indexer" not in name]
    return [states, *torch.autograd.grad((states * noise.to(model.device)).sum(), weights)]


@torch.no_grad()
def in_pieces(model):
    ids, real, positions = (one.to(model.device) for one in (IDS, REAL, POSITIONS))
    cache = DynamicCache(config=model.config)
    return [
        model.eval()(ids[:, start:end], real[:, :end], positions[:, start:end], cache).last_hidden_state
        for start, end in ((0, 3), (3, 18), (18, 31), (31, 32), (32, 33))
    ]


@pytest.mark.parametrize(("run", "passes"), [(training_step, 1), (in_pieces, 5)])
def test_in_float32_it_computes_what_it_did(build, served, run, passes):
    model = build()
    truths = run(model)
    assert patch(model).replaced.keys() >= {*LAYERS}
    served.clear()
    assert max(map(error, run(model), truths)) < 1e-4
    assert len(served) == 3 * passes


@pytest.mark.parametrize("run", [training_step, in_pieces])
def test_in_bfloat16_it_is_as_near_to_float32_as_unpatched(build, device, run):
    """Every entry is listed, so that no close call of the indexer counts."""
    unpatched = build(device, torch.bfloat16, index_topk=16)
    model = copy.deepcopy(unpatched)
    assert patch(model).replaced.keys() >= {*LAYERS}
    for ours, theirs, truth in zip(run(model), run(unpatched), run(build(index_topk=16)), strict=True):
        assert error(ours, truth) <= 2 * error(theirs, truth) + 2**-7


@torch.no_grad()
def test_in_fp8_the_indexer_chooses_nearly_as_in_float32(build, device, monkeypatch):
    """Chance would have half of the entries in common."""
    model, exact, ours, theirs = build(device, torch.bfloat16), build(), [], []
    patch(model)
    listed = compressed_attention._listed_entries
    monkeypatch.setattr(
        compressed_attention, "_listed_entries", lambda *given: ours.append(listed(*given)) or ours[-1]
    )
    exact.layers[0].self_attn.compressor.indexer.register_forward_hook(lambda *given: theirs.append(given[2]))
    model(IDS.to(device))
    exact(IDS)
    assert (ours[0].cpu()[:, 27:, :, None] == theirs[0][:, 27:, None]).any(3).float().mean() > 0.9


@pytest.mark.parametrize("case", ["hook", "weights", "bias", "no window"])
@torch.no_grad()
def test_what_the_ops_cannot_do_is_handed_back(build, served, case):
    model = build()
    distances = torch.arange(37)[:, None] - torch.arange(37)
    causal = torch.where(distances >= 0, 0, -torch.inf).expand(2, 1, -1, -1)
    given = {
        "weights": {"output_attentions": True},
        "bias": {"attention_mask": causal.masked_fill(distances >= 6, -torch.inf) - distances / 2},
        "no window": {"attention_mask": causal},
    }.get(case, {})
    if case == "hook":
        model.layers[0].self_attn.compressor.indexer.scorer.register_forward_hook(lambda *given: -given[2])
    truth = model(IDS, **given).last_hidden_state
    patch(model)
    served.clear()
    out = model(IDS, **given)
    assert error(out.last_hidden_state, truth) < 1e-4
    assert len(served) == (2 if case == "hook" else 0)
    assert len(out.attentions or ()) == (3 if case == "weights" else 0)


def test_a_layer_that_computes_something_else_is_left(build):
    model = build("meta")
    model.layers[0].self_attn.compressor.indexer.scorer.softmax_scale *= -1
    report = patch(model)
    assert "no attention like DeepSeek V4's" in report.left[LAYERS[0]]
    assert report.replaced.keys() >= {*LAYERS[1:]}


def test_the_kernels_take_every_call(build):
    model, ids = build("meta", torch.bfloat16), IDS.to("meta")
    patch(model)
    always = {"FP8LightningIndexerFwdOp", "TopKSelectFwdOp", "KVCompressFwdOp", "DSADenseFwdOp"}
    with building_for(stated_facts(90), compile=False):
        with dispatch.recording() as choices:
            model(ids).last_hidden_state.sum().backward()
        assert {choice.op for choice in choices} >= {*always, "DSADenseBwdOp"}
        cache = DynamicCache(config=model.config)
        for piece in ids[:, :32].split([31, 1], 1):
            with torch.no_grad(), dispatch.recording() as choices:
                model(piece, past_key_values=cache)
            assert {choice.op for choice in choices} >= always


def test_a_model_runs_in_the_dtypes_that_transformers_loads(build, tmp_path):
    model = build(dtype=torch.bfloat16, index_topk=64)
    model.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert loaded.norm.weight.dtype == torch.float32
    assert patch(loaded) == patch(loaded)
    truth = training_step(copy.deepcopy(model).float())
    for found, unpatched, true in zip(training_step(loaded), training_step(model), truth, strict=True):
        assert error(found, true) <= 2 * error(unpatched, true) + 0.02
