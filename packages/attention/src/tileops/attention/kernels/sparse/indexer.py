"""The lightning indexer on Hopper: ``sum over h of weight[h] * relu(q[h] . k)``, from FP8, with WGMMA.

A CTA is one warpgroup. It keeps 128 rows of Q in shared memory, which are all heads of a few tokens, and
streams a chunk of the keys past them by TMA. It computes K Q^T, 64 keys at a time, so that a thread has many
heads of two keys: it sums those with weights that it keeps in registers, and four lanes add up their sums.
An elected thread issues the loads. An SM has three CTAs, and the GEMM of one runs during the others' sums.

Both operands are upcast to float16: Q on its way to shared memory, and K in registers. WGMMA on FP8 has twice
the rate, but keeps only some 14 bits of its sums, which is too few for a score whose heads cancel.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.attention.kernels.call_spec import IndexerFwdInterface
from tileops.attention.kernels.common import fp8
from tileops.attention.kernels.common.arguments import Strides, strides_of
from tileops.core import Kernel, program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, maths, mma, pin, tma, wgmma
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.pipeline import Pipeline, make_pipeline
from tileops.tiles.ptxas import warp_index
from tileops.tiles.reduce import SUM, warp_reduce, warp_redux
from tileops.tiles.tile import SWIZZLE_ELEMENTS, OperandTile, SwizzledTile
from tileops.tiles.warp import WARP_SIZE, lane_id

_ROWS = 128  # Of the tile of Q.
_HEAD_SIZE = 128  # In FP8 a head is one swizzled row.
_HEAD_VECTORS = _HEAD_SIZE // 16
_KEYS = wgmma.M  # Of a block.
_Q_BYTES = 2 * _ROWS * _HEAD_SIZE
_BLOCK_BYTES = _KEYS * _HEAD_SIZE
_WARPS = 4
_THREADS = _WARPS * WARP_SIZE
_STAGES = 5
_BLOCKS_AHEAD = _STAGES - 2  # So the loading thread seldom waits for the other warps.
_CTAS_PER_SM = 3
_WAVES = 4
_MIN_CHUNK_BLOCKS = 8
_MAX_CHUNK_BLOCKS = 128
_DTYPE = "float16"


class IndexerArguments(NamedTuple):
    """``chunk`` is the keys of one CTA. Without scales, ``has_k_scale`` is 0."""

    q: Pointer
    k: Pointer
    k_strides: Strides
    k_scale: Pointer
    has_k_scale: Int32
    weights: Pointer
    starts: Pointer
    ends: Pointer
    out: Pointer
    batch: Int32
    queries: Int32
    keys: Int32
    groups: Int32
    chunk: Int32


class IndexerKernel(Kernel, IndexerFwdInterface):
    """One program for a number of query heads to a key head."""

    supported_archs = (90,)
    replayable = True

    def __init__(self, group: int, sm_count: int) -> None:
        self.kernel = lightning_indexer(group)
        self._tile_tokens = _ROWS // group
        self._sm_count = sm_count

    def forward(
        self, q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, k_scale: Tensor | None
    ) -> Tensor:
        batch, keys, groups, _ = k.shape
        queries = q.shape[1]
        out = q.new_empty(batch, queries, keys, groups, dtype=torch.float32)
        blocks = batch * groups * ceil_div(queries, self._tile_tokens) * ceil_div(keys, _KEYS)
        even_share = blocks // (_WAVES * _CTAS_PER_SM * self._sm_count)
        arguments = IndexerArguments(
            q=q,
            k=k,
            k_strides=strides_of(k),
            k_scale=k_scale,
            has_k_scale=int(k_scale is not None),
            weights=weights,
            starts=starts,
            ends=ends,
            out=out,
            batch=batch,
            queries=queries,
            keys=keys,
            groups=groups,
            chunk=min(max(even_share, _MIN_CHUNK_BLOCKS), _MAX_CHUNK_BLOCKS) * _KEYS,
        )
        self.kernel.on(out)(*flatten(arguments))
        return out


@program(EXPLICIT_PASSES, by_address=True)
def lightning_indexer(group: int) -> Any:
    def body(args: IndexerArguments) -> None:
        buffers = args._replace(
            **{name: vectors_at(getattr(args, name), 4, "uint32") for name in ("q", "k")},
            **{name: vectors_at(getattr(args, name), 1, "float32") for name in ("k_scale", "weights", "out")},
            **{name: vectors_at(getattr(args, name), 1, "int32") for name in ("starts", "ends")},
        )
        _kernel(buffers, group)

    return prim_func(IndexerArguments, body)


@dataclass(frozen=True)
class _Tile:
    """A CTA's tokens, from ``first_token`` of a sequence on, with the ``group`` heads of one key head."""

    args: IndexerArguments
    group: int
    sequence: Expr
    key_head: Expr
    first_token: Expr

    @property
    def tokens(self) -> int:
        return _ROWS // self.group

    def has(self, token: Expr) -> Expr:
        return T.And(token < self.tokens, self.first_token + token < self.args.queries)

    def query(self, token: Expr) -> Expr:
        """Return a token's number in the whole batch. Those past the sequence's last repeat it."""
        in_sequence = T.min(self.first_token + T.min(token, self.tokens - 1), self.args.queries - 1)
        return T.cast(self.sequence * self.args.queries + in_sequence, "int64")

    def index(self, row: Expr, key: Expr) -> Expr:
        """Return the index of a key and this key head in a row of the output, or of the scales."""
        flat_key = T.cast(row, "int64") * T.cast(self.args.keys, "int64") + T.cast(key, "int64")
        return flat_key * T.cast(self.args.groups, "int64") + T.cast(self.key_head, "int64")


