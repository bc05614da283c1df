"""The tests that follow from the specs. The whole layers have their edge cases in ``test_layers.py``."""

from tileops.testing import contract_tests

TestContracts = contract_tests(
    "moe",
    lengths=("M", "R"),
    at_most={"K": 6, "E": 5, "P": 5, "Q": 5, "G": 2, "D": 2},
    in_full=(
        "FusedTopKFwdOp",
        "FusedTopKBwdOp",
        "MoEPermuteFwdOp",
        "MoECombineFwdOp",
        "MoEActivationFwdOp",
        "MoEActivationBwdOp",
        "MoEReorderFwdOp",
        "MoEGemvFwdOp",
    ),
)
