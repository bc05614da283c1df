"""WGMMA on tiles in shared memory, into an accumulator that each thread holds in a plain local array.

A warpgroup takes 64 rows of A and all of B. A narrower GEMM uses the first registers of a wider one, so code
for several values of N can share one accumulator and one epilogue.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import product
from typing import Any

from tileops.tiles.language import Buffer, Expr, T, pin
from tileops.tiles.pipeline import Pipeline
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS, OperandTile, Tile, _as_operand
from tileops.tiles.warp import lane_id

M = 64
"""The rows of one instruction, 16 for each warp of the warpgroup."""
MAX_N = 256
"""The widest instruction. A wider GEMM takes two, and ptxas cannot mix both kinds in one accumulator."""
_K = 16
_FIRST_N = 144  # Of two instructions.
# Each dtype's name in PTX, and its K of one instruction.
_PTX_TYPES = {
    "float16": ("fp16", _K),
    "bfloat16": ("bf16", _K),
    "float32": ("tf32", _K // 2),
    "float8_e4m3fn": ("e4m3", 2 * _K),
    "int8": ("int8", 2 * _K),
}
_UNIT = 16  # Descriptors count in this many bytes.
_ADDRESS_BITS = 2**18 - 1
# The high half of every descriptor: the 128-byte swizzle, and the stride between atoms of 8 rows.
_HIGH_HALF = 1 << 62 | 8 * SWIZZLE_BYTES // _UNIT << 32


@dataclass(frozen=True)
class Operand:
    """A tile of constant extent in shared memory, with the low half of its descriptor."""

    tile: OperandTile
    descriptor: Expr

    def in_stage(self, pipeline: Pipeline) -> "Operand":
        """Return this operand, which lies in a pipeline's first stage, in the current stage."""
        descriptor = advance_descriptor(self.descriptor, pipeline.stage, pipeline.stage_bytes)
        return Operand(self.tile, pin(descriptor))


def accumulator_coords(register: Expr, warp: Expr) -> tuple[Expr, Expr]:
    """Return the row and the column of the accumulator that this thread holds in ``register``."""
    lane = lane_id()
    row = warp * 16 + register // 2 % 2 * 8 + lane // 4
    column = register // 4 * 8 + lane % 4 * 2 + register % 2
    return row, column


