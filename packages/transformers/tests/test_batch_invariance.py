"""With `set_batch_invariant`, a token's logits are the same bits in any batch."""

import random
from contextlib import nullcontext

import pytest
import torch
from transformers import DynamicCache

from tileops.core import Op, set_batch_invariant
from tileops.records import capture
from tileops.transformers import generate, patch, quantize_fp8
from tileops.transformers.engine import runner, scheduler

pytestmark = pytest.mark.usefixtures("batch_invariant")

# With the switch off, one token would go to the fused GEMVs at these sizes.
WIDE = {"hidden_size": 2048, "intermediate_size": 2048, "num_attention_heads": 32}
MLA = {"kv_lora_rank": 128, "q_lora_rank": 128, "num_key_value_heads": 4, "first_k_dense_replace": 2}
MODELS = {
    "qwen3": WIDE,
    "qwen3/fp8": {},
    "llama": {"vocab_size": 2**15},
    "qwen3_moe": {},
    "mistral": {},
    "deepseek_v3": MLA,
    "glm_moe_dsa": {**MLA, "kv_lora_rank": 512, "index_topk": 200, "indexer_types": ["full", "shared"]},
}


def build(tiny, name, device):
    model = tiny(name.partition("/")[0], device, **MODELS[name])
    if name.endswith("fp8"):
        quantize_fp8(model)
    return model


@pytest.fixture
def ops(monkeypatch):
    called, call = [], Op.__call__
    monkeypatch.setattr(Op, "__call__", lambda op, *inputs: called.append(op) or call(op, *inputs))
    return called


@pytest.mark.parametrize("name", MODELS)
def test_generate_takes_the_same_ops_to_prefill_and_to_decode(tiny, name, ops, monkeypatch):
    model, steps, launch = build(tiny, name, "meta"), [], runner.Runner.launch

    def recorded(self, step):
        ops.clear()
        read = launch(self, step)
        steps.append(list(ops))
        return read

    monkeypatch.setattr(runner.Runner, "launch", recorded)
    generate(model, [[1] * 40, [2]], max_new_tokens=[3, 2])
    assert len(steps) == 3
    assert steps[0] == steps[1] == steps[2]


@torch.no_grad()
def test_so_does_a_patched_model(tiny, ops):
    model, steps = build(tiny, "qwen3", "meta"), []
    patch(model)
    cache = DynamicCache(config=model.config)
    for tokens in 9, 1:
        ops.clear()
        model(torch.empty(1, tokens, dtype=torch.int64, device="meta"), past_key_values=cache)
        steps.append(list(ops))
    assert steps[0] == steps[1]


@torch.no_grad()
def test_latent_attention_is_right_without_its_prefill(tiny, prompts):
    model, given = tiny("deepseek_v3", dtype=torch.float32, **MLA), prompts(20, 3)
    for prompt, new, found in zip(
        given, *generate(model, given, max_new_tokens=2, logprobs=True), strict=True
    ):
        truth = model(torch.tensor([prompt + new])).logits[0, -3:-1].log_softmax(-1)[range(2), new]
        assert found == pytest.approx(truth.tolist(), abs=1e-3)


def test_a_graph_is_not_kept_across_the_switch(tiny, monkeypatch):
    model, keys = tiny(device="meta"), []
    monkeypatch.setattr(runner.Workspace, "run", lambda self, key, step: keys.append(key))
    for enabled in True, True, False:
        set_batch_invariant(enabled)
        generate(model, [[1]], max_new_tokens=2)
    assert keys[0] == keys[1] != keys[2]


def test_recurrent_layers_are_refused_or_warned_of(tiny):
    model = tiny("lfm2")
    with pytest.raises(ValueError, match="batch-invariant with recurrent layers"):
        generate(model, [[1]])
    patch(model)
    with pytest.warns(UserWarning, match="not batch-invariant"):
        model(torch.tensor([[1, 2]]))


@torch.no_grad()
def test_a_patched_model_gives_the_same_logits_padded_packed_or_decoded(tiny, prompts, device):
    """On the CPU the references sum in torch's order, so there the logits are only close."""
    model, (prompt, other) = tiny("qwen3", device), prompts(70, 77)
    patch(model)

    def logits(ids, **given):
        given = {name: torch.tensor(x, device=device) if type(x) is list else x for name, x in given.items()}
        return model(torch.tensor(ids, device=device), **given).logits

    cache, mask = DynamicCache(config=model.config), [[0] * 7 + [1] * 70, [1] * 77]
    rows = [[0] * 7 + prompt, other]
    positions = [[0] * 7 + [*range(70)], [*range(77)]]
    pieces = [
        logits(
            [row[start:end] for row in rows],
            attention_mask=[row[:end] for row in mask],
            position_ids=[row[start:end] for row in positions],
            past_key_values=cache,
        )
        for start, end in [(0, 30), (30, 76), (76, 77)]
    ]
    alone = logits([prompt])[0]
    for found in (
        logits([prompt + [0] * 7, other], attention_mask=[mask[0][::-1], mask[1]])[0, :70],
        logits([other + prompt], position_ids=[[*range(77), *range(70)]])[0, 77:],
        torch.cat(pieces, 1)[0, 7:],
    ):
        torch.testing.assert_close(found, alone, atol=0.1 if device == "cpu" else 0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("batches", [3, pytest.param(200, marks=pytest.mark.full)])
def test_each_prompt_has_one_bit_pattern_in_random_batches(tiny, prompts, name, batches, monkeypatch):
    model, rng = build(tiny, name, "cuda"), random.Random(0)
    given = prompts(1, 5, 63, 127, 130, *([300, 1500, 5000] if batches > 3 else []))
    alone = [generate(model, [prompt], max_new_tokens=4, logprobs=True) for prompt in given]
    weights = [1 / max(len(prompt), 130) for prompt in given]  # Or the longest would be most of the time.
    for _ in range(batches):
        monkeypatch.setattr(scheduler, "PREFILL_CHUNK", rng.choice([48, 200, 8192]))
        size = rng.randint(2, 2 + batches // 3)
        chosen = [(at, rng.randrange(3)) for at in rng.choices(range(len(given)), weights, k=size)]
        # The first tokens that were decoded are now prefilled.
        batch = [given[at] + alone[at][0][0][:known] for at, known in chosen]
        counts = [4 - known for _, known in chosen]
        with capture.ignoring() if batches > 3 else nullcontext():
            results = generate(
                model, batch, max_new_tokens=counts, logprobs=True, max_batch=rng.choice([2, 7, 256])
            )
        for (at, known), *found in zip(chosen, *results, strict=True):
            assert found == [values[0][known:] for values in alone[at]]
