"""Steps of AdamW in bfloat16 with random weights, by the host's clock. Peers are compiled layer by layer."""

import gc
import statistics
import sys
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tileops.bench import plugin
from tileops.bench.results import Measured, Row
from tileops.core import roofline
from tileops.records import capture
from tileops.transformers import patch

SHARED = {"vocab_size": 151936, "hidden_size": 2048, "head_dim": 128}
DENSE = {"intermediate_size": 6144, "num_hidden_layers": 28, "tie_word_embeddings": True}
SPARSE = {"moe_intermediate_size": 768, "num_hidden_layers": 4, "num_experts": 128, "num_experts_per_tok": 8}
MODELS = {
    "Qwen3-1.7B": ("qwen3", DENSE | {"num_attention_heads": 16, "num_key_value_heads": 8}),
    "4 layers of Qwen3-30B-A3B": (
        "qwen3_moe",
        SPARSE | {"num_attention_heads": 32, "num_key_value_heads": 4, "norm_topk_prob": True},
    ),
}
CASES = [
    *[("Qwen3-1.7B", how, *size) for size in ((4, 2048), (1, 512)) for how in ("full", "LoRA")],
    ("Qwen3-1.7B", "checkpointed", 1, 32768),
    ("4 layers of Qwen3-30B-A3B", "full", 4, 2048),
]
PEERS = "eager", "compiled", "liger", "liger-compiled"
GPU = torch.device("cuda")


def prepared(model, name, how):
    layers = model.model.layers
    if name.startswith("liger"):
        liger = sys.modules["liger_kernel.transformers"]
        getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)
    if how == "checkpointed":
        model.gradient_checkpointing_enable()
    elif how == "LoRA":
        peft = pytest.importorskip("peft")
        adapters = peft.LoraConfig(r=16, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    if name == "tileops":
        patch(model)
    for layer in layers if name.endswith("compiled") else ():
        layer.compile()
    return model


def train(config, name, how, ids):
    """Return the time of a step, the last loss, and the peak memory in GiB."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    before, seconds = torch.cuda.memory_allocated(), []
    with GPU:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    # Liger also replaces names in the model's module.
    with mock.patch.dict(vars(sys.modules[type(model).__module__])):
        model = prepared(model, name, how)
        optimiser = torch.optim.AdamW(
            [one for one in model.parameters() if one.requires_grad], 1e-6, fused=True
        )
        options = {"skip_logits": True} if name == "tileops" else {}  # In training, it is Liger's default.
        torch.cuda.reset_peak_memory_stats()
        for repeat in range(9 if ids.numel() <= 8192 else 5):
            torch.cuda.synchronize()
            start = time.perf_counter()
            with capture.watching() if name == "tileops" and not repeat else nullcontext():
                loss = model(ids, labels=ids, use_cache=False, **options).loss
                loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
    low, median, high = statistics.quantiles(seconds[2:], n=4, method="inclusive")
    taken = Measured(round(1e6 * median, 1), round((high - low) / median, 4), 0.0)
    return taken, loss.item(), (torch.cuda.max_memory_allocated() - before) / 2**30


def flops_of(config, how, batch, tokens):
    """Those of a step without recomputation. A frozen weight takes two GEMMs, and any other three."""
    heads = config.head_dim * config.num_attention_heads
    is_sparse = config.model_type == "qwen3_moe"
    inner = (
        config.moe_intermediate_size * config.num_experts_per_tok if is_sparse else config.intermediate_size
    )
    layer = 2 * heads + 2 * config.head_dim * config.num_key_value_heads + 3 * inner
    weights = config.hidden_size * (config.num_hidden_layers * layer + config.vocab_size)
    return (
        batch
        * tokens
        * ((4 if how == "LoRA" else 6) * weights + 7 * config.num_hidden_layers * heads * tokens)
    )


@pytest.mark.parametrize(("model", "how", "batch", "tokens"), CASES)
def test_training_step(model, how, batch, tokens):
    pytest.importorskip("liger_kernel.transformers")
    kind, sizes = MODELS[model]
    ids = torch.randint(SHARED["vocab_size"], (batch, tokens), generator=torch.Generator().manual_seed(0)).to(
        GPU
    )
    times, losses, remarks = {}, {}, []
    for name in "tileops", *PEERS:
        config = AutoConfig.for_model(kind, **SHARED | sizes)
        try:
            times[name], losses[name], peak = train(config, name, how, ids)
            remarks.append(f"{name} {peak:.1f} GiB")
        except torch.OutOfMemoryError:
            if name == "tileops":
                raise
            remarks.append(f"{name} out of memory")
    assert losses == pytest.approx(dict.fromkeys(losses, losses["tileops"]), rel=0.01)
    own, roof = times.pop("tileops"), roofline.tensor_core_roof(torch.bfloat16)
    share = roofline.roofline_share(flops_of(config, how, batch, tokens), 0, roof, own.device_us, GPU)
    case = f"patch: {model}, {how}, train {batch} x {tokens}"
    plugin.report(Row("patch", case, "model", (), own, times, round(share, 4), "; ".join(remarks)))
