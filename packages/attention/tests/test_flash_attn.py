"""FlashAttention's calling conventions, against torch's attention in float64."""

import math

import pytest
import torch
from torch.nn import functional

from tileops.attention import flash_attn, flash_attn_3

CONVENTIONS = pytest.mark.parametrize("module", [flash_attn, flash_attn_3], ids=["2", "3"])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])])
def device(request):
    torch.manual_seed(0)
    return request.param


def normal(device, *shape):
    return torch.randn(shape).to(device, torch.bfloat16)


def integers(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def truth(q, k, v, left=math.inf, scale=None):
    """Causal attention of one sequence, and its log-sum-exp with the heads first."""
    q, k, v = (t.double().repeat_interleave(q.shape[1] // t.shape[1], 1).transpose(0, 1) for t in (q, k, v))
    behind = torch.arange(-q.shape[1], 0)[:, None] - torch.arange(-k.shape[1], 0)
    seen = ((behind >= 0) & (behind <= left)).to(q.device)
    scores = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).masked_fill(~seen, -math.inf)
    out = functional.scaled_dot_product_attention(q, k, v, seen, scale=scale)
    return out.transpose(0, 1), scores.logsumexp(-1)


def assert_near(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= 2**-7 * theirs.norm()


def test_arguments_by_position(device):
    q, k, v = normal(device, 1, 40, 4, 64), *normal(device, 2, 1, 70, 2, 64)
    expected = [part[None] for part in truth(q[0], k[0], v[0], left=9, scale=0.2)]
    out, lse, dropped = flash_attn.flash_attn_func(q, k, v, 0.0, 0.2, True, (9, -1), 0.0, None, False, True)
    assert_near((out, lse), expected)
    assert dropped.numel() == 0
    rest = (None, None, None, None, (9, -5), 0, 0.0, 1, None, False, 0, True)
    assert_near(flash_attn_3.flash_attn_func(q, k, v, 0.2, True, *rest), expected)


def test_any_head_size_has_gradients(device):
    inputs = [t.requires_grad_() for t in normal(device, 3, 1, 30, 2, 59).unbind()]
    out = flash_attn.flash_attn_func(*inputs, causal=True)
    expected = truth(*[t[0] for t in inputs])[0][None]
    grad = normal(device, *out.shape)
    assert_near([out], [expected])
    assert_near(torch.autograd.grad(out, inputs, grad), torch.autograd.grad(expected, inputs, grad.double()))


@pytest.mark.parametrize(("module", "unseen"), [(flash_attn, math.inf), (flash_attn_3, -math.inf)])
def test_packed_sequences(module, unseen, device):
    q, k, v = normal(device, 25, 4, 64), *normal(device, 2, 50, 2, 64)
    offsets = integers(device, [0, 5, 25]), integers(device, [0, 0, 50])
    out, lse, *_ = module.flash_attn_varlen_func(
        q, k, v, *offsets, 20, 50, causal=True, return_attn_probs=True
    )
    assert_near((out[5:], lse[:, 5:]), truth(q[5:], k, v))
    assert not out[:5].any()
    assert (lse[:, :5] == unseen).all()


def test_packed_queries_on_pages(device):
    q, k, v = normal(device, 25, 4, 64), *normal(device, 2, 3, 32, 2, 64)
    places = integers(device, [0, 5, 25]), integers(device, [0, 9, 49]), 20, 40
    table = integers(device, [[1, 0], [2, 0]])
    out = flash_attn.flash_attn_varlen_func(q, k, v, *places, causal=True, block_table=table)
    first = truth(q[:5], k[1, :9], v[1, :9])[0]
    second = truth(q[5:], *[cache[[2, 0]].flatten(0, 1)[:40] for cache in (k, v)])[0]
    assert_near([out], [torch.cat([first, second])])


@CONVENTIONS
@pytest.mark.parametrize("layout", ["plain", "indexed", "paged"])
def test_a_cache_is_appended_to(module, layout, device):
    pages = {"plain": [[0], [1]], "indexed": [[3], [1]], "paged": [[3, 0], [1, 2]]}[layout]
    caches = normal(device, 2, 4, 32 // len(pages[0]), 2, 64)
    q, new, lengths = normal(device, 2, 3, 4, 64), normal(device, 2, 2, 3, 2, 64), integers(device, [15, 0])
    expected = caches.clone()
    for at, length in enumerate(lengths.tolist()):
        for token in range(3):
            column, slot = divmod(length + token, caches.shape[2])
            expected[:, pages[at][column], slot] = new[:, at, token]
    table = integers(device, pages)
    options = {
        "plain": {},
        "indexed": {"cache_batch_idx": table[:, 0]},
        "paged": {"block_table" if module is flash_attn else "page_table": table},
    }[layout]
    out, lse, *rest = module.flash_attn_with_kvcache(
        q, *caches, *new, cache_seqlens=lengths, causal=True, return_softmax_lse=True, **options
    )
    assert len(rest) == (0 if module is flash_attn else 2)
    assert torch.equal(caches, expected)
    assert lengths.tolist() == [15, 0]
    for at, length in enumerate([18, 3]):
        assert_near((out[at], lse[at]), truth(q[at], *expected[:, pages[at]].flatten(1, 2)[:, :length]))


@pytest.mark.parametrize(("given", "length"), [(None, 32), (7, 7)])
def test_a_cache_of_one_length(given, length, device):
    q, k, v = normal(device, 2, 1, 4, 64), *normal(device, 2, 2, 32, 2, 64)
    out = flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=given)
    assert_near(out, [truth(q[at], k[at, :length], v[at, :length])[0] for at in range(2)])
    assert flash_attn.flash_attn_with_kvcache(q[:0], k, v, k[:0], v[:0], cache_seqlens=0).shape == q[:0].shape


def test_packed_new_tokens_stay_in_their_own_sequence(device):
    """The second has no new token, the third has room for one of its two, and the last token is padding."""
    caches, q, new = normal(device, 2, 3, 16, 2, 64), normal(device, 6, 4, 64), normal(device, 2, 6, 2, 64)
    expected, offsets = caches.clone(), integers(device, [0, 3, 3, 5])
    expected[:, 0, 4:7], expected[:, 2, 15] = new[:, :3], new[:, 3]
    places = {
        "cache_seqlens": integers(device, [4, 9, 15]),
        "cu_seqlens_q": offsets,
        "cu_seqlens_k_new": offsets,
    }
    out = flash_attn_3.flash_attn_with_kvcache(q, *caches, *new, causal=True, **places)
    assert torch.equal(caches, expected)
    assert_near([out[:3]], truth(q[:3], *expected[:, 0, :7])[:1])
    assert not out[5].any()


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (flash_attn.flash_attn_func, "alibi_slopes"),
        (flash_attn.flash_attn_varlen_func, "dropout_p alibi_slopes"),
        (flash_attn.flash_attn_with_kvcache, "rotary_cos rotary_sin cache_leftpad alibi_slopes"),
        (flash_attn_3.flash_attn_func, "qv q_descale k_descale v_descale attention_chunk"),
        (
            flash_attn_3.flash_attn_varlen_func,
            "seqused_q seqused_k qv q_descale k_descale v_descale attention_chunk",
        ),
        (
            flash_attn_3.flash_attn_with_kvcache,
            "qv rotary_seqlens q_descale k_descale v_descale attention_chunk",
        ),
    ],
)
def test_what_the_ops_cannot_do_is_refused_by_name(function, names):
    q = normal("cpu", 1, 4, 2, 8)
    places = [None] * 4 * ("varlen" in function.__name__)
    for name in names.split():
        value = {"dropout_p": 0.1, "attention_chunk": 64}.get(name, torch.zeros(1))
        with pytest.raises(ValueError, match=f"{function.__name__}: {name} is not supported"):
            function(q, q, q, *places, **{name: value})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.ones(3, 1, 2, 8).half()}, "k_cache has 2 sequences"),
        ({"q": torch.ones(2, 2, 8).half()}, "q must have 4 axes"),
        ({"q": torch.ones(2, 1, 2, 8)}, "dtype"),
        ({"q": torch.ones(2, 1, 2, 16).half()}, "shape"),
        ({"cache_seqlens": 5}, "from 0 to 4"),
        ({"cache_seqlens": None}, "with cache_seqlens"),
        ({"cache_seqlens": torch.zeros(3, dtype=torch.int32)}, "cache_seqlens must have"),
        ({"cache_seqlens": torch.zeros(2, dtype=torch.int64)}, "int32"),
        ({"v": None}, "together"),
        ({"window_size": 3}, "pair"),
        ({"softmax_scale": -1.0}, "scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_call_leaves_the_cache_alone(changes, message):
    cache, new = torch.zeros(2, 4, 2, 8).half(), torch.ones(2, 1, 2, 8).half()
    arguments = {"q": new, "k_cache": cache, "v_cache": cache, "k": new, "v": new, "cache_seqlens": 1}
    with pytest.raises((TypeError, ValueError), match=message):
        flash_attn.flash_attn_with_kvcache(**arguments | changes)
    assert not cache.any()
