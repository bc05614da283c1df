"""The indexer on paged keys, and the write of those, against plain Python."""

import math

import pytest
import torch
from sparse_checks import integers, normal, watched

from tileops import attention

FP8 = torch.float8_e4m3fn


def fused_cache(device, pages, page_size):
    """vLLM's layout, in which a page has its keys and then their scales. All of it is NaN."""
    rows = torch.full((pages, page_size * 132), 255, dtype=torch.uint8).to(device)
    keys, scales = rows.split([page_size * 128, page_size * 4], 1)
    return keys.view(FP8).unflatten(1, (page_size, 128)), scales.view(torch.float32)


def test_written_keys_are_the_nearest_fp8(device):
    k = normal(device, 11, 256)[:, 128:] * torch.logspace(-20, 20, 11).to(device, torch.bfloat16)[:, None]
    k[3], k[4, 77] = 0, math.nan
    slots = [47, 0, -1, 5, 6, 48, 17, 16, 15, 2**40, 30]
    cache, scales = fused_cache(device, 3, 16)
    attention.write_indexer_cache(k, cache, scales, torch.tensor(slots).to(device))
    stored, scales = cache.float().flatten(0, 1).cpu(), scales.flatten().cpu()
    for key, slot in zip(k.float().cpu(), slots, strict=True):
        if slot in (47, 0, 17, 16, 15, 30):
            assert stored[slot].abs().max() == 448
            # FP8 has three bits of fraction, and subnormal steps of 2**-9.
            torch.testing.assert_close(stored[slot], key / scales[slot], rtol=2**-4, atol=2**-10)
    assert scales[5] > 0
    assert not stored[5].any()
    assert scales.isnan().logical_not().nonzero()[:, 0].tolist() == [0, 5, 15, 16, 17, 30, 47]


@pytest.mark.parametrize(
    ("heads", "page_size", "counts"),
    [(64, 128, [5, 0, 1, 4]), (32, 48, [1, 2, 9, 3]), (64, 64, None), (8, 32, None)],
)
def test_the_indexer_on_pages(heads, page_size, counts, device):
    """Unused slots hold NaN and unused entries of the table junk, and the last tokens are padding."""
    lengths, width = [1300, 77, 0, 513], 1700 // page_size
    owners = [b for b, count in enumerate(counts or [1] * 4) for _ in range(count)]
    tokens = len(owners) + (3 if counts else 0)
    q, weights = normal(device, tokens, heads, 128, dtype=FP8), normal(device, tokens, heads).float()
    cache, scales = fused_cache(device, 4 * width, page_size)
    table, keys = torch.randperm(4 * width).view(4, width), []
    for row, length in zip(table, lengths, strict=True):
        positions = torch.arange(length)
        pages, in_page = row[positions // page_size].to(device), (positions % page_size).to(device)
        attention.write_indexer_cache(normal(device, length, 128), cache, scales, pages * page_size + in_page)
        keys.append(cache.double()[pages, in_page] * scales[pages, in_page, None])
        row[-(-length // page_size) :] = 10**9
    ends = [2**31 - 1, 70, -3, *torch.randint(400, 1400, (tokens - 3,)).tolist()]
    offsets = integers(device, torch.tensor([0, *counts]).cumsum(0)) if counts else None
    places = integers(device, table), integers(device, lengths), integers(device, ends), offsets
    found = watched(attention.paged_lightning_indexer, q, cache, scales, weights, *places)
    expected = torch.full((tokens, width * page_size), -math.inf, dtype=torch.float64, device=device)
    for s, b in enumerate(owners):
        seen = keys[b][: max(ends[s], 0)]
        expected[s, : len(seen)] = weights[s].double() @ (q[s].double() @ seen.T).relu()
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=0.01)
