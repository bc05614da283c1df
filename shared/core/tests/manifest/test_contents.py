"""Filling a call's inputs, and checking their contents."""

from pathlib import Path

import pytest
import torch

from tileops.manifest import bind, check_contents, instantiate, load_specs, make_inputs, parse_specs

SPECS = load_specs(Path(__file__).parent)


def filled(dtype, values=None, shape="[2, 3]"):
    extra = f', values: "{values}"' if values else ""
    tensor = f'{{dtype: {dtype}, shape: "{shape}"{extra}}}'
    spec = parse_specs(f"Op: {{family: demo, status: spec-only, signature: {{inputs: {{x: {tensor}}}}}}}")[
        "Op"
    ]
    return make_inputs(instantiate(spec, {}, {}), "cpu")["x"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_inputs_bind_to_their_workload(device):
    for workload in SPECS["NormFwdOp"].workloads + SPECS["GateFwdOp"].workloads:
        call = workload.binding()
        tensors = make_inputs(call, device)
        assert tensors["x"].device.type == device
        assert bind(call.spec, call.params, tensors) == call


def test_floats_are_seeded_standard_normal():
    call, state = SPECS["GateFwdOp"].workloads[0].binding(), torch.get_rng_state()
    x, again, other = (make_inputs(call, "cpu", seed)["x"].float() for seed in (1, 1, 2))
    assert x.equal(again)
    assert not x.equal(other)
    assert (x.mean().item(), x.std().item()) == pytest.approx((0, 1), abs=0.02)
    assert torch.get_rng_state().equal(state)


def test_values():
    assert filled("int32", "7").tolist() == [[7, 7, 7]] * 2
    assert filled("int64", "range(6)").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert filled("float32", "[0.5, 1, 2]").tolist() == [[0.5, 1, 2]] * 2
    assert sorted(filled("int32", "distinct(4, 10)").flatten().tolist()) == [4, 5, 6, 7, 8, 9]
    assert filled("int8", "randint(-1, 2)", "[200]").unique().tolist() == [-1, 0, 1]
    assert filled("bool", shape="[200]").unique().tolist() == [False, True]
    assert filled("float32", "uniform(2, 3)", "[200]").floor().unique().tolist() == [2]
    assert filled("float8_e4m3fn", shape="[200]").float().std() > 0.5
    assert filled("int32", "randint(0, 0)", "[0]").shape == (0,)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("range(5)", "does not fill"),
        ("distinct(0, 5)", "fewer than the 6"),
        ("randint(3, 3)", "empty range"),
        ("randint(0, 300)", "does not fit int8"),
        ("uniform(0, 1)", "gives floats"),
        ("300", "not all int8"),
        ("0.5", "not all int8"),
    ],
)
def test_values_that_cannot_fill_the_tensor(values, message):
    with pytest.raises(ValueError, match=f"the values of 'x': .*{message}"):
        filled("int8", values)


def test_requires_names_the_bad_entry():
    call = SPECS["PagedFwdOp"].workloads[0].binding()
    tensors = make_inputs(call, "cpu")
    assert tensors["offsets"].tolist() == [0, 3, 6, 16]
    check_contents(call, tensors)
    tensors["table"][2, 1] = 20
    with pytest.raises(ValueError, match=r"PagedFwdOp: table\[2, 1\] = 20 does not meet `0 <= entry < P`"):
        check_contents(call, tensors)
    tensors["offsets"][2] = 1
    with pytest.raises(ValueError, match=r"offsets\[2\] = 1 does not meet"):
        check_contents(call, tensors)
