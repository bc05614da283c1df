"""What a module's ``__getattr__`` raises for a name that it does not have."""

import sys
from collections.abc import Callable, Iterable
from typing import NoReturn


def no_such_name(module: str, name: str, why: str) -> Exception:
    """Return the error for the ``__getattr__`` that calls this."""
    # `from module import name` would put a message of its own in place of an AttributeError's.
    importing = sys._getframe(2).f_code.co_name == "_handle_fromlist"
    return (ImportError if importing else AttributeError)(f"{module} has no {name}: {why}")


def correcting_case(module: str, exported: Iterable[str]) -> Callable[[str], NoReturn]:
    """Return a family's ``__getattr__``, which names the op that differs from a name only in case."""
    ops = {name.lower(): name for name in exported if name.endswith("Op")}

    def missing(name: str) -> NoReturn:
        if name.lower() in ops:
            raise no_such_name(module, name, f"it is spelt {ops[name.lower()]}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return missing
