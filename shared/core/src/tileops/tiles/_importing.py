"""Importing TileLang: the right release, and also where its cache folder cannot be written."""

import atexit
import importlib
import os
import shutil
import sys
import tempfile
import threading
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

TILELANG = "0.1.16"
"""The release for which the programs are written. Others launch what it has compiled."""

_lock = threading.Lock()


@cache
def has_own_tilelang() -> bool:
    """Return whether the installed TileLang is `TILELANG`."""
    return version("tilelang").partition("+")[0] == TILELANG


def is_writable(folder: Path) -> bool:
    """Return whether files can be made in ``folder``, or in its nearest parent that exists."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError:
        return False
    return True


@cache
def import_tilelang() -> Any:
    """Import TileLang, which fails unless it can make its own cache, by default under the home folder.

    That cache only saves time, so a temporary folder stands in for one that cannot be written.
    """
    if not has_own_tilelang():
        raise ImportError(f"tracing a program needs TileLang {TILELANG}, not {version('tilelang')}")
    variable = "TILELANG_CACHE_DIR"
    with _lock:
        chosen = os.environ.get(variable)
        roots = (os.path.expanduser("~/.tilelang/cache") if chosen is None else chosen).split(os.pathsep)
        if "tilelang" in sys.modules or (all(roots) and _takes_tilelangs_cache(Path(roots[0]))):
            return importlib.import_module("tilelang")
        folder = tempfile.mkdtemp(prefix="tileops-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        os.environ[variable] = folder
        try:
            tilelang = importlib.import_module("tilelang")
        finally:  # A child process may outlive the folder, so it must not inherit it.
            if chosen is None:
                del os.environ[variable]
            else:
                os.environ[variable] = chosen
        tilelang.env.TILELANG_CACHE_DIR = folder
        return tilelang


def _takes_tilelangs_cache(root: Path) -> bool:
    """It makes folders under ``root/version/platform``, any of which another user may have made."""
    own = f"{version('tilelang')}*"
    return is_writable(root) and all(map(is_writable, (*root.glob(own), *root.glob(f"{own}/*"))))
