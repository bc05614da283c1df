"""The kernels under compute-sanitizer, on cases that end inside a CTA, a run or a tile."""

import pytest

from tileops.testing.sanitizer import memcheck, racecheck

# The longer cases have more tiles and runs than there are CTAs, so shared buffers are used again.
SOURCE = """
import torch
from tileops import sequence_modeling as f
new = lambda *shape: torch.randn(shape).bfloat16().cuda().requires_grad_()
for tokens, count, channels in ((1, 3, 8), (403, 4, 1096)):
    streams, logits = new(tokens, count, channels), count * (count + 2)
    parameters = new(logits, count * channels).float(), new(3).float(), new(logits).float()
    post, mix, x = f.mhc_pre(streams, *parameters)
    f.mhc_post(x, streams, post, mix).sum().backward()
for batch, length, count, channels in ((1, 2, 3, 8), (9, 100, 4, 1096)):
    width = count * channels
    inputs = new(batch, length, width), new(batch, length, width), new(batch, length, channels)
    weights = new(width), new(width), new(width), new(width, 1, 4)
    mask = new(batch, length) > -1
    f.engram_gate_conv(*inputs, *weights, mask=mask).sum().backward()
    with torch.no_grad():
        f.engram_gate_conv(*inputs, *weights, new(batch, width, 9).detach(), mask)
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck(SOURCE)


@pytest.mark.gpu
@pytest.mark.full
def test_barriers_order_all_accesses_to_shared_memory():
    racecheck(SOURCE)
