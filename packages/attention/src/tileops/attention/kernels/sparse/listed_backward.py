"""The gradients of MLA over listed keys, on Hopper: one pass of five GEMMs, with WGMMA.

A CTA keeps Q and dO of 64 heads of one query in shared memory, and gathers 32 of its keys at a time by
``cp.async``. One warpgroup computes S and P, and the other dP and dS. Each then adds to half of dQ in its
registers, and computes half of the keys' gradient, transposed, so that 64 columns are the M of a WGMMA.

Queries share keys in no pattern, so that gradient is added to global memory by atomics. They are in float64,
where the order of float32 terms changes a sum by far less than a step of its final 16 bits.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.attention.kernels.backward.preprocess import DELTA, SHIFT, row_stats, sink_gradient
from tileops.attention.kernels.call_spec import Inputs, SparseAttentionBwdInterface
from tileops.attention.kernels.common import cp_async, fp8
from tileops.attention.kernels.common.accumulators import store_row, zeros
from tileops.attention.kernels.common.arguments import VECTOR, Strides, strides_of
from tileops.attention.kernels.common.problem import HeadTensor, head_vectors
from tileops.attention.kernels.common.sequences import SeqInfo
from tileops.attention.kernels.decode.latent_wgmma import VALUE_DIM
from tileops.core import Kernel, program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin, round_up, wgmma
from tileops.tiles.arguments import Float32, Int32, Int64, Pointer, flatten, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.online_softmax import probability
from tileops.tiles.ptxas import warp_index
from tileops.tiles.tile import SWIZZLE_ELEMENTS, OperandTile, SwizzledTile, address, tile_bytes
from tileops.tiles.warp import lane_id, warp_id

_HEADS = wgmma.M
_KEYS = 32
_THREADS = 256
_SCORES = _KEYS // 2  # Of a thread.
_PANEL = SWIZZLE_ELEMENTS
_HALF = VALUE_DIM // 2
_BARRIER = 1
# The tiles in shared memory. P and dS are transposed, and P is also there in float32, as its threads hold it.
_Q = 0
_DO = _Q + tile_bytes(_HEADS, VALUE_DIM + _PANEL)
_P = _DO + tile_bytes(_HEADS, VALUE_DIM)
_DS = _P + tile_bytes(_KEYS, _HEADS)
_EXACT_P = _DS + tile_bytes(_KEYS, _HEADS)
_STAGES = _EXACT_P + 4 * _HEADS * _KEYS
_STAGE_BYTES = tile_bytes(_KEYS, VALUE_DIM + _PANEL)


class ListedBackwardArguments(NamedTuple):
    """``sums`` is the keys' gradient in float64. A sequence has ``queries`` and ``keys``."""

    q: Pointer
    kv: Pointer
    kv_strides: Strides
    indices: Pointer
    grad_out: Pointer
    stats: Pointer
    grad_q: Pointer
    sums: Pointer
    batch: Int32
    queries: Int32
    heads: Int32
    keys: Int32
    list_length: Int32
    scale: Float32


class SumsArguments(NamedTuple):
    sums: Pointer
    gradient: Pointer
    pairs: Int64


