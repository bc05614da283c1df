"""Everything that core asks of TileLang and nvcc. Loading a compiled kernel imports neither."""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, files, version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tileops.core import compiler_process
from tileops.tiles._importing import TILELANG, import_tilelang, is_writable

# Importing TileLang and tracing a program both change state that TileLang shares between threads.
_tracing = threading.Lock()
# Loading a library again would take its kernels from under those who loaded it first.
_loading = threading.Lock()


class Options(NamedTuple):
    """How a program is compiled; see `program`."""

    passes: dict[str, Any]
    by_address: bool


def find_nvcc() -> str | None:
    """Return the CUDA compiler that TileLang would take, if it is there."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return shutil.which(Path(home, "bin", "nvcc"))
    if on_path := shutil.which("nvcc"):
        return on_path
    try:
        packaged = [str(file.locate()) for file in files("nvidia-cuda-nvcc") or () if file.name == "nvcc"]
    except PackageNotFoundError:
        packaged = []
    return shutil.which(packaged[0] if packaged else "/usr/local/cuda/bin/nvcc")


def has_nvcc() -> bool:
    return find_nvcc() is not None


def find_host_compiler() -> str | None:
    """Return the C++ compiler that builds a kernel's launcher, if there is one."""
    chosen = os.environ.get("CXX") or os.environ.get("CC")
    return next(filter(None, map(shutil.which, [chosen] if chosen else ["g++", "clang++", "c++"])), None)


def lack() -> str | None:
    """Return what this machine needs before it can compile, and how to get it; or None."""
    if compiler_process.is_needed() and not compiler_process.is_installed():
        return f"TileLang {TILELANG}, where this has {version('tilelang')}: run `tileops setup-compiler`"
    if not has_nvcc():
        home = next((name for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)), None)
        first = f"{home} is {os.environ[home]}, which has none; unset it, and " if home else ""
        return f"nvcc: {first}install the CUDA toolkit, or `pip install 'tileops-core[nvcc]'`"
    if find_host_compiler() is None:
        return "a C++ compiler: install g++, or name another in CXX"
    # Python would go on to another folder, but nvcc tries only this one.
    if not is_writable(folder := Path(os.environ.get("TMPDIR") or "/tmp")) or not folder.is_dir():
        return f"a folder for temporary files: set TMPDIR to one that can be written, which {folder} cannot"
    return None


def nvcc_archs() -> list[int]:
    """Return the architectures that the CUDA compiler knows. Empty if it does not say."""
    try:
        done = subprocess.run(
            [str(find_nvcc()), "--list-gpu-arch"], capture_output=True, text=True, check=False
        )
    except OSError:
        return []
    return sorted(map(int, re.findall(r"compute_(\d+)", done.stdout)))


def compile_library(define: Callable[[], Any], arch: int, options: Options) -> tuple[bytes, int]:
    """Return a shared library that launches ``define()``, and the shared memory that a block takes."""
    if needed := lack():
        raise RuntimeError(f"compiling a kernel needs {needed}")
    if compiler_process.is_needed():
        return compiler_process.call(compile_library, define, arch, options)
    try:
        return _compile(define, arch, options)
    except Exception:
        if (known := nvcc_archs()) and arch not in known:
            raise RuntimeError(f"{find_nvcc()} does not know sm_{arch}; install a newer nvcc") from None
        raise


def _compile(define: Callable[[], Any], arch: int, options: Options) -> tuple[bytes, int]:
    with _tracing:
        tilelang = import_tilelang()
        function = define()
    try:
        artifact = _lower(function, arch, options, binary=True)
    except (OSError, ValueError):
        # TileLang keeps cubins in a cache of its own, and fails if that is read-only or damaged.
        tilelang.disable_cache()
        artifact = _lower(function, arch, options, binary=True)
    with tempfile.TemporaryDirectory(prefix="tileops-") as folder:
        library = Path(folder, "kernel.so")
        artifact.rt_mod.export_library(str(library))
        return library.read_bytes(), _shared_bytes(artifact)


def script(define: Callable[[], Any]) -> str:
    """Return the IR of ``define()`` as text."""
    with _tracing:
        return str(define().script(show_meta=True))


def cuda_source(function: Any, arch: int, options: Options) -> str:
    """Return the CUDA C++ of a ``T.prim_func``."""
    return str(_lower(function, arch, options, binary=False).kernel_source)


def load(library: Path, device: torch.device) -> Callable[..., None]:
    """Return a function that launches a library from `compile_library` on the device's current stream."""
    with _loading:
        main = _main(library)
    return partial(main, torch.empty(0, dtype=torch.uint8, device=device))


@cache
def _main(library: Path) -> Any:
    return _runtime().load_module(str(library))["main"]


def _anchored(function: Any, by_address: bool) -> Any:
    """Give a function an empty tensor as its first parameter, from which a launch takes device and stream.

    The program's own parameters may then all be addresses and sizes, which are cheaper to pass.
    """
    from tvm import tirx

    params, tensors = list(function.params), dict(function.buffer_map)
    if by_address:
        params, tensors = [tensors[param].data if param in tensors else param for param in params], {}
    handle = tirx.Var("anchor_handle", "handle")
    tensors[handle] = tirx.decl_buffer((0,), "uint8", name="anchor")
    anchored = tirx.PrimFunc([handle, *params], function.body, buffer_map=tensors, attrs=function.attrs)
    return anchored.with_attr("global_symbol", "main")


def _lower(function: Any, arch: int, options: Options, *, binary: bool) -> Any:
    tilelang = import_tilelang()
    tvm = tilelang.tvm

    # From Hopper on, the suffix admits the instructions that only that architecture has.
    target = tvm.target.Target({"kind": "cuda", "arch": f"sm_{arch}{'a' if arch >= 90 else ''}"})
    function = _anchored(function, options.by_address)
    with tvm.transform.PassContext(opt_level=3, config=options.passes), target:
        return tilelang.lower(function, target, enable_host_codegen=binary, enable_device_compile=binary)


def _shared_bytes(artifact: Any) -> int:
    kernels = artifact.device_mod.functions.values()
    # Barriers are static, and are padded to the alignment of the dynamic part.
    barriers = 1024 if "reinterpret_cast<Barrier*>" in str(artifact.kernel_source) else 0
    return barriers + max(int(kernel.attrs.get("dyn_shared_memory_buf", 0)) for kernel in kernels)


@cache
def _runtime() -> Any:
    import tvm_ffi

    for package, pattern in (("z3", "lib/libz3.so.*"), ("tilelang", "lib/libtilelang.so")):
        found = importlib.util.find_spec(package)
        if found is None or found.origin is None:
            raise ImportError(f"launching a kernel needs the package {package}, which is not installed")
        ctypes.CDLL(str(min(Path(found.origin).parent.glob(pattern))), os.RTLD_GLOBAL | os.RTLD_LAZY)
    return tvm_ffi
