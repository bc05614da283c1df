"""Reading specs: what people type loads as meant, and a fault is reported at its line."""

import copy
import dataclasses
import pickle
import sys
from pathlib import Path

import pytest
import torch

from tileops.manifest import SpecError, families, family_specs, find_spec, load_specs, parse_specs

HERE = Path(__file__).parent
DISTANCE = (HERE / "distance.yaml").read_text()
EXAMPLES = (HERE / "examples.yaml").read_text()


def test_a_whole_spec():
    spec = load_specs(HERE / "distance.yaml")["DistanceFwdOp"]
    assert (spec.family, spec.status, spec.ref_api) == ("kmeans", "spec-only", "torch.cdist")
    assert [(p.name, p.type, p.default) for p in spec.params] == [
        ("x_by_column", "bool", False),
        ("means_by_row", "bool", True),
    ]
    assert [t.name for t in spec.inputs + spec.outputs] == ["x", "means", "dist"]
    assert [w.id for w in spec.workloads] == ["sentence-codebook-float16", "sentence-codebook-bfloat16"]
    call = spec.workloads[1].binding()
    assert call.inputs == {"x": ((2048, 384), torch.bfloat16), "means": ((2048, 384), torch.bfloat16)}
    assert call.outputs == {"dist": ((2048, 2048), torch.bfloat16)}
    assert call.flops() == 3 * 2048 * 2048 * 384
    assert call.bytes() == 2 * (2 * 2048 * 384 + 2048 * 2048)


def test_scalars_are_read_by_their_declared_type():
    specs = parse_specs(EXAMPLES)
    norm, gate = specs["NormFwdOp"], specs["GateFwdOp"]
    assert [(p.default, p.required, p.kw_only) for p in norm.params] == [
        (None, True, False),
        (1e-6, False, False),
        (False, False, True),
    ]
    assert norm.workloads[2].params == {"normalized_shape": (4, 8), "eps": 1.5e-5, "keep_stats": False}
    assert (norm.backward.op, norm.backward.saves) == ("NormBwdOp", ("x", "weight", "rstd"))
    assert gate.workloads[0].params == {"activation": "silu", "out_dtype": torch.float32}
    assert gate.workloads[0].indices == {"B": (7,), "N": 4096, "T": torch.float16}
    assert [(s.name, s.op) for s in gate.composition] == [("activate", "SiluFwdOp"), ("multiply", "MulFwdOp")]
    assert specs["PagedFwdOp"].workloads[0].indices["lens"] == (3, 3, 10)


@pytest.mark.parametrize("label", ["1e3", "no", "010", "1.10", "2024-01-02"])
def test_a_label_stays_text(label):
    assert (
        parse_specs(DISTANCE.replace("sentence-codebook", label))["DistanceFwdOp"].workloads[0].label == label
    )


@pytest.mark.parametrize(
    "data",
    [
        DISTANCE.encode("utf-8-sig"),
        DISTANCE.encode("utf-16"),
        DISTANCE.replace("\n", "\r\n").encode(),
        DISTANCE.replace("\n", "\r").encode(),
        f"# café\n---\n{DISTANCE}...\n".encode(),
        DISTANCE.replace("false", "No").replace("true", "TRUE").encode(),
        DISTANCE.replace("P: 2048", 'P: "2048"')
        .replace("C: 2048", "C: 02048")
        .replace("384", "3 * 128")
        .encode(),
        DISTANCE.replace("P: 2048, C: 2048", "P: &wide 2_048, C: *wide").encode(),
        DISTANCE.replace("P: 2048, C: 2048", "<<: {P: 2048, C: 1}, C: 2048").encode(),
        DISTANCE.replace('"[P, C]"', "[P, C]").replace("T: float16", "T: torch.float16").encode(),
        DISTANCE.replace('"3 * P * C * D"', "|\n      3 * P\n      * C * D").encode(),
    ],
    ids=["bom", "utf16", "crlf", "cr", "markers", "bools", "numbers", "anchor", "merge", "unquoted", "block"],
)
def test_other_ways_to_write_the_same_spec(tmp_path, data):
    (tmp_path / "spec.yaml").write_bytes(data)
    assert load_specs(tmp_path / "spec.yaml") == parse_specs(DISTANCE)


