"""The Hopper prefill kernel: persistent and warp-specialized, with TMA and WGMMA.

One CTA on each SM goes through Q tiles in the order of `scheduler`. Its last warpgroup is the producer
(`wgmma_producer`), which fills three pipelines: of Q tiles, of K blocks and of V blocks. Each of the two or
three consumer warpgroups (this file) owns 64 rows of the tile, and keeps S, P and O in registers.

As in FlashAttention-3, an iteration issues S = Q K^T of one block together with O += P V of the block before,
and runs the online softmax of S while P V is in flight. Unlike there, that skew carries on across tiles. The
first Q K^T of a tile is issued with the last P V of the tile before, which is then stored::

    Q K^T of     A0    A1    A2    B0    B1    --        Tile A has three blocks, and B has two.
    P V of       --    A0    A1    A2    B0    B1
    store O of                     A           B

So no GEMM runs alone at a tile's start or end, where short sequences would spend much of their time, and the
code has just two copies of the iteration: the one across tiles, and the mainloop within a tile. The two
``--`` are real GEMMs on stages that hold no data. They belong to empty tiles that the producer puts before
the first and after the last, and their results are never stored.

Consumer warpgroups wait only for the producer and for their own WGMMAs. They have no ping-pong barriers,
which gained nothing on an H100: one's GEMMs fill the tensor cores during the other's softmax as it is.

On a paged cache, a tile packs up to 8 query heads of one KV head, and each warp has 16 tokens of one of them.
A few queries, as in a speculative step, then fill a tile, and their keys are read once for all its heads.

Read `_kernel` for the roles, then `_consume` for the loop. The rest is next door:

- `wgmma_cta`: the tile sizes, the register budgets, and the layout of shared memory.
- `key_splits`: how the keys are split over CTAs where the tiles are too few to fill the GPU.
- `common.work_queue`: how the producer tells the consumers which tile comes next.
- `common.scores`: softcap and masks. `tileops.tiles.online_softmax`: the softmax, with conditional rescaling.
- `tileops.tiles.pipeline`: the full and empty barriers behind each ``consumer_wait`` and release.

Functions under ``@macro`` are traced into the one kernel. Conditions on the variant or the config are decided
while tracing, and a local array of one element is a variable in a register.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tileops.attention.kernels.call_spec import MAX_NARROW_HEAD, MAX_TOKENS, AttentionCall
from tileops.attention.kernels.common import fp8, padding, tma_copy
from tileops.attention.kernels.common.arguments import ForwardArguments
from tileops.attention.kernels.common.mma_attention import store_lse
from tileops.attention.kernels.common.problem import ForwardProblem
from tileops.attention.kernels.common.scheduler import SchedulerArguments
from tileops.attention.kernels.common.scores import ScoreCoords, add_sink, apply_softcap_and_mask
from tileops.attention.kernels.common.sequences import window_of
from tileops.attention.kernels.common.variant import NOT_INVARIANT, AttentionVariant
from tileops.attention.kernels.common.work_queue import WorkTile
from tileops.attention.kernels.forward import fp8_upcast
from tileops.attention.kernels.forward.base import PrefillKernel
from tileops.attention.kernels.forward.key_splits import prefill_func
from tileops.attention.kernels.forward.wgmma_cta import (
    MIN_PAGE_BOX_ROWS,
    PRODUCER_WARPS,
    Cta,
    ForwardWgmmaConfig,
    configs_for,
)
from tileops.attention.kernels.forward.wgmma_producer import TMA_WARPS, produce_by_tma, produce_from_fp8
from tileops.core import Program, is_batch_invariant, program
from tileops.tiles import Buffer, Expr, T, macro, mma, pin, round_up, wgmma
from tileops.tiles.arguments import Int32
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.online_softmax import OnlineSoftmax, make_softmax
from tileops.tiles.pipeline import make_pipeline
from tileops.tiles.ptxas import once_if, warp_index
from tileops.tiles.tile import SWIZZLE_ELEMENTS, OperandTile, SwizzledTile
from tileops.tiles.warp import WARP_SIZE, lane_id


class ForwardWgmmaArguments(NamedTuple):
    """``page_pitch`` is the stride of a paged cache's pages, in strides of tokens."""

    forward: ForwardArguments
    scheduler: SchedulerArguments
    page_pitch: Int32


