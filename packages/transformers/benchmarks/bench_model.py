"""Whole models in bfloat16 with random weights, against transformers as it comes, by the host's clock.

Decode is the median gap between tokens, prefill the time to the first token of a call, and each is taken
after a call that warms it up. The compiled peer is ``model.generate`` with a static cache of just the length
needed.
"""

import copy
import gc
import json
import os
import random
import shlex
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tileops.bench import plugin
from tileops.bench.results import Measured, Row
from tileops.core import compile_count, roofline, set_batch_invariant
from tileops.records import capture
from tileops.transformers import generate, patch, quantize_fp8, unpatch
from tileops.transformers.quantized import loading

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
GEMMA3_12B = {
    "vocab_size": 262208,
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "head_dim": 256,
    "sliding_window": 1024,
}
QWEN3_30B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
GPT_OSS_20B = {"num_hidden_layers": 24, "num_attention_heads": 64, "num_local_experts": 32}
QWEN3_5_9B = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
FP8_BY_BLOCK = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
OTHER_MODELS = {
    "Qwen3-8B, FP8 by block": ("qwen3", QWEN3_8B, FP8_BY_BLOCK),
    "Qwen3-8B, AWQ": ("qwen3", QWEN3_8B, AWQ),
    "Qwen3.5-9B": ("qwen3_5_text", QWEN3_5_9B, None),
    "Gemma 3 12B": ("gemma3_text", GEMMA3_12B, None),
    "Qwen3-30B-A3B": ("qwen3_moe", QWEN3_30B, None),
    "gpt-oss-20b, MXFP4": ("gpt_oss", GPT_OSS_20B, {"quant_method": "mxfp4"}),
}
GPU = torch.device("cuda")
STEPS = 32


def random_model(kind, sizes, quantization=None):
    torch.manual_seed(0)
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = AutoConfig.for_model(kind, bos_token_id=None, eos_token_id=None, **heads | sizes)
    if quantization is not None:
        config.quantization_config = quantization
        return loading.from_config(config, torch.bfloat16, GPU).eval()
    with GPU:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@pytest.fixture(autouse=True)
def _free_memory():
    yield
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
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
        self.seconds = time.perf_counter() - self.start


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


def prefill_times(model):
    ids, runs = prompts(1, 4096), {"tileops": ours, "eager": theirs, "patched": patched}
    seconds = {name: [] for name in runs}
    for repeat in range(8):
        for name, run in runs.items():
            with watched_if(repeat == 0):
                clock = run(model, ids, 1)
            seconds[name].append(clock.times[0] - clock.start)
    return {name: measured(each[1:]) for name, each in seconds.items()}


def test_prefill(qwen):
    times = prefill_times(qwen)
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


def step_time(run, model, ids):
    return measured([b - a for a, b in pairwise(run(model, ids, STEPS).times[3:])])


def decode_time(run, model, ids, *, is_ours=True):
    """Eager decoding meets a new length at every step of a real text, so the warm-up leaves most unseen."""
    with watched_if(is_ours):
        run(model, ids, 4)
    return step_time(run, model, ids)


def bytes_a_step(model, batch, context):
    """Return what a decode step must move: the weights, of the chosen experts alone, the cache and states."""
    config = model.config
    share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_local_experts", 1)
    tensors = [*model.model.layers.named_parameters(), *model.model.layers.named_buffers()]
    weights = sum(one.nbytes * (share if ".experts." in name else 1) for name, one in tensors)
    recurrent = [layer.linear_attn for layer in model.model.layers if hasattr(layer, "linear_attn")]
    attending = config.num_hidden_layers - len(recurrent)
    cache = 4 * batch * context * attending * config.num_key_value_heads * config.head_dim
    cache += sum(8 * batch * one.value_dim * one.head_k_dim for one in recurrent)  # Read and written.
    return int(weights) + model.lm_head.weight.nbytes + cache


