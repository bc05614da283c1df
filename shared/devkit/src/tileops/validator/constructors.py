"""Rules on how ops and kernels are constructed, whether core derives that or the author writes it out."""

import inspect
import re
from dataclasses import KW_ONLY
from inspect import Parameter
from typing import ClassVar, get_origin

from tileops.core import Kernel, Op
from tileops.validator.inspection import mismatch, parameters_of, place_of
from tileops.validator.package import Faults, Package


def constructor(package: Package) -> Faults:
    for op in package.ops:
        wanted = [*_spec_params(op), Parameter("target", Parameter.KEYWORD_ONLY, default=None)]
        found = parameters_of(op.__init__)
        # A wrong default in an annotation is reported once, by `annotated_params`.
        if found != wanted and not (_has_derived_init(op) and _annotation_fault(op)):
            yield place_of(op), f"{op.__name__}.__init__ must take {mismatch(wanted, found)}"


def annotated_params(package: Package) -> Faults:
    """Editors take an op's signature from its annotations, and core from its spec. The two must agree."""
    derived = [op for op in package.ops if _has_derived_init(op)]
    # A family that writes its constructors out has none to write for an op without params.
    writes_constructors = len(derived) < len(package.ops)
    for op in derived:
        if (op.spec.params or not writes_constructors) and (fault := _annotation_fault(op)):
            yield place_of(op), fault


def attributes(package: Package) -> Faults:
    for op in package.ops:
        for row in op.spec.workloads:
            try:
                made = op(**row.params, target="torch")
                kept = {**made.params, "target": made.target}
            except (AttributeError, TypeError, ValueError) as error:
                yield place_of(op), f"{op.__name__} cannot be constructed for the row {row.id}: {error}"
                break
            if kept != (given := {**row.params, "target": "torch"}):
                yield place_of(op), f"{op.__name__} was given {given}, and keeps {kept}"
                break


def kernel_arguments(package: Package) -> Faults:
    """The derived ``entry_for`` takes each argument ``x`` from the kernel's ``x_for``, or from the call."""
    for op in package.ops:
        for kernel in filter(_has_derived_entry, op.kernel_types.values()):
            for interface in op.interfaces.values():
                request = getattr(interface, "request", None)
                if not (issubclass(kernel, interface) and isinstance(request, type)):
                    continue
                offered = {*dir(request), *getattr(request, "__dataclass_fields__", ())}
                for name in inspect.signature(kernel).parameters:
                    if name not in offered and not hasattr(kernel, f"{name}_for"):
                        yield (
                            place_of(kernel),
                            f"{kernel.__name__} takes {name}, which {request.__name__} does not have; "
                            f"give the kernel a classmethod {name}_for(call), or write its entry_for",
                        )


def _has_derived_init(op: type[Op]) -> bool:
    return hasattr(op.__init__, "is_derived")


def _has_derived_entry(kernel: type) -> bool:
    return inspect.getattr_static(kernel, "entry_for", None) is vars(Kernel)["entry_for"]


def _spec_params(op: type[Op]) -> list[Parameter]:
    return [
        Parameter(
            param.name,
            Parameter.KEYWORD_ONLY if param.kw_only else Parameter.POSITIONAL_OR_KEYWORD,
            default=Parameter.empty if param.required else param.default,
        )
        for param in op.spec.params
    ]


def _annotation_fault(op: type[Op]) -> str | None:
    found = _annotated(op)
    if not found:
        return None  # It constructs all the same, and editors show no params.
    wanted = _spec_params(op)
    names = [param.name for param in wanted]
    if extra := [name for name in found if name not in names]:
        return (
            f"{op.__name__} annotates {', '.join(extra)}, which editors would show as a param, and the spec "
            "has no such param; mark it as a ClassVar, or assign it in __post_init__"
        )
    if missing := [name for name in names if name not in found]:
        return f"{op.__name__} annotates only some of its params; annotate {', '.join(missing)} too"
    # Keyword-only params have no order, and a base class may declare them before the others.
    shown = [param for param in found.values() if param.kind is not Parameter.KEYWORD_ONLY]
    shown += [found[name] for name in names if found[name].kind is Parameter.KEYWORD_ONLY]
    if shown != wanted:
        return f"{op.__name__} must annotate {mismatch(wanted, shown)}"
    return None


def _annotated(op: type[Op]) -> dict[str, Parameter]:
    """Return the params that editors see, as a dataclass would: those of base classes first."""
    found: dict[str, Parameter] = {}
    for base in reversed(op.__mro__):
        if base is Op or not issubclass(base, Op):
            continue
        kw_only = False
        for name, annotation in inspect.get_annotations(base).items():
            if _is_marker(annotation, KW_ONLY, "KW_ONLY"):
                kw_only = True
            elif _is_marker(annotation, ClassVar, "ClassVar"):
                found.pop(name, None)
            else:
                kind = Parameter.KEYWORD_ONLY if kw_only else Parameter.POSITIONAL_OR_KEYWORD
                found[name] = Parameter(name, kind, default=vars(base).get(name, Parameter.empty))
    return found


def _is_marker(annotation: object, marker: object, name: str) -> bool:
    if isinstance(annotation, str):  # As under `from __future__ import annotations`.
        return re.match(rf"(\w+\.)?{name}\b", annotation) is not None
    return (get_origin(annotation) or annotation) is marker


RULES = (constructor, annotated_params, attributes, kernel_arguments)
