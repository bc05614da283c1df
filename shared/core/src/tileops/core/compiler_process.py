"""Compiling in a separate process, where the environment has another TileLang than the programs need.

vLLM and SGLang pin their own. Any of those launches a compiled kernel, but only `TILELANG` traces our
programs. `install` puts that release into a folder, which a child process has first on its path.
"""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import Distribution, PackageNotFoundError, distribution, version
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import cloudpickle  # type: ignore[import-untyped]
from packaging.requirements import Requirement

from tileops.tiles._importing import TILELANG, has_own_tilelang

R = TypeVar("R")

_METADATA = f"tilelang-{TILELANG}.dist-info"


def is_needed() -> bool:
    """Return whether this process cannot compile with the TileLang that it would import."""
    return not has_own_tilelang()


def folder() -> Path:
    """Return where `install` puts TileLang: under ``$TILEOPS_COMPILER_DIR``, or in this environment."""
    chosen = os.environ.get("TILEOPS_COMPILER_DIR")
    parent = Path(chosen).expanduser().absolute() if chosen else Path(sys.prefix, "share", "tileops")
    return parent / f"tilelang-{TILELANG}-{sys.implementation.cache_tag}"


def is_installed() -> bool:
    return (folder() / _METADATA).is_dir()


def install() -> None:
    """Download TileLang into `folder`, with those of its requirements that this environment does not meet."""
    parent = folder().parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=".partial-", dir=parent)
    except OSError as error:
        raise OSError(
            f"cannot write to {parent}: {error.strerror}; set TILEOPS_COMPILER_DIR to another folder"
        ) from None
    with staging:
        target = Path(staging.name, "packages")
        _pip_install(target, [f"tilelang=={TILELANG}"])
        if unmet := unmet_requirements(Distribution.at(target / _METADATA)):
            _pip_install(target, unmet)
        shutil.rmtree(folder(), ignore_errors=True)
        target.rename(folder())


def unmet_requirements(package: Distribution) -> list[str]:
    """Return what a distribution requires and this environment lacks, or has in another version."""
    requirements = map(Requirement, package.requires or ())
    applying = (one for one in requirements if one.marker is None or one.marker.evaluate({"extra": ""}))
    return [f"{one.name}{one.specifier}" for one in applying if not _is_met(one)]


def call(function: Callable[..., R], *arguments: Any) -> R:
    """Return ``function(*arguments)``, from a new process that imports TileLang from `folder`."""
    with tempfile.TemporaryDirectory(prefix="tileops-") as scratch:
        exchange = Path(scratch, "call.pickle")
        with exchange.open("wb") as file:
            _Pickler(file).dump((function, arguments))
        command = [sys.executable, "-P", "-c", f"from {__name__} import _answer; _answer()", str(exchange)]
        done = subprocess.run(
            command, env=_environment(), capture_output=True, text=True, errors="replace", check=False
        )
        if done.returncode:
            raise RuntimeError(
                f"the process that compiles with {folder()} ended with status {done.returncode}; "
                f"if that folder is damaged, run `tileops setup-compiler` again\n{done.stderr.strip()}"
            )
        result: R = pickle.loads(exchange.read_bytes())
        return result


def _answer() -> None:
    if is_needed():
        raise ImportError(f"TileLang is {version('tilelang')} here, and not {TILELANG}")
    exchange = Path(sys.argv[1])
    function, arguments = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps(function(*arguments)))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # In its module, a program's definition goes by the name of the wrapper that `program` returned.
        if isinstance(value, FunctionType) and value.__module__ != "__main__":  # A script's goes by value.
            wrapper = getattr(sys.modules.get(value.__module__), value.__qualname__, None)
            if getattr(wrapper, "__wrapped__", None) is value:
                return getattr, (wrapper, "__wrapped__")
        return super().reducer_override(value)


def _environment() -> dict[str, str]:
    """The other TileLang, once imported, has put its headers and libraries into variables and the path."""
    other = f"{distribution('tilelang').locate_file('tilelang')}{os.sep}"
    variables = {name: value for name, value in os.environ.items() if not value.startswith(other)}
    paths = [os.path.abspath(path) for path in sys.path if not path.startswith(other)]
    return variables | {"PYTHONPATH": os.pathsep.join([str(folder()), *paths])}


def _is_met(requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(version(requirement.name), prereleases=True)
    except PackageNotFoundError:
        return False


def _pip_install(target: Path, requirements: list[str]) -> None:
    options = "--quiet", "--disable-pip-version-check", "--no-deps", "--only-binary=:all:"
    command = [sys.executable, "-m", "pip", "install", *options, "--target", str(target), *requirements]
    if subprocess.run(command, check=False).returncode:
        raise RuntimeError(f"pip could not install {', '.join(requirements)}")
