"""The tests that follow from the specs."""

from tileops import gemm
from tileops.testing import contract_tests

WORKSPACE = 132 * 256 * 128 * 4  # A float32 tile for each SM, where K is cut into slices.
PADDED = 2**20  # The copies of an unaligned case.
# These only call the kernels that other ops test.
BRIEF = {"GatedLinearBwdOp", "QKVLinearBwdOp", "ScaledLinearFwdOp", "LoRALinearFwdOp", "LoRALinearBwdOp"}
BRIEF |= {"LinearLogProbsBwdOp"}  # The gradient contracts of its forward op run it.
LOGITS = 256 * 2**20  # A chunk of them.

TestContracts = contract_tests(
    "gemm",
    lengths=("M", "L", "B", "W"),
    at_most={"E": 9, "S": 6, "G": 3},
    in_full=[name for name in gemm.__all__ if name.endswith("Op") and name not in BRIEF],
    scratch={
        **dict.fromkeys(("GemmFwdOp", "BmmFwdOp", "LinearFwdOp", "LinearActBwdOp"), WORKSPACE),
        **dict.fromkeys(("GatedLinearFwdOp", "QKVLinearFwdOp"), PADDED),
        **dict.fromkeys(("LinearCrossEntropyFwdOp", "LinearLogProbsFwdOp", "LinearLogProbsBwdOp"), LOGITS),
    },
    inert={"LinearCrossEntropyFwdOp.chunk_size": "it changes only how the weight's gradient rounds"},
)
