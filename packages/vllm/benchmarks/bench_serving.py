"""vLLM with the plugin against vLLM's default, with random weights and by the host's clock.

Each engine has the GPU to itself, in a process of its own: this file, run with the folder of a config. A
decode step is the difference between two runs on the same cached prompts, one `STEPS` tokens longer.
"""

import importlib.util
import json
import os
import random
import statistics
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from tileops.bench import plugin
from tileops.bench.results import Measured, Row
from tileops.core import roofline

STEPS = 128
REPEATS = 3
SHORT_REPEATS = 15
SHARED = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
QWEN3_8B = SHARED | {
    "architectures": ["Qwen3ForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_key_value_heads": 8,
}
QWEN3_30B = SHARED | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
QWEN3_5_9B = {"architectures": ["Qwen3_5ForCausalLM"], "mamba_ssm_dtype": "float32"}
# The last is the GiB of a cache that holds every request at once.
MODELS = {
    "Qwen3-8B": ("qwen3", QWEN3_8B, 17),
    "Qwen3-8B, FP8": ("qwen3", QWEN3_8B | {"quantization_config": FP8}, 17),
    "Qwen3-30B-A3B": ("qwen3_moe", QWEN3_30B, 12),
    "Qwen3.5-9B": ("qwen3_5_text", QWEN3_5_9B, 24),
}


OFFLINE = "128 unequal prompts"
STOCK = {"TILEOPS_VLLM": "0"}

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("vllm"), reason="no vLLM; `nox -s vllm` installs it"
)


@pytest.mark.parametrize("name", MODELS)
def test_serving(name, tmp_path):
    ours, stock = (run_engine(name, tmp_path, variables) for variables in ({}, STOCK))
    for case in ours:
        report(f"{name}: {case}", ours[case], {"vllm": stock[case]})


def test_batch_invariance(tmp_path):
    ours, default = (run_engine("Qwen3-8B", tmp_path, {"VLLM_BATCH_INVARIANT": on}) for on in "10")
    report(f"Qwen3-8B: {OFFLINE}, batch-invariant", ours[OFFLINE], {"tileops-default": default[OFFLINE]})


def report(case, ours, peers):
    seconds, flops, nbytes, remark = ours
    own, roof = measured(seconds), roofline.tensor_core_roof(torch.bfloat16)
    share = round(roofline.roofline_share(flops, nbytes, roof, own.device_us, torch.device("cuda")), 4)
    times = {name: measured(peer[0]) for name, peer in peers.items()}
    plugin.report(Row("vllm", case, "model", (), own, times, share, remark))


def run_engine(name, folder, variables):
    kind, sizes, cache_gib = MODELS[name]
    AutoConfig.for_model(kind, dtype="bfloat16", **sizes).save_pretrained(folder)
    environ = os.environ | {"TILEOPS_VLLM": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    command = [sys.executable, __file__, folder, str(cache_gib)]
    done = subprocess.run(command, env=environ | variables, capture_output=True, text=True, check=False)
    log = done.stdout + done.stderr
    assert done.returncode == 0, log
    assert ("tileops runs" in log) == (variables != STOCK), log
    return json.loads((folder / "times.json").read_text())


def measured(seconds):
    low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
    return Measured(round(1e6 * median, 1), round((high - low) / median, 4), 0.0)


class RandomWeights:
    def draw_weights(self):
        """vLLM's dummy weights are nearly 0, which takes less power. Return what one token multiplies."""
        config = self.model_config.hf_config
        chosen = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_local_experts", 1)
        count = nbytes = 0
        for name, weight in self.get_model().named_parameters():
            if weight.dim() <= 1 or "scale" in name:
                weight.data.fill_(0.02 if "scale" in name else 1)
                continue
            spread = 1 if weight.element_size() == 1 else 0.02
            weight.data.copy_(torch.empty_like(weight, dtype=torch.bfloat16).normal_(std=spread))
            share = 0 if "embed_tokens" in name else chosen if ".experts." in name else 1
            count += 0 if "lm_head" in name else share * weight.numel()
            nbytes += share * weight.nbytes
        return count, nbytes


def start_engine(folder, cache_gib):
    import vllm

    return vllm.LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=8192,
        max_num_seqs=128,
        kv_cache_memory_bytes=cache_gib * 2**30,
        gpu_memory_utilization=0.2,  # With that cache, this is only what must be free at the start.
        worker_extension_cls="bench_serving.RandomWeights",
    )


def prompts_of(lengths):
    """They are new each time, since vLLM caches prefixes."""
    return [{"prompt_token_ids": random.choices(range(10_000), k=length)} for length in lengths]


def timed(engine, prompts, counts):
    from vllm import SamplingParams

    settings = [
        SamplingParams(temperature=0.6, max_tokens=count, ignore_eos=True, detokenize=False)
        for count in counts
    ]
    start = time.perf_counter()
    results = engine.generate(prompts, settings, use_tqdm=False)
    seconds = time.perf_counter() - start
    assert [len(result.outputs[0].token_ids) for result in results] == counts
    return seconds


def time_steps(engine, batch, length):
    prompts = prompts_of([length] * batch)
    timed(engine, prompts, [16] * batch)
    runs = [[timed(engine, prompts, [count] * batch) for count in (16, 16 + STEPS)] for _ in range(REPEATS)]
    return [(long - short) / STEPS for short, long in runs]


def time_requests(engine, lengths, counts, repeats):
    timed(engine, prompts_of(lengths), [min(count, 3) for count in counts])
    return [timed(engine, prompts_of(lengths), counts) for _ in range(repeats)]


def time_cases(engine):
    """Return each case's seconds, the FLOPs and the bytes of the weights alone, and a remark."""
    ((weights, nbytes),) = engine.collective_rpc("draw_weights")
    random.seed(0)
    lengths = [random.randint(100, 1024) for _ in range(128)]
    counts = [random.randint(100, 512) for _ in range(128)]
    offline = time_requests(engine, lengths, counts, REPEATS)
    rate = f"{sum(counts) / statistics.median(offline):.0f} tokens/s; vLLM {version('vllm')}"
    rate += "" if importlib.util.find_spec("flashinfer") else ", without FlashInfer"
    return {
        "decode 1 x 128": (time_steps(engine, 1, 128), 2 * weights, nbytes, ""),
        "decode 32 x 2048": (time_steps(engine, 32, 2048), 64 * weights, nbytes, ""),
        "prefill 4000": (time_requests(engine, [4000], [1], SHORT_REPEATS), 8000 * weights, nbytes, ""),
        OFFLINE: (offline, 2 * weights * (sum(lengths) + sum(counts)), nbytes, rate),
    }


if __name__ == "__main__":
    cases = time_cases(start_engine(sys.argv[1], int(sys.argv[2])))
    Path(sys.argv[1], "times.json").write_text(json.dumps(cases))
