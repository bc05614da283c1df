"""The tests that follow from the specs."""

from tileops.testing import contract_tests

TestContracts = contract_tests(
    "rope",
    lengths=("B", "S"),
    at_most={"C": 40, "Z": 8},
    nightly=[r"compile_equal_blocks\[(Alibi|Sinusoidal)", r"(alibi|sinusoidal)-sm80"],
)
