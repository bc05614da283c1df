"""What `generate` keeps between calls on a GPU, and how it gets on with other threads."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tileops.core import compile_count
from tileops.transformers import generate
from tileops.transformers.engine import graphs

pytestmark = [pytest.mark.gpu, pytest.mark.full]


@pytest.fixture
def captures(monkeypatch):
    """Has an entry for each graph that is captured, none being kept from other tests."""
    log, capture = [], graphs._capture
    monkeypatch.setattr(graphs, "_idle", defaultdict(list))
    monkeypatch.setattr(graphs, "_capture", lambda *arguments: log.append(1) or capture(*arguments))
    return log


def test_graphs_are_kept_and_follow_the_weights(tiny, prompts, captures):
    model, given = tiny("qwen3", "cuda"), prompts(65)
    first = generate(model, given, max_new_tokens=9)
    with torch.inference_mode():
        assert generate(model, given, max_new_tokens=9) == first
    assert len(captures) == 1

    def in_place(layer):
        layer.mlp.down_proj.weight.data.neg_()

    def replaced(layer):
        layer.mlp.up_proj.weight = torch.nn.Parameter(layer.mlp.up_proj.weight.flip(0))

    def setting(layer):
        layer.self_attn.scaling *= 8

    fresh = tiny("qwen3", "cuda")
    for change, new_graphs in (in_place, 0), (replaced, 1), (setting, 1):
        for one in model, fresh:
            change(one.model.layers[0])
        before = len(captures)
        found = generate(model, given, max_new_tokens=9)
        assert len(captures) - before == new_graphs
        with pytest.MonkeyPatch.context() as eager:
            eager.setattr(graphs.Workspace, "run", lambda self, key, step: step())
            assert found == generate(fresh, given, max_new_tokens=9) != first
        first = found


def test_memory_follows_the_tokens_in_flight(tiny, prompts, monkeypatch):
    model, given = tiny("qwen3", "cuda"), prompts(*[65] * 4)
    stops = [[new[-1]] for new in generate(model, given, max_new_tokens=9)]
    monkeypatch.setattr(graphs, "KEPT_BYTES", 0)
    generate(model, given, max_new_tokens=9)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    generate(model, given, max_new_tokens=2**15, stop_tokens=stops)
    room_for_all = 4 * 2**15 * 2 * 2 * 2 * 64 * 2
    assert torch.cuda.max_memory_allocated() - before < room_for_all / 8
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("name", ["rand", "synchronize"])
def test_another_thread_may_draw_or_synchronize(tiny, prompts, captures, name):
    model, given, done = tiny("qwen3", "cuda"), prompts(65), threading.Event()
    expected = generate(model, given, max_new_tokens=6)

    def meddle():
        torch.cuda.manual_seed(0)
        drawn = []
        while not done.is_set():
            drawn.append(torch.rand(4, device="cuda")) if name == "rand" else torch.cuda.synchronize()
        return drawn

    with ThreadPoolExecutor(1) as thread:
        other = thread.submit(meddle)
        try:
            for weight in [model.lm_head.weight.clone() for _ in range(8)]:  # Each needs another graph.
                model.lm_head.weight = torch.nn.Parameter(weight)
                assert generate(model, given, max_new_tokens=6) == expected
        finally:
            done.set()
    assert len(captures) == 1 + 8
    torch.cuda.manual_seed(0)
    assert all(torch.equal(one, torch.rand(4, device="cuda")) for one in other.result()[:2000])


@pytest.mark.smoke
def test_a_streamer_may_use_gpu_memory(tiny, prompts):
    class Scribbler:
        def end(self):
            pass

        def put(self, tokens):
            [torch.zeros(size, device="cuda") for size in (1, 4096, 2**16) for _ in range(40)]
            torch.cuda.empty_cache()

    model, given = tiny("qwen3", "cuda"), prompts(1, 124, 3, 150, 40)
    expected = generate(model, given, max_new_tokens=9)
    assert generate(model, given, max_new_tokens=9, streamer=Scribbler()) == expected


def test_later_calls_compile_nothing_and_keep_no_more_memory(tiny, prompts):
    model = tiny("qwen3", "cuda")
    for _ in range(2):
        generate(model, prompts(65), max_new_tokens=4)
    compiled, reserved = compile_count(), torch.cuda.memory_reserved()
    for length in range(66, 129, 3):
        generate(model, prompts(length), max_new_tokens=4)
    assert compile_count() == compiled
    assert torch.cuda.memory_reserved() <= reserved + 2**22


def test_a_new_thread_for_each_request_keeps_no_more_memory(tiny, prompts):
    model, reserved = tiny("qwen3", "cuda"), []
    for _ in range(12):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(generate, model, prompts(65), max_new_tokens=4).result()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[1]


def test_forty_threads_at_once_get_their_own_tokens(tiny, prompts):
    model, given = tiny("qwen3", "cuda"), [prompts(length) for length in range(65, 105)]

    def run(prompt):
        return generate(model, prompt, max_new_tokens=6)

    expected = list(map(run, given))
    with ThreadPoolExecutor(len(given)) as threads:
        assert list(threads.map(run, given)) == expected


def test_memory_that_torch_has_cached_is_there_for_the_graph(tiny, prompts, monkeypatch):
    model = tiny("qwen3", "cuda")
    expected = generate(model, prompts(65), max_new_tokens=4)
    monkeypatch.setattr(graphs, "_idle", defaultdict(list))  # The next graph needs a new pool.
    torch.empty(2**28, dtype=torch.uint8, device="cuda")
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**20) / total)
    try:
        assert generate(model, prompts(65), max_new_tokens=4) == expected
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