@macro
def _kernel(args: IndexerArguments, group: int) -> None:
    tiles = ceil_div(args.queries, _ROWS // group)
    chunks = ceil_div(args.keys, args.chunk)
    ctas = tiles * chunks * args.groups * args.batch
    with T.Kernel(ctas, threads=_THREADS, name="lightning_indexer", prelude=fp8.prelude(True)) as cta_index:
        T.annotate_min_blocks_per_sm(_CTAS_PER_SM)
        smem = T.alloc_shared((_Q_BYTES + _STAGES * _BLOCK_BYTES,), "uint8")
        k_pipeline = make_pipeline(_Q_BYTES, _BLOCK_BYTES, _STAGES, _WARPS)

        # Neighbouring CTAs have the same keys.
        of_keys = pin(T.truncdiv(cta_index, tiles))
        flat_head = pin(T.truncdiv(of_keys, chunks))
        sequence = pin(T.truncdiv(flat_head, args.groups))
        first_token = pin((cta_index - of_keys * tiles) * (_ROWS // group))
        tile = _Tile(args, group, sequence, pin(flat_head - sequence * args.groups), first_token)
        chunk_start = pin((of_keys - flat_head * chunks) * args.chunk)
        chunk_end = pin(T.min(chunk_start + args.chunk, args.keys))
        wait_for_previous(True)

        # Find the blocks in which some token has a key. The rest of the chunk is only filled.
        lowest = warp_redux(args.starts[tile.query(lane_id()), 0], "min")
        highest = pin(T.min(T.max(warp_redux(args.ends[tile.query(lane_id()), 0], "max"), 0), chunk_end))
        first_key = pin(T.truncdiv(T.min(T.max(lowest, chunk_start), chunk_end), _KEYS) * _KEYS)
        blocks = pin(ceil_div(T.max(highest - first_key, 0), _KEYS))
        if blocks > 0:
            _score(tile, smem, k_pipeline, first_key, blocks)
        _fill(tile, chunk_start, first_key)
        _fill(tile, pin(T.min(first_key + blocks * _KEYS, chunk_end)), chunk_end)


@macro
def _fill(tile: _Tile, start: Expr, end: Expr) -> None:
    thread = T.get_thread_binding()
    for token in T.unroll(T.min(tile.args.queries - tile.first_token, tile.tokens), unroll_factor=1):
        for iteration in T.unroll(ceil_div(end - start - thread, _THREADS), unroll_factor=4):
            key = start + iteration * _THREADS + thread
            tile.args.out[tile.index(tile.query(token), key), 0] = -maths.infinity()


@macro
def _score(tile: _Tile, smem: Buffer, k_pipeline: Pipeline, first_key: Expr, blocks: Expr) -> None:
    args = tile.args
    warp = warp_index()
    quad_lane = lane_id() % 4
    stores = ceil_div(tile.tokens, 4)  # The lanes of a quad take turns at the tokens.
    q = wgmma.make_operand(OperandTile(None, True, _ROWS, _HEAD_SIZE), smem)
    k = T.alloc_local((_HEAD_SIZE // 4,), "uint32")
    acc = T.alloc_local((_ROWS // 2,), "float32")
    weights = T.alloc_local((_ROWS // 4,), "float32")
    ranges = T.alloc_local((stores, 2), "int32")
    scales = T.alloc_local((2,), "float32")
    producer = replace(k_pipeline, state=T.alloc_local((1,), "uint32"))
    producer.state[0] = 0

    # Prologue: start the loads, and read this thread's weights and ranges.
    if warp == 0 and T.shuffle_elect(32):
        for ahead in T.unroll(T.min(blocks, _BLOCKS_AHEAD), unroll_factor=1):
            _load_k(tile, smem, producer, first_key + ahead * _KEYS)
    for i in tuple(range(_ROWS // 4)):
        flat_head = tile.query(i // 2 * 8 // tile.group) * args.groups + tile.key_head
        weights[i] = args.weights[
            flat_head * tile.group + (i // 2 * 8 % tile.group + i % 2) + 2 * quad_lane, 0
        ]
    for j in T.unroll(stores):
        ranges[j, 0] = args.starts[tile.query(4 * j + quad_lane), 0]
        ranges[j, 1] = args.ends[tile.query(4 * j + quad_lane), 0]
    _load_q(tile, smem)
    T.fence_proxy_async()
    T.sync_threads()  # Wait for all of Q.

    # Mainloop.
    for step in T.unroll(blocks, unroll_factor=1):
        own_key = pin(first_key + step * _KEYS + warp * 16 + lane_id() // 4)
        if warp == 0 and step + _BLOCKS_AHEAD < blocks and T.shuffle_elect(32):
            _load_k(tile, smem, producer, first_key + (step + _BLOCKS_AHEAD) * _KEYS)
        for half in (0, 1):
            at = tile.index(tile.sequence, T.min(own_key + 8 * half, args.keys - 1))
            scales[half] = T.if_then_else(args.has_k_scale != 0, args.k_scale[at, 0], T.float32(1))
        k_pipeline.consumer_wait()  # Wait for this block of K.
        _upcast_k(k, SwizzledTile(smem, k_pipeline.offset, _KEYS), warp * 16)
        wgmma.issue(acc, _DTYPE, k, q, accumulate=False)
        T.wait_wgmma(0)
        T.warpgroup_fence_operand(acc)
        k_pipeline.consumer_release()
        k_pipeline.advance()
        for j, half in tuple((j, half) for j in range(stores) for half in (0, 1)):
            key = own_key + 8 * half
            score = _score_of_lane(tile, acc, weights, 4 * j, half) * scales[half]
            if T.And(tile.has(4 * j + quad_lane), key < args.keys):
                in_range = T.And(ranges[j, 0] <= key, key < ranges[j, 1])
                target = tile.index(tile.query(4 * j + quad_lane), key)
                args.out[target, 0] = T.Select(in_range, score, -maths.infinity())


def _score_of_lane(tile: _Tile, acc: Buffer, weights: Buffer, first_token: int, half: int) -> Expr:
    """Return the score of token ``first_token + lane % 4`` for one of this thread's two keys."""
    totals = []
    for token in range(first_token, min(first_token + 4, tile.tokens)):
        heads = range(token * tile.group // 4, (token + 1) * tile.group // 4)
        terms = [maths.larger(acc[i // 2 * 4 + 2 * half + i % 2], T.float32(0)) * weights[i] for i in heads]
        totals.append(warp_reduce(pin(sum(terms[1:], terms[0])), SUM, 4))
    others = enumerate(totals[1:], 1)
    return pin(
        reduce(lambda own, other: T.Select(lane_id() % 4 == other[0], other[1], own), others, totals[0])
    )


@macro
def _load_q(tile: _Tile, smem: Buffer) -> None:
    """Of each 16 columns, `_upcast_k` takes the first half of every word first. Q is stored in that order."""
    args = tile.args
    steps = tuple(range(_ROWS * _HEAD_VECTORS // _THREADS))
    smem_vectors = T.view(smem, (smem.shape[0] // 16, 4), "uint32")
    words = T.alloc_local((len(steps), 4), "uint32")
    upcast = T.alloc_local((4,), "uint32")
    vector = T.get_thread_binding() % _HEAD_VECTORS
    rows = [pin((step * _THREADS + T.get_thread_binding()) // _HEAD_VECTORS) for step in steps]
    for step in steps:
        flat_head = tile.query(rows[step] // tile.group) * args.groups + tile.key_head
        source = pin((flat_head * tile.group + rows[step] % tile.group) * _HEAD_VECTORS + vector)
        for i in T.vectorized(4):
            words[step, i] = args.q[source, i]
    for step, half in tuple((step, half) for step in steps for half in (0, 1)):
        for i in T.unroll(4):
            upcast[i] = fp8.upcast_adjacent(_DTYPE, words[step, i], half)
        target = pin(SwizzledTile(smem, 0, _ROWS).byte(rows[step], 2 * vector + half, rows[step] % 8) // 16)
        for i in T.vectorized(4):
            smem_vectors[target, i] = upcast[i]


@macro
def _upcast_k(fragment: Buffer, block: SwizzledTile, first_row: Expr) -> None:
    """Load a warp's 16 keys as the A operand."""
    words = T.alloc_local((4,), "uint32")
    for step in T.unroll(_HEAD_VECTORS // 2):
        mma.ldmatrix(words, 0, 4, block, first_row + lane_id() % 16, 2 * step + lane_id() // 16)
        for r in T.unroll(8):
            fragment[8 * step + r] = fp8.upcast_adjacent(_DTYPE, words[r // 4 * 2 + r % 2], r // 2 % 2)


def _load_k(tile: _Tile, smem: Buffer, pipeline: Pipeline, first_key: Expr) -> None:
    """Start to load a block into the next stage. To TMA, two FP8 values are one 16-bit element."""
    args = tile.args
    shape = [args.batch, args.keys, args.groups, SWIZZLE_ELEMENTS]
    strides = [*(16 * stride for stride in args.k_strides), 2]
    descriptor = tma.tensor_map(args.k.data, "float16", shape, strides, [1, _KEYS, 1, SWIZZLE_ELEMENTS])
    coords = [tile.sequence, first_key, tile.key_head, 0]
    pipeline.producer_acquire()  # Wait for every warp to have read the stage's earlier block.
    pipeline.producer_expect(_BLOCK_BYTES)
    tma.issue_load(descriptor, coords, T.access_ptr(smem[pipeline.offset], "r"), pipeline.full_barrier)
    pipeline.advance()