@pytest.mark.parametrize(("batch", "context"), [(1, 128), (32, 2048)])
def test_decode(qwen, batch, context):
    ids, case = prompts(batch, context), f"decode {batch} x {context}"
    twin = copy.deepcopy(qwen, {id(weight): weight for weight in qwen.parameters()})
    patch(twin)
    static = partial(theirs, cache_implementation="static")
    static(qwen, ids, STEPS)
    if batch == 1:
        static(twin, ids, STEPS)
    peers = {"compiled": step_time(static, qwen, ids), "eager": decode_time(theirs, qwen, ids, is_ours=False)}
    nbytes = bytes_a_step(qwen, batch, context)
    report("generate", f"generate: {case}", {"tileops": decode_time(ours, qwen, ids), **peers}, 0, nbytes)
    report("patch", f"patch: {case}", {"tileops": decode_time(theirs, twin, ids), **peers}, 0, nbytes)
    if batch == 1:
        times = {"tileops": step_time(static, twin, ids), "compiled": peers["compiled"]}
        own, compiled = (1e3 * static(model, ids, STEPS).seconds for model in (twin, qwen))
        remark = f"A whole call of {STEPS} tokens: {own:.0f} against {compiled:.0f} ms"
        report("patch", f"patch: {case}, static cache", times, 0, nbytes, remark)


@torch.no_grad()
def test_decode_in_fp8(qwen):
    ids, times, logits = prompts(1, 128), {}, []
    for name, prepare in (("tileops-bfloat16", patch), ("tileops", quantize_fp8)):
        prepare(qwen)
        logits.append(qwen(ids).logits.float())
        times[name] = decode_time(ours, qwen, ids)
    remark = f"Logits differ by {(logits[1] - logits[0]).norm() / logits[0].norm():.0%} of their norm"
    report("generate", "generate: FP8 decode 1 x 128", times, 0, bytes_a_step(qwen, 1, 128), remark)


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_decode_of_another_model(name):
    model, ids = random_model(*OTHER_MODELS[name]), prompts(1, 128)
    times = {"tileops": decode_time(ours, model, ids)}
    patch(model)
    times["patched"] = decode_time(theirs, model, ids)
    report("generate", f"generate: {name}, decode 1 x 128", times, 0, bytes_a_step(model, 1, 128))


@pytest.fixture
def hybrid():
    """Transformers calls FLA, and causal-conv1d, if it can import them."""
    pytest.importorskip("fla.ops.gated_delta_rule")
    return random_model("qwen3_5_text", QWEN3_5_9B)


def hybrid_peers():
    conv = "causal-conv1d" if find_spec("causal_conv1d") else "torch's convolution"
    return f"FLA {sys.modules['fla'].__version__}, with {conv}"


def test_prefill_of_a_hybrid(hybrid):
    times = prefill_times(hybrid)
    flops = 2 * 4096 * weights_in(hybrid.model.layers) + 8 * 2 * 4096**3
    for op, name in ("generate", "tileops"), ("patch", "patched"):
        pair = {"tileops": times[name], "fla": times["eager"]}
        report(op, f"{op}: Qwen3.5-9B, prefill 4096", pair, flops, 0, hybrid_peers())


def test_training_of_a_hybrid(hybrid):
    """With gradient checkpointing and SGD, since AdamW's state would not fit in 80 GB."""
    hybrid.train().gradient_checkpointing_enable()
    ids, optimiser = prompts(2, 4096), torch.optim.SGD(hybrid.parameters(), 1e-6)
    times, peaks, losses = {}, {}, {}
    for name, prepare in ("fla", unpatch), ("tileops", patch):
        prepare(hybrid)
        torch.cuda.reset_peak_memory_stats()
        seconds = []
        for repeat in range(6):
            start = Clock().start
            with watched_if(repeat == 0):
                loss = hybrid(ids, labels=ids, use_cache=False).loss
                loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            seconds.append(Clock().start - start)
        times[name], losses[name] = measured(seconds[1:]), loss.item()
        peaks[name] = torch.cuda.max_memory_allocated() / 2**30
    assert losses["tileops"] == pytest.approx(losses["fla"], rel=0.01)
    remark = f"{peaks['tileops']:.1f} against {peaks['fla']:.1f} GiB; {hybrid_peers()}"
    flops = 8 * ids.numel() * weights_in(hybrid.model.layers) + 6 * ids.numel() * weights_in(hybrid.lm_head)
    report("patch", "patch: Qwen3.5-9B, train 2 x 4096", times, flops, 0, remark)


def unequal_requests(rng):
    """Return the lengths of 128 prompts, of 100 to 1024 tokens, and how many each wants, from 100 to 512."""
    return [rng.randint(100, 1024) for _ in range(128)], [rng.randint(100, 512) for _ in range(128)]


