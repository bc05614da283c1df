"""``tileops doctor``."""

import argparse
import ctypes
import platform
import re
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distributions, version
from typing import Any, NamedTuple

import torch

from tileops.backend.builders import is_known
from tileops.cli import arguments
from tileops.cli.cache import contents
from tileops.core import compiler_process, targets, toolchain
from tileops.core.cache import NO_COMPILE, cache_dir, may_compile
from tileops.core.device import OLDEST_ARCH, DeviceFacts, facts_of, too_old
from tileops.manifest import SpecError, families, family_specs
from tileops.tiles import T
from tileops.tiles._importing import import_tilelang, is_writable


class Line(NamedTuple):
    """A fact. It is a problem if it has a remedy."""

    topic: str
    fact: str
    remedy: str = ""


def main(argv: list[str]) -> int:
    """Report the GPU, driver, compilers, versions, cache and backends, with a remedy for each problem."""
    parser = argparse.ArgumentParser(prog="tileops doctor", description=main.__doc__)
    arguments.add_cache_dir(parser)
    args = parser.parse_args(argv)
    serves_only = not may_compile()
    with warnings.catch_warnings(action="ignore"), arguments.using_cache(args.cache_dir):
        gpus = _installed_gpus()
        archs = {facts.arch for _, facts in gpus if facts.arch >= OLDEST_ARCH}
        lines = [
            *_gpus(gpus),
            *_compilers(archs, serves_only),
            *_versions(),
            *_families(),
            *_cache(archs, serves_only),
            *_backends(),
        ]
    for line in lines:
        print(f"{'PROBLEM' if line.remedy else 'ok':<8} {line.topic:<9} {line.fact}")
        if line.remedy:
            print(f"{'':<18} -> {line.remedy}")
    problems = sum(bool(line.remedy) for line in lines)
    print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'}.")
    return 1 if problems else 0


def _installed_gpus() -> list[tuple[str, DeviceFacts]]:
    devices = [
        torch.device("cuda", at) for at in range(torch.cuda.device_count() * torch.cuda.is_available())
    ]
    return [(torch.cuda.get_device_name(device), facts_of(device)) for device in devices]


