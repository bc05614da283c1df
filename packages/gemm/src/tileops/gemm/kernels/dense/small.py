"""The Hopper GEMM for a short K, as in many small matrices. It is bound by memory and by latency.

A CTA loads the operands of one tile over all of K, by ``cp.async`` where the rows' alignment allows. Its
warps then share out the tile in pieces of 16 by 32, run ``mma.sync``, and store each through shared memory of
their own. There is no pipeline: a CTA takes few registers and little shared memory, so that many share an SM
and hide each other's loads. The tile's sides are run-time values that fit the matrix. The tiles of the TMA
kernels would reach far past such a matrix, where TMA is slow, and TMA reads no unaligned rows at all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from tileops.core import Program, program
from tileops.gemm.kernels.call_spec import GemmCall
from tileops.gemm.kernels.common.cost_model import Sizes
from tileops.gemm.kernels.common.tile_order import rasterize
from tileops.gemm.kernels.dense.arguments import GemmArgs, GemmVariant, batch_index, gemm_function
from tileops.gemm.kernels.dense.base import GemmKernel, dtype_refusal, invariance_refusal
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin, wgmma
from tileops.tiles.language import EXPLICIT_PASSES, copy_async, round_up, wait_for_previous
from tileops.tiles.tile import SwizzledTile, address
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

_MAX_K = 256
# Where it is the fastest, measured on an H200.
_SHORT_K = 40
_SMALL_AREA = 64 * 128  # Of one result, with M in whole fragments.
_TINY_RESULT = 2**15
_FEW_SINGLE_LOADS = 64
_MMA = 16  # The side of a fragment.
_PIECE_COLUMNS = 2 * _MMA
_PIECE_BYTES = _MMA * _PIECE_COLUMNS * 2
_VECTOR = 8
_LOADS_IN_FLIGHT = 16  # Of single elements.
_SIDE_BITS = 16  # The launch's one dynamic block has both sides of the tile.


@dataclass(frozen=True)
class SmallConfig:
    """The threads of a CTA, and its shared memory."""

    threads: int
    smem_bytes: int

    @property
    def operand_bytes(self) -> int:
        """After the operands, each warp has room for a piece of the result."""
        return self.smem_bytes - self.threads // WARP_SIZE * _PIECE_BYTES


_CONFIGS = SmallConfig(128, 24 * 1024), SmallConfig(256, 56 * 1024)  # For 8 and 4 CTAs on an SM.


def _pitch(columns: Expr) -> Expr:
    """Return the bytes of a row in shared memory. An odd number of vectors avoids bank conflicts."""
    return 2 * (round_up(columns, _MMA) + _VECTOR)


def _operand_bytes(side: int, k: int, k_major: bool) -> int:
    return int(side * _pitch(k) if k_major else round_up(k, _MMA) * _pitch(side))


def _best_tile(sizes: Sizes, variant: GemmVariant, config: SmallConfig) -> tuple[int, int, int]:
    """Return the shared memory and the sides of the tile that leaves the busiest SM the least work."""
    sm_count, batch, m, n, k, *_ = sizes
    load_work = round_up(k, _MMA) * (4 if variant.load_alignment == 1 else 1)
    options = []
    for most_m, most_n in product((16, 32, 64, 128), (32, 64, 128, 256)):
        m_tiles, n_tiles = ceil_div(m, most_m), ceil_div(n, most_n)
        block_m = round_up(ceil_div(m, m_tiles), _MMA)
        block_n = round_up(ceil_div(n, n_tiles), _PIECE_COLUMNS if n_tiles > 1 else _MMA)
        nbytes = _operand_bytes(block_m, k, not variant.trans_a) + _operand_bytes(block_n, k, variant.trans_b)
        work = (block_m + block_n) * load_work + block_m * block_n * (1 + k / 64) + 2048
        ctas_per_sm = max(batch * m_tiles * n_tiles / sm_count, 4)  # Fewer leave it idle at times.
        options.append((max(nbytes - config.operand_bytes, 0), work * ctas_per_sm, nbytes, block_m, block_n))
    return min(options)[2:]


class GemmSmallKernel(GemmKernel):
    """A tile with all of K for each CTA, and many CTAs on each SM. It has no epilogue."""

    supported_archs = (90,)
    preferred_over = ("gemm_split_k", "gemm_tma", "gemm_padded")

    @classmethod
    def refusal(cls, call: GemmCall) -> str | None:
        if not 0 < call.k <= _MAX_K:
            return f"takes K from 1 to {_MAX_K}, got {call.k}"
        if call.alignment == _VECTOR:
            is_narrow = call.k <= _SHORT_K or round_up(call.m, _MMA) * call.n <= _SMALL_AREA
            if 2 * call.batch < call.sm_count or not is_narrow:
                return "gains over TMA only with GEMMs for half of the SMs, which are small or have a short K"
        elif call.k > _SHORT_K:
            is_tiny = call.batch * call.m * call.n <= _TINY_RESULT
            if not is_tiny or (call.alignment == 1 and call.k >= _FEW_SINGLE_LOADS):
                return f"gains with unaligned rows and K over {_SHORT_K} only on a tiny result"
        return dtype_refusal(call) or invariance_refusal()

    @classmethod
    def config_for(cls, call: GemmCall) -> SmallConfig:
        smaller, larger = _CONFIGS
        nbytes, *_ = _best_tile(call.sizes, cls.variant_for(call), larger)
        return smaller if nbytes <= smaller.operand_bytes else larger

    @classmethod
    def candidates(cls, call: GemmCall) -> Sequence[SmallConfig]:
        return list(dict.fromkeys([cls.config_for(call), _CONFIGS[-1]]))

    @staticmethod
    def program(variant: GemmVariant, config: SmallConfig) -> Program:
        return gemm_small(variant, config)

    def dynamic_block(self, sizes: Sizes) -> int:
        _, block_m, block_n = _best_tile(sizes, self.variant, self.config)
        return block_m << _SIDE_BITS | block_n


@program(EXPLICIT_PASSES, by_address=True)
def gemm_small(variant: GemmVariant, config: SmallConfig) -> Any:
    return gemm_function(_schedule, variant, config)


@dataclass(frozen=True)
class _PaddedTile(SwizzledTile):
    """A matrix in shared memory, whose rows are ``pitch`` bytes apart and not swizzled."""

    pitch: Expr

    def byte(self, row: Expr, vector: Expr, row_mod_8: Expr) -> Expr:
        return self.offset + row * self.pitch + vector * 16


@macro
def _schedule(args: GemmArgs, config: SmallConfig) -> None:
    variant = args.variant
    warps = config.threads // WARP_SIZE
    block_m = args.dynamic_block >> _SIDE_BITS
    block_n = args.dynamic_block & (1 << _SIDE_BITS) - 1
    m_tiles = ceil_div(args.m, block_m)
    n_tiles = ceil_div(args.n, block_n)
    ctas = args.batch * m_tiles * n_tiles
    with T.Kernel(ctas, threads=config.threads, prelude=mma.PRELUDE, name="gemm_small") as cta:
        T.annotate_min_blocks_per_sm(1024 // config.threads)
        smem = T.alloc_shared((config.smem_bytes,), "uint8")
        a_fragment = T.alloc_local((4,), "uint32")
        b_fragment = T.alloc_local((4,), "uint32")
        acc = T.alloc_local((16,), "float32")

        # Prologue: find the tile, and load both operands.
        batch, m_tile, n_tile = rasterize(cta, pin(m_tiles), pin(n_tiles), 1)
        first_row, first_column = pin(m_tile * block_m), pin(n_tile * block_n)
        rows, columns = pin(T.min(args.m - first_row, block_m)), pin(T.min(args.n - first_column, block_n))
        wait_for_previous(True)
        a_span, b_span = (first_row, rows), (first_column, columns)
        a_tile = _load(args, config, smem, 0, args.a, batch, a_span, not variant.trans_a)
        b_offset = pin(a_tile.rows * a_tile.pitch)
        b_tile = _load(args, config, smem, b_offset, args.b, batch, b_span, variant.trans_b)
        T.ptx_commit_group()
        T.ptx_wait_group(0)
        T.sync_threads()  # Wait for the loads of all threads.

        row_pieces = pin(ceil_div(columns, _PIECE_COLUMNS))
        last_column = pin(round_up(columns, _MMA) - _MMA)
        pieces = pin(ceil_div(rows, _MMA) * row_pieces)
        for iteration in T.unroll(ceil_div(pieces - warp_id(), warps), unroll_factor=1):
            piece = iteration * warps + warp_id()
            row = pin(T.truncdiv(piece, row_pieces) * _MMA)
            column = pin((piece - row // _MMA * row_pieces) * _PIECE_COLUMNS)

            # Mainloop. A second half that lies past the tile repeats the first, and is not stored.
            for r in T.unroll(16):
                acc[r] = 0
            for step in T.serial(ceil_div(args.k, _MMA)):
                _load_fragment(a_fragment, a_tile, row, step * _MMA, not variant.trans_a, is_a=True)
                for half in (0, 1):
                    start = T.min(column + half * _MMA, last_column)
                    _load_fragment(b_fragment, b_tile, start, step * _MMA, variant.trans_b, is_a=False)
                    mma.m16n16k16(variant.dtype, acc, half, a_fragment, 0, b_fragment)

            own = pin(config.operand_bytes + warp_id() * _PIECE_BYTES)
            _store_piece(args, acc, smem, own, (batch, pin(first_row + row), pin(first_column + column)))


@macro
def _load(
    args: GemmArgs,
    config: SmallConfig,
    smem: Buffer,
    offset: Expr,
    operand: Buffer,
    batch: Expr,
    span: tuple[Expr, Expr],
    k_major: bool,
) -> _PaddedTile:
    """Start loading an operand over a ``span`` of M or N, and fill it up with zeros to whole fragments."""
    first_row, rows, first_column, columns = (*span, 0, args.k) if k_major else (0, args.k, *span)
    tile = _PaddedTile(smem, offset, pin(round_up(rows, _MMA)), pin(_pitch(columns)))
    elements = T.view(smem, (smem.shape[0] // 2,), operand.dtype)
    matrix = batch_index(operand, batch)
    vector = args.variant.load_alignment
    row_vectors = pin(round_up(columns, _MMA) // vector)
    thread = T.get_thread_binding()

    # The threads go through the tile's vectors in order, which takes no division after these two.
    place = T.alloc_local((2,), "int32")
    place[0] = T.truncdiv(thread, row_vectors)
    place[1] = thread - place[0] * row_vectors
    row_step = pin(T.truncdiv(config.threads, row_vectors))
    advance = partial(_advance, place, row_step, pin(config.threads - row_step * row_vectors), row_vectors)
    if vector > 1:
        while place[0] < tile.rows:
            target = pin(T.truncdiv(offset + place[0] * tile.pitch, 2 * vector) + place[1])
            if T.And(place[0] < rows, place[1] * vector < columns):
                source = matrix, first_row + place[0], pin(first_column // vector + place[1]) * vector
                copy_async(elements, (target * vector,), operand, source, vector)
            else:
                for v in T.vectorized(vector):
                    elements[target * vector + v] = 0
            advance()
    else:
        values = T.alloc_local((_LOADS_IN_FLIGHT,), operand.dtype)
        targets = T.alloc_local((_LOADS_IN_FLIGHT,), "int32")
        while place[0] < tile.rows:
            for j in T.unroll(_LOADS_IN_FLIGHT):  # Issue all loads before the first use.
                values[j] = T.if_then_else(
                    T.And(place[0] < rows, place[1] < columns),
                    operand[matrix, first_row + place[0], first_column + place[1]],
                    T.cast(0, operand.dtype),
                )
                targets[j] = place[0] * (tile.pitch >> 1) + place[1]
                advance()
            for j in T.unroll(_LOADS_IN_FLIGHT):
                if targets[j] < tile.rows * (tile.pitch >> 1):
                    elements[(offset >> 1) + targets[j]] = values[j]
    return tile


@macro
def _advance(place: Buffer, rows: Expr, vectors: Expr, row_vectors: Expr) -> None:
    """Move a row and a vector in it on by so many of each."""
    wraps = pin(place[1] + vectors >= row_vectors)
    place[0] += rows + T.cast(wraps, "int32")
    place[1] += vectors - T.Select(wraps, row_vectors, 0)


@macro
def _load_fragment(fragment: Buffer, tile: _PaddedTile, mn: Expr, k: Expr, k_major: bool, is_a: bool) -> None:
    """The second quarter of an A fragment follows the first along M, and that of a B fragment along K."""
    lane = lane_id()
    row, column = (mn, k) if k_major else (k, mn)
    second, third = lane // 8 % 2, lane // 16
    down, across = (second, third) if k_major == is_a else (third, second)
    mma.ldmatrix(fragment, 0, 4, tile, row + down * 8 + lane % 8, column // _VECTOR + across, not k_major)


@macro
def _store_piece(
    args: GemmArgs, acc: Buffer, smem: Buffer, offset: Expr, at: tuple[Expr, Expr, Expr]
) -> None:
    """Store 16 by 32 results, which pass through ``offset`` of ``smem`` so that lanes follow the rows."""
    dtype = args.variant.dtype
    vector = args.variant.store_alignment
    batch, first_row, first_column = at
    elements = T.view(smem, (smem.shape[0] // 2,), dtype)
    values = T.alloc_local((vector,), dtype)
    lane = lane_id()
    T.sync_warp()  # Wait until the previous piece has been read.
    for half in (0, 1):
        words = [mma.pack(dtype, acc[r], acc[r + 1]) for r in range(8 * half, 8 * half + 8, 2)]
        target = pin(offset + _swizzled(lane % _MMA, (2 * half + lane // _MMA) * _VECTOR) * 2)
        wgmma.stmatrix_packed(address(smem, target), words)
    T.sync_warp()  # Wait for the writes of the other lanes.
    row_lanes = _PIECE_COLUMNS // vector
    own_vector = pin(first_column // vector + lane % row_lanes)
    for step in T.unroll(_MMA * row_lanes // WARP_SIZE):
        row = step * (WARP_SIZE // row_lanes) + lane // row_lanes
        source = pin((offset // 2 + _swizzled(row, lane % row_lanes * vector)) // vector)
        for v in T.vectorized(vector):
            values[v] = elements[source * vector + v]
        if T.And(first_row + row < args.m, own_vector * vector < args.n):
            for v in T.vectorized(vector):
                args.d[batch, first_row + row, own_vector * vector + v] = values[v]


def _swizzled(row: Expr, column: Expr) -> Expr:
    """Return where an element of a piece lies, free of bank conflicts."""
    return row * _PIECE_COLUMNS + (column ^ row // 2 % 4 * _VECTOR)
