"""A tile of MLA decode on Hopper: 64 rows of queries against blocks of 64 keys, with WGMMA.

This takes the place of `mma_attention` inside `split_kv`, where a token has enough heads to fill such a tile.
The 512 columns of O are more than one warpgroup can hold, so two warpgroups have 256 each. While one computes
S = Q K^T and its softmax, the other loads the next block by ``cp.async``, which takes pages of any size. The
first then hands over P through shared memory, and both multiply it by their half of V, which is a part of K::

    softmax warpgroup    Q K^T, softmax of block i    |  P V[:, 256:]  |
    load warpgroup       loads of block i + 1         |  P V[:, :256]  |

From an FP8 cache the load warpgroup reads into registers instead, and stores the block upcast to 16 bits.

Shared memory holds two stages of K, then Q, then the exchange. There is no room for a third stage, and
prefetching into L2 in its place loses 8% on an H100.
"""

from dataclasses import dataclass

from tileops.attention.kernels.common import fp8
from tileops.attention.kernels.common.arguments import VECTOR
from tileops.attention.kernels.common.mma_attention import Emit, MmaConfig, QueryTile
from tileops.attention.kernels.common.problem import ForwardProblem, HeadTensor
from tileops.attention.kernels.common.scores import ScoreCoords, add_sink, apply_softcap_and_mask
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin, round_up, wgmma
from tileops.tiles.online_softmax import Normalizer, OnlineSoftmax, make_softmax
from tileops.tiles.ptxas import warp_index
from tileops.tiles.tile import OperandTile, SwizzledTile, tile_bytes
from tileops.tiles.warp import lane_id

VALUE_DIM = 2 * wgmma.MAX_N
_PRELUDE = r"""
__device__ __forceinline__ void copy_vector(const void* target, const void* source, bool in_bounds) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :: "r"((unsigned)__cvta_generic_to_shared(target)), "l"(source), "r"(in_bounds ? 16 : 0));
}
"""
_PITCH = VALUE_DIM + 8  # The floats of a row of O in shared memory, padded for the banks.
_WARPGROUP = 128
_ROWS_AT_ONCE = _WARPGROUP // 8
_P_VECTORS = 4  # Of the exchange, for each thread. One more has the state of the softmax.


@dataclass(frozen=True)
class LatentConfig(MmaConfig):
    """The one shape of this schedule, in which a column warp is a warpgroup."""

    row_warps: int = 4
    key_warps: int = 1
    column_warps: int = 2
    warp_keys: int = 64
    stages: int = 2

    @property
    def prelude(self) -> str:
        return _PRELUDE

    def load_block(self, problem: ForwardProblem, k: SwizzledTile, tile: QueryTile, first_key: Expr) -> None:
        """Have the load warpgroup fill a stage, or start to, in a group of ``cp.async``."""
        (_upcast_block if problem.variant.fp8_cache else _load_block)(problem, k, tile, first_key)

    def mask_keys(self, problem: ForwardProblem, scores: Buffer, tile: QueryTile, first_key: Expr) -> None:
        """Hide the keys of a block that no row of the tile sees, if the window does not say it all."""

    def stage_bytes(self, variant: AttentionVariant) -> int:
        """A stage has 16 bits a value, whatever the cache has."""
        return tile_bytes(self.block_keys, variant.head_dim)

    def q_offset(self, variant: AttentionVariant) -> int:
        return self.stages * self.stage_bytes(variant)

    def exchange_offset(self, variant: AttentionVariant) -> int:
        return self.q_offset(variant) + tile_bytes(self.tile_rows, variant.head_dim)

    def smem_bytes(self, variant: AttentionVariant) -> int:
        """The epilogue reuses the shared memory of K and Q."""
        return self.exchange_offset(variant) + (_P_VECTORS + 1) * _WARPGROUP * 16


