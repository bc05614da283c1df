"""Which distribution has an op, a function or a command that is not installed.

``published.json`` is written by ``tools/index_packages.py``. It is only a source of hints, so a family works
without being in it.
"""

import json
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

INDEX = Path(__file__).with_name("published.json")


def distribution_of(package: str) -> str:
    """Return the name by which the package ``tileops.<package>`` is installed."""
    return f"tileops-{package.replace('_', '-')}"


def remedy(name: str) -> str | None:
    """Return what to install for the op, function or command of that name, if that is known."""
    for distribution, names in json.loads(INDEX.read_bytes()).items():
        if name in names:
            try:
                return f"it needs a newer {distribution} than {version(distribution)}"
            except PackageNotFoundError:
                return f"it is in the package {distribution}, which is not installed"
    return None
