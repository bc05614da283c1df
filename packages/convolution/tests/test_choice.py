"""What is chosen on the host: kernels, programs and boxes."""

import itertools
import math
import random

import pytest
import torch

from tileops.convolution import ConvFwdOp
from tileops.convolution.kernels.forward.persistent import choose_box
from tileops.core import building_for, dispatch, stated_facts
from tileops.core.program import dry_launches


def test_a_box_is_one_that_tma_and_wgmma_take():
    draw = random.Random(0)
    for _ in range(200):
        sizes = [round(2 ** draw.uniform(0, most)) for most in (8, 4, 10, 12)]
        longest = (256, *(256 // draw.randint(1, 4) for _ in range(3)))
        box = choose_box(132, draw.randint(1, 8), longest, *sizes)
        assert math.prod(box) <= 256
        assert all(1 <= side <= min(most) for side, *most in zip(box, sizes, longest, strict=True))


@pytest.mark.parametrize("sizes", [(1, 1, 1024, 1024), (1, 4, 480, 832), (64, 1, 56, 56), (16, 1, 1, 3000)])
def test_the_boxes_of_a_large_image_are_nearly_full(sizes):
    box = choose_box(132, 1, (256,) * 4, *sizes)
    boxes = math.prod(math.ceil(size / side) for size, side in zip(sizes, box, strict=True))
    assert math.prod(sizes) / boxes >= 180


def launches(op, x_shape, weight_shape):
    x = torch.empty(x_shape, dtype=torch.bfloat16, device="meta")
    weight = x.new_empty(weight_shape).contiguous(memory_format=torch.channels_last_3d)
    with building_for(stated_facts(90), compile=False), dispatch.eager(), dry_launches() as log:
        op(x, weight)
    return [program for program, _ in log]


def test_channels_last_takes_one_launch_of_one_program_at_every_size():
    op = ConvFwdOp(padding=(0, 1, 1))
    sizes = itertools.product((1, 3, 64), (1, 5), (1, 7, 224), (2, 57, 1000))
    programs = [launches(op, (*size, 128), (256, 128, 1, 3, 3)) for size in sizes]
    assert len(programs[0]) == 1
    assert all(each == programs[0] for each in programs)


@pytest.mark.parametrize(
    ("channels", "groups", "dtype", "arch", "kernel"),
    [
        (128, 1, torch.bfloat16, 90, "conv_tma"),
        (128, 2, torch.bfloat16, 90, "conv_tma"),
        (3, 1, torch.bfloat16, 90, "conv_gather_wgmma"),
        (160, 2, torch.bfloat16, 90, "conv_gather_wgmma"),
        (128, 1, torch.float32, 90, "conv_gather"),
        (128, 1, torch.bfloat16, 80, "conv_gather"),
        (128, 128, torch.bfloat16, 90, "conv_depthwise"),
    ],
)
def test_the_kernel_follows_channels_dtype_and_gpu(channels, groups, dtype, arch, kernel):
    x = torch.empty(8, 1, 56, 56, channels, dtype=dtype, device="meta")
    weight = x.new_empty(128, channels // groups, 1, 3, 3)
    assert [choice.key for choice in dispatch.explain(ConvFwdOp(groups=groups), x, weight, arch=arch)] == [
        kernel
    ]
