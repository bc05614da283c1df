"""The family against FlashAttention-3, FlashInfer and FlashMLA, where they are installed.

A peer's plan or schedule is made outside the timing, as a server makes it once a step for all layers.
"""

import random
from functools import partial
from itertools import accumulate

import pytest
import torch

from tileops import attention, bench
from tileops.bench.peers import Filled, Specialist, installed, per_inputs, specialist

BF16 = torch.bfloat16
FA3, VLLM_FA3 = "flash_attn_interface", "vllm.vllm_flash_attn"
LATENT, ROPE, MLA_SCALE = 512, 64, 192**-0.5
HEADS = {  # KV heads, the query heads of each, and their size.
    "qwen3-8b": (8, 4, 128),
    "llama3-70b-tp8": (1, 8, 128),
    "qwen2-7b": (4, 7, 128),
    "qwen3-235b": (4, 16, 128),
    "llama3-1b": (8, 4, 64),
    "gemma3-12b": (8, 2, 256),
}


def heads_of(model):
    kv_heads, group, size = HEADS[model]
    return {"G": kv_heads, "R": group, "D": size, "E": size, "T": BF16}


def dense(op_type, group, model, batch, length, causal=True, **params):
    values = {"B": batch, "S": length, "N": length, "is_causal": causal, **heads_of(model), **params}
    name = f"{model}-{batch}x{length}{'-full' * (not causal)}{'-any-order' * bool(params)}"
    return bench.Case(op_type, values, id=name, group=group)