# Each fault replaces the first text with the second, and must be reported on the line that holds the third.
DISTANCE_FAULTS = [
    ("    outputs:", "    splits: [P, T]\n    outputs:", "splits", "cannot be 'T'"),
    ("    outputs:", "    splits: [{along: D, sums: 2}]\n    outputs:", "splits", "true or false"),
    (
        "    outputs:",
        "    splits: [{along: D, when: axes > 0}]\n    outputs:",
        "splits",
        "did you mean 'axis'",
    ),
    ("status:", "staus:", "staus", "did you mean 'status'"),
    ("spec-only", "spec_only", "spec_only", "did you mean 'spec-only'"),
    ("  family: kmeans\n", "", "DistanceFwdOp", "lacks the key 'family'"),
    ("C: 2048,", "C: 2048, P: 1,", "P: 1", "duplicate key 'P'"),
    ('"[P, C]"', '"[P, c]"', "[P, c]", "did you mean 'C'"),
    ('"[P, C]"', '"P"', '"P"', "a shape is a list"),
    ('"[P, C]"', '"[*P, C]"', "*P", "without the *"),
    ('"[P, C]"', "[*P, C]", "*P", "put the shape in quotes"),
    ('"[P, C]"', '"[P, T]"', "[P, T]", "not a size"),
    ('"[P, C]"', '"[P, C / 2]"', "P: 2048", "whole sizes"),
    ("row, C, D", "row, 8, D", "dist: {", "'dist' cannot be inferred: it uses C"),
    ("row, C, D", "row, C // 2, D", "C // 2", "do not determine"),
    ("Vectors[not", "Vector[not", "Vector[", "did you mean 'Vectors'"),
    ("not means_by_row, C, D", "C, D", "Vectors[C", "takes [planar, Count, Width]"),
    ("not means_by_row, C, D", "D, means_by_row, C", "Vectors[D", "takes a Bool as 'planar'"),
    ('"Vectors[x_by_column, P, D]"', "Vectors[x_by_column, P, D]", "Vectors[x", "put quotes"),
    ('          - {when: true, is: "[Width, Count]"}\n', "", "cases:", "do not cover"),
    ("when: false", "when: true", '"[Count', "already has"),
    ("| bfloat16]", "| bflaot16]", "bflaot16", "did you mean 'bfloat16'"),
    ("D: Dim,", "D: Dimm,", "Dimm", "did you mean 'Dim'"),
    ("D: Dim,", "D: Dim, x: Dim,", "      x: {", "declared twice"),
    ("D: Dim,", "D: Dim, target: Dim,", "target", "reserved"),
    ("dist: {dtype: T", "dist: {dtype: D", "dist: {", "not a dtype"),
    ("dist: {dtype: T", "dist: {dtype: float16 | float32", "dist: {", "under forall"),
    ("dist: {dtype: T", "dist: {nullable: true, dtype: T", "dist: {", "say when 'dist' is None"),
    ("dist: {dtype: T", "dist: {optional: true, dtype: T", "dist: {", "unknown key 'optional'"),
    ("x: {dtype: T", "x: {optional: true, dtype: T", "      means: {", "must come before"),
    ("means: {dtype: T", "means: {optional: true, dtype: T", "dist: {", "only an optional input gives C"),
    ("means: {dtype: T", "means: {optional: P > 1, dtype: T", "P > 1", "can use only params"),
    ("bool, default: true", "boolean, default: true", "boolean", "did you mean 'bool'"),
    ("default: true", "default: 1", "default: 1", "must be bool"),
    ("bool, default: true", "bool", "means_by_row: {", "needs one too"),
    ("default: false", "default: false, kw_only: true", "means_by_row: {", "before the kw_only"),
    ("P: 2048,", "P: 2,048,", "2,048", "needs quotes"),
    ("P: 2048,", 'P: "2,048",', "2,048", "is not an expression"),
    ("P: 2048,", "P: 2.048,", "2.048", "must be an int"),
    ("P: 2048,", "P: -1,", "P: -1", "at least 0"),
    ("P: 2048,", "", "C: 2048", "needs P"),
    ("{T: bfloat16}", "{T: float32}", "T: float32", "cannot be 'float32'"),
    ("{T: bfloat16}", "{T: float16}", "P: 2048", "two workloads have the id"),
    ("label:", "some: [z], label:", "some", "cannot be 'z'"),
    ("sentence-codebook", "\u201cup\u201d", "label", "made of letters"),
    ("torch.cdist", "\u201ctorch.cdist\u201d", "ref_api", "dotted Python name"),
    ("  family", "\tfamily", "family", "not tabs"),
    ("family: kmeans", "family: !!python/name:os.sep ''", "family", "YAML tag"),
    ("family: kmeans", "family: km\0eans", "family", "control character"),
    ("DistanceFwdOp:", "format: 2\nDistanceFwdOp:", "format", "must be 1"),
    ("3 * P * C * D", "P - 2 * C", "P: 2048", "at least 0"),
    ("3 * P * C * D", "P // (P - C)", "P: 2048", "by zero"),
    ("3 * P * C * D", "2 ** 10 ** 10", "P: 2048", "limit"),
    ("3 * P * C * D", "len([1] * 10 ** 10)", "P: 2048", "limit"),
    ("3 * P * C * D", "sum(range(10 ** 10))", "P: 2048", "limit"),
    ("3 * P * C * D", "3 P C D", "flops", "is not an expression"),
    ("3 * P * C * D", "prd([P])", "flops", "did you mean 'prod'"),
    ("3 * P * C * D", "ceil_div(P)", "flops", "takes 2"),
    ("3 * P * C * D", "randint(0, P)", "flops", "only under 'values'"),
    ("3 * P * C * D", "present(P)", "flops", "takes an input or a param"),
    ("3 * P * C * D", "len(x)", "flops", "is a tensor"),
    ("3 * P * C * D", "P is C", "flops", "only with None"),
    ("3 * P * C * D", "P" + " + P" * 100, "flops", "limit of 40 levels"),
    ("3 * P * C * D", "1" * 2000, "flops", "limit of 1000 characters"),
]
EXAMPLE_FAULTS = [
    ('x: {dtype: T, shape: "[*B, 2 * N]"}', 'x: {dtype: T, shape: "[B, 2 * N]"}', "[B, 2", "splice it as *B"),
    ('shape: "[*A]"', 'shape: "[*A, *B]"', "[*A, *B]", "splices two shapes"),
    ("not present(caps) or E in (1, H)", "E in (1, H)", "E in", "guard it with present()"),
    ("L: sum(lens)", "L: 15", "L: 15", "the rule `sum(lens) == L` does not hold"),
    ("G: 2,", "G: 3,", "G: 3", "the rule `H % G == 0` does not hold with G = 3, H = 8"),
    ("default: silu", "default: sliu", "sliu", "did you mean 'silu'"),
    ("weight, rstd]", "weight, rsdt]", "rsdt", "did you mean 'rstd'"),
    ("name: multiply", "name: activate", "MulFwdOp", "two stages"),
    ("- {T: float32, W: float32}", "- {T: float32}", "- {T: float32}", "same indices"),
    ("[{T: float16, W: float32}]", "[{T: float16, W: bfloat16}]", "- B: [3]", "dtypes of 'x', 'weight'"),
    ("eps: 1.5e-5", "eps: 1,5", "1,5", "must be float"),
]


