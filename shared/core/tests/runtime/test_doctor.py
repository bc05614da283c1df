"""``tileops doctor``, on a stated machine with one fault at a time."""

import os
from importlib.metadata import version

import pytest
import torch

from tileops.backend import register_kernel_builder
from tileops.cli import doctor, main
from tileops.core import DeviceFacts, cache, stated_facts, targets, toolchain
from tileops.tiles._importing import _takes_tilelangs_cache

H100 = stated_facts(90)
KERNEL = f"some-sm90-{'0' * 24}"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A sound one. Returns a function that changes it, and returns the problems with their remedies."""

    def state(capsys, card=H100, driver=(13, 0), cuda="13.0", nvcc="13.0", knows=90, trial=None, **variables):
        compiler = tmp_path / "cuda/bin/nvcc"
        compiler.parent.mkdir(parents=True)
        if nvcc:
            compiler.write_text(f"#!/bin/sh\necho 'release {nvcc}, compute_80 compute_{knows}'")
            compiler.chmod(0o755)
        monkeypatch.setattr(doctor, "_installed_gpus", lambda: [("Card", card)] if card else [])
        monkeypatch.setattr(doctor, "_driver", lambda: driver)
        monkeypatch.setattr(doctor, "_trial_compile", lambda arch: trial)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        for name, value in {"CUDA_HOME": str(tmp_path / "cuda"), "CXX": "sh", **variables}.items():
            monkeypatch.setenv(name, value)
        status, lines = main(["doctor"]), capsys.readouterr().out.splitlines()
        problems = [f"{line} {lines[at + 1]}" for at, line in enumerate(lines) if line.startswith("PROBLEM")]
        assert status == bool(problems)
        return problems

    return state


def test_a_sound_machine(machine, capsys):
    assert machine(capsys) == []
    assert toolchain.nvcc_archs() == [80, 90]


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        ({"card": None}, "CUDA_VISIBLE_DEVICES"),
        ({"card": DeviceFacts(75, 40, 65536)}, "need sm_80"),
        ({"driver": None}, "install NVIDIA's driver"),
        ({"driver": (12, 8), "nvcc": "12.8"}, "a torch that is built for CUDA 12"),
        ({"driver": (12, 8), "cuda": "12.8"}, "use nvcc 12"),
        ({"cuda": None}, "a CUDA build of torch"),
        ({"nvcc": None}, "which has none; unset it"),
        ({"nvcc": "broken"}, "reinstall it"),
        ({"knows": 86}, "a newer nvcc"),
        ({"CXX": "no-such-compiler"}, "install g++"),
        ({"trial": "no cuda_fp16.h"}, "does not compile: no cuda_fp16.h"),
        ({"TMPDIR": __file__}, "set TMPDIR"),
        ({"TMPDIR": "/tmp/tileops-no-such-folder"}, "set TMPDIR"),
        ({"TILEOPS_CACHE_DIR": f"{__file__}/cache"}, "cannot be written"),
        ({"TILEOPS_NO_COMPILE": "1"}, "fill it with `tileops precompile`"),
    ],
)
def test_each_fault_has_its_remedy(machine, capsys, fault, remedy):
    (problem,) = machine(capsys, **fault)
    assert remedy in problem


def test_a_failed_trial_gives_the_compilers_complaint(monkeypatch):
    def fail(define, arch, options):
        raise RuntimeError("#include <x.h>\nCompilation error:\nk.cu:1: fatal error: x.h: No such file\n")

    monkeypatch.setattr(toolchain, "compile_library", fail)
    assert doctor._trial_compile(90) == "k.cu:1: fatal error: x.h: No such file"


@pytest.mark.nvcc
def test_kernels_compile_with_an_unwritable_home(python, monkeypatch):
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.delenv("TILELANG_CACHE_DIR", raising=False)
    report = python("""
import os
from tileops.cli import main
from tileops.tiles import T

T.prim_func  # Tracing may be what imports TileLang.
assert "TILELANG_CACHE_DIR" not in os.environ
main(["doctor"])
""")
    assert "a trial kernel compiles" in report


def test_tilelangs_cache_is_no_use_if_its_own_version_cannot_be_written(tmp_path):
    assert _takes_tilelangs_cache(tmp_path / "absent/cache")
    assert not list(tmp_path.iterdir())
    (tmp_path / version("tilelang")).touch()
    assert not _takes_tilelangs_cache(tmp_path)


def test_a_serving_host_needs_no_compiler(machine, capsys):
    cache.stored_kernel(KERNEL, lambda: (b"", {"arch": 90, "program": "some()"}))
    assert machine(capsys, nvcc=None, TILEOPS_NO_COMPILE="1") == []


def test_a_damaged_kernel_a_broken_backend_and_a_wrong_version(
    machine, capsys, install, tmp_path, monkeypatch
):
    cache.write_atomically(cache.kernel_path(KERNEL), b"half")
    install("[tileops.backends]\nbroken = toy_faulty\n", toy_faulty="1 / 0")
    monkeypatch.setattr(targets, "_failures", {})
    monkeypatch.setattr(targets, "_loaded", False)
    for registry in (targets._detectors, targets._builders, targets._kernel_types):
        registry.clear()
    metadata = "Metadata-Version: 2.1\nName: tileops-toy\nVersion: 1\nRequires-Dist: tileops-core>=99\n"
    (tmp_path / "site/toy-1.0.dist-info/METADATA").write_text(metadata)
    package, kernel, backend = machine(capsys)
    assert "install 'tileops-core>=99'" in package
    assert f"{KERNEL}.so is damaged" in kernel
    assert "broken fails to load: ZeroDivisionError" in backend


def test_a_builder_for_an_unknown_op_is_listed():
    for op in "GemmFwdOp", "AcmeOnlyFwdOp":
        register_kernel_builder(op, "acme", print)
    assert [line for line in doctor._backends() if "acme" in line.fact] == [
        ("backend", "target 'acme' serves AcmeOnlyFwdOp, which is no known op", "")
    ]
