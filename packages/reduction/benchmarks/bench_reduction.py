"""The family against torch's own kernels, torch.compile, and Liger's softmax.

Liger's cross-entropy synchronises with the host, so a CUDA graph cannot hold it.
"""

import pytest
import torch
from torch.nn import functional

from tileops import bench, reduction

_LIGER_WIDTH = 65536


def softmax_peers(case):
    shape = case.binding.indices["S"]
    if case.arguments["dim"] != -1 or case.arguments.get("dtype") or shape[-1] > _LIGER_WIDTH:
        return {}
    return {"liger": pytest.importorskip("liger_kernel.transformers.functional").liger_softmax}


def var_mean_peers(case):
    return {"torch": lambda x: torch.var_mean(x, **case.arguments)}


def loss_peers(case):
    """The reference also looks for classes out of range, which torch's own function does not have to."""

    params = dict(case.arguments)
    dtype = params.pop("dtype")

    def loss(logits, labels):
        found = functional.cross_entropy(
            logits.flatten(0, -2).to(dtype or logits.dtype), labels.flatten(), **params
        )
        return found.view(labels.shape) if found.dim() else found

    return {"torch": loss, "torch.compile": case.compiled(loss)}


def cumprod_bwd_peers(case):
    """The reference walks the axis. Without zeros in x, torch takes a reversed cumulative sum."""
    dim = case.arguments["dim"]

    def gradient(grad_y, x, y):
        products = x.cumprod(dim)  # The case's y is drawn apart from x.
        sums = (grad_y * products).flip(dim).cumsum(dim).flip(dim) / products
        return sums * y.roll(1, dim).index_fill(dim, torch.arange(1, device=x.device), 1)

    return {"torch": gradient, "torch.compile": case.compiled(gradient)}


PEERS = {
    reduction.CumprodBwdOp: cumprod_bwd_peers,
    reduction.SoftmaxFwdOp: softmax_peers,
    reduction.VarMeanFwdOp: var_mean_peers,
    reduction.CrossEntropyFwdOp: loss_peers,
}
CASES = [
    *bench.cases(reduction.SoftmaxFwdOp),
    *bench.cases(reduction.SoftmaxBwdOp),
    *bench.cases(reduction.LogSoftmaxFwdOp),
    *bench.cases(reduction.LogSoftmaxBwdOp),
    *bench.cases(reduction.LogSumExpFwdOp),
    *bench.cases(reduction.LogSumExpBwdOp),
    *bench.cases(reduction.CrossEntropyFwdOp),
    *bench.cases(reduction.CrossEntropyTotalsFwdOp),
    *bench.cases(reduction.CrossEntropyBwdOp),
    *bench.cases(reduction.SumFwdOp),
    *bench.cases(reduction.MeanFwdOp),
    *bench.cases(reduction.ProdFwdOp),
    *bench.cases(reduction.AmaxFwdOp),
    *bench.cases(reduction.AminFwdOp),
    *bench.cases(reduction.ArgmaxFwdOp),
    *bench.cases(reduction.ArgminFwdOp),
    *bench.cases(reduction.VarFwdOp),
    *bench.cases(reduction.StdFwdOp),
    *bench.cases(reduction.VarMeanFwdOp),
    *bench.cases(reduction.AllFwdOp),
    *bench.cases(reduction.AnyFwdOp),
    *bench.cases(reduction.CountNonzeroFwdOp),
    *bench.cases(reduction.VectorNormFwdOp),
    *bench.cases(reduction.CumsumFwdOp),
    *bench.cases(reduction.CumprodFwdOp),
    *bench.cases(reduction.CumprodBwdOp),
    *bench.cases(reduction.ReduceBwdOp),
    *bench.cases(reduction.NLLLossFwdOp),
    *bench.cases(reduction.NLLLossBwdOp),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_reduction(case):
    peers = {"torch": case.reference, "torch.compile": case.compiled()}
    peers |= PEERS[case.op_type](case) if case.op_type in PEERS else {}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)
