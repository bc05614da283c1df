"""Runs on record, with meta tensors standing for the GPU's."""

import sys

import pytest
import torch

from tileops import cli
from tileops.bench import read_results
from tileops.core import building_for, stated_facts
from tileops.core.program import Program, program
from tileops.records import capture, command, plugin, sources
from tileops.records.ir import program_digest, script_digest
from tileops.testing import host

TESTS = """
import pytest, torch
from tileops.core import building_for, dispatch, stated_facts
from tileops.sample import ScaleBwdOp, ScaleFwdOp

pytestmark = pytest.mark.gpu
ROWS = 3

@pytest.mark.parametrize("width", [8, 64])
def test_scale(width, pytestconfig):
    pytestconfig.ran.append(width)
    with building_for(stated_facts(90), compile=False), dispatch.prefer("any"):
        ScaleFwdOp(3.0)(torch.empty(ROWS, 2 * width, device="meta")[:, 1 : width + 1])
    if width in pytestconfig.interrupted:
        raise KeyboardInterrupt
    assert width not in pytestconfig.failing

def test_stages(pytestconfig):
    pytestconfig.ran.append("stages")
    with building_for(stated_facts(90), compile=False):
        ScaleBwdOp()(torch.empty(2, 2, device="meta"))
"""


class Family:
    def __init__(self, root):
        self.root = root
        self.tests = root / "tests/test_gpu.py"
        self.results = root / "benchmarks/results/some-card.json"

    def run(self, *options, failing=(), interrupted=()):
        """Return which tests ran."""
        ran = []

        class Options:
            def pytest_configure(self, config):
                config.ran, config.failing, config.interrupted = ran, failing, interrupted

        self.restart()
        pytest.main(
            [str(self.tests), "-q", "--import-mode=importlib", "-pno:cacheprovider", *options], [Options()]
        )
        return ran

    def restart(self):
        plugin._as_first_read.cache_clear()
        sources._definitions.cache_clear()
        for name in [name for name in sys.modules if name.endswith("test_gpu")]:
            del sys.modules[name]

    def stale(self, capsys):
        self.restart()
        capsys.readouterr()
        status = command.main([str(self.root)])
        lines = capsys.readouterr().out.splitlines()[:-1]
        assert status == bool(lines)
        return [line.removeprefix("tests/test_gpu.py::") for line in lines]

    def edit(self, old, new):
        self.tests.write_text(self.tests.read_text().replace(old, new))


@pytest.fixture
def family(plant, monkeypatch):
    root, _ = plant(
        ("tests/test_gpu.py", "", TESTS), ("test_contracts.py", "", None), ("bench_scale.py", "", None)
    )
    monkeypatch.setattr(host, "card", lambda: "Some Card")
    monkeypatch.setattr(plugin, "version", lambda name: "1")
    monkeypatch.setattr(capture, "_DEVICE", "meta")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return Family(root)


def test_a_run_keeps_the_calls_that_were_made_and_not_their_stages(family):
    family.run()
    runs = read_results(family.results).runs
    assert runs["tests/test_gpu.py::test_scale[8]"].calls == (
        'ScaleFwdOp{"factor":3.0} float32[3,8]:16,1+1 @any',
    )
    assert runs["tests/test_gpu.py::test_stages"].calls == ("ScaleBwdOp float32[2,2]",)


@program()
def toy_program(size): ...


def test_clearing_the_kernels_removes_their_fingerprints(tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(cache))
    monkeypatch.setattr(Program, "script", lambda self: SCRIPT)
    program_digest(toy_program(8))
    assert list(cache.glob("ir/*.json"))
    (cache / "ir/notes.json").write_text("")
    assert cli.main(["cache", "--clear", "kernels"]) == 0
    assert [path.name for path in cache.glob("ir/*")] == ["notes.json"]


def test_stale_only_goes_on_from_a_run_that_was_cut_short(family, capsys):
    assert len(family.stale(capsys)) == 3
    assert family.run(failing=[8], interrupted=[64]) == [8, 64]
    assert family.stale(capsys) == [
        "test_scale[8]: failed (some-card.json)",
        "test_scale[64]: it has no run on record",
        "test_stages: it has no run on record",
    ]
    assert family.run("--stale-only", "-k", "stages") == ["stages"]
    assert family.run("--stale-only") == [8, 64]
    assert (family.run("--stale-only"), family.stale(capsys)) == ([], [])
    assert read_results(family.results).gpu_tests == {"passed": 3, "failed": 0, "skipped": 0}


def test_an_edited_test_runs_again_and_a_removed_one_is_forgotten(family):
    family.run()
    family.edit("[8, 64]", "[8, 128]")
    assert family.run("--stale-only") == [128]
    assert len(read_results(family.results).runs) == 3
    family.edit("ROWS = 3", "ROWS = 4  # More.")
    assert family.run("--stale-only") == [8, 128]


def test_a_call_that_is_no_longer_valid_is_named(family, capsys):
    family.run()
    family.results.write_text(family.results.read_text().replace("float32[2,2]", "int8[2,2]"))
    [line] = family.stale(capsys)
    assert line.startswith("test_stages: a dry run refuses ScaleBwdOp int8[2,2]: TypeError")


