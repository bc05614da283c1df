"""GEMV: one row times a weight stored as ``(n, k)``. It is bound by memory, and has no use for tensor cores.

A CTA owns a few rows of ``b``. Its threads stride along K with 16-byte loads, issue all loads of an iteration
before they use the first, and accumulate in float32 on the CUDA cores. A warp reduction and one pass through
shared memory then add up the threads. CTAs are small, so many share an SM and none waits for another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tileops.core import Program, program
from tileops.gemm.kernels.call_spec import GemmCall
from tileops.gemm.kernels.dense.arguments import GemmArgs, GemmVariant, batch_index, gemm_function
from tileops.gemm.kernels.dense.base import GemmKernel, alignment_refusal, invariance_refusal
from tileops.gemm.kernels.dense.epilogue import apply_epilogue_at
from tileops.gemm.kernels.dense.fused_weights import count_n_tiles, select_gemm
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.maths import upcast
from tileops.tiles.reduce import SUM, WARP_SIZE, warp_reduce_element

_LINE_VECTORS = 8  # In a cache line.
_MIN_K = 512


@dataclass(frozen=True)
class GemvConfig:
    """A CTA of ``threads`` owns ``block_n`` rows of ``b``; a thread has ``unroll`` loads of each in flight.

    With ``pdl``, which needs Hopper, a launch begins while the previous kernel ends.
    """

    threads: int
    block_n: int
    unroll: int
    pdl: bool


def shape_refusal(call: GemmCall) -> str | None:
    """Return why the call is no GEMV, whatever its dtype and alignment, if it is none."""
    if call.m != 1:
        return f"takes one row, got {call.m}"
    if not call.trans_b:
        return "needs b stored as (N, K)"
    if call.k < _MIN_K:
        return f"needs K of at least {_MIN_K} to keep its threads busy, got {call.k}"
    return invariance_refusal()


class GemvKernel(GemmKernel):
    """The schedule for one row."""

    preferred_over = ("gemm_split_k",)
    supports_joint = True
    tuning_name = "tileops.gemm.kernels.gemv.GemvKernel"

    @classmethod
    def refusal(cls, call: GemmCall) -> str | None:
        return shape_refusal(call) or alignment_refusal(call)

    @classmethod
    def config_for(cls, call: GemmCall) -> GemvConfig:
        threads, block_n = (128, 2) if call.k >= 2048 else (64, 4)
        return GemvConfig(threads, block_n, unroll=2, pdl=call.arch >= 90)

    @classmethod
    def candidates(cls, call: GemmCall) -> Sequence[GemvConfig]:
        min_block_n = 2 if call.epilogue.gated else 1  # A gate takes a row of each weight.
        others = [
            GemvConfig(threads, block_n, unroll, pdl=call.arch >= 90)
            for threads, block_n, unroll in ((128, 2, 2), (256, 2, 2), (128, 1, 4), (128, 4, 2), (64, 4, 2))
            if block_n >= min_block_n
        ]
        return list(dict.fromkeys([cls.config_for(call), *others]))

    @staticmethod
    def program(variant: GemmVariant, config: GemvConfig) -> Program:
        return gemv(variant, config)


@program({"tl.disable_safe_memory_legalize": True}, by_address=True)
def gemv(variant: GemmVariant, config: GemvConfig) -> Any:
    return gemm_function(_schedule, variant, config)


@macro
def _schedule(launch: GemmArgs, config: GemvConfig) -> None:
    threads = config.threads
    block_n = config.block_n
    unroll = config.unroll
    vector = _vector_of(launch.variant)
    warps = threads // WARP_SIZE
    columns = launch.output_columns(block_n)
    n_tiles = count_n_tiles(launch, block_n)
    with T.Kernel(launch.batch * n_tiles, threads=threads, name="gemv") as cta:
        a_values = T.alloc_local((unroll, vector), launch.variant.dtype)
        b_values = T.alloc_local((unroll, block_n, vector), launch.variant.dtype)
        acc = T.alloc_local((block_n,), "float32")
        warp_sums = T.alloc_shared((block_n, warps), "float32")
        thread = T.get_thread_binding()

        # Prologue. Under a gate, the first half of `acc` is for `b` and the second half for `up`.
        batch = pin(T.truncdiv(cta, n_tiles))
        args, n_tile, _ = select_gemm(launch, pin(cta - batch * n_tiles), block_n)
        weights: tuple[Buffer, ...] = (args.b, args.up) if args.variant.epilogue.gated else (args.b,)
        halves = tuple(range(len(weights)))
        first_column = pin(n_tile * columns)
        a_batch = batch_index(args.a, batch)
        b_batch = batch_index(args.b, batch)
        if config.pdl:
            _prefetch_weights(args, config, weights, b_batch, first_column)
            T.pdl_sync()  # Wait for the previous kernel.
        for r in T.unroll(block_n):
            acc[r] = 0

        # Mainloop. Past the end a thread loads the last vector and drops it, so no load is under a branch.
        for iteration in T.serial(ceil_div(args.k, unroll * threads * vector)):
            for step in T.unroll(unroll):
                k = (
                    T.min(
                        (iteration * unroll + step) * threads + thread,
                        (args.k >> (vector.bit_length() - 1)) - 1,
                    )
                    * vector
                )
                for half in halves:
                    for r in T.unroll(columns):
                        b_row = T.min(first_column + r, args.n - 1)
                        for v in T.vectorized(vector):
                            b_values[step, half * columns + r, v] = weights[half][b_batch, b_row, k + v]
                for v in T.vectorized(vector):
                    a_values[step, v] = args.a[a_batch, 0, k + v]
            for step in T.unroll(unroll):
                in_bounds = ((iteration * unroll + step) * threads + thread) * vector < args.k
                for r in T.unroll(block_n):
                    acc[r] += T.Select(in_bounds, _dot(b_values, a_values, step, r), T.float32(0))
        if config.pdl:
            T.pdl_trigger()

        # Epilogue: reduce over each warp, and let one thread for each column add up the warps.
        for r in T.unroll(block_n):
            warp_reduce_element(acc, r, SUM)
            if thread % WARP_SIZE == 0:
                warp_sums[r, thread // WARP_SIZE] = acc[r]
        T.sync_threads()  # Wait for every warp's sums.
        column = first_column + thread
        if thread < columns and column < args.n:
            totals = [
                sum([warp_sums[half * columns + thread, warp] for warp in tuple(range(warps))])
                for half in halves
            ]
            args.d[batch, 0, column] = apply_epilogue_at(args, batch, 0, column, *totals)


@macro
def _prefetch_weights(
    args: GemmArgs, config: GemvConfig, weights: tuple[Buffer, ...], batch: Expr, first_column: Expr
) -> None:
    """Prefetch the weights of the first iteration into L2, with a cache line for each thread."""
    columns = args.output_columns(config.block_n)
    lines_per_row = config.unroll * config.threads // _LINE_VECTORS
    for step in T.unroll(ceil_div(columns * lines_per_row, config.threads)):
        line = step * config.threads + T.get_thread_binding()
        r = line // lines_per_row
        k = line % lines_per_row * (_LINE_VECTORS * _vector_of(args.variant))
        if r < columns and first_column + r < args.n and k < args.k:
            for weight in weights:
                T.prefetch_l2(weight[batch, first_column + r, k])


def _vector_of(variant: GemmVariant) -> int:
    return 4 if variant.dtype == "float32" else 8


def _dot(b_values: Buffer, a_values: Buffer, step: Expr, row: Expr) -> Expr:
    vector = int(a_values.shape[1])
    return sum(upcast(b_values[step, row, v]) * upcast(a_values[step, v]) for v in range(vector))
