"""The schedules under compute-sanitizer, on cases that end inside a CTA and ids that are out of range."""

import pytest

from tileops.testing.sanitizer import memcheck

SOURCE = """
import torch
from tileops import moe as f
new = lambda *shape: torch.randn(shape).bfloat16().cuda()
f.fused_top_k(new(5, 256).float(), new(256).float(), top_k=8, scoring="sigmoid", groups=8, top_groups=4)
for tokens, width in ((0, 24), (5, 24), (131, 24), (5, 7)):
    weights, ids = f.fused_top_k(new(tokens, 37), top_k=5)
    x, scale = new(tokens, width), new(tokens, 3).float()
    rows, _, places, _ = f.moe_permute(x, ids, scale, experts=9, first_expert=7)
    f.moe_combine(rows[:3].clone(), weights, places)
f.fused_moe(new(131, 384), new(131, 16), new(8, 512, 384), new(8, 384, 256), top_k=4, first_expert=8)
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck(SOURCE)
