"""A search for cliffs: random sizes, and both sides of each threshold, against each fused backend of torch.

Torch has no paged kernel, so a peer is given the keys and values already gathered.
"""

from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from tileops import attention, bench
from tileops.bench.peers import Filled, per_inputs
from tileops.bench.sweep import SECONDS, Size, sweep

aten = torch.ops.aten

HEADS = {"kv_heads": Size(1, 32), "group": [1, 2, 4, 7, 8, 16], "size": [64, 96, 128, 256]}
MASKS = {"causal": [False, True]}
STEP = {"batch": Size(1, 256), "queries": Size(1, 2048), "past": Size(16, 65536)}
BACKENDS = {
    "cudnn": (SDPBackend.CUDNN_ATTENTION, cuda.can_use_cudnn_attention),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, cuda.can_use_efficient_attention),
}


def heads_of(kv_heads, group, size, causal=True):
    return {"G": kv_heads, "R": group, "D": size, "E": size, "T": torch.bfloat16, "is_causal": causal}


def dense(batch, queries, past=0, **heads):
    sizes = {"B": batch, "S": queries, "N": past + queries}
    return bench.Case(attention.GQADenseFwdOp, sizes | heads_of(**heads))


def varlen(batch, longest, **heads):
    offsets = [0, *accumulate(-(-longest * (b + 1) // batch) for b in range(batch))]
    sizes = {"B": batch, "S": offsets[-1], "N": offsets[-1]}
    contents = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    return Filled(attention.GQAVarlenFwdOp, sizes | heads_of(**heads), lambda: contents)


def paged(batch, queries, past, page, **heads):
    width = -(-(past + queries) // page)
    sizes = {"B": batch, "S": batch * queries, "Z": page, "W": width, "P": batch * width, "K": 0}
    contents = {"cache_seqlens": past + queries, "cu_seqlens_q": range(0, sizes["S"] + 1, queries)}
    return Filled(attention.GQAPagedFwdOp, sizes | heads_of(**heads), lambda: contents)


def flash(q, k, v, causal, offsets=None, longest=None):
    lengths = (q.shape[1], k.shape[1]) if offsets is None else (longest, longest)
    return aten._flash_attention_forward(q, k, v, offsets, offsets, *lengths, 0.0, causal, False)[0]


def sdpa(backend, q, k, v, causal):
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(
            *(t.transpose(1, 2) for t in (q, k, v)), is_causal=causal, enable_gqa=q.shape[2] > k.shape[2]
        ).transpose(1, 2)


def backends(q, k, v, causal):
    """Those that take these tensors. Only flash aligns a causal mask with the last key, as the ops do."""
    causal = causal and q.shape[1] > 1
    found = {"flash": partial(flash, causal=causal)}
    if not causal or q.shape[1] == k.shape[1]:
        heads_first = (t.transpose(1, 2) for t in (q, k, v))
        call = cuda.SDPAParams(*heads_first, None, 0.0, causal, q.shape[2] > k.shape[2])
        found |= {
            name: partial(sdpa, one, causal=causal) for name, (one, can) in BACKENDS.items() if can(call)
        }
    return found


def compare(case, peers):
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, seconds=SECONDS)


@pytest.mark.survey(
    cases=lambda: [
        *sweep("dense", dense, {"batch": Size(1, 256), "queries": Size(8, 16384), **HEADS, **MASKS}, 40),
        *sweep("dense with a past", dense, STEP | HEADS | MASKS, 30),
    ]
)
def test_dense(case):
    found = backends(*case.inputs()[:3], case.arguments["is_causal"])
    compare(case, {name: lambda q, k, v, *_, f=f: f(q, k, v) for name, f in found.items()})


@pytest.mark.survey(
    cases=lambda: sweep(
        "varlen", varlen, {"batch": Size(1, 256), "longest": Size(8, 16384), **HEADS, **MASKS}, 40
    )
)
def test_varlen(case):
    """Torch builds cuDNN's graph anew for each packed call, in some 70 ms, which is longer than any case."""
    causal, longest = case.arguments["is_causal"], int(case.inputs()[3].diff().max())
    compare(case, {"flash": lambda q, k, v, offsets, *_: flash(q, k, v, causal, offsets, longest)})


@pytest.mark.survey(cases=lambda: sweep("paged", paged, {**STEP, "page": [16, 64, 256], **HEADS}, 40))
def test_paged(case):
    inputs = case.inputs()
    batch, keys = len(inputs[4]), int(inputs[4][0])
    gathered = per_inputs(lambda k, v, table: [c[table].flatten(1, 2)[:, :keys].contiguous() for c in (k, v)])

    def as_dense(q, k_cache, v_cache, table, *_):
        return q.unflatten(0, (batch, -1)), *gathered(k_cache, v_cache, table)

    found = backends(*as_dense(*inputs), causal=True)
    compare(case, {name: lambda *x, f=f: f(*as_dense(*x)).flatten(0, 1) for name, f in found.items()})
