"""NSA against FlexAttention or compiled torch, and in a survey against FLA. A case has one sequence."""

import math

import pytest
import torch
from torch._functorch import config as autograd_config
from torch.nn.attention import flex_attention

from tileops import attention, bench
from tileops.bench.peers import Specialist, installed

autograd_config.donated_buffer = False  # Or a compiled backward pass cannot be repeated.
FORWARD = attention.NSACompressedVarlenFwdOp, attention.NSAVarlenFwdOp
BACKWARD = attention.NSACompressedVarlenBwdOp, attention.NSAVarlenBwdOp


def compare(case, peers, **options):
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, **options)


def named_inputs(case):
    return dict(zip(case.binding.inputs, case.inputs(), strict=True))


def flex(case):
    """Return the attention as a function of q, k and v. Making its block mask is not timed."""
    tokens, kv_heads, group = (case.binding.indices[name] for name in "SGR")
    size = case.arguments["block_size"]
    given = named_inputs(case)
    if (lists := given.get("block_indices")) is None:
        keys, heads = tokens // size, None

        def sees(b, h, i, j):
            return (j + 1) * size <= i + 1
    else:
        keys, heads = tokens, kv_heads * group
        listed = (lists[..., None] == torch.arange(tokens // size, device=lists.device)).any(2)

        def sees(b, h, i, j):
            return listed[i, h // group, j // size] & (j <= i)

    mask = torch.compile(flex_attention.create_block_mask)(sees, None, heads, tokens, keys, given["q"].device)
    compiled = torch.compile(flex_attention.flex_attention, dynamic=False)

    def attend(*tensors):
        by_head = (tensor.transpose(0, 1)[None] for tensor in tensors)
        return compiled(*by_head, block_mask=mask, enable_gqa=True)[0].transpose(0, 1)

    return attend


def same_output(theirs, ours):
    assert (theirs - ours[0]).float().norm() < 0.02 * theirs.float().norm()


def through_autograd(attend):
    """Return a peer of a backward op. Its forward pass runs once for each stream and set of inputs."""
    graphs = {}

    def peer(grad_out, *inputs):
        key = grad_out.data_ptr(), torch.cuda.current_stream().cuda_stream
        if key not in graphs:
            leaves = [tensor.clone().requires_grad_() for tensor in inputs[:3]]
            with torch.enable_grad():
                graphs[key] = attend(*leaves), leaves
        return torch.autograd.grad(*graphs[key], grad_out, retain_graph=True)

    return peer


class AfterForward(bench.Case):
    """A backward op's case with the true output and log-sum-exp, from which a peer's gradients come."""

    def inputs(self, device="cuda"):
        inputs = super().inputs(device)
        if torch.device(device).type != "meta":
            forward = FORWARD[BACKWARD.index(self.op_type)](**self.arguments)
            inputs[4:6] = forward.reference(*inputs[1:4], *inputs[6:8])
        return inputs


def forward_cases():
    return [*bench.cases(attention.NSACompressedVarlenFwdOp), *bench.cases(attention.NSAVarlenFwdOp)]


def backward_cases():
    rows = *bench.cases(attention.NSACompressedVarlenBwdOp), *bench.cases(attention.NSAVarlenBwdOp)
    return [
        AfterForward(row.op_type, {**row.arguments, **row.binding.indices}, id=row.id, group=row.group)
        for row in rows
    ]


@pytest.mark.parametrize("case", forward_cases(), ids=str)
def test_forward(case):
    attend = flex(case)
    compare(case, {"flex": lambda q, k, v, *_: attend(q, k, v)}, check_peer=same_output)


@pytest.mark.parametrize("case", backward_cases(), ids=str)
def test_backward(case):
    compare(case, {"flex": through_autograd(flex(case))}, eager=["flex"])


def same_blocks(theirs, ours):
    """Peers order a list otherwise, and their 16-bit scores decide some close calls otherwise."""
    assert (theirs[..., None] == ours[..., None, :]).any(-1).float().mean() > 0.98


@pytest.mark.parametrize("case", bench.cases(attention.NSATopKVarlenFwdOp), ids=str)
def test_top_k(case):
    size = case.arguments["block_size"]

    def peer(q, k, lse, *_):
        q, lse = (tensor.unflatten(1, (k.shape[1], -1)) for tensor in (q, lse))
        scores = torch.einsum("sgrd,ngd->sgrn", q, k).float() * q.shape[-1] ** -0.5
        weights = (scores - lse[..., None]).exp().sum(2)
        own = torch.arange(len(q), device=q.device)[:, None, None] // size
        blocks = torch.arange(weights.shape[-1], device=q.device)
        weights = weights.masked_fill((blocks == 0) | (blocks >= own - 1), math.inf).masked_fill(
            blocks > own, -1
        )
        best = weights.topk(case.arguments["top_k"], sorted=False).indices
        return best.masked_fill(best > own, -1)

    compare(case, {"torch": peer, "torch.compile": case.compiled(peer)}, check_peer=same_blocks)


def fla_attention(fla, case):
    """Return FLA's attention as a function of q, k and v."""
    given, size = named_inputs(case), case.arguments["block_size"]
    options = {"block_size": size, "cu_seqlens": given["cu_seqlens"]}
    if "block_indices" in given:
        lists = given["block_indices"][None]
        options |= {"block_indices": lists, "block_counts": lists.shape[-1]}
        return lambda *qkv: fla.parallel_nsa(*(t[None] for t in qkv), **options)[0]
    return lambda *qkv: fla.parallel_nsa_compression(*(t[None] for t in qkv), len(qkv[0]), **options)[0][0]


def fla_peer(fla, case):
    if case.op_type is attention.NSATopKVarlenFwdOp:
        sizes = case.arguments["top_k"], case.arguments["block_size"]
        offsets = named_inputs(case)["cu_seqlens"]  # FLA keeps what it derives from this tensor.
        return lambda q, k, lse, *_: fla.parallel_nsa_topk(
            q[None], k[None], len(q), lse[None], *sizes, q.shape[-1] ** -0.5, offsets
        )[0]
    attend = fla_attention(fla, case)
    return through_autograd(attend) if case.op_type in BACKWARD else lambda q, k, v, *_: attend(q, k, v)


def fla_cases():
    every = [*forward_cases(), *bench.cases(attention.NSATopKVarlenFwdOp), *backward_cases()]
    return [case for case in every if case.arguments["block_size"] == 64]


@pytest.mark.survey(cases=fla_cases)
def test_against_fla(case):
    peers = installed(case, [Specialist("FLA", ("fla.ops.nsa.parallel",), fla_peer)])
    if case.op_type in BACKWARD:
        compare(case, peers, eager=list(peers))
    else:
        compare(case, peers, check_peer=same_output if case.op_type in FORWARD else same_blocks)
