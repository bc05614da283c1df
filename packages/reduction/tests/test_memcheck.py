"""The kernels under compute-sanitizer, on cases that end inside a vector or a CTA."""

import pytest

from tileops.testing.sanitizer import memcheck

SOURCE = """
import torch
from tileops import reduction as f
new = lambda *shape: torch.randn(shape).bfloat16().cuda()
for shape, dim in (((3, 20011), 1), ((37, 5), 1), ((1031, 8), 0), ((3, 5003, 3), 1)):
    x = new(*shape)
    f.argmax(x, dim), f.cumsum(x.float(), dim)
    f.softmax(x.requires_grad_(), dim).backward(x.detach())
labels = torch.tensor([-1, 10**6, -100, 6]).cuda()
f.cross_entropy(new(4, 7).requires_grad_(), labels).backward()
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck(SOURCE)
