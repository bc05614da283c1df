"""Layouts to state with ``T.annotate_layout`` where TileLang would infer a worse one."""

from importlib import import_module
from typing import Any

from tileops.tiles.language import T


def swizzled(buffer: Any) -> Any:
    """Return the widest swizzle that TMA and WGMMA can use for a shared buffer."""
    return import_module("tilelang.layout").make_swizzled_layout(buffer)


def accumulator(fragment: Any) -> Any:
    """Return the layout of a WGMMA result in which each warp holds 16 whole rows."""
    return T.Fragment(
        fragment.shape,
        forward_thread_fn=lambda i, j: i // 16 * 32 + i % 8 * 4 + j % 8 // 2,
        forward_index_fn=lambda i, j: j // 8 * 4 + i % 16 // 8 * 2 + j % 2,
    )
