"""Every width, against the matrix itself."""

from typing import ClassVar

import pytest
import torch

from tileops.testing import TestBase
from tileops.testing.sanitizer import memcheck
from tileops.transform import HadamardTransformFwdOp, hadamard_transform


def matrix(size, like):
    """An entry is -1 where its row and column have an odd number of bits in common."""
    indices = torch.arange(size, device=like.device)
    common = indices[:, None] & indices
    return (1 - sum(common >> bit & 1 for bit in range(8)) % 2 * 2).to(like.dtype)


class TestHadamard(TestBase):
    op = HadamardTransformFwdOp
    PARAMS: ClassVar = [
        {"L": (rows,), "N": 2**bits, "T": dtype, "scale": 0.25}
        for bits in range(16)
        for rows, dtype in [(3, torch.float32), (2**15 // 2**bits + 1, torch.bfloat16)]
    ]

    def ref_program(self, x, *, scale):
        inner = min(x.shape[-1], 128)
        blocks = x.double().unflatten(-1, (-1, inner))
        return (
            (matrix(blocks.shape[-2], blocks) @ blocks @ matrix(inner, blocks) * scale)
            .flatten(-2)
            .to(x.dtype)
        )


@pytest.mark.parametrize("width", [0, 3, 12, 65536])
def test_another_width_is_refused(width):
    with pytest.raises(ValueError, match="HadamardTransformFwdOp"):
        hadamard_transform(torch.ones(2, width))


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck("""
import torch
from tileops.transform import hadamard_transform
for width in (1, 2, 128, 32768):
    hadamard_transform(torch.randn(3, width).bfloat16().cuda())
torch.cuda.synchronize()
""")
