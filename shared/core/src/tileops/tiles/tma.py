"""TMA copies, which a single thread issues.

``T.tma_copy`` needs the box's size at compile time. It also elects a thread and derives the shared address
anew at each copy, and a loop of those takes longer than the tensor cores need for a narrow tile.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from tileops.tiles.language import T, macro
from tileops.tiles.tile import ROW_BYTES, STRIP, Tile, address

# Values of the driver's CUtensorMap enums.
_DATA_TYPES = {"float16": 6, "bfloat16": 9}
_SWIZZLE_128_BYTES = 3
_PROMOTE_128_BYTES = 2
_MAX_ROWS = 256


def load_tile(tile: Tile, item: Any, start: Any, k: Any, arena: Any, slot: Any, barrier: Any) -> None:
    """Start loading the tile that begins at ``start``, and at ``k`` on the summed axis; zeros past the edge.

    Args:
        slot: The offset of the slot in ``arena``.
        barrier: Counts the bytes that land.
    """
    rows = tile.extent if tile.k_last else tile.depth
    column, top = (k, start) if tile.k_last else (start, k)
    descriptor = _descriptor(tile.matrices, rows // ((rows + _MAX_ROWS - 1) // _MAX_ROWS), STRIP)

    def box(strip: Any, row: Any) -> None:
        place = address(arena, slot + tile.offset + (strip * rows + row) * ROW_BYTES)
        load_box(descriptor, (item, top + row, column + strip * STRIP), place, barrier)

    _boxes(box, (tile.depth if tile.k_last else tile.extent) // STRIP, rows)


def store(
    matrices: Any, corner: tuple[Any, Any, Any], shape: tuple[int, int], arena: Any, place: Any
) -> None:
    """Start storing a box from ``place`` in ``arena`` at ``corner``. What lies past the edge is dropped.

    A box as wide as a strip is swizzled, and a narrower one is plain.
    """
    store_box(_descriptor(matrices, *shape), corner, address(arena, place))


def load_box(descriptor: Any, corner: Sequence[Any], pointer: Any, barrier: Any) -> None:
    """Start loading the box of a `tensor_map` that begins at ``corner``."""
    _issue("tl.tma_load", descriptor, barrier, pointer, *reversed(corner), 0)


def store_box(descriptor: Any, corner: Sequence[Any], pointer: Any) -> None:
    """Start storing the box of a `tensor_map` that begins at ``corner``."""
    _issue("tl.tma_store", descriptor, pointer, *reversed(corner), 0, 0)


def tensor_map(
    data: Any, dtype: str, shape: Sequence[Any], strides: Sequence[Any], box: Sequence[Any]
) -> Any:
    """Describe a 16-bit tensor, with ``strides`` in bytes. A ``box`` as wide as a strip is swizzled.

    TileLang moves this to the host, so it may depend on nothing but the program's parameters.
    """
    return T.create_tma_descriptor(
        *(_DATA_TYPES[dtype], len(shape), data),
        *(*reversed(shape), *reversed(strides), *reversed(box)),
        *(1,) * len(shape),  # The steps within the box.
        *(0, _SWIZZLE_128_BYTES if box[-1] == STRIP else 0, _PROMOTE_128_BYTES, 0),
    )


@macro
def _boxes(box: Any, strips: Any, rows: Any) -> None:
    for strip in T.serial(strips):
        box(strip, 0)
        if rows > _MAX_ROWS:
            box(strip, rows // 2)


def _issue(name: str, *arguments: Any) -> None:
    T.evaluate(T.call_intrin("handle", import_module("tvm.ir").Op.get(name), *arguments))


def _descriptor(matrices: Any, rows: Any, columns: int) -> Any:
    strides = [stride * matrices.dtype.bytes for stride in matrices.strides]
    return tensor_map(matrices.data, str(matrices.dtype), list(matrices.shape), strides, (1, rows, columns))
