"""The schedules under compute-sanitizer, on cases that end inside a CTA."""

import pytest

from tileops.testing.sanitizer import memcheck

SOURCE = """
import torch
from tileops import quantization as f
new = lambda *shape: torch.randn(shape).bfloat16().cuda()
for per, width in (("row", 7), ("group", 384), ("block", 136), ("tensor", 7)):
    f.dequantize(*f.quantize(new(2, 131, width), per=per), per=per)
f.quantize(new(0, 7), per="tensor")
f.fused_add_rms_norm_quantize(new(3, 384), new(384), new(3, 384), per="group")
f.silu_and_mul_quantize(new(3, 14))
f.smooth_quant(new(3, 136), new(136).float().exp())
g_idx = torch.arange(-1, 95, dtype=torch.int32).cuda()
for layout, groups in (("gptq", g_idx), ("awq", None)):
    f.dequantize_int4(*f.quantize_int4(new(24, 96), layout=layout, group_size=32), groups, layout=layout)
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck(SOURCE)
