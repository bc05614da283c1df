"""The run time's caches: bounded, read without a lock, and all emptied when a choice may have changed."""

import weakref
from collections import OrderedDict
from contextlib import suppress
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

LIMIT = 4096

_all: list["weakref.ref[Memo[Any, Any]]"] = []


class Bounded(OrderedDict[K, V]):
    """A dict that drops its oldest entry when it is full."""

    def put(self, key: K, value: V) -> V:
        if len(self) >= LIMIT and key not in self:
            with suppress(KeyError):  # Another thread has emptied it.
                self.popitem(last=False)
        self[key] = value
        return value


class Memo(Bounded[K, V]):
    """One that `forget` empties."""

    def __init__(self) -> None:
        super().__init__()
        _all.append(weakref.ref(self))


def forget() -> None:
    """Empty every `Memo`. Compiled kernels stay."""
    for reference in _all:
        if memo := reference():
            memo.clear()
