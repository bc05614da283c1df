"""The kernels that read and write a paged cache, of heads or of latents."""

import itertools
import math

import pytest
import torch
from attention_checks import (
    BANDS,
    PREFILL,
    check,
    check_amid_nan,
    check_written,
    integers,
    normal,
    offsets,
    paged,
)

from tileops import attention
from tileops.core import accuracy

pytestmark = [pytest.mark.gpu, pytest.mark.full]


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


def test_a_cache_write_skips_padding():
    k, v, pool = normal(4, 2, 64), normal(4, 2, 64), normal(3, 2, 5, 2, 64)
    expected = pool.clone()
    expected[2, :, 4], expected[0, :, 1] = torch.stack([k[0], v[0]]), torch.stack([k[3], v[3]])
    attention.write_kv_cache(k, v, *pool.unbind(1), integers([14, -1, 15, 1]))
    assert torch.equal(pool, expected)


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
