"""Benchmarks of operators against their peers, and the files that keep the results."""

import importlib
from typing import TYPE_CHECKING, Any

from tileops.bench.results import read_results
from tileops.bench.table import render_table

if TYPE_CHECKING:
    from tileops.bench.case import Case, cases
    from tileops.bench.runner import Runner

__all__ = ["Case", "Runner", "cases", "read_results", "render_table"]

# Lazy, because every pytest run on the machine imports this package for its plugin, and these import torch.
_HOMES = {"Case": "case", "cases": "case", "Runner": "runner"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
