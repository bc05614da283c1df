"""Sparse attention against torch, and in a survey against FlashMLA and DeepGEMM."""

import math

import pytest
import torch

from tileops import attention, bench
from tileops.bench.peers import Filled, installed, per_inputs, specialist


def compare(case, peers, **options):
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, **options)


def indexer(q, k, weights, starts, ends, k_scale):
    """For one key head. FP8 values are exact in bfloat16, which gives torch the tensor cores."""
    scores = torch.einsum("bshd,bnd->bshn", q.bfloat16(), k[:, :, 0].bfloat16()).relu()
    logits = (scores * weights[..., None]).sum(2) * k_scale.mT
    positions = torch.arange(k.shape[1], device=k.device)
    return logits.masked_fill((positions < starts[..., None]) | (positions >= ends[..., None]), -math.inf)[
        ..., None
    ]


def same_in_range(theirs, ours):
    seen = ours.isfinite()
    assert (theirs[seen] - ours[seen]).norm() < 0.02 * ours[seen].norm()


def gathered(q, keys, seen, sinks):
    """Attention over each query's own ``keys``, of which those that are ``seen`` count."""
    scores = ((q @ keys.mT).float() * q.shape[-1] ** -0.5).masked_fill(~seen, -math.inf)
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else torch.logaddexp(lse, sinks)
    return (scores - lse[..., None]).exp().to(q.dtype) @ keys[..., :512], lse


def over_dense(q, kv, indices, sinks):
    sequences = torch.arange(len(q), device=q.device)[:, None, None]
    keys = kv[sequences, indices[:, :, 0].clamp(0, kv.shape[1] - 1), 0]
    return gathered(q, keys, (indices >= 0) & (indices < kv.shape[1]), sinks)


