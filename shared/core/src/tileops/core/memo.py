"""The per-shape caches: bounded, read without a lock, and all emptied when a choice may have changed."""

import weakref
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")

LIMIT = 4096

_all: list["weakref.ref[Memo[Any, Any]]"] = []


class Memo(dict[K, V]):
    """A dict that starts over when it is full. Misses are cheap, so nothing tracks which entry is old."""

    def __init__(self) -> None:
        _all.append(weakref.ref(self))

    def put(self, key: K, value: V) -> V:
        if len(self) >= LIMIT:
            self.clear()
        self[key] = value
        return value


def forget() -> None:
    """Empty every `Memo`. Compiled kernels stay."""
    for reference in _all:
        if memo := reference():
            memo.clear()
