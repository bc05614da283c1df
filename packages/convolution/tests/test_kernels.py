"""Windows, channels and layouts that reach each branch of the kernels."""

import math

import pytest
import torch

from tileops.convolution import ConvBwdOp, ConvFwdOp, conv2d
from tileops.convolution.kernels.forward import depthwise
from tileops.core import accuracy, dispatch
from tileops.testing import TestBase

FUSED = {"some": ("bias", "residual"), "activation": "silu"}
FIRST = {"channels_last": False}
FLOAT = {"T": torch.float32}
# Windows, with the sizes of an image for each.
SAME = {"image": (2, 1, 9, 11), "filter": (1, 3, 3), "padding": (0, 1, 1)}
STRIDED = {"image": (3, 1, 18, 21), "filter": (1, 3, 3), "stride": (1, 2, 2), "padding": (0, 1, 1)}
STEM = {"image": (2, 1, 23, 20), "filter": (1, 7, 7), "stride": (1, 2, 2), "padding": (0, 3, 3)}
EVEN = {"image": (2, 3, 4, 9), "filter": (2, 2, 4), "padding": "same", "dilation": (1, 3, 1)}
LONG = {"image": (2, 1, 1, 300), "filter": (1, 1, 17), "padding": (0, 0, 16), "dilation": (1, 1, 2)}
# Some phases have no tap: by a short filter, and by a factor that stride and dilation share.
GAPS = {
    "image": (2, 4, 13, 17),
    "filter": (1, 3, 4),
    "stride": (2, 4, 3),
    "padding": (0, 5, 2),
    "dilation": (1, 2, 2),
}
PATCHES = {"image": (3, 1, 17, 26), "filter": (1, 8, 8), "stride": (1, 8, 8)}
TILING = {"image": (3, 4, 30, 42), "filter": (2, 14, 14), "stride": (2, 14, 14)}


def case(kernel, cin, cout, window, **more):
    values = {"T": torch.bfloat16, "Cin": cin, "Cout": cout, "kernel": kernel, **window, **more}
    sizes = *values.pop("image"), *values.pop("filter")
    return values | dict(zip(("B", "D", "H", "W", "KD", "KH", "KW"), sizes, strict=True))


class TestForward(TestBase):
    op = ConvFwdOp
    PARAMS = (
        case("conv_tma", 80, 192, SAME, **FUSED),
        case("conv_tma", 128, 144, SAME, groups=2, **FUSED),
        case("conv_tma", 64, 8, SAME | {"image": (5, 1, 83, 90)}, **FUSED),  # Several tiles for each CTA.
        case("conv_tma", 35, 3, SAME, **FUSED),
        case("conv_tma", 72, 131, STRIDED, **FIRST, **FUSED),
        case("conv_tma", 40, 64, GAPS),
        case("conv_tma", 40, 64, EVEN),
        case("conv_gather_wgmma", 3, 64, STEM, T=torch.float16, some=("bias",), activation="relu"),
        case("conv_gather_wgmma", 3, 56, STEM | {"image": (21, 1, 225, 224)}, **FUSED),  # The widest tile.
        case("conv_gather_wgmma", 8, 136, SAME | {"image": (1, 1, 95, 90)}, **FUSED),  # The largest tile.
        case("conv_gather_wgmma", 12, 18, GAPS, groups=3, **FIRST, **FUSED),
        case("conv_gather_wgmma", 3, 72, TILING),
        case("conv_gather_wgmma", 3, 72, TILING, **FIRST),
        case("conv_gather_wgmma", 3, 72, PATCHES),
        case("conv_gather_wgmma", 2, 8, EVEN | {"dilation": (1, 1, 3)}, **FIRST),
        case("conv_gather_wgmma", 3, 64, STEM | {"padding": (0, 4, 4)}),  # Too much padding to unfold.
        case("conv_gather_wgmma", 20, 24, STEM, **FIRST),  # Its pixels are packed in runs.
        case("conv_gather", 20, 72, EVEN, **FUSED),
        case("conv_gather", 20, 72, SAME, **FLOAT, **FUSED),
        case("conv_gather", 4, 8, STRIDED, groups=4, **FLOAT, **FIRST),
        case("conv_depthwise", 24, 24, STEM, groups=24, **FUSED),
        case("conv_depthwise", 24, 24, LONG, groups=24, **FIRST),
        case("conv_depthwise", 5, 5, GAPS, groups=5, **FIRST, **FUSED),
        case("conv_depthwise", 5, 5, EVEN, groups=5, **FLOAT),
    )


