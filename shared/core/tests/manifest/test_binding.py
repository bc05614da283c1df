"""The binding function: against torch's own shapes, as a round trip, and on symbolic sizes."""

import math
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from tileops.manifest import TensorMeta, bind, check_params, instantiate, load_specs, parse_specs

SPECS = load_specs(Path(__file__).parent)
DISTANCE, NORM, GATE = SPECS["DistanceFwdOp"], SPECS["NormFwdOp"], SPECS["GateFwdOp"]
ADD, SUM, PAGED = SPECS["AddFwdOp"], SPECS["SumFwdOp"], SPECS["PagedFwdOp"]

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
sizes = st.integers(0, 4) | st.integers(0, 2**33)
small_shapes = st.lists(st.integers(0, 3), max_size=4).map(tuple)
halves = st.sampled_from([torch.float16, torch.bfloat16])


def half(*shape):
    return TensorMeta(shape, torch.float16)


def paged_inputs(**changed):
    return {**PAGED.workloads[0].binding().inputs, **changed}


@seeded
@given(sizes, sizes, sizes, st.booleans(), st.booleans(), halves)
def test_round_trip_through_a_shape_type(p, c, d, x_by_column, means_by_row, dtype):
    params = {"x_by_column": x_by_column, "means_by_row": means_by_row}
    indices = {"P": p, "C": c, "D": d, "T": dtype}
    x = TensorMeta((d, p) if x_by_column else (p, d), dtype)
    means = TensorMeta((c, d) if means_by_row else (d, c), dtype)
    call = bind(DISTANCE, params, {"x": x, "means": means})
    assert call == instantiate(DISTANCE, params, indices)
    assert (call.indices, call.outputs) == (indices, {"dist": ((p, c), dtype)})
    assert (call.flops(), call.bytes()) == (3 * p * c * d, 2 * (p * d + c * d + p * c))


def agrees_with_torch(spec, params, inputs, oracle):
    try:
        expected = oracle()
    except (RuntimeError, IndexError):
        with pytest.raises(ValueError, match=spec.name):
            bind(spec, params, inputs)
    else:
        assert next(iter(bind(spec, params, inputs).outputs.values())) == (expected.shape, expected.dtype)


@seeded
@given(*[st.lists(st.integers(0, 2), min_size=1, max_size=2)] * 2, st.booleans(), st.booleans())
def test_the_distance_admits_what_torch_cdist_does(x_shape, means_shape, x_by_column, means_by_row):
    x, means = torch.ones(x_shape), torch.ones(means_shape)
    agrees_with_torch(
        DISTANCE,
        {"x_by_column": x_by_column, "means_by_row": means_by_row},
        {"x": x.half(), "means": means.half()},
        lambda: torch.cdist(x.t() if x_by_column else x, means if means_by_row else means.t()).half(),
    )


@seeded
@given(small_shapes, small_shapes, st.sampled_from(ADD.dtype_cases()))
def test_broadcasting_and_promotion_follow_torch(a_shape, b_shape, dtypes):
    a, b = torch.ones(a_shape, dtype=dtypes["T"]), torch.ones(b_shape, dtype=dtypes["U"])
    agrees_with_torch(ADD, {}, {"a": a, "b": b}, lambda: (a + b).to(torch.promote_types(a.dtype, b.dtype)))


@seeded
@given(small_shapes, st.none() | st.integers(-5, 4) | st.lists(st.integers(-3, 2), max_size=3), st.booleans())
def test_reduction_follows_torch(shape, dim, keepdim):
    x = torch.ones(shape)
    params = check_params(SUM, {"dim": dim, "keepdim": keepdim})
    agrees_with_torch(SUM, params, {"x": x}, lambda: x.sum(dim, keepdim))


