"""Inputs and checks that the GPU tests share."""

import itertools
import math

import torch

from tileops.core import accuracy, dispatch
from tileops.testing.memory import Watch
from tileops.tiles import ceil_div

PREFILL = ["forward_wgmma", "forward_mma"]
BACKWARD = ["backward_wgmma", "backward_mma"]
BANDS = [{}, {"is_causal": True}, {"is_causal": True, "window_size_left": 70}, {"window_size_right": 130}]


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to("cuda", dtype)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def offsets(lengths):
    return integers([0, *itertools.accumulate(lengths)])


def dense(batch, queries, keys, heads=4, kv_heads=2, sizes=(128, 128)):
    return normal(batch, queries, heads, sizes[0]), *(normal(batch, keys, kv_heads, size) for size in sizes)


def paged(lengths, size, *head, room=0):
    """A cache of NaN but for the sequences, on shuffled pages, and a table with junk past their ends."""
    counts = [ceil_div(length, size) for length in lengths]
    cache = torch.full((sum(counts) + 3, size, *head), math.nan, dtype=torch.bfloat16, device="cuda")
    table = integers([[10**9, -7] * (max(*counts, room // size) // 2 + 1)] * len(lengths))
    for row, pages, length in zip(table, torch.randperm(len(cache))[3:].split(counts), lengths, strict=True):
        row[: len(pages)], tokens = pages, torch.arange(length)
        cache[pages[tokens // size], tokens % size] = normal(length, *head)
    return cache, table, integers(lengths)


def check(op, *inputs, key=None):
    with dispatch.prefer(key or ""):
        result = op(*inputs)
    accuracy.expect(op.reference, inputs).check(result)
    assert key in (None, *op.last_call.kernels)
    return result


def check_amid_nan(op, *inputs, key=None):
    """`check`, where whatever the kernel leaves unwritten is NaN, and a write past an output shows."""
    with dispatch.prefer(key or ""), dispatch.eager(), Watch() as watch:
        result = op(*inputs)
    accuracy.expect(op.reference, inputs).check(result)
    assert not list(watch.overruns())
    assert key in (None, *op.last_call.kernels)
    return result


def check_written(op, inputs, at, key):
    """`check_amid_nan` of an op that writes the input of that position."""
    expected = accuracy.expect(op.reference, inputs, [at])
    with dispatch.prefer(key), dispatch.eager(), Watch() as watch:
        result = op(*inputs)
    expected.check(result, inputs)
    assert not list(watch.overruns())
    assert op.last_call.kernels == (key,)


def check_backward(op, forward, key, q, k, v, *places):
    out, lse = forward.reference(q, k, v, *places)
    grad_lse = normal(*lse.shape, dtype=torch.float32)
    return check(op, normal(*out.shape), q, k, v, out, lse, *places, grad_lse, key=key)
