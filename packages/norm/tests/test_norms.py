"""Cases that reach each layout of the kernels, against an oracle that the reference does not use."""

from typing import ClassVar

import pytest
import torch
from torch.nn import functional

from tileops import norm
from tileops.core import accuracy
from tileops.testing import TestBase

BF16, FP32 = torch.bfloat16, torch.float32
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Several rows a warp, a warp, threads that are no power of two, odd vectors, full registers, and segments.
WIDTHS = [1, 128, 512, 3584, 1001, 16384, 40000, 151936]
FULL = {"T": BF16, "W": BF16, "some": ["weight", "bias"]}


def layer_norm(x, weight, bias, eps):
    centered = x.float() - x.float().mean(-1, keepdim=True)
    return (centered / (centered.square().mean(-1, keepdim=True) + eps).sqrt() * weight + bias).to(x.dtype)


class TestLayerNorm(TestBase):
    op = norm.LayerNormFwdOp
    PARAMS: ClassVar = [{"L": (37,), "normalized_shape": width, **FULL} for width in WIDTHS]

    def ref_program(self, x, weight, bias, *, normalized_shape, eps):
        return layer_norm(x, weight, bias, eps)


class TestLayerNormGradients(TestBase):
    op = norm.LayerNormBwdOp
    PARAMS: ClassVar = [
        *({"L": (9,), "normalized_shape": width, **FULL} for width in WIDTHS[1:]),
        *(
            {"L": (rows,), "normalized_shape": width, **FULL}
            for rows, width in [(70001, 128), (1500, 3584), (200, 40000)]
        ),
    ]

    def ref_program(self, grad_y, x, weight, bias, grad_summed, *, eps, **params):
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
            return torch.autograd.grad(layer_norm(*leaves, eps), leaves, grad_y)


class TestRMSNorm(TestBase):
    op = norm.RMSNormFwdOp
    PARAMS: ClassVar = [
        {
            "L": (2, 3),
            "normalized_shape": (4, 24),
            "unit_offset": offset,
            "T": BF16,
            "W": FP32,
            "some": ["weight"],
        }
        for offset in (False, True)
    ]

    def ref_program(self, x, weight, *, unit_offset, **params):
        root = (x.float().square().mean((-2, -1), keepdim=True) + 2**-23).sqrt()
        return (x / root * (weight + unit_offset)).to(x.dtype)


class TestGroupNorm(TestBase):
    """A group in one small CTA, in a large one, in a cluster, and past what the largest cluster caches."""

    op = norm.GroupNormFwdOp
    PARAMS: ClassVar = [
        {"B": 2, "C": 6, "S": plane, "num_groups": 2, **FULL}
        for plane in [(8,), (7, 7), (64, 96), (200, 200), (640, 640)]
    ]

    def ref_program(self, *inputs, **params):
        return group_norm(*inputs, **params)


def group_norm(x, weight, bias, *, num_groups, eps, activation, channels_last):
    values = x.float().movedim(-1, 1) if channels_last else x.float()
    y = functional.group_norm(values.contiguous(), num_groups, weight.float(), bias.float(), eps)
    y = functional.silu(y) if activation else y
    return (y.movedim(1, -1) if channels_last else y).to(x.dtype)


def autograd(forward, grad_y, *inputs, **params):
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return torch.autograd.grad(forward(*leaves, **params), leaves, grad_y)


# Groups that share a vector, straddle vectors, or end inside a CTA; one chunk of pixels, and many.
FUSED_GROUPS = [
    {
        "B": 2,
        "C": channels,
        "S": plane,
        "num_groups": groups,
        "activation": "silu",
        "channels_last": last,
        **FULL,
    }
    for channels, groups, plane, last in [
        (128, 32, (23, 19), True),
        (320, 32, (5,), True),
        (15, 3, (40, 33), True),
        (12, 3, (64, 96), False),
    ]
]


class TestFusedGroupNorm(TestGroupNorm):
    PARAMS: ClassVar = FUSED_GROUPS


class TestGroupNormGradients(TestBase):
    op = norm.GroupNormBwdOp
    PARAMS: ClassVar = FUSED_GROUPS

    def ref_program(self, *inputs, **params):
        return autograd(group_norm, *inputs, **params)


class TestAdaLayerNormZeroGradients(TestBase):
    """Samples that share the CTAs, more samples than CTAs, and rows in segments."""

    op = norm.AdaLayerNormZeroBwdOp
    PARAMS: ClassVar = [
        {"B": samples, "L": rows, "N": width, "T": BF16, "W": BF16}
        for samples, rows, width in [(3, (5, 19), 1152), (600, (37,), 128), (2, (3,), 40000)]
    ]

    def ref_program(self, grad_y, *inputs, eps):
        def forward(x, scale, shift, gate):
            scale, shift, gate = (row.float()[:, None] for row in (scale, shift, gate))
            return (layer_norm(x.flatten(1, -2).float(), 1 + scale, shift, eps) * gate).view_as(x).to(x.dtype)

        return autograd(forward, grad_y, *inputs)


