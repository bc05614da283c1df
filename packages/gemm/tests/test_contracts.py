"""The tests that follow from the specs."""

from tileops.testing import contract_tests

DENSE = ("GemmFwdOp", "LinearFwdOp", "LinearActBwdOp", "GatedLinearFwdOp", "QKVLinearFwdOp")

TestContracts = contract_tests(
    "gemm",
    lengths=("M", "L", "B", "W"),
    at_most={"E": 9, "S": 6, "G": 3},
    scratch={**dict.fromkeys(DENSE, 2**20), "BmmFwdOp": 2**23},  # The padded copies of an unaligned case.
)
