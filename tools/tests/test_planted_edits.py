"""Which records go stale when a copy of the real sources is edited."""

import os
import shutil
import subprocess
import sys

import pytest
from made_up_records import write_passes

from workspace import MEMBERS, ROOT

QKV = "bfloat16[2,1024,8,128] " * 3
CALLS = {
    "test_causal": [f'GQADenseFwdOp{{"is_causal":true}} {QKV}'],
    "test_unmasked": [f"GQADenseFwdOp {QKV}"],
    "test_gemm": ["GemmFwdOp bfloat16[1024,512] bfloat16[1024,512]"],
    "test_smoke": ['RMSNormFwdOp{"normalized_shape":[512]} bfloat16[8,512] bfloat16[512]'],
}
TESTS = """
import pytest

pytestmark = pytest.mark.gpu

def test_causal(): ...
def test_unmasked(): ...
def test_gemm(): ...
@pytest.mark.smoke
def test_smoke(): ...
"""
PREFILL = "attention/kernels/forward/forward_wgmma.py"
LAUNCHES = "what it launches has changed"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    shutil.copy(ROOT / MEMBERS["attention"].folder / "pyproject.toml", folder)
    (folder / "tests").mkdir()
    (folder / "tests/test_on_record.py").write_text(TESTS)
    write_passes(folder, folder / "benchmarks/results/gpu.json", CALLS.get)
    return folder


@pytest.mark.parametrize(
    ("edits", "stale"),
    [
        pytest.param(
            [
                ("tiles/wgmma.py", "    ptx_type, depth = ", "    # A comment.\n    ptx_type, depth = "),
                (PREFILL, "has_more", "goes_on"),
                (PREFILL, "_wait_for_pv", "_await_output"),
                (
                    "core/codegen.py",
                    "        offset = self.atom(",
                    "        # A comment.\n        offset = self.atom(",
                ),
            ],
            {},
            id="comment-and-renames",
        ),
        pytest.param(
            [("attention/ops/base.py", "0 if self.is_causal", "1 if self.is_causal")],
            {"test_causal": LAUNCHES},
            id="causal-mask",
        ),
        pytest.param(
            [(PREFILL, "    cta.v_pipeline.consumer_wait()", "")],
            {"test_causal": LAUNCHES, "test_unmasked": LAUNCHES},
            id="dropped-barrier",
        ),
        pytest.param(
            [("core/codegen.py", "pointer({start} + {offset})", "pointer({start} - {offset})")],
            {"test_smoke": "the call path has changed"},
            id="launch-addresses",
        ),
    ],
)
def test_an_edit_makes_stale_what_it_changes(package, tmp_path, edits, stale):
    sources = tmp_path / "tileops"
    for name in ("core", "attention"):
        shutil.copytree(ROOT / MEMBERS[name].folder / "src/tileops", sources, dirs_exist_ok=True)
    for path, old, new in edits:
        text = (sources / path).read_text()
        assert old in text
        (sources / path).write_text(text.replace(old, new))
    done = subprocess.run(
        [sys.executable, "-m", "tileops.cli", "records", package],
        env={**os.environ, "PYTHONPATH": str(tmp_path), "TILEOPS_CACHE_DIR": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout.splitlines() == [
        *(f"tests/test_on_record.py::{name}: {reason} (gpu.json)" for name, reason in stale.items()),
        f"attention: {len(stale)} stale of 4 GPU tests and benchmarks",
    ], done.stderr
    assert done.returncode == bool(stale)
