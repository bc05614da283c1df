"""The Hopper GEMM for a large batch of small matrices, which is bound by memory and by latency.

A CTA loads both matrices of one GEMM whole, by ``cp.async``. Its warps then share out the result in tiles of
16 by 32, run ``mma.sync``, and store from registers. There is no pipeline: a CTA takes few registers and only
the shared memory that its matrices need, so that many share an SM and hide each other's loads. The tiles of
the TMA kernels would reach far past such a matrix, where TMA is slow.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tileops.core import Program, program
from tileops.gemm.kernels.call_spec import GemmCall
from tileops.gemm.kernels.dense.arguments import GemmArgs, GemmVariant, batch_index, gemm_function
from tileops.gemm.kernels.dense.base import GemmKernel, alignment_refusal, invariance_refusal
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin
from tileops.tiles.language import EXPLICIT_PASSES, copy_async, round_up, wait_for_previous
from tileops.tiles.tile import SwizzledTile
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

_MAX_AREA = 64 * 128  # Of the result, with M in whole fragments. A larger one does better in a tile of TMA's.
_MAX_K = 256
_SMEM_BYTES = (12 * 1024, 24 * 1024, 56 * 1024)  # For 16, 9 and 4 CTAs on an SM.
_MMA = 16  # The side of a fragment.
_VECTOR = 8
_THREADS_PER_ROW = 8


@dataclass(frozen=True)
class SmallConfig:
    """The threads of a CTA, and the shared memory that holds its two matrices."""

    threads: int
    smem_bytes: int


def _pitch(columns: Expr) -> Expr:
    """Return the bytes of a row in shared memory. An odd number of vectors avoids bank conflicts."""
    return 2 * (round_up(columns, _MMA) + _VECTOR)


def _matrix_bytes(rows: Expr, columns: Expr) -> Expr:
    return round_up(rows, _MMA) * _pitch(columns)


def _smem_bytes(call: GemmCall) -> int:
    a = (call.k, call.m) if call.trans_a else (call.m, call.k)
    b = (call.n, call.k) if call.trans_b else (call.k, call.n)
    return int(_matrix_bytes(*a) + _matrix_bytes(*b))


class GemmSmallKernel(GemmKernel):
    """One GEMM for each CTA, and many CTAs on each SM. It has no epilogue."""

    supported_archs = (90,)
    preferred_over = ("gemm_split_k", "gemm_tma")

    @classmethod
    def refusal(cls, call: GemmCall) -> str | None:
        if round_up(call.m, _MMA) * call.n > _MAX_AREA or call.k > _MAX_K:
            return f"takes results of up to {_MAX_AREA} and K up to {_MAX_K}, got {call.m}x{call.n}x{call.k}"
        if (needed := _smem_bytes(call)) > _SMEM_BYTES[-1]:
            return f"would take {needed} bytes of shared memory, which leaves too few CTAs on an SM"
        if call.batch < call.sm_count:
            return f"needs a GEMM for each SM, got {call.batch} in all"
        if call.n % _VECTOR:
            return f"needs N to be a multiple of 8, got {call.n}"
        return alignment_refusal(call) or invariance_refusal()

    @classmethod
    def config_for(cls, call: GemmCall) -> SmallConfig:
        return SmallConfig(128, next(size for size in _SMEM_BYTES if size >= _smem_bytes(call)))

    @classmethod
    def candidates(cls, call: GemmCall) -> Sequence[SmallConfig]:
        return [replace(cls.config_for(call), threads=threads) for threads in (128, 64, 256)]

    @staticmethod
    def program(variant: GemmVariant, config: SmallConfig) -> Program:
        return gemm_small(variant, config)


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
    with T.Kernel(args.batch, threads=config.threads, prelude=mma.PRELUDE, name="gemm_small") as batch:
        T.annotate_min_blocks_per_sm(1152 // config.threads)
        smem = T.alloc_shared((config.smem_bytes,), "uint8")
        a_fragment = T.alloc_local((4,), "uint32")
        b_fragment = T.alloc_local((4,), "uint32")
        acc = T.alloc_local((16,), "float32")

        # Prologue: load both matrices.
        wait_for_previous(True)
        a_tile = _load(smem, 0, args.a, batch, config.threads)
        b_tile = _load(smem, pin(a_tile.rows * a_tile.pitch), args.b, batch, config.threads)
        T.ptx_commit_group()
        T.ptx_wait_group(0)
        T.sync_threads()  # Wait for the loads of all threads.

        n_tiles = pin(ceil_div(args.n, 2 * _MMA))
        last_column = pin(round_up(args.n, _MMA) - _MMA)
        tiles = pin(ceil_div(args.m, _MMA) * n_tiles)
        for iteration in T.unroll(ceil_div(tiles - warp_id(), warps), unroll_factor=1):
            tile = iteration * warps + warp_id()
            m_tile = pin(T.truncdiv(tile, n_tiles))
            column = pin((tile - m_tile * n_tiles) * 2 * _MMA)

            # Mainloop. A second half that lies past the matrix repeats the first, and is not stored.
            for r in T.unroll(16):
                acc[r] = 0
            for step in T.serial(ceil_div(args.k, _MMA)):
                _load_fragment(a_fragment, a_tile, m_tile * _MMA, step * _MMA, not variant.trans_a, is_a=True)
                for half in (0, 1):
                    start = T.min(column + half * _MMA, last_column)
                    _load_fragment(b_fragment, b_tile, start, step * _MMA, variant.trans_b, is_a=False)
                    mma.m16n16k16(variant.dtype, acc, half, a_fragment, 0, b_fragment)

            for half in (0, 1):
                _store_fragment(args, acc, 8 * half, batch, m_tile * _MMA, column + half * _MMA)


@macro
def _load(smem: Buffer, offset: Expr, operand: Buffer, batch: Expr, threads: int) -> _PaddedTile:
    """Start loading a matrix, and fill it up with zeros to whole fragments."""
    _, rows, columns = operand.shape
    tile = _PaddedTile(smem, offset, pin(round_up(rows, _MMA)), pin(_pitch(columns)))
    elements = T.view(smem, (smem.shape[0] // 2,), operand.dtype)
    matrix = batch_index(operand, batch)
    first_row = T.get_thread_binding() // _THREADS_PER_ROW
    first_vector = T.get_thread_binding() % _THREADS_PER_ROW
    row_step = threads // _THREADS_PER_ROW
    for j in T.unroll(ceil_div(tile.pitch // 16 - 1 - first_vector, _THREADS_PER_ROW), unroll_factor=1):
        vector = pin(j * _THREADS_PER_ROW + first_vector)
        for i in T.unroll(ceil_div(tile.rows - first_row, row_step), unroll_factor=1):
            row = pin(i * row_step + first_row)
            target = pin(tile.byte(row, vector, 0) >> 4)
            if T.And(row < rows, vector * _VECTOR < columns):
                copy_async(elements, (target * _VECTOR,), operand, (matrix, row, vector * _VECTOR), _VECTOR)
            else:
                for v in T.vectorized(_VECTOR):
                    elements[target * _VECTOR + v] = 0
    return tile


@macro
def _load_fragment(fragment: Buffer, tile: _PaddedTile, mn: Expr, k: Expr, k_major: bool, is_a: bool) -> None:
    """The second quarter of an A fragment follows the first along M, and that of a B fragment along K."""
    lane = lane_id()
    row, column = (mn, k) if k_major else (k, mn)
    second, third = lane // 8 % 2, lane // 16
    down, across = (second, third) if k_major == is_a else (third, second)
    mma.ldmatrix(fragment, 0, 4, tile, row + down * 8 + lane % 8, column // _VECTOR + across, not k_major)


@macro
def _store_fragment(args: GemmArgs, acc: Buffer, first: int, batch: Expr, row: Expr, column: Expr) -> None:
    """Store 16 by 16 results. Neighbouring lanes trade a pair, so that each has four in a row."""
    dtype = args.variant.dtype
    words = T.alloc_local((2,), "uint32")
    results = T.view(words, (4,), dtype)
    lane = lane_id()
    is_odd = lane % 2 == 1
    its_quad = pin(column // 4 + lane % 2 * 2 + lane // 2 % 2)
    for half in (0, 1):
        left = pin(mma.pack(dtype, acc[first + 2 * half], acc[first + 2 * half + 1]))
        right = pin(mma.pack(dtype, acc[first + 2 * half + 4], acc[first + 2 * half + 5]))
        traded = pin(T.shfl_xor(T.Select(is_odd, left, right), 1))
        words[0] = T.Select(is_odd, traded, left)
        words[1] = T.Select(is_odd, right, traded)
        its_row = row + 8 * half + lane // 4
        if T.And(its_row < args.m, its_quad * 4 < args.n):
            for v in T.vectorized(4):
                args.d[batch, its_row, its_quad * 4 + v] = results[v]
