"""No expression or spec can take much memory or time, and plain arithmetic does not pay for that."""

import pytest
import torch

from tileops.manifest import SpecError, TensorMeta, bind, check_contents, limits, make_inputs, parse_specs

SPEC = """
CopyFwdOp:
  family: demo
  status: spec-only
  signature:
    forall: {M: Dim, N: Dim}
    params:
      count: {type: int, default: 3}
      text: {type: str, default: "%%999999999999d"}
    let: {long: "repeat(0, 2 ** 20)", huge: 2 ** 1000, value: "%s"}
    inputs:
      x: {dtype: int32, shape: "[M, N]", %s}
    outputs:
      y: {dtype: int32, shape: "%s"}
  workloads: [%s]
"""
ENV = {"M": 5, "N": 7, "count": 3, "text": "%999999999999d"}
ITEMS, BITS, STEPS = "limit of 1048576 items", r"limit of 2 \*\* 1024", "limit of 8388608 steps"


def spec(value="0", contents="", shape="[M]", rows=""):
    return parse_specs(SPEC % (value, contents, shape, rows))["CopyFwdOp"]


def expression(text):
    return dict(spec(text).lets)["value"]


def nested(body, start, depth):
    """Feed ``body`` its own value as ``v``, ``depth`` times over."""
    for _ in range(depth):
        start = f"[{body} for v in {start}]"
    return start


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("len(range(9) * 2 ** 20)", ITEMS),
        ("2 ** 40 * range(9)", ITEMS),
        ("'ab' * 2 ** 40", ITEMS),
        ("text * 2 ** 40", ITEMS),
        ("range(2 ** 100)", ITEMS),
        ("long + long", ITEMS),
        ("[*long, 1]", ITEMS),
        ("prefix_sum(long)", ITEMS),
        ("prod([[1], 2 ** 20, 2 ** 20])", ITEMS),
        ("repeat(range(2 ** 10), 2 ** 10)", ITEMS),
        ("[row for row in [range(2 ** 11)] * 2][0] * 2 ** 10", ITEMS),
        ("[[row for i in row] for row in [range(2 ** 11)]]", ITEMS),
        (nested("[v, v, v, v, v, v, v, v]", "[0]", 12), ITEMS),
        (nested("v + v + v + v", "['a']", 20), ITEMS),
        ("repeat(0, long)", "cannot be interpreted as an integer"),
        ("text % 1", "takes numbers"),
        ("huge * huge", BITS),
        ("3 ** 1000", BITS),
        ("(2 ** 100) ** 100", BITS),
        ("2 ** 2 ** 2 ** 2 ** 2 ** 2", BITS),
        ("prod(repeat(2, 2 ** 20))", BITS),
        (nested("v * v", "[M]", 20), BITS),
        ("0x" + "f" * 200 + " * 0x" + "f" * 200, BITS),
        ("sum(sum(i for i in range(2 ** 12)) for j in range(2 ** 12))", STEPS),
        ("[M" + " + M" * 30 + " for i in long]", STEPS),
        ("[[sum(v) for i in range(99)] for v in [long[9:]]]", STEPS),
        ("[[all(v) for i in range(99)] for v in [repeat(1, 2 ** 19)]]", STEPS),
        ("[[len(v[1:]) for i in range(99)] for v in [long[9:]]]", STEPS),
        ("[[1 in v for i in range(99)] for v in [long[9:]]]", STEPS),
        ("[[v == v for i in range(99)] for v in [[long[9:]]]]", STEPS),
        ("len(long)" + " + len(long)" * 9, STEPS),
    ],
    ids=lambda text: text[:40],
)
def test_an_expression_stops_at_a_stated_limit(text, message):
    with pytest.raises(ValueError, match=message):
        expression(text)(ENV)


