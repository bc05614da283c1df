"""Loading and storing tiles of heads by TMA, which stops at the end of each sequence.

TMA fills in zeros where a load passes the end of an axis, and drops such a store. A dense tensor has an axis
for that. A packed sequence or a page ends where only the device knows, so its descriptor has three axes of
tokens, whose offsets add up to the wanted one:

1. An axis of ``_END`` tokens, indexed by ``_END - length + row``. It ends where the sequence does.
2. An axis indexed by ``start + length``, the sequence's end in the tensor.
3. An axis indexed by ``_END``, whose stride is minus one token up to a multiple of 2**64 in that product.
"""

from dataclasses import dataclass
from itertools import product

from tileops.attention.kernels.common.problem import HeadTensor, Problem
from tileops.attention.kernels.common.sequences import SeqInfo
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin, tma, wgmma
from tileops.tiles.pipeline import Pipeline
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS, address
from tileops.tiles.warp import lane_id

_END = 2**30
_WRAP_STRIDE = 2**64 // _END
MAX_TOKEN_OFFSET = 2**31 - 2**16
"""The length of the second and third axes, which bounds a token's position in its tensor."""
STORE_BUFFER_BYTES = 16 * SWIZZLE_BYTES
"""The shared memory through which a warp stores its 16 rows of one panel."""

Coords = tuple[Expr, ...]
"""The TMA coordinates of a row of a head, without the column."""


@dataclass(frozen=True)
class StoreBuffers:
    """A warp's own ``count`` buffers of `STORE_BUFFER_BYTES`, from byte ``offset`` of ``smem`` on."""

    smem: Buffer
    offset: Expr
    count: int


def coords_of(problem: Problem, seq: SeqInfo, head: Expr, row: Expr) -> Coords:
    """Return the coordinates of a row of a sequence that is not paged."""
    if problem.variant.layout == "dense":
        return seq.index, head, row
    return _END, seq.start + seq.length, head, _END - seq.length + row


def page_box_start(seq: SeqInfo, row: Expr, page_pitch: Expr) -> Expr:
    """Return the token of a paged cache at which the box of a sequence's ``row`` starts.

    Args:
        page_pitch: The stride of pages, in strides of tokens.
    """
    page, slot = seq.locate(pin(T.max(T.min(row, seq.length - 1), 0)))
    # Without a row, the page may be junk.
    return pin(T.Select(row < seq.length, page, 0) * page_pitch + slot)


def paged_coords_of(problem: Problem, start: Expr, rows_left: Expr, head: Expr, box_rows: int) -> Coords:
    """Return the coordinates of a box within one page, as a short sequence of its own."""
    return coords_of(problem, SeqInfo(0, start, T.max(T.min(rows_left, box_rows), 0)), head, 0)


def load_tile(
    problem: Problem,
    tensor: HeadTensor,
    boxes: list[Coords],
    rows: int,
    smem: Buffer,
    pipeline: Pipeline,
    offset: Expr = None,
) -> None:
    """Start loading a tile of ``rows``, which the ``boxes`` share equally, for a pipeline's current stage.

    It goes to the start of that stage, or else to byte ``offset`` of ``smem``.
    """
    offset = pipeline.offset if offset is None else offset
    box_rows = rows // len(boxes)
    for (box, coords), panel in product(enumerate(boxes), range(ceil_div(tensor.dim, SWIZZLE_ELEMENTS))):
        pointer = _unfenced_pointer(smem, offset + (panel * rows + box * box_rows) * SWIZZLE_BYTES)
        descriptor = _descriptor(problem, tensor, box_rows)
        tma.issue_load(descriptor, (*coords, panel * SWIZZLE_ELEMENTS), pointer, pipeline.full_barrier)


@macro
def store_rows(
    problem: Problem, tensor: HeadTensor, coords: Coords, acc: Buffer, factors: Buffer, buffers: StoreBuffers
) -> None:
    """Store a warp's 16 rows of ``acc``, each half times its factor. No other warp takes part."""
    for panel in tuple(range(ceil_div(tensor.dim, SWIZZLE_ELEMENTS))):
        buffer = buffers.offset + panel % buffers.count * STORE_BUFFER_BYTES
        if panel % buffers.count == 0:
            T.tma_store_wait(0)  # Wait until the warp's earlier stores have read the buffers.
            T.sync_warp()
        for block in tuple(range(SWIZZLE_ELEMENTS // 16)):
            words = _scaled_words(problem.variant.dtype, acc, 32 * panel + 8 * block, factors)
            byte = lane_id() % 16 * SWIZZLE_BYTES + ((2 * block + lane_id() // 16) ^ (lane_id() % 8)) * 16
            wgmma.stmatrix_packed(address(buffers.smem, pin(buffer + byte)), words)
        T.fence_proxy_async()
        T.sync_warp()
        if T.shuffle_elect(32):
            box = (*coords, panel * SWIZZLE_ELEMENTS)
            tma.issue_store(_descriptor(problem, tensor, 16), box, _unfenced_pointer(buffers.smem, buffer))
            T.tma_store_arrive()


def _scaled_words(dtype: str, acc: Buffer, first: int, factors: Buffer) -> list[Expr]:
    """Return eight registers of ``acc``, which are a 16 by 16 block, scaled and packed."""
    return [
        mma.pack(dtype, acc[r] * factors[r // 2 % 2], acc[r + 1] * factors[r // 2 % 2])
        for r in range(first, first + 8, 2)
    ]


def _descriptor(problem: Problem, tensor: HeadTensor, box_rows: int) -> Expr:
    outer, token, head = (16 * stride for stride in tensor.strides)
    if problem.variant.layout == "dense":
        shape = [problem.batch, tensor.heads, tensor.tokens]
        strides = [outer, head, token]
    else:
        shape = [MAX_TOKEN_OFFSET, MAX_TOKEN_OFFSET, tensor.heads, _END]
        strides = [T.int64(_WRAP_STRIDE) - token, token, head, token]
    box = [1] * (len(shape) - 1) + [box_rows, tensor.box_columns]
    dtype = problem.variant.dtype
    return tma.tensor_map(tensor.vectors.data, dtype, [*shape, tensor.dim], [*strides, 2], box)


def _unfenced_pointer(smem: Buffer, offset: Expr) -> Expr:
    """TileLang takes any other pointer for a write, and adds a proxy fence before the next WGMMA."""
    return T.access_ptr(smem[offset], "r")
