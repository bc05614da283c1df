"""Tiles that hold several query heads, and groups of heads that are split over several tiles."""

import math

import pytest
import torch
from attention_checks import normal, offsets

from tileops import attention
from tileops.core import accuracy, dispatch
from tileops.testing.memory import Watch

pytestmark = [pytest.mark.gpu, pytest.mark.full]
BANDS = [{}, {"is_causal": True}, {"is_causal": True, "window_size_left": 1100}]


def check(op, key, *inputs):
    """What the kernel leaves unwritten is NaN, and a write past an output shows."""
    with dispatch.eager(), Watch() as watch:
        result = op(*inputs)
    accuracy.expect(op.reference, inputs).check(result)
    assert not list(watch.overruns())
    assert op.last_call.kernels == (key,)
    return result


@pytest.mark.parametrize("queries", [[9, 0, 0], [33, 1, 140]], ids=str)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "page"),
    [(16, 1, 128, 16), (8, 1, 64, 32), (32, 2, 64, 128), (12, 2, 256, 16), (14, 2, 128, 256)],
)
def test_paged_prefill_packs_the_heads_of_a_group(heads, kv_heads, size, page, queries):
    lengths, pages = [2000, 77, 140], 2048 // page
    caches = normal(2, 3 * pages, page, kv_heads, size)
    table = torch.randperm(3 * pages).view(3, pages).to("cuda", torch.int32)
    places = table, offsets(lengths).diff(), offsets(queries)
    for params in BANDS:
        q = normal(sum(queries), heads, size)
        check(attention.GQAPagedLseFwdOp(**params), "forward_wgmma", q, *caches, *places, normal(heads))


@pytest.mark.parametrize("key", ["backward_wgmma", "backward_fused"])
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(16, 1, 128), (21, 3, 64)])
def test_the_backward_pass_splits_a_group(heads, kv_heads, size, key):
    q, k, v = normal(905, heads, size), *normal(2, 905, kv_heads, size)
    options = {"deterministic": key == "backward_wgmma"}
    for params in BANDS[:2]:
        dense = q[None], k[None], v[None]
        saved = attention.GQADenseLseFwdOp(**params).reference(*dense)
        check(attention.GQADenseBwdOp(**params, **options), key, normal(1, *q.shape), *dense, *saved)
    q[-5:], k[-5:], v[-5:] = math.nan, math.nan, math.nan
    places = offsets([700, 0, 200]), offsets([770, 1, 129])
    saved = attention.GQAVarlenLseFwdOp(is_causal=True).reference(q, k, v, *places)
    op = attention.GQAVarlenBwdOp(is_causal=True, **options)
    grads = check(op, key, normal(*q.shape), q, k, v, *saved, *places)
    assert all(grad.isfinite().all() and not grad[-5:].any() for grad in grads[:3])
