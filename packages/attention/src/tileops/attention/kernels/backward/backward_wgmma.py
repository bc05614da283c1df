"""The Hopper backward kernel: persistent and warp-specialized, with TMA and WGMMA.

A CTA keeps 128 resident rows in shared memory. Of its producer warpgroup, one thread loads those and another
streams the other side through a pipeline. Each of two consumer warpgroups has 64 rows, and the GEMMs of one
run while the other does its elementwise work. `base` describes the passes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from tileops.attention.kernels.backward import group_splits, softmax_grad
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
from tileops.attention.kernels.call_spec import MAX_NARROW_HEAD, AttentionCall, Inputs
from tileops.attention.kernels.common import fp8, tma_copy
from tileops.attention.kernels.common.problem import HeadTensor
from tileops.attention.kernels.common.scheduler import SchedulerArguments, for_each_tile, scheduler_arguments
from tileops.attention.kernels.common.scores import ScoreCoords
from tileops.attention.kernels.common.sequences import SeqInfo, window_of
from tileops.attention.kernels.common.variant import AttentionVariant, variant_of
from tileops.attention.kernels.common.work_queue import EMPTY_TILE, QUEUE_BYTES, WorkQueue, WorkTile
from tileops.core import Program, program
from tileops.tiles import Buffer, Expr, T, macro, pin, round_up, wgmma
from tileops.tiles.arguments import Int32, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.pipeline import Pipeline, make_pipeline, usable_smem
from tileops.tiles.ptxas import once_if, warp_index
from tileops.tiles.tile import SWIZZLE_ELEMENTS, OperandTile, tile_bytes
from tileops.tiles.warp import lane_id

CONSUMER_WARPS = 8
TILE_ROWS = 16 * CONSUMER_WARPS
_RESIDENT_WARP = CONSUMER_WARPS  # The producer's next warp loads the streamed side.
_PRODUCER_REGISTERS = 24
_CONSUMER_REGISTERS = 240
_ACCUMULATOR_REGISTERS = 192  # Of a consumer's.


@dataclass(frozen=True)
class _SmemLayout:
    """The byte at which each part of shared memory starts. The two pipelines come before them."""

    store_buffers: int
    stats: int
    queue: int
    end: int


def smem_layout(variant: AttentionVariant, config: BackwardPass) -> _SmemLayout:
    store_buffers = config.resident_bytes(variant) + config.stages * config.stage_bytes(variant)
    stats = store_buffers + CONSUMER_WARPS * tma_copy.STORE_BUFFER_BYTES
    queue = stats + config.stages * config.block_columns * STATS_BYTES
    return _SmemLayout(store_buffers, stats, queue, queue + QUEUE_BYTES)


def _largest_pass(call: AttentionCall, grads: str) -> BackwardPass:
    """Return the pass with the widest block that registers and shared memory allow, and the most stages."""
    dims = [call.value_width if name == "v" else call.width for name in grads]
    gradient_registers = sum(round_up(dim, SWIZZLE_ELEMENTS) // 2 for dim in dims)
    block_arrays = 1 if grads == "v" else 2  # S, and dP.
    if call.capped or call.mask_dtype is not None:
        block_arrays += 1
    options = (
        BackwardPass(grads, TILE_ROWS, columns, stages)
        for columns in (128, 96, 64, 48, 32)
        if gradient_registers + block_arrays * columns // 2 <= _ACCUMULATOR_REGISTERS
        for stages in (4, 3, 2)
    )
    variant = variant_of(call)
    return next(one for one in options if smem_layout(variant, one).end <= usable_smem(call.smem_budget))


class WgmmaArguments(NamedTuple):
    backward: BackwardArguments
    group_splits: Int32


class BackwardWgmmaKernel(BackwardKernel):
    """The persistent TMA and WGMMA schedule."""

    supported_archs = (90,)
    tuning_name = "tileops.attention.kernels.backward_wgmma.BackwardWgmmaKernel"

    def __init__(self, variant: AttentionVariant, config: tuple[BackwardPass, ...], sm_count: int) -> None:
        super().__init__(variant, config, sm_count)
        self._sum = group_splits.sum_group_splits(variant.dtype)

    @classmethod
    def refusal(cls, call: AttentionCall) -> str | None:
        if max(call.width, call.value_width) > MAX_NARROW_HEAD:
            return f"takes head sizes up to {MAX_NARROW_HEAD}"
        return "needs a query and a key" if call.empty else None

    @classmethod
    def candidates(cls, call: AttentionCall) -> Sequence[tuple[BackwardPass, ...]]:
        largest = tuple(_largest_pass(call, grads) for grads in passes_of(call))
        narrower = tuple(replace(one, block_columns=min(one.block_columns, 64)) for one in largest)
        return list(dict.fromkeys([largest, narrower]))

    @staticmethod
    def program(variant: AttentionVariant, config: BackwardPass) -> Program:
        return backward_wgmma(variant, config)

    def launch_passes(self, inputs: Inputs, args: BackwardArguments) -> None:
        add_up = self._sum.on(inputs.q)  # Whether or not this call needs it, so that no new length compiles.
        splits = group_splits.count_splits(inputs, TILE_ROWS, self.sm_count)
        gradients = args.grad_k, args.grad_v
        if splits > 1:
            grad_k, grad_v = (group_splits.new_parts(gradient, splits) for gradient in gradients)
            args = args._replace(grad_k=grad_k, grad_v=grad_v)
        for one, kernel in self._passes:
            tiled = args.grad_k if one.rows_are_keys else inputs.q
            scheduled = args._replace(scheduler=scheduler_arguments(inputs, tiled, TILE_ROWS, self.sm_count))
            kernel.on(inputs.q)(*flatten(WgmmaArguments(scheduled, splits)))
        if splits > 1:
            for gradient, parts in zip(gradients, (args.grad_k, args.grad_v), strict=True):
                add_up(*group_splits.SumArguments.of(gradient, parts, splits))


@program(EXPLICIT_PASSES, by_address=True)
def backward_wgmma(variant: AttentionVariant, config: BackwardPass) -> Any:
    def body(args: WgmmaArguments) -> None:
        problem = make_backward_problem(variant, config, *args)
        smem_bytes = smem_layout(variant, config).end
        kernel(problem, args.backward.scheduler, config, _process_tile, smem_bytes, "backward_wgmma")

    return prim_func(WgmmaArguments, body)


@dataclass(frozen=True)
class Cta:
    """What both roles work with. A stage of either pipeline holds the `QK` tile, then the `OV` one.

    Attributes:
        in_step: Whether all CTAs of a KV head stream the same queries at the same time. Of a pair of tiles
            (see `scheduler`), the first then starts with the last queries and the second ends with them.
    """

    problem: BackwardProblem
    config: BackwardPass
    smem: Buffer
    layout: _SmemLayout
    warp: Expr
    resident: Pipeline
    streamed: Pipeline
    in_step: bool

    @property
    def queue(self) -> WorkQueue:
        return WorkQueue(self.smem, self.layout.queue)

    @property
    def stats_offset(self) -> Expr:
        """Where the statistics of the current streamed stage lie, if its columns are queries."""
        return self.layout.stats + self.streamed.stage * (self.config.block_columns * STATS_BYTES)

    @property
    def streamed_heads(self) -> Expr:
        """How many heads stream past a tile: for keys, all query heads of their group."""
        return self.problem.group if self.config.rows_are_keys else 1

    def iterations(self, blocks: Expr) -> tuple[Expr, Expr]:
        """Return the lengths of the outer and of the inner loop over a tile's streamed blocks."""
        return (blocks, self.streamed_heads) if self.in_step else (self.streamed_heads, blocks)

    def streamed_at(self, first_block: Expr, outer: Expr, inner: Expr) -> tuple[Expr, Expr]:
        """Return the block of an iteration, and which of the streamed heads it belongs to.

        A tile that goes backwards has its first block negated.
        """
        return (pin(T.abs(first_block + outer)), inner) if self.in_step else (first_block + inner, outer)


