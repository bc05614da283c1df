"""Attention of one tile of queries over a range of KV blocks, with ``cp.async`` and ``mma.sync``.

This is the body of both `forward_mma` and `split_kv`. All threads copy K and V into a multistage buffer, and
Q stays in registers. The warps split the tile in three ways: by rows, by the keys of a block, and by the
columns of a head. The epilogue merges their results through shared memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from tileops.attention.kernels.common import cp_async, fp8
from tileops.attention.kernels.common.arguments import VECTOR
from tileops.attention.kernels.common.dropout import Dropout, multiply
from tileops.attention.kernels.common.problem import ForwardProblem, HeadTensor
from tileops.attention.kernels.common.row_softmax import RowSoftmax
from tileops.attention.kernels.common.scores import ScoreCoords, add_sink, apply_softcap_and_mask
from tileops.attention.kernels.common.sequences import SeqInfo, Window
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin, round_up
from tileops.tiles.online_softmax import Normalizer, OnlineSoftmax, make_softmax, merge
from tileops.tiles.ptxas import warp_index
from tileops.tiles.tile import SwizzledTile, tile_bytes
from tileops.tiles.warp import lane_id

Emit = Callable[[Expr, Expr, Buffer, Normalizer], None]
"""Takes a row of the tile, the index of a vector in it, the vector's floats, and the row's normalizer."""


@dataclass(frozen=True)
class MmaConfig:
    """How many warps split a tile in each way, the keys of a warp in one iteration, and the stages.

    Attributes:
        gathers_scores: Whether the column warps split Q K^T by its keys, 16 each, and only P V by columns. No
            sum is then split, so the results have the bits of a single warp's.
    """

    row_warps: int
    key_warps: int
    column_warps: int
    warp_keys: int
    stages: int
    gathers_scores: ClassVar[bool] = False

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.key_warps * self.column_warps

    @property
    def tile_rows(self) -> int:
        return 16 * self.row_warps

    @property
    def block_keys(self) -> int:
        return self.key_warps * self.warp_keys

    def warp_columns(self, dim: int) -> int:
        """Return the columns that a warp takes of a head of that size."""
        return round_up(dim, 16 * self.column_warps) // self.column_warps

    def k_bytes(self, variant: AttentionVariant) -> int:
        return tile_bytes(self.block_keys, variant.stored_dim(variant.head_dim))

    def stage_bytes(self, variant: AttentionVariant) -> int:
        """A stage holds a block of K, then one of V. In MLA, V is a part of K."""
        v_bytes = 0 if variant.latent else tile_bytes(self.block_keys, variant.stored_dim(variant.value_dim))
        return self.k_bytes(variant) + v_bytes

    def epilogue_pitch(self, variant: AttentionVariant) -> int:
        """The floats of a row of O in shared memory. Its normalizer lies in the padding for the banks."""
        return self.warp_columns(variant.value_dim) * self.column_warps + VECTOR

    def smem_bytes(self, variant: AttentionVariant) -> int:
        """The epilogue reuses the mainloop's shared memory."""
        own_keys = 16 if self.gathers_scores else self.warp_keys
        partial_scores = self.threads * own_keys * 2 if self.column_warps > 1 else 0
        mainloop = self.stages * self.stage_bytes(variant) + partial_scores
        epilogue = self.key_warps * self.tile_rows * self.epilogue_pitch(variant) * 4
        return max(mainloop, epilogue)


@dataclass(frozen=True)
class QueryTile:
    """``tokens`` queries with ``heads`` heads each, packed into the rows of a tile. They share a KV head."""

    queries: SeqInfo
    keys: SeqInfo
    window: Window
    kv_head: Expr
    first_token: Expr
    tokens: Expr
    first_head: Expr
    heads: Expr

    def token_and_head(self, row: Expr) -> tuple[Expr, Expr]:
        """Return a row's token and head. Rows past the last repeat it."""
        row = pin(T.min(row, self.tokens * self.heads - 1))
        token = pin(T.truncdiv(row, self.heads))
        return pin(self.first_token + token), pin(self.first_head + row - token * self.heads)


