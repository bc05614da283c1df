"""The functions against the DFT's definition and NumPy's FFT, on the CPU and on a GPU."""

import math

import numpy as np
import pytest
import torch

from tileops import fft
from tileops.core import accuracy, building_for, stated_facts
from tileops.core.program import dry_launches
from tileops.fft.kernels import passes

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def draw(name, rows, n, dtype=torch.float32):
    shape = rows, n // 2 + 1 if name == "irfft" else n
    dtype = dtype if name == "rfft" else dtype.to_complex()
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def assert_near(actual, expected):
    """The worst element is within 16 steps of the dtype at the mean size, at every length."""
    error = (actual.detach().cpu() - expected).abs().max() / expected.abs().square().mean().sqrt()
    assert actual.shape == expected.shape
    assert error < 16 * torch.finfo(actual.dtype).eps


def check(name, n, dtype, device, rows=3):
    x = draw(name, rows, n, dtype)
    truth = getattr(np.fft, name)(x.numpy().astype(np.longdouble if name == "rfft" else np.clongdouble), n)
    result = getattr(fft, name)(x.to(device), n)
    assert result.dtype == (dtype if name == "irfft" else dtype.to_complex())
    assert_near(result, torch.from_numpy(truth.astype(np.float64 if name == "irfft" else np.complex128)))


ONE_PASS = [1, 2, 8, 64, 512, 4096, 16384, 3, 400, 1001, 3125]
SEVERAL_PASSES = [2**15, 2**19, 6000]
BLUESTEIN = [17, 1009, 8209]
REAL = [1, 2, 6, 15, 400, 1024, 2**15, 2**16, 6075, 34, 101]


@DEVICES
@pytest.mark.parametrize("n", [*ONE_PASS, *SEVERAL_PASSES, *BLUESTEIN])
def test_fft(n, device):
    check("fft", n, torch.float32, device)


@DEVICES
@pytest.mark.parametrize("n", [400, 2**15, 17])
def test_ifft(n, device):
    check("ifft", n, torch.float32, device)


@DEVICES
@pytest.mark.parametrize("n", REAL)
@pytest.mark.parametrize("name", ["rfft", "irfft"])
def test_real(name, n, device):
    check(name, n, torch.float32, device)


@DEVICES
@pytest.mark.parametrize(("name", "n"), [("fft", 8192), ("ifft", 2**14), ("rfft", 400), ("irfft", 34)])
def test_double_precision(name, n, device):
    check(name, n, torch.float64, device)


@pytest.mark.gpu
@pytest.mark.parametrize("n", [2**21, pytest.param(2**25, marks=pytest.mark.nightly)])
def test_three_passes(n):
    check("fft", n, torch.float32, "cuda", rows=1)


@pytest.mark.gpu
@pytest.mark.nightly
@pytest.mark.parametrize("n", [2**28, 2**28 - 1])
def test_an_impulse_at_the_longest_lengths(n):
    x = torch.zeros(n, dtype=torch.complex64, device="cuda")
    x[n - 12345] = 1
    bins = torch.arange(0, n, 4099)
    assert_near(fft.fft(x)[bins], torch.exp(2j * math.pi * (bins * 12345 % n).double() / n))


@pytest.mark.gpu
@pytest.mark.parametrize("n", [2**15, 1009])
def test_rows_that_do_not_fit_the_scratch_at_once(n, monkeypatch):
    monkeypatch.setattr(passes, "_SCRATCH_BYTES", 2 * 8 * max(n, 2048))
    check("fft", n, torch.float32, "cuda", rows=5)


