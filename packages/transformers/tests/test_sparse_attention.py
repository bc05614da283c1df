"""`generate` with an indexer. `test_architectures.py` also holds these models to transformers."""

import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from tileops.core import compile_count, stated_facts
from tileops.core.program import programs_for
from tileops.transformers import generate, quantize_fp8
from tileops.transformers.decoder import Decoder, Indexer, sparse_attention
from tileops.transformers.engine import graphs, loop, scheduler

TOP_K = 24
SIZES = {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "index_n_heads": 32,
    "index_topk": TOP_K,
    "mlp_layer_types": ["dense", "dense"],
}
KINDS = {"deepseek_v32": {}, "glm_moe_dsa": {"indexer_types": ["full", "shared"]}}


@pytest.fixture
def build(tiny):
    return lambda kind, *given, **changes: tiny(kind, *given, **SIZES | KINDS[kind] | changes)


@pytest.fixture
def in_slices(monkeypatch):
    """Slices end within sequences, and differ between the indexer and attention."""
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 112)
    monkeypatch.setattr(sparse_attention, "_MOST_LOGITS", 5000)
    monkeypatch.setattr(sparse_attention, "_MOST_QUERIES", 64)
    monkeypatch.setenv("TILEOPS_CHECK_CONTENTS", "1")


@pytest.mark.usefixtures("in_slices")
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_slices_and_a_cache_that_grows_change_nothing(build, prompts, kind, monkeypatch):
    monkeypatch.setattr(loop, "_page_pool", lambda *given: loop.PagePool(128, 1, 64))
    model, given = build(kind, "cpu", torch.float32), prompts(30, 127, 5, 140)
    results = generate(model, given, max_new_tokens=4, logprobs=True)
    for prompt, new, found in zip(given, *results, strict=True):
        truth = model(torch.tensor([prompt + new])).logits[0, -5:-1].log_softmax(-1)[range(4), new]
        assert found == pytest.approx(truth.tolist(), abs=1e-3)


@pytest.mark.usefixtures("in_slices")
@pytest.mark.parametrize(
    ("kind", "dtype", "fp8"),
    [
        ("deepseek_v32", torch.bfloat16, False),
        ("glm_moe_dsa", torch.float16, False),
        ("glm_moe_dsa", torch.bfloat16, True),
    ],
    ids=str,
)
@torch.no_grad()
def test_in_fp8_the_indexer_chooses_nearly_as_in_float32(
    build, prompts, device, kind, dtype, fp8, monkeypatch
):
    """Chance would have a third of the keys in common."""
    one_layer = {"num_hidden_layers": 1, "mlp_layer_types": ["dense"], "indexer_types": ["full"]}
    model, exact = build(kind, device, dtype, **one_layer), build(kind, "cpu", torch.float32, **one_layer)
    if dtype == torch.float16:  # As transformers loads it.
        model.model.layers[0].self_attn.indexer.weights_proj.float()
    if fp8:
        quantize_fp8(model)
    ours, theirs, call = [], [], Indexer.__call__

    def recorded(*given):
        selection = call(*given)
        if not selection.indices.is_meta:  # On a GPU, a dry run comes first.
            ours.extend(selection.indices[selection.kv_lens > 0].flatten(1).tolist())
        return selection

    monkeypatch.setattr(Indexer, "__call__", recorded)
    monkeypatch.setattr(graphs.Workspace, "run", lambda self, key, step: step())
    (prompt,) = prompts(126)
    (new,) = generate(model, [prompt], max_new_tokens=7)
    exact.model.layers[0].self_attn.indexer.register_forward_hook(
        lambda *given: theirs.extend(given[2][0].tolist())
    )
    exact(torch.tensor([prompt + new[:-1]]))
    assert len(ours) == len(theirs) == 132
    for position in range(TOP_K):
        assert ours[position] == [*range(position + 1), *[-1] * (TOP_K - position - 1)]
    common = [len(set(found) & set(wanted)) / TOP_K for found, wanted in zip(ours, theirs, strict=True)]
    for part in common[TOP_K:112], common[112:126], common[126:]:  # Two chunks, and decoding.
        assert sum(part) / len(part) > 0.9


class PeakMemory(TorchFunctionMode):
    """Counts the bytes of the tensors that are made within it, for as long as each lives."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._live = weakref.WeakKeyDictionary()

    def __torch_function__(self, function, types, given=(), named=None):
        def storages(tree):
            return [one.untyped_storage() for one in tree_leaves(tree) if isinstance(one, torch.Tensor)]

        results = function(*given, **named or {})
        for storage in set(storages(results)) - set(storages((given, named))):
            self._live[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self._live.values()))
        return results


def test_deepseek_v32_prefills_131072_tokens_in_2_gib_of_scratch_memory(monkeypatch):
    """The kernels' own counts too. There are two layers, as the last one runs its experts on one token."""
    config = AutoConfig.for_model("deepseek_v32", num_hidden_layers=2, first_k_dense_replace=0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    peaks, call = [], Decoder.__call__

    def measured(*given):
        with PeakMemory() as memory:
            logits = call(*given)
        peaks.append(memory.peak)
        return logits

    monkeypatch.setattr(Decoder, "__call__", measured)
    with programs_for(stated_facts(90)):
        generate(model, [[0] * 131072], max_new_tokens=1)
    assert len(peaks) == 131072 // scheduler.PREFILL_CHUNK
    assert 2**30 < max(peaks) < 2**31


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_lora_rank": 128}, r"kv_lora_rank is in \[512\], got 128"),
        ({"qk_rope_head_dim": 128}, "qk_rope_head_dim is in"),
        ({"index_head_dim": 64}, "index_head_dim is in"),
        ({"index_n_heads": 12}, "index_n_heads is in"),
        ({"index_topk": 0}, "index_topk of at least 1 in model.layers.0.self_attn.indexer"),
        ({"indexer_types": ["shared", "full"]}, "an indexer in model.layers.0.self_attn"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_what_the_kernels_do_not_take_is_refused_by_name(build, changes, message):
    with pytest.raises(ValueError, match=message):
        generate(build("glm_moe_dsa", "meta", **changes), [[1]])


def test_only_an_indexer_has_a_layer_norm_and_it_has_no_other(build):
    for name, norm in ("indexer.k_norm", "kv_a_layernorm"), ("kv_a_layernorm", "indexer.k_norm"):
        model = build("deepseek_v32", "meta")
        module = model.model.layers[0].self_attn
        module.get_submodule(name).__class__ = type(module.get_submodule(norm))
        with pytest.raises(ValueError, match=f"own module .* in model.layers.0.self_attn.{name}"):
            generate(model, [[1]])


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_graphs_decode_as_eager_steps_do_and_new_lengths_compile_nothing(build, prompts, kind, monkeypatch):
    model, given = build(kind, "cuda", index_topk=256), prompts(250, 20, 700)
    expected = generate(model, given, max_new_tokens=12, logprobs=True)
    compiled = compile_count()
    for lengths in (513,), (300, 301), (1000, 1, 9):
        generate(model, prompts(*lengths), max_new_tokens=4, logprobs=True)
    assert compile_count() == compiled
    monkeypatch.setattr(graphs.Workspace, "run", lambda self, key, step: step())
    assert generate(model, given, max_new_tokens=12, logprobs=True) == expected