def make_descriptor(tile: OperandTile, smem: Buffer, warp: Expr = 0) -> Expr:
    """Return the low half of a tile's descriptor in the first stage, at the 64 rows of that warp's group."""
    base = T.call_pure_extern("int32", "smem_ptr_to_uint", T.access_ptr(smem, "r")) & _ADDRESS_BITS
    leading_offset = 1 if tile.k_major else tile.k * SWIZZLE_BYTES // _UNIT
    offset = tile.offset + warp // 4 * _byte_of(tile, 0, M, 0)
    return pin((base + offset) // _UNIT + (leading_offset << 16))


def make_operand(tile: OperandTile, smem: Buffer, warp: Expr = 0) -> Operand:
    """Return a tile together with its `make_descriptor`."""
    return Operand(tile, make_descriptor(tile, smem, warp))


def advance_descriptor(descriptor: Expr, count: Expr, nbytes: int) -> Expr:
    """Return the descriptor of what lies ``count`` times ``nbytes`` further on."""
    return descriptor + count * (nbytes // _UNIT)


def issue(acc: Buffer, dtype: str, a: Operand | Buffer, b: Operand, accumulate: Expr) -> None:
    """Issue and commit one group of WGMMAs, over the whole K of ``b``. ``T.wait_wgmma`` waits for it.

    Args:
        a: In shared memory; or a fragment, which is ``uint32`` pairs of values in the accumulator's layout.
        accumulate: Whether the result is added to ``acc``, or overwrites it.
    """
    ptx_type, depth = _PTX_TYPES[dtype]
    types = (b.tile.k_major, ptx_type, ptx_type, "int32" if dtype == "int8" else "fp32")
    n = b.tile.mn
    instructions = [(0, n)] if n <= MAX_N else [(0, _FIRST_N), (_FIRST_N, n - _FIRST_N)]
    T.evaluate(T.warpgroup_arrive())
    for k, (column, width) in product(range(0, b.tile.k, _K), instructions):
        shape = (str(acc.dtype), f"m{M}n{width}k{depth}")
        scale_d = T.cast(accumulate, "int32") if k == 0 else 1
        b_and_acc = (*_descriptor_at(b, column, k), acc.data, column // 2, scale_d, 1, 1)
        if isinstance(a, Operand):
            T.evaluate(T.ptx_wgmma_ss(*shape, a.tile.k_major, *types, *_descriptor_at(a, 0, k), *b_and_acc))
        else:
            T.evaluate(T.ptx_wgmma_rs(*shape, *types, a.data, k // 4, *b_and_acc))
    T.evaluate(T.warpgroup_commit_batch())


def issue_stage(
    acc: Buffer, a: OperandTile, b: OperandTile, descriptors: tuple[Expr, Expr], stage: Expr, accumulate: Expr
) -> None:
    """`issue` on stage number ``stage`` of a pipeline whose stages hold ``a`` and then ``b``."""
    a_at, b_at = (advance_descriptor(descriptor, stage, b.end) for descriptor in descriptors)
    issue(acc, a.dtype, Operand(a, a_at), Operand(b, b_at), accumulate)


def stmatrix(pointer: Expr, values: Buffer, block: Expr, *, transposed: bool = False) -> None:
    """Store a 16 by 16 block of a warp's 16-bit ``values``, in the accumulator's layout, to shared memory.

    Lane ``i`` gives the ``pointer`` to row ``i % 16`` of the left half, and from lane 16 on, of the right.
    If it is ``transposed``, so is each 8 by 8 quarter.
    """
    firsts = [block * 8 + 2 * pair for pair in range(4)]
    words = [T.call_pure_extern("uint32", "__pack_half2", values[i], values[i + 1]) for i in firsts]
    stmatrix_packed(pointer, words, transposed=transposed)


def stmatrix_packed(pointer: Expr, words: Sequence[Expr], *, transposed: bool = False) -> None:
    """`stmatrix` of a block that is already packed into four ``uint32``."""
    instruction = import_module("tvm.ir").Op.get("tl.ptx_stmatrix")
    T.evaluate(T.call_intrin("handle", instruction, int(transposed), 4, pointer, *words))


def _descriptor_at(operand: Operand, mn: int, k: int) -> tuple[Expr, Expr]:
    """Return both halves of the descriptor of the instruction that starts at that element of a tile."""
    low_half = operand.descriptor + _byte_of(operand.tile, operand.tile.mn, mn, k) // _UNIT
    return T.uint64(_HIGH_HALF), T.cast(low_half, "uint32")


def _byte_of(tile: OperandTile, extent: int, mn: int, k: int) -> int:
    """Return the byte at which an element lies in a tile of that ``extent`` on M or N, before the swizzle."""
    row, column, rows = (mn, k, extent) if tile.k_major else (k, mn, tile.k)
    return (column // SWIZZLE_ELEMENTS * rows + row) * SWIZZLE_BYTES + column % SWIZZLE_ELEMENTS * 2


# Compatibility only: the older names, which released kernels import.

ROWS = M
MAX_WIDTH = MAX_N
place_of = accumulator_coords
store_block = stmatrix
store_words = stmatrix_packed


def describe(tile: Tile, arena: Any, warp: Any = 0) -> Any:
    """`make_descriptor`."""
    return make_descriptor(_as_operand(tile), arena, warp)


def moved(descriptor: Any, steps: Any, size: int) -> Any:
    """`advance_descriptor`."""
    return advance_descriptor(descriptor, steps, size)


def start(sums: Any, dtype: str, first: Any, second: tuple[Tile, Any], add: Any) -> None:
    """`issue`, with a tile and its descriptor in place of each `Operand`."""
    a = Operand(_as_operand(first[0]), first[1]) if isinstance(first, tuple) else first
    issue(sums, dtype, a, Operand(_as_operand(second[0]), second[1]), add)


def multiply(sums: Any, left: Tile, right: Tile, descriptors: tuple[Any, Any], slot: Any, add: Any) -> None:
    """`issue_stage`."""
    issue_stage(sums, _as_operand(left), _as_operand(right), descriptors, slot, add)
