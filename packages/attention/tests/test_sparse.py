"""Sparse attention against plain Python and masked attention. On the CPU that tests the references."""

import math

import pytest
import torch
from sparse_checks import integers, normal, watched

from tileops import attention
from tileops.core import accuracy

FP8 = torch.float8_e4m3fn


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])])
def device(request):
    torch.manual_seed(0)
    return request.param


def best_of(row, start, end, top_k):
    positions = range(max(start, 0), min(end, len(row)))
    ranked = sorted(positions, key=lambda at: (0, 0) if math.isnan(row[at]) else (1, -row[at]))
    return (sorted(ranked[:top_k]) + [-1] * top_k)[:top_k]


@pytest.mark.parametrize("top_k", [1, 2048])
def test_top_k_is_exact(top_k, device):
    length = 16385
    special = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45, -1e-45])
    rows = [
        torch.randn(length),
        1 + torch.randperm(length) * 2.0**-23,  # Only their last bits differ.
        1 + torch.rand(length) / 4,
        -torch.randint(3, (length,)).float(),
        torch.full((length,), -math.inf),
        special[torch.randint(8, (length,))],
        special[torch.randint(3, 6, (length,))],
    ]
    ranges = [(0, length), (-5, 2**31 - 1), (777, 9000), (100, 2149), (100, 2148), (9, 30), (40, 7)]
    logits = torch.stack(rows, 1).expand(1, len(ranges), -1, -1).to(device)
    starts, ends = integers(device, [ranges]).unbind(2)
    found = watched(attention.top_k_select, logits, starts, ends, top_k)
    values = [row.tolist() for row in rows]
    assert found[0].tolist() == [[best_of(row, *span, top_k) for row in values] for span in ranges]
    # With one key head the rows are contiguous, and here each has another alignment.
    by_head = logits.permute(3, 1, 2, 0).contiguous(), starts.repeat(len(rows), 1), ends.repeat(len(rows), 1)
    assert torch.equal(attention.top_k_select(*by_head, top_k), found.transpose(0, 2))


@pytest.mark.parametrize(("groups", "heads", "is_scaled"), [(1, 64, True), (2, 8, False), (1, 32, True)])
def test_the_indexer(groups, heads, is_scaled, device):
    q, weights = (
        normal(device, 2, 19, groups * heads, 128, dtype=FP8),
        normal(device, 2, 19, groups * heads).float(),
    )
    cache = normal(device, 2, 1500, groups, 144)
    cache[:, 1300:] = math.nan
    k = cache.to(FP8)[:, :1300, :, :128]
    scale = torch.rand(2, 1300, groups).to(device) if is_scaled else None
    starts, ends = torch.randint(-50, 700, (2, 19)), torch.randint(600, 1400, (2, 19))
    starts[1, :16], ends[1, :16], ends[0, 3] = 520, 0, 2**31 - 1
    found = watched(
        attention.lightning_indexer, q, k, weights, *integers(device, torch.stack([starts, ends])), scale
    )
    expected = torch.full(found.shape, -math.inf, dtype=torch.float64, device=device)
    for b, s, g in torch.cartesian_prod(*map(torch.arange, (2, 19, groups))).tolist():
        own, seen = slice(g * heads, (g + 1) * heads), slice(max(int(starts[b, s]), 0), int(ends[b, s]))
        scores = weights[b, s, own].double() @ (q[b, s, own].double() @ k[b, seen, g].double().T).relu()
        expected[b, s, seen, g] = scores * scale[b, seen, g] if is_scaled else scores
    # Hopper's FP8 products keep some 13 bits of their sums, which are about 60 here.
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=0.15)


def masked_attention(q, keys, indices, sinks):
    """Attention over all keys, with a mask. A sink is one more score."""
    wide = torch.promote_types(q.dtype, torch.float32)
    keys = keys.nan_to_num().to(wide)[:, None]
    seen = (indices[..., None] == torch.arange(keys.shape[2], device=q.device)).any(-2)
    scores = (q.to(wide) @ keys.mT * 0.07).masked_fill(~seen, -math.inf)
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else torch.logaddexp(lse, sinks.to(wide))
    probabilities = (scores - lse[..., None]).exp().nan_to_num().to(q.dtype)
    return (probabilities.to(wide) @ keys[..., :512]).to(q.dtype), lse


