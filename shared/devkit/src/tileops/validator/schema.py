"""Rules on the specs alone. The loader has already checked each one's keys, expressions and rows."""

import pkgutil
import re
from contextlib import suppress

from tileops.manifest import OpSpec, find_spec
from tileops.manifest.errors import hint
from tileops.validator.package import Faults, Package


def family_name(package: Package) -> Faults:
    for spec in package.specs:
        if spec.family != package.family:
            yield spec.where, f"{spec.name} says family {spec.family!r}, but is in {package.family!r}"


def op_name(package: Package) -> Faults:
    for spec in package.specs:
        if not re.fullmatch(r"\w+(Fwd|Bwd)Op", spec.name):
            yield spec.where, f"{spec.name} must end in FwdOp or BwdOp"


def workloads(package: Package) -> Faults:
    for spec in package.implemented:
        if not spec.workloads:
            yield spec.where, f"{spec.name} needs a workload row, from which tests and benchmarks follow"


def roofline(package: Package) -> Faults:
    for spec in package.implemented:
        if spec.flops is None:
            yield spec.where, f"{spec.name} needs roofline.flops"


def ref_api(package: Package) -> Faults:
    for spec in package.specs:
        if spec.ref_api and spec.ref_api.startswith("torch."):
            try:
                pkgutil.resolve_name(spec.ref_api)
            except (AttributeError, ImportError, ValueError):
                yield spec.where, f"the ref_api of {spec.name}, {spec.ref_api}, does not exist"


def named_ops(package: Package) -> Faults:
    for spec in package.specs:
        names = [*(stage.op for stage in spec.composition), spec.backward.op if spec.backward else None]
        for name in filter(None, names):
            if (other := _find(package, name)) is None:
                yield (
                    spec.where,
                    f"{spec.name} names {name}, which has no spec{hint(name, package.all_specs)}",
                )
            elif spec.status == "implemented" and other.status != "implemented":
                yield spec.where, f"{spec.name} is implemented, and needs {name}, which is not"


def backward(package: Package) -> Faults:
    for spec in package.specs:
        if spec.backward is None or spec.backward.op is None:
            continue
        if (other := _find(package, spec.backward.op)) is None:
            continue
        about = f"{other.name}, the backward of {spec.name},"
        offered = {*spec.backward.saves, *(f"grad_{output.name}" for output in spec.outputs)}
        for tensor in other.inputs:
            if tensor.name not in offered and not tensor.optional:
                yield (
                    spec.where,
                    f"{about} takes {tensor.name}, which is neither saved nor an output's gradient",
                )
        for name in sorted(set(spec.backward.saves) - {tensor.name for tensor in other.inputs}):
            yield spec.where, f"{about} does not take {name}, which is saved for it"
        for tensor in other.outputs:
            if tensor.name not in {f"grad_{given.name}" for given in spec.inputs}:
                yield spec.where, f"{about} returns {tensor.name}, which is no input's gradient"
        passed = {param.name for param in spec.params} | {f"needs_{given.name}" for given in spec.inputs}
        for param in other.params:
            if param.required and param.name not in passed:
                yield spec.where, f"{about} requires the param {param.name}, which nothing gives it"


def _find(package: Package, name: str) -> OpSpec | None:
    with suppress(LookupError):
        return package.all_specs.get(name) or find_spec(name)
    return None


RULES = (family_name, op_name, workloads, roofline, ref_api, named_ops, backward)
