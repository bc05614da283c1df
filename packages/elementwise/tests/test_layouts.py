"""The kernels on the shapes and strides that reach each of their access patterns."""

import pytest
import torch

from tileops import elementwise
from tileops.core import dispatch
from tileops.testing import TestBase

CASES = {
    "bias": (lambda new: (new(37, 264), new(264)), ["flat", "vector"]),
    "odd bias": (lambda new: (new(37, 263), new(263)), ["flat", "gathered"]),
    "outer product": (lambda new: (new(37, 1), new(1, 264)), ["repeated", "vector"]),
    "short rows": (lambda new: (new(1001, 1), new(1001, 3)), ["gathered", "flat"]),
    "no axes": (lambda new: (new(2051), new()), ["flat", "repeated"]),
    "one element": (lambda new: (new(), new(1, 1)), ["flat", "flat"]),
    "halves": (lambda new: new(5, 9, 128).chunk(2, -1), ["vector", "vector"]),
    "unaligned": (lambda new: (new(2052)[1:], new(4102)[::2]), ["gathered", "gathered"]),
    "four axes": (lambda new: (new(3, 1, 7, 1), new(1, 5, 1, 16)), ["repeated", "vector"]),
    "permuted": (lambda new: (new(3, 5, 7, 9).permute(3, 1, 0, 2), new(9, 5, 3, 7)), ["gathered", "flat"]),
    "six axes": (lambda new: (new(2, 1, 3, 1, 2, 1), new(3, 1, 2, 1, 5)), ["flat", "flat"]),
}


@pytest.mark.parametrize(("operands", "accesses"), CASES.values(), ids=CASES)
def test_an_operand_gets_the_widest_load_that_it_allows(operands, accesses):
    inputs = operands(lambda *shape: torch.empty(shape, dtype=torch.float16))
    (choice,) = dispatch.explain(elementwise.SubFwdOp(), *inputs)
    assert [access for _, access in choice.call.pattern.operands[:2]] == accesses


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_broadcasting(name):
    a, b = CASES[name][0](lambda *shape: torch.randn(shape, dtype=torch.float16, device="cuda"))
    op = elementwise.SubFwdOp()
    for _ in range(20):  # The later ones go by a plan.
        assert torch.equal(op(a, b), a - b)
        a.neg_()


@pytest.mark.gpu
@pytest.mark.full
def test_a_small_view_that_reaches_past_int32():
    pool = torch.empty(2**31 + 2**20, dtype=torch.int8, device="cuda")
    view = pool.as_strided((3, 50), (2**30, 1)).copy_(torch.arange(150).view(3, 50) % 100)
    assert torch.equal(elementwise.neg(view), -view)


class TestSiLUAndMul(TestBase):
    op = elementwise.SiLUAndMulFwdOp
    PARAMS = ({"L": (3, 5), "N": 7, "T": torch.float32}, {"L": (), "N": 3420, "T": torch.bfloat16})

    def ref_program(self, x):
        half = x.shape[-1] // 2
        return x[..., :half] / (1 + torch.exp(-x[..., :half])) * x[..., half:]


class TestGELUAndMul(TestBase):
    op = elementwise.GELUAndMulFwdOp
    PARAMS = ({"L": (9,), "N": 264, "T": torch.float16},)

    def ref_program(self, x, *, approximate):
        half = x.shape[-1] // 2
        return x[..., :half] * torch.special.ndtr(x[..., :half]) * x[..., half:]
