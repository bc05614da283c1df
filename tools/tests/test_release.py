"""Releases, in a copy of the repository whose GPU passes are made up."""

import os
import shutil
import subprocess
import sys
from functools import cache

import pytest
from made_up_records import write_passes

from workspace import MEMBERS, ROOT, git

ROPE = "packages/rope"
RESULTS, SOURCE = f"{ROPE}/benchmarks/results/gpu.json", f"{ROPE}/src/tileops/rope"
API = "tools/released_api.txt"
VERSION = MEMBERS["rope"].version
NEXT = f"{VERSION.major}.{VERSION.minor + 1}.0"


class Repository:
    def __init__(self, root):
        self.root = root

    def git(self, *arguments):
        return git(*arguments, cwd=self.root)

    def commit(self, *edits):
        for path, old, new in edits:
            text = (self.root / path).read_text()
            assert old in text, f"{path} has no {old!r}"
            (self.root / path).write_text(text.replace(old, new, 1) if old else text + new)
        self.git("add", ".")
        self.git("commit", "-qm", "Change")

    def state(self):
        return self.git("rev-parse", "HEAD"), self.git("tag"), self.git("status", "--porcelain")

    def release(self, *arguments):
        sources = os.pathsep.join(str(self.root / member.folder / "src") for member in MEMBERS.values())
        # The copy is to use the workspace's uv, and not install one of its own.
        path = f"{os.environ['PATH']}{os.pathsep}{ROOT / '.uv/bin'}"
        done = subprocess.run(
            [sys.executable, self.root / "tools/release.py", *arguments],
            env={**os.environ, "PYTHONPATH": sources, "PATH": path},
            capture_output=True,
            text=True,
            check=False,
        )
        return done.returncode, done.stdout + done.stderr

    def refusal(self, *arguments):
        before = self.state()
        status, text = self.release(*arguments)
        assert (status, self.state()) == (1, before), text
        assert not (self.root / "dist").exists()
        return text


@cache
def tracked():
    return git("ls-files", "--cached", "--others", "--exclude-standard").splitlines()


@pytest.fixture(scope="module")
def passes(tmp_path_factory):
    path = tmp_path_factory.mktemp("results") / "gpu.json"
    write_passes(ROOT / ROPE, path, lambda name: [])
    return path.read_text()


@pytest.fixture
def repository(tmp_path, passes):
    """Core and rope have a tag, and rope a pass of its kernels."""
    for name in tracked():
        if (ROOT / name).is_file() and "/results/" not in name:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / RESULTS).parent.mkdir()
    (tmp_path / RESULTS).write_text(passes)
    made = Repository(tmp_path)
    made.git("init", "-q")
    for key, value in {
        "user.name": "tileops",
        "user.email": "",
        "commit.gpgsign": "no",
        "tag.gpgsign": "no",
    }.items():
        made.git("config", key, value)
    made.commit()
    for name in "core", "rope":
        made.git("tag", MEMBERS[name].tag(MEMBERS[name].version))
    return made


def test_a_dry_run_changes_nothing_and_a_release_one_package(repository, monkeypatch):
    # Each release runs the nightly tests, of which these take minutes.
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k 'not new_lengths and not (every_variant and cpu)'")
    repository.commit((f"{ROPE}/CHANGELOG.md", "# Changelog\n", "# Changelog\n\n## Unreleased\n\nFaster.\n"))
    repository.commit((API, "tileops.rope:rope_tables(", "# tileops.rope:rope_tables("))
    before = repository.state()
    status, text = repository.release("rope", "minor", "--dry-run")
    assert (status, repository.state()) == (0, before), text
    assert f"works beside core {MEMBERS['core'].version}" in text
    assert "The nightly tests of rope pass" in text
    assert not (repository.root / "dist").exists()

    status, text = repository.release("rope", "minor")
    assert status == 0, text
    assert repository.git("describe", "--dirty") == f"tileops-rope-v{NEXT}"
    assert repository.git("diff", "--numstat", "HEAD^", "--", f":!{API}").split("\n") == [
        f"1\t1\t{name}" for name in (f"{ROPE}/CHANGELOG.md", f"{ROPE}/pyproject.toml", "uv.lock")
    ]
    assert f"## {NEXT}\n\nFaster." in (repository.root / ROPE / "CHANGELOG.md").read_text()
    assert "\ntileops.rope:rope_tables(" in (repository.root / API).read_text()
    built = sorted(path.name for path in (repository.root / "dist").iterdir())
    assert built == [f"tileops_rope-{NEXT}-py3-none-any.whl", f"tileops_rope-{NEXT}.tar.gz"]


def test_a_dirty_tree_is_refused(repository):
    (repository.root / "stray.txt").touch()
    assert "the tree is dirty; commit or remove these:\n?? stray.txt" in repository.refusal("rope", "patch")


def test_every_reason_is_given_at_once(repository):
    repository.git("tag", f"tileops-rope-v{NEXT}")
    repository.commit(
        (f"{ROPE}/pyproject.toml", "tileops-core>=", "tileops-core>99,>="),
        (f"{SOURCE}/spec.yaml", "default: false", "default: true"),
        (f"{SOURCE}/__init__.py", "", "del yarn_tables\n"),
    )
    text = repository.refusal("rope", "minor")
    assert f"the tag tileops-rope-v{NEXT} is there already" in text
    assert f"and core is at {MEMBERS['core'].version}" in text
    assert " stale of " in text
    assert "the test has changed (gpu.json)" in text
    assert "RoPEFwdOp: the default of interleaved was False, and is True" in text
    assert "tileops.rope:yarn_tables is gone" in text


def test_a_failure_or_another_tests_pass_is_no_pass(repository):
    """There are as many passes as tests, and one that is missing is of the nightly tier."""
    repository.commit(
        (RESULTS, '["passed"', '["failed"'),
        (RESULTS, "test_gradients_of_every_variant[", "test_of_another_name["),
    )
    text = repository.refusal("rope", "patch")
    assert "rope: 2 stale of" in text
    assert ": failed (gpu.json)" in text
    assert "-cuda]: it has no run on record" in text


def test_core_answers_to_the_ranges_and_kernels_of_the_families(repository):
    repository.commit(
        ("shared/core/src/tileops/tiles/maths.py", "", "# A change.\n"),
        ("shared/core/src/tileops/core/codegen.py", "", "CHANGED = True\n"),
    )
    text = repository.refusal("core", "major")
    assert "packages/gemm asks for tileops-core" in text
    assert "examples/backend asks for tileops-core" in text
    assert "the call path has changed (gpu.json)" in text
    assert "gemm: no GPU pass is on record" in text
    assert "which has other tiles; release core" in repository.refusal("rope", "patch")


def test_a_range_that_admits_a_core_too_old_is_refused(repository):
    repository.commit(
        ("shared/core/src/tileops/manifest/__init__.py", "", "NEW = 1\n"),
        (f"{SOURCE}/__init__.py", "", "from tileops.manifest import NEW\n"),
    )
    text = repository.refusal("rope", "patch")
    assert "cannot import name 'NEW'" in text
    assert f"the wheel does not work beside core {MEMBERS['core'].version}" in text


def test_a_wheel_that_lacks_a_source_is_refused(repository):
    repository.commit((f"{ROPE}/pyproject.toml", "", 'wheel-exclude = ["spec.yaml"]\n'))
    assert "and src differ in tileops/rope/spec.yaml" in repository.refusal("rope", "patch")