@pytest.mark.parametrize(
    "text",
    [
        "2 ** 1024 == 2 ** 512 * 2 ** 512",
        "len(range(2) * 2 ** 19) == len(range(2 ** 19) + range(2 ** 19)) == 2 ** 20",
        "[*range(count), M] + count * [N] == [0, 1, 2, 5, 7, 7, 7]",
        "'ab' * count + 'c' == 'abababc' and [1] * -2 == []",
        "prod([count, M, 0.5]) == 7.5 and count % 2 == 1",
        "[i * N for i in range(4) if i in [1, count]] == [7, 21]",
        "len([i % 7 for i in range(2 ** 20)]) == 2 ** 20",
    ],
)
def test_what_is_within_the_limits_has_pythons_value(text):
    assert expression(text)(ENV) is True


def test_arithmetic_on_sizes_calls_nothing():
    function = expression("count * M * N + (M + 1) // 2 - N % 8 >= 4 and M in [1, 2]")._function
    assert function.__code__.co_names == ()


def test_a_size_that_is_no_int_is_only_computed_with():
    class Size:
        __hash__ = None

        def __index__(self):
            raise AssertionError("a size was converted")

        __int__ = __index__
        __add__ = __mul__ = __rmul__ = __mod__ = __pow__ = __eq__ = lambda self, other: self

    size = Size()
    env = {"M": size, "N": size, "count": size, "text": size}
    assert expression("(text * M + text) % count ** 2 == prod([N, count])")(env) is size


def test_each_entry_has_the_steps_of_one_evaluation(monkeypatch):
    call = spec(contents='requires: ["entry not in x[0][:at[1]]"]', rows="{M: 1, N: 200}")
    monkeypatch.setattr(limits._budget, "evaluation", 0)
    check_contents(call.workloads[0].binding(), {"x": torch.arange(200)[None]})
    assert limits.MAX_STEPS - limits._budget.evaluation == 2 * 199


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rows": "{M: 2 ** 63, N: 1}"}, "M is past the limit"),
        ({"rows": "{M: " + "9" * 900 + ", N: 1}"}, "M is past the limit"),
        ({"rows": "{M: 2 ** 40, N: 2 ** 40}"}, "'x' cannot have the shape"),
        ({"rows": "{M: 1, N: 1}", "shape": "[*repeat(1, 999), *repeat(1, 999)]"}, "limit of 1024 axes"),
        (
            {"rows": ", ".join(f"{{M: {m}, N: 'len([0] * 2 ** 20)'}}" for m in range(99))},
            "limit of 16777216 steps",
        ),
    ],
)
def test_a_spec_stops_at_a_stated_limit(changes, message):
    with pytest.raises(SpecError, match=rf"<string>:\d+: .*{message}"):
        spec(**changes)


@pytest.mark.parametrize(("rules", "rows"), [(2000, 0), (100, 500)])
def test_rules_count_when_they_are_compiled_and_in_each_row(monkeypatch, rules, rows):
    monkeypatch.setattr(limits, "MAX_LOAD_STEPS", 100_000)
    text = SPEC.replace("    inputs:", f"    shape_rules: [{'M >= 0, ' * rules}]\n    inputs:")
    with pytest.raises(SpecError, match="limit of 100000 steps"):
        parse_specs(text % ("0", "", "[M]", ", ".join(f"{{M: {m}, N: 1}}" for m in range(rows))))


def test_a_call_cannot_splice_a_long_shape_or_shuffle_a_wide_range():
    with pytest.raises(ValueError, match="limit of 1024 axes"):
        bind(spec(shape="[*long, *long]"), {}, {"x": TensorMeta((1, 1), torch.int32)})
    wide = spec(contents='values: "distinct(0, 2 ** 31)"', rows="{M: 1, N: 1}")
    with pytest.raises(ValueError, match="limit of 67108864 values"):
        make_inputs(wide.workloads[0].binding(), "cpu")


def test_values_may_take_as_much_as_their_tensor_needs():
    table = '"[[(i + j) * 7919 % max(M, 1) for j in range(N)] for i in range(M)]"'
    call = spec(contents=f"values: {table}", rows="{M: 16, N: 70001}").workloads[0].binding()
    assert make_inputs(call, "cpu")["x"][15, 70000] == 70015 * 7919 % 16
    wasteful = spec(contents='values: "len(range(2 ** 21))"', rows="{M: 2, N: 5}")
    with pytest.raises(ValueError, match="limit of 1048596 items"):
        make_inputs(wasteful.workloads[0].binding(), "cpu")
