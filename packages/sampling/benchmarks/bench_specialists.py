"""Sampling from logits against FlashInfer, where it is installed.

It draws other tokens than ours, so each is checked to be one that the reference's filters keep.
"""

from functools import partial

import pytest
import torch

from tileops import bench, sampling
from tileops.bench.peers import Filled, installed, specialist

TOP_K, TOP_P = 50, 0.9
SEEDED = {"seed": 1, "offset": 0}  # With no generator to read, a graph can capture the call.
VOCABULARIES = {"qwen3": 151936, "llama3": 128256, "gemma3": 262144}


def draws(model, batch, dtype, with_k):
    size, filters = VOCABULARIES[model], {"top_k": TOP_K, "top_p": TOP_P} if with_k else {"top_p": TOP_P}
    return Filled(
        sampling.SamplingFromLogitsFwdOp,
        {"L": (batch,), "V": size, "T": getattr(torch, dtype), "I": torch.int32},
        lambda: {"logits": 3 * torch.randn(batch, size), **filters},
        some=list(filters),
        id="-".join([model, str(batch), dtype, *filters]),
        group="sampling",
    )


def batches():
    rows = [("qwen3", batch, "float32") for batch in (1, 64, 256)]
    rows += [("qwen3", 1, "bfloat16"), ("qwen3", 64, "bfloat16")]
    rows += [("llama3", 8, "float32"), ("llama3", 128, "float32"), ("llama3", 32, "bfloat16")]
    rows += [("gemma3", 16, "float32"), ("gemma3", 4, "bfloat16")]
    return [draws(*row, with_k) for row in rows for with_k in (True, False)]


@specialist("flashinfer", "flashinfer.sampling")
def by_row(library, case):
    def peer(logits, seeds, temperature, top_k, top_p, min_p):
        if top_k is None:
            return library.top_p_sampling_from_probs(library.softmax(logits), top_p, **SEEDED)
        return library.top_k_top_p_sampling_from_logits(logits, top_k, top_p, top_k_max=TOP_K, **SEEDED)

    return peer


@specialist("flashinfer-one-k", "flashinfer.sampling")
def one_k(library, case):
    """It has a faster path where the batch shares its k."""
    return lambda logits, *_: library.top_k_top_p_sampling_from_logits(logits, TOP_K, TOP_P, **SEEDED)


def kept(case, tokens, ours):
    """Float32 sums may move a row's cutoff a little."""
    logits, _, _, top_k, top_p, _ = case.inputs()
    logits, top_p = logits.float(), top_p + 0.01
    if top_k is not None:
        logits = sampling.TopKMaskFwdOp().reference(logits, top_k)
    assert tokens.shape == ours.shape
    assert (
        sampling.TopPMaskFwdOp().reference(logits, top_p).gather(1, tokens.long()[:, None]).isfinite().all()
    )


@pytest.mark.survey(cases=batches)
def test_sampling(case):
    peers = installed(case, [by_row, one_k] if case.binding.inputs["top_k"] else [by_row])
    bench.Runner(case.op_type(), case).compare(peers, check_peer=partial(kept, case))
