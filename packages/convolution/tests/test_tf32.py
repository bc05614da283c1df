"""Float32 under torch's default setting for cuDNN, which allows TF32."""

import pytest
import torch

from tileops.convolution import Conv2dFwdOp, conv2d
from tileops.core import accuracy, dispatch


@pytest.fixture(autouse=True)
def _with_tf32(_in_full_precision):
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # As that fixture leaves it.


def test_the_kernel_follows_the_setting():
    x, weight = torch.empty(2, 64, 9, 9, device="meta"), torch.empty(64, 64, 3, 3, device="meta")
    assert dispatch.explain(Conv2dFwdOp(), x, weight)[0].key == "conv_tma"
    with accuracy.without_tf32():
        assert dispatch.explain(Conv2dFwdOp(), x, weight)[0].key == "conv_gather"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stride", "memory_format"), [(1, torch.channels_last), (2, torch.contiguous_format)]
)
def test_small_integers_are_exact_in_both_passes(stride, memory_format):
    generator = torch.Generator().manual_seed(0)
    shapes = (3, 44, 13, 19), (136, 44, 3, 3), (136,)
    x, weight, bias = (torch.randint(-8, 9, shape, generator=generator).float() for shape in shapes)

    def results(convolve, x, *others):
        y = convolve(x.requires_grad_(), *others, stride, 1)
        return y.cpu(), torch.autograd.grad(y, x, y.detach() % 7)[0].cpu()

    ours = results(conv2d, x.to("cuda", memory_format=memory_format), weight.cuda(), bias.cuda())
    theirs = results(torch.nn.functional.conv2d, x.double(), weight.double(), bias.double())
    assert all(torch.equal(one.double(), other) for one, other in zip(ours, theirs, strict=True))


@pytest.mark.gpu
def test_the_setting_is_followed_at_each_call_and_tf32_rounds_to_nearest():
    x = torch.full((1, 64, 4, 4), 1 + 2**-10 - 2**-13, device="cuda")
    identity = torch.eye(64, device="cuda")[..., None, None]
    for _ in range(4):  # The later calls go by a plan.
        assert conv2d(x, identity).eq(1 + 2**-10).all()
        with accuracy.without_tf32():
            assert torch.equal(conv2d(x, identity), x)


FORMATS = pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)


@pytest.mark.nvcc
@FORMATS
def test_a_residual_compiles(memory_format):
    x = torch.empty(2, 64, 9, 9, device="meta", memory_format=memory_format)
    weight = torch.empty(64, 64, 1, 1, device="meta")
    assert [choice.key for choice in Conv2dFwdOp().build(x, weight, None, x, arch=90)] == ["conv_tma"]


@pytest.mark.gpu
@FORMATS
@pytest.mark.parametrize(
    ("cin", "cout", "size", "stride", "groups", "activation"),
    [
        (80, 192, 3, 1, 1, None),
        (72, 131, 3, 2, 1, "relu"),
        (128, 144, 1, 1, 2, "silu"),
        (35, 64, 3, 1, 1, "gelu"),
        (3, 64, 7, 2, 1, "relu"),
        (24, 24, 3, 1, 24, "relu"),
    ],
)
def test_fused_epilogues_and_all_gradients(cin, cout, size, stride, groups, activation, memory_format):
    """TF32 holds these values exactly. It rounds only a gradient that has passed a smooth activation."""
    generator = torch.Generator().manual_seed(0)
    image = 3, cout, 12 // stride + 1, 18 // stride + 1
    shapes = (3, cin, 13, 19), (cout, cin // groups, size, size), (cout,), image, image
    tensors = [torch.randint(-4, 5, shape, generator=generator) / 8 for shape in shapes]

    def results(convolve, *tensors):
        *leaves, grad = tensors
        y = convolve(*(leaf.requires_grad_() for leaf in leaves))
        return [one.double().cpu() for one in (y, *torch.autograd.grad(y, leaves, grad))]

    def fused(*tensors):
        return conv2d(*tensors[:3], stride, size // 2, 1, groups, residual=tensors[3], activation=activation)

    def plain(*tensors):
        y = torch.nn.functional.conv2d(*tensors[:3], stride, size // 2, 1, groups) + tensors[3]
        return getattr(torch.nn.functional, activation)(y) if activation else y

    on_gpu = [t.to("cuda", memory_format=memory_format) if t.dim() == 4 else t.cuda() for t in tensors]
    tolerance = 2**-10 if activation in ("silu", "gelu") else 0
    for ours, truth in zip(
        results(fused, *on_gpu), results(plain, *(t.double() for t in tensors)), strict=True
    ):
        assert (ours - truth).abs().max() <= tolerance * truth.abs().max()
