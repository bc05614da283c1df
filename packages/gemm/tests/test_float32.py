"""GEMMs in float32, in full precision and in TF32, against float64."""

import itertools

import pytest
import torch

from tileops.core import accuracy, building_for, stated_facts
from tileops.gemm import GemmFwdOp, LinearFwdOp, bmm, mm
from tileops.gemm.kernels.dense.gemv import GemvConfig
from tileops.gemm.kernels.dense.tf32 import TF32Config

LAYOUTS = list(itertools.product((False, True), repeat=2))


@pytest.fixture(autouse=True)
def restored_precision():
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(params=["highest", "high"])
def precision(request):
    torch.set_float32_matmul_precision(request.param)
    return request.param


def normal(*shape, precision="highest"):
    """Where the GEMM may use TF32, these are values of it, so that the result has the same truth."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).cuda()
    return values if precision == "highest" else values.half().float()


def check(result, truth, a, b):
    """A float32 sum is off by a few steps at the size of its terms."""
    allowed = 2**-20 * (a.double().abs() @ b.double().abs() + truth.abs())
    assert ((result - truth).abs() <= allowed).all()


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(("trans_a", "trans_b"), LAYOUTS)
@pytest.mark.parametrize("sizes", [[(132, 200, 76), (36, 72, 2052)], [(131, 67, 69), (3, 5, 1030)]], ids=str)
def test_every_layout_and_config(precision, sizes, trans_a, trans_b):
    op = GemmFwdOp(trans_a, trans_b)
    for m, n, k in sizes:
        a, b = normal(m, k, precision=precision), normal(k, n, precision=precision)
        inputs = a.T.contiguous() if trans_a else a, b.T.contiguous() if trans_b else b
        op(*inputs)
        (choice,) = op.last_call.choices
        for config in choice.kernel_type.candidates(choice.call):
            kernel = choice.kernel_type.entry_for(choice.call, config)[1]()
            check(kernel(*inputs), a.double() @ b.double(), a, b)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(
    ("m", "n", "k", "trans_b"), [(700, 1000, 72, True), (130, 9001, 36, True), (2050, 333, 44, False)]
)
def test_tf32_on_wgmma_at_every_block_n(m, n, k, trans_b):
    torch.set_float32_matmul_precision("high")
    a, b = normal(m, k, precision="high"), normal(k, n, precision="high")
    op, inputs = GemmFwdOp(trans_b=trans_b), (a, b.T.contiguous() if trans_b else b)
    check(op(*inputs), a.double() @ b.double(), a, b)
    (choice,) = op.last_call.choices
    assert isinstance(choice.kernel.config, TF32Config)
    for config in choice.kernel_type.candidates(choice.call):
        if isinstance(config, TF32Config):
            check(
                choice.kernel_type.entry_for(choice.call, config)[1]()(*inputs), a.double() @ b.double(), a, b
            )


@pytest.mark.gpu
@pytest.mark.full
def test_tf32_on_wgmma_with_an_epilogue_and_with_a_batch():
    torch.set_float32_matmul_precision("high")
    op = LinearFwdOp("gelu")
    inputs = [normal(*shape, precision="high") for shape in ((700, 40), (1000, 40), (1000,), (700, 1000))]
    accuracy.expect(op.reference, inputs).check(op(*inputs))
    assert isinstance(op.last_call.choices[0].kernel.config, TF32Config)
    a, b = normal(70, 72, 40, precision="high"), normal(70, 24, 40, precision="high").mT
    check(bmm(a, b), a.double() @ b.double(), a, b)
    a, b = normal(20, 700, 44, precision="high"), normal(20, 44, 37, precision="high")
    for right in b, b[0].expand_as(b):  # These are transposed first.
        check(bmm(a, right), a.double() @ right.double(), a, right)


@pytest.mark.gpu
@pytest.mark.full
def test_tma_rounds_to_the_nearest_tf32():
    torch.set_float32_matmul_precision("high")
    a = torch.full((9000, 8), 1 + 2**-10 - 2**-13, device="cuda")
    assert GemmFwdOp()(a, torch.eye(8, device="cuda")).eq(1 + 2**-10).all()


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("arch", "on_wgmma"),
    [pytest.param(90, True, marks=pytest.mark.full), pytest.param(80, False, marks=pytest.mark.nightly)],
)
def test_tf32_compiles(arch, on_wgmma):
    """The contracts run in full precision."""
    torch.set_float32_matmul_precision("high")
    a = torch.empty(4096, 4096, device="meta")
    (choice,) = GemmFwdOp().build(a, a, arch=arch)
    assert isinstance(choice.kernel.config, TF32Config) == on_wgmma


@pytest.mark.gpu
@pytest.mark.parametrize("k", [0, 40, 1032])
def test_the_epilogue_keeps_float32(k):
    op = LinearFwdOp("gelu")
    inputs = [normal(2, 35, k), normal(72, k), normal(72), normal(2, 35, 72)]
    accuracy.expect(op.reference, inputs).check(op(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("k", [516, 2052])
def test_one_row_is_a_gemv(k):
    op = LinearFwdOp("gelu")
    inputs = [normal(1, k), normal(67, k), normal(67), normal(1, 67)]
    accuracy.expect(op.reference, inputs).check(op(*inputs))
    assert isinstance(op.last_call.choices[0].kernel.config, GemvConfig)
    strided, batch = normal(k, 8).T[:1], normal(3, 1, k)
    check(mm(strided, inputs[1].T), strided.double() @ inputs[1].T.double(), strided, inputs[1].T)
    weights = normal(3, 67, k).mT
    check(bmm(batch, weights), batch.double() @ weights.double(), batch, weights)


@pytest.mark.gpu
def test_a_batch_and_a_matrix_that_it_shares(precision):
    a, b = normal(5, 33, 600, precision=precision), normal(600, 24, precision=precision).expand(5, -1, -1)
    check(bmm(a, b), a.double() @ b.double(), a, b)


@pytest.mark.gpu
def test_the_setting_is_followed_at_each_call_and_tf32_rounds_to_nearest():
    a, identity = torch.full((8, 8), 1 + 2**-10 - 2**-13, device="cuda"), torch.eye(8, device="cuda")
    for setting in ("highest", "high", "highest", "medium") * 2:
        torch.set_float32_matmul_precision(setting)
        for _ in range(3):  # The later calls go by a plan.
            assert mm(a, identity).eq(a if setting == "highest" else 1 + 2**-10).all()


def test_a_plan_does_not_outlive_the_setting():
    op, a = GemmFwdOp(), torch.empty(64, 64, device="meta")
    with building_for(stated_facts(90), compile=False):
        for setting in ("highest", "high") * 2:
            torch.set_float32_matmul_precision(setting)
            for _ in range(20):
                op(a, a)
                assert op.last_call.choices[0].call.tf32 == (setting == "high")
                assert op.roof_key() == ("fp32" if setting == "highest" else "tensor_core_float32")
