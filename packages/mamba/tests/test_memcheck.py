"""The kernels under compute-sanitizer, on cases that end inside a CTA, a run or a tile."""

import pytest

from tileops.testing.sanitizer import memcheck, racecheck

SOURCE = """
import torch
from tileops import mamba as f
new = lambda *shape: torch.randn(shape).cuda()
offsets, slots = torch.tensor([0, 0, 2, 45]).cuda(), torch.tensor([2, -1, 0]).cuda()
x = new(1, 45, 20).mT.requires_grad_()
f.causal_conv1d_fn(x, new(20, 4), new(20), activation="silu", cu_seqlens=offsets).sum().backward()
A, B = -new(20, 5).abs(), new(1, 5, 45)
f.selective_scan_fn(x, x.abs(), A, B, B, z=x, cu_seqlens=offsets).sum().backward()
with torch.no_grad():
    f.causal_conv1d_update(x, new(3, 20, 3), new(20, 4), conv_state_indices=slots, cu_seqlens=offsets)
    f.causal_conv1d_update(new(3, 20), new(3, 20, 3), new(20, 4), conv_state_indices=slots)
    for pool in new(3, 20, 4).bfloat16(), new(3, 3, 20).bfloat16().mT:
        f.causal_conv1d_update(new(3, 20).bfloat16(), pool, new(20, 4), conv_state_indices=slots)
    step = new(3, 7), new(3, 7), new(7, 12), new(3, 12), new(3, 12)
    f.selective_state_update(new(3, 7, 12), *step, state_batch_indices=slots)
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck(SOURCE)


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_to_shared_memory_races():
    racecheck(SOURCE)