@macro
def kernel(
    problem: BackwardProblem,
    scheduler: SchedulerArguments,
    config: BackwardPass,
    process_tile: Callable[[Cta, WorkTile], None],
    smem_bytes: int,
    name: str,
    prelude: str = "",
    in_step: bool = False,
) -> None:
    """The roles of a CTA, whose consumers call ``process_tile`` on each tile that the producer has loaded."""
    variant = problem.variant
    layout = smem_layout(variant, config)
    threads = 32 * CONSUMER_WARPS + 128
    with T.Kernel(scheduler.ctas, threads=threads, name=name, prelude=fp8.prelude() + prelude) as cta_index:
        smem = T.alloc_shared((smem_bytes,), "uint8")
        resident = make_pipeline(0, config.resident_bytes(variant), 1, CONSUMER_WARPS)
        streamed = make_pipeline(resident.end, config.stage_bytes(variant), config.stages, CONSUMER_WARPS)
        cta = Cta(problem, config, smem, layout, warp_index(), resident, streamed, in_step)
        wait_for_previous(True)  # PDL: wait for the stream's previous kernel.
        if cta.warp >= CONSUMER_WARPS:
            T.set_max_nreg(_PRODUCER_REGISTERS, 0)
            if variant.layout == "packed" and cta.warp == CONSUMER_WARPS + 2:  # It has no loads to issue.
                clear_padding(problem, config, cta_index * 32 + lane_id(), scheduler.ctas * 32)
            if cta.warp < CONSUMER_WARPS + 2 and T.shuffle_elect(32):
                _produce(cta, scheduler, cta_index)
        else:
            T.set_max_nreg(_CONSUMER_REGISTERS, 1)
            _consume(cta, process_tile)


