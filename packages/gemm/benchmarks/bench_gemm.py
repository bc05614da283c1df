"""The family against cuBLAS, which torch calls for every GEMM here."""

import random

import pytest
import torch

from tileops import bench
from tileops.bench import host_time
from tileops.core import accuracy
from tileops.gemm import (
    BmmBwdOp,
    BmmFwdOp,
    GateBwdOp,
    GatedLinearBwdOp,
    GatedLinearFwdOp,
    GateInPlaceBwdOp,
    GemmBwdOp,
    GemmFwdOp,
    LinearActBwdOp,
    LinearBwdOp,
    LinearFwdOp,
    LinearSumFwdOp,
    LoRALinearBwdOp,
    LoRALinearFwdOp,
    QKVLinearBwdOp,
    QKVLinearFwdOp,
    ScaledLinearFwdOp,
    mm,
)

QWEN3_8B = [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)]


def at_random_lengths(count=20):
    """Token counts that no row has, on each of Qwen3-8B's projections in turn, spread evenly in log M."""
    draw = random.Random(0)
    taken = {row.indices["M"] for row in GemmFwdOp.spec.workloads}
    cases = []
    while len(cases) < count:
        m, (n, k) = round(2 ** draw.uniform(1, 13)), QWEN3_8B[len(cases) % len(QWEN3_8B)]
        if m not in taken:
            taken.add(m)
            values = {"M": m, "N": n, "K": k, "T": torch.bfloat16}
            cases.append(bench.Case(GemmFwdOp, values, id=f"{m}x{n}x{k}", group="random M"))
    return cases


def unaligned():
    """Sizes whose rows TMA cannot read."""
    sizes = [(2048, 3420, 3420), (2048, 2049, 2049), (2048, 768, 50257), (4096, 768, 50257)]
    return [
        bench.Case(
            GemmFwdOp, {"M": m, "N": n, "K": k, "T": torch.bfloat16}, id=f"{m}x{n}x{k}", group="unaligned K"
        )
        for m, n, k in sizes
    ]


def by_id(case):
    return f"{case.op_type.__name__}-{case.id}"


def gelu_in_the_epilogue(x, weight, bias, residual):
    return torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True).unflatten(0, x.shape[:-1])


def residual_as_addend(x, weight, bias, residual):
    return torch.addmm(residual.flatten(0, -2), x.flatten(0, -2), weight.T).view_as(residual)


@pytest.mark.parametrize(
    "case",
    [
        *bench.cases(GemmFwdOp),
        *at_random_lengths(),
        *unaligned(),
        *bench.cases(BmmFwdOp),
        *bench.cases(GemmBwdOp),
        *bench.cases(BmmBwdOp),
        *bench.cases(LinearBwdOp),
        *bench.cases(LinearActBwdOp),
    ],
    ids=by_id,
)
def test_gemm(case):
    bench.Runner(case.op_type(**case.arguments), case).compare({"torch-cublas": case.reference})


class InTF32(bench.Case):
    """A float32 case on values that TF32 holds, and checked to its precision."""

    def __init__(self, case):
        values = {index.name: case.binding.indices[index.name] for index in case.op_type.spec.forall}
        super().__init__(case.op_type, values | case.arguments, id=f"{case.id}-tf32", group="TF32")
        self.reference = lambda *inputs: accuracy.no_finer_than(torch.float16, case.reference(*inputs))

    def inputs(self, device="cuda"):
        return [tensor.half().float() for tensor in super().inputs(device)]


FLOAT32 = [
    case
    for case in (*bench.cases(GemmFwdOp), *bench.cases(BmmFwdOp))
    if case.binding.indices["T"] == torch.float32
]


@pytest.mark.parametrize("case", [InTF32(case) for case in FLOAT32], ids=by_id)
def test_tf32(case):
    torch.set_float32_matmul_precision("high")
    try:
        bench.Runner(case.op_type(**case.arguments), case).compare({"torch-cublas": case.reference})
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    "case",
    [
        *bench.cases(GateBwdOp),
        *bench.cases(GateInPlaceBwdOp),
        *bench.cases(LinearSumFwdOp),
        *bench.cases(GatedLinearBwdOp),
        *bench.cases(QKVLinearBwdOp),
        *bench.cases(ScaledLinearFwdOp),
        *bench.cases(LoRALinearFwdOp),
        *bench.cases(LoRALinearBwdOp),
    ],
    ids=by_id,
)
def test_gates_and_adapters(case):
    """Compiled, the peer leaves out the gradients that are not needed, and fuses the pointwise work."""
    peers = {"torch-cublas": case.reference, "torch.compile": case.compiled()}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)


@pytest.mark.parametrize("case", bench.cases(LinearFwdOp), ids=by_id)
def test_linear(case):
    """cuBLAS has fused forms of some epilogues, and those are peers too."""
    peers = {"torch-cublas": case.reference}
    given = {name for name in ("bias", "residual") if case.binding.inputs[name]}
    if (case.arguments["activation"], given) == ("gelu_tanh", {"bias"}):
        peers["cublas-epilogue"] = gelu_in_the_epilogue
    if (case.arguments["activation"], given) == (None, {"residual"}):
        peers["cublas-addmm"] = residual_as_addend
    bench.Runner(LinearFwdOp(**case.arguments), case).compare(peers)


@pytest.mark.parametrize("case", [*bench.cases(GatedLinearFwdOp), *bench.cases(QKVLinearFwdOp)], ids=by_id)
def test_projections(case):
    """The better peer has the weights in one tensor, which it puts together outside the timing."""
    _, *given = case.inputs()
    weights, biases = given[:3], [bias for bias in given[3:] if bias is not None]
    bias, sizes = torch.cat(biases) if biases else None, [len(weight) for weight in weights]
    gate = case.compiled(lambda gate, up: torch.nn.functional.silu(gate) * up)
    joined = {}

    def one_weight(x, first, *_):
        if first.data_ptr() not in joined:  # A copy for each set of inputs, so that none is found in L2.
            joined[first.data_ptr()] = torch.cat(weights)
        parts = torch.nn.functional.linear(x, joined[first.data_ptr()], bias).split(sizes, -1)
        return gate(*parts) if case.op_type is GatedLinearFwdOp else parts

    peers = {"torch-cublas": case.reference, "cublas-one-weight": one_weight}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)


# Each has a weight of its own, so that neither finds what cuBLAS has chosen for the other.
@pytest.mark.parametrize(("counts", "n"), [(1000, 4096), (8192, 6144)])
def test_host_time(counts, n):
    x = torch.randn(8192, 4096, dtype=torch.bfloat16, device="cuda")
    weight = torch.randn(n, 4096, dtype=torch.bfloat16, device="cuda")
    calls = [(x[:tokens], weight.T) for tokens in host_time.token_counts(counts)]
    host_time.compare("GemmFwdOp", f"{counts} token counts", mm, {"torch-cublas": torch.mm}, calls)
