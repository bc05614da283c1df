"""The general backward kernel: any call, on Ampere and every later GPU.

A CTA keeps 64 resident rows in shared memory, 16 to a warp. All threads stream the other side through two
stages by ``cp.async``, and the GEMMs are ``mma.sync``. `base` describes the passes.

A head wider than 256 fits neither one warp's accumulator nor, with 64 rows, shared memory. A CTA then has 32
rows, and four warps split the columns of each 16. They keep their parts of the resident rows in registers,
and add up their partial S and dP through shared memory.
"""

from functools import partial
from typing import Any

from tileops.attention.kernels.backward import softmax_grad
from tileops.attention.kernels.backward.base import (
    OV,
    QK,
    BackwardArguments,
    BackwardKernel,
    BackwardPass,
    BackwardProblem,
    clear_padding,
    make_backward_problem,
    passes_of,
)
from tileops.attention.kernels.backward.preprocess import STATS_BYTES
from tileops.attention.kernels.call_spec import MAX_NARROW_HEAD, AttentionCall
from tileops.attention.kernels.common import cp_async, fp8
from tileops.attention.kernels.common.arguments import VECTOR
from tileops.attention.kernels.common.dropout import Dropout, DropoutArguments, multiply
from tileops.attention.kernels.common.mma_attention import load_rows, sum_over_column_warps
from tileops.attention.kernels.common.scheduler import SchedulerArguments, for_each_tile
from tileops.attention.kernels.common.scores import ScoreCoords
from tileops.attention.kernels.common.sequences import SeqInfo, window_of
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.core import Program, program
from tileops.tiles import Buffer, Expr, T, macro, mma, pin, round_up
from tileops.tiles.arguments import prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.ptxas import warp_index
from tileops.tiles.tile import SwizzledTile, tile_bytes
from tileops.tiles.warp import lane_id


class BackwardMmaKernel(BackwardKernel):
    """The schedule that takes every call."""

    general = True
    ctas_per_sm = 16  # Not all resident at once: the GPU starts them as others end.

    @classmethod
    def config_for(cls, call: AttentionCall) -> tuple[BackwardPass, ...]:
        if max(call.width, call.value_width) > MAX_NARROW_HEAD:
            return BackwardPass("kv", 32, 16), BackwardPass("q", 32, 16)
        passes = passes_of(call)
        block_columns = 32 if len(passes) == 2 else 16
        return tuple(BackwardPass(grads, 64, block_columns) for grads in passes)

    @staticmethod
    def program(variant: AttentionVariant, config: BackwardPass) -> Program:
        return backward_mma(variant, config)


@program(EXPLICIT_PASSES, by_address=True)
def backward_mma(variant: AttentionVariant, config: BackwardPass) -> Any:
    def body(args: BackwardArguments) -> None:
        schedule(make_backward_problem(variant, config, args), args.scheduler, config)

    return prim_func(BackwardArguments, body)


@macro
def schedule(
    problem: BackwardProblem,
    scheduler: SchedulerArguments,
    config: BackwardPass,
    dropout: DropoutArguments | None = None,
) -> None:
    variant = problem.variant
    threads = _threads(variant, config)
    with T.Kernel(scheduler.ctas, threads=threads, name="backward_mma", prelude=fp8.prelude()) as cta_index:
        smem = T.alloc_shared((_stages_start(variant, config) + 2 * _stage_bytes(variant, config),), "uint8")
        wait_for_previous(variant.pdl)
        visit = partial(_process_tile, problem, config, smem, dropout)
        for_each_tile(problem, scheduler, cta_index, config.tile_rows, visit, config.rows_are_keys)
        if variant.layout == "packed":
            clear_padding(
                problem, config, cta_index * threads + T.get_thread_binding(), scheduler.ctas * threads
            )