@macro
def _produce(cta: Cta, scheduler: SchedulerArguments, cta_index: Expr) -> None:
    config = cta.config
    visit = partial(_load_tile, cta, scheduler.paired)
    for_each_tile(cta.problem, scheduler, cta_index, config.tile_rows, visit, config.rows_are_keys)
    if cta.warp == _RESIDENT_WARP:  # Tell the consumers that there is no more work.
        cta.resident.producer_acquire()  # Wait for the consumers' last S and dP.
        cta.queue.put(cta.resident.count, EMPTY_TILE)
        cta.resident.producer_commit()


@macro
def _load_tile(cta: Cta, paired: Expr, queries: SeqInfo, keys: SeqInfo, head: Expr, first_row: Expr) -> None:
    """Issue this warp's loads for one tile: the resident rows, or all streamed blocks."""
    problem = cta.problem
    config = cta.config
    rows_are_keys = config.rows_are_keys
    rows, columns = (keys, queries) if rows_are_keys else (queries, keys)
    window = window_of(problem, queries.length, keys.length, rows_are_keys)
    last_row = T.min(first_row + config.tile_rows, rows.length) - 1
    lowest_block, visible = window.blocks(first_row, last_row, config.block_columns)
    blocks = pin(T.max(visible, 1))  # A tile that sees nothing takes one masked block, and so stores zeros.
    flat_head = head + (rows.index * problem.key_heads if problem.variant.layout == "dense" else 0)
    goes_backwards = flat_head & paired == 0 if cta.in_step else False
    first_block = pin(T.Select(goes_backwards, 1 - lowest_block - blocks, lowest_block))
    if cta.warp == _RESIDENT_WARP:
        work = WorkTile(
            rows.index, rows.start, rows.length, columns.length, head, first_row, first_block, blocks
        )
        cta.resident.producer_acquire()  # Wait for the consumers' last S and dP of the previous tile.
        cta.queue.put(cta.resident.count, work)
        cta.resident.producer_expect(cta.resident.stage_bytes)
        coords = tma_copy.coords_of(
            problem, rows, T.truncdiv(head, problem.splits) if rows_are_keys else head, first_row
        )
        _load_pair(cta, cta.resident, problem.resident, coords, config.tile_rows)
        cta.resident.advance()
    else:
        stats_bytes = config.block_columns * STATS_BYTES if rows_are_keys else 0
        first_head = pin(head * problem.group if rows_are_keys else T.truncdiv(head, problem.group))
        outers, inners = cta.iterations(blocks)
        for outer in T.unroll(outers, unroll_factor=1):
            for inner in T.unroll(inners, unroll_factor=1):
                block, in_group = cta.streamed_at(first_block, outer, inner)
                first_column = pin(block * config.block_columns)
                coords = tma_copy.coords_of(problem, columns, first_head + in_group, first_column)
                cta.streamed.producer_acquire()  # Wait for the consumers' GEMMs on the stage's earlier block.
                cta.streamed.producer_expect(cta.streamed.stage_bytes + stats_bytes)
                _load_pair(cta, cta.streamed, problem.streamed, coords, config.block_columns)
                if rows_are_keys:
                    _load_stats(cta, coords)
                cta.streamed.advance()


