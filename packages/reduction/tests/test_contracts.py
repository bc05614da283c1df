"""The tests that follow from the specs: in full for one op of each schedule and kind of state."""

from tileops.testing import contract_tests

IN_FULL = "SoftmaxFwdOp SoftmaxBwdOp LogSumExpFwdOp LogSumExpBwdOp CrossEntropyBwdOp"

TestContracts = contract_tests(
    "reduction",
    lengths=("L", "outer"),
    axes={"S": ("outer", "middle", "inner")},
    in_full=(
        *IN_FULL.split(),
        "CrossEntropyFwdOp",
        "CrossEntropyTotalsFwdOp",
        "SumFwdOp",
        "ArgmaxFwdOp",
        "VarMeanFwdOp",
        "CumsumFwdOp",
        "CumprodBwdOp",
        "NLLLossFwdOp",
    ),
)
