"""Cases that reach each branch of the kernels, against an oracle that calls no matmul."""

import math
from typing import ClassVar

import pytest
import torch

from tileops.core import accuracy, dispatch, memo
from tileops.gemm import BmmFwdOp, GatedLinearFwdOp, GemmFwdOp, LinearActBwdOp, LinearFwdOp, QKVLinearFwdOp
from tileops.gemm.kernels.dense import padded
from tileops.testing import TestBase

BF16, FP16 = torch.bfloat16, torch.float16


def naive_matmul(a, b):
    """`a @ b`, a term at a time in float32, rounded once."""
    total = torch.zeros(*a.shape[:-1], b.shape[-1], device=a.device)
    for start in range(0, a.shape[-1], 8):
        total += (a[..., start : start + 8, None].float() * b[..., None, start : start + 8, :].float()).sum(
            -2
        )
    return total.to(a.dtype)


def gemm(kernel, m, n, k, dtype=BF16, **layout):
    return {"kernel": kernel, "M": m, "N": n, "K": k, "T": dtype, **layout}


class TestGemm(TestBase):
    op = GemmFwdOp
    PARAMS: ClassVar = [
        pytest.param(gemm("gemm_tma", 129, 72, 8), marks=pytest.mark.smoke),
        gemm("gemm_tma", 8, 8, 8),
        gemm("gemm_tma", 200, 264, 72, FP16),
        gemm("gemm_tma", 2200, 4360, 136),
        gemm("gemm_tma", 264, 200, 136, trans_b=False),
        gemm("gemm_tma", 264, 200, 77, trans_a=True, trans_b=False),
        gemm("gemm_tma", 264, 200, 136, trans_a=True),
        pytest.param(gemm("gemm_split_k", 3, 200, 136), marks=pytest.mark.smoke),
        gemm("gemm_split_k", 64, 72, 4104),
        gemm("gemm_split_k", 17, 136, 1032, trans_b=False),
        gemm("gemm_split_k", 700, 333, 72),
        gemm("gemm_split_k", 136, 200, 8200, trans_a=True, trans_b=False),
        pytest.param(gemm("gemv", 1, 7, 520), marks=pytest.mark.smoke),
        gemm("gemv", 1, 1001, 4104),
        pytest.param(gemm("gemm_cp_async", 65, 67, 69), marks=pytest.mark.smoke),
        gemm("gemm_cp_async", 1540, 1540, 34),
        gemm("gemm_cp_async", 3, 5, 0),
        pytest.param(gemm("gemm_padded", 5, 67, 133), marks=pytest.mark.smoke),
        gemm("gemm_padded", 2200, 4360, 135),
        gemm("gemm_padded", 264, 200, 133, trans_b=False),
        gemm("gemm_padded", 40, 203, 136, trans_b=False),
        gemm("gemm_padded", 267, 203, 136, trans_a=True, trans_b=False),
        gemm("gemm_padded", 2203, 4352, 136, trans_a=True, trans_b=False),
        pytest.param(gemm("gemm_long_k", 136, 72, 8200), marks=pytest.mark.smoke),
        gemm("gemm_long_k", 72, 13, 36000),
        gemm("gemm_long_k", 264, 136, 4103, trans_a=True, trans_b=False),
        gemm("gemm_padded", 267, 13, 4103, trans_a=True, trans_b=False),
    ]

    def ref_program(self, a, b, *, trans_a, trans_b):
        return naive_matmul(a.T if trans_a else a, b.T if trans_b else b)


class TestBmm(TestBase):
    op = BmmFwdOp
    PARAMS: ClassVar = [
        {"kernel": "gemm_tma", "B": 150, "M": 40, "N": 72, "K": 24, "T": BF16},
        {"kernel": "gemm_split_k", "B": 70000, "M": 1, "N": 8, "K": 8, "T": BF16},
        {"kernel": "gemm_small", "B": 270, "M": 37, "N": 72, "K": 40, "T": BF16},
        {"kernel": "gemm_small", "B": 132, "M": 12, "N": 504, "K": 24, "T": BF16},
        {"kernel": "gemm_small", "B": 270, "M": 100, "N": 8, "K": 136, "T": FP16},
        {"kernel": "gemm_long_k", "B": 2, "M": 100, "N": 72, "K": 16392, "T": BF16},
        {"kernel": "gemm_cp_async", "B": 3, "M": 5, "N": 7, "K": 9, "T": BF16},
        {"kernel": "gemm_padded", "B": 3, "M": 5, "N": 7, "K": 131, "T": BF16},
    ]

    def ref_program(self, a, b):
        return naive_matmul(a, b)


