"""Running a script under compute-sanitizer, which sees faults that leave the results right."""

import os
import shutil
import subprocess
import sys

import pytest

from tileops.testing.subject import require

_REPORTING = "import tileops.records.capture; tileops.records.capture.report_to_the_test()\n"


def memcheck(source: str, *arguments: str) -> None:
    """Fail if the Python ``source`` does, or if one of its kernels touches memory outside a tensor."""
    _run("memcheck", "ERROR SUMMARY: 0 errors", source, arguments)


def racecheck(source: str, *arguments: str) -> None:
    """Fail if the Python ``source`` does, or if no barrier orders two accesses to the same shared memory.

    The tool counts only a thread's own arrival at an mbarrier, and not an elected lane's for its warp.
    """
    _run("racecheck", "RACECHECK SUMMARY: 0 hazards", source, arguments)


def _run(name: str, clean_summary: str, source: str, arguments: tuple[str, ...]) -> None:
    if shutil.which("compute-sanitizer") is None:
        pytest.skip("no compute-sanitizer")
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # Else a tensor has others beside it.
    # It compiles in a first run, so that nvcc is not under the tool.
    subprocess.run([sys.executable, "-c", _REPORTING + source, *arguments], check=True, env=environment)
    command = [sys.executable, "-c", source, *arguments]
    tool = ["compute-sanitizer", "--tool", name]
    done = subprocess.run([*tool, *command], capture_output=True, text=True, check=False, env=environment)
    require(done.returncode == 0 and clean_summary in done.stdout, done.stdout + done.stderr)
