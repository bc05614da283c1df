"""The tests that follow from the specs: in full for enough ops to have each reducer and kind of window."""

from tileops.testing import contract_tests

TestContracts = contract_tests(
    "pool",
    lengths=("W", "S"),
    at_most={"B": 3, "C": 16, "D": 5, "G": 3, "Q": 9, "U": 11, "V": 13},
    in_full=(
        "AvgPool2dFwdOp",
        "MaxPool2dIndicesFwdOp",
        "PoolBwdOp",
        "AdaptiveMaxPool2dFwdOp",
        "MeanPoolingFwdOp",
    ),
)