class TestLinear(TestBase):
    op = LinearFwdOp
    PARAMS: ClassVar = [
        {"L": (2, 3), "N": 40, "K": 24, "T": BF16},
        {"L": (2, 3), "N": 40, "K": 0, "T": BF16, "activation": "silu", "some": ["bias", "residual"]},
        {"L": (), "N": 33, "K": 520, "T": FP16, "activation": "relu", "some": ["bias"]},
        {"L": (5, 7), "N": 33, "K": 24, "T": FP16, "activation": "gelu", "some": ["residual"]},
        {
            "kernel": "gemm_tma",
            "L": (300,),
            "N": 200,
            "K": 16,
            "T": BF16,
            "activation": "gelu_tanh",
            "some": ["bias", "residual"],
        },
        {
            "kernel": "gemm_long_k",
            "L": (136,),
            "N": 72,
            "K": 8200,
            "T": BF16,
            "activation": "silu",
            "some": ["bias", "residual"],
        },
    ]

    def ref_program(self, x, weight, bias, residual, *, activation):
        z = naive_matmul(x.unsqueeze(-2), weight.T).squeeze(-2) + (0 if bias is None else bias)
        gate = {
            None: lambda: 1,
            "relu": lambda: z > 0,
            "silu": lambda: 1 / (1 + torch.exp(-z)),
            "gelu": lambda: (1 + torch.erf(z / math.sqrt(2))) / 2,
            "gelu_tanh": lambda: (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2,
        }[activation]()
        return z * gate + (0 if residual is None else residual)


class TestQKV(TestBase):
    op = QKVLinearFwdOp
    PARAMS: ClassVar = [
        {"kernel": "gemm_padded", "L": (4,), "Q": queries, "N": keys, "K": 133, "T": BF16}
        for queries, keys in ((1, 16), (16, 1), (1, 1))
    ] + [
        {"kernel": "gemm_split_k", "L": (rows,), "Q": queries, "N": keys, "K": 4096, "T": BF16}
        for rows, queries, keys in ((65, 4096, 1024), (250, 4096, 1024), (130, 200, 72))
    ]

    def ref_program(self, x, *weights):
        return tuple(naive_matmul(x, weight.T) for weight in weights[:3])


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(
    ("key", "m", "n", "k"),
    [
        ("gemm_tma", 400, 1000, 840),
        ("gemm_split_k", 250, 200, 4104),
        ("gemm_split_k", 50, 200, 4104),
        ("gemm_long_k", 200, 72, 8200),
    ],
)
def test_every_tile_size_that_a_call_may_get(key, m, n, k, monkeypatch):
    """One side of a tile is a run-time value, so the cases above reach only what the cost model picks."""
    a, b = torch.randn(m, k, dtype=BF16, device="cuda"), torch.randn(n, k, dtype=BF16, device="cuda")
    op = GemmFwdOp()
    with dispatch.prefer(key):
        op(a, b)
    (choice,) = op.last_call.choices
    assert choice.key == key
    expected = accuracy.expect(op.reference, [a, b])
    for config in choice.kernel_type.candidates(choice.call):
        kernel = choice.kernel_type.entry_for(choice.call, config)[1]()
        if key != "gemm_split_k":  # The candidates fix each size.
            expected.check(kernel(a, b))
            continue
        for block_m in config.block_ms:
            monkeypatch.setattr(kernel, "dynamic_block", lambda sizes, block_m=block_m: block_m)
            expected.check(kernel(a, b))


@pytest.mark.gpu
@pytest.mark.full
def test_padding_a_slice_of_wider_rows_and_a_matrix_that_the_batch_shares():
    a = torch.randn(3, 5, 144, dtype=BF16, device="cuda")
    a[..., 131:] = math.nan
    inputs, op = [a[..., :131], torch.randn(131, 21, dtype=BF16, device="cuda").expand(3, -1, -1)], BmmFwdOp()
    accuracy.expect(op.reference, inputs).check(op(*inputs))
    assert op.last_call.kernels == ("gemm_padded",)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(("trans_a", "trans_b"), [(False, True), (True, False), (True, True)])
def test_small_matrices_in_the_layouts_of_their_gradients(trans_a, trans_b):
    a, b = (torch.randn(600, *shape, dtype=BF16, device="cuda") for shape in ((24, 40), (40, 56)))
    inputs = [x.mT.contiguous().mT if flipped else x for x, flipped in ((a, trans_a), (b, trans_b))]
    op = BmmFwdOp()
    accuracy.expect(naive_matmul, inputs).check(op(*inputs))
    assert op.last_call.kernels == ("gemm_small",)


@pytest.fixture
def little_scratch(monkeypatch):
    monkeypatch.setattr(padded, "MAX_SCRATCH_BYTES", 2**20)
    memo.forget()
    yield
    memo.forget()


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.usefixtures("little_scratch")
@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (GemmFwdOp(), [(1100, 1001), (72, 1001)]),
        (GemmFwdOp(trans_b=False), [(72, 1000), (1000, 1101)]),
        (GemmFwdOp(trans_a=True, trans_b=False), [(1000, 1101), (1000, 72)]),
        (LinearFwdOp("silu"), [(600, 1001), (600, 1001), (600,), (600, 600)]),
        (GatedLinearFwdOp(), [(40, 1001), (600, 1001), (600, 1001)]),
        (BmmFwdOp(), [(35, 40, 1001), (35, 1001, 24)]),
        (BmmFwdOp(), [(3, 300, 1001), (3, 1001, 24)]),
    ],
    ids=["rows", "columns", "stored-rows", "both", "gated", "batch", "batch-and-rows"],
)
def test_copies_that_pass_the_limit_are_made_in_chunks(op, shapes):
    inputs = [torch.randn(shape, dtype=BF16, device="cuda") for shape in shapes]
    expected = accuracy.expect(op.reference, inputs)
    for _ in range(4):  # The later calls go by a plan.
        expected.check(op(*inputs))
    assert op.last_call.kernels == ("gemm_padded",)
    assert sum(operand.nbytes for operand in inputs if operand.shape[-1] % 8) > padded.MAX_SCRATCH_BYTES


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, 700])
@pytest.mark.parametrize("op_type", [LinearActBwdOp, GatedLinearFwdOp])
def test_infinity_times_a_saturated_tanh_gelu_is_nan_as_in_torch(op_type, rows):
    pre_activations = torch.arange(-12, -3, 2**-8, device="cuda")
    x, weight, up = (
        torch.zeros(n, 512, dtype=FP16, device="cuda")
        for n in (rows, len(pre_activations), len(pre_activations))
    )
    x[:, 0], weight[:, 0], up[:, 0] = 1, pre_activations, math.inf
    grad_y = x.new_full((rows, len(pre_activations)), math.inf)
    inputs = [grad_y, x, weight] if op_type is LinearActBwdOp else [x, weight, up]
    op = op_type(activation="gelu_tanh")
    result = op(*inputs)
    accuracy.expect(op.reference, inputs).check(result)
    assert result[:, pre_activations < -5.2].isnan().all()
    assert result[:, pre_activations > -5.1].isneginf().all()


@pytest.mark.gpu
def test_a_long_sum_of_positive_terms_does_not_drift():
    a, b = torch.rand(2, 256, 16384, dtype=FP16, device="cuda")
    for rows in (1, 16, 256):
        truth = a[:rows].double() @ b.double().T
        assert ((GemmFwdOp()(a[:rows], b) - truth).abs() / truth).max() < torch.finfo(FP16).eps


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 16, 200, 1024])
def test_a_chain_of_launches_that_overlap_reads_finished_results(m):
    """Each kernel starts before the last has ended, and its output reuses memory that the last has read."""
    size, op = 1024, GemmFwdOp()
    x = torch.randn(m, size, dtype=BF16, device="cuda")
    shift = torch.eye(size, dtype=BF16, device="cuda").roll(1, 0)
    op(x, shift)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x
        for _ in range(100):
            y = op(y, shift)
    graph.replay()
    assert torch.equal(y, x.roll(100, 1))
