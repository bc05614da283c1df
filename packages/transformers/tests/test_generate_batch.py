"""Transformers' continuous batching, on a patched model."""

import dataclasses
from collections import Counter

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import input_outputs

from tileops.transformers import attention, paged, patch, unpatch

WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "qwen3": {},
    "mistral": {},
    "gemma2": {**WINDOWS, "attn_logit_softcapping": 2.0},
    "gpt_oss": {**WINDOWS, "num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size": 128},
}
NEW = 6


def generate_batch(model, given, **options):
    """Prompts are split over batches, cross pages, and wait for one another."""
    names = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
    sizes = {"page_size" if "page_size" in names else "block_size": 16, "max_batch_tokens": 48}
    config = ContinuousBatchingConfig(**sizes, num_blocks=64, max_requests_per_batch=3)
    greedy = GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1)
    outputs = model.generate_batch(given, greedy, config, **options).values()
    by_prompt = {tuple(one.prompt_ids): one.generated_tokens for one in outputs}
    return [by_prompt[tuple(prompt)] for prompt in given]


@torch.no_grad()
def assert_greedy(model, given, results, tolerance):
    model.set_attn_implementation("eager")
    for prompt, new in zip(given, results, strict=True):
        logits = model(torch.tensor([prompt + new], device=model.device)).logits[0, len(prompt) - 1 : -1]
        assert len(new) == NEW
        assert (logits.amax(-1) - logits[range(NEW), new]).max() <= tolerance


@pytest.fixture
def calls(monkeypatch):
    counts, run = Counter(), paged.run
    monkeypatch.setattr(paged, "run", lambda op, *inputs: counts.update([op.spec.name]) or run(op, *inputs))
    return counts


@pytest.mark.parametrize(
    "kind",
    ["qwen3", "gemma2", *[pytest.param(kind, marks=pytest.mark.nightly) for kind in ("mistral", "gpt_oss")]],
)
def test_it_runs_on_the_ops_and_gives_the_greedy_tokens(tiny, prompts, kind, device, calls):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model, given = tiny(kind, device, dtype, **MODELS[kind]), prompts(14, 1, 60, 30, 5)
    patch(model)
    results = generate_batch(model, given)
    assert_greedy(
        tiny(kind, device, torch.float32, **MODELS[kind]), given, results, 1e-4 if device == "cpu" else 0.1
    )
    assert calls["GQAVarlenFwdOp"]
    assert bool(calls["GQAPagedFwdOp"]) == (kind == "qwen3")  # Transformers has no block table for a window.
    assert model.config._attn_implementation == attention.NAME


@pytest.mark.gpu
@pytest.mark.full
def test_a_busy_default_stream_does_not_clear_the_first_batch(tiny, prompts, monkeypatch):
    reset = input_outputs.HostDeviceIOPair.reset

    def delayed(pair):
        torch.cuda.synchronize()
        busy = torch.cuda.Event()
        torch.cuda._sleep(10**8)
        reset(pair)
        busy.record()
        pending.append(busy)

    def first_copy(pair, *arguments):
        assert all(event.query() for event in pending)
        transfer(pair, *arguments)

    pending, transfer = [], input_outputs.HostDeviceIOPair.transfer_inputs_h2d
    monkeypatch.setattr(input_outputs.HostDeviceIOPair, "reset", delayed)
    monkeypatch.setattr(input_outputs.HostDeviceIOPair, "transfer_inputs_h2d", first_copy)
    model, given = tiny("gemma2", "cuda", **MODELS["gemma2"]), prompts(14, 1, 60, 30, 5)
    patch(model)
    results = generate_batch(model, given)
    assert pending
    assert_greedy(tiny("gemma2", "cuda", torch.float32, **MODELS["gemma2"]), given, results, 0.1)


def test_a_padded_step_writes_no_key_for_its_padding():
    table, holder = torch.tensor([[4, 2], [7, -1], [-1, -1]], dtype=torch.int32), torch.zeros(())
    cu_seqlens_k = torch.tensor([0, 17, 33, 33], dtype=torch.int32)
    step = paged._step(0, holder, cu_seqlens_k, table, 16)
    assert (step.slots.tolist(), step.kv_lens.tolist()) == ([32, 127, -1], [17, 16, 0])
    cu_seqlens_k[1:] += 1  # A graph is captured from the very tensors of an earlier pass.
    assert paged._step(1, holder, cu_seqlens_k, table, 16) is step
    assert paged._step(0, holder, cu_seqlens_k, table, 16).slots.tolist() == [33, 127, -1]


@pytest.mark.nightly
def test_a_manager_that_is_kept_serves_again_but_not_after_unpatch(tiny, prompts, calls):
    model, exact, given = tiny("qwen3"), tiny("qwen3", dtype=torch.float32), prompts(20, 3)
    patch(model)
    for some in given, given[:1]:
        assert_greedy(exact, some, generate_batch(model, some, persistent_manager=True), 0.1)
    assert calls.pop("GQAPagedFwdOp")
    unpatch(model)
    assert_greedy(exact, given, generate_batch(model, given), 0.1)
    assert "GQAPagedFwdOp" not in calls


@pytest.mark.parametrize(("head_dim", "is_patched"), [(12, True), (64, False)])
def test_other_models_keep_the_attention_of_transformers(tiny, prompts, calls, head_dim, is_patched):
    model, given = tiny("qwen3", dtype=torch.float32, head_dim=head_dim), prompts(20, 3)
    if is_patched:
        patch(model)
    before = model.config._attn_implementation
    results = generate_batch(model, given)
    assert (model.config._attn_implementation, calls) == (before, {})
    assert_greedy(tiny("qwen3", dtype=torch.float32, head_dim=head_dim), given, results, 1e-4)
