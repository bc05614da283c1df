"""What a length costs in compiles and workspace, on whichever axis it lies. This needs no GPU."""

import pytest
import torch

from tileops import reduction
from tileops.core import Program, building_for, dispatch, stated_facts
from tileops.testing.memory import Watch

LENGTHS = [*range(1, 70), *range(70, 300000, 1013)]
OPS = [reduction.SoftmaxFwdOp, reduction.VarFwdOp, reduction.ArgmaxFwdOp, reduction.CumsumFwdOp]


@pytest.mark.parametrize("op_type", OPS)
@pytest.mark.parametrize(("axis", "dim"), [(0, 0), (1, 0), (1, 1)])
def test_a_new_length_compiles_next_to_nothing(op_type, axis, dim, monkeypatch):
    programs = set()
    monkeypatch.setattr(Program, "on", lambda program, _: programs.add(program) or (lambda *_: None))
    with building_for(stated_facts(90), compile=False):
        for length in LENGTHS:
            op_type(dim)(
                torch.empty((length, 64) if axis == 0 else (64, length), dtype=torch.bfloat16, device="meta")
            )
    assert 1 <= len(programs) <= 8


@pytest.mark.parametrize("op_type", OPS)
@pytest.mark.parametrize("dim", [0, 1])
def test_workspace_grows_no_faster_than_the_input(op_type, dim):
    for rows in (16384, 163840):
        x = torch.empty(rows, 4096, device="meta")
        with building_for(stated_facts(90), compile=False), dispatch.eager(), Watch() as watch:
            y = op_type(dim)(x)
        assert watch.allocated - y.nbytes <= x.nbytes / 50