class ForwardWgmmaKernel(PrefillKernel):
    """The persistent TMA and WGMMA schedule."""

    supported_archs = (90,)
    tuning_name = "tileops.attention.kernels.forward_wgmma.ForwardWgmmaKernel"

    @classmethod
    def refusal(cls, call: AttentionCall) -> str | None:
        if is_batch_invariant():
            return NOT_INVARIANT
        if call.decode_rows or call.empty:
            return "needs many queries, and a key"
        if max(call.width, call.value_width) > MAX_NARROW_HEAD:
            return f"takes head sizes up to {MAX_NARROW_HEAD}"
        if call.layout == "paged" and call.page_rows < MIN_PAGE_BOX_ROWS:
            return f"needs evenly spaced pages of a multiple of {MIN_PAGE_BOX_ROWS} tokens"
        return None

    @classmethod
    def candidates(cls, call: AttentionCall) -> Sequence[ForwardWgmmaConfig]:
        return configs_for(call)

    @staticmethod
    def program(variant: AttentionVariant, config: ForwardWgmmaConfig) -> Program:
        return forward_wgmma(variant, config)

    def heads_in_tile(self, heads: int, group: int) -> int:
        """The tiles of a token are to be even in number, since the scheduler balances them in pairs."""
        most = self.config.max_pack if self.variant.layout == "paged" else 1
        return next(
            (pack for pack in (8, 4, 2) if pack <= most and group % pack == heads % (2 * pack) == 0), 1
        )

    def arguments(self, forward: ForwardArguments, scheduler: SchedulerArguments) -> ForwardWgmmaArguments:
        page_pitch = 0
        if self.variant.layout == "paged":
            strides = forward.inputs.k_strides
            page_pitch = min(strides.outer // strides.token, MAX_TOKENS)
        return ForwardWgmmaArguments(forward, scheduler, page_pitch)


@program(EXPLICIT_PASSES, by_address=True)
def forward_wgmma(variant: AttentionVariant, config: ForwardWgmmaConfig) -> Any:
    def body(problem: ForwardProblem, args: ForwardWgmmaArguments) -> None:
        if variant.layout == "paged":  # As in `heads_in_tile`.
            bits = problem.group | problem.q.heads >> 1 | config.max_pack
            problem = replace(
                problem, log_pack=T.popcount(T.cast((bits - 1) & ~bits, "uint32")).astype("int32")
            )
        _kernel(problem, args.scheduler, args.page_pitch, config)

    return prefill_func(ForwardWgmmaArguments, variant, body)


@macro
def _kernel(
    problem: ForwardProblem, scheduler: SchedulerArguments, page_pitch: Expr, config: ForwardWgmmaConfig
) -> None:
    variant = problem.variant
    consumer_warps = config.consumer_warps
    threads = (consumer_warps + PRODUCER_WARPS) * WARP_SIZE
    budget = config.register_budget(variant)
    q_bytes, k_bytes, v_bytes = config.stage_bytes(variant)
    kv_producers = PRODUCER_WARPS if variant.fp8_cache else 1  # Arrivals that fill a stage of K or V.
    prelude = fp8.prelude(variant.fp8_cache)
    with T.Kernel(scheduler.ctas, threads=threads, name="forward_wgmma", prelude=prelude) as cta_index:
        # Prologue: shared memory, and the barriers of the three pipelines. TileLang has one thread initialize
        # those at the kernel's start, and publishes them with a fence and a `__syncthreads`.
        smem = T.alloc_shared((config.smem_layout(variant).end,), "uint8")
        q_pipeline = make_pipeline(0, q_bytes, config.q_stages, consumer_warps)
        k_pipeline = make_pipeline(q_pipeline.end, k_bytes, config.kv_stages, consumer_warps, kv_producers)
        v_pipeline = make_pipeline(k_pipeline.end, v_bytes, config.kv_stages, consumer_warps, kv_producers)
        # ptxas knows this warp index to be uniform, so stages and descriptors stay in uniform registers.
        cta = Cta(problem, config, smem, warp_index(), q_pipeline, k_pipeline, v_pipeline)
        wait_for_previous(True)  # PDL: wait for the stream's previous kernel, and let the next one start.

        if cta.warp >= consumer_warps:
            # The producer warpgroup, which gives up registers (setmaxnreg.dec).
            T.set_max_nreg(budget.producer, 0)
            producer_warp = cta.warp - consumer_warps
            if variant.padded and producer_warp == TMA_WARPS:  # This warp has no loads to issue.
                padding.clear_output(problem, cta_index * WARP_SIZE + lane_id(), scheduler.ctas * WARP_SIZE)
            if variant.fp8_cache:
                produce_from_fp8(cta, scheduler, cta_index, producer_warp)
            elif config.gathers:
                if cta.warp < consumer_warps + TMA_WARPS:
                    produce_by_tma(cta, scheduler, page_pitch, cta_index, producer_warp)
            elif cta.warp < consumer_warps + TMA_WARPS and T.shuffle_elect(32):
                # The thread is elected once, outside all loops. An election at each load starves the GEMMs.
                produce_by_tma(cta, scheduler, page_pitch, cta_index, producer_warp)
        else:
            # The consumer warpgroups, which wait for those registers (setmaxnreg.inc).
            T.set_max_nreg(budget.consumer, 1)
            _consume(replace(cta, problem=problem.with_k_scale()))


@dataclass(frozen=True)
class _Registers:
    """What a consumer thread holds: parts of two rows of S, P and O, which are its halves 0 and 1.

    Attributes:
        q, k, v: WGMMA operands in the first stage of their pipelines. Q may be an A fragment instead.
        p: P in 16 bits, as an A fragment. It is a copy, so the next Q K^T can overwrite ``acc_s``.
        o_scale: For each half, the factor that normalizes the O of a finished tile.
    """

    q: wgmma.Operand | Buffer
    k: wgmma.Operand
    v: wgmma.Operand
    acc_s: Buffer
    p: Buffer
    acc_o: Buffer
    o_scale: Buffer
    softmax: OnlineSoftmax


def _make_registers(cta: Cta) -> _Registers:
    config = cta.config
    block_keys = config.block_keys
    head_dim = round_up(cta.problem.variant.head_dim, 16)
    value_dim = round_up(cta.problem.variant.value_dim, SWIZZLE_ELEMENTS)
    q_tile = OperandTile(None, k_major=True, mn=config.tile_rows, k=head_dim, offset=cta.q_pipeline.start)
    k_tile = OperandTile(None, k_major=True, mn=block_keys, k=head_dim, offset=cta.k_pipeline.start)
    v_tile = OperandTile(None, k_major=False, mn=value_dim, k=block_keys, offset=cta.v_pipeline.start)
    if config.q_in_registers:
        q = T.alloc_local((head_dim // 4,), "uint32")
    else:
        q = wgmma.make_operand(q_tile, cta.smem, cta.warp)
    return _Registers(
        q=q,
        k=wgmma.make_operand(k_tile, cta.smem),
        v=wgmma.make_operand(v_tile, cta.smem),
        acc_s=T.alloc_local((block_keys // 2,), "float32"),
        p=T.alloc_local((block_keys // 4,), "uint32"),
        acc_o=T.alloc_local((value_dim // 2,), "float32"),
        o_scale=T.alloc_local((2,), "float32"),
        softmax=make_softmax(cta.problem.softmax_scale),
    )


@macro
def _consume(cta: Cta) -> None:
    """The life of a consumer warp.

    It reads a tile's description from the work queue wherever it needs it. Holding the current and the
    previous one would take 16 registers through the softmax, where there are none to spare.
    """
    queue = cta.queue
    regs = _make_registers(cta)
    tile = T.alloc_local((1,), "int32")  # The number of the current tile, among this CTA's.
    has_more = T.alloc_local((1,), "bool")
    tile[0] = 0
    has_more[0] = True

    # Prologue. No Q K^T is peeled off: the first tile follows an empty one, entry -1 of the queue.
    cta.k_pipeline.consumer_wait()  # Wait for the producer's first K. Each iteration waits for the next's.
    while has_more[0]:
        cta.q_pipeline.consumer_wait()  # Wait for the producer's Q, and with it for the tile's queue entry.
        if cta.config.q_in_registers:
            _load_q_fragment(cta, regs)

        # The iteration across tiles: this tile's first Q K^T, and the previous tile's last P V. If that tile
        # had only one block, this P V is its first too, and overwrites O.
        _issue_gemms(cta, regs, accumulate=queue.get(tile[0] - 1).blocks > 1)
        _finalize_softmax(cta, regs, queue.get(tile[0] - 1))  # Frees the softmax's state for this tile.
        work = queue.get(tile[0])
        _wait_for_qk(cta, regs, work, 0)
        coords = _score_coords(cta, work, 0)
        # The empty tile at the end has no next K to wait for. An `if` here would cost registers.
        for _ in once_if(work.blocks > 0):
            _softmax_and_wait_for_k(cta, regs, coords, first=True)
        _wait_for_pv(cta, regs)

        # The epilogue of the previous tile. Its O is complete, and this tile's first P V will overwrite it.
        _store_output(cta, regs, queue.get(tile[0] - 1))
        _pack_p(cta, regs)

        # The mainloop: Q K^T of block `step + 1`, and P V of block `step`.
        work = queue.get(tile[0])
        for step in T.unroll(work.blocks - 1, unroll_factor=1):  # A factor of 1 keeps nvcc from unrolling.
            _issue_gemms(cta, regs, accumulate=step > 0)
            _wait_for_qk(cta, regs, work, step + 1)
            _softmax_and_wait_for_k(cta, regs, _score_coords(cta, work, step + 1), first=False)
            _wait_for_pv(cta, regs)
            # Only now are O and P free, since P V was writing the one and reading the other.
            regs.softmax.rescale(regs.acc_o)
            _pack_p(cta, regs)

        # This tile's last P V and its epilogue are left to the next tile, which may be the empty one.
        has_more[0] = work.blocks > 0
        tile[0] += 1
    T.tma_store_wait(0)  # Wait for TMA to read the last O, since shared memory ends with the CTA.


@macro
def _load_q_fragment(cta: Cta, regs: _Registers) -> None:
    """Copy the warp's rows of Q to registers. That frees the stage for the next tile's Q at once."""
    mma.load_fragment(
        regs.q, SwizzledTile(cta.smem, cta.q_pipeline.offset, cta.config.tile_rows), cta.warp * 16
    )
    T.sync_warp()  # Wait for every lane's load, since one lane releases the stage for all.
    cta.q_pipeline.consumer_release()
    cta.q_pipeline.advance()


@macro
def _issue_gemms(cta: Cta, regs: _Registers, accumulate: Expr) -> None:
    """Issue S = Q K^T and then O (+)= P V, as two WGMMA groups. The caller has waited for Q and K."""
    variant = cta.problem.variant
    q = regs.q if cta.config.q_in_registers else regs.q.in_stage(cta.q_pipeline)
    k = regs.k.in_stage(cta.k_pipeline)
    v = regs.v.in_stage(cta.v_pipeline)
    wgmma.issue(regs.acc_s, variant.dtype, q, k, accumulate=False)
    cta.v_pipeline.consumer_wait()  # Wait for the producer's V, while Q K^T runs.
    wgmma.issue(regs.acc_o, _pv_dtype(variant), regs.p, v, accumulate)


@macro
def _wait_for_qk(cta: Cta, regs: _Registers, work: WorkTile, block: Expr) -> None:
    """Wait for S of the tile's block of that number, and give its inputs back to the producer."""
    T.wait_wgmma(1)  # Wait for this warpgroup's Q K^T. Groups finish in order, so P V may still be in flight.
    # The compiler does not know that the wait is what writes S. This fence keeps it from reading S earlier.
    T.warpgroup_fence_operand(regs.acc_s)
    cta.k_pipeline.consumer_release()
    cta.k_pipeline.advance()
    if not cta.config.q_in_registers and block == work.blocks - 1:  # That was the tile's last use of Q.
        cta.q_pipeline.consumer_release()
        cta.q_pipeline.advance()


@macro
def _softmax_and_wait_for_k(cta: Cta, regs: _Registers, coords: ScoreCoords, first: bool) -> None:
    """While P V runs, turn S into probabilities in place, and get ready to issue the next Q K^T."""
    apply_softcap_and_mask(cta.problem, regs.acc_s, coords)
    regs.softmax.update(regs.acc_s, first)
    # This keeps nvcc's front end from sinking the whole softmax below the waits that follow. It does not bind
    # ptxas, which still moves exponentials past the wait for P V. Preventing that too loses 2% on an H100.
    T.warpgroup_fence_operand(regs.acc_s)
    cta.k_pipeline.consumer_wait()  # Wait for the producer's next K, which may be the next tile's.


@macro
def _wait_for_pv(cta: Cta, regs: _Registers) -> None:
    """Wait for O, and give V back to the producer."""
    T.wait_wgmma(0)  # Wait for this warpgroup's P V.
    T.warpgroup_fence_operand(regs.acc_o)
    cta.v_pipeline.consumer_release()
    cta.v_pipeline.advance()


@macro
def _finalize_softmax(cta: Cta, regs: _Registers, work: WorkTile) -> None:
    """Store a finished tile's LSE, set ``o_scale``, and reset the softmax.

    The row sums are complete one iteration before O is, so this runs while both GEMMs are in flight.
    """
    problem = cta.problem
    for half in (0, 1):
        keys_normalizer, inverse_sum = regs.softmax.finalize(half)
        # An attention sink takes a share of the softmax. Without one, `keys_weight` is 1.
        normalizer, keys_weight = add_sink(problem, keys_normalizer, cta.warp_head(work))
        regs.o_scale[half] = problem.times_v_scale(inverse_sum * keys_weight)
        row = cta.warp_row(work) + lane_id() // 4 + 8 * half
        if T.And(lane_id() % 4 == 0, row < cta.end_row(work)):  # Four lanes share a row.
            store_lse(problem, work.seq.index_in(problem.lse, row, cta.warp_head(work)), normalizer)
    regs.softmax.reset()


@macro
def _store_output(cta: Cta, regs: _Registers, work: WorkTile) -> None:
    """Store the warp's rows of O through its own shared memory, so that the epilogue needs no CTA barrier."""
    problem = cta.problem
    count = cta.config.store_buffers
    offset = cta.smem_layout.store_start + cta.warp * count * tma_copy.STORE_BUFFER_BYTES
    buffers = tma_copy.StoreBuffers(cta.smem, offset, count)
    # This skips the empty tile. TMA itself drops single rows past the sequence's end.
    for _ in once_if(cta.warp_row(work) < cta.end_row(work)):
        coords = tma_copy.coords_of(problem, work.seq, cta.warp_head(work), cta.warp_row(work))
        tma_copy.store_rows(problem, problem.out, coords, regs.acc_o, regs.o_scale, buffers)


def _pack_p(cta: Cta, regs: _Registers) -> None:
    """Round the probabilities in ``acc_s`` to 16 bits, as the A operand of the next P V."""
    mma.pack_fragment(_pv_dtype(cta.problem.variant), regs.p, regs.acc_s)


def _score_coords(cta: Cta, work: WorkTile, block: Expr) -> ScoreCoords:
    """Return where this thread's S lies in the score matrix, for the masks."""
    first_row = cta.warp_row(work)
    rows = tuple(first_row + lane_id() // 4 + 8 * half for half in (0, 1))
    if cta.problem.variant.mask_dtype is not None:  # Rows past the end must not read outside the mask.
        rows = tuple(T.min(row, work.seq_rows - 1) for row in rows)
    return ScoreCoords(
        window=window_of(cta.problem, work.seq_rows, work.seq_columns),
        seq_index=work.seq_index,
        rows=rows,
        heads=(cta.problem.q_head(work.head),) * 2,
        warp_rows=(first_row, first_row + 15),
        first_column=pin((work.first_block + block) * cta.config.block_keys),
    )


def _pv_dtype(variant: AttentionVariant) -> str:
    return fp8_upcast.V_DTYPE if variant.fp8_cache else variant.dtype
