"""The tests that follow from the specs."""

from tileops.testing import contract_tests

TestContracts = contract_tests(
    "mamba",
    lengths=("B", "Batch", "S"),
    at_most={"G": 3, "R": 3, "Q": 9, "Rows": 2},
    scratch={"SelectiveScanBwdOp": 192 * 2**20, "Mamba2FwdOp": 340 * 2**20, "Mamba2BwdOp": 2500 * 2**20},
    spreading=dict.fromkeys(
        ("Mamba2FwdOp", "Mamba2BwdOp"), "A chunk's GEMMs multiply each of its tokens by the mask's zeros."
    ),
)