@pytest.mark.parametrize("device", DEVICES)
def test_group_norm_keeps_a_channels_last_format_on_request(device):
    x = torch.randn(2, 16, 5, 7, device=device).to(memory_format=torch.channels_last)
    assert norm.group_norm(x, 4).is_contiguous()

    def preserving(x):
        return norm.group_norm(x, 4, memory_format=torch.preserve_format)

    assert preserving(x).stride() == x.stride()
    check(preserving, lambda x: functional.group_norm(x, 4), [x])


@pytest.mark.parametrize("device", DEVICES)
def test_torchs_arguments_are_taken_or_refused_by_name(device):
    x, weight, bias = (torch.randn(shape, device=device) for shape in ((2, 3, 9), (3,), (3,)))

    def through(instance_norm):
        return lambda x, weight, bias: instance_norm(x, None, None, weight, bias, True, 0.1, 0.5)

    check(through(norm.instance_norm), through(functional.instance_norm), [x, weight, bias])
    with pytest.raises(NotImplementedError, match="running_mean"):
        norm.instance_norm(x, weight, bias)
    for normalise in (norm.rms_norm, norm.layer_norm):
        with pytest.raises(ValueError, match="normalized_shape"):
            normalise(x, ())


def check(ours, theirs, inputs, mutated=()):
    expected = accuracy.expect(theirs, inputs, mutated)
    expected.check(ours(*inputs), inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("shape", [(300, 5), (40, 3, 40, 40), (90, 2, 64, 64)])
def test_batch_norm_and_its_gradients_are_those_of_torch(device, training, shape):
    def through(batch_norm):
        def run(x, mean, variance, weight, bias, grad):
            with torch.enable_grad():
                leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
                y = batch_norm(leaves[0], mean, variance, *leaves[1:], training, 0.3)
                return y, *torch.autograd.grad(y, leaves, grad)

        return run

    generator = torch.Generator(device).manual_seed(0)
    x, grad = torch.randn(2, *shape, device=device, generator=generator).unbind()
    params = (torch.rand(4, shape[1], device=device, generator=generator) + 0.5).unbind()
    check(through(norm.batch_norm), through(functional.batch_norm), [x, *params, grad], mutated=(1, 2))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "normalise",
    [
        lambda x: norm.layer_norm(x, [4096]),
        lambda x: norm.instance_norm(x),
        lambda x: norm.GroupNormFwdOp(1, channels_last=True)(x.view(4, 256, 16)).view_as(x),
        lambda x: norm.batch_norm(x.transpose(0, 1), None, None, training=True).transpose(0, 1),
    ],
    ids=["layer", "instance", "channels-last", "batch"],
)
def test_a_mean_far_above_the_deviation_cancels_nothing(device, normalise):
    x = 10_000 + torch.randn(4, 1, 4096, device=device)
    truth = functional.layer_norm(x.double(), [4096])
    assert (normalise(x) - truth).abs().max() < 5e-3  # Five ulps of float32 at 10,000.
    if device == "cuda":  # Torch's CPU kernels round a constant's mean.
        assert not normalise(torch.full_like(x, 10_000.1)).any()


@pytest.mark.parametrize("device", DEVICES)
def test_a_residual_branch_shares_its_incoming_gradient_unharmed(device):
    def through(rms_norm):
        def run(x, residual, weight, grad):
            with torch.enable_grad():
                leaves = [tensor.detach().requires_grad_() for tensor in (x, residual, weight)]
                y = leaves[1] + rms_norm(leaves[0], [128], leaves[2])
                return torch.autograd.grad(y, leaves, grad)

        return run

    inputs = [
        torch.randn(shape, device=device, dtype=BF16) for shape in [(9, 128), (9, 128), (128,), (9, 128)]
    ]
    check(through(norm.rms_norm), through(functional.rms_norm), inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_fused_and_adaptive_functions_are_their_parts(device, compiled):
    def fused(x, residual, weight):
        y, summed = norm.fused_add_rms_norm(x, residual, 128, weight, 1e-3)
        z, summed = norm.fused_add_layer_norm(y, summed, 128, weight, weight)
        return norm.ada_layer_norm(z, x[:, 0], x[:, 1]), norm.group_norm(summed, 3)

    def parts(x, residual, weight):
        summed = x + residual
        summed = functional.rms_norm(summed, [128], weight, 1e-3) + summed
        z = functional.layer_norm(summed, [128], weight, weight)
        return functional.layer_norm(z, [128], eps=1e-6) * (1 + x[:, :1]) + x[:, 1:2], functional.group_norm(
            summed, 3
        )

    inputs = [torch.randn(shape, device=device, dtype=BF16) for shape in [(2, 9, 128), (2, 9, 128), (128,)]]
    check(torch.compile(fused, fullgraph=True, backend="aot_eager") if compiled else fused, parts, inputs)
