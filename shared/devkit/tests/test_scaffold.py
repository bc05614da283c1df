"""``tileops new-family`` and ``tileops new-op``."""

import importlib
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from tileops import cli
from tileops.core import building_for, dispatch, stated_facts
from tileops.manifest import load_specs
from tileops.validator import validate

ROOT = Path(__file__).parents[3]
VARIED = """
format: 1
_row: &row {M: 4, N: 8, label: small}
_rest: &rest {family: FAMILY, status: spec-only, roofline: {flops: M * N}, workloads: [*row]}

OptionsFwdOp:
  <<: *rest
  signature:
    forall: {M: Dim, N: Dim, T: "DType[float16 | float32]", U: "DType[int32 | int64]"}
    params:
      device: {type: int}
      config: {type: int, default: 3}
      mode: {type: "Literal['a', 'dtype']", default: a}
      limit: {type: float | None, default: .inf}
      axes: {type: "tuple[int, ...]", default: [1]}
      out: {type: dtype, default: float32, kw_only: true}
    inputs:
      x: {dtype: T, shape: "[M, N]"}
      ids: {dtype: U, shape: "[M]"}
      bias: {dtype: T, shape: "[N]", optional: true}
    outputs:
      y: {dtype: out, shape: "[M, 2 * N]"}
      total: {dtype: T, shape: "[N]", nullable: not present(bias)}
  workloads: [{<<: *row, device: 1, dtype_cases: [{T: float16, U: int32}]}]

FillFwdOp:
  <<: *rest
  signature: &fill
    forall: {M: Dim, N: Dim}
    inputs: {x: {dtype: float32, shape: "[M, N]", mutated: true}}
    outputs: {}

NotFwdOp:
  <<: *rest
  signature: *fill
  composition: [{name: fill, op: FillFwdOp}]

HalfBwdOp:
  <<: *rest
  signature:
    forall: {M: Dim, N: Dim}
    inputs: {grad_y: {dtype: float32, shape: "[M, N]"}}
    outputs: {grad_x: {dtype: float32, shape: "[M, N]"}}
"""


def tree(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def family(tmp_path, monkeypatch, install):
    """A new family with varied specs, in the working directory."""
    monkeypatch.chdir(tmp_path)
    name = f"made_{tmp_path.name.lower().replace('_', '')}"
    assert cli.main(["new-family", name]) == 0
    root = tmp_path / f"tileops-{name}"
    (root / f"src/tileops/{name}/spec.yaml").write_text(VARIED.replace("FAMILY", name))
    install(root, name)
    return root, root / f"src/tileops/{name}"


def test_what_is_written_leaves_only_the_marked_work(family):
    root, source = family
    ops = load_specs(source / "spec.yaml")
    for op in ops:
        assert cli.main(["new-op", op]) == 0
    spec = source / "spec.yaml"
    spec.write_text(spec.read_text().replace("spec-only", "implemented"))
    findings = validate(root)
    assert [finding for finding in findings if finding.rule != "unfinished"] == []
    assert len(findings) == sum(path.read_text().count("TODO(") for path in source.rglob("*.py")) > len(ops)
    subprocess.run([sys.executable, "-m", "ruff", "check", "--select=F", root], check=True)


def test_a_new_op_has_the_short_forms_and_reaches_its_kernel(family):
    _, source = family
    assert cli.main(["new-op", "OptionsFwdOp"]) == 0
    op_type = importlib.import_module(f"tileops.{source.name}").OptionsFwdOp
    kernel_type = op_type.kernel_types["options"]
    assert "__init__" not in (source / "ops/options.py").read_text()
    assert "entry_for" not in vars(kernel_type)

    op = op_type(1, config=5)
    inputs = torch.empty(4, 8, device="meta"), torch.empty(4, dtype=torch.int32, device="meta")
    with (
        building_for(stated_facts(90), compile=False),
        dispatch.recording() as choices,
        pytest.raises(NotImplementedError, match="unfinished"),
    ):
        op(*inputs)
    (choice,) = choices
    assert (kernel_type.replayable, choice.kernel._program.by_address) == (True, True)
    assert repr(choice.kernel._program).startswith("options_program(n=8, x_dtype=torch.float32, ")
    assert "device_=1, config_=5" in repr(choice.kernel._program)


@pytest.mark.parametrize(
    ("prepare", "op", "message"),
    [
        (lambda source: None, "FilFwdOp", "did you mean 'FillFwdOp'"),
        (lambda source: cli.main(["new-op", "FillFwdOp"]), "FillFwdOp", "already has"),
        (lambda source: (source / "functional.py").write_text("def ("), "FillFwdOp", "functional.py:1"),
        (lambda source: (source / "__init__.py").write_text("x = 1"), "FillFwdOp", "needs an __all__"),
        (lambda source: (source / "ops.py").touch(), "FillFwdOp", "must be a folder"),
        (lambda source: (source / "kernels/fill").mkdir(), "FillFwdOp", "would hide the op's fill.py"),
    ],
)
def test_a_refused_op_writes_nothing(family, capsys, prepare, op, message):
    root, source = family
    prepare(source)
    before = tree(root)
    assert cli.main(["new-op", op]) == 2
    assert message in capsys.readouterr().err
    assert tree(root) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["My-Ops"], "a Python module in lower case"),
        (["import"], "a Python module in lower case"),
        (["core"], "is taken"),
        (["devkit"], "is taken"),
        (["fresh", "."], "is not an empty folder"),
    ],
)
def test_a_refused_family_writes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").write_text("kept")
    assert cli.main(["new-family", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert tree(tmp_path) == {tmp_path / "mine": b"kept"}


def test_inside_the_workspace_a_family_joins_it(tmp_path, monkeypatch):
    settings = Path(shutil.copy(ROOT / "pyproject.toml", tmp_path))
    shutil.copy(ROOT / "LICENSE", tmp_path)
    before = settings.read_text().splitlines()
    (tmp_path / "docs").mkdir()
    monkeypatch.chdir(tmp_path / "docs")
    assert cli.main(["new-family", "fresh"]) == 0
    assert (tmp_path / "packages/fresh/src/tileops/fresh/spec.yaml").is_file()
    assert [line.strip() for line in settings.read_text().splitlines() if line not in before] == [
        '"tileops-fresh",',
        "tileops-fresh = { workspace = true }",
        '"packages/fresh/src",',
    ]
    assert tomllib.loads(settings.read_text())["tool"]["uv"]["sources"]["tileops-fresh"]
    project = tomllib.loads((tmp_path / "packages/fresh/pyproject.toml").read_text())["project"]
    assert (project["license"], project["license-files"]) == ("MIT", ["LICENSE"])
    assert (tmp_path / "packages/fresh/LICENSE").read_text() == (ROOT / "LICENSE").read_text()


def test_a_family_made_elsewhere_gets_no_licence(tmp_path):
    assert cli.main(["new-family", "fresh", str(tmp_path)]) == 0
    assert "license" not in (tmp_path / "pyproject.toml").read_text()
    assert not (tmp_path / "LICENSE").exists()