class ListedBackwardKernel(Kernel, SparseAttentionBwdInterface):
    """The statistics of the rows, the pass, and the programs that clear and round its sums."""

    supported_archs = (90,)
    replayable = True

    def __init__(self, dtype: torch.dtype, width: int) -> None:
        name = dtype_name(dtype)
        self.kernel = listed_backward(name, width)
        self._row_stats = row_stats(name, VALUE_DIM, False, True)
        self._clear = clear_or_round(None)
        self._round = clear_or_round(name)

    def forward(
        self,
        inputs: Inputs,
        indices: Tensor,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        out: Tensor,
        lse: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        q, kv, sinks = inputs.q, inputs.k, inputs.sinks
        batch, queries, heads, _ = q.shape
        grad_q, grad_kv = (tensor.new_empty(tensor.shape) for tensor in (q, kv))
        stats = q.new_empty(lse.numel(), 4, dtype=torch.float32)
        sums = SumsArguments(q.new_empty(kv.shape, dtype=torch.float64), grad_kv, kv.numel() // 2)
        if kv.numel():
            self._clear.on(q)(*sums)
        if q.numel():
            self._row_stats.on(q)(stats, grad_out, grad_lse, out, lse, lse.numel(), int(grad_lse is not None))
            arguments = ListedBackwardArguments(
                q=q,
                kv=kv,
                kv_strides=strides_of(kv),
                indices=indices,
                grad_out=grad_out,
                stats=stats,
                grad_q=grad_q,
                sums=sums.sums,
                batch=batch,
                queries=queries,
                heads=heads,
                keys=kv.shape[1],
                list_length=indices.shape[-1] if kv.numel() else 0,
                scale=inputs.scale,
            )
            self.kernel.on(q)(*flatten(arguments))
        if kv.numel():
            self._round.on(q)(*sums)
        if sinks is None:
            return grad_q, grad_kv, None
        grad_sinks = torch.empty_like(sinks)
        if heads:
            sink_gradient(dtype_name(sinks.dtype)).on(q)(grad_sinks, sinks, stats, batch * queries, heads)
        return grad_q, grad_kv, grad_sinks


@program(EXPLICIT_PASSES, by_address=True)
def clear_or_round(dtype: str | None) -> Any:
    """Round the sums to a ``dtype``, or without one clear them. A thread takes a pair."""
    return prim_func(SumsArguments, lambda args: _clear_or_round(args, dtype))


@macro
def _clear_or_round(args: SumsArguments, dtype: str | None) -> None:
    sums = vectors_at(args.sums, 2, "float64")
    gradient = vectors_at(args.gradient, 1, "uint32")
    ctas = T.cast(ceil_div(args.pairs, _THREADS), "int32")
    with T.Kernel(ctas, threads=_THREADS, name="clear_or_round", prelude=mma.PRELUDE) as cta:
        pair = pin(T.cast(cta, "int64") * _THREADS + T.cast(T.get_thread_binding(), "int64"))
        wait_for_previous(True)
        if pair < args.pairs:
            if dtype is None:
                for i in T.vectorized(2):
                    sums[pair, i] = T.float64(0)
            else:
                gradient[pair, 0] = mma.pack(dtype, *[T.cast(sums[pair, i], "float32") for i in (0, 1)])


@program(EXPLICIT_PASSES, by_address=True)
def listed_backward(dtype: str, width: int) -> Any:
    def body(args: ListedBackwardArguments) -> None:
        def by_row(pointer: Expr, dim: int) -> HeadTensor:
            return HeadTensor(head_vectors(pointer), Strides(0, T.int64(dim // VECTOR), 0), dim, 0, 0)

        buffers = args._replace(
            q=by_row(args.q, width),
            kv=HeadTensor(head_vectors(args.kv), args.kv_strides, width, args.keys, 1),
            indices=vectors_at(args.indices, 1, "int32"),
            grad_out=by_row(args.grad_out, VALUE_DIM),
            stats=vectors_at(args.stats, 4, "float32"),
            grad_q=by_row(args.grad_q, width),
            sums=vectors_at(args.sums, 1, "float64"),
        )
        _kernel(buffers, dtype)

    return prim_func(ListedBackwardArguments, body)


@dataclass(frozen=True)
class _HeadTile:
    """Up to 64 heads of a query, as ``rows`` among the heads of all queries."""

    args: ListedBackwardArguments
    dtype: str
    smem: Buffer
    sequence: Expr
    query: Expr
    rows: SeqInfo

    def own_row(self, half: int) -> Expr:
        return warp_id() % 4 * 16 + lane_id() // 4 + 8 * half

    def key(self, number: Expr) -> Expr:
        """Return the position that an entry of the list names, or -1."""
        length = self.args.list_length
        first = T.cast(self.query, "int64") * T.cast(length, "int64")
        position = pin(self.args.indices[first + T.cast(T.min(number, length - 1), "int64"), 0])
        return pin(T.Select(T.And(number < length, position < self.args.keys), T.max(position, -1), -1))

    def operand(self, offset: Expr, k_major: bool, mn: int, k: int) -> wgmma.Operand:
        return wgmma.make_operand(OperandTile(None, k_major, mn, k, offset), self.smem)


@macro
def _kernel(args: ListedBackwardArguments, dtype: str) -> None:
    tiles = ceil_div(args.heads, _HEADS)
    with T.Kernel(
        args.batch * args.queries * tiles, threads=_THREADS, name="listed_backward", prelude=fp8.prelude()
    ) as cta:
        smem = T.alloc_shared((_STAGES + 2 * _STAGE_BYTES,), "uint8")
        query = pin(T.truncdiv(cta, tiles))
        first_head = pin((cta - query * tiles) * _HEADS)
        rows = SeqInfo(0, pin(query * args.heads + first_head), pin(T.min(args.heads - first_head, _HEADS)))
        tile = _HeadTile(args, dtype, smem, pin(T.truncdiv(query, args.queries)), query, rows)
        wait_for_previous(True)

        # Prologue: start to load Q, dO and the first keys.
        if args.list_length > 0:
            resident = [
                (SwizzledTile(smem, _Q, _HEADS), args.q),
                (SwizzledTile(smem, _DO, _HEADS), args.grad_out),
            ]
            cp_async.load_tiles(resident, rows, 0, 0, _THREADS)
            _load_keys(tile, 0)
        if warp_index() < 4:
            _warpgroup(tile, 0)
        else:
            _warpgroup(tile, 1)


def _stage(step: Expr) -> Expr:
    return pin(_STAGES + (step & 1) * _STAGE_BYTES)


@macro
def _load_keys(tile: _HeadTile, step: Expr) -> None:
    """Eight threads take a key. An entry that names none gets zeros."""
    kv = tile.args.kv
    row = T.get_thread_binding() // 8
    key = tile.key(step * _KEYS + row)
    start = kv.index(tile.sequence, T.max(key, 0), 0)
    stage = SwizzledTile(tile.smem, _stage(step), _KEYS)
    for panel in T.unroll(ceil_div(kv.dim, _PANEL)):
        vector = panel * 8 + T.get_thread_binding() % 8
        source = start + T.cast(T.min(vector, kv.dim // VECTOR - 1), "int64")
        has_vector = T.And(key >= 0, vector < kv.dim // VECTOR)
        cp_async.load_vector(tile.smem, stage.byte(row, vector, row % 8), kv, source, has_vector)
    T.ptx_commit_group()


@macro
def _warpgroup(tile: _HeadTile, role: int) -> None:
    """The mainloop and the epilogue. Of the rotary columns, role 0 has the keys' gradient, and role 1 dQ."""
    args = tile.args
    width = args.q.dim
    depth = VALUE_DIM if role else round_up(width, 16)
    rotary = [VALUE_DIM] if width > VALUE_DIM else []
    dq_parts = [(role * _HALF, zeros(_HALF // 2)), *[(first, zeros(_PANEL // 2)) for first in rotary if role]]
    dkv_columns = (*range(role * _HALF, (role + 1) * _HALF, _PANEL), *([] if role else rotary))
    rows = [
        T.cast(tile.rows.start + T.min(tile.own_row(half), tile.rows.length - 1), "int64") for half in (0, 1)
    ]
    stats = [pin(args.stats[row, DELTA if role else SHIFT]) for row in rows]
    acc = T.alloc_local((_SCORES,), "float32")

    # Mainloop.
    steps = ceil_div(args.list_length, _KEYS)
    for step in T.unroll(steps, unroll_factor=1):
        T.ptx_wait_group(0)  # Wait for this thread's copies of these keys.
        T.fence_proxy_async()
        T.sync_threads(_BARRIER, _THREADS)  # Wait for the others' too, and until all have left the last step.
        stage = _stage(step)
        resident = tile.operand(_DO if role else _Q, True, _HEADS, depth)
        wgmma.issue(acc, tile.dtype, resident, tile.operand(stage, True, _KEYS, depth), accumulate=False)
        T.wait_wgmma(0)
        T.warpgroup_fence_operand(acc)
        if step + 1 < steps:
            _load_keys(tile, step + 1)
        keys = [tile.key(step * _KEYS + lane_id() % 4 * 2 + i // 2 * 8 + i % 2) for i in range(_SCORES // 2)]
        _write_p_and_ds(tile, role, acc, stats, [keys[r // 4 * 2 + r % 2] for r in range(_SCORES)])
        for first, acc_dq in tuple(dq_parts):
            k = tile.operand(stage + tile_bytes(_KEYS, first), False, 2 * int(acc_dq.shape[0]), _KEYS)
            wgmma.issue(acc_dq, tile.dtype, tile.operand(_DS, False, _HEADS, _KEYS), k, accumulate=True)
        for first in dkv_columns:
            _add_to_keys(tile, first, acc, keys)  # This waits for dQ too.
        for _, acc_dq in tuple(dq_parts):
            T.warpgroup_fence_operand(acc_dq)

    # Epilogue.
    for half, (first, acc_dq) in tuple((half, part) for half in (0, 1) for part in dq_parts):
        part = replace(args.grad_q, dim=min(2 * int(acc_dq.shape[0]), width - first))
        if tile.own_row(half) < tile.rows.length:
            start = pin(rows[half] * (width // VECTOR) + first // VECTOR)
            store_row(tile.dtype, part, start, acc_dq, half, T.float32(1))


@macro
def _write_p_and_ds(tile: _HeadTile, role: int, acc: Buffer, stats: list[Expr], keys: list[Expr]) -> None:
    """Role 0 turns its S into P, and then role 1 its dP into dS. ``keys`` has that of each register."""
    floats = T.view(tile.smem, (tile.smem.shape[0] // 4,), "float32")
    words = T.alloc_local((_SCORES // 2,), "uint32")
    if role:
        T.sync_threads(_BARRIER, _THREADS)  # Wait for P.
    for r in tuple(range(_SCORES)):
        at = _EXACT_P // 4 + r * (_THREADS // 2) + T.get_thread_binding() % (_THREADS // 2)
        is_seen = T.And(keys[r] >= 0, tile.own_row(r // 2 % 2) < tile.rows.length)
        if role:
            ds = floats[at] * (acc[r] - stats[r // 2 % 2]) * tile.args.scale
            acc[r] = T.Select(is_seen, ds, T.float32(0))
        else:
            acc[r] = T.Select(is_seen, probability(acc[r], tile.args.scale, stats[r // 2 % 2]), T.float32(0))
            floats[at] = acc[r]
    if not role:
        T.sync_threads(_BARRIER, _THREADS)  # Hand P over.
    mma.pack_fragment(tile.dtype, words, acc)
    transposed = SwizzledTile(tile.smem, _DS if role else _P, _KEYS)
    for block in tuple(range(_KEYS // 16)):
        key = 16 * block + lane_id() // 16 * 8 + lane_id() % 8
        byte = pin(transposed.byte(key, warp_id() % 4 * 2 + lane_id() // 8 % 2, lane_id() % 8))
        wgmma.stmatrix_packed(
            address(tile.smem, byte), [words[4 * block + i] for i in range(4)], transposed=True
        )
    T.fence_proxy_async()
    T.sync_threads(_BARRIER, _THREADS)  # Wait for both tiles.


@macro
def _add_to_keys(tile: _HeadTile, first: int, acc: Buffer, keys: list[Expr]) -> None:
    """Add Q^T dS, and for a value's columns dO^T P, to 64 columns of the keys' gradient from ``first`` on."""
    args = tile.args
    for resident, factors in ((_Q, _DS), (_DO, _P))[: 2 if first < VALUE_DIM else 1]:
        a = tile.operand(resident + tile_bytes(_HEADS, first), False, _PANEL, _HEADS)
        wgmma.issue(
            acc, tile.dtype, a, tile.operand(factors, True, _KEYS, _HEADS), accumulate=resident == _DO
        )
    T.wait_wgmma(0)
    T.warpgroup_fence_operand(acc)
    first_key = T.cast(tile.sequence, "int64") * T.cast(args.keys, "int64")
    for r in tuple(range(_SCORES)):
        key = keys[r // 4 * 2 + r % 2]
        column = first + tile.own_row(r // 2 % 2)
        if T.And(key >= 0, column < args.kv.dim):
            at = pin((first_key + T.cast(key, "int64")) * args.kv.dim + T.cast(column, "int64"))
            T.call_extern(
                "float64", "atomicAdd", T.access_ptr(args.sums[at, 0], "rw", 1), T.cast(acc[r], "float64")
            )
