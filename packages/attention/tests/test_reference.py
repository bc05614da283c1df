"""The family's reference, and so the truth of the other tests, against torch's attention and its autograd."""

import pytest
import torch
from torch.nn import functional

from tileops import attention


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def torchs(q, k, v, mask=None, **options):
    q, k, v = (t.transpose(-3, -2) for t in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options).transpose(
        -3, -2
    )


def band(queries, keys, left, right):
    return (
        torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries + right).triu(keys - queries - left)
    )


@pytest.mark.parametrize(("queries", "keys"), [(5, 9), (9, 5)])
@pytest.mark.parametrize(
    ("params", "sides"),
    [
        ({}, (99, 99)),
        ({"is_causal": True}, (99, 0)),
        ({"window_size_left": 2, "window_size_right": 1}, (2, 1)),
    ],
    ids=str,
)
def test_dense(queries, keys, params, sides):
    q, k, v, bias = (
        normal(2, queries, 6, 16),
        normal(2, keys, 2, 16),
        normal(2, keys, 2, 8),
        normal(1, 6, queries, keys),
    )
    expected = torchs(q, k, v, bias.masked_fill(~band(queries, keys, *sides), -torch.inf), scale=0.3)
    torch.testing.assert_close(
        attention.GQADenseFwdOp(**params, sm_scale=0.3).reference(q, k, v, bias), expected
    )


def test_a_cap_and_a_sink():
    q, k, v, sinks = normal(1, 3, 2, 16), normal(1, 5, 2, 16), normal(1, 5, 2, 8), normal(2)
    weights = (1.5 * torch.tanh(torch.einsum("bqhd,bkhd->bqhk", q, k) / 4 / 1.5)).exp()
    total = weights.sum(-1) + sinks.exp()
    expected = torch.einsum("bqhk,bkhd->bqhd", weights / total[..., None], v), total.log()
    torch.testing.assert_close(
        attention.GQADenseLseFwdOp(softcap=1.5).reference(q, k, v, None, sinks), expected
    )


def test_the_gradients_are_autograds():
    params = {"is_causal": True, "window_size_left": 3, "softcap": 2.0}
    q, k, v, sinks = (
        t.requires_grad_() for t in (normal(9, 4, 16), normal(7, 2, 16), normal(7, 2, 8), normal(4))
    )
    offsets = torch.tensor([0, 6, 6, 9]), torch.tensor([0, 2, 3, 7])
    out, lse = attention.GQAVarlenLseFwdOp(**params).reference(q, k, v, *offsets, sinks)
    grads = normal(*out.shape), normal(*lse.shape)
    found = attention.GQAVarlenBwdOp(**params).reference(
        grads[0], q, k, v, out, lse, *offsets, grads[1], sinks
    )
    torch.testing.assert_close(found, torch.autograd.grad((out, lse), (q, k, v, sinks), grads))


def test_tokens_past_the_last_offset_are_as_if_they_were_not_there():
    inputs = [t.requires_grad_() for t in (normal(9, 4, 16), normal(8, 2, 16), normal(8, 2, 8), normal(4))]
    q, k, v, sinks = inputs
    offsets = torch.tensor([0, 2, 6]), torch.tensor([0, 3, 7])
    forward = attention.GQAVarlenLseFwdOp().reference
    out, lse = forward(q, k, v, *offsets, sinks)
    expected, _ = forward(q[:6], k[:7], v[:7], *offsets, sinks)
    torch.testing.assert_close(out, functional.pad(expected, (0, 0, 0, 0, 0, 3)))
    assert (lse[6:] == -torch.inf).all()
    grad = normal(*out.shape)
    found = attention.GQAVarlenBwdOp().reference(grad, q, k, v, out, lse, *offsets, None, sinks)
    torch.testing.assert_close(found, torch.autograd.grad(expected, inputs, grad[:6]))


def test_pages_and_latents():
    q, cache = normal(3, 4, 24), normal(5, 4, 24)
    table, lengths, offsets = torch.tensor([[3, 0], [4, 99]]), torch.tensor([7, 2]), torch.tensor([0, 2, 3])
    keys = torch.cat([cache[3], cache[0, :3]])[:, None], cache[4, :2, None]
    parts = (
        torchs(q[:2], keys[0], keys[0][..., :16], band(2, 7, 9, 0)),
        torchs(q[2:], keys[1], keys[1][..., :16]),
    )
    found = attention.MLAPagedFwdOp(latent_size=16).reference(q, cache, table, lengths, offsets)
    torch.testing.assert_close(found, torch.cat(parts))


def test_merged_halves_are_the_whole():
    q, k, v, op = normal(1, 3, 2, 16), normal(1, 8, 2, 16), normal(1, 8, 2, 8), attention.GQADenseLseFwdOp()
    halves = [t for part in (slice(3), slice(3, 8)) for t in op.reference(q, k[:, part], v[:, part])]
    torch.testing.assert_close(
        attention.MergeAttentionStatesFwdOp().reference(*halves), op.reference(q, k, v)
    )
