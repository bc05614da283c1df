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
