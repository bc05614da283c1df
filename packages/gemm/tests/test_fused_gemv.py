"""The fused GEMVs, against float64 arithmetic on weights whose formats are spelt out here."""

import pytest
import torch
from torch.nn import functional

from tileops import gemm
from tileops.testing.sanitizer import memcheck

FP8 = torch.float8_e4m3fn
EPS = 0.25


def as_stored(kind, n, k, dtype):
    """Return a layer's tensors but the bias, and the matrix that they stand for."""
    if kind == "half":
        weight = (torch.randn(n, k) * k**-0.5).to(dtype)
        return (weight,), weight.double()
    if kind in ("row", "block"):
        weight = torch.randn(n, k).to(FP8)
        scale = (torch.rand((n, 1) if kind == "row" else (-(-n // 128), k // 128)) + 0.5) * k**-0.5
        spread = scale if kind == "row" else torch.kron(scale, torch.ones(128, 128))[:n]
        return (weight, scale), weight.double() * spread
    values = torch.randint(0, 16, (k, n))
    zeros = torch.randint(1, 16, (k // kind, n))
    scales = ((torch.rand(k // kind, n) + 0.5) * k**-0.5 / 6).to(dtype)
    shifts = 4 * torch.arange(8)
    qweight = (values.view(-1, 8, n) << shifts[:, None]).sum(1).int()
    qzeros = (zeros.view(len(zeros), -1, 8) - 1 << shifts).sum(2).int()
    matrix = (values - zeros.repeat_interleave(kind, 0)) * scales.double().repeat_interleave(kind, 0)
    return gemm.repack_int4(qweight, scales, qzeros, layout="gptq", dtype=dtype), matrix.T


def as_multiplied(kind, x, inverse_rms, dtype):
    """Return the float32 input ``x * inverse_rms`` after its rounding."""
    if kind not in ("row", "block"):
        return (x * inverse_rms).to(dtype).double()
    groups = x.split(128 if kind == "block" else x.shape[1], 1)
    scales = [group.abs().max() * (1 / 448) for group in groups]
    rounded = [(group / scale).to(FP8).double() * scale for group, scale in zip(groups, scales, strict=True)]
    return torch.cat(rounded, 1) * inverse_rms


def call(kind, x, layers, **fused):
    if kind in ("row", "block"):
        return gemm.fused_gemv_fp8(x, *layers[0], per=kind, **fused)
    return (gemm.fused_gemv if kind == "half" else gemm.fused_gemv_int4)(x, *layers, **fused)


def assert_close(y, expected):
    """The CPU's references round each layer's output too, before a gate multiplies two."""
    steps = 1 if y.is_cuda else 3
    bound = steps * torch.finfo(y.dtype).eps * (expected.abs() + expected.abs().mean())
    assert y.shape == expected.shape
    assert ((y.cpu() - expected).abs() <= bound).all()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("half", (80, 48, 32)), ("row", (288,)), ("block", (288,)), (32, (80, 48, 32))],
    ids=str,
)
def test_with_everything_fused(kind, sizes, device):
    k = 1152
    dtype = torch.float16
    x, x_residual, norm_weight = torch.randn(3, 1, k).to(dtype)
    residual = torch.randn(1, sum(sizes) // 2).to(dtype)
    stored, matrices = zip(*(as_stored(kind, n, k, dtype) for n in sizes), strict=True)
    biases = [torch.randn(n).to(dtype) for n in sizes]
    y, summed = call(
        kind,
        x.to(device),
        [[one.to(device) for one in (*tensors, bias)] for tensors, bias in zip(stored, biases, strict=True)],
        norm_weight=norm_weight[0].to(device),
        x_residual=x_residual.to(device),
        residual=residual.to(device),
        activation="gelu_tanh",
        eps=EPS,
        unit_offset=True,
    )
    total = (x + x_residual).float()
    inverse_rms = (total.square().mean() + EPS) ** -0.5
    inputs = as_multiplied(kind, total * (1 + norm_weight.float()), inverse_rms, dtype)
    gate, up = (inputs @ torch.cat(matrices).T + torch.cat(biases)).chunk(2, 1)
    assert torch.equal(summed.cpu(), x + x_residual)
    assert_close(y, functional.gelu(gate, approximate="tanh") * up + residual)


@pytest.mark.parametrize(
    ("kind", "n", "k"),
    [("half", 16, 64), ("row", 48, 32768), ("block", 9008, 384), (64, 16, 128), (384, 40016, 384)],
)
def test_the_product_alone_from_one_tile_to_several_waves(kind, n, k, device):
    x = torch.randn(1, k).bfloat16()
    stored, matrix = as_stored(kind, n, k, x.dtype)
    y, summed = call(kind, x.to(device), [[*(one.to(device) for one in stored), None]])
    assert summed is None
    assert_close(y, as_multiplied(kind, x.float(), 1, x.dtype) @ matrix.T)


SOURCE = """
import torch
from tileops import gemm
new = lambda *shape, dtype=torch.float16: torch.ones(shape).to(dtype).cuda()
k = 1152
fused = dict(norm_weight=new(k), x_residual=new(1, k), residual=new(1, 80))
fused |= dict(activation="gelu_tanh", unit_offset=True)
gemm.fused_gemv(new(1, k), *((new(n, k), new(n)) for n in (80, 48, 32)), **fused)
for per, scales in ("row", (160, 1)), ("block", (2, 9)):
    weight = new(160, k, dtype=torch.float8_e4m3fn)
    gemm.fused_gemv_fp8(new(1, k), weight, new(*scales, dtype=torch.float32), new(160), per=per, **fused)
layers = [(new(-(-n // 64), 18, 512, dtype=torch.int32), new(36, n, 2), new(n)) for n in (80, 48, 32)]
gemm.fused_gemv_int4(new(1, k), *layers, **fused)
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck(SOURCE)
