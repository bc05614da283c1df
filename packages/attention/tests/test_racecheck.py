"""The Hopper kernels whose threads write shared memory for one another, under racecheck."""

import pytest

from tileops.testing.sanitizer import racecheck

SETUP = """
import torch
from tileops import attention as f
new = lambda *shape: torch.randn(shape).bfloat16().cuda()
ints = lambda *values: torch.tensor(values, dtype=torch.int32).cuda()
table, lengths = ints(*[list(range(80))] * 2), ints(1280, 131)
"""
CALLS = {
    "latents": """
latents, scale = new(80, 16, 576), torch.ones(1).cuda()
for heads in 16, 71:
    f.mla_paged_attention(new(2, heads, 576), latents, table, lengths)
f.mla_paged_attention(new(2, 71, 576), latents.to(torch.float8_e4m3fn), table, lengths, cache_scale=scale)
f.mla_paged_attention(new(140, 32, 576), latents, table.repeat(70, 1), ints(*[70, 0] * 70))
""",
    "prefill": """
cache = new(80, 16, 1, 128)
f.paged_attention(new(30, 8, 128), cache, cache, table, lengths, ints(0, 21, 30))
""",
    "indexer": """
q, k = (new(1, n, heads, 128).to(torch.float8_e4m3fn) for n, heads in ((9, 64), (700, 1)))
ranges = ints([0] * 9), ints([700, 3, 0] * 3)
logits = f.lightning_indexer(q, k, new(1, 9, 64).float(), *ranges, new(1, 700, 1).float())
f.top_k_select(logits, *ranges, 70)
""",
    "backward": """
q, k = new(1, 600, 4, 128), new(1, 600, 1, 128)
for deterministic in True, False:
    f.GQADenseBwdOp(is_causal=True, deterministic=deterministic)(q, q, k, k, q, new(1, 600, 4).float())
""",
}


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("name", CALLS)
def test_no_access_to_shared_memory_races(name):
    racecheck(SETUP + CALLS[name] + "torch.cuda.synchronize()")