@macro
def attend(
    unscaled: ForwardProblem,
    config: LatentConfig,
    smem: Buffer,
    tile: QueryTile,
    first_block: Expr,
    blocks: Expr,
    with_sinks: Expr,
    emit: Emit,
) -> None:
    """`mma_attention.attend`."""
    problem = unscaled.with_k_scale()
    variant = problem.variant
    warp = warp_index()
    row = warp % 4 * 16 + lane_id() // 4  # The first of this thread's two.
    loads = warp < 4
    depth = round_up(variant.head_dim, 16)
    stage_bytes = config.stage_bytes(variant)
    half_bytes = tile_bytes(config.block_keys, wgmma.MAX_N)
    q = wgmma.make_operand(OperandTile(None, True, config.tile_rows, depth, config.q_offset(variant)), smem)
    acc_s = T.alloc_local((config.block_keys // 2,), "float32")
    p = T.alloc_local((config.block_keys // 4,), "uint32")
    acc_o = T.alloc_local((wgmma.MAX_N // 2,), "float32")
    state = T.alloc_local((4,), "float32")
    exchange = _Exchange(smem, config.exchange_offset(variant))

    # Prologue: start the loads of Q and of the first block.
    if blocks > 0:
        if loads:
            config.load_block(
                problem, SwizzledTile(smem, 0, config.block_keys), tile, pin(first_block * config.block_keys)
            )
        else:
            _load_q(problem, SwizzledTile(smem, config.q_offset(variant), config.tile_rows), tile)
    tokens, heads = zip(tile.token_and_head(row), tile.token_and_head(row + 8), strict=True)
    tile_tokens = (tile.first_token, tile.first_token + tile.tokens - 1)
    for r in T.unroll(acc_o.shape[0]):
        acc_o[r] = 0
    softmax = make_softmax(problem.softmax_scale)

    # Mainloop.
    for step in T.unroll(blocks, unroll_factor=1):
        stage = pin((step & 1) * stage_bytes)
        column = pin((first_block + step) * config.block_keys)
        T.ptx_wait_group(0)  # Wait for this thread's copies, and show them to the tensor cores.
        T.fence_proxy_async()
        T.sync_threads()  # Wait for all the others' too, and until both P V have left the other stage.
        if loads:
            if step + 1 < blocks:
                other_stage = SwizzledTile(smem, stage_bytes - stage, config.block_keys)
                config.load_block(problem, other_stage, tile, column + config.block_keys)
        else:
            k = wgmma.make_operand(OperandTile(None, True, config.block_keys, depth, stage), smem)
            wgmma.issue(acc_s, variant.dtype, q, k, accumulate=False)
            T.wait_wgmma(0)
            T.warpgroup_fence_operand(acc_s)
            coords = ScoreCoords(tile.window, tile.queries.index, tokens, heads, tile_tokens, column)
            apply_softcap_and_mask(problem, acc_s, coords)
            config.mask_keys(problem, acc_s, tile, column)
            softmax.update(acc_s)
            mma.pack_fragment(variant.dtype, p, acc_s)
            for half in (0, 1):
                state[half] = T.Select(softmax.corrected[0] != 0, softmax.correction[half], T.float32(1))
                state[2 + half] = 0
            exchange.write(p, 0)
            exchange.write(state, _P_VECTORS)
            T.fence_proxy_async()  # Or TileLang adds one before P V, for both warpgroups.
        T.sync_threads()  # Wait for P.
        exchange.read(p, 0)
        exchange.read(state, _P_VECTORS)
        if T.any_sync(T.Or(state[0] != 1, state[1] != 1)) != 0:
            for r in T.unroll(acc_o.shape[0]):
                acc_o[r] *= state[r // 2 % 2]
        v_tile = OperandTile(None, False, wgmma.MAX_N, config.block_keys, stage + warp // 4 * half_bytes)
        T.warpgroup_fence_operand(acc_o)
        wgmma.issue(acc_o, variant.dtype, p, wgmma.make_operand(v_tile, smem), accumulate=True)
        T.wait_wgmma(0)
        T.warpgroup_fence_operand(acc_o)

    # Epilogue. The load warpgroup first takes over the maxima and the sums.
    T.sync_threads()  # Wait until all have read the exchange.
    if T.Not(loads):
        for half in (0, 1):
            state[half] = softmax.row_max[half]
            state[2 + half] = softmax.row_sum[half]
        exchange.write(state, _P_VECTORS)
    T.sync_threads()  # Wait for those, and until both P V have left the stages, which are overwritten.
    exchange.read(state, _P_VECTORS)
    for half in (0, 1):
        softmax.row_max[half] = state[half]
        softmax.row_sum[half] = state[2 + half]
    _write_output(problem, smem, softmax, acc_o, row, warp // 4 * wgmma.MAX_N)
    T.sync_threads()  # Wait for all of O.
    _emit_rows(problem, smem, tile, warp, config.threads // 32, with_sinks, emit)
    T.sync_threads()  # Wait until it has been read, before the next tile loads.


@macro
def _write_output(
    problem: ForwardProblem,
    smem: Buffer,
    softmax: OnlineSoftmax,
    acc_o: Buffer,
    row: Expr,
    first_column: Expr,
) -> None:
    """Write the normalized O to the start of shared memory, with each row's normalizer after it."""
    pairs = T.view(smem, (smem.shape[0] // 8, 2), "float32")
    pair = T.alloc_local((2,), "float32")
    for half in (0, 1):
        normalizer, inverse = softmax.finalize(half)
        factor = problem.times_v_scale(inverse)
        start = pin((row + 8 * half) * (_PITCH // 2))
        if T.And(first_column == 0, lane_id() % 4 == 0):
            pairs[start + VALUE_DIM // 2, 0] = normalizer.max
            pairs[start + VALUE_DIM // 2, 1] = normalizer.sum
        for j in T.unroll(acc_o.shape[0] // 4):
            for i in T.unroll(2):
                pair[i] = acc_o[4 * j + 2 * half + i] * factor
            for i in T.vectorized(2):
                pairs[start + first_column // 2 + 4 * j + lane_id() % 4, i] = pair[i]


@macro
def _emit_rows(
    problem: ForwardProblem,
    smem: Buffer,
    tile: QueryTile,
    warp: Expr,
    warps: int,
    with_sinks: Expr,
    emit: Emit,
) -> None:
    """Have each warp ``emit`` whole rows."""
    float4s = T.view(smem, (smem.shape[0] // 16, 4), "float32")
    values = T.alloc_local((VECTOR,), "float32")
    for iteration in T.unroll(ceil_div(tile.tokens * tile.heads - warp, warps), unroll_factor=2):
        row = pin(iteration * warps + warp)
        start = pin(row * (_PITCH // 4))
        of_keys = Normalizer(*[pin(float4s[start + VALUE_DIM // 4, i]) for i in (0, 1)])
        normalizer, keys_weight = add_sink(problem, of_keys, tile.token_and_head(row)[1], with_sinks)
        for first_vector in tuple(range(0, VALUE_DIM // VECTOR, 32)):
            for half in (0, 1):
                for i in T.vectorized(4):
                    values[4 * half + i] = float4s[start + 2 * (first_vector + lane_id()) + half, i]
            if problem.variant.sinks_dtype is not None:
                for i in T.unroll(VECTOR):
                    values[i] *= keys_weight
            emit(row, first_vector + lane_id(), values, normalizer)


@dataclass(frozen=True)
class _Exchange:
    """Vectors that each thread of the softmax warpgroup writes, for the thread in its place in the other."""

    smem: Buffer
    offset: int

    @macro
    def write(self, registers: Buffer, first_vector: int) -> None:
        vectors, start = self._place(registers, first_vector)
        for j in T.unroll(registers.shape[0] // 4):
            for i in T.vectorized(4):
                vectors[start + j * _WARPGROUP, i] = registers[4 * j + i]

    @macro
    def read(self, registers: Buffer, first_vector: int) -> None:
        vectors, start = self._place(registers, first_vector)
        for j in T.unroll(registers.shape[0] // 4):
            for i in T.vectorized(4):
                registers[4 * j + i] = vectors[start + j * _WARPGROUP, i]

    def _place(self, registers: Buffer, first_vector: int) -> tuple[Buffer, Expr]:
        vectors = T.view(self.smem, (self.smem.shape[0] // 16, 4), str(registers.dtype))
        return vectors, self.offset // 16 + first_vector * _WARPGROUP + T.get_thread_binding() % _WARPGROUP


@macro
def _load_q(problem: ForwardProblem, q: SwizzledTile, tile: QueryTile) -> None:
    for iteration in T.unroll(q.rows // _ROWS_AT_ONCE, unroll_factor=1):
        row = _own_row(iteration)
        load_row(q, row, problem.q, tile.queries.index_in(problem.q, *tile.token_and_head(row)), True)
    T.ptx_commit_group()


@macro
def _load_block(problem: ForwardProblem, k: SwizzledTile, tile: QueryTile, first_key: Expr) -> None:
    """Start to copy a block of K, with zeros past the sequence's end."""
    keys = tile.keys
    # All pages are looked up before the first copy, so that their latencies overlap.
    rows = own_rows(k.rows)
    starts = [keys.index_in(problem.k, pin(T.min(first_key + row, keys.length - 1)), 0) for row in rows]
    for j in tuple(range(len(rows))):
        load_row(k, rows[j], problem.k, starts[j], first_key + rows[j] < keys.length)
    T.ptx_commit_group()


@macro
def _upcast_block(problem: ForwardProblem, k: SwizzledTile, tile: QueryTile, first_key: Expr) -> None:
    """`_load_block` from an FP8 cache, which is complete on return. Four threads take a row."""
    keys = tile.keys
    thread = T.get_thread_binding()
    row_vectors = problem.k.dim // VECTOR
    panels = ceil_div(row_vectors, 4)
    rows = [first + thread // 4 for first in range(0, k.rows, _WARPGROUP // 4)]
    starts = [keys.index_in(problem.k, pin(T.min(first_key + row, keys.length - 1)), 0) for row in rows]
    smem_vectors = T.view(k.smem, (k.smem.shape[0] // 16, 4), "uint32")
    quantized = T.alloc_local((len(rows), panels, 4), "uint32")
    values = T.alloc_local((4,), "uint32")
    # Issue all loads before the first use. Out of bounds, one repeats the last key or vector: that key is
    # masked, and that vector is never multiplied.
    for j in tuple(range(len(rows))):
        for panel in T.unroll(panels):
            source = pin(starts[j] + T.cast(T.min(4 * panel + thread % 4, row_vectors - 1), "int64"))
            for i in T.vectorized(4):
                quantized[j, panel, i] = problem.k.vectors[source, i]
    for j in tuple(range(len(rows))):
        for panel in T.unroll(panels):
            for half in (0, 1):  # A vector of FP8 becomes two of 16 bits.
                for i in (0, 1, 2, 3):
                    word = quantized[j, panel, 2 * half + i // 2]
                    values[i] = fp8.upcast_adjacent(problem.variant.dtype, word, i % 2)
                target = pin(k.byte(rows[j], 8 * panel + thread % 4 * 2 + half, thread // 4 % 8) // 16)
                for i in T.vectorized(4):
                    smem_vectors[target, i] = values[i]
    T.fence_proxy_async()  # Or TileLang adds one before P V, for both warpgroups.


def _own_row(iteration: Expr) -> Expr:
    return iteration * _ROWS_AT_ONCE + T.get_thread_binding() % _WARPGROUP // 8


def own_rows(rows: int) -> list[Expr]:
    """Return the rows of a tile in whose `load_row` this thread takes part."""
    return [_own_row(iteration) for iteration in range(rows // _ROWS_AT_ONCE)]


def load_row(tile: SwizzledTile, row: Expr, tensor: HeadTensor, start: Expr, in_bounds: Expr) -> None:
    """Have eight threads start to copy a row, one vector each of every panel."""
    thread = T.get_thread_binding()
    vectors = tensor.dim // VECTOR
    for panel in range(ceil_div(vectors, 8)):
        vector = panel * 8 + thread % 8
        source = start + T.cast(T.min(vector, vectors - 1), "int64")
        byte = tile.byte(row, vector, thread // 8 % 8)
        copy_vector(tile.smem, byte, tensor, source, T.And(in_bounds, vector < vectors))


def copy_vector(smem: Buffer, byte: Expr, tensor: HeadTensor, vector: Expr, in_bounds: Expr) -> None:
    """`cp_async.load_vector`, after which TileLang puts no proxy fence. The next P V must not wait for it."""
    pointers = T.access_ptr(smem[pin(byte)], "r"), T.access_ptr(tensor.vectors[vector, 0], "r")
    T.evaluate(T.call_extern("handle", "copy_vector", *pointers, in_bounds))