def _driver() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver supports."""
    number = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def _gpus(gpus: list[tuple[str, DeviceFacts]]) -> Iterator[Line]:
    for name, facts in gpus:
        fact = f"{name}: --arch {facts.arch} --sms {facts.sm_count}"
        yield Line("GPU", fact, too_old(facts.arch) if facts.arch < OLDEST_ARCH else "")
    if not gpus:
        remedy = (
            "on a machine with one, mend the driver and CUDA_VISIBLE_DEVICES; without one, only CPU tensors "
        )
        yield Line("GPU", "torch sees none", remedy + "and `tileops precompile` work")
    driver, wanted = _driver(), torch.version.cuda
    if wanted is None:
        yield Line("driver", "this torch is built without CUDA", "install a CUDA build of torch")
    elif driver is None:
        yield Line("driver", "none", "install NVIDIA's driver; start a container with `--gpus all`")
    else:
        remedy = f"update the driver, or install a torch that is built for CUDA {driver[0]}"
        fact = f"for CUDA up to {driver[0]}.{driver[1]}; torch is built for {wanted}"
        yield Line("driver", fact, remedy * (driver[0] < int(wanted.split(".")[0])))


def _compilers(archs: set[int], serves_only: bool) -> Iterator[Line]:
    if serves_only:
        yield Line("compiler", f"none is needed, as {NO_COMPILE} is set")
        return
    if needed := toolchain.lack():
        what, _, remedy = needed.partition(": ")
        yield Line("compiler", f"compiling needs {what}", f"{remedy}; or precompile, and set {NO_COMPILE}=1")
        return
    nvcc, release, driver = str(toolchain.find_nvcc()), None, _driver()
    with suppress(OSError):
        text = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
        release = re.search(r"release ((\d+)\.\d+)", text)
    if release is None:
        yield Line("compiler", f"{nvcc} does not run", "reinstall it, or point CUDA_HOME at another toolkit")
        return
    fact = f"nvcc {release[1]} at {nvcc}, and {toolchain.find_host_compiler()}"
    if compiler_process.is_needed():
        fact += f", in a separate process with {compiler_process.folder()}"
    if unknown := archs - set(toolchain.nvcc_archs()):
        yield Line("compiler", fact, f"install a newer nvcc, which knows sm_{min(unknown)}")
    elif driver and int(release[2]) > driver[0]:
        yield Line("compiler", fact, f"the driver cannot load its code; update that, or use nvcc {driver[0]}")
    elif fault := _trial_compile(min(archs, default=OLDEST_ARCH)):
        remedy = "see that nvcc has its headers and accepts this C++ compiler, and that TileLang imports"
        yield Line("compiler", f"{fact}; a trial kernel does not compile: {fault}", remedy)
    else:
        yield Line("compiler", f"{fact}; a trial kernel compiles")


def _trial_compile(arch: int) -> str | None:
    """Take the least of kernels through TileLang, nvcc and the linker, and return what stops it."""
    try:
        if compiler_process.is_needed():
            return compiler_process.call(_trial_compile, arch)
        tilelang = import_tilelang()
        was_enabled = tilelang.is_cache_enabled()
        tilelang.disable_cache()  # With a stored cubin, nvcc would not run.
        try:
            toolchain.compile_library(_trial_kernel, arch, toolchain.Options({}, by_address=False))
        finally:
            if was_enabled:
                tilelang.enable_cache()
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
        return next((line for line in lines if re.search(r"\b(error|fatal)\b\s*:\s*\S", line)), lines[0])
    return None


def _trial_kernel() -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def trial(x: T.Tensor((32,), "float32")) -> None:  # type: ignore[valid-type]
        with T.Kernel(1, threads=32):
            x[T.get_thread_binding()] = 0.0

    return trial


def _versions() -> Iterator[Line]:
    ours = {one.name: one for one in distributions() if (one.name or "").startswith("tileops-")}
    yield Line(
        "versions",
        f"python {platform.python_version()}, torch {torch.__version__}, tilelang {_version('tilelang')}",
    )
    for name, distribution in sorted(ours.items()):
        unmet = [f"'{need}'" for need in compiler_process.unmet_requirements(distribution)]
        yield Line("package", f"{name} {distribution.version}", f"install {' '.join(unmet)}" * bool(unmet))


def _version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def _families() -> Iterator[Line]:
    counts = []
    for family, module in families().items():
        try:
            counts.append(f"{family} {sum(s.status == 'implemented' for s in family_specs(module).values())}")
        except SpecError as error:
            yield Line(
                "ops", f"{family} cannot be read: {error}", "reinstall its package, or update tileops-core"
            )
    if counts:
        yield Line("ops", ", ".join(counts))
    elif not families():
        yield Line("ops", "none", "install a family beside tileops-core")


def _cache(archs: set[int], serves_only: bool) -> Iterator[Line]:
    folder, found = cache_dir(), contents()
    held = ", ".join(f"{len(kernels)} for sm_{arch}" for arch, kernels in sorted(found.kernels.items()))
    fact = f"{folder}; kernels: {held or 'none'}; tuned calls: {found.winners.total()}"
    if serves_only and not (found.kernels and archs <= found.kernels.keys()):
        yield Line(
            "cache", fact, "fill it with `tileops precompile`, or point TILEOPS_CACHE_DIR at one that is"
        )
    elif not serves_only and not is_writable(folder / "kernels"):
        yield Line(
            "cache", fact, f"it cannot be written; set TILEOPS_CACHE_DIR to another, or {NO_COMPILE}=1"
        )
    else:
        yield Line("cache", fact)
    for path in found.damaged:
        yield Line("cache", f"{path} is damaged or unreadable", "remove it, and precompile again if you did")


def _backends() -> Iterator[Line]:
    for name, error in targets.backends().items():
        if error is None:
            yield Line("backend", name)
        else:
            yield Line("backend", f"{name} fails to load: {error!r}", "update or uninstall its package")
    for target, op in targets.served_ops():
        if not is_known(op):
            yield Line("backend", f"target {target!r} serves {op}, which is no known op")
