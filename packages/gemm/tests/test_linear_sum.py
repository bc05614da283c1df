"""Several linear layers in one accumulator."""

import pytest
import torch

from tileops import gemm
from tileops.core import accuracy
from tileops.testing.sanitizer import memcheck


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("transposed", [(), (0, 1, 2, 3), (0, 2), (3,)], ids=str)
def test_weights_in_any_mix_of_layouts(device, transposed):
    torch.manual_seed(0)
    inputs = []
    for at, k in enumerate((136, 16, 72, 8)):
        weight = torch.randn(200, k).to(device, torch.bfloat16)
        inputs += torch.randn(3, 45, k).to(weight), weight.T.contiguous().T if at in transposed else weight

    def separately(*inputs):
        return sum(x @ weight.T for x, weight in zip(inputs[::2], inputs[1::2], strict=True))

    accuracy.expect(separately, inputs).check(gemm.linear_sum(*zip(inputs[::2], inputs[1::2], strict=True)))


@pytest.mark.parametrize(("count", "k", "message"), [(1, 8, "2 to 4"), (5, 8, "2 to 4"), (2, 12, "% 8")])
def test_other_terms_are_refused(count, k, message):
    with pytest.raises(ValueError, match=message):
        gemm.linear_sum(*[(torch.ones(2, k).half(), torch.ones(8, k).half())] * count)


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck("""
import torch
from tileops import gemm
ones = lambda *shape: torch.ones(shape, dtype=torch.bfloat16).cuda()
assert gemm.linear_sum(*[(ones(137, k), ones(200, k)) for k in (136, 16, 72, 8)]).eq(232).all()
gemm.GateInPlaceBwdOp()(ones(37, 72), ones(37, 72), ones(37, 72))
torch.cuda.synchronize()
""")