def cached(op_type, values, page, lengths, queries=1, **names):
    """Sequences of these lengths on shuffled pages, with as many queries each."""
    counts, batch = [-(-length // page) for length in lengths], len(lengths)
    sizes = {"B": batch, "S": batch * queries, "Z": page, "W": max(counts), "P": sum(counts), "K": 0}

    def contents():
        table = torch.nn.utils.rnn.pad_sequence(torch.randperm(sum(counts)).split(counts), batch_first=True)
        offsets = {"cu_seqlens_q": queries * torch.arange(batch + 1)} if queries > 1 else {}
        return {"block_table": table, "cache_seqlens": lengths, **offsets}

    return Filled(op_type, sizes | values, contents, **names)


def paged(group, model, batch, queries, keys):
    """``keys`` is a length, or a range to draw each from."""
    draw, ragged = random.Random(0), isinstance(keys, tuple)
    lengths = [draw.randint(*keys) if ragged else keys for _ in range(batch)]
    name = f"{model}-{batch}x{queries}-of-{f'up-to-{keys[1]}' if ragged else keys}"
    values = {"is_causal": True, **heads_of(model)}
    return cached(attention.GQAPagedFwdOp, values, 16, lengths, queries, id=name, group=group)


def prefills():
    rows = [("qwen3-8b", 4, 512), ("qwen3-8b", 2, 4096), ("qwen3-8b", 1, 16384)]
    rows += [("qwen2-7b", 1, 8192), ("llama3-1b", 8, 2048), ("gemma3-12b", 2, 4096)]
    return [dense(attention.GQADenseFwdOp, "prefill", *row) for row in rows]


def paged_prefills():
    rows = [("qwen3-8b", 2, 4096, 4096), ("qwen3-8b", 1, 2048, 8192), ("qwen3-8b", 8, 512, 2048)]
    rows += [("llama3-70b-tp8", 1, 9, 32768), ("qwen3-235b", 4, 1024, 16384), ("qwen2-7b", 16, 128, 4096)]
    return [paged("prefill", *row) for row in rows]


def decodes():
    rows = [("qwen3-8b", *row) for row in ((1, 32768), (32, 4096), (128, (64, 2000)), (1, 1024))]
    rows += [("llama3-70b-tp8", 64, 8192), ("qwen2-7b", 8, 2048), ("qwen3-235b", 48, (512, 16384))]
    rows += [("gemma3-12b", 16, 4096)]
    return [paged("decode", model, batch, 1, keys) for model, batch, keys in rows]


def latent_decodes():
    """DeepSeek-V3 has 128 heads and Kimi K2 has 64, on one GPU or split over several."""
    rows = [(16, 64, 4096), (128, 64, 4096), (16, 1, 32768), (128, 8, 8192)]
    rows += [(64, 32, 8192), (32, 128, 2048), (8, 16, 16384), (64, 1, 4096), (128, 32, 256)]
    for heads, batch, keys in rows:
        values = {"R": heads, "D": LATENT + ROPE, "T": BF16, "sm_scale": MLA_SCALE}
        name = f"{heads}-heads-{batch}x{keys}"
        yield cached(attention.MLAPagedFwdOp, values, 64, [keys] * batch, id=name, group="MLA")


def backwards(group="backward", **params):
    rows = [("qwen3-8b", *row) for row in ((8, 1024), (2, 4096), (1, 16384), (2, 4096, False))]
    rows += [
        ("qwen2-7b", 2, 8192),
        ("llama3-1b", 8, 2048),
        ("llama3-70b-tp8", 4, 8192),
        ("qwen3-235b", 1, 4096),
    ]
    return [dense(attention.GQADenseBwdOp, group, *row, **params) for row in rows]


def int32(values):
    return torch.tensor(list(values), dtype=torch.int32, device="cuda")


def workspace():
    return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


def page_lists(table, lengths, page):
    """FlashInfer's form of a table: where each sequence's pages start, the pages, and the last one's fill."""
    counts = [-(-length // page) for length in lengths.tolist()]
    pages = torch.cat([row[:count] for row, count in zip(table, counts, strict=True)])
    return int32(accumulate(counts, initial=0)), pages, (lengths - 1) % page + 1


def on_packed(function):
    return lambda q, k, v, *_: function(*(t.flatten(0, 1) for t in (q, k, v))).view_as(q)


@specialist("fa3", FA3)
def fa3_dense(fa3, case):
    return lambda q, k, v, *_: fa3.flash_attn_func(q, k, v, causal=True)


@specialist("fa3", VLLM_FA3)
def fa3_packed(fa3, case):
    batch, length = case.binding.inputs["q"].shape[:2]
    offsets = int32(range(0, batch * length + 1, length))
    layout = {
        "cu_seqlens_q": offsets,
        "cu_seqlens_k": offsets,
        "max_seqlen_q": length,
        "max_seqlen_k": length,
    }
    return on_packed(partial(fa3.flash_attn_varlen_func, **layout, causal=True, num_splits=1, fa_version=3))


@specialist("flashinfer", "flashinfer")
def flashinfer_packed(flashinfer, case):
    (batch, length, heads, size), kv_heads = case.binding.inputs["q"].shape, case.binding.indices["G"]
    offsets = int32(range(0, batch * length + 1, length))
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(), backend="fa3")
    wrapper.plan(offsets, offsets, heads, kv_heads, size, causal=True, q_data_type=BF16)
    return on_packed(wrapper.run)


def fa3_scheduled(fa3, q, k, v, table, lengths, offsets, splits=0):
    """Return FA3 with its schedule for tensors like these, to be called on q, k and v."""
    longest = {"max_seqlen_q": int(offsets.diff().max()), "max_seqlen_k": int(lengths.max())}
    shared = {**longest, "cu_seqlens_q": offsets, "causal": True, "num_splits": splits}
    heads = {
        "num_heads_q": q.shape[1],
        "num_heads_kv": k.shape[2],
        "headdim": k.shape[3],
        "headdim_v": v.shape[3],
    }
    schedule = fa3.get_scheduler_metadata(
        len(lengths), **heads, **shared, cache_seqlens=lengths, page_size=k.shape[1]
    )
    options = {"seqused_k": lengths, "block_table": table, "scheduler_metadata": schedule, "fa_version": 3}
    return partial(fa3.flash_attn_varlen_func, **shared, **options)


@specialist("fa3", VLLM_FA3)
def fa3_paged(fa3, case, splits=0):
    attend = fa3_scheduled(fa3, *case.inputs()[:6], splits)
    return lambda q, k, v, *_: attend(q, k, v)


@specialist("flashinfer", "flashinfer")
def flashinfer_paged(flashinfer, case):
    q, k, _, table, lengths, offsets, _ = case.inputs()
    _, page, kv_heads, size = k.shape
    layout = *page_lists(table, lengths, page), q.shape[1], kv_heads, size, page
    if case.group == "decode":
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace(), use_tensor_cores=True, backend="fa2"
        )
        wrapper.plan(*layout, q_data_type=BF16, kv_data_type=BF16)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), backend="fa3")
        wrapper.plan(offsets, *layout, causal=True, q_data_type=BF16)
    return lambda q, k, v, *_: wrapper.run(q, (k, v))


