"""The tests that follow from the specs."""

from tileops.testing import contract_tests

TestContracts = contract_tests(
    "sequence_modeling",
    lengths=("L", "B", "S"),
    at_most={"B": 2},
    scratch={"MHCPreBwdOp": 40 * 2**20, "EngramGateConvBwdOp": 160 * 2**20},
    # Each op builds up to five programs, and the references unroll into large graphs.
    nightly=(r"-sm80\]", r"(compile\w+|opcheck)\[(Engram|MHCPre)\w+-cpu\]"),
)
