"""The dense and packed kernels on the lengths, layouts and values that break attention."""

import itertools
import math

import pytest
import torch
from attention_checks import (
    BACKWARD,
    BANDS,
    PREFILL,
    check,
    check_amid_nan,
    check_backward,
    dense,
    integers,
    normal,
    offsets,
)

from tileops import attention
from tileops.core import accuracy, dispatch

pytestmark = [pytest.mark.gpu, pytest.mark.full]
FUSED = "backward_fused"
SIZES = [(8, 8), (64, 64), (88, 200), (128, 128), (192, 128), (256, 256)]


@pytest.mark.parametrize("key", PREFILL)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_prefill(key, sizes):
    for params, lengths in zip(BANDS, [(130, 257), (400, 150), (333, 700), (500, 300)], strict=True):
        check(attention.GQADenseLseFwdOp(**params), *dense(1, *lengths, 3, 1, sizes), key=key)


@pytest.mark.parametrize("key", BACKWARD)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_backward(key, sizes):
    for params, lengths in zip(BANDS, [(130, 257), (400, 150), (133, 500), (300, 200)], strict=True):
        ops = attention.GQADenseBwdOp(**params), attention.GQADenseLseFwdOp(**params)
        check_backward(*ops, key, *dense(1, *lengths, 2, 1, sizes))


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize(("queries", "heads", "kv_heads"), [(1, 14, 2), (1, 71, 1), (20, 3, 1)])
def test_decode(sizes, queries, heads, kv_heads):
    for params, (batch, keys) in zip(BANDS, [(1, 5003), (3, 3), (2, 900), (7, 1100)], strict=True):
        check(
            attention.GQADenseLseFwdOp(**params),
            *dense(batch, queries, keys, heads, kv_heads, sizes),
            key="split_kv",
        )


@pytest.mark.parametrize("key", PREFILL + BACKWARD)
def test_a_cap_above_and_below_the_scores(key):
    for softcap in (1.0, 1e4):
        inputs, forward = dense(1, 140, 150), attention.GQADenseLseFwdOp(is_causal=True, softcap=softcap)
        if key in PREFILL:
            check(forward, *inputs, key=key)
        else:
            check_backward(attention.GQADenseBwdOp(**forward.params), forward, key, *inputs)


@pytest.mark.parametrize("key", PREFILL + BACKWARD)
def test_more_tiles_than_ctas(key):
    inputs, forward = dense(7, 300, 300, 47, 47, (8, 8)), attention.GQADenseLseFwdOp(is_causal=True)
    if key in PREFILL:
        check(forward, *inputs, key=key)
    else:
        check_backward(attention.GQADenseBwdOp(is_causal=True), forward, key, *inputs)


@pytest.mark.parametrize(
    ("key", "queries", "keys"), [*itertools.product(PREFILL, [140], [1000, 1300]), ("split_kv", 2, 1300)]
)
def test_masks_and_very_low_scores(key, queries, keys):
    """Prefill splits the longer keys."""
    (q, k, v), op = dense(2, queries, keys), attention.GQADenseLseFwdOp()
    mask = normal(2, 4, queries, keys) > 1
    mask[0, 1, 1], mask[1, :, :, :-1] = False, False
    out, lse = check(op, q, k, v, mask, key=key)
    assert not out[0, 1, 1].any()
    assert lse[0, 1, 1] == -math.inf
    bias = normal(2, 1, queries, keys + 1)[..., 1:]
    bias[0], bias[1, :, :, ::2] = torch.finfo(bias.dtype).min, -math.inf
    with dispatch.prefer(key):
        out = op(q, k, v, bias)[0]
    accuracy.expect(lambda *inputs: op.reference(*inputs)[0], [q, k, v, bias]).check(out)
    check(op, q.abs() + 3, -k.abs() - 3, v, key=key)
    with dispatch.prefer(key):
        out = op(torch.full_like(q, 3e4), torch.full_like(k, -3e4), v)[0]
    accuracy.expect(lambda v: op.reference(0 * q.to(v.dtype), k.to(v.dtype), v)[0], [v]).check(out)
    # Each key far outweighs those before it, so the accumulator is rescaled in every iteration.
    check(
        op,
        torch.ones_like(q),
        k / 8 + torch.arange(keys, device="cuda").div(50).to(k.dtype)[:, None, None],
        v,
        key=key,
    )


@pytest.mark.parametrize("key", PREFILL + BACKWARD)
@pytest.mark.parametrize(
    ("queries", "keys"), [([0, 0, 0, 1], [0, 0, 0, 1]), ([200, 0, 70, 3, 129], [50, 9, 0, 300, 129])], ids=str
)
def test_packed_sequences_keep_to_themselves(key, queries, keys):
    (q,), (k,), (v,) = dense(1, sum(queries) + 5, sum(keys) + 5)
    q[-5:], k[-5:], v[-5:] = math.nan, math.nan, math.nan
    inputs = q, k, v, offsets([*queries, 5]), offsets([*keys, 5])
    forward = attention.GQAVarlenLseFwdOp(window_size_left=400, window_size_right=5)
    if key in PREFILL:
        results = check(forward, *inputs, key=key)[:1]
    else:
        results = check_backward(attention.GQAVarlenBwdOp(**forward.params), forward, key, *inputs)[:3]
    assert all(result[:-5].isfinite().all() for result in results)


