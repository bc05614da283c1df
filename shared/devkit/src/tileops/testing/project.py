"""Which family a test file belongs to."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass(frozen=True)
class Project:
    """The source folder of one family's distribution."""

    root: Path
    distribution: str
    family: str
    module: str

    @property
    def results(self) -> Path:
        """The folder of its result files."""
        return self.root / "benchmarks" / "results"


@functools.cache
def project_of(path: Path) -> Project | None:
    """The family that the nearest ``pyproject.toml`` above ``path`` declares, if it declares one.

    ``tileops-<name>`` counts as a family too if it has benchmarks, as an integration without specs may.
    """
    for folder in path.parents:
        file = folder / "pyproject.toml"
        if file.is_file():
            project = tomllib.loads(file.read_text(encoding="utf-8")).get("project", {})
            families = project.get("entry-points", {}).get("tileops.families", {})
            prefix, _, name = project.get("name", "").partition("-")
            if not families and prefix == "tileops" and (folder / "benchmarks").is_dir():
                families = {name: f"tileops.{name}"}
            if len(families) != 1:
                return None
            ((family, module),) = families.items()
            return Project(folder, project["name"], family, module)
    return None


def benchmarked_project(path: Path) -> Project | None:
    """The family that ``path`` is a benchmark file of, if it is one."""
    return project_of(path) if path.name.startswith("bench_") and path.suffix == ".py" else None


def record_id(item: pytest.Item, project: Project) -> str:
    """A test's id from its package's folder, so that it does not depend on where pytest was started."""
    return f"{item.path.relative_to(project.root).as_posix()}::{item.nodeid.partition('::')[2]}"
