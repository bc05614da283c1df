"""The losses of a layer's logits, against compiled torch, and Liger where it is installed."""

from contextlib import suppress

import pytest
import torch
from torch.nn import functional

from tileops import bench, gemm
from tileops.bench.peers import installed, specialist

LLAMA = {"L": (8192,), "V": 128256, "K": 4096, "T": torch.bfloat16, "I": torch.int64}
LOSSES = [
    *bench.cases(gemm.LinearCrossEntropyFwdOp),
    bench.Case(gemm.LinearCrossEntropyFwdOp, LLAMA, id="llama3-8b-8192"),
    bench.Case(gemm.LinearCrossEntropyFwdOp, LLAMA | {"needs_weight": False}, id="llama3-8b-8192-frozen"),
]


def by_id(case):
    return f"{case.op_type.__name__}-{case.id}"


def with_gradients(case, loss):
    """Return the op's outputs from ``loss(x, weight, labels)``, a sum over a matrix of tokens."""
    needs_weight = case.arguments["needs_weight"]

    def peer(x, weight, labels):
        leaves = x.detach().requires_grad_(), weight.detach().requires_grad_(needs_weight)
        with torch.enable_grad():
            total = loss(leaves[0].flatten(0, -2), leaves[1], labels.flatten())
            grad_x, *others = torch.autograd.grad(total, leaves[: 1 + needs_weight])
        count = (labels != case.arguments["ignore_index"]).sum().float()
        return total.detach().float(), count, grad_x, others[0] if others else None

    return peer


def in_torch(case):
    ignored, softcap, smoothing, z_loss = (
        case.arguments[name] for name in ("ignore_index", "softcap", "label_smoothing", "z_loss")
    )

    def loss(x, weight, labels):
        logits = functional.linear(x, weight).float()
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        total = functional.cross_entropy(
            logits, labels, ignore_index=ignored, reduction="sum", label_smoothing=smoothing
        )
        return (
            total + z_loss * (logits.logsumexp(1).square() * (labels != ignored)).sum() if z_loss else total
        )

    return loss


@specialist("liger", "liger_kernel.transformers")
def liger(library, case):
    shared = {name: case.arguments[name] for name in ("ignore_index", "softcap", "label_smoothing")}
    loss = library.LigerFusedLinearCrossEntropyLoss(
        reduction="sum", lse_square_scale=case.arguments["z_loss"], **shared
    )
    return with_gradients(case, lambda x, weight, labels: loss(weight, x, labels))


@pytest.mark.parametrize("case", LOSSES, ids=by_id)
def test_cross_entropy(case):
    peers = {"torch.compile": with_gradients(case, torch.compile(in_torch(case), dynamic=False))}
    with suppress(pytest.skip.Exception):
        peers |= installed(case, [liger])
    # Liger reads the number of tokens on the host.
    eager = [name for name in peers if name.startswith("liger")]
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, eager=eager)


@pytest.mark.parametrize(
    "case",
    [
        *bench.cases(gemm.LinearCrossEntropyBwdOp),
        *bench.cases(gemm.LinearLogProbsFwdOp),
        *bench.cases(gemm.LinearLogProbsBwdOp),
    ],
    ids=by_id,
)
def test_against_the_compiled_reference(case):
    peers = {"torch.compile": torch.compile(case.reference, dynamic=False)}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)
