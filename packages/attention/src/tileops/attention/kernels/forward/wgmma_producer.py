"""The producer warpgroup of `forward_wgmma`.

It follows the tile scheduler, and loads each tile's Q and its blocks of K and V. The consumers' loop has no
peeled first or last iteration, so the producer pads the real tiles at both ends:

- Before the first tile, an `EMPTY_TILE` as entry -1 of the work queue, and one stage of V without data.
- After the last, another `EMPTY_TILE`, and one stage each of Q and K without data.
"""

from functools import partial

from tileops.attention.kernels.common import tma_copy
from tileops.attention.kernels.common.scheduler import SchedulerArguments, for_each_tile
from tileops.attention.kernels.common.sequences import SeqInfo, window_of
from tileops.attention.kernels.common.work_queue import EMPTY_TILE, WorkTile
from tileops.attention.kernels.forward import fp8_upcast
from tileops.attention.kernels.forward.wgmma_cta import Cta
from tileops.tiles import Expr, T, ceil_div, macro, pin
from tileops.tiles.ptxas import once_if, warp_uniform
from tileops.tiles.warp import lane_id

# Each pipeline has a warp of its own, so that a wait for one stage never holds up a load into another.
_Q_WARP = 0
_K_WARP = 1
_V_WARP = 2
TMA_WARPS = 3


@macro
def produce_by_tma(
    cta: Cta, scheduler: SchedulerArguments, page_pitch: Expr, cta_index: Expr, warp: Expr
) -> None:
    """Fill the pipelines from 16-bit tensors.

    One thread of each of the first `TMA_WARPS` runs this; or where a block gathers pages, all their threads.
    """
    # Prologue: the empty tile before the first, and a V for its P V. A new pipeline needs no wait.
    if warp == _Q_WARP and _is_elected(cta):
        cta.queue.put(-1, EMPTY_TILE)
    if warp == _V_WARP:
        if _is_elected(cta):
            cta.v_pipeline.producer_commit()
        cta.v_pipeline.advance()

    # Mainloop.
    visit = partial(_load_tile, cta, page_pitch, warp)
    for_each_tile(cta.problem, scheduler, cta_index, cta.tile_tokens, visit)

    # Epilogue: the empty tile after the last, and a K for its Q K^T.
    if _is_elected(cta):
        if warp == _Q_WARP:
            _send_empty_tile(cta)
        if warp == _K_WARP:
            cta.k_pipeline.producer_acquire()  # Wait for the consumers' Q K^T on the stage's earlier block.
            cta.k_pipeline.producer_commit()


def _is_elected(cta: Cta) -> Expr:
    """Return whether this is the one thread of its warp that issues loads in `produce_by_tma`."""
    return T.shuffle_elect(32) if cta.config.gathers else True


@macro
def produce_from_fp8(cta: Cta, scheduler: SchedulerArguments, cta_index: Expr, warp: Expr) -> None:
    """Fill the pipelines from an FP8 cache. The whole warpgroup upcasts K and V, and one thread loads Q."""
    # Prologue, as in `produce_by_tma`. A stage of K or V is full once each warp has arrived.
    if T.shuffle_elect(32):
        if warp == _Q_WARP:
            cta.queue.put(-1, EMPTY_TILE)
        cta.v_pipeline.producer_commit()
    cta.v_pipeline.advance()

    # Mainloop.
    for_each_tile(cta.problem, scheduler, cta_index, cta.tile_tokens, partial(_upcast_tile, cta, warp))

    # Epilogue.
    if T.shuffle_elect(32):
        cta.k_pipeline.producer_acquire()  # Wait for the consumers' Q K^T on the stage's earlier block.
        cta.k_pipeline.producer_commit()
        if warp == _Q_WARP:
            _send_empty_tile(cta)


def _work_tile(
    cta: Cta, queries: SeqInfo, keys: SeqInfo, scheduled_head: Expr, scheduled_row: Expr
) -> WorkTile:
    """Return the scheduler's tile, moved up by whatever the sequence's first tile is short of a whole one."""
    config = cta.config
    head = cta.problem.first_head(scheduled_head)
    window = window_of(cta.problem, queries.length, keys.length)
    end_row = pin(scheduled_row + cta.first_tile_rows(queries.length))
    first_row = pin(T.max(end_row - cta.tile_tokens, 0))
    first_block, visible = window.blocks(first_row, T.min(end_row, queries.length) - 1, config.block_keys)
    if cta.problem.variant.split_keys:  # A part without blocks is moved past the last key.
        first_block, visible = cta.problem.share_of_blocks(head, first_block, visible)
        first_block = pin(T.Select(visible > 0, first_block, ceil_div(keys.length, config.block_keys)))
    blocks = pin(T.max(visible, 1))  # A tile that sees no key takes one masked block, and so stores zeros.
    return WorkTile(
        queries.index, queries.start, queries.length, keys.length, head, first_row, first_block, blocks
    )


