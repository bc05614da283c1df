"""The tests that follow from the specs."""

from tileops.testing import contract_tests

TestContracts = contract_tests("linear_attention")
