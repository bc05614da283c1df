"""The family against cuFFT, through torch.fft."""

from functools import partial

import pytest
import torch

from tileops import bench, fft

CASES = [
    *bench.cases(fft.FFTC2CFwdOp),
    *bench.cases(fft.FFTR2CFwdOp),
    *bench.cases(fft.FFTR2CBwdOp),
    *bench.cases(fft.FFTC2RBwdOp),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_fft(case):
    bench.Runner(case.op_type(**case.arguments), case).compare({"cuFFT": case.reference})


def check_but_for_the_edges(theirs, ours):
    """The random bins have imaginary parts at the two edges, which cuFFT may not ignore. Those bins add a
    constant and an alternating signal, so samples that lie two apart have the same difference either way."""
    differences = [signal[..., 2:] - signal[..., :-2] for signal in (theirs, ours)]
    torch.testing.assert_close(*differences, rtol=0, atol=1e-4 * float(ours.abs().max()))


@pytest.mark.parametrize("case", bench.cases(fft.FFTC2RFwdOp), ids=str)
def test_irfft(case):
    """The reference clears those parts first, which is not cuFFT's time."""
    peers = {"cuFFT": partial(torch.fft.irfft, **case.arguments)}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, check_peer=check_but_for_the_edges)
