"""``tileops new-family``."""

import argparse
import json
import keyword
import os
import re
import shlex
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tomlkit

from tileops.manifest import families
from tileops.manifest.published import INDEX, distribution_of
from tileops.scaffold.files import write

_FILES = {
    "pyproject.toml": """\
[project]
name = "{distribution}"
version = "0.1.0"
description = "The {name} operators of tileops."
readme = "README.md"
{license}requires-python = ">=3.11"
dependencies = ["tileops-core>={core},<{next_core}", "torch>=2.11"]

[project.entry-points."tileops.families"]
{name} = "tileops.{name}"

[build-system]
requires = ["uv_build>=0.9,<1"]
build-backend = "uv_build"

[tool.uv.build-backend]
module-name = "tileops.{name}"
""",
    "README.md": "# {distribution}\n\nThe {name} operators of tileops. `tileops list {name}` shows them.\n",
    "CHANGELOG.md": "# Changelog\n\n## Unreleased\n",
    "src/tileops/{name}/__init__.py": '"""The {name} operators."""\n\n__all__: list[str] = []\n',
    "src/tileops/{name}/ops/__init__.py": '"""The op classes."""\n',
    "src/tileops/{name}/kernels/__init__.py": '"""The kernels, one schedule a file."""\n',
    "src/tileops/{name}/py.typed": "",
    "src/tileops/{name}/spec.yaml": """\
format: 1

# An example, to be replaced.
{title}ExampleFwdOp:
  family: {name}
  status: spec-only
  signature:
    forall: {{L: Shape, N: Dim, T: "DType[float16 | bfloat16]"}}
    params:
      factor: {{type: float, default: 2.0}}
    inputs:
      x: {{dtype: T, shape: "[*L, N]"}}
    outputs:
      y: {{dtype: T, shape: "[*L, N]"}}
    splits: [L, N]
  roofline: {{flops: "prod(L) * N"}}
  workloads:
    - {{L: [4096], N: 4096, dtype_cases: [{{T: bfloat16}}], label: prefill}}
""",
    "tests/test_contracts.py": '''\
"""The tests that follow from the specs."""

from tileops.testing import contract_tests

TestContracts = contract_tests("{name}")
''',
}


def main(argv: Sequence[str]) -> int:
    """Write the package of a new family. Inside the tileops workspace, it joins that, under its licence."""
    parser = argparse.ArgumentParser(prog="tileops new-family", description=main.__doc__)
    parser.add_argument("name", help="such as `transform`, for the module tileops.transform")
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        help="(default: packages/NAME in the workspace, or else ./tileops-NAME)",
    )
    args = parser.parse_args(argv)
    name, workspace = args.name, _workspace(args.folder or Path())
    folder: Path = args.folder or Path(
        os.path.relpath(workspace / "packages" / name if workspace else f"tileops-{name}")
    )
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or keyword.iskeyword(name):
        raise ValueError(f"the name must be that of a Python module in lower case, got {name!r}")
    published = [one.removeprefix("tileops-").replace("-", "_") for one in json.loads(INDEX.read_bytes())]
    if name in ("workspace", *published, *families()) or find_spec(f"tileops.{name}"):
        raise ValueError(f"the name {name} is taken")
    if folder.exists() and (not folder.is_dir() or any(path.name != ".git" for path in folder.iterdir())):
        raise ValueError(f"{folder} is there already, and is not an empty folder")
    major, minor = map(int, version("tileops-core").split(".")[:2])
    joins = workspace is not None and folder.resolve() == workspace / "packages" / name
    words = {
        # A family that is made elsewhere is its author's to license.
        "license": 'license = "MIT"\nlicense-files = ["LICENSE"]\n' if joins else "",
        "name": name,
        "distribution": distribution_of(name),
        "title": name.title().replace("_", ""),
        "core": f"{major}.{minor}",
        "next_core": major + 1,
    }
    files = {folder / path.format(**words): text.format(**words) for path, text in _FILES.items()}
    install = f"pip install -e {shlex.quote(str(folder))}"
    if workspace and joins:
        files[folder / "LICENSE"] = (workspace / "LICENSE").read_text("utf-8")
        files[Path(os.path.relpath(workspace / "pyproject.toml"))], install = (
            _joined(workspace, name),
            "tools/uv sync --extra nvcc",
        )
    write(files)
    print(f"\nInstall it with `{install}`, write an op in spec.yaml, and run `tileops new-op` for that.")
    return 0


def _settings(folder: Path) -> Any:
    return tomlkit.parse((folder / "pyproject.toml").read_text("utf-8-sig"))


def _workspace(folder: Path) -> Path | None:
    for parent in (folder.resolve(), *folder.resolve().parents):
        if (parent / "pyproject.toml").is_file() and _settings(parent).get("project", {}).get(
            "name"
        ) == "tileops-workspace":
            return parent
    return None


def _joined(workspace: Path, name: str) -> str:
    settings, source = _settings(workspace), tomlkit.value("{ workspace = true }")
    settings["project"]["dependencies"].append(distribution_of(name))
    settings["tool"]["uv"]["sources"][distribution_of(name)] = source
    settings["tool"]["mypy"]["mypy_path"].append(f"packages/{name}/src")
    return tomlkit.dumps(settings)
