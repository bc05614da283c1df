"""Engram against torch.compile."""

import pytest

from tileops import bench, sequence_modeling

CASES = [
    *bench.cases(sequence_modeling.EngramGateConvFwdOp),
    *bench.cases(sequence_modeling.EngramGateConvBwdOp),
    *bench.cases(sequence_modeling.EngramGateConvUpdateFwdOp),
    *bench.cases(sequence_modeling.EngramDecodeFwdOp),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_engram(case):
    op = case.op_type(**case.arguments)
    bench.Runner(op, case).compare({"torch": case.reference, "torch.compile": case.compiled()})
