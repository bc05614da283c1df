"""The Python in the manual. A page's blocks run in order, and one with a title is a file of the guide's."""

import ast
import os
import re
import shlex
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download

from workspace import ROOT, pages

BLOCK = re.compile(r'^```python(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def script(page):
    return "\n".join(code for title, code in BLOCK.findall((ROOT / page).read_text()) if not title)


def python(*arguments, cwd, status=0, **variables):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("page", [page for page in pages() if script(page)], ids=str)
def test_the_examples_run(page, tmp_path):
    code = script(page)
    for model in re.findall(r'"(HuggingFaceTB/.+?)"', code):
        try:
            hf_hub_download(model, "model.safetensors")
        except OSError as error:
            pytest.skip(f"{model} cannot be fetched: {error}")
    (tmp_path / "example.py").write_text(code)
    python(*(("-m", "pytest") if "def test_" in code else ()), "example.py", cwd=tmp_path)


@pytest.mark.nvcc
def test_the_guide_leads_to_an_implemented_op(tmp_path):
    guide = (ROOT / "docs/adding-an-op.md").read_text()
    new_family, new_op, check = (
        ("-m", "tileops.cli", *shlex.split(line)) for line in re.findall(r"^tileops (.+)$", guide, re.M)
    )
    python(*new_family, cwd=tmp_path)
    root = tmp_path / "tileops-scale"
    source, info = root / "src/tileops/scale", tmp_path / "tileops_scale-0.1.0.dist-info"
    info.mkdir()  # What an editable install amounts to.
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tileops-scale\nVersion: 0.1.0\n")
    (info / "entry_points.txt").write_text("[tileops.families]\nscale = tileops.scale\n")
    installed = {"cwd": root, "PYTHONPATH": f"{tmp_path}{os.pathsep}{root / 'src'}"}

    python(*new_op, **installed)
    assert "to do: compute the outputs" in python(*check, status=1, **installed)
    op = source / "ops/scale_example.py"
    written = re.sub(r'TODO\(ScaleExampleFwdOp\)[^"\n]*', "Multiply by a scalar.", op.read_text())
    for title, code in BLOCK.findall(guide):
        (source / title).write_text(code)
    assert ast.dump(ast.parse(op.read_text())) == ast.dump(ast.parse(written)), "the guide shows another op"
    python(*check, **installed)

    spec = source / "spec.yaml"
    spec.write_text(spec.read_text().replace("status: spec-only", "status: implemented"))
    report = python("-m", "pytest", "-v", "tests", **installed)
    assert re.search(r"compiles.*sm90.* PASSED", report), report
