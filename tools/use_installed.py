"""What an `Environment` runs: ``use_installed.py FAMILY INSTALLED...``."""

import importlib
import json
import sys
from importlib.metadata import distributions

from tileops.cli import building
from tileops.core import stated_facts
from tileops.core.catalog import op_class
from tileops.core.program import programs_for
from tileops.manifest import families, family_specs, published


def import_error(op: str) -> str:
    try:
        exec(f"from tileops.ops import {op}")
    except ImportError as error:
        return str(error)
    return ""


def main(family: str, *installed: str) -> None:
    ours = sorted(one.name for one in distributions() if one.name.startswith("tileops-"))
    assert ours == sorted(map(published.distribution_of, installed)), ours
    module = importlib.import_module("tileops.testing" if family == "devkit" else f"tileops.{family}")
    assert "site-packages" in str(module.__file__), module
    assert all(hasattr(module, name) for name in module.__all__)

    for spec in family_specs(module.__name__).values() if family in families() else ():
        if spec.status == "implemented":
            with programs_for(stated_facts(90)) as programs:
                building.dry_run(op_class(spec.name), spec.workloads[0].binding())
            assert programs, f"{spec.name} launches nothing"
    assert "tilelang" not in sys.modules

    for distribution, (name, *_) in json.loads(published.INDEX.read_bytes()).items():
        if distribution not in ours and name.endswith("Op"):
            assert distribution in import_error(name), name


if __name__ == "__main__":
    main(*sys.argv[1:])
