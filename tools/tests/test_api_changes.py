"""Which edits of a package count as breaking its callers."""

import importlib
import sys

import pytest

import api_changes
from api_changes import breaks, read
from public_api import entries, public_names

SOURCES = {
    "__init__": """
from plant.ops import Error, Op, ScaleOp, scale
__all__ = ["Error", "Op", "ScaleOp", "scale"]
""",
    "ops": """
import inspect

class Error(ValueError): ...

class Op:
    def build(self, *inputs, arch=90): ...
    @property
    def params(self): ...

class ScaleOp(Op):
    def __init__(self, factor=2.0, *, target=None): ...

def scale(x, bias=None, factor=2.0): ...

def helper(x): ...
""",
    "tiles/ring": """
from dataclasses import dataclass

STAGES = 4

@dataclass(frozen=True)
class Ring:
    arena: int
    slot: int

def advance(ring): ...

def _step(ring): ...
""",
}
DERIVED = """    pass
def init(self, *args, **kwargs): ...
init.__signature__ = inspect.signature(lambda self, factor=2.0, *, target=None: None)
ScaleOp.__init__ = init
"""
WRITTEN = "    def __init__(self, factor=2.0, *, target=None): ...\n"
AS_PROPERTY = "    stage: int\n    slot = property(lambda self: self.stage)\n"


@pytest.fixture
def after(tmp_path, monkeypatch):
    """Return the breaks between the package above and an edit of it."""

    def forget():
        for name in [name for name in sys.modules if name.split(".")[0] == "plant"]:
            del sys.modules[name]

    def install(folder, sources):
        for name, text in sources.items():
            path = tmp_path / folder / "plant" / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        forget()
        monkeypatch.setattr(sys, "path", [str(tmp_path / folder), *search_path])
        importlib.invalidate_caches()
        return tmp_path / folder

    def compare(old, new, sources=SOURCES):
        released = read("\n".join(map(str, entries(public_names(install("old", SOURCES))))))
        assert any(old in text for text in SOURCES.values())
        install("new", {name: text.replace(old, new) for name, text in sources.items()})
        return list(breaks(released))

    search_path = list(sys.path)
    yield compare
    forget()


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("def advance(", "def step(", "plant.tiles.ring:advance is gone"),
        ("STAGES = 4", "", "plant.tiles.ring:STAGES is gone"),
        ("def build(", "def compile(", "plant:Op.build is gone"),
        ("def advance(ring): ...", "advance = 1", "advance is no longer a function"),
        ("    @property\n", "", "plant:Op.params was an attribute, and is a method"),
        (
            "Error(ValueError)",
            "Error(KeyError)",
            "plant:Error is no longer a subclass of builtins:ValueError",
        ),
        ("bias=None, factor=2.0)", "bias=None)", "plant:scale(factor): parameter was removed"),
        ("bias=None, factor=2.0)", "*args, **kwargs)", "plant:scale(bias): parameter was removed"),
        ("bias=None", "offset=None", "plant:scale(bias): parameter was removed"),
        ("bias=None, factor=2.0)", "factor=2.0, bias=None)", "(bias): positional parameter was moved"),
        ("bias=None, factor", "bias=None, *, factor", "plant:scale(factor): parameter kind was changed"),
        ("bias=None", "bias", "plant:scale(bias): parameter is now required"),
        ("arch=90", "arch=80", "plant:Op.build(arch): parameter default was changed from 90 to 80"),
        ("target=None", "target=None, mode", "plant:ScaleOp(mode): parameter was added as required"),
        (WRITTEN, DERIVED.replace("2.0", "3.0"), "plant:ScaleOp(factor): parameter default was changed"),
        (
            WRITTEN,
            WRITTEN + "    def build(self, *inputs): ...\n",
            "ScaleOp.build(arch): parameter was removed",
        ),
        ("    slot: int\n", "    stage: int\n", "plant.tiles.ring:Ring(slot): parameter was removed"),
        ("    slot: int\n", AS_PROPERTY + "    phase: int\n", "Ring(phase): parameter was added as required"),
    ],
)
def test_a_break_is_reported(after, old, new, fault):
    assert fault in after(old, new)[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("bias=None, factor=2.0)", "bias=None, factor=2.0, out=None)"),
        ("*inputs", "*tensors"),
        ("def helper(x)", "def other(y)"),
        ("def _step(ring)", "def _next(pipeline)"),
        ("from dataclasses import dataclass", "from dataclasses import dataclass, field"),
        ("def advance(ring): ...", "def step(ring): ...\nadvance = step"),
        ("class ScaleOp(Op):\n" + WRITTEN, f"class Scale(Op):\n{WRITTEN}ScaleOp = Scale\n"),
        (WRITTEN, DERIVED),
        ("    slot: int\n", AS_PROPERTY),
    ],
)
def test_a_compatible_change_is_not(after, old, new):
    assert after(old, new) == []


@pytest.mark.parametrize("kept", [True, False])
def test_a_moved_module_must_leave_its_names_behind(after, kept):
    sources = {name.replace("ring", "pipeline"): text for name, text in SOURCES.items()}
    if kept:
        sources["tiles/ring"] = "from plant.tiles.pipeline import *"
    gone = [fault.split()[0] for fault in after("Ring", "Ring", sources)]
    assert gone == ([] if kept else [f"plant.tiles.ring:{name}" for name in ("Ring", "STAGES", "advance")])


def test_writing_one_package_leaves_the_others_as_released(tmp_path, monkeypatch):
    monkeypatch.setattr(api_changes, "SNAPSHOT", tmp_path / "api.txt")
    api_changes.SNAPSHOT.write_text("tileops.gemm:lost(x)\ntileops.rope:lost(x)\n")
    assert [fault.split()[0] for fault in api_changes.package_breaks("rope")] == ["tileops.rope:lost"]
    written = read(api_changes.snapshot(["rope"]))
    assert [name for name in written if not name.startswith("tileops.rope")] == ["tileops.gemm:lost"]
    assert "tileops.rope:lost" not in written
    assert written["tileops.rope:RoPEFwdOp"].bases == ("tileops.core:Op",)
