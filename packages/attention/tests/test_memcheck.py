"""Each kernel under compute-sanitizer, on cases that end inside a tile."""

import pytest

from tileops.testing.sanitizer import memcheck

SOURCE = """
import torch
from tileops import attention as f
from tileops.core import dispatch
new = lambda *shape: torch.randn(shape).bfloat16().cuda()
ints = lambda *values: torch.tensor(values, dtype=torch.int32).cuda()
q, k, cache, places = new(150, 4, 128), new(150, 2, 128), new(40, 16, 2, 128), ints(0, 21, 21, 150)
table, lengths = ints(*[list(range(40))] * 3), ints(640, 0, 131)
for forward, backward in (("forward_wgmma", "backward_wgmma"), ("forward_mma", "backward_mma")):
    with dispatch.prefer(forward), dispatch.prefer(backward):
        f.dense_attention(q[None].requires_grad_(), k[None], k[None], is_causal=True).backward(q[None])
        f.varlen_attention(q.clone().requires_grad_(), k, k, places, places).backward(q)
        out, lse = f.paged_attention(q, cache, cache, table, lengths, places, return_lse=True)
f.dense_attention(q[None, :1], *[cache.view(1, -1, 2, 128)[:, 3:]] * 2)
mask, sinks = new(1, 1, 150, 150) > 0, new(4).requires_grad_()
f.dense_attention(q[None], k[None], k[None], mask, sinks).backward(q[None])
f.mla_paged_attention(new(3, 16, 576), new(40, 16, 576), table, lengths)
roomy, latents, scale = table.repeat(1, 16), new(40, 16, 576), torch.ones(1).cuda()
f.mla_paged_attention(new(3, 71, 576), latents, roomy, lengths)
for heads in 16, 71:
    fp8 = latents.to(torch.float8_e4m3fn)
    f.mla_paged_attention(new(3, heads, 576), fp8, roomy, lengths, cache_scale=scale)
for forward in ("forward_wgmma", "forward_mma"):
    with dispatch.prefer(forward):
        f.paged_attention(q, cache, cache, roomy, lengths, ints(0, 21, 21, 140), out=q.clone())
f.varlen_attention(q.clone().requires_grad_(), k, k, places, places, deterministic=False).backward(q)
f.write_kv_cache(k[:3], k[:3], cache, cache.clone(), ints(639, -1, 640))
fp8, scales = cache.to(torch.float8_e4m3fn), torch.ones(2).cuda()
f.write_kv_cache(k[:3], k[:3], fp8, fp8.clone(), ints(639, -1, 640), cache_scales=scales)
for forward in ("forward_wgmma", "forward_mma"):
    with dispatch.prefer(forward):
        f.paged_attention(q, fp8, fp8, table, lengths, places, cache_scales=scales)
f.varlen_attention(q.clone().requires_grad_(), k, k, places[:2], places[:2]).backward(q)
wide = new(1, 70, 2, 512)
f.dense_attention(wide.clone().requires_grad_(), wide, wide, is_causal=True).backward(wide)
f.dense_attention(wide[:, :1], wide, wide)
f.write_mla_cache(k[:3, 0], k[:3, 1, :64], new(40, 16, 192), ints(639, -1, 640))
f.gather_kv_cache(cache, table, places, 153)
f.paged_attention(q[:3], cache, cache, table, lengths, ints(0, 1, 2, 3))
f.merge_attention_states(out, lse, out, lse)
index_q, index_k = (new(1, n, heads, 128).to(torch.float8_e4m3fn) for n, heads in ((3, 64), (150, 1)))
ranges = ints([-9, 0, 20]), ints([999, 0, 150])
logits = f.lightning_indexer(index_q, index_k, new(1, 3, 64).float(), *ranges, new(1, 150, 1).float())
lists, sparse_q = f.top_k_select(logits, *ranges, 70), new(1, 3, 71, 576)
f.sparse_mla_attention(sparse_q, new(1, 150, 1, 576), lists)
rows = new(40, 16, 328).view(torch.uint8)
f.sparse_mla_attention(sparse_q, rows, lists, block_table=table[:1], cache_seqlens=lengths[2:])
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck(SOURCE)