@pytest.mark.parametrize(
    ("text", "old", "new", "marker", "message"),
    [pytest.param(DISTANCE, *f, id=f[3]) for f in DISTANCE_FAULTS]
    + [pytest.param(EXAMPLES, *f, id=f[3]) for f in EXAMPLE_FAULTS],
)
def test_a_fault_is_reported_at_its_line(text, old, new, marker, message):
    assert text.count(old) == 1
    text = text.replace(old, new)
    line = text[: text.index(marker)].count("\n") + 1
    with pytest.raises(SpecError) as caught:
        parse_specs(text, "spec.yaml")
    assert str(caught.value).startswith(f"spec.yaml:{line}: ")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "expr",
    [
        "P.real",
        "(lambda: 1)()",
        "(x := 1)",
        "f'{P}'",
        "{P}",
        "P << 2",
        "max(P, key=abs)",
        "max(*[P])",
        "b'x'",
    ],
)
def test_python_outside_the_language_is_refused(expr):
    with pytest.raises(SpecError, match="not in the expression language"):
        parse_specs(DISTANCE.replace("3 * P * C * D", expr))


@pytest.mark.parametrize("expr", ["open('x')", "env", "_power(2, 2)", "__builtins__"])
def test_no_name_outside_the_spec_can_be_reached(expr):
    with pytest.raises(SpecError, match=r"unknown (name|function)"):
        parse_specs(DISTANCE.replace("3 * P * C * D", expr))


