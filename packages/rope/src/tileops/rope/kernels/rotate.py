"""Rotary embedding of q and k in one launch: a few lanes of a warp take a head, two vectors each.

A thread's two vectors hold whole rotary pairs, so threads exchange nothing but the RMS norm's sum of squares.
The heads of a token are neighbours in the grid, and find its cosines and sines in L1. Where keys go to a
cache, the values are further heads, which are not rotated. From Hopper on, a launch overlaps the end of
the previous kernel (programmatic dependent launch).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from torch import Tensor

from tileops.core import Kernel, program
from tileops.rope.kernels.call_spec import Cached, RotateCall, RotateIntoStridedCacheFwdInterface
from tileops.rope.kernels.chunks import (
    RotateVariant,
    accumulate_squares,
    chunk_vectors,
    load_chunk,
    load_cos_sin,
    rotate_pairs,
    variant_of,
)
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import fast_divide, fast_divisor, not_a_number, upcast
from tileops.tiles.reduce import SUM, warp_reduce_array


class RotateKernel(Kernel, RotateIntoStridedCacheFwdInterface):
    """The kernel for any head size and rotary dimension. Its config is the threads of a CTA."""

    replayable = True

    def __init__(self, variant: RotateVariant, config: int, eps: float) -> None:
        self.init_config(config)
        self.kernel = rotate(variant, config)
        self._vector = variant.vector
        self._eps = eps

    @classmethod
    def candidates(cls, call: RotateCall) -> Sequence[int]:
        return 64, 128, 256

    @classmethod
    def variant_for(cls, call: RotateCall) -> RotateVariant:
        return variant_of(call)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        cached: Cached | None = None,
    ) -> tuple[Tensor, Tensor]:
        q_out = q.new_empty(q.shape)
        k_out = k.new_empty(k.shape) if cached is None else cached.k_cache
        inputs = (q, k) if cached is None else (q, k, cached.v)
        batch = prod(q.shape[:-3])
        seq_len = q.shape[-3]
        heads = sum(t.shape[-2] for t in inputs)
        strides = [s // self._vector for t in inputs for s in t.view(batch, *t.shape[-3:]).stride()[:3]]
        total_heads = batch * seq_len * heads
        if not total_heads:
            return q_out, k_out
        sizes = total_heads, q.shape[-2], len(cos), *fast_divisor(heads), *fast_divisor(seq_len)
        cache: tuple[Any, ...] = None, None, None, 0, 1, 0, 0, 0, 0, 0
        if cached is None:
            strides += [0, 0, 0]  # Those of v.
        else:
            cache = cached.v, cached.v_cache, cached.slots, prod(k_out.shape[:2])
            cache += *fast_divisor(max(k_out.shape[1], 1)), *[s // self._vector for s in k_out.stride()[:3]]
        self.kernel.on(q)(
            q, k, q_out, k_out, cos, sin, positions, q_weight, k_weight, self._eps, *sizes, *strides, *cache
        )
        return q_out, k_out


@dataclass(frozen=True)
class _Arguments:
    """A launch's arguments, by name. A triple has the values for q, k and v; strides are in vectors.

    Attributes:
        inputs, outputs, weights: Addresses.
        total_heads: The heads of all tokens.
        heads: A `fast_divisor` for the heads of one token: those of q, k and, with a cache, v.
        seq_len: A `fast_divisor` for the tokens of one sequence.
        page_size, cache_strides: A `fast_divisor`, and the strides of a cache's pages, slots and heads.
    """

    inputs: tuple[Expr, Expr, Expr]
    outputs: tuple[Expr, Expr, Expr]
    weights: tuple[Expr, Expr, Expr]
    batch_strides: tuple[Expr, Expr, Expr]
    token_strides: tuple[Expr, Expr, Expr]
    head_strides: tuple[Expr, Expr, Expr]
    cos: Buffer
    sin: Buffer
    table_rows: Expr
    positions: Buffer
    slots: Buffer
    num_slots: Expr
    page_size: tuple[Expr, Expr, Expr]
    cache_strides: tuple[Expr, Expr, Expr]
    total_heads: Expr
    q_heads: Expr
    heads: tuple[Expr, Expr, Expr]
    seq_len: tuple[Expr, Expr, Expr]
    eps: Expr


@program(EXPLICIT_PASSES, by_address=True)
def rotate(variant: RotateVariant, threads: int) -> Any:
    index = T.dtype(variant.index_type)
    position_dtype = variant.position_dtype or "int64"
    slot_dtype = variant.slot_dtype or "int64"

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        q: T.ptr, k: T.ptr, q_out: T.ptr, k_out: T.ptr,
        cos: T.ptr, sin: T.ptr, positions: T.ptr, q_weight: T.ptr, k_weight: T.ptr, eps: T.float32,
        total_heads: index, q_heads: index, table_rows: T.int64,  # type: ignore[valid-type]
        heads: index, heads_magic: T.int64, heads_shift: T.int32,  # type: ignore[valid-type]
        seq_len: index, seq_len_magic: T.int64, seq_len_shift: T.int32,  # type: ignore[valid-type]
        q_batch_stride: T.int64, q_token_stride: T.int64, q_head_stride: T.int64,
        k_batch_stride: T.int64, k_token_stride: T.int64, k_head_stride: T.int64,
        v_batch_stride: T.int64, v_token_stride: T.int64, v_head_stride: T.int64,
        v: T.ptr, v_cache: T.ptr, slots: T.ptr, num_slots: T.int64,
        page_size: T.int64, page_size_magic: T.int64, page_size_shift: T.int32,
        page_stride: T.int64, slot_stride: T.int64, cache_head_stride: T.int64,
    ):
        args = _Arguments(
            inputs=(q, k, v),
            outputs=(q_out, k_out, v_cache),
            weights=(q_weight, k_weight, k_weight),  # A head of v loads k's weight, and does not use it.
            batch_strides=(q_batch_stride, k_batch_stride, v_batch_stride),
            token_strides=(q_token_stride, k_token_stride, v_token_stride),
            head_strides=(q_head_stride, k_head_stride, v_head_stride),
            cos=vectors_at(cos, variant.table_vector, variant.table_dtype),
            sin=vectors_at(sin, variant.table_vector, variant.table_dtype),
            table_rows=table_rows,
            positions=vectors_at(positions, 1, position_dtype),
            slots=vectors_at(slots, 1, slot_dtype),
            num_slots=num_slots,
            page_size=(page_size, page_size_magic, page_size_shift),
            cache_strides=(page_stride, slot_stride, cache_head_stride),
            total_heads=total_heads,
            q_heads=q_heads,
            heads=(heads, heads_magic, heads_shift),
            seq_len=(seq_len, seq_len_magic, seq_len_shift),
            eps=eps,
        )
        _schedule(variant, threads, args)
    # fmt: on

    return main


@macro
def _schedule(variant: RotateVariant, threads: int, args: _Arguments) -> None:
    vector = variant.vector
    lanes = variant.lanes
    iterations = ceil_div(variant.chunks, lanes)
    heads_per_cta = threads // lanes
    grid = T.cast(T.ceildiv(args.total_heads, heads_per_cta), "int32")
    with T.Kernel(grid, threads=threads, name="rotate") as cta:
        x_regs = T.alloc_local((2, vector), variant.dtype)
        weight_regs = T.alloc_local((2, vector), variant.weight_dtype if variant.has_norm else variant.dtype)
        values = T.alloc_local((2, vector), "float32")
        sum_squares = T.alloc_local((1,), "float32")
        cos_regs = T.alloc_local((vector,), variant.table_dtype)
        sin_regs = T.alloc_local((vector,), variant.table_dtype)

        # Prologue: find this thread's token and head. Threads past the last head repeat it and store nothing,
        # so that all lanes take part in the shuffles.
        lane = T.get_thread_binding() % lanes
        unclamped = T.cast(cta, variant.index_type) * heads_per_cta + T.get_thread_binding() // lanes
        index = pin(T.min(unclamped, args.total_heads - 1))
        token = fast_divide(index, args.heads)
        sequence = fast_divide(token, args.seq_len)
        qkv_head = pin(index - token * args.heads[0])
        token_in_sequence = pin(token - sequence * args.seq_len[0])

        # Find whether the head is one of q, k or v, and where it is in that tensor.
        kv_heads = args.heads[0] - args.q_heads
        k_heads = kv_heads >> 1 if variant.has_cache else kv_heads
        is_q = pin(qkv_head < args.q_heads)
        is_v = pin(qkv_head >= args.q_heads + k_heads) if variant.has_cache else None
        select = partial(_select_qkv, is_q, is_v)
        head = pin(qkv_head - select([T.cast(0, variant.index_type), args.q_heads, args.q_heads + k_heads]))
        input_offset = pin(
            select(args.batch_strides) * sequence
            + select(args.token_strides) * token_in_sequence
            + select(args.head_strides) * head
        )
        source = _select_tensor(select, args.inputs, vector, variant.dtype)
        output = _select_tensor(select, args.outputs, vector, variant.dtype)
        weight = _select_tensor(select, args.weights, vector, weight_regs.dtype) if variant.has_norm else None
        wait_for_previous(variant.overlap)  # Wait for the previous kernel of the stream.

        # Load the token's cache slot and position. A key or value without a valid slot is not stored.
        output_row = T.cast(token, "int64")
        slot = (
            pin(T.Select(is_q, output_row, T.cast(args.slots[token, 0], "int64")))
            if variant.has_cache
            else output_row
        )
        output_heads = T.cast(T.Select(is_q, args.q_heads, k_heads), "int64")
        dense_offset = pin((slot * output_heads + T.cast(head, "int64")) * variant.head_vectors)
        output_offset = (
            pin(T.Select(is_q, dense_offset, _strided_offset(args, slot, T.cast(head, "int64"))))
            if variant.strided_cache
            else dense_offset
        )
        in_bounds = unclamped < args.total_heads
        has_slot = T.Or(is_q, T.And(slot >= 0, slot < args.num_slots)) if variant.has_cache else None
        stores = T.And(in_bounds, has_slot) if variant.has_cache else in_bounds
        position = pin(
            T.cast(token_in_sequence if variant.position_dtype is None else args.positions[token, 0], "int64")
        )
        if variant.sections is not None:
            tokens = T.cast(fast_divide(args.total_heads, args.heads), "int64")
            positions = [
                position,
                *[pin(T.cast(args.positions[axis * tokens + token, 0], "int64")) for axis in (1, 2)],
            ]

        # A head that takes several iterations is read twice: first for its norm.
        sum_squares[0] = 0
        if variant.has_norm and iterations > 1:
            for iteration in T.serial(iterations):
                load_chunk(source, input_offset, chunk_vectors(variant, iteration * lanes + lane), x_regs)
                accumulate_squares(variant, iteration * lanes + lane, x_regs, sum_squares)
            warp_reduce_array(sum_squares, SUM, lanes)

        # Mainloop: one chunk an iteration.
        for iteration in T.serial(iterations):
            chunk = iteration * lanes + lane
            vectors = chunk_vectors(variant, chunk)
            is_rotary = chunk < variant.rotary_chunks
            rotates = T.And(is_rotary, T.Not(is_v)) if variant.has_cache else is_rotary

            # Issue all loads. The table's row is clamped, so that a bad position reads in bounds.
            load_chunk(source, input_offset, vectors, x_regs)
            if variant.has_norm:
                load_chunk(weight, 0, vectors, weight_regs)
            if rotates:
                if variant.sections is None:
                    table_row = T.max(T.min(position, args.table_rows - 1), 0)
                    load_cos_sin(variant, (args.cos, args.sin), table_row, chunk, cos_regs, sin_regs)
                else:
                    _load_sections(variant, args, positions, chunk, cos_regs, sin_regs)

            # Upcast, and apply the RMS norm.
            if variant.has_norm and iterations == 1:
                accumulate_squares(variant, chunk, x_regs, sum_squares)
                warp_reduce_array(sum_squares, SUM, lanes)
            rstd = pin(T.rsqrt(sum_squares[0] * (1 / variant.head_dim) + args.eps))
            for i in tuple(range(2)):
                for v in T.unroll(vector):
                    value = upcast(x_regs[i, v])
                    normalized = (
                        value * rstd * _gain(variant, weight_regs[i, v]) if variant.has_norm else value
                    )
                    if variant.normalize_v:
                        values[i, v] = T.Select(is_v, value * rstd, normalized)
                    else:
                        values[i, v] = T.Select(is_v, value, normalized) if variant.has_cache else normalized

            if rotates:
                rotate_pairs(
                    variant,
                    values,
                    cos_regs,
                    sin_regs,
                    _is_valid(args, position) if variant.sections is None else True,
                )

            # Round and store.
            for i in tuple(range(2)):
                if stores and 2 * chunk + i < variant.head_vectors:
                    for v in T.unroll(vector):
                        x_regs[i, v] = T.cast(values[i, v], variant.dtype)
                    for v in T.vectorized(vector):
                        output[output_offset + vectors[i], v] = x_regs[i, v]


def _strided_offset(args: _Arguments, slot: Expr, head: Expr) -> Expr:
    page = T.cast(fast_divide(T.cast(slot, "int32"), args.page_size), "int64")
    page_stride, slot_stride, head_stride = args.cache_strides
    return page * page_stride + (slot - page * args.page_size[0]) * slot_stride + head * head_stride


def _gain(variant: RotateVariant, weight: Expr) -> Expr:
    return 1 + upcast(weight) if variant.unit_offset else upcast(weight)


def _is_valid(args: _Arguments, position: Expr) -> Expr:
    return T.And(position >= 0, position < args.table_rows)


def _select_qkv(is_q: Expr, is_v: Expr | None, values: Sequence[Expr]) -> Expr:
    """Return the one of q's, k's and v's values that belongs to this head."""
    of_q, of_k, of_v = values
    return T.Select(is_q, of_q, of_k if is_v is None else T.Select(is_v, of_v, of_k))


