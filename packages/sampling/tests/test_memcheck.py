"""The kernels under compute-sanitizer, alone and in clusters, with settings and tokens out of range."""

import pytest

from tileops.testing.sanitizer import memcheck, racecheck

SOURCE = """
import torch
from tileops import sampling as f
for width in (7, 16392):
    x = torch.rand(2, 3, width).cuda()
    top_k = torch.tensor([[-1, 0, 1], [5, width, 2**30]], dtype=torch.int32).cuda()
    f.top_k_top_p_mask(x, top_k, 0.9)
    f.sample_from_logits(x, top_k=top_k, top_p=0.9, min_p=0.1)
    f.sample_from_probs(x)
    rows = torch.tensor([-1, 2, 3]).cuda()
    f.apply_penalties(x[0], (3 * x[1]).int(), x[1] > 0.5, rows, repetition_penalty=1.5)
    f.chain_speculative_sampling(x[:, :2], torch.tensor([[0, width], [-1, 0]]).cuda(), x)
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