def test_limits():
    aliases = "_a0: &a0 [x, x]\n" + "".join(f"_a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
    lets = "    let: {v0: P, " + "".join(f"v{i + 1}: v{i} + v{i}, " for i in range(60)) + "}\n    inputs:"
    for text, message in [
        (DISTANCE + "#" * 2**20, "1048576 bytes"),
        ("_a: " + "[" * 100_000, "32 levels"),
        ("_a: " + "[" * 40 + "]" * 40, "32 levels"),
        (aliases, "200000 values"),
        ("_a: &a [*a]", "no earlier anchor"),
        (DISTANCE.replace("    inputs:", lets), "20000 characters"),
    ]:
        with pytest.raises(SpecError, match=message):
            parse_specs(text)


def test_files_and_folders(tmp_path):
    with pytest.raises(SpecError, match="no op spec"):
        load_specs(tmp_path)
    with pytest.raises(SpecError, match=r"a\.yaml: cannot be read"):
        load_specs(tmp_path / "a.yaml")
    (tmp_path / "a.yaml").write_text(DISTANCE)
    (tmp_path / "b.yml").write_text(DISTANCE.replace("DistanceFwdOp", "OtherFwdOp"))
    assert list(load_specs(tmp_path)) == ["DistanceFwdOp", "OtherFwdOp"]
    (tmp_path / "c.yaml").write_text(DISTANCE)
    with pytest.raises(
        SpecError, match=r"c\.yaml:2: duplicate op 'DistanceFwdOp', first given at .*a\.yaml:2"
    ):
        load_specs(tmp_path)
    (tmp_path / "c.yaml").write_bytes("\n# café".encode("latin-1"))
    with pytest.raises(SpecError, match=r"c\.yaml:2: not UTF-8"):
        load_specs(tmp_path)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda spec: pickle.loads(pickle.dumps(spec))])
def test_specs_are_frozen_values(clone):
    for spec in parse_specs(DISTANCE + "---\n" + EXAMPLES).values():
        other = clone(spec)
        assert other == spec
        assert hash(other) == hash(spec)
        assert [w.binding() for w in other.workloads] == [w.binding() for w in spec.workloads]
        with pytest.raises(dataclasses.FrozenInstanceError):
            spec.status = "implemented"


def test_discovery_imports_no_family_and_survives_a_broken_one(tmp_path, monkeypatch):
    for module, text in (("found_family", EXAMPLES), ("broken_family", "Op: {")):
        (tmp_path / module / "spec").mkdir(parents=True)
        (tmp_path / module / "__init__.py").write_text("")
        (tmp_path / module / "spec" / "ops.yaml").write_text(text)
    info = tmp_path / "found-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: found\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tileops.families]\ndemo = found_family\nbad = broken_family\n")
    monkeypatch.syspath_prepend(tmp_path)

    assert families()["demo"] == "found_family"
    assert find_spec("GateFwdOp") is family_specs("found_family")["GateFwdOp"]
    assert "found_family" not in sys.modules
    with pytest.raises(LookupError, match=r"did you mean 'GateFwdOp'\?\nThe family 'bad' cannot be read"):
        find_spec("GateFwd")
    with pytest.raises(SpecError, match="no such package"):
        family_specs("absent_family")
