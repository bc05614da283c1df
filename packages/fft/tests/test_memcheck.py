"""The kernels under compute-sanitizer, on row counts and lengths that end inside a CTA."""

import pytest

from tileops.testing.sanitizer import memcheck, racecheck

SOURCE = """
import torch
from tileops import fft
for n in (6, 400, 1024, 6000, 2**16, 101):
    x = torch.randn(3, n).cuda()
    fft.irfft(fft.rfft(x), n), fft.fft(x)
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("tool", [memcheck, racecheck])
def test_no_access_is_out_of_bounds_or_races(tool):
    tool(SOURCE)