@macro
def _process_tile(
    problem: BackwardProblem,
    config: BackwardPass,
    smem: Buffer,
    dropout: DropoutArguments | None,
    queries: SeqInfo,
    keys: SeqInfo,
    head: Expr,
    first_row: Expr,
) -> None:
    variant = problem.variant
    dtype = variant.dtype
    rows_are_keys = config.rows_are_keys
    resident_seq, streamed_seq = (keys, queries) if rows_are_keys else (queries, keys)
    window = window_of(problem, queries.length, keys.length, rows_are_keys)
    column_warps = _column_warps(variant)
    warp = warp_index()
    row_in_tile = warp // column_warps * 16
    warp_row = first_row + row_in_tile
    last_row = T.min(first_row + config.tile_rows, resident_seq.length) - 1
    first_block, blocks = window.blocks(first_row, last_row, config.block_columns)
    steps = pin(blocks * problem.group if rows_are_keys else blocks)  # Keys meet each query head in turn.
    block_at = partial(_block_at, problem, config, head, first_block, blocks)
    resident = _tile_pair(variant, smem, 0, config.tile_rows)
    dims = [round_up(dim, 16 * column_warps) // column_warps for dim in (variant.head_dim, variant.value_dim)]
    vectors = [warp % column_warps * (dim // VECTOR) if column_warps > 1 else 0 for dim in dims]
    fragments = [T.alloc_local((dim // 4,), "uint32") for dim in dims]
    acc_grads = [T.alloc_local((dim // 2,), "float32") for dim in dims]
    acc_s = T.alloc_local((config.block_columns // 2,), "float32")
    acc_dp = T.alloc_local((config.block_columns // 2,), "float32")
    p_or_ds = T.alloc_local((config.block_columns // 4,), "uint32")

    # Prologue: clear the gradients, and start loading the resident tiles and the first block.
    for which in config.accumulators:
        for r in T.unroll(acc_grads[which].shape[0]):
            acc_grads[which][r] = 0
    rows = tuple(pin(T.min(warp_row + lane_id() // 4 + 8 * half, resident_seq.length - 1)) for half in (0, 1))
    if not rows_are_keys:
        stats = softmax_grad.stats_of_rows(problem, queries, head, rows)
    if steps > 0:
        if column_warps == 1:
            tiles = list(zip(resident, problem.resident, strict=False))
            cp_async.load_tiles(tiles, resident_seq, first_row, head, _threads(variant, config))
        _load_block(problem, config, smem, streamed_seq, *block_at(0), 0)
    if column_warps > 1:
        for which, tensor in tuple(enumerate(problem.resident)):
            load_rows(fragments[which], tensor, resident_seq, rows, (head, head), vectors[which])

    # Mainloop.
    for step in T.unroll(steps, unroll_factor=1):
        T.ptx_wait_group(0)  # Wait for this thread's copies of this block.
        T.sync_threads()  # Wait for all the others' too, and until they have left the other stage.
        if step + 1 < steps:
            _load_block(problem, config, smem, streamed_seq, *block_at(step + 1), step + 1)
        streamed_head, first_column = block_at(step)
        streamed, stats_offset = _stage(variant, config, smem, step)
        if rows_are_keys:
            stats = softmax_grad.stats_of_columns(smem, stats_offset)
        q_head = streamed_head if rows_are_keys else head
        warp_rows = (warp_row, warp_row + 15)
        coords = ScoreCoords(
            window, queries.index, rows, (q_head, q_head), warp_rows, first_column, rows_are_keys
        )
        if column_warps == 1:
            mma.load_fragment(fragments[QK], resident[QK], row_in_tile)
        mma.gemm_nt(dtype, acc_s, fragments[QK], streamed[QK], 0, vectors[QK])
        if column_warps > 1:
            sum_over_column_warps(acc_s, column_warps, warp, smem, 0)
        own = None if dropout is None else Dropout(dropout, queries.index, q_head, rows_are_keys)
        factors = None if own is None else own.factors(acc_s, warp_row, first_column, own.args.scale)
        if OV in config.accumulators:
            softmax_grad.recompute_p(problem, acc_s, coords, stats, p_or_ds, factors)
            mma.gemm_nn_add(dtype, acc_grads[OV], p_or_ds, streamed[OV], 0, vectors[OV])
        else:
            softmax_grad.recompute_p(problem, acc_s, coords, stats, None)
        if config.needs_ds:
            if column_warps == 1:
                mma.load_fragment(fragments[OV], resident[OV], row_in_tile)
            mma.gemm_nt(dtype, acc_dp, fragments[OV], streamed[OV], 0, vectors[OV])
            if column_warps > 1:
                sum_over_column_warps(acc_dp, column_warps, warp, smem, _stages_start(variant, config) // 2)
            if factors is not None:
                multiply(acc_dp, factors)
            softmax_grad.compute_ds(problem, p_or_ds, acc_s, acc_dp, stats)
            mma.gemm_nn_add(dtype, acc_grads[QK], p_or_ds, streamed[QK], 0, vectors[QK])

    # Epilogue.
    for which in config.accumulators:
        _store_gradient(problem, which, resident_seq, head, warp_row, vectors[which], acc_grads[which])
    T.sync_threads()  # Wait until all warps have left shared memory, before the next tile loads.


def _column_warps(variant: AttentionVariant) -> int:
    return 1 if max(variant.head_dim, variant.value_dim) <= MAX_NARROW_HEAD else 4


def _threads(variant: AttentionVariant, config: BackwardPass) -> int:
    return 32 * config.tile_rows // 16 * _column_warps(variant)


def _stages_start(variant: AttentionVariant, config: BackwardPass) -> int:
    """Before the stages lie the resident tiles or, where warps split the columns, the partial S and dP."""
    if _column_warps(variant) == 1:
        return config.resident_bytes(variant)
    return 2 * _column_warps(variant) * config.tile_rows * config.block_columns * 4


def _tile_pair(variant: AttentionVariant, smem: Buffer, start: Expr, rows: int) -> list[SwizzledTile]:
    """Return the `QK` and `OV` tiles that lie from byte ``start`` on."""
    return [SwizzledTile(smem, start + offset, rows) for offset in (0, tile_bytes(rows, variant.head_dim))]


def _stage_bytes(variant: AttentionVariant, config: BackwardPass) -> int:
    return config.stage_bytes(variant) + config.block_columns * STATS_BYTES


def _stage(
    variant: AttentionVariant, config: BackwardPass, smem: Buffer, step: Expr
) -> tuple[list[SwizzledTile], Expr]:
    """Return the two streamed tiles of an iteration, and the offset of the statistics that follow them."""
    start = pin(_stages_start(variant, config) + (step & 1) * _stage_bytes(variant, config))
    return _tile_pair(variant, smem, start, config.block_columns), start + config.stage_bytes(variant)


def _block_at(
    problem: BackwardProblem, config: BackwardPass, head: Expr, first_block: Expr, blocks: Expr, step: Expr
) -> tuple[Expr, Expr]:
    """Return the streamed head of an iteration, and its first column."""
    if not config.rows_are_keys:
        return pin(T.truncdiv(head, problem.group)), pin((first_block + step) * config.block_columns)
    in_group = pin(T.truncdiv(step, blocks))
    block = first_block + step - in_group * blocks
    return pin(head * problem.group + in_group), pin(block * config.block_columns)


@macro
def _load_block(
    problem: BackwardProblem,
    config: BackwardPass,
    smem: Buffer,
    seq: SeqInfo,
    head: Expr,
    first_column: Expr,
    step: Expr,
) -> None:
    thread = T.get_thread_binding()
    tiles, stats_offset = _stage(problem.variant, config, smem, step)
    threads = _threads(problem.variant, config)
    cp_async.load_tiles(list(zip(tiles, problem.streamed, strict=True)), seq, first_column, head, threads)
    if config.rows_are_keys and thread < config.block_columns:
        column = first_column + thread
        source = seq.index_in(problem.stats, T.min(column, seq.length - 1), head)
        cp_async.load_vector(
            smem, stats_offset + thread * STATS_BYTES, problem.stats, source, column < seq.length
        )
    T.ptx_commit_group()


@macro
def _store_gradient(
    problem: BackwardProblem,
    which: int,
    seq: SeqInfo,
    head: Expr,
    warp_row: Expr,
    first_vector: Expr,
    acc: Buffer,
) -> None:
    """Store a warp's 16 rows straight from registers."""
    tensor = problem.grads[which]
    vectors = tensor.dim // VECTOR
    factor = problem.scale if which == QK else T.float32(1)
    for half in (0, 1):
        row = warp_row + lane_id() // 4 + 8 * half
        if row < seq.length:
            start = seq.index_in(tensor, row, head)
            for vector in T.unroll(min(vectors, int(acc.shape[0]) // 4)):
                pair = [acc[4 * vector + 2 * half + i] * factor for i in (0, 1)]
                at = start + T.cast(first_vector + vector, "int64")
                if _column_warps(problem.variant) == 1 or first_vector + vector < vectors:
                    tensor.vectors[at, lane_id() % 4] = mma.pack(problem.variant.dtype, *pair)
