"""Hyper-connections: the kernels' traps, and bad input."""

import pytest
import torch

from tileops.core import accuracy
from tileops.sequence_modeling import MHCPreBwdOp, MHCPreFwdOp, mhc_post, mhc_pre

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def inputs_of(tokens, count=4, channels=136, dtype=torch.bfloat16, device="cpu"):
    generator = torch.Generator().manual_seed(tokens)
    logits = count * (count + 2)
    shapes = (tokens, count, channels), (logits, count * channels), (3,), (logits,)
    streams, weight, scale, base = (torch.randn(shape, generator=generator) for shape in shapes)
    tensors = streams.to(dtype), weight * (count * channels) ** -0.5, scale, base
    return [tensor.to(device) for tensor in tensors]


def check(op, inputs):
    accuracy.expect(op.reference, inputs).check(op(*inputs))


@pytest.mark.parametrize("device", DEVICES)
def test_mix_is_doubly_stochastic(device):
    streams, weight, scale, base = inputs_of(19, device=device)
    _, mix, _ = mhc_pre(streams, weight, scale / 4, base / 2)
    for dim in (-1, -2):
        torch.testing.assert_close(mix.sum(dim).cpu(), torch.ones(19, 4), rtol=0, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_row_of_mix_says_where_its_stream_goes(device):
    streams = inputs_of(3, device=device)[0]
    to_the_next = torch.eye(4, device=device).roll(1, 1).expand(3, 4, 4)
    moved = mhc_post(streams[:, 0], streams, torch.zeros(3, 4, device=device), to_the_next)
    assert torch.equal(moved, streams.roll(1, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_projection_keeps_every_bit_of_positive_terms(dtype):
    """Nothing cancels here, so a dropped term or a truncating accumulator would add up."""
    streams, weight, scale, base = inputs_of(17, channels=1096, dtype=dtype, device="cuda")
    check(MHCPreFwdOp(), [streams.abs(), weight.abs() / 16, scale, base])


@pytest.mark.gpu
def test_a_token_has_the_same_bits_in_any_batch():
    streams, *parameters = inputs_of(150, device="cuda")
    for whole, part in zip(
        mhc_pre(streams, *parameters), mhc_pre(streams[137:138], *parameters), strict=True
    ):
        assert torch.equal(whole[137:138], part)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 3, 4])
def test_tokens_of_zeros_and_saturated_logits(count):
    streams, weight, scale, base = inputs_of(21, count, device="cuda")
    streams[::3] = 0
    inputs = [streams, weight, scale, base * 60]
    check(MHCPreFwdOp(), inputs)
    check(MHCPreBwdOp(), [*map(torch.cos, MHCPreFwdOp().reference(*inputs)), *inputs])


@pytest.mark.parametrize(
    ("sizes", "params", "message"),
    [
        ({"count": 5}, {}, "2 <= N <= 4"),
        ({"channels": 12}, {}, "C % 8 == 0"),
        ({}, {"sinkhorn_iters": 0}, "sinkhorn_iters"),
        ({}, {"eps": -1.0}, "eps >= 0"),
    ],
)
def test_input_past_a_limit_is_refused(sizes, params, message):
    with pytest.raises(ValueError, match=message):
        mhc_pre(*inputs_of(2, **sizes), **params)


def test_a_transposed_weight_is_refused():
    streams, weight, scale, base = inputs_of(2)
    with pytest.raises(ValueError, match="weight"):
        mhc_pre(streams, weight.T, scale, base)
