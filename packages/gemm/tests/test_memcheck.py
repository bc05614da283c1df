"""Each kernel under compute-sanitizer, on a case that sticks out of its tiles on every side."""

import pytest

from tileops.testing.sanitizer import memcheck

SOURCE = """
import sys, torch
from tileops.core import dispatch
from tileops.gemm import LinearFwdOp
key, (m, n, k) = sys.argv[1], map(int, sys.argv[2:])
op = LinearFwdOp()
with dispatch.prefer(key):
    y = op(*(torch.ones(shape, dtype=torch.bfloat16).cuda() for shape in ((m, k), (n, k), (n,), (m, n))))
assert op.last_call.kernels == (key,)
assert y.cpu().eq(torch.tensor(k + 2.0).bfloat16()).all()
"""

PROJECTIONS = """
import torch
from tileops.core import dispatch
from tileops.gemm import GatedLinearFwdOp, QKVLinearFwdOp
def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16).cuda()
gated, qkv = GatedLinearFwdOp("relu"), QKVLinearFwdOp()
for key, m, n in ("gemv", 1, 7), ("gemm_split_k", 19, 67), ("gemm_tma", 265, 200), ("gemm_cp_async", 5, 9):
    x, sizes = ones(m, 520), (2 * n, n, n)
    with dispatch.prefer(key):
        y = gated(x, ones(n, 520), ones(n, 520))
        parts = qkv(x, *(ones(size, 520) for size in sizes), *map(ones, sizes))
    assert set(gated.last_call.kernels) == set(qkv.last_call.kernels) == {key}
    assert y.cpu().eq(torch.tensor(520.0**2).bfloat16()).all()
    assert all(part.cpu().eq(torch.tensor(521.0).bfloat16()).all() for part in parts)
"""

FLOAT32_AND_SMALL = """
import torch
from tileops import gemm
ones = lambda *shape: torch.ones(shape, device="cuda")
for precision in "highest", "high":
    torch.set_float32_matmul_precision(precision)
    for m, n, k in (37, 67, 69), (36, 72, 1028), (2050, 333, 44):
        a, b = ones(m, k).requires_grad_(), ones(k, n).requires_grad_()
        y = gemm.mm(a, b)
        y.backward(ones(m, n))
        assert y.eq(k).all() and a.grad.eq(n).all() and b.grad.eq(m).all()
assert gemm.bmm(ones(600, 37, 40).half(), ones(600, 40, 72).half()).eq(40).all()
"""

QUANTIZED_AND_GROUPED = """
import torch
from tileops import gemm
new = lambda *shape, dtype=torch.float8_e4m3fn: torch.ones(shape).to(dtype).cuda()
scales = lambda *shape: new(*shape, dtype=torch.float32)
words = lambda *shape: new(*shape, dtype=torch.int32)
for m, k in (3, 2176), (137, 256), (100, 4224), (601, 256):
    x, weight, steps = new(m, k), new(200, k), k // 128
    gemm.fp8_linear(x, weight, scales(m, 1), scales(200, 1), new(200, dtype=torch.bfloat16))
    gemm.fp8_linear(x, weight, scales(m, steps), scales(200, steps), per="group")
    gemm.fp8_linear(new(m, k), new(20008, k), scales(m, steps), scales(157, steps), per="block")
    offsets = torch.tensor([0, 1, m - 1]).int().cuda()
    gemm.grouped_fp8_linear(x, new(3, 200, k), offsets, scales(m, steps), scales(3, 2, steps))
    gemm.fp8_linear(x, new(4104, k), scales(m, steps), scales(33, steps), per="block")
    gemm.grouped_gated_fp8_linear(x, new(3, 256, k), offsets, scales(m, steps), scales(3, 2, steps))
    x, weight = (new(*shape, dtype=torch.bfloat16).requires_grad_() for shape in ((m, k), (3, k, 200)))
    gemm.grouped_mm(x, weight, offs=offsets).backward(new(m, 200, dtype=torch.bfloat16))
    stored = words(k // 8, 200), new(steps, 200, dtype=torch.float16), words(steps, 25)
    gemm.int4_linear(x.detach(), *gemm.repack_int4(*stored, layout="gptq", dtype=torch.bfloat16))
torch.cuda.synchronize()
"""

BATCHED_AND_W4A8 = """
import torch
from tileops import gemm
new = lambda *shape, dtype=torch.float8_e4m3fn: torch.ones(shape).to(dtype).cuda()
scales = lambda *shape: new(*shape, dtype=torch.float32)
weight = new(4, 18, 512, dtype=torch.int32), new(9, 200, 2, dtype=torch.bfloat16)
for m in 3, 137, 601:
    gemm.fp8_bmm(new(3, m, 144), new(3, 200, 144).mT, scales(), scales())
    gemm.w4a8_linear(new(m, 1152), *weight, scales(m, 1), scales(200, 1))
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize(
    "case",
    [
        "gemm_tma 137 200 72",
        "gemm_split_k 19 67 1032",
        "gemm_split_k 300 67 72",
        "gemm_long_k 137 67 8200",
        "gemv 1 7 520",
        "gemm_cp_async 65 67 70",
        "gemm_padded 65 67 139",
    ],
)
def test_no_access_is_out_of_bounds(case):
    memcheck(SOURCE, *case.split())


@pytest.mark.gpu
@pytest.mark.full
def test_nor_with_several_weights():
    memcheck(PROJECTIONS)


@pytest.mark.gpu
@pytest.mark.full
def test_nor_in_float32_or_with_small_matrices():
    memcheck(FLOAT32_AND_SMALL)


@pytest.mark.gpu
@pytest.mark.full
def test_nor_with_quantized_operands_or_groups():
    memcheck(QUANTIZED_AND_GROUPED)


@pytest.mark.gpu
@pytest.mark.full
def test_nor_in_a_batch_of_fp8_or_with_w4a8():
    memcheck(BATCHED_AND_W4A8)
