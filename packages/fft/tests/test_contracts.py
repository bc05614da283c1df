"""The tests that follow from the specs. The backward ops differ from the forward ones by two factors."""

from tileops.testing import contract_tests

IN_FULL = ("FFTC2CFwdOp", "FFTR2CFwdOp", "FFTC2RFwdOp")

TestContracts = contract_tests(
    "fft",
    in_full=IN_FULL,
    scratch=dict.fromkeys(IN_FULL, 512 * 2**20),
    spreading={
        "FFTR2CFwdOp": "Which bins an infinity leaves infinite, and which NaN, depends on the factors."
    },
)
