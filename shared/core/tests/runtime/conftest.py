"""Puts the toy family on the path, and keeps tests from seeing each other's targets and tuning."""

import subprocess
import sys
from pathlib import Path

import pytest

from tileops.cli import main
from tileops.core import memo, targets, tuned

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))
ENTRY_POINTS = "[tileops.families]\ntoy = toy_family\n[tileops.commands]\necho = toy_echo:main\n"


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path / "cache"))
    targets.check_known("torch")
    for name in ("_detectors", "_builders", "_kernel_types"):
        monkeypatch.setattr(targets, name, dict(getattr(targets, name)))
    monkeypatch.setattr(targets, "_default", None)
    tuned._winners.cache_clear()
    memo.forget()
    yield
    memo.forget()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install a distribution with these entry points and modules, for this test alone."""

    def write(entry_points, **modules):
        site = tmp_path / "site"
        info = site / "toy-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(entry_points)
        for name, source in modules.items():
            (site / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(site)

    return write


@pytest.fixture
def python():
    """Run source in a new process that can import the toy family, and return its output."""

    def run(source):
        source = f"import sys; sys.path.insert(0, {str(HERE)!r})\n{source}"
        done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def tileops_command(install, capsys):
    install(ENTRY_POINTS, toy_echo="def main(argv):\n    print(*argv)\n    return 3")

    def command(line):
        return main(line.split()), *capsys.readouterr()

    return command