def _load_pair(
    cta: Cta, pipeline: Pipeline, tensors: list[HeadTensor], coords: tma_copy.Coords, rows: int
) -> None:
    for which, tensor in enumerate(tensors):
        offset = pipeline.offset + which * tile_bytes(rows, cta.problem.variant.head_dim)
        tma_copy.load_tile(cta.problem, tensor, [coords], rows, cta.smem, pipeline, offset)


def _load_stats(cta: Cta, coords: tma_copy.Coords) -> None:
    rows = cta.config.block_columns
    tma_copy.load_tile(
        cta.problem, cta.problem.stats, [coords], rows, cta.smem, cta.streamed, cta.stats_offset
    )


@macro
def _consume(cta: Cta, process_tile: Callable[[Cta, WorkTile], None]) -> None:
    has_more = T.alloc_local((1,), "bool")
    cta.resident.consumer_wait()  # Wait for the producer's resident rows, and the tile's queue entry.
    has_more[0] = cta.queue.get(cta.resident.count).blocks > 0
    while has_more[0]:
        process_tile(cta, cta.queue.get(cta.resident.count))
        cta.resident.consumer_wait()  # The same for the next tile.
        has_more[0] = cta.queue.get(cta.resident.count).blocks > 0
    T.tma_store_wait(0)  # Shared memory must outlive the last store.


@dataclass(frozen=True)
class _Operands:
    """The WGMMA operands of `QK` or of `OV`, in the first stages.

    Attributes:
        resident, streamed: A and B of the GEMM for S or dP, which sums over the head's columns.
        streamed_transposed: The same streamed tile as B of the gradient's GEMM, which sums over its rows.
    """

    resident: wgmma.Operand
    streamed: wgmma.Operand
    streamed_transposed: wgmma.Operand


def operands_of(cta: Cta, which: int) -> _Operands:
    variant = cta.problem.variant
    rows = cta.config.tile_rows
    columns = cta.config.block_columns
    dim = variant.value_dim if which == OV else variant.head_dim
    resident_offset = which * tile_bytes(rows, variant.head_dim)
    offset = cta.streamed.start + which * tile_bytes(columns, variant.head_dim)
    resident = OperandTile(None, k_major=True, mn=rows, k=round_up(dim, 16), offset=resident_offset)
    streamed = OperandTile(None, k_major=True, mn=columns, k=round_up(dim, 16), offset=offset)
    transposed = OperandTile(
        None, k_major=False, mn=round_up(dim, SWIZZLE_ELEMENTS), k=columns, offset=offset
    )
    return _Operands(
        wgmma.make_operand(resident, cta.smem, cta.warp),
        wgmma.make_operand(streamed, cta.smem),
        wgmma.make_operand(transposed, cta.smem),
    )


