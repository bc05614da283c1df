"""Tests for operators: contracts generated from the spec, and a base class for chosen cases."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tileops.testing.base import TestBase
    from tileops.testing.compiling import register_compile_contract
    from tileops.testing.contracts import contract_tests

__all__ = ["TestBase", "contract_tests", "register_compile_contract"]

# Lazy, because every pytest run on the machine imports this package for its plugin, and these import torch.
_HOMES = {"TestBase": "base", "contract_tests": "contracts", "register_compile_contract": "compiling"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