def by_definition(name, x, n, norm):
    """As a matrix product, which autograd differentiates."""
    inverse = name.startswith("i")
    index = torch.arange(n)
    matrix = torch.exp((2j if inverse else -2j) * math.pi * (index[:, None] * index % n).double() / n)
    points = x.to(torch.complex128)
    if name == "irfft":
        points = torch.cat([points, points[:, 1 : (n + 1) // 2].flip(1).conj()], 1)
    y = points @ matrix / {"ortho": math.sqrt(n), "backward" if inverse else "forward": n}.get(norm, 1)
    return {"rfft": y[:, : n // 2 + 1], "irfft": y.real}.get(name, y)


@DEVICES
@pytest.mark.parametrize(("n", "norm"), [(12, "backward"), (9, "ortho"), (38, "forward")])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_norms_and_gradients(name, n, norm, device):
    x = draw(name, 5, n)
    given = x.to(device, copy=True).requires_grad_()
    wide = x.to(torch.promote_types(x.dtype, torch.float64)).requires_grad_()
    y = getattr(fft, name)(given, n, norm=norm)
    truth = by_definition(name, wide, n, norm)
    grad = torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(1))
    assert_near(y, truth)
    assert_near(*torch.autograd.grad(y, given, grad.to(device)), *torch.autograd.grad(truth, wide, grad))


@pytest.mark.gpu
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(("name", "n"), [("fft", 64), ("fft", 17), ("rfft", 400), ("irfft", 400)])
def test_a_value_that_is_not_finite_spoils_its_row_and_no_other(name, n, value):
    function, x = getattr(fft, name), draw(name, 5, n).cuda()
    clean = function(x, n)
    x[2, 0] = value
    spoilt = function(x, n)
    assert not spoilt[2].isfinite().any()
    assert spoilt[[0, 1, 3, 4]].equal(clean[[0, 1, 3, 4]])


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
@pytest.mark.parametrize(("n", "dim"), [(None, -1), (None, 0), (4, 1), (11, -2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_arguments_are_torchs(name, n, dim, dtype):
    x = (9 * torch.randn(5, 7, 6, generator=torch.Generator().manual_seed(0))).to(dtype)
    theirs = getattr(torch.fft, name)
    accuracy.expect(lambda x: theirs(x, n, dim), [x]).check(getattr(fft, name)(x, n, dim))


def test_the_functions_compile_whole():
    def convolve(x, h):
        return fft.irfft(fft.rfft(x, 32) * fft.rfft(h, 32), 32) + fft.ifft(fft.fft(x, 32)).real

    x, h = draw("rfft", 2, 16)
    torch.testing.assert_close(
        torch.compile(convolve, fullgraph=True, backend="aot_eager")(x, h), convolve(x, h)
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: fft.fft(torch.empty(2**28 + 1, dtype=torch.complex64, device="meta")),
            ValueError,
            r"2 \*\* 28",
        ),
        (lambda: fft.rfft(torch.zeros(4), n=2**28 + 1), ValueError, r"2\*\*28"),
        (lambda: fft.fft(torch.zeros(4), n=0), ValueError, "n must be from 1"),
        (lambda: fft.fft(torch.zeros(3, 0)), ValueError, "0 < N"),
        (lambda: fft.irfft(torch.zeros(3, 1)), ValueError, "0 < N"),
        (lambda: fft.fft(torch.zeros(())), ValueError, "scalar"),
        (lambda: fft.fft(torch.zeros(4), norm="none"), ValueError, "norm"),
        (lambda: fft.fft(torch.zeros(4).bfloat16()), TypeError, "got bfloat16"),
        (lambda: fft.rfft(torch.zeros(4) * 1j), TypeError, "got complex64"),
        (lambda: fft.FFTC2RFwdOp(8)(torch.zeros(4) * 1j), ValueError, "K == N // 2"),
    ],
)
def test_a_bad_call_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("n", "arch", "count"), [(2**14, 90, 1), (2**14, 89, 2), (2**20, 90, 2), (2**28, 90, 3), (400, 90, 1)]
)
def test_trips_to_memory(n, arch, count):
    with building_for(stated_facts(arch), compile=False), dry_launches() as log:
        fft.fft(torch.empty(n, dtype=torch.complex64, device="meta"))
    assert len(log) == count
