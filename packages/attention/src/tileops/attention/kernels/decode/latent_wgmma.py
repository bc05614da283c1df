"""MLA decode on Hopper: the splits of `split_kv`, in tiles of 64 rows against blocks of 64 keys, with WGMMA.

A CTA has three warpgroups. One computes S = Q K^T and its softmax. The 512 columns of O are more than one can
hold, so two value warpgroups have 256 each. They multiply P by their half of V, which is a part of K, and
then at once start the copies that refill that stage (`latent_rows`)::

    score warpgroup     Q K^T, softmax of block i + 1
    value warpgroups    P V of block i, copies of block i + 2

Q and two stages fill shared memory. So P overwrites the rotary part of its keys, and O leaves through the
first stage. A third stage would need Q in registers, and the value warpgroups leave too few for that.
Prefetching into L2 in its place loses 4 to 9%.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from tileops.attention.kernels.common import fp8
from tileops.attention.kernels.common.arguments import VECTOR
from tileops.attention.kernels.common.mma_attention import MmaConfig, store_lse
from tileops.attention.kernels.common.problem import ForwardProblem, make_forward_problem
from tileops.attention.kernels.common.scores import ScoreCoords, add_sink, apply_softcap_and_mask
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.attention.kernels.decode import latent_rows
from tileops.attention.kernels.decode.latent_rows import ROW_THREADS, LatentKeys
from tileops.attention.kernels.decode.split_kv import (
    TILE_OVERHEAD,
    Split,
    SplitArguments,
    SplitConfig,
    TilePart,
    clear_padding,
    find_split,
    for_each_part,
)
from tileops.core import program
from tileops.tiles import Buffer, Expr, T, macro, mma, pin, round_up, wgmma
from tileops.tiles.arguments import prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.online_softmax import OnlineSoftmax, make_softmax
from tileops.tiles.ptxas import once_if, warp_index, warp_uniform
from tileops.tiles.tile import SWIZZLE_ELEMENTS, OperandTile, SwizzledTile, address, tile_bytes
from tileops.tiles.warp import WARP_SIZE, lane_id

VALUE_DIM = 2 * wgmma.MAX_N
_SIDE = 64  # The rows of a tile, and the keys of a block.
_STAGES = 2
_VALUE_WARPS = 8
_VALUE_THREADS = _VALUE_WARPS * WARP_SIZE
_SCORE_THREADS = 128
_THREADS = _VALUE_THREADS + _SCORE_THREADS
_VALUE_REGISTERS = 192
_SCORE_REGISTERS = 120
_VALUE_BARRIER, _SCORE_BARRIER = 1, 2

# Shared memory: the stages, Q, and for each stage a factor for each row of O.
_LATENT_BYTES = tile_bytes(_SIDE, VALUE_DIM)
_STAGE_BYTES = tile_bytes(_SIDE, VALUE_DIM + SWIZZLE_ELEMENTS)
_Q = _STAGES * _STAGE_BYTES
_FACTORS = _Q + _STAGE_BYTES
_SMEM_BYTES = _FACTORS + _STAGES * _SIDE * 4


@dataclass(frozen=True)
class LatentConfig(SplitConfig):
    """The one shape of this schedule, in which a column warp is a warpgroup."""

    mma: MmaConfig = MmaConfig(row_warps=4, key_warps=1, column_warps=3, warp_keys=_SIDE, stages=_STAGES)  # noqa: RUF009  (immutable)
    ctas_per_sm: int = 1
    min_split_cost: ClassVar[int] = TILE_OVERHEAD
    max_uncut_cost: ClassVar[int] = TILE_OVERHEAD + 4

    def partial_dtype(self, variant: AttentionVariant) -> str:
        """In float32, a part would be twice the bytes of a block of keys."""
        return variant.dtype


@program(EXPLICIT_PASSES, by_address=True)
def latent_wgmma(variant: AttentionVariant, config: LatentConfig) -> Any:
    def body(args: SplitArguments) -> None:
        kernel(LatentKeys(make_forward_problem(variant, args.forward)), args, config)

    return prim_func(SplitArguments, body)


@dataclass(frozen=True)
class _Cta:
    """What both roles work with.

    A tile takes a step for each block, and a last one without keys, whose factors normalize O.

    Attributes:
        loaded, scored: A barrier for each stage: its keys have landed; its P and factors are written.
        done: How many steps this thread has been through in earlier tiles, modulo two passes of the stages.
    """

    keys: LatentKeys
    split: Split
    smem: Buffer
    warp: Expr
    loaded: Buffer
    scored: Buffer
    done: Buffer

    @property
    def row(self) -> Expr:
        """The first of this thread's two rows of S and of O."""
        return self.warp % 4 * 16 + lane_id() // 4

    def stage(self, step: Expr) -> Expr:
        return pin(T.cast(T.truncmod(self._count(step), T.uint32(_STAGES)), "int32"))

    def phase(self, step: Expr) -> Expr:
        return T.cast(T.truncdiv(self._count(step), T.uint32(_STAGES)) & T.uint32(1), "int32")

    def block(self, step: Expr) -> SwizzledTile:
        return SwizzledTile(self.smem, pin(self.stage(step) * _STAGE_BYTES), _SIDE)

    def factors(self, stage: Expr) -> tuple[Buffer, Expr]:
        """Return a stage's factors: a buffer, and the index in it of this thread's first row."""
        return T.view(self.smem, (_SMEM_BYTES // 4,), "float32"), _FACTORS // 4 + stage * _SIDE + self.row

    @macro
    def finish_tile(self, blocks: Expr) -> None:
        self.done[0] = T.truncmod(self.done[0] + blocks + 1, 2 * _STAGES)

    def _count(self, step: Expr) -> Expr:
        return T.cast(self.done[0] + step, "uint32")


@macro
def kernel(keys: LatentKeys, args: SplitArguments, config: LatentConfig, prelude: str = "") -> None:
    scratch = vectors_at(args.scratch, 4, "float32")
    preludes = fp8.prelude(keys.problem.variant.fp8_cache) + latent_rows.PRELUDE + prelude
    with T.Kernel(args.ctas, threads=_THREADS, name="latent_wgmma", prelude=preludes) as cta_index:
        smem = T.alloc_shared((_SMEM_BYTES,), "uint8")
        loaded = T.alloc_barrier([(1 if keys.upcasts else 2) * _VALUE_THREADS] * _STAGES)
        scored = T.alloc_barrier([_SCORE_THREADS] * _STAGES)
        done = T.alloc_local((1,), "int32")
        done[0] = 0
        split = find_split(keys.problem, scratch, args, config, cta_index)
        clear_padding(split)
        cta = _Cta(keys, split, smem, warp_index(), loaded, scored, done)
        if cta.warp < _VALUE_WARPS:
            T.set_max_nreg(_VALUE_REGISTERS, 1)
            for_each_part(split, partial(_multiply_values, cta))
        else:
            T.set_max_nreg(_SCORE_REGISTERS, 0)
            for_each_part(split, partial(_compute_scores, cta))


@macro
def _compute_scores(cta: _Cta, part: TilePart) -> None:
    """The score warpgroup's work on a tile."""
    problem = cta.keys.problem.with_k_scale()
    dtype = problem.variant.dtype
    tile = part.tile
    depth = round_up(problem.variant.head_dim, 16)
    acc_s = T.alloc_local((_SIDE // 2,), "float32")
    earlier_sum = T.alloc_local((2,), "float32")

    # Prologue.
    _load_q(cta, part)
    tokens, heads = zip(tile.token_and_head(cta.row), tile.token_and_head(cta.row + 8), strict=True)
    tile_tokens = (tile.first_token, tile.first_token + tile.tokens - 1)
    softmax = make_softmax(problem.softmax_scale)
    for half in (0, 1):
        earlier_sum[half] = 0

    # Mainloop.
    for step in T.unroll(warp_uniform(part.blocks), unroll_factor=1):
        k = cta.block(step)
        column = pin((part.first_block + step) * _SIDE)
        mask_keys = cta.keys.key_mask(tile, column)
        T.mbarrier_wait_parity(cta.loaded[cta.stage(step)], cta.phase(step))  # Wait for the block's copies,
        T.fence_proxy_async()  # and show them to the tensor cores.
        wgmma.issue(acc_s, dtype, _k_major(cta, depth, _Q), _k_major(cta, depth, k.offset), accumulate=False)
        T.wait_wgmma(0)
        T.warpgroup_fence_operand(acc_s)
        coords = ScoreCoords(tile.window, tile.queries.index, tokens, heads, tile_tokens, column)
        apply_softcap_and_mask(problem, acc_s, coords)
        mask_keys(acc_s)
        softmax.update(acc_s)
        _publish_p(cta, step, acc_s, softmax, earlier_sum)

    # Epilogue.
    last_stage = cta.stage(part.blocks)
    T.mbarrier_wait_parity(cta.loaded[last_stage], cta.phase(part.blocks))  # Wait until its factors are read.
    for half in (0, 1):
        softmax.row_sum[half] += earlier_sum[half]
        _finalize_row(cta, problem, part, softmax, half)
    T.mbarrier_arrive(cta.scored[last_stage])
    cta.finish_tile(part.blocks)


def _k_major(cta: _Cta, depth: int, offset: Expr) -> wgmma.Operand:
    return wgmma.make_operand(OperandTile(None, k_major=True, mn=_SIDE, k=depth, offset=offset), cta.smem)


@macro
def _load_q(cta: _Cta, part: TilePart) -> None:
    q = cta.keys.problem.q
    tile = SwizzledTile(cta.smem, _Q, _SIDE)
    rows_at_once = _SCORE_THREADS // ROW_THREADS
    for iteration in T.unroll(_SIDE // rows_at_once, unroll_factor=1):
        row = pin(iteration * rows_at_once + T.get_thread_binding() % _SCORE_THREADS // ROW_THREADS)
        start = part.tile.queries.index_in(q, *part.tile.token_and_head(row))
        latent_rows.copy_head(tile, row, q, start, True)
    T.ptx_commit_group()
    T.ptx_wait_group(0)
    T.fence_proxy_async()
    T.sync_threads(_SCORE_BARRIER, _SCORE_THREADS)  # Wait for the copies of the whole warpgroup.


@macro
def _publish_p(cta: _Cta, step: Expr, p: Buffer, softmax: OnlineSoftmax, earlier_sum: Buffer) -> None:
    """Hand a block's probabilities to the value warpgroups, with the factors that correct O."""
    dtype = cta.keys.problem.variant.dtype
    stage = cta.stage(step)
    floats, first = cta.factors(stage)
    for half in (0, 1):
        factor = pin(T.Select(softmax.corrected[0] != 0, softmax.correction[half], T.float32(1)))
        if lane_id() % 4 == 0:
            floats[first + 8 * half] = factor
        # A compensated sum, for tiles of millions of keys. The softmax keeps only what rounding drops.
        earlier = pin(T.call_pure_extern("float32", "__fmul_rn", earlier_sum[half], factor))
        earlier_sum[half] = earlier + softmax.row_sum[half]
        softmax.row_sum[half] -= earlier_sum[half] - earlier
    T.sync_threads(_SCORE_BARRIER, _SCORE_THREADS)  # Wait until every warp's Q K^T has read the rotary keys.
    target = SwizzledTile(cta.smem, stage * _STAGE_BYTES + _LATENT_BYTES, _SIDE)
    _store_accumulator(cta, dtype, target, p)
    T.fence_proxy_async()
    T.mbarrier_arrive(cta.scored[stage])


def _store_accumulator(cta: _Cta, dtype: str, tile: SwizzledTile, acc: Buffer) -> None:
    """Round this warp's 16 rows to ``dtype``, and write them to a tile."""
    for block in range(int(acc.shape[0]) // 8):
        words = [mma.pack(dtype, acc[r], acc[r + 1]) for r in range(8 * block, 8 * block + 8, 2)]
        byte = tile.byte(cta.warp % 4 * 16 + lane_id() % 16, 2 * block + lane_id() // 16, lane_id() % 8)
        wgmma.stmatrix_packed(address(cta.smem, pin(byte)), words)


@macro
def _finalize_row(
    cta: _Cta, problem: ForwardProblem, part: TilePart, softmax: OnlineSoftmax, half: int
) -> None:
    """Store a row's LSE or normalizer, and leave the factor that normalizes its O."""
    tile = part.tile
    partials = cta.split.partials
    row = cta.row + 8 * half
    token, head = tile.token_and_head(row)
    of_keys, inverse = softmax.finalize(half)
    normalizer, keys_weight = add_sink(problem, of_keys, head, part.is_first)
    floats, first = cta.factors(cta.stage(part.blocks))
    if lane_id() % 4 == 0:
        floats[first + 8 * half] = problem.times_v_scale(inverse * keys_weight)
        if part.is_whole:
            if row < tile.tokens * tile.heads:
                store_lse(problem, tile.queries.index_in(problem.lse, token, head), normalizer)
        else:
            partials.write_normalizer(partials.row_start(part.slot, row), normalizer)


@macro
def _multiply_values(cta: _Cta, part: TilePart) -> None:
    """A value warpgroup's work on a tile. The steps before the first only fill the stages."""
    keys = cta.keys
    blocks = warp_uniform(part.blocks)
    acc_o = T.alloc_local((wgmma.MAX_N // 2,), "float32")
    starts = T.alloc_local((2,), "int64")
    rows = [T.get_thread_binding() // ROW_THREADS + half * (_SIDE // 2) for half in (0, 1)]
    for r in T.unroll(acc_o.shape[0]):
        acc_o[r] = 0

    # Mainloop.
    for ahead in T.unroll(blocks + _STAGES, unroll_factor=1):
        # Look the next keys up while P is not ready anyway. A start of -1 stands for no key.
        for half in (0, 1):
            starts[half] = -1
        for _ in once_if(ahead < blocks):
            first_key = pin((part.first_block + ahead) * _SIDE)
            found = keys.find(part.tile, [first_key + row for row in rows])
            for half, (start, has_key) in tuple(enumerate(found)):
                starts[half] = T.Select(has_key, start, T.int64(-1))
        for _ in once_if(ahead >= _STAGES):
            _multiply_block(cta, ahead - _STAGES, acc_o)
        for _ in once_if(ahead < blocks):
            k = cta.block(ahead)
            for half in (0, 1):
                keys.copy_row(k, rows[half], pin(T.max(starts[half], 0)), starts[half] >= 0)
        if keys.upcasts:
            T.ptx_commit_group()
            for _ in once_if(T.And(ahead > 0, ahead <= blocks)):
                T.ptx_wait_group(1)  # Wait for this thread's copies of the block before.
                for half in (0, 1):
                    keys.upcast_row(cta.block(ahead - 1), rows[half])
                T.fence_proxy_async()
            if ahead > 0:
                T.mbarrier_arrive(cta.loaded[cta.stage(ahead - 1)])
        elif ahead <= blocks:  # One arrival orders this thread's reads of the factors, and one its copies.
            T.mbarrier_arrive(cta.loaded[cta.stage(ahead)])
            T.cp_async_barrier_noinc(cta.loaded[cta.stage(ahead)])

    # Epilogue.
    T.mbarrier_wait_parity(cta.scored[cta.stage(blocks)], cta.phase(blocks))  # Wait for the last factors.
    _store_output(cta, part, acc_o)
    T.sync_threads(_VALUE_BARRIER, _VALUE_THREADS)  # Wait until O has left the stage that is filled next.
    cta.finish_tile(blocks)


@macro
def _multiply_block(cta: _Cta, step: Expr, acc_o: Buffer) -> None:
    """O = O * factors + P V. On return the block's stage is free."""
    stage = cta.stage(step)
    offset = pin(stage * _STAGE_BYTES)
    floats, first = cta.factors(stage)
    T.mbarrier_wait_parity(cta.scored[stage], cta.phase(step))  # Wait for the score warpgroup's P.
    factors = [pin(floats[first + 8 * half]) for half in (0, 1)]
    if T.any_sync(T.Or(factors[0] != 1, factors[1] != 1)) != 0:
        for r in tuple(range(int(acc_o.shape[0]))):
            acc_o[r] *= factors[r // 2 % 2]
    v = OperandTile(None, False, wgmma.MAX_N, _SIDE, offset + cta.warp // 4 * (_LATENT_BYTES // 2))
    operands = _k_major(cta, _SIDE, offset + _LATENT_BYTES), wgmma.make_operand(v, cta.smem)
    T.warpgroup_fence_operand(acc_o)
    wgmma.issue(acc_o, cta.keys.problem.variant.dtype, *operands, accumulate=True)
    T.wait_wgmma(0)
    T.warpgroup_fence_operand(acc_o)
    T.sync_threads(_VALUE_BARRIER, _VALUE_THREADS)  # Wait for the other warpgroup's P V.


@macro
def _store_output(cta: _Cta, part: TilePart, acc_o: Buffer) -> None:
    """Normalize this warp's 16 rows by 256 columns of O, and store them a row at a time."""
    problem = cta.keys.problem
    partials = cta.split.partials
    tile = part.tile
    own = SwizzledTile(cta.smem, pin(cta.warp // 4 * (_LATENT_BYTES // 2)), _SIDE)
    vectors = T.view(cta.smem, (_SMEM_BYTES // 16, 4), "uint32")
    words = T.alloc_local((4,), "uint32")
    as_floats = T.view(words, (4,), "float32")
    floats, first = cta.factors(cta.stage(part.blocks))
    factors = [pin(floats[first + 8 * half]) for half in (0, 1)]
    for r in tuple(range(int(acc_o.shape[0]))):
        acc_o[r] *= factors[r // 2 % 2]
    _store_accumulator(cta, problem.variant.dtype, own, acc_o)
    T.sync_warp()  # Wait for the writes of the other lanes.

    # Each lane finds the place of one row in the output.
    first_row = pin(cta.warp % 4 * 16)
    out_rows = tile.queries.index_in(problem.lse, *tile.token_and_head(first_row + lane_id()))
    vector = pin(cta.warp // 4 * WARP_SIZE + lane_id())
    for i in T.unroll(T.min(tile.tokens * tile.heads - first_row, 16), unroll_factor=4):
        source = pin(own.byte(first_row + i, lane_id(), i % 8) // 16)
        for v in T.vectorized(4):
            words[v] = vectors[source, v]
        out_row = pin(T.shfl_sync(out_rows, i))
        if part.is_whole:
            target = pin(out_row * (VALUE_DIM // VECTOR) + T.cast(vector, "int64"))
            for v in T.vectorized(4):
                problem.out.vectors[target, v] = words[v]
        else:
            target = pin(partials.row_start(part.slot, first_row + i) + vector)
            for v in T.vectorized(4):
                partials.scratch[target, v] = as_floats[v]
