"""TMA loads and stores, which a single thread issues.

``T.tma_copy`` needs the box's size at compile time. It also elects a thread and derives the shared address
anew at each copy, and a loop of those takes longer than the tensor cores need for a narrow tile.

Shapes, strides and coordinates are in torch's order here, with the contiguous axis last.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from tileops.tiles.language import Buffer, Expr, T, macro
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS, OperandTile, Tile, _as_operand, address

# Values of the driver's CUtensorMap enums.
_DATA_TYPES = {"float16": 6, "bfloat16": 9, "float32": 11}  # A load rounds the last to TF32.
_SWIZZLE_128_BYTES = 3
_L2_PROMOTION_128_BYTES = 2
_MAX_BOX_ROWS = 256


def tensor_map(
    data: Expr,
    dtype: str,
    shape: Sequence[Expr],
    strides: Sequence[Expr],
    box: Sequence[Expr],
    steps: Sequence[int] | None = None,
) -> Expr:
    """Return the descriptor of a tensor, with ``strides`` in bytes. A ``box`` 128 bytes wide is swizzled.

    TileLang moves this to the host, so it may depend on nothing but the program's parameters.

    Args:
        steps: How far apart the elements of the box are on each axis, if they are not adjacent. The box then
            counts those that it skips too.
    """
    element_strides = steps or (1,) * len(shape)
    swizzle = _SWIZZLE_128_BYTES if box[-1] * T.dtype(dtype).bytes == SWIZZLE_BYTES else 0
    return T.create_tma_descriptor(
        *(_DATA_TYPES[dtype], len(shape), data),
        *(*reversed(shape), *reversed(strides), *reversed(box), *reversed(element_strides)),
        *(0, swizzle, _L2_PROMOTION_128_BYTES, 0),  # No interleaving, and zeros out of bounds.
    )


def issue_load(descriptor: Expr, coords: Sequence[Expr], pointer: Expr, barrier: Expr) -> None:
    """Start loading the box of a `tensor_map` at ``coords``. ``barrier`` counts the bytes that land."""
    _issue("tl.tma_load", descriptor, barrier, pointer, *reversed(coords), 0)


def issue_store(descriptor: Expr, coords: Sequence[Expr], pointer: Expr, *, add: bool = False) -> None:
    """Start storing the box of a `tensor_map` at ``coords``; or with ``add``, adding it to what is there."""
    _issue("tl.tma_store", descriptor, pointer, *reversed(coords), int(add), 0)


def load_operand(
    tile: OperandTile, batch: Expr, mn: Expr, k: Expr, smem: Buffer, stage_offset: Expr, barrier: Expr
) -> None:
    """Start loading the tile that begins at ``(batch, mn, k)`` into a stage, with zeros out of bounds."""
    rows, columns = (tile.mn, tile.k) if tile.k_major else (tile.k, tile.mn)
    first_row, first_column = (mn, k) if tile.k_major else (k, mn)
    boxes_per_panel = (rows + _MAX_BOX_ROWS - 1) // _MAX_BOX_ROWS
    descriptor = _matrix_map(tile.tensor, rows // boxes_per_panel, SWIZZLE_ELEMENTS)

    def load(panel: Expr, row: Expr) -> None:
        pointer = address(smem, stage_offset + tile.offset + (panel * rows + row) * SWIZZLE_BYTES)
        coords = batch, first_row + row, first_column + panel * SWIZZLE_ELEMENTS
        issue_load(descriptor, coords, pointer, barrier)

    _for_each_box(load, columns // SWIZZLE_ELEMENTS, rows)


def store_tile(
    tensor: Buffer,
    coords: tuple[Expr, Expr, Expr],
    box: tuple[int, int],
    smem: Buffer,
    offset: Expr,
    *,
    add: bool = False,
) -> None:
    """`issue_store` of a ``box`` from byte ``offset`` of ``smem``. What lies out of bounds is dropped.

    A box that is 64 wide is swizzled in shared memory, and a narrower one is row-major.
    """
    issue_store(_matrix_map(tensor, *box), coords, address(smem, offset), add=add)


@macro
def _for_each_box(load: Callable[[Expr, Expr], None], panels: Expr, rows: Expr) -> None:
    for panel in T.serial(panels):
        load(panel, 0)
        if rows > _MAX_BOX_ROWS:
            load(panel, rows // 2)


def _issue(name: str, *arguments: Expr) -> None:
    T.evaluate(T.call_intrin("handle", import_module("tvm.ir").Op.get(name), *arguments))


def _matrix_map(tensor: Buffer, rows: Expr, columns: int) -> Expr:
    strides = [stride * tensor.dtype.bytes for stride in tensor.strides]
    return tensor_map(tensor.data, str(tensor.dtype), list(tensor.shape), strides, (1, rows, columns))


# Compatibility only: the older names, which released kernels import.


def load_tile(tile: Tile, item: Any, start: Any, k: Any, arena: Any, slot: Any, barrier: Any) -> None:
    """`load_operand`."""
    load_operand(_as_operand(tile), item, start, k, arena, slot, barrier)


def store(
    matrices: Any, corner: tuple[Any, Any, Any], shape: tuple[int, int], arena: Any, place: Any
) -> None:
    """`store_tile`."""
    store_tile(matrices, corner, shape, arena, place)


def load_box(descriptor: Any, corner: Sequence[Any], pointer: Any, barrier: Any) -> None:
    """`issue_load`."""
    issue_load(descriptor, corner, pointer, barrier)


def store_box(descriptor: Any, corner: Sequence[Any], pointer: Any) -> None:
    """`issue_store`."""
    issue_store(descriptor, corner, pointer)
