"""Under the switch, a query's bits depend on nothing but itself and its own keys."""

import pytest
import torch
from attention_checks import integers, normal, offsets

from tileops import attention
from tileops.core import accuracy, building_for, stated_facts
from tileops.core.program import dry_launches

pytestmark = pytest.mark.usefixtures("batch_invariant")
TOKENS = 200
CAPPED_WINDOW = {"window_size_left": 70, "softcap": 9.0}


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(ours, theirs)


def in_steps(attend, q, expected):
    """Chunks and decode steps of the sequence on pages 0 to 24, after neighbours that have large scores."""
    table = integers([list(range(25))] * 3)
    for start, end, others in (
        (0, 77, [0, 0]),
        (77, 199, [1, 30]),
        (63, 64, [1, 1]),
        (64, 65, [5, 0]),
        (199, 200, [0, 1]),
    ):
        queries = torch.cat([40 * normal(sum(others), *q.shape[1:]), q[start:end]])
        found = attend(queries, table, integers([150, 31, end]), offsets([*others, end - start]))
        assert_same([part[sum(others) :] for part in found], [part[start:end] for part in expected])


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(
    ("heads", "size", "params"),
    [(6, 128, {}), (140, 64, CAPPED_WINDOW), (8, 72, CAPPED_WINDOW), (4, 256, {})],
    ids=str,
)
def test_prefilled_chunked_or_decoded(heads, size, params):
    torch.manual_seed(0)
    q, (k, v) = normal(TOKENS, heads, size), normal(2, TOKENS, 2, size)
    q[::3] *= 8  # These rows raise their maxima, and pass the softcap's series, where the others do not.
    sinks, params = normal(heads) if params else None, {"is_causal": True, **params}
    op, inputs = attention.GQADenseLseFwdOp(**params), (q[None], k[None], v[None], None, sinks)
    accuracy.expect(op.reference, inputs).check(whole := op(*inputs))
    expected = [part[0] for part in whole]

    packed = [torch.cat([t[-13:], t]) for t in (q, k, v)]
    places = offsets([13, TOKENS]), offsets([13, TOKENS])
    assert_same(
        [part[13:] for part in attention.GQAVarlenLseFwdOp(**params)(*packed, *places, sinks)], expected
    )
    caches = k.unflatten(0, (25, 8)), v.unflatten(0, (25, 8))
    in_steps(lambda q, *places: attention.GQAPagedLseFwdOp(**params)(q, *caches, *places, sinks), q, expected)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("is_fp8", [False, True])
def test_latent(is_fp8):
    torch.manual_seed(0)
    q, cache = normal(TOKENS, 5, 576), normal(25, 8, 576)
    scale = torch.tensor([0.7], device="cuda") if is_fp8 else None
    cache = cache.to(torch.float8_e4m3fn) if is_fp8 else cache
    op, out = attention.MLAPagedOutFwdOp(), normal(TOKENS, 5, 512)
    inputs = q, cache, integers([list(range(25))]), integers([TOKENS]), out, offsets([TOKENS]), scale
    accuracy.expect(op.reference, inputs, [4]).check(lse := op(*inputs), inputs)

    def attend(q, *places):
        return attention.mla_paged_attention(q, cache, *places, cache_scale=scale, return_lse=True)

    in_steps(attend, q, (out, lse))


def test_no_call_splits_its_keys():
    def meta(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def indices(*shape):
        return meta(*shape, dtype=torch.int32)

    cache, latents, places = (
        meta(99, 16, 1, 128),
        meta(99, 16, 576),
        (indices(1, 512), indices(1), indices(2)),
    )
    with building_for(stated_facts(90), compile=False), dry_launches() as log:
        for queries in 1, 9, 4096:
            attention.paged_attention(meta(queries, 8, 128), cache, cache, *places)
            attention.paged_attention(meta(queries, 8, 128), cache, cache, indices(1, 8), *places[1:])
            attention.mla_paged_attention(meta(queries, 128, 576), latents, *places)
            attention.sparse_mla_attention(
                meta(1, queries, 64, 576), meta(1, 99, 1, 576), indices(1, queries, 1, 2048)
            )
    names = sorted(repr(program).partition("(")[0] for program in {program for program, _ in log})
    assert names == [*["forward_invariant"] * 3, "listed_latents"]