@macro
def _load_q(cta: Cta, work: WorkTile) -> None:
    """Load a Q tile, and publish ``work`` with it."""
    problem = cta.problem
    pipeline = cta.q_pipeline
    head = problem.q_head(work.head)
    # Where heads are packed, each consumer warp has a box of its own.
    boxes = [
        tma_copy.coords_of(
            problem, work.seq, head + problem.place_in_pack(box), work.first_row + problem.over_pack(box) * 16
        )
        for box in range(1 if problem.log_pack is None else cta.config.consumer_warps)
    ]
    pipeline.producer_acquire()  # Wait for the consumers to be done with an earlier tile's Q.
    cta.queue.put(pipeline.count, work)
    pipeline.producer_expect(pipeline.stage_bytes)
    tma_copy.load_tile(problem, problem.q, boxes, cta.config.tile_rows, cta.smem, pipeline)


@macro
def _send_empty_tile(cta: Cta) -> None:
    cta.q_pipeline.producer_acquire()  # Wait for the consumers to be done with an earlier tile's Q.
    cta.queue.put(cta.q_pipeline.count, EMPTY_TILE)
    cta.q_pipeline.producer_commit()


@macro
def _load_tile(
    cta: Cta, page_pitch: Expr, warp: Expr, queries: SeqInfo, keys: SeqInfo, head: Expr, scheduled_row: Expr
) -> None:
    """Issue this warp's loads for one tile: its Q, all its blocks of K, or all those of V."""
    problem = cta.problem
    block_keys = cta.config.block_keys
    work = _work_tile(cta, queries, keys, head, scheduled_row)
    kv_head = pin(T.truncdiv(problem.q_head(work.head), problem.group))
    if warp == _Q_WARP:
        if _is_elected(cta):
            _load_q(cta, work)
        cta.q_pipeline.advance()
    for owner, pipeline, tensor in (
        (_K_WARP, cta.k_pipeline, problem.k),
        (_V_WARP, cta.v_pipeline, problem.v),
    ):
        if warp == owner:
            for step in T.unroll(work.blocks, unroll_factor=1):
                # The pages are looked up before the wait, which hides that latency.
                boxes = _kv_boxes(cta, page_pitch, keys, kv_head, pin((work.first_block + step) * block_keys))
                pipeline.producer_acquire()  # Wait for the consumers' GEMM on the stage's earlier block.
                if _is_elected(cta):
                    pipeline.producer_expect(pipeline.stage_bytes)
                    tma_copy.load_tile(problem, tensor, boxes, block_keys, cta.smem, pipeline)
                pipeline.advance()


def _kv_boxes(
    cta: Cta, page_pitch: Expr, keys: SeqInfo, kv_head: Expr, first_key: Expr
) -> list[tma_copy.Coords]:
    """Return the TMA boxes of a block of K or V: one, or in a cache of small pages several."""
    if keys.pages is None:
        return [tma_copy.coords_of(cta.problem, keys, kv_head, first_key)]
    box_rows = cta.config.page_box_rows
    rows = range(0, cta.config.block_keys, box_rows)
    if cta.config.gathers:  # Each lane looks one page up. A single thread has no registers for them all.
        own = tma_copy.page_box_start(keys, first_key + lane_id() % len(rows) * box_rows, page_pitch)
        starts = [pin(T.shfl_sync(own, box)) for box in range(len(rows))]
    else:
        starts = [tma_copy.page_box_start(keys, first_key, page_pitch)]
    rows_left = warp_uniform(keys.length - first_key) if cta.config.gathers else keys.length - first_key
    return [
        tma_copy.paged_coords_of(cta.problem, start, rows_left - row, kv_head, box_rows)
        for start, row in zip(starts, rows, strict=True)
    ]


@macro
def _upcast_tile(
    cta: Cta, warp: Expr, queries: SeqInfo, keys: SeqInfo, head: Expr, scheduled_row: Expr
) -> None:
    """Upcast one tile's blocks in the order of their use, K one block ahead of V.

    Two groups of ``cp.async`` are always in flight, one of each. Past the last block, a group has no rows.
    """
    work = _work_tile(cta, queries, keys, head, scheduled_row)
    k, v = fp8_upcast.make_upcasters(cta)
    kv_head = pin(T.truncdiv(cta.problem.q_head(work.head), cta.problem.group))
    k.prefetch(k.locate(keys, work.first_block), kv_head)
    T.ptx_commit_group()  # An empty group, in the place of V's.
    for step in T.unroll(work.blocks + 1, unroll_factor=1):
        current = k.locate(keys, work.first_block + step)
        following = k.locate(keys, work.first_block + step + 1)
        for _ in once_if(step < work.blocks):
            k.upcast()
        k.prefetch(following.only_if(step + 1 < work.blocks), kv_head)
        if step > 0:
            v.upcast()
        elif warp == _Q_WARP and T.shuffle_elect(32):
            _load_q(cta, work)
        v.prefetch(current.only_if(step < work.blocks), kv_head)
    cta.q_pipeline.advance()
    T.ptx_wait_group(0)  # Wait for this thread's last copies, as the next tile reuses their shared memory.
