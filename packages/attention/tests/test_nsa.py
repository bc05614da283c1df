"""NSA against softmaxes that are written out, with autograd. On the CPU that tests the references."""

import itertools
import math
from functools import partial

import pytest
import torch
from sparse_checks import integers, normal, watched

from tileops import attention
from tileops.core import accuracy

PADDING = 5


def packing(lengths):
    """Return the offsets, and each token's sequence and position. Padding is in no sequence."""
    places = [(b, t) for b, length in enumerate(lengths) for t in range(length)] + [(math.nan, 0)] * PADDING
    return [0, *itertools.accumulate(lengths)], *torch.tensor(places).unbind(1)


def masked_attention(q, k, v, seen):
    """``seen`` is ``(KV heads, queries, keys)``. A row without keys gets zeros and -inf."""
    wide, group = torch.promote_types(q.dtype, torch.float32), q.shape[1] // k.shape[1]
    keys, values = (t.to(wide).transpose(0, 1).repeat_interleave(group, 0) for t in (k, v))
    seen = seen.to(q.device).repeat_interleave(group, 0)
    scores = (q.to(wide).transpose(0, 1) @ keys.mT / math.sqrt(q.shape[2])).masked_fill(~seen, -1e30)
    out = (scores.softmax(-1) * seen).to(q.dtype).to(wide) @ values
    return out.transpose(0, 1).to(q.dtype), scores.logsumexp(-1).masked_fill(~seen.any(-1), -math.inf).T


def with_gradients(forward, places, q, k, v, grad_out, grad_lse):
    leaves = [t.clone().requires_grad_() for t in (q, k, v)]
    with torch.enable_grad():
        out, lse = forward(*leaves, *places)
    return out.detach(), lse.detach(), *torch.autograd.grad((out, lse), leaves, (grad_out, grad_lse))


def check_with_gradients(function, op, q, k, v, places, seen):
    """In float64 the op's reference is the masked attention, and in 16 bits the function is held to that."""
    inputs = [q, k, v, normal(q.device, *q.shape[:2], v.shape[2]), normal(q.device, *q.shape[:2]).float()]
    reference, wide = partial(with_gradients, op.reference, places), [t.double() for t in inputs]
    torch.testing.assert_close(reference(*wide), with_gradients(masked_attention, [seen], *wide))
    found = watched(partial(with_gradients, partial(function, **op.params, return_lse=True), places), *inputs)
    accuracy.expect(reference, inputs).check(found)


