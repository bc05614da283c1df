"""Each kernel on the lengths, layouts and values that break attention."""

import itertools
import math

import pytest
import torch

from tileops import attention
from tileops.core import accuracy, dispatch
from tileops.testing.memory import Watch
from tileops.tiles import ceil_div

pytestmark = [pytest.mark.gpu, pytest.mark.full]
PREFILL = ["forward_wgmma", "forward_mma"]
BACKWARD = ["backward_wgmma", "backward_mma"]
FUSED = "backward_fused"
BANDS = [{}, {"is_causal": True}, {"is_causal": True, "window_size_left": 70}, {"window_size_right": 130}]
SIZES = [(8, 8), (64, 64), (88, 200), (128, 128), (192, 128), (256, 256)]


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to("cuda", dtype)


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def offsets(lengths):
    return integers([0, *itertools.accumulate(lengths)])


def dense(batch, queries, keys, heads=4, kv_heads=2, sizes=(128, 128)):
    return normal(batch, queries, heads, sizes[0]), *(normal(batch, keys, kv_heads, size) for size in sizes)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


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


def paged(lengths, size, *head, room=0):
    """A cache of NaN but for the sequences, on shuffled pages, and a table with junk past their ends."""
    counts = [ceil_div(length, size) for length in lengths]
    cache = torch.full((sum(counts) + 3, size, *head), math.nan, dtype=torch.bfloat16, device="cuda")
    table = integers([[10**9, -7] * (max(*counts, room // size) // 2 + 1)] * len(lengths))
    for row, pages, length in zip(table, torch.randperm(len(cache))[3:].split(counts), lengths, strict=True):
        row[: len(pages)], tokens = pages, torch.arange(length)
        cache[pages[tokens // size], tokens % size] = normal(length, *head)
    return cache, table, integers(lengths)


@pytest.mark.parametrize(
    ("size", "key"), [(1, "forward_mma"), (24, "forward_mma"), (48, "forward_wgmma"), (256, "forward_wgmma")]
)
def test_a_paged_batch_of_decodes_and_chunks(size, key):
    cache, *places = paged([700, 0, 1, 2500, 333, 40, 0], size, 2, 2, 128)
    caches, op = cache.unbind(2), attention.GQAPagedLseFwdOp(is_causal=True)
    check(op, normal(7, 8, 128), *caches, *places, offsets([1] * 7), key="split_kv")
    check(op, normal(7, 8, 128), *caches, *places, offsets([0, 0, 1, 6, 0, 0, 0]), key="split_kv")
    queries = [150, 0, 1, 16, 17, 60, 20]
    check(op, normal(sum(queries), 8, 128), *caches, *places, offsets(queries), key=key)


@pytest.mark.parametrize(
    ("key", "queries", "is_fp8"),
    [
        *itertools.product(PREFILL, [[17, 0, 1, 0, 20, 0], [300, 0, 1, 16, 1000, 0]], [False, True]),
        *itertools.product(["split_kv"], [[1, 0, 1, 1, 0, 0]], [False, True]),
        ("cluster_decode", [1, 0, 1, 1, 0, 0], False),
    ],
    ids=str,
)
def test_a_padded_batch_is_written_to_a_given_output(key, queries, is_fp8):
    """The cache has K beside V, and its heads before its tokens. The short chunks split their keys."""
    cache, *places = paged([2500, 0, 1, 700, 33, 0], 16, 2, 256)
    scales = torch.tensor([0.04, 3.0], device="cuda") if is_fp8 else None
    cache = (20 * cache).to(torch.float8_e4m3fn) if is_fp8 else cache
    caches = cache.transpose(1, 2).contiguous().transpose(1, 2).split(128, -1)
    q, op = normal(sum(queries) + 3, 8, 128), attention.GQAPagedOutFwdOp(is_causal=True)
    q[-3:] = math.nan
    inputs = q, *caches, *places, offsets(queries), torch.full_like(q, math.nan), scales, normal(8)
    check_written(op, inputs, at=6, key=key)
    assert not inputs[6][-3:].any()


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize(
    ("heads", "width", "key"),
    [(16, 576, "split_kv"), (16, 576, "latent_wgmma"), (24, 528, "latent_wgmma"), (128, 576, "latent_wgmma")],
)
def test_latent_with_several_queries_and_padding(heads, width, key, is_fp8):
    cache, *places = paged([1500, 0, 66, 3], 24, width, room=2**15)
    scale = torch.tensor([0.05], device="cuda") if is_fp8 else None
    cache = (20 * cache).to(torch.float8_e4m3fn) if is_fp8 else cache
    q, out = normal(12, heads, width), normal(12, heads, 512) * math.nan
    inputs = q, cache, *places, out, offsets([5, 0, 3, 2]), scale
    check_written(attention.MLAPagedOutFwdOp(0.07), inputs, at=4, key=key)
    assert not out[10:].any()


@pytest.mark.parametrize("key", ["split_kv", *PREFILL])
@pytest.mark.parametrize(
    ("sizes", "page"),
    [((16, 16), 16), ((64, 128), 256), ((128, 128), 16), ((176, 80), 48), ((208, 208), 16)],
    ids=str,
)
def test_an_fp8_cache(sizes, page, key):
    cache, *places = paged([700, 0, 1, 2500, 333, 0], page, 2, sum(sizes))
    caches = (20 * cache).to(torch.float8_e4m3fn).split(sizes, -1)
    scales = torch.tensor([0.04, 3.0], device="cuda")
    # The long chunk gives a CTA several tiles, some of which see no key.
    queries = [1] * 6 if key == "split_kv" else [150, 0, 1, 16, 2200, 40]
    inputs = normal(sum(queries), 8, sizes[0]), *caches, *places, offsets(queries), scales
    for params in BANDS[:3]:
        check(attention.GQAPagedFP8FwdOp(**params), *inputs, key=key)


def test_a_write_to_an_fp8_cache_saturates():
    values = torch.arange(2**16, device="cuda").short().view(torch.bfloat16).view(-1, 1, 128)
    pool, scales = (
        torch.empty(2, 32, 16, 1, 128, device="cuda", dtype=torch.float8_e4m3fn),
        normal(2).float().exp(),
    )
    attention.write_kv_cache(values, values, *pool, torch.arange(512, device="cuda"), cache_scales=scales)
    expected = (values.flatten() / scales[:, None]).clamp(-448, 448).to(pool.dtype)
    torch.testing.assert_close(pool.flatten(1).float(), expected.float(), atol=0, rtol=0, equal_nan=True)


def test_a_long_batch_of_unequal_lengths():
    lengths = [3000 // (1 + at * 7 % 100) * (at % 9 > 0) for at in range(100)]
    cache, *places = paged(lengths, 16, 2, 2, 128)
    check(attention.GQAPagedLseFwdOp(), normal(100, 8, 128), *cache.unbind(2), *places, offsets([1] * 100))


@pytest.mark.parametrize("heads", [16, 128])
def test_latent(heads):
    cache, *places = paged([1500, 0, 65, 1], 64, 576)
    check(attention.MLAPagedFwdOp(0.07), normal(4, heads, 576), cache, *places)
    check(attention.MLAPagedFwdOp(0.07), normal(6, heads, 576), cache, *places, offsets([2, 0, 3, 1]))


@pytest.mark.parametrize(("heads", "page", "width"), [(128, 64, 576), (40, 1, 576), (71, 24, 520)])
def test_latent_with_many_heads(heads, page, width):
    op, key = attention.MLAPagedFwdOp(0.07), "latent_wgmma"
    # The long batch gives a CTA whole tiles, one after another, and the short one has its tiles cut.
    for lengths in [9000, 0, 65, 1, 64, 700], [at * 37 % 300 for at in range(200)]:
        cache, *places = paged(lengths, page, width, room=10000)
        check_amid_nan(op, normal(len(lengths), heads, width), cache, *places, key=key)
    cache, *places = paged([1500, 0, 66, 1], page, width, room=10000)
    check_amid_nan(op, normal(9, heads, width), cache, *places, offsets([2, 0, 4, 3]), key=key)
    # The keys grow, so the accumulators of both warpgroups are rescaled again and again.
    cache = normal(1, 1500, width) / 8 + torch.arange(1500, device="cuda").div(500).bfloat16()[:, None]
    cache = cache.repeat(70, 1, 1)
    places = integers([[at] for at in range(70)]), integers([1500] * 70)
    check(op, torch.ones_like(normal(70, heads, width)), cache, *places, key=key)


@pytest.mark.parametrize(
    ("heads", "sizes", "page", "has_sinks"),
    [
        (8, (128, 128), 128, False),
        (16, (64, 64), 16, True),
        (26, (88, 200), 1, False),
    ],
    ids=str,
)
def test_a_small_decode_step(heads, sizes, page, has_sinks):
    cache, *places = paged([1900, 0, 1, 130, 257, 33], page, 2, sum(sizes))
    sinks = normal(heads) if has_sinks else None
    for params, queries in itertools.product(BANDS, [[1] * 6, [3, 0, 2, 0, 0, 0], [0, 0, 0, 0, 0, 1]]):
        inputs = (
            normal(sum(queries), heads, sizes[0]),
            *cache.split(sizes, -1),
            *places,
            offsets(queries),
            sinks,
        )
        check_amid_nan(attention.GQAPagedLseFwdOp(**params), *inputs, key="cluster_decode")


def test_a_small_decode_step_waits_for_the_kernel_before_it():
    """That kernel, a cache write, lets it start early, and replaces lengths and a table that are junk."""
    cache, table, lengths = paged([300, 170], 128, 2, 2, 128)
    indices = torch.zeros(2, 64, dtype=torch.int32, device="cuda")
    indices[0, :2], indices[1, : table.numel()] = lengths, table.flatten()
    live = torch.empty_like(indices)
    as_heads = [words.view(torch.bfloat16).view(2, 1, 1, 128) for words in (indices, live)]
    places = live[1, : table.numel()].view_as(table), live[0, :2], offsets([1, 1])
    op, inputs, slot = (
        attention.GQAPagedLseFwdOp(),
        (normal(2, 8, 128), *cache.unbind(2), *places),
        integers([0]),
    )

    def step(junk):
        live.fill_(junk)
        attention.write_kv_cache(*as_heads[0], *as_heads[1][:, None], slot)
        return op(*inputs)

    step(0)
    assert "cluster_decode" in op.last_call.kernels
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [step(junk) for junk in (2**31 - 1, -(2**31), 5)]
    graph.replay()
    for result in results:
        accuracy.expect(op.reference, inputs).check(result)


def test_the_padding_of_a_decode_batch_gets_zeros():
    cache, *places = paged([900, 0, 0], 16, 576)
    assert not check_amid_nan(attention.MLAPagedFwdOp(), normal(3, 16, 576), cache, *places)[1:].any()
    caches = cache[..., :512].unflatten(2, (2, 2, 128)).unbind(2)
    op = attention.GQAPagedFwdOp(is_causal=True)
    assert not check_amid_nan(op, normal(3, 8, 128), *caches, *places, offsets([1] * 3))[1:].any()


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


def test_a_cache_write_skips_padding():
    k, v, pool = normal(4, 2, 64), normal(4, 2, 64), normal(3, 2, 5, 2, 64)
    expected = pool.clone()
    expected[2, :, 4], expected[0, :, 1] = torch.stack([k[0], v[0]]), torch.stack([k[3], v[3]])
    attention.write_kv_cache(k, v, *pool.unbind(1), integers([14, -1, 15, 1]))
    assert torch.equal(pool, expected)


def test_merging_states_without_keys():
    out_a, out_b, (lse_a, lse_b) = normal(3, 64), normal(3, 64), normal(2, 3, dtype=torch.float32)
    lse_a[:2], lse_b[0], out_a[:2] = -math.inf, -math.inf, math.nan
    out, lse = check(attention.MergeAttentionStatesFwdOp(), out_a, lse_a, out_b, lse_b)
    assert not out[0].any()
    assert torch.equal(out[1], out_b[1])
    assert lse[:2].tolist() == [-math.inf, lse_b[1].item()]


def test_a_small_batch_in_a_pool_past_int32():
    pool = torch.empty(2**17 + 64, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    table, op = integers([list(range(len(pool) - 10, len(pool)))]), attention.GQAPagedLseFwdOp()
    new, slots = normal(160, 8, 128), torch.arange(160, device="cuda") + 16 * (len(pool) - 10)
    attention.write_kv_cache(new, new, pool, pool, slots)
    for queries in (1, 100):
        q = normal(queries, 8, 128)
        expected = accuracy.expect(attention.GQADenseFwdOp().reference, [q[None], new[None], new[None]])
        expected.check(op(q, pool, pool, table, integers([160]), offsets([queries]))[0][None])


def test_one_graph_serves_every_step():
    cache, table, lengths = paged([3000, 3000, 3000], 16, 2, 2, 128)
    inputs = normal(3, 8, 128), *cache.unbind(2), table, lengths, offsets([1] * 3)
    op, graph = attention.GQAPagedFwdOp(is_causal=True), torch.cuda.CUDAGraph()
    op(*inputs)
    with torch.cuda.graph(graph):
        out = op(*inputs)
    for step in ([1, 0, 2], [2999, 5, 64], [700, 701, 3000]):
        lengths.copy_(integers(step))
        graph.replay()
        accuracy.expect(op.reference, inputs).check(out)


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