def _select_tensor(select: Callable[..., Expr], addresses: Sequence[Expr], vector: int, dtype: str) -> Buffer:
    """Return this head's tensor. Stores in branches would be merged into one, which is not vectorized."""
    address = select([T.call_pure_extern("uint64", "reinterpret_cast<uint64_t>", one) for one in addresses])
    return T.make_tensor_from_addr(address, (T.int64(2**40), vector), dtype)


@macro
def _load_sections(
    variant: RotateVariant,
    args: _Arguments,
    positions: Sequence[Expr],
    chunk: Expr,
    cos_regs: Buffer,
    sin_regs: Buffer,
) -> None:
    """`load_cos_sin` for M-RoPE, with a cosine of NaN for a pair whose position is not valid."""
    vector = variant.table_vector
    first_pairs = [(chunk + i * variant.rotary_chunks) * vector for i in range(variant.vector // vector)]
    axes = [pin(_axis_of(variant, first + v)) for first in first_pairs for v in range(vector)]
    loaded = [pin(_select_axis(axes[0], positions))] if variant.chunk_has_one_axis else positions
    cos = T.alloc_local((variant.vector,), variant.table_dtype)
    sin = T.alloc_local((variant.vector,), variant.table_dtype)
    for axis, position in tuple(enumerate(loaded)):
        load_cos_sin(
            variant, (args.cos, args.sin), T.max(T.min(position, args.table_rows - 1), 0), chunk, cos, sin
        )
        is_valid = pin(_is_valid(args, position))
        for pair in tuple(range(variant.vector)):
            if axis == 0 or axes[pair] == axis:
                cos_regs[pair] = T.Select(is_valid, cos[pair], T.cast(not_a_number(), variant.table_dtype))
                sin_regs[pair] = sin[pair]


def _axis_of(variant: RotateVariant, pair: Expr) -> Expr:
    """Return which of a token's three positions a rotary pair goes by."""
    assert variant.sections is not None
    time, height, width = variant.sections
    if not variant.interleaved_sections:
        return T.cast(pair >= time, "int32") + T.cast(pair >= time + height, "int32")
    axis = pin(T.truncmod(pair, 3))
    return T.Select(pair < T.Select(axis == 1, 3 * height, 3 * width), axis, 0)


def _select_axis(axis: Expr, values: Sequence[Expr]) -> Expr:
    return T.Select(axis == 0, values[0], T.Select(axis == 1, values[1], values[2]))
