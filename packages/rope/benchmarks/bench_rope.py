"""The family against torch, torch.compile, and Liger where it has the op."""

import pytest
import torch

from tileops import bench, rope
from tileops.rope import reference


def liger_peers(case):
    """Liger rotates halves in place. It takes each token's angles, which are looked up outside the timing."""
    if case.op_type is rope.FusedQKNormRoPEFwdOp or case.arguments["interleaved"]:
        return {}
    kernels = pytest.importorskip("liger_kernel.ops.rope")
    launch = kernels.rope_forward if case.op_type is rope.RoPEFwdOp else kernels.rope_backward
    q, _, *tables, positions = case.inputs()
    rows = [(t[: q.shape[-3]] if positions is None else t[positions]).repeat(1, 2) for t in tables]

    def peer(q, k, *_):
        heads_first = (t.view(-1, *t.shape[-3:]).transpose(1, 2) for t in (q, k))
        rotated = launch(*heads_first, *rows)
        return rotated[0].transpose(1, 2).view(q.shape), rotated[1].transpose(1, 2).view(k.shape)

    return {"liger": peer}


CASES = [*bench.cases(rope.RoPEFwdOp), *bench.cases(rope.RoPEBwdOp), *bench.cases(rope.FusedQKNormRoPEFwdOp)]
VARIANTS = [
    *bench.cases(rope.MRoPEFwdOp),
    *bench.cases(rope.MRoPEBwdOp),
    *bench.cases(rope.LongRoPEFwdOp),
    *bench.cases(rope.LongRoPEBwdOp),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_rope(case):
    peers = {"torch": case.reference, "torch.compile": case.compiled(), **liger_peers(case)}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)


@pytest.mark.parametrize("case", VARIANTS, ids=str)
def test_mrope_and_longrope(case):
    peers = {"torch": case.reference, "torch.compile": case.compiled()}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)


@pytest.mark.parametrize("case", bench.cases(rope.FusedQKNormRoPEBwdOp), ids=str)
def test_gradients_with_a_norm(case):
    peers = {"torch": case.reference, "torch.compile": case.compiled()}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)


@pytest.mark.parametrize("case", bench.cases(rope.FusedRoPECacheWriteFwdOp), ids=str)
def test_rope_into_a_cache(case):
    """The reference picks the tokens that have a slot, which no graph can capture; the peer does not."""
    eps = case.arguments["eps"]

    def peer(q, k, v, k_cache, v_cache, slots, cos, sin, positions, *weights):
        if weights[0] is None:
            q, k = reference.rope_fwd(q, k, cos, sin, positions, interleaved=False)
        else:
            weights = [1 + weight.float() for weight in weights] if case.arguments["unit_offset"] else weights
            q, k = reference.fused_qk_norm_rope_fwd(
                q, k, *weights, cos, sin, positions, eps=eps, interleaved=False
            )
        if case.arguments["normalize_v"]:
            v = torch.nn.functional.rms_norm(v, v.shape[-1:], None, eps)
        k_cache.flatten(0, 1)[slots], v_cache.flatten(0, 1)[slots] = k, v
        return q

    bench.Runner(case.op_type(**case.arguments), case).compare(
        {"torch": peer, "torch.compile": case.compiled(peer)}
    )


@pytest.mark.parametrize("case", [*bench.cases(rope.AlibiFwdOp), *bench.cases(rope.SinusoidalFwdOp)], ids=str)
def test_alibi_and_sinusoidal(case):
    peers = {"torch": case.reference, "torch.compile": case.compiled()}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)
