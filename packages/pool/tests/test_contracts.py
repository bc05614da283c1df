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
    # Sixteen ops take minutes over these. The other files vary each param, and count programs.
    nightly=("params_change_the_output", "gradients_of_a_variant"),
)
