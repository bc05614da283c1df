"""The lightning indexer on Hopper: ``sum over h of weight[h] * relu(q[h] . k)``, from FP8, with WGMMA.

A CTA keeps 128 rows of Q in shared memory, which are all heads of a few tokens, and streams a chunk of the
keys past them by TMA. It computes K Q^T, 64 keys for each of two warpgroups, so that a thread has many heads
of two keys: it sums those with weights that it keeps in registers, and four lanes add up their sums. One
elected thread also issues the loads, which leaves the registers for two CTAs an SM. The GEMMs of one
warpgroup run during the sums of the other three.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.attention.kernels.call_spec import IndexerFwdInterface
from tileops.attention.kernels.common.arguments import Strides, strides_of
from tileops.core import Kernel, program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, maths, pin, tma, wgmma
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.pipeline import Pipeline, make_pipeline
from tileops.tiles.ptxas import warp_index
from tileops.tiles.reduce import SUM, warp_reduce, warp_redux
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS, OperandTile
from tileops.tiles.warp import WARP_SIZE, lane_id

_ROWS = 128  # Of the tile of Q, and of a block of K. A head is one swizzled row.
_TILE_BYTES = _ROWS * SWIZZLE_BYTES
_WARPS = 8
_THREADS = _WARPS * WARP_SIZE
_STAGES = 5
_BLOCKS_AHEAD = _STAGES - 2  # So the loading thread seldom waits for the other warpgroup.
_CTAS_PER_SM = 2
_WAVES = 4
_MIN_CHUNK_BLOCKS = 4
_MAX_CHUNK_BLOCKS = 64
_FP8 = "float8_e4m3fn"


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
        blocks = batch * groups * ceil_div(queries, self._tile_tokens) * ceil_div(keys, _ROWS)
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
            chunk=min(max(even_share, _MIN_CHUNK_BLOCKS), _MAX_CHUNK_BLOCKS) * _ROWS,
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
    with T.Kernel(ctas, threads=_THREADS, name="lightning_indexer", prelude=maths.PRELUDE) as cta_index:
        T.annotate_min_blocks_per_sm(_CTAS_PER_SM)
        smem = T.alloc_shared(((1 + _STAGES) * _TILE_BYTES,), "uint8")
        q_pipeline = make_pipeline(0, _TILE_BYTES, 1, _WARPS)
        k_pipeline = make_pipeline(_TILE_BYTES, _TILE_BYTES, _STAGES, _WARPS)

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
        first_key = pin(T.truncdiv(T.min(T.max(lowest, chunk_start), chunk_end), _ROWS) * _ROWS)
        blocks = pin(ceil_div(T.max(highest - first_key, 0), _ROWS))
        if blocks > 0:
            _score(tile, smem, q_pipeline, k_pipeline, first_key, blocks)
        _fill(tile, chunk_start, first_key)
        _fill(tile, pin(T.min(first_key + blocks * _ROWS, chunk_end)), chunk_end)


@macro
def _fill(tile: _Tile, start: Expr, end: Expr) -> None:
    thread = T.get_thread_binding()
    for token in T.unroll(T.min(tile.args.queries - tile.first_token, tile.tokens), unroll_factor=1):
        for iteration in T.unroll(ceil_div(end - start - thread, _THREADS), unroll_factor=4):
            key = start + iteration * _THREADS + thread
            tile.args.out[tile.index(tile.query(token), key), 0] = -maths.infinity()


@macro
def _score(
    tile: _Tile, smem: Buffer, q_pipeline: Pipeline, k_pipeline: Pipeline, first_key: Expr, blocks: Expr
) -> None:
    args = tile.args
    warp = warp_index()
    quad_lane = lane_id() % 4
    stores = ceil_div(tile.tokens, 4)  # The lanes of a quad take turns at the tokens.
    q_tile, k_tile = (
        OperandTile(None, True, _ROWS, SWIZZLE_ELEMENTS, offset, packed_dtype=_FP8)
        for offset in (0, _TILE_BYTES)
    )
    q = wgmma.make_operand(q_tile, smem)
    k = wgmma.make_operand(k_tile, smem, warp)
    acc = T.alloc_local((_ROWS // 2,), "float32")
    weights = T.alloc_local((_ROWS // 4,), "float32")
    ranges = T.alloc_local((stores, 2), "int32")
    scales = T.alloc_local((2,), "float32")
    producer = replace(k_pipeline, state=T.alloc_local((1,), "uint32"))
    producer.state[0] = 0

    # Prologue: start the loads, and read this thread's weights and ranges.
    if warp == 0 and T.shuffle_elect(32):
        _load_q(tile, smem, q_pipeline)
        for ahead in T.unroll(T.min(blocks, _BLOCKS_AHEAD), unroll_factor=1):
            _load_k(tile, smem, producer, first_key + ahead * _ROWS)
    for i in tuple(range(_ROWS // 4)):
        flat_head = tile.query(i // 2 * 8 // tile.group) * args.groups + tile.key_head
        weights[i] = args.weights[
            flat_head * tile.group + (i // 2 * 8 % tile.group + i % 2) + 2 * quad_lane, 0
        ]
    for j in T.unroll(stores):
        ranges[j, 0] = args.starts[tile.query(4 * j + quad_lane), 0]
        ranges[j, 1] = args.ends[tile.query(4 * j + quad_lane), 0]
    q_pipeline.consumer_wait()  # Wait for Q.

    # Mainloop.
    for step in T.unroll(blocks, unroll_factor=1):
        own_key = pin(first_key + step * _ROWS + warp * 16 + lane_id() // 4)
        if warp == 0 and step + _BLOCKS_AHEAD < blocks and T.shuffle_elect(32):
            _load_k(tile, smem, producer, first_key + (step + _BLOCKS_AHEAD) * _ROWS)
        for half in (0, 1):
            at = tile.index(tile.sequence, T.min(own_key + 8 * half, args.keys - 1))
            scales[half] = T.if_then_else(args.has_k_scale != 0, args.k_scale[at, 0], T.float32(1))
        k_pipeline.consumer_wait()  # Wait for this block of K.
        wgmma.issue(acc, _FP8, k.in_stage(k_pipeline), q, accumulate=False)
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


def _load_q(tile: _Tile, smem: Buffer, pipeline: Pipeline) -> None:
    args = tile.args
    group_bytes = T.int64(tile.group * SWIZZLE_BYTES)
    token_bytes = group_bytes * T.cast(args.groups, "int64")
    shape = [args.batch, args.queries, args.groups, tile.group]
    strides = [token_bytes * T.cast(args.queries, "int64"), token_bytes, group_bytes, SWIZZLE_BYTES]
    coords = [tile.sequence, tile.first_token, tile.key_head, 0]
    _load(args.q, shape, strides, [1, tile.tokens, 1, tile.group], coords, smem, pipeline)


def _load_k(tile: _Tile, smem: Buffer, pipeline: Pipeline, first_key: Expr) -> None:
    args = tile.args
    strides = [16 * stride for stride in args.k_strides]
    coords = [tile.sequence, first_key, tile.key_head]
    pipeline.producer_acquire()  # Wait for both warpgroups' GEMMs on the stage's earlier block.
    _load(args.k, [args.batch, args.keys, args.groups], strides, [1, _ROWS, 1], coords, smem, pipeline)
    pipeline.advance()


def _load(
    tensor: Buffer,
    shape: list[Expr],
    strides: list[Expr],
    box: list[int],
    coords: list[Expr],
    smem: Buffer,
    pipeline: Pipeline,
) -> None:
    """Start to load a box of whole heads into a stage. To TMA, two FP8 values are one 16-bit element."""
    descriptor = tma.tensor_map(
        tensor.data, "float16", [*shape, SWIZZLE_ELEMENTS], [*strides, 2], [*box, SWIZZLE_ELEMENTS]
    )
    pipeline.producer_expect(_TILE_BYTES)
    tma.issue_load(descriptor, [*coords, 0], T.access_ptr(smem[pipeline.offset], "r"), pipeline.full_barrier)