def over_pages(q, cache, table, lengths, indices, sinks):
    sequences, size = torch.arange(len(q), device=q.device)[:, None, None], cache.shape[1]
    positions = indices[:, :, 0].clamp(0, table.shape[1] * size - 1)
    keys = cache[table[sequences, positions // size], positions % size]
    return gathered(q, keys, (indices >= 0) & (indices < lengths[:, None, None, None]), sinks)


@pytest.mark.parametrize("case", bench.cases(attention.FP8LightningIndexerFwdOp), ids=str)
def test_indexer(case):
    compare(case, {"torch.compile": case.compiled(indexer)}, check_peer=same_in_range)


def paged_indexer(q, k_cache, k_scale_cache, weights, table, lengths, ends, offsets):
    """For sequences that have equally many queries, and fill their rows of the table."""
    q, weights, ends = (tensor.unflatten(0, (len(table), -1)) for tensor in (q, weights, ends))
    k, k_scale = (cache[table].flatten(1, 2)[:, :, None] for cache in (k_cache, k_scale_cache))
    return indexer(q, k, weights, torch.zeros_like(ends), ends, k_scale).flatten(0, 1)[..., 0]


@pytest.mark.parametrize("case", bench.cases(attention.FP8LightningIndexerPagedFwdOp), ids=str)
def test_paged_indexer(case):
    compare(case, {"torch.compile": case.compiled(paged_indexer)}, check_peer=same_in_range)


def write_keys(k, k_cache, k_scale_cache, slots):
    scale = k.float().abs().amax(-1) / 448
    k_cache.flatten(0, 1)[slots] = (k.float() / scale[:, None]).to(k_cache.dtype)
    k_scale_cache.flatten()[slots] = scale


@pytest.mark.parametrize("case", bench.cases(attention.IndexerKCacheWriteFwdOp), ids=str)
def test_indexer_write(case):
    compare(case, {"torch": write_keys, "torch.compile": case.compiled(write_keys)})


@pytest.mark.parametrize("case", bench.cases(attention.TopKSelectFwdOp), ids=str)
def test_top_k(case):
    """Torch gets logits that are already -inf outside their ranges, as the indexer leaves them."""
    logits, _, ends = case.inputs()
    positions = torch.arange(logits.shape[2], device=logits.device)
    rows = logits[..., 0].masked_fill(positions >= ends[..., None], -math.inf)

    def same_logits(theirs, ours):
        chosen = [rows.gather(-1, indices.long()).sort().values for indices in (theirs, ours[:, :, 0])]
        assert torch.equal(*chosen)

    peer = {"torch": lambda *_: rows.topk(case.arguments["top_k"], sorted=False).indices}
    compare(case, peer, check_peer=same_logits)


@pytest.mark.parametrize(
    "case", [*bench.cases(attention.DSADenseFwdOp), *bench.cases(attention.DSAPagedFwdOp)], ids=str
)
def test_sparse_attention(case):
    peer = over_dense if case.op_type is attention.DSADenseFwdOp else over_pages
    compare(case, {"torch": peer, "torch.compile": case.compiled(peer)})


def gathered_backward(grad_out, q, kv, out, lse, indices, grad_lse, sinks):
    """For one sequence."""
    scale, positions = q.shape[-1] ** -0.5, indices[0, :, 0].clamp(0, kv.shape[1] - 1)
    keys, seen = kv[:, positions, 0], (indices >= 0) & (indices < kv.shape[1])
    delta = (grad_out.float() * out).sum(-1)
    p = ((q @ keys.mT).float() * scale - lse[..., None]).exp() * seen
    ds = (p * (grad_out @ keys[..., :512].mT - delta[..., None]) * scale).to(q.dtype)
    of_keys = ds.mT @ q + torch.nn.functional.pad(p.to(q.dtype).mT @ grad_out, (0, q.shape[-1] - 512))
    grad_kv = torch.zeros_like(kv[0, :, 0], dtype=torch.float32)
    grad_kv.index_add_(0, positions.flatten(), of_keys.flatten(0, 2).float())
    grad_sinks = None if sinks is None else -((sinks - lse).exp() * delta).sum((0, 1))
    return ds @ keys, grad_kv.to(kv.dtype).view_as(kv), grad_sinks


@pytest.mark.parametrize("case", bench.cases(attention.DSADenseBwdOp), ids=str)
def test_sparse_attention_backward(case):
    compare(case, {"torch": gathered_backward, "torch.compile": case.compiled(gathered_backward)})


@pytest.mark.parametrize("case", bench.cases(attention.KVCompressFwdOp), ids=str)
def test_compress(case):
    compare(case, {"torch": case.reference, "torch.compile": case.compiled()})


@specialist("flashmla", "flash_mla", "vllm.third_party.flashmla.flash_mla_interface")
def flashmla(library, case):
    def peer(q, kv, indices, sinks):
        return library.flash_mla_sparse_fwd(q[0], kv[0], indices[0], q.shape[-1] ** -0.5, attn_sink=sinks)[0]

    return peer


def same_output(theirs, ours):
    """FlashMLA's log-sum-exp leaves out the sinks."""
    assert (theirs - ours[0]).float().norm() < 0.02 * theirs.float().norm()


def sparse_prefills():
    glm = {"B": 1, "S": 2048, "N": 32768, "R": 64, "D": 576, "L": 2048, "T": torch.bfloat16}
    glm_case = bench.Case(attention.DSADenseFwdOp, glm, id="glm-5-2048-of-32768", group="workloads")
    return [*bench.cases(attention.DSADenseFwdOp), glm_case]


@pytest.mark.survey(cases=sparse_prefills)
def test_sparse_attention_against_specialists(case):
    compare(case, installed(case, [flashmla]), check_peer=same_output)


def quantized_decode(name, batch, queries, heads, length):
    """FlashMLA decodes sparsely only from its FP8 rows. Each sequence has pages of its own."""
    pages = batch * length // 64
    values = {"B": batch, "S": queries, "R": heads, "D": 576, "X": 656, "L": 2048, "Z": 64, "W": length // 64}

    def contents():
        latents = (
            torch.randn(64, 512).to(torch.float8_e4m3fn),
            torch.rand(64, 4),
            torch.randn(64, 64).bfloat16(),
        )
        return {
            "kv_cache": torch.cat([part.view(torch.uint8) for part in latents], 1),
            "block_table": torch.randperm(pages).view(batch, -1),
            "indices": torch.rand(batch, queries, 1, length).topk(2048).indices.sort().values,
        }

    values |= {"P": pages, "T": torch.bfloat16, "C": torch.uint8}
    return Filled(attention.DSAPagedFwdOp, values, contents, id=f"{name}-{batch}x{length}", group="decode")


def quantized_decodes():
    sizes = (64, 1, 128, 8192), (128, 2, 128, 4096), (8, 1, 128, 32768)
    return [
        *(quantized_decode("deepseek-v3.2", *size) for size in sizes),
        quantized_decode("glm-5", 32, 1, 64, 16384),
    ]


@specialist("flashmla", *flashmla.modules)
def flashmla_decode(library, case):
    """It takes slots, which are looked up outside the timing."""
    _, _, table, _, indices, _ = case.inputs()
    slots = table.gather(1, indices.flatten(1).long() // 64).view_as(indices) * 64 + indices % 64
    schedule, _ = library.get_mla_metadata()

    def peer(q, cache, *_):
        tensors = q, cache[:, :, None], None, None
        return library.flash_mla_with_kvcache(
            *tensors, 512, schedule, is_fp8_kvcache=True, indices=slots[:, :, 0]
        )[0]

    return peer


@pytest.mark.survey(cases=quantized_decodes)
def test_sparse_decode_against_specialists(case):
    compare(case, installed(case, [flashmla_decode]), check_peer=same_output)


@specialist("deepgemm", "vllm.utils.deep_gemm")
def deepgemm(library, case):
    """Its rows begin at their range's start, which is 0 here, and it leaves the rest unwritten."""

    def peer(q, k, weights, starts, ends, k_scale):
        inputs = (q[0], None), (k[0, :, 0], k_scale[0, :, 0]), weights[0], starts[0], ends[0]
        return library.fp8_fp4_mqa_logits(*inputs, k.shape[1])[None, :, :, None]

    return peer


def indexer_prefills():
    return [
        case for case in bench.cases(attention.FP8LightningIndexerFwdOp) if case.binding.indices["B"] == 1
    ]


@pytest.mark.survey(cases=indexer_prefills)
def test_indexer_against_specialists(case):
    compare(case, installed(case, [deepgemm]), check_peer=same_in_range)


@specialist("deepgemm", "vllm.utils.deep_gemm")
def deepgemm_paged(library, case):
    """Its page holds the keys and then their scales. That copy and its schedule are not timed."""
    *_, lengths, _, _ = case.inputs()
    schedule = library.get_paged_mqa_logits_metadata(lengths[:, None], 64, library.get_num_sms())

    @per_inputs
    def pages(k_cache, k_scale_cache):
        parts = (tensor.view(torch.uint8).flatten(1) for tensor in (k_cache, k_scale_cache))
        return torch.cat([*parts], 1).view(len(k_cache), 64, 1, -1)

    def peer(q, k_cache, k_scale_cache, weights, table, lengths, *_):
        inputs = (q[:, None], None), pages(k_cache, k_scale_cache), weights, lengths[:, None], table
        return library.fp8_fp4_paged_mqa_logits(*inputs, schedule, 64 * table.shape[1])

    return peer


def indexer_decodes():
    cases = bench.cases(attention.FP8LightningIndexerPagedFwdOp)
    return [case for case in cases if case.binding.indices["B"] == case.binding.indices["S"]]


@pytest.mark.survey(cases=indexer_decodes)
def test_paged_indexer_against_specialists(case):
    compare(case, installed(case, [deepgemm_paged]), check_peer=same_in_range)
