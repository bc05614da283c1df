"""The kernels under compute-sanitizer, on cases that end inside a vector or a CTA."""

import pytest

from tileops.testing.sanitizer import memcheck

SOURCE = """
import torch
from tileops import elementwise as f
new = lambda *shape: torch.randn(shape).bfloat16().cuda()
f.sub(new(37, 263), new(263))
f.sub(new(37, 1), new(1, 264))
f.sub(new(2051), new())
f.sub(new(2052)[1:], new(4101)[::2])
f.prelu(new(3, 5, 7).requires_grad_(), new(5).requires_grad_()).sum().backward()
f.masked_fill(new(37, 263), new(263) > 0, new())
f.silu_and_mul(new(3, 14).requires_grad_()).sum().backward()
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck(SOURCE)
