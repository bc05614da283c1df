"""The kernels for few tiles and for a short K, under compute-sanitizer's racecheck."""

import pytest

from tileops.testing.sanitizer import racecheck

SETUP = """
import torch
from tileops import gemm
new = lambda *shape, dtype=torch.bfloat16: torch.ones(shape).to(dtype).cuda()
"""
CALLS = {
    "narrow FP8": """
x, weight = (new(rows, 4096, dtype=torch.float8_e4m3fn) for rows in (70, 256))
gemm.fp8_linear(x, weight, new(70, 32, dtype=torch.float32), new(2, 32, dtype=torch.float32), per="block")
""",
    "int4": """
for tokens in 3, 70:
    gemm.int4_linear(new(tokens, 4096), new(2, 64, 512, dtype=torch.int32), new(32, 128, 2))
""",
    "dense": """
for m, n, k in (70, 50, 27), (137, 67, 8200):
    gemm.GemmFwdOp()(new(m, k), new(n, k))
gemm.bmm(new(70, 37, 40), new(70, 40, 72))
""",
}


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("name", CALLS)
def test_no_access_to_shared_memory_races(name):
    racecheck(SETUP + CALLS[name] + "torch.cuda.synchronize()")
