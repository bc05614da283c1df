"""Each kernel under compute-sanitizer, at sizes that leave every tile ragged."""

import pytest

from tileops.testing.sanitizer import memcheck, racecheck

SOURCE = """
import sys
import torch
from tileops.convolution import conv2d

cin, cout, groups = map(int, sys.argv[1:4])
new = lambda *shape: torch.ones(shape, dtype=getattr(torch, sys.argv[4]), device="cuda")
for layout in torch.contiguous_format, torch.channels_last:
    shapes = (3, cin, 13, 20), (cout, cin // groups, 3, 3), (3, cout, 7, 10)
    x, weight, residual = (new(*shape).contiguous(memory_format=layout).requires_grad_() for shape in shapes)
    y = conv2d(x, weight, new(cout).requires_grad_(), 2, 1, 1, groups, residual=residual, activation="relu")
    y.backward(torch.ones_like(y))
torch.cuda.synchronize()
"""
TMA = "72 136 1 bfloat16"
OTHERS = ["3 14 1 bfloat16", "10 14 2 bfloat16", "20 72 1 float32", "24 24 24 bfloat16"]

pytestmark = [pytest.mark.gpu, pytest.mark.full]


@pytest.mark.parametrize("case", [TMA, *OTHERS])
def test_no_access_is_out_of_bounds(case):
    memcheck(SOURCE, *case.split())


# In the TMA kernels an elected lane releases a stage for its warp, which racecheck does not follow.
@pytest.mark.parametrize("case", OTHERS)
def test_no_access_to_shared_memory_races(case):
    racecheck(SOURCE, *case.split())