class TestBackward(TestBase):
    op = ConvBwdOp
    PARAMS = (
        case("weight_grad_tma", 80, 192, SAME, needs_bias=True, **FUSED),
        case("weight_grad_tma", 80, 86, SAME | {"image": (3, 1, 40, 33)}, groups=2),  # Several slices.
        case("weight_grad_tma", 72, 136, STRIDED, needs_bias=True, **FIRST),
        case("weight_grad_tma", 40, 64, GAPS),
        case("weight_grad_gather_wgmma", 3, 72, PATCHES, needs_bias=True),
        case("weight_grad_gather_wgmma", 3, 64, STEM, **FIRST),
        case("weight_grad_gather_wgmma", 12, 18, GAPS, groups=3, **FIRST),
        case("weight_grad_gather", 20, 72, EVEN | {"image": (3, 4, 9, 12)}),
        case("weight_grad_gather", 20, 72, STRIDED, needs_bias=True, **FLOAT),
        case("weight_grad_depthwise", 72, 72, STEM, groups=72, needs_bias=True),
        case("weight_grad_depthwise", 8, 8, LONG, groups=8, **FLOAT),
        case("weight_grad_depthwise", 5, 5, GAPS, groups=5, **FIRST),
    )


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to("cuda", torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "groups"), [(72, 1), (3, 1), (16, 2), (24, 24)])
def test_a_weight_in_channels_last_gives_the_same_bits(channels, groups):
    x, weight = randn(2, 1, 9, 11, channels), randn(24, channels // groups, 1, 3, 3)
    forward, backward = (op(padding=(0, 1, 1), groups=groups) for op in (ConvFwdOp, ConvBwdOp))
    y = forward(x, weight)
    last = weight.contiguous(memory_format=torch.channels_last_3d)
    assert torch.equal(forward(x, last), y)
    assert torch.equal(backward(y, x, last)[0], backward(y, x, weight)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [True, False])
def test_the_depthwise_kernel_with_indices_of_64_bits(monkeypatch, channels_last):
    monkeypatch.setattr(depthwise, "_MAX_INT32_THREADS", 0)
    op = ConvFwdOp(groups=16, channels_last=channels_last)
    inputs = [randn(3, 2, 9, 11, 16) if channels_last else randn(3, 16, 2, 9, 11), randn(16, 1, 1, 3, 3)]
    with dispatch.eager():
        accuracy.expect(op.reference, inputs).check(op(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "groups"), [(72, 1), (24, 1), (24, 24)])
def test_a_nan_in_the_backward_pass_stays_in_its_window_or_its_channel(channels, groups):
    op = ConvBwdOp(padding=(0, 1, 1), groups=groups, needs_bias=True)
    shapes = (2, 1, 9, 11, channels), (2, 1, 9, 11, channels), (channels, channels // groups, 1, 3, 3)
    for spoilt, place in enumerate([(1, 0, 4, 5, 2), (1, 0, 4, 5, 2), (2, 0, 0, 1, 1)]):
        inputs = [randn(*shape) for shape in shapes]
        inputs[spoilt][place] = math.nan  # Away from the edge, where no zero meets it.
        expected = op.reference(*(tensor.cpu().double() for tensor in inputs))
        for found, truth in zip(op(*inputs)[:3], expected[:3], strict=True):
            assert torch.equal(found.isnan().cpu(), truth.isnan())

    inputs = [randn(*shape) for shape in shapes]
    inputs[1][1, 0, 8, 10, 2] = math.nan  # In the corner it may reach every tap of that channel.
    is_nan = op(*inputs)[1].isnan().flatten(2)
    of_channel = is_nan[2] if groups > 1 else is_nan[:, 2]
    assert of_channel[:, 4].all()
    assert is_nan.sum() == of_channel.sum()


@pytest.mark.gpu
def test_float16_sums_beyond_its_range_come_back_into_it():
    x = torch.full((1, 64, 4, 4), 64.0, dtype=torch.float16, device="cuda")
    weight = torch.full((8, 64, 1, 1), 24.0, dtype=torch.float16, device="cuda")
    y = conv2d(x, weight, residual=x.new_full((1, 8, 4, 4), -49152.0))
    assert torch.equal(y, torch.full_like(y, 64 * 64 * 24 - 49152))


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("groups", [1, 96])
def test_one_video_past_2_to_the_31_elements(groups):
    x = torch.zeros(1, 58, 480, 832, 96, dtype=torch.bfloat16, device="cuda")
    x[:, -1, -8:] = randn(1, 8, 832, 96)
    weight = randn(96, 96 // groups, 1, 3, 3) / 8
    forward, backward = (op(padding=(0, 1, 1), groups=groups) for op in (ConvFwdOp, ConvBwdOp))
    end = x[:, -1:, -10:].contiguous()  # Its first rows are zeros, as is all before them.
    accuracy.expect(forward.reference, [end, weight]).check(forward(x, weight)[:, -1:, -10:])
    grad_x, *others = backward(x, x, weight)
    accuracy.expect(backward.reference, [end, end, weight]).check((grad_x[:, -1:, -10:], *others))
