"""TMA loads that a single thread issues.

``T.tma_copy`` elects a thread and derives the shared address anew at each copy. A loop of those takes some
600 cycles a turn, longer than the tensor cores need for most tiles. Inside one elected branch, a loop of
these keeps its state in uniform registers.
"""

from importlib import import_module
from itertools import product
from math import gcd
from typing import Any

from tileops.tiles.language import T

# Values of the driver's CUtensorMap enums, and of TileLang's eviction policies.
_DATA_TYPES = {"float16": 6, "bfloat16": 9}
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_PROMOTE_128_BYTES = 2
_EVICT_FIRST = 1
_MAX_BOX = 256


def load_tile(
    matrices: Any,
    corner: tuple[Any, Any, Any],
    tiles: Any,
    slot: Any,
    barrier: Any,
    *,
    blocks: int = 1,
    read_once: bool = False,
) -> None:
    """Start copying the tile at ``corner`` of ``matrices`` to ``tiles[slot]``.

    Args:
        tiles: A shared buffer with the layout `layouts.swizzled`.
        barrier: Counts the bytes that land. What lies past the edge arrives as zeros.
        blocks: How many blocks of the cluster get the tile, each at the same place.
        read_once: Whether L2 should drop these lines before others.
    """
    size, (rows, columns) = matrices.dtype.bytes, map(int, tiles.shape[1:])
    width, height = gcd(columns, 128 // size), rows // -(-rows // _MAX_BOX)
    descriptor = T.create_tma_descriptor(
        _DATA_TYPES[str(matrices.dtype)],
        3,
        matrices.data,
        *reversed(matrices.shape),
        *(stride * size for stride in reversed(matrices.strides)),
        *(width, height, 1),
        *(1, 1, 1),
        0,
        _SWIZZLES[width * size],
        _PROMOTE_128_BYTES,
        0,
    )
    item, row, column = corner
    name, mask = ("tl.tma_load_multicast", [2**blocks - 1]) if blocks > 1 else ("tl.tma_load", [])
    intrinsic = import_module("tvm.ir").Op.get(name)
    for j, i in product(range(0, columns, width), range(0, rows, height)):
        offset = ((slot * columns + j) * rows + i * width) * size
        place = T.handle_add_byte_offset(T.address_of(tiles[0, 0, 0]), offset)
        box = (column + j, row + i, item, _EVICT_FIRST if read_once else 0)
        T.evaluate(T.call_intrin("handle", intrinsic, descriptor, barrier, place, *mask, *box))
