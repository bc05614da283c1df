"""The generated pages."""

from dataclasses import replace

import models_page
from manual import performance, reference
from tileops.bench.results import Measured, Results, Row
from workspace import MEMBERS


def row(case, ours):
    peers = {"slow": Measured(90, 0, 0), "quick": Measured(10, 0, 0)}
    return Row("RoPEFwdOp", case, "workloads", (), Measured(ours, 0, 0), peers, 0.5)


def test_the_performance_page_shows_losses_and_what_is_missing(monkeypatch):
    rope = Results("rope", "Card", {}, "", None, (row("won", 2.5), row("lost", 40)))
    stored = {"rope": [rope], "norm": [replace(rope, rows=rope.rows[:1])], "gemm": []}
    monkeypatch.setattr(performance, "_stored", lambda package: stored[package.name])
    files = performance.files(MEMBERS[name] for name in stored)
    overview, of_rope, of_norm = files.pop("performance.md").split("\n## ")
    assert "| [rope](#rope) | Card | 2 | 1 | 1.00x | 0.25x |" in overview
    assert "| [norm](#norm) | Card | 1 | 0 | 4.00x | 4.00x |" in overview
    assert "| gemm | Not measured |" in overview
    assert "| RoPEFwdOp | lost | quick | 40.0 | 0.250x |" in of_rope
    assert "| won |" not in of_rope
    assert "No case is slower than a peer" in of_norm
    assert [name for name, chart in files.items() if "<svg" in chart and name in of_rope] == [
        "charts/rope-0-speed.svg",
        "charts/rope-0-roofline.svg",
    ]


def test_the_reference_states_the_spec():
    gemm = reference.page(MEMBERS["gemm"]).split("## GemmFwdOp\n")[1].split("\n## ")[0]
    assert "op = GemmFwdOp(trans_a=False, trans_b=True, *, target=None)\nd = op(a, b)" in gemm
    assert "| `trans_b` | `bool` | `True` |" in gemm
    assert "`[K, M]` if `trans_a` is `True`" in gemm
    assert "Its gradients come from `GemmBwdOp`" in gemm


def test_the_reference_shows_derived_signatures():
    page = reference.page(MEMBERS["elementwise"])
    assert "op = AddFwdOp(alpha=1, *, scalar=None, target=None)\n" in page
    assert "op = MaskedFillFwdOp(value, *, target=None)\n" in page
    assert "op = ReluFwdOp(*, target=None)\n" in page


def test_the_page_on_models_is_current():
    assert models_page.PAGE.read_text("utf-8") == models_page.page(), "run tools/models_page.py"
