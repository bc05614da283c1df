"""The folder of compiled kernels, and programs that compile into it."""

import errno
import multiprocessing
import os
import runpy
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tileops.core import DeviceFacts, building_for, cache, compile_count, program, stated_facts, toolchain
from tileops.core.program import Program, building_together
from tileops.tiles import T


def stored(log):
    def build():
        with open(log, "a") as file:
            file.write("x")
        time.sleep(0.05)
        return b"library", {"arch": 90}

    path, header = cache.stored_kernel("kernel", build)
    assert path.read_bytes().startswith(b"library")
    assert header == {"format_version": 1, "arch": 90}
    return path


@pytest.fixture
def log(tmp_path):
    return tmp_path / "builds"


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, multiprocessing.get_context("fork").Pool])
def test_of_eight_that_start_together_one_builds(log, pool):
    with pool(8) as workers:
        assert len(set(workers.map(stored, [log] * 8))) == 1
    assert log.read_text() == "x"


def test_a_process_killed_while_it_writes_leaves_nothing_in_the_way(log):
    def die_halfway():
        def write(path, data):
            with open(path, "wb") as file:
                file.write(data[:5])
            os.kill(os.getpid(), signal.SIGKILL)

        Path.write_bytes = write
        stored(log)

    victim = multiprocessing.get_context("fork").Process(target=die_halfway)
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    stored(log)
    assert log.read_text() == "xx"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"L" + data[1:]])
def test_a_damaged_file_is_rebuilt_with_a_warning(log, damage):
    path = stored(log)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(RuntimeWarning, match="rebuilding .* damaged"):
        stored(log)
    stored(log)
    assert log.read_text() == "xx"


def test_a_folder_that_cannot_be_made(log, monkeypatch):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(Path(__file__, "cache")))
    with pytest.warns(RuntimeWarning, match="set TILEOPS_CACHE_DIR"):
        stored(log)


def test_a_full_folder(log, monkeypatch):
    write = Path.write_bytes

    def full(path, data):
        if cache.cache_dir() in path.parents:
            write(path, data[:3])
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.warns(RuntimeWarning, match="No space left"):
        assert cache.cache_dir() not in stored(log).parents
    assert not [path for path in cache.cache_dir().rglob("*") if path.is_file() and path.stat().st_size]


def define_reversal(width):
    rows = T.dynamic("rows")

    @T.prim_func
    def reverse(x: T.Tensor((rows, width), "float32"), y: T.Tensor((rows, width), "float32")):
        with T.Kernel(rows, threads=128) as row:
            line = T.alloc_shared((width,), "float32")
            for i in T.Parallel(width):
                line[i] = x[row, i]
            for i in T.Parallel(width):
                y[row, i] = line[width - 1 - i]

    return reverse


@pytest.mark.nvcc
def test_a_program_compiles_once_and_only_where_it_fits():
    x, before = torch.empty(3, 4096, device="meta"), compile_count()
    reversal = program()(define_reversal)
    assert reversal(4096) is reversal(width=4096)
    with building_for(stated_facts(90), compile=False):
        reversal(4096).on(x)(x, x)
    assert compile_count() == before
    with building_for(stated_facts(90)):
        reversal(4096).on(x)(x, x)
        program()(define_reversal)(4096).on(x)(x, x)  # As a second process would.
    assert compile_count() == before + 1
    with pytest.raises(RuntimeError, match=r"takes 16384 bytes of shared memory.* may take 8192"):
        reversal(4096).build(DeviceFacts(90, 132, 8192))


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.filterwarnings("ignore:rebuilding")
def test_a_kernel_that_is_cleared_after_it_was_built_is_built_again(monkeypatch, harm):
    monkeypatch.setattr(toolchain, "compile_library", lambda *args: (b"library", 0))
    built = program()(define_reversal)(64)
    harm(built.build(stated_facts(90)))
    assert built.build(stated_facts(90)).read_bytes().startswith(b"library")


def test_a_kernels_name_follows_the_toolchain_and_its_whole_kernels_folder(monkeypatch, tmp_path):
    def name():
        names._sources_of.cache_clear()
        names._shared_sources.cache_clear()
        return program()(runpy.run_path(folder / "forward/a.py")["define"])().path(90).name

    names, folder = sys.modules[Program.__module__], tmp_path / "kernels"
    (folder / "forward").mkdir(parents=True)
    for file in "__init__.py", "common.py", "forward/__init__.py", "forward/a.py", "../toolchain.py":
        (folder / file).write_text("def define(): ...\n")
    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "__file__", str(tmp_path / "toolchain.py"))
        seen = [name(), name()]
        for file in "common.py", "../toolchain.py":
            (folder / file).write_text("CHANGED = True\n")
            seen.append(name())
    names._shared_sources.cache_clear()
    assert seen[0] == seen[1]
    assert len(set(seen)) == 3


def test_programs_that_are_built_together_wait_for_the_end_of_the_block(monkeypatch):
    x, reversal, built = torch.empty(3, 64, device="meta"), program()(define_reversal), []
    monkeypatch.setattr(Program, "build", lambda program, facts: built.append(program))
    with building_together(stated_facts(90)):
        for width in (64, 128, 64):
            reversal(width).on(x)(x, x)
        assert not built
    assert sorted(built, key=repr) == [reversal(128), reversal(64)]


@pytest.mark.gpu
def test_a_program_takes_tensors_of_any_length():
    for rows in (1, 300):
        x = torch.randn(rows, 256, device="cuda")
        y = torch.empty_like(x)
        program()(define_reversal)(256).on(x)(x, y)
        assert torch.equal(y, x.flip(1))


def test_without_nvcc_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(toolchain, "has_nvcc", lambda: False)
    with pytest.raises(RuntimeError, match=r"tileops-core\[nvcc\]"):
        program()(define_reversal)(128).build(stated_facts(90))
