"""The paged indexer, KV compression, DSA's gradients and NSA under compute-sanitizer, at odd sizes."""

import pytest

from tileops.testing.sanitizer import memcheck, racecheck

SETUP = """
import torch
from tileops import attention as f
new = lambda *shape: torch.randn(shape).bfloat16().cuda()
ints = lambda *values: torch.tensor(values, dtype=torch.int32).cuda()
"""
CALLS = {
    "paged_indexer": """
cache, scales = new(20, 48, 128).to(torch.float8_e4m3fn), new(20, 48).float()
f.write_indexer_cache(new(3, 128), cache, scales, ints(959, -1, 960))
table, lengths = ints(list(range(20)), [19] + [10**9] * 19), ints(960, 5)
for tokens, offsets in (9, ints(0, 5, 8)), (2, None):
    q, ends = new(tokens, 64, 128).to(cache.dtype), ints(*[999] * tokens)
    f.paged_lightning_indexer(q, cache, scales, new(tokens, 64).float(), table, lengths, ends, offsets)
""",
    "compress": """
for ratio in 4, 37:
    f.compress_kv(new(2, 75, 48), new(2, 75, 48), new(ratio, 48), overlap=True)
""",
    "dsa_backward": """
q, kv, lists = new(1, 2, 71, 520), new(1, 50, 1, 520), ints([[list(range(-1, 51)) + [49] * 20]] * 2)
f.DSADenseBwdOp()(new(1, 2, 71, 512), q, kv, new(1, 2, 71, 512), new(1, 2, 71).float(), lists)
""",
    "nsa": """
q, k, k_cmp = (new(n, heads, 72).requires_grad_() for n, heads in ((640, 3), (640, 1), (40, 1)))
offsets = ints(0, 601, 601, 635), ints(0, 38, 38, 40)
out, lse = f.nsa_compressed_attention(q, k_cmp, k_cmp, *offsets, block_size=16, return_lse=True)
lists = f.nsa_top_k(q.detach(), k_cmp.detach(), lse.detach(), *offsets, top_k=5, block_size=16)
(out + f.nsa_attention(q, k, k, lists, offsets[0], block_size=16)).sum().backward()
""",
}


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("name", CALLS)
def test_no_access_is_out_of_bounds(name):
    memcheck(SETUP + CALLS[name] + "torch.cuda.synchronize()")


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("name", ["paged_indexer", "dsa_backward", "nsa"])
def test_no_access_to_shared_memory_races(name):
    racecheck(SETUP + CALLS[name] + "torch.cuda.synchronize()")
