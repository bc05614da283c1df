"""A tile of MLA decode on Hopper: 64 rows of queries against blocks of 64 keys, with WGMMA.

This takes the place of `mma_attention` inside `split_kv`, where a token has enough heads to fill such a tile.
The 512 columns of O are more than one warpgroup can hold, so two warpgroups have 256 each. While one computes
S = Q K^T and its softmax, the other loads the next block by ``cp.async``, which takes pages of any size. The
first then hands over P through shared memory, and both multiply it by their half of V, which is a part of K::

    softmax warpgroup    Q K^T, softmax of block i    |  P V[:, 256:]  |
    load warpgroup       loads of block i + 1         |  P V[:, :256]  |

Shared memory holds two stages of K, then Q, then the exchange. There is no room for a third stage, and
prefetching into L2 in its place loses 8% on an H100.
"""

from dataclasses import dataclass

from tileops.attention.kernels.common.arguments import VECTOR
from tileops.attention.kernels.common.mma_attention import Emit, MmaConfig, QueryTile
from tileops.attention.kernels.common.problem import ForwardProblem, HeadTensor
from tileops.attention.kernels.common.scores import ScoreCoords, apply_softcap_and_mask
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin, round_up, wgmma
from tileops.tiles.online_softmax import Normalizer, OnlineSoftmax, make_softmax
from tileops.tiles.ptxas import warp_index
from tileops.tiles.tile import OperandTile, SwizzledTile, tile_bytes
from tileops.tiles.warp import lane_id

VALUE_DIM = 2 * wgmma.MAX_N
PRELUDE = r"""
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

    def q_offset(self, variant: AttentionVariant) -> int:
        return self.stages * self.stage_bytes(variant)

    def exchange_offset(self, variant: AttentionVariant) -> int:
        return self.q_offset(variant) + tile_bytes(self.tile_rows, variant.head_dim)

    def smem_bytes(self, variant: AttentionVariant) -> int:
        """The epilogue reuses the shared memory of K and Q."""
        return self.exchange_offset(variant) + (_P_VECTORS + 1) * _WARPGROUP * 16


@macro
def attend(
    problem: ForwardProblem,
    config: LatentConfig,
    smem: Buffer,
    tile: QueryTile,
    first_block: Expr,
    blocks: Expr,
    with_sinks: Expr,
    emit: Emit,
) -> None:
    """`mma_attention.attend`. MLA has no sinks."""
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
            _load_block(problem, config, smem, tile, pin(first_block * config.block_keys), 0)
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
                _load_block(problem, config, smem, tile, column + config.block_keys, stage_bytes - stage)
        else:
            k = wgmma.make_operand(OperandTile(None, True, config.block_keys, depth, stage), smem)
            wgmma.issue(acc_s, variant.dtype, q, k, accumulate=False)
            T.wait_wgmma(0)
            T.warpgroup_fence_operand(acc_s)
            coords = ScoreCoords(tile.window, tile.queries.index, tokens, heads, tile_tokens, column)
            apply_softcap_and_mask(problem, acc_s, coords)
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
    _write_output(smem, softmax, acc_o, row, warp // 4 * wgmma.MAX_N)
    T.sync_threads()  # Wait for all of O.
    _emit_rows(smem, tile, warp, config.threads // 32, emit)
    T.sync_threads()  # Wait until it has been read, before the next tile loads.


@macro
def _write_output(smem: Buffer, softmax: OnlineSoftmax, acc_o: Buffer, row: Expr, first_column: Expr) -> None:
    """Write the normalized O to the start of shared memory, with each row's normalizer after it."""
    pairs = T.view(smem, (smem.shape[0] // 8, 2), "float32")
    pair = T.alloc_local((2,), "float32")
    for half in (0, 1):
        normalizer, factor = softmax.finalize(half)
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
def _emit_rows(smem: Buffer, tile: QueryTile, warp: Expr, warps: int, emit: Emit) -> None:
    """Have each warp ``emit`` whole rows."""
    float4s = T.view(smem, (smem.shape[0] // 16, 4), "float32")
    values = T.alloc_local((VECTOR,), "float32")
    for iteration in T.unroll(ceil_div(tile.tokens * tile.heads - warp, warps), unroll_factor=2):
        row = pin(iteration * warps + warp)
        start = pin(row * (_PITCH // 4))
        normalizer = Normalizer(*[pin(float4s[start + VALUE_DIM // 4, i]) for i in (0, 1)])
        for first_vector in tuple(range(0, VALUE_DIM // VECTOR, 32)):
            for half in (0, 1):
                for i in T.vectorized(4):
                    values[4 * half + i] = float4s[start + 2 * (first_vector + lane_id()) + half, i]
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
        _load_row(q, row, problem.q, tile.queries.index_in(problem.q, *tile.token_and_head(row)), True)
    T.ptx_commit_group()


@macro
def _load_block(
    problem: ForwardProblem, config: LatentConfig, smem: Buffer, tile: QueryTile, first_key: Expr, stage: Expr
) -> None:
    """Start to copy a block of K, with zeros past the sequence's end."""
    k = SwizzledTile(smem, stage, config.block_keys)
    keys = tile.keys
    iterations = tuple(range(k.rows // _ROWS_AT_ONCE))
    # All pages are looked up before the first copy, so that their latencies overlap.
    rows = [_own_row(iteration) for iteration in iterations]
    starts = [keys.index_in(problem.k, pin(T.min(first_key + row, keys.length - 1)), 0) for row in rows]
    for iteration in iterations:
        _load_row(k, rows[iteration], problem.k, starts[iteration], first_key + rows[iteration] < keys.length)
    T.ptx_commit_group()


def _own_row(iteration: Expr) -> Expr:
    return iteration * _ROWS_AT_ONCE + T.get_thread_binding() % _WARPGROUP // 8


def _load_row(tile: SwizzledTile, row: Expr, tensor: HeadTensor, start: Expr, in_bounds: Expr) -> None:
    """Have eight threads start to copy a row, one vector each of every panel.

    TileLang would put a proxy fence between a ``cp.async`` of its own and the next P V, which must not wait
    for the copies.
    """
    thread = T.get_thread_binding()
    vectors = tensor.dim // VECTOR
    for panel in range(ceil_div(vectors, 8)):
        vector = panel * 8 + thread % 8
        target = T.access_ptr(tile.smem[pin(tile.byte(row, vector, thread // 8 % 8))], "r")
        source = T.access_ptr(tensor.vectors[start + T.cast(T.min(vector, vectors - 1), "int64"), 0], "r")
        T.evaluate(T.call_extern("handle", "copy_vector", target, source, T.And(in_bounds, vector < vectors)))