def test_batch_invariance(qwen):
    rng = random.Random(0)
    lengths, counts = unequal_requests(rng)
    given = [[rng.randrange(10_000) for _ in range(length)] for length in lengths]
    seconds = {"tileops-default": [], "tileops": []}
    try:
        for name, each in seconds.items():
            set_batch_invariant(name == "tileops")
            for repeat in range(4):
                start = Clock().start
                with watched_if(repeat == 0):
                    generate(qwen, given, max_new_tokens=counts, temperature=0.6)
                each.append(time.perf_counter() - start)
    finally:
        set_batch_invariant(False)
    times = {name: measured(each[1:]) for name, each in seconds.items()}
    flops = 2 * (sum(lengths) + sum(counts)) * weights_in(qwen.model.layers)
    report("generate", "generate: 128 unequal prompts, batch-invariant", times, flops, 0)


@contextmanager
def vllm_beside(model, folder):
    """Yield vLLM's version, and a function that gives its seconds for prompts and their new tokens."""
    if not (python := os.environ.get("VLLM_PYTHON")):
        pytest.skip("VLLM_PYTHON does not name the Python of an environment with vLLM")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    command = [*shlex.split(python), Path(__file__).with_name("vllm_peer.py"), folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:

        def run(given, counts):
            print(json.dumps([given, counts]), file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        yield peer.stdout.readline().strip(), run


def in_turns(model, vllm, lengths, counts, repeats):
    """Return the times of both engines, and our peak GiB. The prompts are new each time, as vLLM caches."""
    rng, seconds = random.Random(len(lengths)), {"tileops": [], "vllm": []}
    for repeat in range(1 + repeats):
        given = [[rng.randrange(10_000) for _ in range(length)] for length in lengths]
        wanted = counts if repeat else [min(count, 3) for count in counts]
        seconds["vllm"].append(vllm(given, wanted))
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), Clock().start
        with watched_if(repeat == 0):
            results = generate(model, given, max_new_tokens=wanted, temperature=0.6)
        seconds["tileops"].append(time.perf_counter() - start)
        assert list(map(len, results)) == wanted
    peak = (torch.cuda.max_memory_allocated() - before) / 2**30
    return {name: measured(each[1:]) for name, each in seconds.items()}, peak


def test_against_vllm(qwen, tmp_path):
    lengths, counts = unequal_requests(random.Random(0))
    with vllm_beside(qwen, tmp_path) as (version, vllm):
        prefill, _ = in_turns(qwen, vllm, [4000], [1], repeats=15)
        times, peak = in_turns(qwen, vllm, lengths, counts, repeats=3)
    flops = 2 * 4000 * weights_in(qwen.model.layers) + 36 * 2 * 4096 * 4000**2
    report("generate", "generate: prefill 4000", prefill, flops, 0, f"vLLM {version}")
    rate = 1e6 * sum(counts) / times["tileops"].device_us
    remark = f"{rate:.0f} tokens/s in {peak:.1f} GiB; vLLM {version}"
    flops = 2 * (sum(lengths) + sum(counts)) * weights_in(qwen.model.layers)
    report("generate", "generate: 128 unequal prompts", times, flops, 0, remark)


def test_packed_batch():
    model, ids = random_model("llama", LLAMA_1B).train(), prompts(32, 512)
    patch(model)
    offsets = torch.arange(0, ids.numel() + 1, 512, dtype=torch.int32, device=GPU)
    packed = {
        "input_ids": ids.view(1, -1),
        "position_ids": torch.arange(512, device=GPU).repeat(32)[None],
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), offsets),
        **dict.fromkeys(("max_length_q", "max_length_k"), 512),
    }
    seconds = {"tileops": [], "patched, as a batch": []}
    for repeat in range(6):
        for each, inputs in zip(seconds.values(), (packed, {"input_ids": ids}), strict=True):
            start = Clock().start
            with watched_if(repeat == 0):
                model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
            each.append(Clock().start - start)
    times = {name: measured(each[1:]) for name, each in seconds.items()}
    report("patch", "patch: gradients of 32 x 512, packed", times, 6 * ids.numel() * weights_in(model), 0)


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
