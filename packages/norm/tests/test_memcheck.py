"""The kernels under compute-sanitizer, on cases that end inside a vector or a CTA."""

import pytest

from tileops.testing.sanitizer import memcheck, racecheck

SOURCE = """
import torch
from tileops import norm as f
new = lambda *shape: torch.randn(shape).bfloat16().cuda()
f.layer_norm(new(5, 3420).requires_grad_(), 3420, new(3420).requires_grad_(), new(3420)).sum().backward()
x = new(5, 120).requires_grad_()
f.rmsnorm_fn(x, new(120), None, x, group_size=40).sum().backward()
for shape in ((3, 6, 7), (3, 6, 50002)):
    x = new(*shape).requires_grad_()
    f.group_norm(x, 2, new(6), new(6)).sum().backward()
    f.GroupNormFwdOp(2, channels_last=True)(x.mT, new(6), new(6)).sum().backward()
    f.ada_layer_norm_zero(x, *new(3, 3, shape[2])).sum().backward()
    for training in (False, True):
        f.batch_norm(x, new(6), new(6).abs(), new(6), new(6), training).sum().backward()
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck(SOURCE)


GATED = """
import torch
from tileops import norm as f
new = lambda *shape: torch.randn(shape).bfloat16().cuda().requires_grad_()
for width, group_size in (128, None), (3072, 1536):
    f.rmsnorm_fn(new(37, width), new(width), None, new(37, width), group_size=group_size).sum().backward()
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_of_the_gated_norm_to_shared_memory_races():
    racecheck(GATED)
