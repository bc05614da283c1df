"""The tests that follow from the specs: in full for one op of each kernel."""

from tileops.testing import contract_tests

TestContracts = contract_tests(
    "sampling",
    lengths=("L", "B", "N", "R"),
    at_most={"N": 5},
    in_full=(
        "ApplyPenaltiesFwdOp",
        "TopKTopPMaskFwdOp",
        "SamplingFromLogitsFwdOp",
        "SamplingFromProbsFwdOp",
        "ChainSpeculativeSamplingFwdOp",
    ),
)
