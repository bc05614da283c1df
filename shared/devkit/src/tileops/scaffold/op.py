"""``tileops new-op``."""

import argparse
import shlex
from collections.abc import Sequence
from pathlib import Path

from tileops.scaffold import files
from tileops.scaffold.files import Addition
from tileops.scaffold.op_code import OpCode
from tileops.validator.command import holding, packages_in
from tileops.validator.package import Package


def main(argv: Sequence[str]) -> int:
    """Write the class, interface, kernel, reference, function and benchmark of a spec-only op."""
    parser = argparse.ArgumentParser(prog="tileops new-op", description=main.__doc__)
    parser.add_argument("op", help="the name of its spec")
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path(), help="its package or workspace (default: .)"
    )
    args = parser.parse_args(argv)
    package = Package(holding(args.op, packages_in(args.folder))[0])
    spec = package.all_specs[args.op]
    if spec.status != "spec-only":
        raise ValueError(f"{spec.where}: {spec.name} is {spec.status} already")
    code, source = OpCode(spec, package.module_name), package.folder
    for part in ("ops", "kernels"):
        if (source / f"{part}.py").exists():
            raise ValueError(f"{source / part}.py must be a folder, to take a file for each op")
        if (source / part / code.snake).is_dir():
            raise ValueError(f"the folder {source / part / code.snake} would hide the op's {code.snake}.py")
    additions = {source / "reference.py": code.reference(), source / f"ops/{code.snake}.py": code.op()}
    exported = {spec.name: f"ops.{code.snake}"}
    if not spec.composition:
        additions[source / "kernels/call_spec.py"] = code.call_spec()
        additions[source / f"kernels/{code.snake}.py"] = code.kernel()
    if spec.name.endswith("FwdOp"):
        additions[source / "functional.py"], exported[code.snake] = code.function(), "functional"
    additions[package.root / f"benchmarks/bench_{package.family}.py"] = code.benchmark()
    imports = "\n".join(f"from {package.module_name}.{home} import {name}" for name, home in exported.items())
    additions[public := source / "__init__.py"] = Addition(f"The {package.family} operators.", imports, "")

    texts = {path: files.extended(path, addition) for path, addition in additions.items()}
    texts[public] = files.exporting(public, texts[public], exported)
    files.write({path: files.tidied(path, text) for path, text in texts.items()})
    print(f"\n`tileops validate {shlex.quote(str(package.root))} --check-op {spec.name}` lists the rest.")
    return 0
