"""The schedules under compute-sanitizer, on cases that end inside a CTA and ids that are out of range."""

import pytest

from tileops.testing.sanitizer import memcheck, racecheck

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
leaves = [new(*shape).requires_grad_() for shape in ((37, 72), (37, 37), (3, 80, 72), (3, 72, 40))]
f.fused_moe(*leaves, top_k=5, first_expert=8).sum().backward()
ints = lambda dtype, high, *shape: torch.randint(high, shape).to("cuda", dtype)
for tokens in (1, 9, 37):
    x, weights = new(tokens, 320), new(tokens, 3).float()
    routed = x, weights, ints(torch.int32, 4, tokens, 3)
    routed[2][0] = torch.tensor([2, -1, 3])
    rest = new(3, 384), new(3, 320), x
    f.fused_moe_experts(*routed, new(3, 384, 320), new(3, 320, 192), None, None, *rest)
    blocks = ints(torch.uint8, 256, 3, 384, 10, 16), ints(torch.uint8, 256, 3, 320, 6, 16)
    scales = ints(torch.uint8, 128, 3, 384, 10), ints(torch.uint8, 128, 3, 320, 6)
    f.fused_moe_experts_mxfp4(*routed, *blocks, *scales, *rest, activation="clamped_swiglu")
    packed = ints(torch.int32, 999, 3, 6, 5, 512), ints(torch.int32, 999, 3, 5, 3, 512)
    orders = ints(torch.int32, 999, 3, 320), ints(torch.int32, 999, 3, 192)
    f.fused_moe_experts_int4(*routed, *packed, new(3, 5, 384, 2), new(3, 3, 320, 2), *rest, *orders)
    fp8 = [new(3, *shape).to(torch.float8_e4m3fn) for shape in ((256, 384), (384, 128))]
    f.fused_moe_experts(new(tokens, 384), *routed[1:], *fp8, new(3, 2, 3).float(), new(3, 3, 1).float())
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck(SOURCE)


GEMVS = """
import torch
from tileops import moe as f
new = lambda *shape: torch.randn(shape).bfloat16().cuda()
routed = new(2, 384), new(2, 3).float(), torch.tensor([[2, -1, 3], [0, 1, 2]], dtype=torch.int32).cuda()
weights = new(3, 256, 384), new(3, 384, 128)
f.fused_moe_experts(*routed, *weights)
fp8 = [weight.to(torch.float8_e4m3fn) for weight in weights]
f.fused_moe_experts(*routed, *fp8, new(3, 2, 3).float(), new(3, 3, 1).float())
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
def test_the_gemvs_do_not_race():
    racecheck(GEMVS)