@macro
def _process_tile(cta: Cta, work: WorkTile) -> None:
    problem = cta.problem
    config = cta.config
    dtype = problem.variant.dtype
    rows_are_keys = config.rows_are_keys
    warp_row = work.first_row + cta.warp * 16
    operands = [operands_of(cta, which) for which in (QK, OV)]
    acc_grads = [T.alloc_local((one.streamed_transposed.tile.mn // 2,), "float32") for one in operands]
    acc_s = T.alloc_local((config.block_columns // 2,), "float32")
    acc_dp = T.alloc_local((config.block_columns // 2,), "float32")
    ds = T.alloc_local((config.block_columns // 4,), "uint32")
    p = T.alloc_local((config.block_columns // 4,), "uint32")
    score_gemms = [(QK, acc_s), (OV, acc_dp)] if config.needs_ds else [(QK, acc_s)]
    lengths = (work.seq_columns, work.seq_rows) if rows_are_keys else (work.seq_rows, work.seq_columns)
    window = window_of(problem, *lengths, rows_are_keys)
    rows = tuple(T.min(warp_row + lane_id() // 4 + 8 * half, work.seq_rows - 1) for half in (0, 1))
    if not rows_are_keys:
        stats = softmax_grad.stats_of_rows(problem, work.seq, work.head, rows)

    # Mainloop.
    for in_group in T.unroll(cta.streamed_heads, unroll_factor=1):
        for step in T.unroll(work.blocks, unroll_factor=1):
            q_head = work.head * cta.streamed_heads + in_group
            first_column = pin((work.first_block + step) * config.block_columns)
            warp_rows = (warp_row, warp_row + 15)
            coords = ScoreCoords(
                window, work.seq_index, rows, (q_head, q_head), warp_rows, first_column, rows_are_keys
            )

            # S and dP.
            cta.streamed.consumer_wait()  # Wait for the producer's block.
            for which, acc in score_gemms:
                block = operands[which].streamed.in_stage(cta.streamed)
                wgmma.issue(acc, dtype, operands[which].resident, block, accumulate=False)
            T.wait_wgmma(0)  # Wait for this warpgroup's S and dP.
            for _, acc in score_gemms:
                T.warpgroup_fence_operand(acc)

            # P and dS.
            if rows_are_keys:
                stats = softmax_grad.stats_of_columns(cta.smem, pin(cta.stats_offset))
            softmax_grad.recompute_p(problem, acc_s, coords, stats, p if OV in config.accumulators else None)
            if config.needs_ds:
                softmax_grad.compute_ds(problem, ds, acc_s, acc_dp, stats)

            # The gradients. Their GEMMs do not read the resident rows, so the next tile's can start to load.
            for which in config.accumulators:
                block = operands[which].streamed_transposed.in_stage(cta.streamed)
                wgmma.issue(acc_grads[which], dtype, p if which == OV else ds, block, in_group + step > 0)
            if T.And(in_group == cta.streamed_heads - 1, step == work.blocks - 1):
                cta.resident.consumer_release()
                cta.resident.advance()
            T.wait_wgmma(0)  # Wait for this warpgroup's gradient GEMMs.
            for which in config.accumulators:
                T.warpgroup_fence_operand(acc_grads[which])
            cta.streamed.consumer_release()
            cta.streamed.advance()

    # Epilogue.
    store_gradients(cta, work, warp_row, acc_grads)


@macro
def store_gradients(cta: Cta, work: WorkTile, warp_row: Expr, acc_grads: list[Buffer]) -> None:
    """Store the warp's rows of the gradients of the resident tensors."""
    problem = cta.problem
    config = cta.config
    offset = cta.layout.store_buffers + cta.warp * tma_copy.STORE_BUFFER_BYTES
    buffers = tma_copy.StoreBuffers(cta.smem, offset, count=1)
    for _ in once_if(warp_row < work.seq_rows):
        target = tma_copy.coords_of(problem, work.seq, work.head, warp_row)
        for which in config.accumulators:
            factor = problem.scale if which == QK else 1
            tma_copy.store_rows(
                problem, problem.grads[which], target, acc_grads[which], (factor, factor), buffers
            )