@pytest.mark.parametrize(
    ("lengths", "group", "block_size", "listed", "is_causal"),
    [([200, 0, 1, 77], 16, 64, 3, True), ([530, 70], 1, 128, 3, False), ([150, 33], 3, 48, 19, True)],
)
def test_attention_over_listed_blocks(lengths, group, block_size, listed, is_causal, device):
    """The lists have repeats, padding, and blocks in the future and past the end."""
    offsets, sequence, position = packing(lengths)
    q, k, v = (normal(device, len(position), heads, 128) for heads in (2 * group, 2, 2))
    lists = torch.randint(-1, max(lengths) // block_size + 2, (len(q), 2, listed))
    lists[::9, 0, 0] = 2**31 - 1
    counts = torch.randint(listed + 1, (len(q), 2))
    used = lists.masked_fill(torch.arange(listed) >= counts[..., None], -1)
    seen = (used[..., None] == position // block_size).any(2).transpose(0, 1) & (
        sequence[:, None] == sequence
    )
    seen &= (position[:, None] >= position) | (not is_causal)
    places = [integers(device, values) for values in (lists, offsets, counts)]
    op = attention.NSAVarlenFwdOp(block_size, is_causal=is_causal)
    check_with_gradients(attention.nsa_attention, op, q, k, v, places, seen)


@pytest.mark.gpu
@pytest.mark.full
def test_lists_that_reach_past_a_span():
    """The kernel merges lists for 512 steps at a time, here of 16 keys. Only two tokens have a list."""
    q, k, v = normal("cuda", 3, 8400, 1, 128)
    lists = torch.full((8400, 1, 4), -1)
    lists[8398:, 0] = torch.tensor([[0, 170, 171, 174], [169, 170, -1, 3]])
    places = integers("cuda", lists), integers("cuda", [0, 8400])
    found = watched(attention.nsa_attention, q, k, v, *places, block_size=48)
    seen = (lists[8398:, 0, :, None] == torch.arange(8400) // 48).any(1).tril(8398)
    accuracy.expect(lambda *qkv: masked_attention(*qkv, seen[None])[0], [q[8398:], k, v]).check(found[8398:])
    assert not found[:8398].any()


def compressed(lengths, block_size, group, device):
    """Every other sequence has a key for its unfinished block."""
    offsets, sequence, position = packing(lengths)
    blocks = [(length + b % 2 * (block_size - 1)) // block_size for b, length in enumerate(lengths)]
    key_offsets, key_sequence, block = packing(blocks)
    q, (k, v) = normal(device, len(position), 2 * group, 128), normal(device, 2, len(block), 2, 128)
    seen = (sequence[:, None] == key_sequence) & ((block + 1) * block_size <= position[:, None] + 1)
    return q, k, v, [integers(device, values) for values in (offsets, key_offsets)], seen.expand(2, -1, -1)


@pytest.mark.parametrize(("lengths", "block_size", "group"), [([601, 50, 0, 3], 7, 3), ([70], 32, 16)])
def test_attention_over_compressed_keys(lengths, block_size, group, device):
    q, k, v, places, seen = compressed(lengths, block_size, group, device)
    op = attention.NSACompressedVarlenFwdOp(block_size)
    check_with_gradients(attention.nsa_compressed_attention, op, q, k, v, places, seen)


@pytest.mark.parametrize(("lengths", "block_size", "group"), [([450, 50, 0, 2], 3, 3), ([2, 193], 3, 1)])
def test_the_chosen_blocks_weigh_the_most(lengths, block_size, group, device):
    q, k, v, places, seen = compressed(lengths, block_size, group, device)
    lse = masked_attention(q, k, v, seen)[1]
    found = watched(attention.nsa_top_k, q, k, lse, *places, block_size=block_size).tolist()
    scores = torch.einsum("sgrd,ngd->sgrn", q.double().unflatten(1, (2, group)), k.double()) / math.sqrt(128)
    weights = scores.masked_fill(~seen[0, :, None, None].to(device), -math.inf).softmax(-1).sum(2).tolist()
    for start, key_start, length in zip(*(offsets.tolist() for offsets in places), lengths, strict=False):
        for t, head in itertools.product(range(length), range(2)):
            own, row = t // block_size, weights[start + t][head][key_start:]
            taken = found[start + t][head][: own + 1]
            assert found[start + t][head] == (sorted(set(taken) & set(range(own + 1))) + [-1] * 16)[:16]
            assert set(taken) >= (forced := {0, max(own - 1, 0), own})
            if left := set(range(own)) - set(taken):
                assert min(row[b] for b in set(taken) - forced) > max(row[b] for b in left) * (1 - 1e-5)
    assert found[-PADDING:] == [[[-1] * 16] * 2] * PADDING


def test_the_earliest_of_equal_blocks_win(device):
    q, k = normal(device, 300, 4, 128), normal(device, 1, 1, 128).repeat(100, 1, 1)
    places = integers(device, [0, 300]), integers(device, [0, 100])
    found = attention.nsa_top_k(q, k, torch.zeros(300, 4, device=device), *places, block_size=3)
    assert found[-1, 0].tolist() == [*range(14), 98, 99]


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize("spoiled", range(3))
def test_nan_stays_in_its_sequence_and_kv_head(is_listed, spoiled, device):
    q, k, v = leaves = [normal(device, 120, heads, 128) for heads in (6, 2, 2)]
    leaves[spoiled][40:80, 0] = math.nan
    offsets, lists = integers(device, [0, 40, 80, 120]), integers(device, torch.zeros(120, 2, 1))
    op = attention.NSAVarlenFwdOp() if is_listed else attention.NSACompressedVarlenFwdOp(1)
    out, _ = op(*(t.requires_grad_() for t in (q, k, v)), lists if is_listed else offsets, offsets)
    assert out[40:80, 0].isnan().all()
    for result in out.detach().clone(), *torch.autograd.grad(out.sum(), leaves):
        result[40:80, : result.shape[1] // 2] = 0
        assert result.isfinite().all()
