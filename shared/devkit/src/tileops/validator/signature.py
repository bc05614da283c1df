"""Rules that hold each op class to its spec, and each kernel to its interface."""

import ast
import inspect
import re
from graphlib import CycleError, TopologicalSorter
from inspect import Parameter

from tileops.core import CallSpec, Kernel, KernelInterface, Op, OpNotAvailableError, catalog
from tileops.validator.inspection import mismatch, parameters_of, place_of
from tileops.validator.package import Faults, Package, last_name

_GENERATED = ("__call__", "_infer_output_shapes", "eval_roofline", "kernel_for", "entry_for")


def exports(package: Package) -> Faults:
    where, public = package.folder / "__init__.py", getattr(package.module, "__all__", ())
    classes = {op.spec.name for op in package.ops}
    for spec in package.implemented:
        if spec.name not in classes:
            advice = f"; `tileops new-op {spec.name}` writes one" * (spec.status == "spec-only")
            yield where, f"{package.module_name} has no subclass of Op named {spec.name}{advice}"
        elif spec.name not in public:
            yield where, f"__all__ lacks {spec.name}"
    for name in () if package.only else public:
        if not hasattr(package.module, name):
            yield where, f"__all__ has {name}, which the module does not define"
        elif name.endswith("Op") and name not in {spec.name for spec in package.implemented}:
            yield where, f"__all__ has {name}, which no spec gives as implemented; see `--check-op {name}`"


def forward(package: Package) -> Faults:
    for op in package.ops:
        if not (op.interfaces or op.spec.composition):
            continue  # It has no kernels, so only a target can run it.
        wanted = [
            Parameter(
                t.name, Parameter.POSITIONAL_OR_KEYWORD, default=None if t.optional else Parameter.empty
            )
            for t in op.spec.inputs
        ]
        if (found := parameters_of(op.forward)) != wanted:
            yield place_of(op), f"{op.__name__}.forward must take {mismatch(wanted, found)}"


def backward_method(package: Package) -> Faults:
    for op in package.ops:
        if op.spec.backward is not None and op.spec.backward.op is None and op.backward is Op.backward:
            yield place_of(op), f"{op.__name__} must define backward, as its spec names no op for that"


def generated_members(package: Package) -> Faults:
    for op in package.ops:
        for name in _GENERATED:
            if getattr(op, name, None) is not getattr(Op, name, None):
                yield place_of(op), f"{op.__name__} must not define {name}"


def reference(package: Package) -> Faults:
    for op in package.ops:
        if op.reference is not Op.reference:
            continue
        try:
            signature = inspect.signature(catalog.reference_of(op))
            signature.bind(*op.spec.inputs, **{param.name: None for param in op.spec.params})
        except OpNotAvailableError as error:
            yield package.folder / "reference.py", str(error)
        except TypeError as error:
            fault = f"the reference of {op.__name__} must take its inputs, then its params by name: {error}"
            yield package.folder / "reference.py", fault


def functional(package: Package) -> Faults:
    trees = [tree for _, tree in package.trees(package.folder, "functional.py")]
    forward = [op.spec for op in package.ops if op.spec.name.endswith("FwdOp")]
    stages = {stage.op for spec in forward for stage in spec.composition}
    for op in package.ops:
        name = op.spec.name
        used = name in stages or any(name in map(last_name, ast.walk(tree)) for tree in trees)
        if name.endswith("FwdOp") and not used:
            yield package.folder / "functional.py", f"no plain function uses {name}"


def interfaces(package: Package) -> Faults:
    for op in package.ops:
        for name, interface in op.interfaces.items():
            about = f"the interface {name!r} of {op.__name__}"
            if not issubclass(interface, KernelInterface):
                yield place_of(op), f"{about} must be a subclass of KernelInterface"
                continue
            request, method = getattr(interface, "request", None), getattr(interface, "forward", None)
            if not (isinstance(request, type) and issubclass(request, CallSpec)):
                yield place_of(interface), f"{about} must name a subclass of CallSpec in `request`"
            elif "__dataclass_fields__" not in vars(request):
                yield place_of(request), f"{request.__name__} must be a frozen dataclass"
            if not (getattr(method, "__isabstractmethod__", False) and method.__doc__):
                yield (
                    place_of(interface),
                    f"{about} needs an abstract forward whose docstring is the contract",
                )
            if not any(issubclass(kernel, interface) for kernel in op.kernel_types.values()):
                yield place_of(op), f"no kernel in kernel_types implements {about}"


def kernels(package: Package) -> Faults:
    for op in package.ops:
        for key, kernel in op.kernel_types.items():
            about = f"the kernel {key!r} of {op.__name__}"
            inherited = [interface for interface in op.interfaces.values() if issubclass(kernel, interface)]
            if not (issubclass(kernel, Kernel) and inherited):
                yield place_of(kernel), f"{about} must inherit Kernel and one of the op's interfaces"
            elif missing := sorted(kernel.__abstractmethods__):
                yield place_of(kernel), f"{about} does not define {', '.join(missing)}"
            else:
                found = parameters_of(kernel.forward)
                for interface in inherited:
                    wanted = parameters_of(getattr(interface, "forward", kernel.forward))
                    # It may implement a wider interface too, whose further parameters have defaults.
                    further = found[len(wanted) :]
                    if found[: len(wanted)] != wanted or any(p.default is Parameter.empty for p in further):
                        yield place_of(kernel), f"{about} must take {mismatch(wanted, found)}"


def precedence(package: Package) -> Faults:
    for op in package.ops:
        types = {key: kernel for key, kernel in op.kernel_types.items() if issubclass(kernel, Kernel)}
        for key, kernel in types.items():
            for other in sorted(set(kernel.preferred_over) - types.keys()):
                yield place_of(kernel), f"{key!r} is preferred over {other!r}, which {op.__name__} lacks"
        for name, interface in op.interfaces.items():
            general = [
                key for key, kernel in types.items() if kernel.general and issubclass(kernel, interface)
            ]
            if len(general) > 1:
                yield (
                    place_of(op),
                    f"the interface {name!r} has several general kernels: {', '.join(general)}",
                )
        try:
            TopologicalSorter({key: kernel.preferred_over for key, kernel in types.items()}).prepare()
        except CycleError as error:
            yield place_of(op), f"preferred_over forms a cycle: {' > '.join(reversed(error.args[1]))}"


def unfinished(package: Package) -> Faults:
    """What ``tileops new-op`` has left to the author."""
    names = {spec.name for spec in package.implemented}
    for path in sorted(package.folder.rglob("*.py")):
        for number, line in enumerate(path.read_text("utf-8", "replace").splitlines(), 1):
            if (left := re.search(r'TODO\((\w+)\): (.*?)"*$', line)) and left[1] in names:
                yield f"{path}:{number}", f"to do: {left[2]}"


RULES = (
    exports,
    forward,
    backward_method,
    generated_members,
    reference,
    functional,
    interfaces,
    kernels,
    precedence,
    unfinished,
)
