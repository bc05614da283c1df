"""Continuous batching changes when a token is computed, and not which."""

import random

import pytest
import torch

from tileops.transformers import generate
from tileops.transformers.engine import loop, runner, scheduler
from tileops.transformers.engine.pages import PagePool
from tileops.transformers.engine.scheduler import Request, Scheduler
from tileops.transformers.settings import Settings


@pytest.mark.parametrize("seed", range(40))
def test_the_scheduler_finishes_every_request_and_shares_no_page(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", rng.choice([9, 40]))
    requests = [Request([0] * rng.randint(1, 30), Settings(rng.randint(1, 30))) for _ in range(12)]
    stops_at = {request: rng.randint(1, 40) for request in requests}
    pool, rows = PagePool(4, 1, rng.choice([2, 15, 20, 500])), rng.randint(1, 8)
    chooser, in_flight, written = Scheduler(requests, pool, rows, mixed=bool(seed % 2)), None, {}
    while (step := chooser.next_step()) or in_flight:
        spans = (
            [(one, range(one.cached - 1, one.cached)) for one in step.decodes] + step.prefills if step else []
        )
        assert len({request.row for request, _ in spans}) == len(spans) <= rows
        assert sum(len(span) for _, span in spans) <= scheduler.PREFILL_CHUNK
        for request, span in spans:
            assert request in step.decodes or span.stop <= len(request.prompt) + len(request.tokens)
            slots = [(request.pages[at // 4], at % 4) for at in range(span.stop)]
            written |= {slots[at]: (request, at) for at in span}
            assert [written[slot] for slot in slots] == [(request, at) for at in range(span.stop)]
            assert max(request.pages) < pool.capacity
        for request in in_flight.sampled if in_flight else ():
            if not request.has_stopped:
                request.tokens.append(0)
                request.has_stopped = len(request.tokens) == stops_at[request]
        in_flight = step
    assert [len(one.tokens) for one in requests] == [
        min(stops_at[one], one.settings.max_new_tokens) for one in requests
    ]


@pytest.mark.parametrize(("later", "tokens"), [(50, 8192), (9, 2048)])
def test_prefill_takes_more_steps_only_if_decoding_needs_them_anyway(later, tokens):
    requests = [Request([0] * 4096, Settings(count)) for count in (50, 50, later, later, later)]
    chooser = Scheduler(requests, PagePool(128, 1, 999), 5, mixed=True)
    steps = [chooser.next_step() for _ in range(2)]
    assert [len(step.decodes) + sum(len(span) for _, span in step.prefills) for step in steps] == [
        8192,
        tokens,
    ]


@pytest.mark.parametrize("pressure", ["waiting", "growth", "preemption"])
def test_each_prompt_gets_its_own_tokens(tiny, prompts, device, monkeypatch, pressure):
    model, given = tiny("qwen3", device), prompts(120, 3, 125, 40)
    counts, penalty, capacities, starts = [20, 5, 14, 9], 2.0, set(), []
    monkeypatch.setattr(loop, "_FIRST_NEW_TOKENS", 0)
    if pressure == "preemption":
        monkeypatch.setattr(loop, "free_memory", lambda workspace: 2**19)  # Three pages.
        given, counts = prompts(120, 125), [20, 14]
    reserve, admit = runner.Runner.reserve, runner.Sampler.admit
    monkeypatch.setattr(loop.DryRun, "build", lambda *arguments: None)  # It has runners of its own.
    monkeypatch.setattr(runner.Runner, "reserve", lambda self, n: capacities.add(n) or reserve(self, n))
    monkeypatch.setattr(
        runner.Sampler, "admit", lambda self, one: starts.append(one.tokens[:]) or admit(self, one)
    )
    if pressure == "growth":
        monkeypatch.setattr(loop, "PagePool", lambda size, capacity, limit: PagePool(size, 1, limit))
    max_batch = 2 if pressure == "waiting" else 4
    results = generate(model, given, max_new_tokens=counts, frequency_penalty=penalty, max_batch=max_batch)
    assert list(map(len, results)) == counts
    assert (max(capacities) > 4) == (pressure == "growth")
    assert any(starts) == (pressure == "preemption")
    truth = tiny("qwen3", device, torch.float32)
    for prompt, new in zip(given, results, strict=True):
        logits = truth(torch.tensor([prompt + new], device=device)).logits[0, len(prompt) - 1 : -1].cpu()
        is_chosen = torch.nn.functional.one_hot(torch.tensor(new), 512)
        logits -= penalty * (is_chosen.cumsum(0) - is_chosen)
        assert (logits.amax(-1) - logits[is_chosen == 1]).max() < 0.1
