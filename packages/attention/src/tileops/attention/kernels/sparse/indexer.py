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

MAX_ROWS = 128  # Of a tile of Q.
_HEAD_SIZE = 128  # In FP8 a head is one swizzled row.
_HEAD_VECTORS = _HEAD_SIZE // 16
BLOCK_KEYS = wgmma.M
_BLOCK_BYTES = BLOCK_KEYS * _HEAD_SIZE
_WARPS = 4
THREADS = _WARPS * WARP_SIZE
_STAGES = 5
_BLOCKS_AHEAD = _STAGES - 2  # So the loading thread seldom waits for the other warps.
CTAS_PER_SM = 3
_WAVES = 4
_MIN_CHUNK_BLOCKS = 8
MAX_CHUNK_BLOCKS = 128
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
        self._tile_tokens = MAX_ROWS // group
        self._sm_count = sm_count

    def forward(
        self, q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, k_scale: Tensor | None
    ) -> Tensor:
        batch, keys, groups, _ = k.shape
        queries = q.shape[1]
        out = q.new_empty(batch, queries, keys, groups, dtype=torch.float32)
        blocks = batch * groups * ceil_div(queries, self._tile_tokens) * ceil_div(keys, BLOCK_KEYS)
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
            chunk=chunk_blocks(blocks, self._sm_count) * BLOCK_KEYS,
        )
        self.kernel.on(out)(*flatten(arguments))
        return out


def chunk_blocks(blocks: int, sm_count: int) -> int:
    """Return how many blocks of keys a CTA takes, if all tiles together have ``blocks``."""
    even_share = blocks // (_WAVES * CTAS_PER_SM * sm_count)
    return min(max(even_share, _MIN_CHUNK_BLOCKS), MAX_CHUNK_BLOCKS)


@program(EXPLICIT_PASSES, by_address=True)
def lightning_indexer(group: int) -> Any:
    def body(args: IndexerArguments) -> None:
        _kernel(with_buffers(args), group)

    return prim_func(IndexerArguments, body)


def with_buffers(args: IndexerArguments) -> IndexerArguments:
    """Return the arguments with a buffer in place of each address."""
    return args._replace(
        **{name: vectors_at(getattr(args, name), 4, "uint32") for name in ("q", "k")},
        **{name: vectors_at(getattr(args, name), 1, "float32") for name in ("k_scale", "weights", "out")},
        **{name: vectors_at(getattr(args, name), 1, "int32") for name in ("starts", "ends")},
    )


@macro
def allocate(rows: int) -> tuple[Buffer, Pipeline]:
    """Return the shared memory for ``rows`` of Q and the stages of K, and the pipeline of those."""
    q_bytes = 2 * rows * _HEAD_SIZE
    smem = T.alloc_shared((q_bytes + _STAGES * _BLOCK_BYTES,), "uint8")
    k_pipeline = make_pipeline(q_bytes, _BLOCK_BYTES, _STAGES, _WARPS)
    return smem, k_pipeline


@dataclass(frozen=True)
class IndexerTile:
    """A CTA's tokens, from ``first_token`` of a sequence on, with the ``group`` heads of one key head."""

    args: IndexerArguments
    rows: int
    group: int
    sequence: Expr
    key_head: Expr
    first_token: Expr

    @property
    def tokens(self) -> int:
        return self.rows // self.group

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

    def start(self, token: Expr) -> Expr:
        return self.args.starts[self.query(token), 0]

    def end(self, token: Expr) -> Expr:
        return self.args.ends[self.query(token), 0]

    def scale_index(self, key: Expr) -> Expr:
        return self.index(self.sequence, T.min(key, self.args.keys - 1))

    def scale(self, index: Expr) -> Expr:
        return T.if_then_else(self.args.has_k_scale != 0, self.args.k_scale[index, 0], T.float32(1))

    def tma_loads(self, first_key: Expr) -> tuple[list[Expr], list[list[Expr]]]:
        """Return the first three axes of K, and on them the corner of each equal part of a block."""
        return [self.args.batch, self.args.keys, self.args.groups], [
            [self.sequence, first_key, self.key_head]
        ]


