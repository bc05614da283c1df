"""What backends have registered, and which target serves a call."""

import inspect
import threading
import warnings
from collections.abc import Callable, Collection
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import torch

from tileops.core import memo
from tileops.core.errors import AmbiguousTargetError, BackendError, UnknownTargetError
from tileops.core.kernel import Kernel, KernelInterface
from tileops.manifest import Binding

Builder = Callable[[Any, Binding, torch.device], Callable[..., Any]]

BUILTIN = "builtin"
"""The target that stands for an op's own kernels."""

EVERY_OP = "*"
_GROUP = "tileops.backends"
_TORCH = EntryPoint("torch", "tileops.backend.torch_target:register", _GROUP)

_detectors: dict[str, Callable[[torch.device], bool]] = {}
_builders: dict[tuple[str, str], Builder] = {}
_kernel_types: dict[tuple[type, str], type[Kernel]] = {}
_own_keys: set[tuple[type, str]] = set()
_default: str | None = None
_loading = threading.RLock()
_loaded = False
_failures: dict[str, Exception] = {}


def register_detector(target: str, detect: Callable[[torch.device], bool]) -> None:
    """Let ``target`` serve the calls that name no target, on each device for which ``detect`` is true."""
    _check_name(target)
    _add(_detectors, target, detect, f"a detector of target {target!r}")


def add_builder(op: str, target: str, build: Builder) -> None:
    """Register what `tileops.backend.register_kernel_builder` was given, once that has checked ``op``."""
    _check_name(target)
    _add(_builders, (target, op), build, f"a builder of {op} for target {target!r}")


def register_kernel_type(key: str, kernel_type: type[Kernel]) -> None:
    """Add ``kernel_type`` under ``key`` to the kernels of every op that uses the interface it inherits."""
    if not (isinstance(kernel_type, type) and issubclass(kernel_type, Kernel)):
        raise TypeError(f"kernel_type must be a subclass of Kernel, got {kernel_type!r}")
    interfaces = [
        base
        for base in kernel_type.__mro__
        if issubclass(base, KernelInterface) and base is not KernelInterface and not issubclass(base, Kernel)
    ]
    if not interfaces or inspect.isabstract(kernel_type):
        raise TypeError(f"{kernel_type.__name__} must inherit a kernel interface and implement all of it")
    if (interfaces[0], key) in _own_keys:
        raise BackendError(f"{interfaces[0].__name__} already has a kernel {key!r}")
    _add(_kernel_types, (interfaces[0], key), kernel_type, f"a kernel {key!r} of {interfaces[0].__name__}")


def set_default_target(target: str | None) -> None:
    """Have ``target`` serve every op that names none, in all threads. None leaves it to the detectors."""
    global _default
    check_known(target)
    _default = target
    memo.forget()


def check_known(target: str | None) -> None:
    """Raise unless ``target`` is None, `BUILTIN` or registered."""
    if target is None or target == BUILTIN:
        return
    if not isinstance(target, str):
        raise TypeError(f"target must be the name of a target or None, got {target!r}")
    _load_backends()
    known = {BUILTIN, *_detectors, *(name for name, _ in _builders)}
    if target not in known:
        raise UnknownTargetError(f"target must be one of {', '.join(sorted(known))}, got {target!r}")


def resolve(target: str | None, device: torch.device) -> str:
    """Return the target that serves ``device`` for an op that was constructed with ``target``."""
    _load_backends()
    if named := target or _default:
        return named
    if device.type == "meta":
        return BUILTIN
    claims = [name for name in _detectors if _claims(name, device)]
    if len(claims) > 1:
        raise AmbiguousTargetError(
            f"targets {' and '.join(sorted(claims))} claim {device}; "
            "choose one with target= or set_default_target"
        )
    return claims[0] if claims else BUILTIN


def builder(target: str, op: str) -> Builder | None:
    """Return what ``target`` registered under exactly this op name."""
    return _builders.get((target, op))


def served_ops() -> list[tuple[str, str]]:
    """Return the target and the op name of each builder."""
    _load_backends()
    return list(_builders)


def reserve_keys(interface: type, keys: Collection[str]) -> None:
    """Keep backends from taking the keys of an op's own kernels."""
    _own_keys.update((interface, key) for key in keys)


def added_kernel_types(interface: type) -> dict[str, type[Kernel]]:
    """Return the implementations of ``interface`` that backends have registered."""
    _load_backends()
    return {key: kernel for (_, key), kernel in _kernel_types.items() if issubclass(kernel, interface)}


def backends() -> dict[str, Exception | None]:
    """Return each installed backend by name, with what kept it from loading."""
    _load_backends()
    return {entry.name: _failures.get(entry.name) for entry in (_TORCH, *entry_points(group=_GROUP))}


def _check_name(target: str) -> None:
    if not isinstance(target, str):
        raise TypeError(f"target must be a name, got {target!r}")
    if target in ("", BUILTIN):
        raise BackendError(f"a backend cannot call its target {target!r}")


def _add(registry: dict[Any, Any], key: object, value: object, what: str) -> None:
    if not callable(value):
        raise TypeError(f"{what} must be callable, got {value!r}")
    _load_backends()
    with _loading:
        if key in registry:
            raise BackendError(f"{what} is already registered")
        registry[key] = value
    memo.forget()


def _claims(target: str, device: torch.device) -> bool:
    try:
        return _detectors[target](device)
    except Exception as error:
        message = f"the detector of target {target!r} failed on {device}: {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False


def _load_backends() -> None:
    global _loaded
    with _loading:
        if not _loaded:
            _loaded = True  # Set first, because a backend's registrations come back here.
            for entry in (_TORCH, *entry_points(group=_GROUP)):
                _load(entry)


def _load(entry: EntryPoint) -> None:
    registries: tuple[dict[Any, Any], ...] = (_detectors, _builders, _kernel_types)
    global _default
    before, default = [set(registry) for registry in registries], _default
    try:
        if callable(loaded := entry.load()):
            loaded()
    except Exception as error:
        for registry, keys in zip(registries, before, strict=True):
            for key in registry.keys() - keys:
                del registry[key]
        _default = default
        memo.forget()
        _failures[entry.name] = error
        message = f"backend {entry.name!r} ({entry.value}) failed to load and is left out: {error!r}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
