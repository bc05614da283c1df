"""The last step of a call: a TileLang program, which compiles on first use, once for all processes."""

import hashlib
import inspect
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import c_void_p
from functools import cache, partial, wraps
from itertools import takewhile
from pathlib import Path
from typing import Any, ParamSpec

import torch

from tileops.core import toolchain
from tileops.core.cache import (
    FORMAT_VERSION,
    NO_COMPILE,
    Header,
    cache_dir,
    header_of,
    kernel_path,
    may_compile,
    stored_kernel,
)
from tileops.core.device import DeviceFacts, building_for, compiles, facts_of
from tileops.core.symbolic import concrete, refuse, tracing
from tileops.tiles._importing import TILELANG

P = ParamSpec("P")

_TILES = Path(__file__).parent.parent / "tiles"
_compiled: list[str] = []

_dry_log: ContextVar[list[Any] | None] = ContextVar("tileops_dry_launches", default=None)
_wanted: ContextVar["dict[Program, None] | None"] = ContextVar("tileops_wanted", default=None)


def compile_count() -> int:
    """Return how many programs this process has compiled. One read from the cache does not count."""
    return len(_compiled)


@contextmanager
def dry_launches() -> Iterator[list[Any]]:
    """Collect each program that a call on meta tensors would launch, with its arguments."""
    log: list[Any] = []
    token = _dry_log.set(log)
    try:
        yield log
    finally:
        _dry_log.reset(token)


@contextmanager
def programs_for(facts: DeviceFacts) -> Iterator[Collection["Program"]]:
    """Collect the programs that calls on meta tensors would launch on the stated GPU. None is compiled."""
    wanted: dict[Program, None] = {}
    token = _wanted.set(wanted)
    try:
        with building_for(facts, compile=False):
            yield wanted
    finally:
        _wanted.reset(token)


@contextmanager
def building_together(facts: DeviceFacts, progress: Callable[..., Iterable[Any]] = zip) -> Iterator[None]:
    """`building_for`, but the programs compile side by side, once the block has asked for them all.

    Args:
        progress: Wraps an iterator that advances as each is built. It is also given the programs.
    """
    with programs_for(facts) as wanted:
        yield
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(progress(pool.map(lambda program: program.build(facts), wanted), wanted))


def _by_address(launch: Callable[..., None], *arguments: Any) -> None:
    if (trace := tracing.get()) is not None:
        trace.launches.append((launch, arguments))
        return
    launch(
        *[
            c_void_p(a.data_ptr()) if type(a) is not int and isinstance(a, torch.Tensor) else a
            for a in arguments
        ]
    )


