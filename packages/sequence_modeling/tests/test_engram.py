"""Engram: the form that transformers lacks, padding, states, and bad input."""

import pytest
import torch
from torch.nn import functional

from tileops import bench
from tileops.core import accuracy
from tileops.sequence_modeling import (
    EngramDecodeFwdOp,
    EngramGateConvBwdOp,
    EngramGateConvFwdOp,
    engram_gate_conv,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def inputs_of(batch, length, count=4, channels=40, taps=4, device="cpu"):
    """Return the inputs of `engram_gate_conv`, by name."""
    generator = torch.Generator().manual_seed(length)
    width = count * channels
    shapes = {
        **dict.fromkeys(("streams", "key"), (batch, length, width)),
        "value": (batch, length, channels),
        **dict.fromkeys(("query_norm", "key_norm", "conv_norm"), (width,)),
        "conv_weight": (width, 1, taps),
    }
    return {name: torch.randn(shape, generator=generator).to(device) for name, shape in shapes.items()}


def with_gradients(function, inputs, **params):
    leaves = {name: tensor.clone().requires_grad_() for name, tensor in inputs.items()}
    y = function(**leaves, **params)
    grad = torch.arange(y.numel(), device=y.device).view_as(y).cos()
    return [y, *torch.autograd.grad(y, list(leaves.values()), grad)]


def one_stream(streams, key, value, query_norm, key_norm, conv_norm, conv_weight):
    channels = value.shape[-1]

    def norm(x, weight):
        return functional.rms_norm(x, (channels,), weight, 1e-6)

    score = torch.linalg.vecdot(norm(streams, query_norm), norm(key, key_norm)) / channels**0.5
    gated = score.sigmoid()[..., None] * value
    padded = functional.pad(norm(gated, conv_norm).mT, (3, 0))
    return gated + functional.silu(functional.conv1d(padded, conv_weight, groups=channels)).mT


@pytest.mark.parametrize("device", DEVICES)
def test_one_stream_with_no_root_or_dilation(device):
    params = {"dilation": 1, "signed_sqrt": False, "unit_offset": False}
    found = with_gradients(engram_gate_conv, inputs_of(2, 70, 1, device=device), **params)
    expected = with_gradients(one_stream, inputs_of(2, 70, 1))
    torch.testing.assert_close([tensor.cpu() for tensor in found], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_padding_may_hold_anything(device):
    inputs = inputs_of(2, 20, device=device)
    mask = torch.arange(20, device=device) >= torch.tensor([[0], [13]], device=device)
    expected = with_gradients(engram_gate_conv, inputs, mask=mask)
    for name in ("streams", "key", "value"):
        inputs[name][~mask] = torch.nan
    found = with_gradients(engram_gate_conv, inputs, mask=mask)
    assert all(map(torch.equal, found, expected))
    assert not found[0][~mask].any()


@pytest.mark.parametrize("device", DEVICES)
def test_a_score_of_zero_gives_half_the_value_and_no_gradient(device):
    inputs = inputs_of(1, 5, device=device)
    inputs["key"].zero_()
    inputs["conv_weight"].zero_()
    y, grad_streams, grad_key, *_ = with_gradients(engram_gate_conv, inputs)
    assert torch.equal(y, inputs["value"].repeat(1, 1, 4) / 2)
    assert not grad_streams.any()
    assert not grad_key.any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("taps", "dilation"), [(4, 3), (2, 1)])
def test_a_sequence_may_come_in_pieces(taps, dilation, device):
    inputs = inputs_of(2, 90, taps=taps, device=device)
    state = torch.zeros(2, 160, (taps - 1) * dilation, device=device)
    lengths = [2, 1, 0, 9, 10, 18, 19, 1, 30]
    pieces = []
    for tokens in torch.arange(90, device=device).split(lengths):
        piece = {name: inputs[name][:, tokens] for name in ("streams", "key", "value")}
        pieces.append(engram_gate_conv(**(inputs | piece), conv_state=state, dilation=dilation))
    torch.testing.assert_close(torch.cat(pieces, 1), engram_gate_conv(**inputs, dilation=dilation))


@pytest.mark.gpu
def test_lengths_around_the_ends_of_runs():
    forward, backward = EngramGateConvFwdOp(), EngramGateConvBwdOp()
    generator = torch.Generator().manual_seed(0)
    for length in (1, 2, 3, 4, 47, 48, 49, 86, 87, 88, 96, 97, 175):
        streams = (2, length, 4, 40)
        shapes = streams, streams, streams, (2, length, 40), (4, 40), (4, 40), (4, 40), (4, 40, 4)
        inputs = [torch.randn(shape, generator=generator).cuda() for shape in shapes]
        for op, given in ((forward, inputs[1:]), (backward, inputs)):
            accuracy.expect(op.reference, given).check(op(*given))


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"value": torch.zeros(1, 2, 48)}, ValueError, "multiple of the value's 48 channels"),
        ({"value": torch.zeros(2, 40)}, ValueError, "value must have rank 3"),
        ({"key_norm": torch.zeros(40)}, ValueError, "key_norm must have the streams' 160 channels"),
        ({"key": None}, TypeError, "key must be a tensor"),
        ({"conv_weight": torch.zeros(160, 2, 4)}, ValueError, "depthwise"),
        ({"conv_weight": torch.zeros(160, 1, 5)}, ValueError, "2 <= W <= 4"),
        ({"conv_state": torch.zeros(1, 160, 3)}, ValueError, "conv_state"),
        ({"dilation": 7}, ValueError, "dilation"),
    ],
)
def test_bad_input_is_refused(changed, error, message):
    with pytest.raises(error, match=message):
        engram_gate_conv(**(inputs_of(1, 2) | changed))


def test_the_projections_of_a_decode_step_are_priced_on_the_tensor_cores():
    case = bench.cases(EngramDecodeFwdOp)[0]
    op = EngramDecodeFwdOp(**case.arguments)
    op(*case.inputs("meta"))
    assert op.roof_key() == "tensor_core_bfloat16"


@pytest.mark.gpu
@pytest.mark.parametrize("unit_offset", [False, True])
def test_the_gradient_of_the_root_of_a_score_that_cancels(unit_offset):
    """Of many tokens, these have the scores nearest to 0. A float32 sum is too coarse for them."""
    inputs = {name: tensor.half() for name, tensor in inputs_of(1, 2**19, 1, 72, device="cuda").items()}
    query, key, *norms = (inputs[name].double() for name in ("streams", "key", "query_norm", "key_norm"))
    dots = (query * key * (norms[0] + unit_offset) * (norms[1] + unit_offset)).sum(-1)[0].abs()
    nearest = dots.masked_fill(dots < 3e-5, torch.inf).topk(32, largest=False).indices
    inputs |= {name: inputs[name][:, nearest] for name in ("streams", "key", "value")}
    grad_y = torch.randn(1, 32, 1, 72, generator=torch.Generator().manual_seed(0)).half().cuda()
    shapes = grad_y.shape, grad_y.shape, (1, 32, 72), (1, 72), (1, 72), (1, 72), (1, 72, 4)
    given = [grad_y, *(tensor.view(shape) for tensor, shape in zip(inputs.values(), shapes, strict=True))]
    op = EngramGateConvBwdOp(signed_sqrt=True, unit_offset=unit_offset)
    found, truth = op(*given)[0], op.reference(*(tensor.double() for tensor in given))[0]
    assert ((found - truth).norm(dim=-1) / truth.norm(dim=-1)).max() < 1e-3