def test_a_folder_that_is_no_package_is_an_error(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main([str(tmp_path)])
    assert "has no pyproject.toml" in capsys.readouterr().err


def test_watching_leaves_torch_compile_whole(family):
    module = __import__(f"tileops.{next((family.root / 'src/tileops').iterdir()).name}", fromlist=["*"])
    with capture.watching():
        compiled = torch.compile(module.ScaleFwdOp(), fullgraph=True, backend="eager")
        assert compiled(torch.ones(1, 2)).tolist() == [[2, 2]]


def test_ignored_calls_are_left_out(family):
    module = __import__(f"tileops.{next((family.root / 'src/tileops').iterdir()).name}", fromlist=["*"])
    capture.seen.clear()
    with capture.watching(), building_for(stated_facts(90), compile=False):
        with capture.ignoring():
            module.ScaleFwdOp()(torch.ones(1, 8, device="meta"))
        assert not capture.seen
        module.ScaleFwdOp()(torch.ones(1, 8, device="meta"))
    assert len(capture.seen) == 1


SCRIPT = """
@T.prim_func
def main(x: T.handle, unused: T.int32, count: T.int32):
    rows = T.match_buffer(x, (count,))
    for block in T.thread_binding(count, thread="blockIdx.x"):
        with T.sblock("root"):
            a = T.sblock_alloc_buffer((1,), scope="local")
            b = T.sblock_alloc_buffer((1,), scope="local")
            twice: T.int32 = block * 2
            old: T.float32 = rows[twice]
            rows[twice] = T.float32(1.0)
            a[0] = old
            b[0] = T.float32(2.0)
            rows[block] = a[0] - b[0]
"""


@pytest.mark.parametrize(
    ("edits", "same"),
    [
        ([("twice", "double"), ("rows", "y")], True),
        ([("twice: T.int32 = block * 2", ""), ("twice", "block * 2")], True),
        ([("unused: T.int32, count: T.int32", "count: T.int32")], True),
        ([("a = T", "c = T"), ("b = T", "a = T"), ("c = T", "b = T")], True),
        ([("old: T.float32 = rows[twice]", ""), ("old", "rows[twice]")], False),
        ([("a[0] - b[0]", "b[0] - a[0]")], False),
        ([("count: T.int32", "count: T.int64")], False),
        ([("(count,)", "(unused,)")], False),
        ([("block * 2", "block * 3")], False),
        ([("a = T.sblock_alloc_buffer((1,),", 'a = T.sblock_alloc_buffer((1,), "float16",')], False),
    ],
)
def test_what_counts_in_the_ir(edits, same):
    script = SCRIPT
    for old, new in edits:
        assert old in script
        script = script.replace(old, new)
    assert (script_digest(script).digest == script_digest(SCRIPT).digest) == same


def test_the_ir_says_which_arguments_count():
    assert script_digest(SCRIPT).parameters == (2, 0)


def test_code_may_move_and_lose_its_comments(tmp_path):
    def digest(*texts):
        for at, text in enumerate(texts):
            (tmp_path / f"{at}.py").write_text(text)
        return sources.code_digest(tmp_path / f"{at}.py" for at in range(len(texts)))

    first = digest('def f(a, b):\n    """Doc."""\n    c = a - b  # Why.\n    return f"{c:>{a}}"\nN = 1\n')
    assert digest("N = 1\n", 'import os\ndef f(x: int, y):\n    z = x - y\n    return f"{z:>{x}}"\n') == first
    assert digest('def f(a, b):\n    c = b - a\n    return f"{c:>{a}}"\nN = 1\n') != first
    assert digest('def f(a, b):\n    c = a - b\n    return f"{c:<{a}}"\nN = 1\n') != first


def test_a_helper_in_a_module_beside_the_test_counts(tmp_path):
    def digest(folder, used, unused):
        (folder := tmp_path / folder).mkdir()
        (folder / "checks.py").write_text(f"LIMIT = {used}\nOTHER = {unused}\ndef check(x): assert x < LIMIT")
        (folder / "test_a.py").write_text("from checks import check\ndef test_a(): check(0)")
        return sources.definition_digest(folder / "test_a.py", "test_a")

    assert digest("a", 1, 1) == digest("b", 1, 2) != digest("c", 2, 1)


def test_a_test_for_several_gpus_counts_only_once_it_has_run(family, capsys):
    family.edit("def test_stages(pytestconfig):", "def test_stages(pytestconfig):\n    pytest.skip()")
    family.run()
    assert family.stale(capsys) == ["test_stages: skipped (some-card.json)"]
    family.edit("def test_stages", "@pytest.mark.multi_gpu\ndef test_stages")
    family.restart()
    assert command.main([str(family.root)]) == 0
    assert "test_stages needs several GPUs, and has never run" in capsys.readouterr().err
    family.edit("pytest.skip()", "assert False")
    family.run()
    assert family.stale(capsys) == ["test_stages: failed (some-card.json)"]
