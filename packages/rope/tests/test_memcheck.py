"""The kernel under compute-sanitizer, on cases that end inside a vector or a CTA."""

import pytest

from tileops.testing.sanitizer import memcheck

SOURCE = """
import torch
from tileops import rope as f
new = lambda *shape: torch.randn(shape).bfloat16().cuda()
positions = torch.tensor([-1, 10, 9]).cuda()
for width, rotated, interleaved in ((7, 6, True), (88, 32, False)):
    q, k, tables = new(3, 5, width), new(3, 0, width), f.rope_tables(rotated, 10, device="cuda")
    f.apply_rope(q, k, *tables, positions, interleaved=interleaved)
    f.fused_qk_norm_rope(k, q, new(width), new(width), *tables, interleaved=interleaved)
    tensors = q, k, q, k, new(width), new(width), *tables, positions
    f.FusedQKNormRoPEBwdOp(interleaved=interleaved)(*tensors)
    caches = new(2, 2, 5, width), new(2, 2, 5, width)
    f.fused_rope_cache_write(q, q, q, *caches, positions - 6, *tables, positions, interleaved=interleaved)
f.apply_mrope(q, q, *tables, positions.repeat(3, 1), [5, 6, 5], interleaved_sections=True)
f.apply_longrope(q, q, *[table.repeat(2, 1, 1) for table in tables], positions, original_length=4)
f.alibi_bias(positions, 3)
f.sinusoidal_embedding(positions, 6)
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck(SOURCE)