@dataclass(frozen=True)
class _WarpCoords:
    """A warp's place among those that split keys and columns, and the first of this thread's two rows."""

    key_warp: Expr
    column_warp: Expr
    row: Expr


@macro
def attend(
    unscaled: ForwardProblem,
    config: MmaConfig,
    smem: Buffer,
    tile: QueryTile,
    first_block: Expr,
    blocks: Expr,
    with_sinks: Expr,
    emit: Emit,
    dropout: Dropout | None = None,
) -> None:
    """Have the CTA go over ``blocks`` KV blocks, and ``emit`` each vector of the normalized output.

    Args:
        with_sinks: Whether any sinks count towards this result. Of a split tile, only one part has them.
        dropout: That of a tile of one head. Its scale is left to ``emit``, as P may not have the range.
    """
    warp = warp_index()
    problem = unscaled.with_k_scale()
    variant = problem.variant
    gemms = fp8 if variant.fp8_cache else mma
    own = _WarpCoords(
        key_warp=warp // config.column_warps % config.key_warps,
        column_warp=warp % config.column_warps,
        row=warp // (config.column_warps * config.key_warps) * 16 + lane_id() // 4,
    )
    gathers = config.gathers_scores
    qk_columns = round_up(variant.head_dim, 16) if gathers else config.warp_columns(variant.head_dim)
    v_columns = config.warp_columns(variant.value_dim)
    qk_vector = 0 if gathers else own.column_warp * (qk_columns // VECTOR)
    v_vector = own.column_warp * (v_columns // VECTOR)
    own_key = own.key_warp * config.warp_keys
    q = T.alloc_local((qk_columns // 4,), "uint32")
    acc_s = T.alloc_local((config.warp_keys // 2,), "float32")
    p = T.alloc_local((config.warp_keys // 4,), "uint32")
    acc_o = T.alloc_local((v_columns // 2,), "float32")

    # Prologue: start the loads of all stages but one, and read Q straight from global memory.
    for ahead in T.unroll(config.stages - 1, unroll_factor=1):
        _load_block(problem, config, smem, tile, first_block, blocks, ahead)
    tokens, heads = zip(tile.token_and_head(own.row), tile.token_and_head(own.row + 8), strict=True)
    load_rows(q, problem.q, tile.queries, tokens, heads, qk_vector, variant.fp8_cache)
    for r in T.unroll(v_columns // 2):
        acc_o[r] = 0
    state = make_softmax(problem.softmax_scale)
    softmax = RowSoftmax(**vars(state)) if variant.batch_invariant else state
    tile_tokens = (tile.first_token, tile.first_token + tile.tokens - 1)

    # Mainloop.
    for step in T.unroll(blocks, unroll_factor=1):
        T.ptx_wait_group(config.stages - 2)  # Wait for this thread's copies of this block.
        T.sync_threads()  # Wait for all the others' too, and until they have left the previous stage.
        _load_block(problem, config, smem, tile, first_block, blocks, step + config.stages - 1)
        k, v = _stage(variant, config, smem, step)
        partial_scores = config.stages * config.stage_bytes(variant)
        if gathers:
            _gather_scores(variant.dtype, acc_s, q, k, warp, smem, partial_scores)
        else:
            gemms.gemm_nt(variant.dtype, acc_s, q, k, own_key, qk_vector)
            if config.column_warps > 1:
                sum_over_column_warps(acc_s, config.column_warps, warp, smem, partial_scores)
        column = pin((first_block + step) * config.block_keys + own_key)
        coords = ScoreCoords(tile.window, tile.queries.index, tokens, heads, tile_tokens, column)
        apply_softcap_and_mask(problem, acc_s, coords)
        softmax.update(acc_s)
        softmax.rescale(acc_o)
        if dropout is not None:
            warp_row = tile.first_token + own.row - lane_id() // 4
            multiply(acc_s, dropout.factors(acc_s, warp_row, column, kept=T.float32(1)))
        mma.pack_fragment(variant.dtype, p, acc_s)
        gemms.gemm_nn_add(variant.dtype, acc_o, p, v, own_key, v_vector)

    # Epilogue.
    T.sync_threads()  # Wait until all warps have left the stages, which are overwritten.
    floats = T.view(smem, (smem.shape[0] // 4,), "float32")
    _write_warp_result(problem, config, floats, own, softmax, acc_o)
    T.sync_threads()  # Wait for every warp's result.
    _merge_key_warps(problem, config, floats, tile, with_sinks, emit)
    T.sync_threads()  # Wait until all have been read, before the next tile loads.


@macro
def store_output(
    problem: ForwardProblem,
    queries: SeqInfo,
    token_and_head: tuple[Expr, Expr],
    vector: Expr,
    values: Buffer,
    normalizer: Normalizer,
) -> None:
    """Store one vector of a head's output, and with the first one its LSE."""
    words = T.alloc_local((4,), "uint32")
    row = queries.index_in(problem.lse, *token_and_head)
    mma.pack_fragment(problem.variant.dtype, words, values)
    at = pin(row * (problem.variant.value_dim // VECTOR) + T.cast(vector, "int64"))
    for i in T.vectorized(4):
        problem.out.vectors[at, i] = words[i]
    if vector == 0:
        store_lse(problem, row, normalizer)


@macro
def store_lse(problem: ForwardProblem, row: Expr, normalizer: Normalizer) -> None:
    """Store a row's LSE; or if the row is one of several parts, the normalizer itself."""
    if problem.variant.split_keys:
        problem.lse.vectors[row, 0] = normalizer.max
        problem.lse.vectors[row, 1] = normalizer.sum
    else:
        problem.lse.vectors[row, 0] = normalizer.lse


def _stage(
    variant: AttentionVariant, config: MmaConfig, smem: Buffer, step: Expr
) -> tuple[SwizzledTile, SwizzledTile]:
    """Return the blocks of K and V of an iteration."""
    offset = pin(T.truncmod(step, config.stages) * config.stage_bytes(variant))
    k = SwizzledTile(smem, offset, config.block_keys)
    return k, k if variant.latent else SwizzledTile(smem, offset + config.k_bytes(variant), config.block_keys)


@macro
def _load_block(
    problem: ForwardProblem,
    config: MmaConfig,
    smem: Buffer,
    tile: QueryTile,
    first_block: Expr,
    blocks: Expr,
    step: Expr,
) -> None:
    """Commit a group of copies even past the last block, so that the mainloop's wait counts the same."""
    if step < blocks:
        k, v = _stage(problem.variant, config, smem, step)
        tiles = [(k, problem.k)] if problem.variant.latent else [(k, problem.k), (v, problem.v)]
        first_key = pin((first_block + step) * config.block_keys)
        cp_async.load_tiles(tiles, tile.keys, first_key, tile.kv_head, config.threads)
    T.ptx_commit_group()


@macro
def load_rows(
    fragment: Buffer,
    tensor: HeadTensor,
    seq: SeqInfo,
    tokens: tuple[Expr, ...],
    heads: tuple[Expr, ...],
    first_vector: Expr,
    for_fp8: bool = False,
) -> None:
    """Load a warp's rows and columns from global memory as an A fragment, with zeros past a head's end."""
    vectors = tensor.dim // VECTOR
    for half in (0, 1):
        start = seq.index_in(tensor, tokens[half], heads[half])
        for i in T.unroll(fragment.shape[0] // 2):
            own_vector, word = fp8.q_word(i) if for_fp8 else (i, lane_id() % 4)
            vector = first_vector + own_vector
            loaded = tensor.vectors[start + T.cast(T.min(vector, vectors - 1), "int64"), word]
            fragment[2 * i + half] = T.Select(vector < vectors, loaded, T.uint32(0))


@macro
def sum_over_column_warps(acc_s: Buffer, column_warps: int, warp: Expr, smem: Buffer, offset: int) -> None:
    """Add up the partial scores of the warps that split a head, in the same order in each of them.

    They pass through shared memory from byte ``offset`` on, where each thread of the CTA puts its ``acc_s``.
    """
    float4s = T.view(smem, (smem.shape[0] // 16, 4), "float32")
    count = acc_s.shape[0] // 4
    base = offset // 16 + lane_id()
    first_warp = warp - warp % column_warps
    theirs = T.alloc_local((4,), "float32")
    for j in T.unroll(count):
        for i in T.vectorized(4):
            float4s[base + (warp * count + j) * 32, i] = acc_s[4 * j + i]
    T.sync_threads()  # Wait for every warp's partial scores.
    for other in T.unroll(column_warps):
        for j in T.unroll(count):
            for i in T.vectorized(4):
                theirs[i] = float4s[base + ((first_warp + other) * count + j) * 32, i]
            for i in T.unroll(4):
                acc_s[4 * j + i] = T.if_then_else(other == 0, theirs[i], acc_s[4 * j + i] + theirs[i])


@macro
def _gather_scores(
    dtype: str, acc_s: Buffer, q: Buffer, k: SwizzledTile, warp: Expr, smem: Buffer, offset: int
) -> None:
    """Have each warp score 16 keys, and read all scores from byte ``offset`` of shared memory on."""
    float4s = T.view(smem, (smem.shape[0] // 16, 4), "float32")
    base = offset // 16 + lane_id()
    own = T.alloc_local((8,), "float32")
    mma.gemm_nt(dtype, own, q, k, warp * 16)
    for j in T.unroll(2):
        for i in T.vectorized(4):
            float4s[base + (warp * 2 + j) * 32, i] = own[4 * j + i]
    T.sync_threads()  # Wait for every warp's scores.
    for j in T.unroll(acc_s.shape[0] // 4):
        for i in T.vectorized(4):
            acc_s[4 * j + i] = float4s[base + j * 32, i]


@macro
def _write_warp_result(
    problem: ForwardProblem,
    config: MmaConfig,
    floats: Buffer,
    own: _WarpCoords,
    softmax: OnlineSoftmax,
    acc_o: Buffer,
) -> None:
    """Write the normalized output over this warp's keys to shared memory, and each row's normalizer."""
    variant = problem.variant
    columns = config.warp_columns(variant.value_dim)
    pitch = config.epilogue_pitch(variant)
    for half in (0, 1):
        normalizer, inverse = softmax.finalize(half)
        factor = problem.times_v_scale(inverse)
        start = pin((own.key_warp * config.tile_rows + own.row + 8 * half) * pitch)
        if T.And(own.column_warp == 0, lane_id() % 4 == 0):
            for i, value in ((0, normalizer.max), (1, normalizer.sum)):
                floats[start + pitch - VECTOR + i] = value
        for i in T.unroll(columns // 4):
            own_column = fp8.output_column(i) if variant.fp8_cache else i // 2 * 8 + lane_id() % 4 * 2 + i % 2
            column = own.column_warp * columns + own_column
            floats[start + column] = acc_o[i // 2 * 4 + 2 * half + i % 2] * factor


@macro
def _merge_key_warps(
    problem: ForwardProblem, config: MmaConfig, floats: Buffer, tile: QueryTile, with_sinks: Expr, emit: Emit
) -> None:
    """Merge the results of the warps that split the keys. A thread takes one vector of a row at a time."""
    thread = T.get_thread_binding()
    row_vectors = problem.variant.value_dim // VECTOR
    pitch = config.epilogue_pitch(problem.variant)
    values = T.alloc_local((VECTOR,), "float32")
    for iteration in T.serial(ceil_div(tile.tokens * tile.heads * row_vectors - thread, config.threads)):
        row = pin(T.truncdiv(iteration * config.threads + thread, row_vectors))
        vector = pin(iteration * config.threads + thread - row * row_vectors)
        starts = [(warp * config.tile_rows + row) * pitch for warp in range(config.key_warps)]
        paddings = [start + pitch - VECTOR for start in starts]
        of_keys, weights = merge([Normalizer(pin(floats[at]), pin(floats[at + 1])) for at in paddings])
        normalizer, keys_weight = add_sink(problem, of_keys, tile.token_and_head(row)[1], with_sinks)
        for i in T.unroll(VECTOR):
            parts = zip(starts, weights, strict=True)
            terms = [floats[start + vector * VECTOR + i] * weight for start, weight in parts]
            values[i] = sum(terms[1:], terms[0]) * keys_weight
        emit(row, vector, values, normalizer)