@seeded
@given(small_shapes, sizes)
def test_a_computed_size_gives_its_index(batch, width):
    if width % 2:
        with pytest.raises(ValueError, match=r"'x' must have shape \[\*B, 2 \* N\], got"):
            bind(GATE, {}, {"x": half(*batch, width)})
    else:
        call = bind(GATE, {}, {"x": half(*batch, width)})
        assert call.outputs["y"] == half(*batch, width // 2)
        assert call.flops() == 5 * math.prod(batch) * width // 2


@seeded
@given(
    small_shapes, small_shapes, st.sampled_from(NORM.dtype_cases()), st.booleans(), st.booleans(), st.data()
)
def test_norm_round_trip_and_any_wrong_size_is_refused(batch, tail, dtypes, weighted, keep, data):
    params = check_params(NORM, {"normalized_shape": tail, "keep_stats": keep})
    call = instantiate(NORM, params, {"B": batch, **dtypes}, ["weight"] * weighted)
    assert call.inputs == {
        "x": (batch + tail, dtypes["T"]),
        "weight": (tail, dtypes["W"]) if weighted else None,
    }
    assert call.outputs == {"y": call.inputs["x"], "rstd": (batch, torch.float32) if keep else None}
    assert bind(NORM, params, call.inputs) == call
    if tail:
        name = data.draw(st.sampled_from(["x", "weight"][: 1 + weighted]))
        shape = list(call.inputs[name].shape)
        shape[data.draw(st.integers(-len(tail), -1))] += 1
        with pytest.raises(ValueError, match=f"NormFwdOp: argument '{name}'"):
            bind(NORM, params, {**call.inputs, name: TensorMeta(tuple(shape), call.inputs[name].dtype)})


@pytest.mark.parametrize(
    ("means", "error", "message"),
    [
        (half(5, 9), ValueError, "must have shape [C, D] with D = 8 (from 'x'), got (5, 9)"),
        (half(8), ValueError, "must have rank 2, as [C, D], got rank 1: (8,)"),
        (half(1, 5, 8), ValueError, "must have rank 2, as [C, D], got rank 3: (1, 5, 8)"),
        (torch.ones(5, 8), TypeError, "must have dtype float16 (from 'x'), got float32"),
        ([[1.0]], TypeError, "must be a tensor, got list"),
        (None, TypeError, "must be a tensor, got None"),
    ],
)
def test_an_error_names_op_argument_expected_and_actual(means, error, message):
    with pytest.raises(error) as caught:
        bind(DISTANCE, {}, {"x": half(3, 8), "means": means})
    assert str(caught.value) == f"DistanceFwdOp: argument 'means' {message}"


@pytest.mark.parametrize(
    ("params", "changed", "error", "message"),
    [
        ({}, {"q": torch.ones(1, 8, 16)}, TypeError, "'q' must have dtype float16 or bfloat16, got float32"),
        ({}, {"table": half(3, 4)}, TypeError, "'table' must have dtype int32, got float16"),
        ({}, {"offsets": torch.ones(9).int()}, ValueError, "[B + 1] with B = 3 (from 'table'), got (9,)"),
        ({}, {"cache": half(20, 3, 16)}, ValueError, "`H % G == 0` does not hold with G = 3, H = 8; 'q' has"),
        ({}, {"cache": half(20, 0, 16)}, ValueError, "`H % G == 0` fails with G = 0"),
        ({}, {"caps": torch.ones(3)}, ValueError, "'caps' has shape (3,)"),
        ({}, {"cap": torch.ones(1)}, TypeError, "did you mean 'caps'"),
        ({"capped": True}, {}, TypeError, "'caps' must be a tensor unless `not capped`"),
    ],
)
def test_refusals(params, changed, error, message):
    with pytest.raises(error) as caught:
        bind(PAGED, params, paged_inputs(**changed))
    assert message in str(caught.value)


def test_conditions_and_indices_that_only_a_workload_gives():
    plain = bind(PAGED, {}, paged_inputs())
    full = bind(PAGED, {"append": True}, paged_inputs(caps=torch.ones(8)))
    assert (plain.mutated, plain.outputs["used"]) == ((), None)
    assert (full.mutated, full.outputs["used"]) == (("cache",), ((8,), torch.float32))
    assert plain.bytes() == 2 * 16 * 8 * 16 * 2
    assert PAGED.workloads[0].binding().flops() == 4 * 8 * 16 * (9 + 9 + 100)
    with pytest.raises(ValueError, match="needs lens"):
        plain.flops()


def test_sizes_solved_in_turn_and_a_match_on_several_values():
    spec = parse_specs("""
        PackFwdOp:
          family: demo
          status: spec-only
          signature:
            forall: {H: Dim, D: Dim}
            params: {mode: {type: str, default: flat}}
            types:
              Out:
                params: {m: Str, X: Dim}
                match: m
                cases: [{when: flat, is: "[X]"}, {when: "no", is: "[]"}]
            inputs:
              x: {dtype: float16, shape: "[3 * H * D]", mutated: true}
              ends: {dtype: float16, shape: "[H + 1]"}
            outputs:
              y: {dtype: float16, shape: "Out[mode, H * D]"}
    """)["PackFwdOp"]
    inputs = {"x": half(60), "ends": half(5)}
    call = bind(spec, {}, inputs)
    assert (call.indices, call.outputs["y"], call.bytes()) == ({"H": 4, "D": 5}, half(20), 2 * (120 + 5 + 20))
    assert bind(spec, {"mode": "no"}, inputs).outputs["y"] == half()
    with pytest.raises(ValueError, match="`mode` must be one of 'flat', 'no', got 'other'"):
        bind(spec, {"mode": "other"}, inputs)
    with pytest.raises(ValueError, match=r"'ends' must have shape \[H \+ 1\], got \(0,\)"):
        bind(spec, {}, {**inputs, "ends": half(0)})


def test_params():
    checked = check_params(NORM, {"eps": 1, "normalized_shape": torch.Size([4])})
    assert repr(checked) == "{'normalized_shape': (4,), 'eps': 1.0, 'keep_stats': False}"
    for spec, values, error, message in [
        (NORM, {}, TypeError, "'normalized_shape' .* is required"),
        (NORM, {"normalized_shape": True}, TypeError, "must be int"),
        (NORM, {"normalized_shape": [1.5]}, TypeError, "must be int"),
        (NORM, {"normalized_shape": 1, "eps": math.nan}, ValueError, "got nan"),
        (DISTANCE, {"x_by_column": 1}, TypeError, r"'x_by_column' must be bool, got 1 \(int\)"),
        (DISTANCE, {"x_bycolumn": True}, TypeError, "did you mean 'x_by_column'"),
        (GATE, {"activation": "relu"}, ValueError, "'silu', 'gelu'"),
        (GATE, {"out_dtype": "float32"}, TypeError, "must be dtype"),
    ]:
        with pytest.raises(error, match=message):
            check_params(spec, values)


def test_instantiate_refuses_with_value_errors():
    good = {"B": (2,), "T": torch.float16, "W": torch.float16}
    for indices, some, message in [
        (
            {**good, "W": torch.bfloat16},
            ["weight"],
            r"dtypes of 'x', 'weight' must be \(float16, float16\) or",
        ),
        ({**good, "T": torch.int8}, [], "index T must be float16 or"),
        ({**good, "B": 2}, [], "index B must be a list"),
        ({**good, "C": 2}, [], "no index 'C'"),
        ({"T": torch.float16}, [], "needs B"),
        (good, ["x"], "no optional input 'x'"),
    ]:
        with pytest.raises(ValueError, match=message):
            instantiate(NORM, {"normalized_shape": 4}, indices, some)


@pytest.mark.parametrize(
    ("spec", "params", "shapes", "output"),
    [
        (DISTANCE, {}, {"x": (3, 8), "means": (5, 8)}, (3, 5)),
        (GATE, {}, {"x": (3, 5, 8)}, (3, 5, 4)),
        (ADD, {}, {"a": (3, 1, 8), "b": (5, 8)}, (3, 5, 8)),
    ],
)
def test_symbolic_sizes_are_not_specialised(spec, params, shapes, output):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    inputs = {
        name: mode.from_tensor(
            torch.empty(shape).half(),
            symbolic_context=StatelessSymbolicContext([DimDynamic.DYNAMIC] * len(shape)),
        )
        for name, shape in shapes.items()
    }
    call = bind(spec, params, inputs)
    (result,) = call.outputs.values()
    assert all(size.node.expr.free_symbols for size in (*result.shape, call.flops(), call.bytes()))
    assert tuple(size.node.hint for size in result.shape) == output
    assert not any(value.is_number for value in mode.shape_env.replacements.values())


def test_sizes_that_depend_on_data_are_asserted_at_run_time():
    env = ShapeEnv()
    m, k1, k2 = (env.create_unbacked_symint() for _ in range(3))
    assert bind(DISTANCE, {}, {"x": half(m, k1), "means": half(5, k2)}).outputs["dist"].shape[0] is m
    assert any(env.deferred_runtime_asserts.values())