@macro
def _kernel(args: IndexerArguments, group: int) -> None:
    tiles = ceil_div(args.queries, MAX_ROWS // group)
    chunks = ceil_div(args.keys, args.chunk)
    ctas = tiles * chunks * args.groups * args.batch
    with T.Kernel(ctas, threads=THREADS, name="lightning_indexer", prelude=fp8.prelude(True)) as cta_index:
        T.annotate_min_blocks_per_sm(CTAS_PER_SM)
        smem, k_pipeline = allocate(MAX_ROWS)

        # Neighbouring CTAs have the same keys.
        of_keys = pin(T.truncdiv(cta_index, tiles))
        flat_head = pin(T.truncdiv(of_keys, chunks))
        sequence = pin(T.truncdiv(flat_head, args.groups))
        first_token = pin((cta_index - of_keys * tiles) * (MAX_ROWS // group))
        tile = IndexerTile(
            args, MAX_ROWS, group, sequence, pin(flat_head - sequence * args.groups), first_token
        )
        chunk_start = pin((of_keys - flat_head * chunks) * args.chunk)
        chunk_end = pin(T.min(chunk_start + args.chunk, args.keys))
        wait_for_previous(True)

        # Find the blocks in which some token has a key. The rest of the chunk is only filled.
        lowest = warp_redux(tile.start(lane_id()), "min")
        highest = pin(T.min(T.max(warp_redux(tile.end(lane_id()), "max"), 0), chunk_end))
        first_key = pin(T.truncdiv(T.min(T.max(lowest, chunk_start), chunk_end), BLOCK_KEYS) * BLOCK_KEYS)
        blocks = pin(ceil_div(T.max(highest - first_key, 0), BLOCK_KEYS))
        if blocks > 0:
            score_blocks(tile, smem, k_pipeline, first_key, blocks)
        fill(tile, chunk_start, first_key)
        fill(tile, pin(T.min(first_key + blocks * BLOCK_KEYS, chunk_end)), chunk_end)


@macro
def fill(tile: IndexerTile, start: Expr, end: Expr) -> None:
    """Write -inf for the keys from ``start`` up to ``end``."""
    thread = T.get_thread_binding()
    for token in T.unroll(T.min(tile.args.queries - tile.first_token, tile.tokens), unroll_factor=1):
        for iteration in T.unroll(ceil_div(end - start - thread, THREADS), unroll_factor=4):
            key = start + iteration * THREADS + thread
            tile.args.out[tile.index(tile.query(token), key), 0] = -maths.infinity()


@macro
def score_blocks(
    tile: IndexerTile, smem: Buffer, k_pipeline: Pipeline, first_key: Expr, blocks: Expr
) -> None:
    """Write the scores of one or more blocks of keys."""
    args = tile.args
    warp = warp_index()
    quad_lane = lane_id() % 4
    stores = ceil_div(tile.tokens, 4)  # The lanes of a quad take turns at the tokens.
    q = wgmma.make_operand(OperandTile(None, True, tile.rows, _HEAD_SIZE), smem)
    k = T.alloc_local((_HEAD_SIZE // 4,), "uint32")
    acc = T.alloc_local((tile.rows // 2,), "float32")
    weights = T.alloc_local((tile.rows // 4,), "float32")
    ranges = T.alloc_local((stores, 2), "int32")
    scales = T.alloc_local((2,), "float32")
    producer = replace(k_pipeline, state=T.alloc_local((1,), "uint32"))
    producer.state[0] = 0

    # Prologue: start the loads, and read this thread's weights and ranges.
    if warp == 0 and T.shuffle_elect(32):
        for ahead in T.unroll(T.min(blocks, _BLOCKS_AHEAD), unroll_factor=1):
            _load_k(tile, smem, producer, first_key + ahead * BLOCK_KEYS)
    for i in tuple(range(tile.rows // 4)):
        flat_head = tile.query(i // 2 * 8 // tile.group) * args.groups + tile.key_head
        weights[i] = args.weights[
            flat_head * tile.group + (i // 2 * 8 % tile.group + i % 2) + 2 * quad_lane, 0
        ]
    for j in T.unroll(stores):
        ranges[j, 0] = tile.start(4 * j + quad_lane)
        ranges[j, 1] = tile.end(4 * j + quad_lane)
    _load_q(tile, smem)
    T.fence_proxy_async()
    T.sync_threads()  # Wait for all of Q.

    # Mainloop.
    for step in T.unroll(blocks, unroll_factor=1):
        own_key = pin(first_key + step * BLOCK_KEYS + warp * 16 + lane_id() // 4)
        if warp == 0 and step + _BLOCKS_AHEAD < blocks and T.shuffle_elect(32):
            _load_k(tile, smem, producer, first_key + (step + _BLOCKS_AHEAD) * BLOCK_KEYS)
        for half in (0, 1):
            at = tile.scale_index(own_key + 8 * half)
            scales[half] = tile.scale(at)
        k_pipeline.consumer_wait()  # Wait for this block of K.
        _upcast_k(k, SwizzledTile(smem, k_pipeline.offset, BLOCK_KEYS), warp * 16)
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


def _score_of_lane(tile: IndexerTile, acc: Buffer, weights: Buffer, first_token: int, half: int) -> Expr:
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
def _load_q(tile: IndexerTile, smem: Buffer) -> None:
    """Of each 16 columns, `_upcast_k` takes the first half of every word first. Q is stored in that order."""
    args = tile.args
    steps = tuple(range(tile.rows * _HEAD_VECTORS // THREADS))
    smem_vectors = T.view(smem, (smem.shape[0] // 16, 4), "uint32")
    words = T.alloc_local((len(steps), 4), "uint32")
    upcast = T.alloc_local((4,), "uint32")
    vector = T.get_thread_binding() % _HEAD_VECTORS
    rows = [pin((step * THREADS + T.get_thread_binding()) // _HEAD_VECTORS) for step in steps]
    for step in steps:
        flat_head = tile.query(rows[step] // tile.group) * args.groups + tile.key_head
        source = pin((flat_head * tile.group + rows[step] % tile.group) * _HEAD_VECTORS + vector)
        for i in T.vectorized(4):
            words[step, i] = args.q[source, i]
    for step, half in tuple((step, half) for step in steps for half in (0, 1)):
        for i in T.unroll(4):
            upcast[i] = fp8.upcast_adjacent(_DTYPE, words[step, i], half)
        target = pin(
            SwizzledTile(smem, 0, tile.rows).byte(rows[step], 2 * vector + half, rows[step] % 8) // 16
        )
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


def _load_k(tile: IndexerTile, smem: Buffer, pipeline: Pipeline, first_key: Expr) -> None:
    """Start to load a block into the next stage. To TMA, two FP8 values are one 16-bit element."""
    args = tile.args
    axes, corners = tile.tma_loads(first_key)
    box = [1, BLOCK_KEYS // len(corners), 1, SWIZZLE_ELEMENTS]
    strides = [*(16 * stride for stride in args.k_strides), 2]
    descriptor = tma.tensor_map(args.k.data, "float16", [*axes, SWIZZLE_ELEMENTS], strides, box)
    pipeline.producer_acquire()  # Wait for every warp to have read the stage's earlier block.
    pipeline.producer_expect(_BLOCK_BYTES)
    for part, corner in enumerate(corners):
        target = T.access_ptr(smem[pipeline.offset + part * _BLOCK_BYTES // len(corners)], "r")
        tma.issue_load(descriptor, [*corner, 0], target, pipeline.full_barrier)
    pipeline.advance()
