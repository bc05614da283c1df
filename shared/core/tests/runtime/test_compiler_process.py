"""An environment with another TileLang, as its metadata states. `nox -s install` tries a real one."""

import json
import os
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tileops.cli import main
from tileops.core import compiler_process, toolchain
from tileops.tiles import _importing


def write_metadata(folder, version, *requirements):
    info = folder / f"tilelang-{version}.dist-info"
    info.mkdir(parents=True)
    lines = ["Name: tilelang", f"Version: {version}", *(f"Requires-Dist: {one}" for one in requirements)]
    (info / "METADATA").write_text("\n".join(lines))


@pytest.fixture
def engine(monkeypatch, tmp_path):
    """The site-packages of an engine that has pinned TileLang 0.1.12."""
    site = tmp_path / "site"
    write_metadata(site, "0.1.12")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("TILEOPS_COMPILER_DIR", str(tmp_path / "compiler"))
    _importing.has_own_tilelang.cache_clear()
    yield site
    _importing.has_own_tilelang.cache_clear()


@pytest.fixture
def pip(monkeypatch):
    asked = []

    def install(target, requirements):
        asked.append(requirements)
        if len(asked) == 1:
            needs = "torch", "filelock<1", "absent>=2", "windows-only; os_name == 'nt'", "x; extra == 'x'"
            write_metadata(target, _importing.TILELANG, *needs)

    monkeypatch.setattr(compiler_process, "_pip_install", install)
    return asked


def test_a_plain_install_gets_the_tilelang_that_compiles():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (tilelang,) = (one for one in map(Requirement, project["dependencies"]) if one.name == "tilelang")
    assert f"<={_importing.TILELANG}" in map(str, tilelang.specifier)


def test_with_our_own_tilelang_nothing_is_installed(pip, capsys):
    assert main(["setup-compiler"]) == 0
    assert "nothing to set up" in capsys.readouterr().out
    assert not pip


def test_the_error_and_the_doctor_name_the_command(engine, capsys):
    with pytest.raises(RuntimeError, match=r"TileLang 0.1.16.* has 0.1.12: run `tileops setup-compiler`"):
        toolchain.compile_library(list, 90, toolchain.Options({}, by_address=False))
    assert main(["doctor"]) == 1
    assert "-> run `tileops setup-compiler`" in capsys.readouterr().out


def test_only_what_the_environment_lacks_is_installed(engine, pip):
    assert main(["setup-compiler"]) == 0
    assert pip == [["tilelang==0.1.16"], ["filelock<1", "absent>=2"]]
    assert list(compiler_process.folder().parent.iterdir()) == [compiler_process.folder()]
    assert "TileLang" not in (toolchain.lack() or "")


def test_a_failed_download_leaves_nothing(engine, monkeypatch):
    def fail(target, requirements):
        write_metadata(target, _importing.TILELANG)
        raise RuntimeError("pip could not install it")

    monkeypatch.setattr(compiler_process, "_pip_install", fail)
    assert main(["setup-compiler"]) == 1
    assert not list(compiler_process.folder().parent.iterdir())


def test_a_folder_that_cannot_be_written_names_the_variable(engine, monkeypatch, capsys):
    monkeypatch.setenv("TILEOPS_COMPILER_DIR", f"{__file__}/compiler")
    assert main(["setup-compiler"]) == 1
    assert "set TILEOPS_COMPILER_DIR" in capsys.readouterr().err


def test_the_process_sees_nothing_of_the_other_tilelang(engine, monkeypatch):
    write_metadata(compiler_process.folder(), _importing.TILELANG)
    monkeypatch.setenv("TL_TEMPLATE_PATH", str(engine / "tilelang/src"))
    monkeypatch.syspath_prepend(engine / "tilelang/3rdparty/tvm/python")
    seen = compiler_process.call(
        lambda: json.dumps([distribution("tilelang").version, sys.path, dict(os.environ)])
    )
    assert json.loads(seen)[0] == _importing.TILELANG
    assert str(engine) in seen
    assert str(engine / "tilelang") not in seen


def test_an_error_in_the_process_reaches_the_caller(engine):
    write_metadata(compiler_process.folder(), _importing.TILELANG)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiler_process.call(divmod, 1, 0)