def latent_and_rope(tensor):
    return tensor.split([LATENT, ROPE], -1)


@specialist("flashmla", "flash_mla", "vllm.third_party.flashmla.flash_mla_interface")
def flashmla(library, case):
    schedule, _ = library.get_mla_metadata()  # The first call fills it in.

    def peer(q, cache, table, lengths, _):
        tensors = q[:, None], cache[:, :, None], table, lengths
        return library.flash_mla_with_kvcache(*tensors, LATENT, schedule, softmax_scale=MLA_SCALE)[0][:, 0]

    return peer


@specialist("fa3", VLLM_FA3)
def fa3_latent(fa3, case):
    q, cache, table, lengths, _ = case.inputs()
    layout = table, lengths, int32(range(len(q) + 1))
    attend = fa3_scheduled(fa3, q, *latent_and_rope(cache[:, :, None])[::-1], *layout)

    def peer(q, cache, *_):
        (q_latent, q_rope), (latent, k_rope) = latent_and_rope(q), latent_and_rope(cache[:, :, None])
        return attend(q_rope, k_rope, latent, q_v=q_latent, softmax_scale=MLA_SCALE)

    return peer


@specialist("flashinfer", "flashinfer.mla")
def flashinfer_latent(mla, case):
    q, cache, table, lengths, _ = case.inputs()
    page, offsets = cache.shape[1], int32(range(len(q) + 1))
    wrapper = mla.BatchMLAPagedAttentionWrapper(workspace(), backend="fa3")
    layout = offsets, *page_lists(table, lengths, page)[:2], lengths, q.shape[1], LATENT, ROPE, page
    wrapper.plan(*layout, causal=False, sm_scale=MLA_SCALE, q_data_type=BF16, kv_data_type=BF16)
    return lambda q, cache, *_: wrapper.run(*latent_and_rope(q), *latent_and_rope(cache))


@specialist("fa3-deterministic", FA3)
def fa3_backward(fa3, case):
    """In the mode that is like the case's. Ours is deterministic by default, and FA3 is not."""
    heads_first = per_inputs(lambda lse: lse.mT.contiguous())
    options = {"is_causal": case.arguments["is_causal"], "deterministic": case.arguments["deterministic"]}

    def peer(grad, q, k, v, out, lse, *_):
        dq, dk, dv = map(torch.empty_like, (q, k, v))
        fa3._flash_attn_backward(grad, q, k, v, out, heads_first(lse), dq=dq, dk=dk, dv=dv, **options)
        return dq, dk, dv, None

    return peer


fa3_split = Specialist("fa3-32-splits", fa3_paged.modules, partial(fa3_paged.make, splits=32))


def compare(case, specialists):
    bench.Runner(case.op_type(**case.arguments), case).compare(installed(case, specialists))


@pytest.mark.survey(cases=prefills)
def test_prefill(case):
    compare(case, [fa3_dense, fa3_packed, flashinfer_packed])


@pytest.mark.survey(cases=paged_prefills)
def test_paged_prefill(case):
    compare(case, [fa3_paged, flashinfer_paged])


@pytest.mark.survey(cases=decodes)
def test_decode(case):
    compare(case, [fa3_paged, fa3_split, flashinfer_paged])


@pytest.mark.survey(cases=latent_decodes)
def test_mla(case):
    compare(case, [flashmla, fa3_latent, flashinfer_latent])


@pytest.mark.survey(cases=backwards)
def test_backward(case):
    compare(case, [fa3_backward])


@pytest.mark.survey(cases=partial(backwards, "backward in any order", deterministic=False))
def test_backward_in_any_order(case):
    compare(case, [Specialist("fa3", fa3_backward.modules, fa3_backward.make)])