class Program:
    """A TileLang function at fixed compile-time arguments. Launch it as ``program.on(tensor)(*args)``."""

    def __init__(
        self, define: Callable[..., Any], arguments: dict[str, Any], options: toolchain.Options
    ) -> None:
        self._define = define
        self._arguments = arguments
        self._options = options
        self._launchers: dict[int, Callable[..., None]] = {}
        self._built: dict[tuple[int, Path], Path] = {}
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments.items())
        return f"{self._define.__name__}({arguments})"

    def on(self, tensor: torch.Tensor) -> Callable[..., None]:
        """Return a function that launches the program on the current stream of the tensor's device.

        For a meta tensor under `building_for`, the program is compiled and the function does nothing.
        """
        is_traced = tracing.get() is not None
        if is_traced and not self._options.by_address:
            raise refuse(f"{self._define.__name__} takes tensors, not addresses")
        launch = self._launchers.get(tensor.get_device())
        if launch is None:
            if tensor.is_meta:
                if compiles.get():
                    self.build(facts_of(tensor.device))
                elif (wanted := _wanted.get()) is not None:
                    wanted[self] = None
                return partial(_by_address, self._dry_launch) if is_traced else self._dry_launch
            launch = toolchain.load(self.build(facts_of(tensor.device)), tensor.device)
            launch = partial(_by_address, launch) if self._options.by_address else launch
            self._launchers[tensor.get_device()] = launch
        return launch

    def _dry_launch(self, *arguments: Any) -> None:
        if (log := _dry_log.get()) is not None:
            log.append((self, arguments))

    def build(self, facts: DeviceFacts) -> Path:
        """Return the library for a GPU with these facts, compiling it unless it is stored."""
        key = facts.arch, cache_dir()
        with self._lock:
            try:  # The folder may have been cleared since it was built.
                path = self._built[key]
                header = header_of(path)
            except (KeyError, OSError, ValueError):
                path, header = self._stored(facts)
                self._built[key] = path
        if header["shared_bytes"] > facts.smem_budget:
            raise RuntimeError(
                f"{self} takes {header['shared_bytes']} bytes of shared memory, "
                f"and a block on sm_{facts.arch} may take {facts.smem_budget}"
            )
        return path

    def source(self, arch: int) -> str:
        """Return the CUDA C++ that TileLang generates for ``arch``."""
        return toolchain.cuda_source(self._define(**self._arguments), arch, self._options)

    def script(self) -> str:
        """Return the traced IR, as TVM prints it."""
        return toolchain.script(lambda: self._define(**self._arguments))

    @property
    def settings(self) -> tuple[Any, ...]:
        """What decides the compiled code besides the IR: TileLang's version and passes."""
        return TILELANG, sorted(self._options.passes.items()), self._options.by_address

    @property
    def by_address(self) -> bool:
        """Whether it takes addresses in place of tensors."""
        return self._options.by_address

    def path(self, arch: int) -> Path:
        """Return where the cache has the library, or would."""
        return kernel_path(self._name(arch))

    def _stored(self, facts: DeviceFacts) -> tuple[Path, Header]:
        if may_compile():
            return stored_kernel(self._name(facts.arch), lambda: self._compile(facts.arch))
        path = self.path(facts.arch)
        try:
            return path, header_of(path)
        except (OSError, ValueError) as error:
            fault = error.strerror if isinstance(error, OSError) else error
            raise RuntimeError(
                f"{NO_COMPILE} forbids compiling {self}, and {path} cannot be loaded: {fault}. Run "
                f"`tileops precompile --arch {facts.arch} --sms {facts.sm_count}` for this call, with the "
                "versions of the packages that are installed here"
            ) from None

    def _compile(self, arch: int) -> tuple[bytes, Header]:
        library, shared_bytes = toolchain.compile_library(
            partial(self._define, **self._arguments), arch, self._options
        )
        _compiled.append(repr(self))
        return library, {"program": repr(self), "arch": arch, "shared_bytes": shared_bytes}

    def _name(self, arch: int) -> str:
        # Nothing of what is installed here counts, so that any environment finds what another has built.
        sources = _sources_of(Path(inspect.getfile(self._define)).parent), _shared_sources()
        parts = (FORMAT_VERSION, TILELANG, sources, self._define.__module__, self)
        digest = hashlib.sha256(repr(parts).encode()).hexdigest()
        return f"{self._define.__name__.strip('_')}-sm{arch}-{digest[:24]}"


def program(
    passes: dict[str, Any] | None = None, *, by_address: bool = False
) -> Callable[[Callable[P, Any]], Callable[P, Program]]:
    """Make a function that returns a ``T.prim_func`` return a `Program`, the same one for equal arguments.

    The function runs only when the program has to be compiled. Its arguments must be hashable, with a
    ``repr`` that states their value. It may use code from `tileops.tiles` and from the ``kernels`` folder
    that it lies under, or else its own folder: a change to either compiles it anew.

    Args:
        passes: TileLang's pass configuration.
        by_address: Whether the function makes its tensors from ``T.ptr`` parameters. It is launched with
            tensors all the same, or None for one that it does not use, but their shapes are not checked.
    """

    def decorate(define: Callable[P, Any]) -> Callable[P, Program]:
        signature = inspect.signature(define)
        programs: dict[tuple[Any, ...], Program] = {}

        @wraps(define)
        def lookup(*args: P.args, **kwargs: P.kwargs) -> Program:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            values = concrete(tuple(bound.arguments.values()))
            arguments = dict(zip(bound.arguments, values, strict=True))
            fresh = Program(define, arguments, toolchain.Options(passes or {}, by_address))
            return programs.setdefault(values, fresh)

        return lookup

    return decorate


@cache
def _sources_of(folder: Path) -> str:
    packages = takewhile(lambda one: (one / "__init__.py").is_file(), (folder, *folder.parents))
    kernels = next((one for one in packages if one.name == "kernels"), None)
    return _digest(folder.glob("*.py") if kernels is None else kernels.rglob("*.py"))


@cache
def _shared_sources() -> str:
    return _digest([*_TILES.glob("*.py"), Path(toolchain.__file__)])


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(files))).hexdigest()
