"""The tests that follow from the specs: in full for one op of each kernel and count of operands."""

from tileops.testing import contract_tests

TestContracts = contract_tests(
    "elementwise",
    lengths=("L", "rows"),
    axes=dict.fromkeys("SXYZ", ("rows", "columns")),
    in_full=(
        "SiLUAndMulFwdOp",
        "SiLUAndMulBwdOp",
        "GELUAndMulFwdOp",
        "SwiGLUBwdOp",
        "GeluFwdOp",
        "AddFwdOp",
        "WhereFwdOp",
        "DropoutFwdOp",
    ),
)
