"""Heads of more than 256, in each kind of call."""

import pytest
import torch
from attention_checks import BANDS, check, check_amid_nan, check_backward, dense, normal, offsets, paged

from tileops import attention

pytestmark = [pytest.mark.gpu, pytest.mark.full]
WIDE = [(512, 512), (264, 392)]


@pytest.mark.parametrize("sizes", WIDE, ids=str)
def test_wide_heads(sizes):
    for params, lengths in zip(BANDS, [(130, 257), (400, 150), (133, 500), (300, 200)], strict=True):
        forward = attention.GQADenseLseFwdOp(**params)
        q, k, v = dense(2, *lengths, 4, 2, sizes)
        check(forward, q, k, v, key="forward_mma")
        check(forward, q[:, :1], k, v, key="split_kv")
        check_backward(attention.GQADenseBwdOp(**params), forward, "backward_mma", q, k, v)


def test_wide_heads_with_a_mask_a_cap_and_sinks():
    q, k, v = dense(2, 70, 90, sizes=WIDE[0])
    mask, sinks = normal(2, 1, 70, 90) > -1, normal(4)
    out, lse = check(attention.GQADenseLseFwdOp(softcap=2.0), q, k, v, mask, sinks)
    check(attention.GQADenseBwdOp(softcap=2.0), normal(*out.shape), q, k, v, out, lse, None, mask, sinks)


def test_wide_heads_packed():
    (q,), (k,), (v,) = dense(1, 256, 300, sizes=WIDE[0])
    places = offsets([70, 0, 1, 129]), offsets([70, 9, 30, 170])
    out, lse = check_amid_nan(attention.GQAVarlenLseFwdOp(is_causal=True), q, k, v, *places)
    check_amid_nan(attention.GQAVarlenBwdOp(is_causal=True), normal(*out.shape), q, k, v, out, lse, *places)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_wide_heads_paged(is_fp8):
    cache, *places = paged([700, 0, 1, 2500, 333, 0], 16, 2, 2, 512)
    op, scales = attention.GQAPagedLseFwdOp(is_causal=True), ()
    if is_fp8:
        op, scales = attention.GQAPagedFP8FwdOp(is_causal=True), (torch.tensor([0.05, 3.0], device="cuda"),)
        cache = (20 * cache).to(torch.float8_e4m3fn)
    for queries in [1] * 6, [150, 0, 1, 8, 9, 40]:
        check(op, normal(sum(queries), 16, 512), *cache.unbind(2), *places, offsets(queries), *scales)
