"""The kernels under compute-sanitizer, on sizes that end inside a tile, and on invalid offsets."""

import pytest

from tileops.testing.sanitizer import memcheck, racecheck

SOURCE = """
import torch
from tileops import pool
for shape in ((3, 5, 13, 11), (1, 6, 37, 40)):
    for form in (torch.contiguous_format, torch.channels_last):
        x = torch.randn(shape).bfloat16().cuda().to(memory_format=form).requires_grad_()
        for y in (
            pool.max_pool2d(x, 3, 2, 1),
            pool.avg_pool2d(x, 7, 3, 3, ceil_mode=True),
            pool.adaptive_max_pool2d(x, (2, 1)),
            pool.adaptive_max_pool2d(x, 1),
        ):
            y.sum().backward()
x = torch.randn(1, 150, 3, 8).cuda().requires_grad_()
for offsets in ([0, 0, 70, 149], [9, -5, 10**9, 3]):
    pool.mean_pooling(x, 16, torch.tensor(offsets).cuda()).sum().backward()
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("tool", [memcheck, racecheck])
def test_the_sanitizer_finds_nothing(tool):
    tool(SOURCE)
