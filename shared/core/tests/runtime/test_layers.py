"""Imports within core go one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import tileops.core

FILES = {path.stem: path for path in Path(tileops.core.__file__).parent.glob("[a-z]*.py")}


def imported_by(name):
    """Those that only a type checker or a function's body makes count too."""
    for node in ast.walk(ast.parse(FILES[name].read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tileops.core"):
            yield from node.module.split(".")[2:] or [alias.name for alias in node.names]


def reach(name):
    return {found for other in imported_by(name) for found in (other, *reach(other))}


def test_there_is_no_cycle():
    assert set(TopologicalSorter({name: imported_by(name) for name in FILES}).static_order()) == set(FILES)


def test_check_select_and_launch_know_nothing_of_what_is_on_top_or_beside():
    assert reach("plan") >= {"check", "dispatch"}
    above = {"op", "boundary", "gradient", "sharding", "tuning", "timer", "accuracy"}
    assert not above & (reach("plan") | reach("program"))