@pytest.mark.parametrize(
    ("key", "ends"),
    [*((key, [70, 200]) for key in PREFILL + BACKWARD), ("split_kv", [0, 1, 1, 2, 2])],
    ids=str,
)
def test_tokens_past_the_last_offset_get_zeros(key, ends):
    tokens = 5 if key == "split_kv" else 256
    (q,), (k,), (v,) = dense(1, tokens, 3000)
    forward = attention.GQAVarlenLseFwdOp(is_causal=True)
    for q_ends in ends, [0] * len(ends):
        places = integers([0, *q_ends]), integers([0, *[end + 30 for end in ends]])
        q[q_ends[-1] :], k[ends[-1] + 30 :], v[ends[-1] + 30 :] = math.nan, math.nan, math.nan
        if key in BACKWARD:
            saved = normal(*q.shape), q, k, v, *forward.reference(q, k, v, *places), *places
            grad_q, grad_k, grad_v, _ = check_amid_nan(
                attention.GQAVarlenBwdOp(is_causal=True), *saved, key=key
            )
            padding = grad_q[q_ends[-1] :], grad_k[ends[-1] + 30 :], grad_v[ends[-1] + 30 :]
        else:
            out, lse = check_amid_nan(forward, q, k, v, *places, key=key)
            padding = out[q_ends[-1] :], lse[q_ends[-1] :].exp()
        assert not any(rows.any() for rows in padding)


@pytest.mark.parametrize("sizes", [(8, 8), (64, 64), (88, 40), (128, 128)], ids=str)
def test_the_backward_pass_of_five_gemms(sizes):
    for params, lengths in zip(BANDS, [(130, 257), (400, 150), (133, 500), (300, 200)], strict=True):
        ops = attention.GQADenseBwdOp(**params, deterministic=False), attention.GQADenseLseFwdOp(**params)
        check_backward(*ops, FUSED, *dense(2, *lengths, 2, 1, sizes))
    # With so low an LSE, the zeros past the last key would have an infinite probability.
    q, k, v = dense(1, 70, 75, 2, 1, sizes)
    ops = (
        attention.GQADenseBwdOp(sm_scale=8 / sizes[0], deterministic=False),
        attention.GQADenseLseFwdOp(sm_scale=8 / sizes[0]),
    )
    check_backward(*ops, FUSED, q.abs() + 3, -k.abs() - 3, v)


@pytest.mark.parametrize("size", [64, 128])
def test_five_gemms_on_packed_sequences(size):
    """There are more tiles than CTAs, and the padding is NaN."""
    queries, keys = [200, 0, 70, 3, 129], [50, 9, 0, 300, 129]
    (q,), (k,), (v,) = dense(1, sum(queries) + 5, sum(keys) + 5, 20, 20, (size, size))
    q[-5:], k[-5:], v[-5:] = math.nan, math.nan, math.nan
    places = offsets(queries), offsets(keys)
    saved = attention.GQAVarlenLseFwdOp(is_causal=True).reference(q, k, v, *places)
    op = attention.GQAVarlenBwdOp(is_causal=True, deterministic=False)
    grads = check_amid_nan(op, normal(*q.shape), q, k, v, *saved, *places, key=FUSED)
    assert all(grad.isfinite().all() and not grad[-5:].any() for grad in grads[:3])


@pytest.mark.parametrize("key", PREFILL)
@pytest.mark.parametrize("sizes", [(64, 64), (88, 200), (128, 128)], ids=str)
def test_few_tiles_split_their_keys(key, sizes):
    bands = [*BANDS[:2], {"is_causal": True, "window_size_left": 1000}, BANDS[3]]
    for params, lengths in zip(bands, [(33, 9000), (1300, 1100), (200, 2500), (70, 1025)], strict=True):
        inputs = dense(1 + (lengths[0] < 1000), *lengths, 2, 1, sizes)
        check_amid_nan(attention.GQADenseLseFwdOp(**params), *inputs, key=key)


@pytest.mark.parametrize("key", PREFILL)
def test_split_keys_with_sinks_and_padding(key):
    (q,), (k,), (v,) = dense(1, 160, 2000)
    q[150:], k[1900:], v[1900:] = math.nan, math.nan, math.nan
    places = offsets([9, 0, 1, 140]), offsets([1700, 70, 0, 130])
    out, _ = check_amid_nan(attention.GQAVarlenLseFwdOp(is_causal=True), q, k, v, *places, normal(4), key=key)
    assert not out[150:].any()


def test_merging_states_without_keys():
    out_a, out_b, (lse_a, lse_b) = normal(3, 64), normal(3, 64), normal(2, 3, dtype=torch.float32)
    lse_a[:2], lse_b[0], out_a[:2] = -math.inf, -math.inf, math.nan
    out, lse = check(attention.MergeAttentionStatesFwdOp(), out_a, lse_a, out_b, lse_b)
    assert not out[0].any()
    assert torch.equal(out[1], out_b[1])
    assert lse[:2].tolist() == [-math.inf, lse_b[1].item()]


def test_memory_is_linear_at_131072_keys():
    q, k, v = (t.requires_grad_() for t in dense(1, 131072, 131072, 2, 1))
    op, grad = attention.GQADenseFwdOp(is_causal=True), normal(*q.shape)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = op(q, k, v)
    out.backward(grad)
    assert (
        torch.cuda.max_memory_allocated() - before <= 3.2 * q.nbytes
    )  # The output and three gradients are 3.
    accuracy.expect(op.reference, [q[:, -64:].detach(), k.detach(), v.detach()]).check(out[:, -64:])