def lists(device, queries, keys, length):
    """Distinct keys but the first, with padding of both kinds among them. Some lists are short or empty."""
    indices = torch.rand(2, queries, 1, keys - 1).argsort()[..., :length] + 1
    indices[0, :, :, ::7], indices[0, :, :, 5::11] = -1, keys
    indices[0, 0], indices[1, 0, :, 3:] = -1, -1
    return integers(device, indices)


@pytest.mark.parametrize(
    ("queries", "heads", "width", "length", "has_sinks"),
    [(2, 128, 576, 900, False), (70, 3, 576, 70, False), (2, 24, 512, 700, True), (1, 24, 512, 0, True)],
)
def test_attention_over_listed_keys(queries, heads, width, length, has_sinks, device):
    q, keys = normal(device, 2, queries, heads, width), normal(device, 2, 1000, width)
    keys[:, 0] = math.nan
    indices, sinks = lists(device, queries, 1000, length), normal(device, heads) + 5 if has_sinks else None
    found = watched(
        attention.sparse_mla_attention, q, keys[:, :, None], indices, sinks, sm_scale=0.07, return_lse=True
    )
    accuracy.expect(masked_attention, [q, keys, indices, sinks]).check(found)
    assert not found[0][0, 0].any()


@pytest.mark.parametrize(("heads", "width", "has_sinks"), [(71, 576, False), (24, 512, True)])
def test_gradients_over_listed_keys(heads, width, has_sinks, device):
    """Many queries list each key. In float64 the reference's gradients are those of masked attention."""

    def gradients(forward, grad_out, grad_lse, *inputs):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        with torch.enable_grad():
            results = forward(*leaves[:2], indices, *(leaves[2:] or [None]))
        return torch.autograd.grad(results, leaves, (grad_out, grad_lse))

    indices, op = lists(device, 4, 100, 70), attention.DSADenseFwdOp(0.07)
    q, kv = normal(device, 2, 4, heads, width), normal(device, 2, 100, 1, width)
    inputs = [normal(device, 2, 4, heads, 512), normal(device, 2, 4, heads).float(), q, kv]
    inputs += [normal(device, heads) + 5] if has_sinks else []
    found = watched(lambda *given: gradients(op, *given), *inputs)
    accuracy.expect(lambda *given: gradients(op.reference, *given), inputs).check(found)
    assert not found[0][0, 0].any()
    assert not found[1][:, 0].any()
    indices[0, 0] = indices[0, 1]  # Autograd gives NaN for a softmax of nothing.
    wide = [tensor.double() for tensor in inputs]
    expected = gradients(lambda q, kv, *rest: masked_attention(q, kv[:, :, 0], *rest), *wide)
    saved = op.reference(*wide[2:4], indices, *wide[4:])
    of_reference = attention.DSADenseBwdOp(0.07).reference(
        wide[0], *wide[2:4], *saved, indices, wide[1], *wide[4:]
    )
    torch.testing.assert_close(of_reference[: len(expected)], expected)


def quantized(keys):
    """Return FlashMLA's rows of 656 bytes, and the keys that they stand for."""
    latent = keys[..., :512].float().unflatten(-1, (4, 128))
    scales = latent.abs().amax(-1, keepdim=True) / 448
    values = (latent / scales).to(FP8)
    parts = values.flatten(-2), scales.flatten(-2), keys[..., 512:].contiguous()
    latent = (values.float() * scales).flatten(-2).to(keys.dtype)
    return torch.cat([part.view(torch.uint8) for part in parts], -1), torch.cat([latent, keys[..., 512:]], -1)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_listed_keys_on_pages(is_quantized, device):
    q, keys = normal(device, 2, 3, 71, 576), normal(device, 2, 960, 576)
    keys[:, 0], keys[1, 500:] = math.nan, math.nan
    rows, keys = quantized(keys) if is_quantized else (keys, keys)
    pages = torch.tensor([0, *range(79, 0, -1)], device=device)
    cache, table = rows.view(80, 24, -1)[pages], integers(device, pages.view(2, 40))
    table[1, 21:] = 10**9
    indices = lists(device, 3, 960, 700)
    places = {"block_table": table, "cache_seqlens": integers(device, [960, 500])}
    found = watched(
        attention.sparse_mla_attention, q, cache, indices, sm_scale=0.07, return_lse=True, **places
    )
    indices[1][indices[1] >= 500] = -1
    accuracy.expect(masked_attention, [q, keys, indices, None]).check(found)
