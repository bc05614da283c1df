"""Whole models in bfloat16 with random weights, against transformers as it comes, by the host's clock.

Decode is the median gap between tokens, prefill the time to the first token of a call, and each is taken
after a call that warms it up. The compiled peer is ``model.generate`` with a static cache of just the length
needed.
"""

import statistics
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tileops.bench import plugin
from tileops.bench.results import Measured, Row
from tileops.core import compile_count, roofline
from tileops.records import capture
from tileops.transformers import generate, patch, quantize_fp8, unpatch

QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "head_dim": 128,
}
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
GPU = torch.device("cuda")


def random_model(kind, sizes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind, num_attention_heads=32, num_key_value_heads=8, bos_token_id=None, eos_token_id=None, **sizes
    )
    with GPU:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@pytest.fixture(scope="module")
def qwen():
    return random_model("qwen3", QWEN3_8B)


class Clock:
    """A streamer that notes when the call began, and when each token came."""

    def __init__(self):
        torch.cuda.synchronize()
        self.start, self.times = time.perf_counter(), []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        del self.times[0]  # The prompt.


def ours(model, ids, count):
    clock = Clock()
    generate(model, ids, max_new_tokens=count, streamer=clock)
    return clock


def theirs(model, ids, count, **options):
    clock = Clock()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        streamer=clock,
        **options,
    )
    return clock


def patched(model, ids, count):
    patch(model)
    try:
        return theirs(model, ids, count)
    finally:
        unpatch(model)


def watched_if(is_warm_up):
    """The record's fingerprint is of the calls of a warm-up, since noting them takes time."""
    return capture.watching() if is_warm_up else nullcontext()


def measured(seconds):
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return Measured(round(1e6 * median, 1), round((high - low) / median, 4), 0.0)


def report(op, case, times, flops, nbytes, remark=""):
    own = times.pop("tileops")
    share = roofline.roofline_share(
        flops, nbytes, roofline.tensor_core_roof(torch.bfloat16), own.device_us, GPU
    )
    plugin.report(Row(op, case, "model", (), own, times, round(share, 4), remark))


def prompts(batch, length):
    return torch.randint(100_000, (batch, length), generator=torch.Generator().manual_seed(0)).to(GPU)


def weights_in(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters())


def test_prefill(qwen):
    ids, runs = prompts(1, 4096), {"tileops": ours, "eager": theirs, "patched": patched}
    seconds = {name: [] for name in runs}
    for repeat in range(8):
        for name, run in runs.items():
            with watched_if(repeat == 0):
                clock = run(qwen, ids, 1)
            seconds[name].append(clock.times[0] - clock.start)
    times = {name: measured(each[1:]) for name, each in seconds.items()}
    flops = 2 * 4096 * weights_in(qwen.model.layers) + 36 * 2 * 4096**3
    report(
        "patch", "patch: prefill 4096", {"tileops": times.pop("patched"), "eager": times["eager"]}, flops, 0
    )
    for _ in range(2):  # The second process finds its kernels in the cache.
        output = subprocess.run(
            [sys.executable, __file__], check=True, stdout=subprocess.PIPE, text=True
        ).stdout
        first, compiled, later = output.split()[-3:]
        if compiled == "0":
            break
    assert (compiled, later) == ("0", "0")
    report(
        "generate", "generate: prefill 4096", times, flops, 0, f"A new process: first token after {first} s"
    )


@pytest.mark.parametrize(("batch", "context"), [(1, 128), (32, 2048)])
def test_decode(qwen, batch, context):
    ids, times, count = prompts(batch, context), {}, 32
    torch.compiler.reset()
    compiled = partial(theirs, cache_implementation="static")
    for name, run in {"tileops": ours, "eager": theirs, "patched": patched, "compiled": compiled}.items():
        # Eager decoding meets a new length at every step of a real text, so its warm-up leaves those unseen.
        with watched_if(name in ("tileops", "patched")):
            run(qwen, ids, count if name == "compiled" else 3)
        times[name] = measured([b - a for a, b in pairwise(run(qwen, ids, count).times[2:])])
    nbytes = 2 * (weights_in(qwen.model.layers, qwen.lm_head) + batch * context * 36 * 2 * 8 * 128)
    case = f"decode {batch} x {context}"
    peers = {name: times[name] for name in ("compiled", "eager")}
    report("patch", f"patch: {case}", {"tileops": times["patched"], **peers}, 0, nbytes)
    report("generate", f"generate: {case}", {"tileops": times["tileops"], **peers}, 0, nbytes)


@torch.no_grad()
def test_decode_in_fp8():
    model, ids, times, logits = random_model("qwen3", QWEN3_8B), prompts(1, 128), {}, []
    for name, prepare in (("tileops-bfloat16", patch), ("tileops", quantize_fp8)):
        prepare(model)
        logits.append(model(ids).logits.float())
        with capture.watching():
            ours(model, ids, 3)
        times[name] = measured([b - a for a, b in pairwise(ours(model, ids, 32).times[2:])])
    error = (logits[1] - logits[0]).norm() / logits[0].norm()
    nbytes = 2 * weights_in(model.lm_head) + sum(one.nbytes for one in model.model.layers.buffers())
    report(
        "generate",
        "generate: FP8 decode 1 x 128",
        times,
        0,
        nbytes,
        f"Logits differ by {error:.0%} of their norm",
    )


def train(prepare):
    """Return the losses, times and peak memory of 20 steps of AdamW, on tokens with a Zipf distribution."""
    before = torch.cuda.memory_allocated()
    model = random_model("llama", LLAMA_1B).train()
    prepare(model)
    optimiser, losses, seconds = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), [], []
    torch.cuda.reset_peak_memory_stats()
    for ids in (LLAMA_1B["vocab_size"] ** torch.rand(20, 4, 2048, device=GPU)).long() - 1:
        start = Clock().start
        with watched_if(not losses):
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return (
        losses,
        measured(seconds[3:]),
        (torch.cuda.max_memory_allocated() - before) / 2**30,
        weights_in(model),
    )


def test_training():
    (expected, eager, peak, weights), (losses, own, our_peak, _) = train(lambda model: None), train(patch)
    apart = max(abs(a / b - 1) for a, b in zip(losses, expected, strict=True))
    assert expected[-1] < 0.9 * expected[0]
    assert apart < 0.01
    remark = f"{our_peak:.1f} against {peak:.1f} GiB; 20 losses within {apart:.2%}"
    flops = 6 * 8192 * weights + 16 * 4 * 7 * 2048**3
    report("patch", "patch: train 4 x 2048", {"tileops": own, "eager": eager}, flops, 0, remark)


if __name__ == "__main__":
    loaded = random_model("qwen3", QWEN3_8B)
    timed, count = ours(loaded, prompts(1, 4096), 3), compile_count()
    for length in range(2049, 4096, 199):
        ours(loaded, prompts(1, length), 3)
    print(f"{timed.times[0] - timed.start:.1f}", count, compile_count() - count)
