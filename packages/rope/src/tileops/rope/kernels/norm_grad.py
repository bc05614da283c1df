"""The gradients of the norm and the rotation of each head, in one read of the heads and one write.

Lanes hold a head as in `rotate`, and recompute its norm. CTAs are persistent: each goes over its share of the
heads of q and then of k, while a thread accumulates its columns of the weight's gradient in registers. A
second launch adds up the CTAs' partial sums in a fixed order, so the result is deterministic.
"""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.core.common_programs import column_sum
from tileops.rope.kernels.call_spec import NormRotateBwdInterface, RotateCall
from tileops.rope.kernels.chunks import (
    RotateVariant,
    chunk_vectors,
    load_chunk,
    load_cos_sin,
    rotate_pairs,
    variant_of,
)
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Float32, Int32, Int64, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import WideDivisor, fast_divide, upcast
from tileops.tiles.reduce import SUM, warp_reduce_array

_THREADS = 256
_CTAS_PER_SM = 2


class _Strided(NamedTuple):
    """A tensor of heads. Its strides are in vectors."""

    data: Pointer
    batch_stride: Int64
    token_stride: Int64
    head_stride: Int64


class _Heads(NamedTuple):
    """The queries, or the keys. ``count`` is of the heads of all tokens."""

    grad_out: _Strided
    x: _Strided
    weight: Pointer
    grad_x: Pointer
    partials: Pointer
    count: Int64
    heads: WideDivisor


class _Arguments(NamedTuple):
    """In the schedule, each address has become a buffer of vectors."""

    q: _Heads
    k: _Heads
    cos: Pointer
    sin: Pointer
    positions: Pointer
    table_rows: Int64
    seq_len: WideDivisor
    eps: Float32
    ctas: Int32


class NormGradKernel(Kernel, NormRotateBwdInterface):
    """The kernel for any head size and rotary dimension."""

    replayable = True

    def __init__(self, variant: RotateVariant, eps: float, sm_count: int) -> None:
        self.kernel = norm_grad(variant)
        self._sum = column_sum(str(variant.weight_dtype), variant.overlap)
        self._variant = variant
        self._eps = eps
        self._most_ctas = _CTAS_PER_SM * sm_count

    @classmethod
    def variant_for(cls, call: RotateCall) -> RotateVariant:
        return variant_of(call)

    def forward(
        self,
        grads: tuple[Tensor, Tensor],
        inputs: tuple[Tensor, Tensor],
        weights: tuple[Tensor, Tensor],
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        *_, seq_len, _, width = inputs[0].shape
        most = max(prod(x.shape[:-1]) for x in inputs)
        ctas = max(min(ceil_div(most, _THREADS // self._variant.lanes), self._most_ctas), 1)
        q, k = (
            _Heads(
                grad_out=self._strided(grad),
                x=self._strided(x),
                weight=weight,
                grad_x=x.new_empty(x.shape),
                partials=x.new_empty((ctas, width), dtype=torch.float32),
                count=prod(x.shape[:-1]),
                heads=_divisor(x.shape[-2]),
            )
            for grad, x, weight in zip(grads, inputs, weights, strict=True)
        )
        arguments = _Arguments(q, k, cos, sin, positions, len(cos), _divisor(seq_len), self._eps, ctas)
        self.kernel.on(cos)(*flatten(arguments))
        of_q, of_k = (weight.new_empty(width) for weight in weights)
        self._sum.on(cos)(q.partials, of_q, k.partials, of_k, 2, ctas, width)
        return q.grad_x, k.grad_x, of_q, of_k

    def _strided(self, heads: Tensor) -> _Strided:
        strides = heads.view(prod(heads.shape[:-3]), *heads.shape[-3:]).stride()[:3]
        return _Strided(heads, *[stride // self._variant.vector for stride in strides])


def _divisor(count: int) -> WideDivisor:
    return WideDivisor.of(max(count, 1))


@program(EXPLICIT_PASSES, by_address=True)
def norm_grad(variant: RotateVariant) -> Any:
    def with_buffers(side: _Heads) -> _Heads:
        grad_out, x = (
            one._replace(data=vectors_at(one.data, variant.vector, variant.dtype)) for one in side[:2]
        )
        return side._replace(
            grad_out=grad_out,
            x=x,
            weight=vectors_at(side.weight, variant.vector, str(variant.weight_dtype)),
            grad_x=vectors_at(side.grad_x, variant.vector, variant.dtype),
            partials=vectors_at(side.partials, variant.vector, "float32"),
        )

    def body(args: _Arguments) -> None:
        cos, sin = (
            vectors_at(one, variant.table_vector, variant.table_dtype) for one in (args.cos, args.sin)
        )
        positions = vectors_at(args.positions, 1, variant.position_dtype or "int64")
        _schedule(
            variant, _Arguments(with_buffers(args.q), with_buffers(args.k), cos, sin, positions, *args[5:])
        )

    return prim_func(_Arguments, body)


@macro
def _schedule(variant: RotateVariant, args: _Arguments) -> None:
    with T.Kernel(args.ctas, threads=_THREADS, name="norm_grad") as cta:
        T.annotate_min_blocks_per_sm(_CTAS_PER_SM)
        sums = T.alloc_shared((2 * variant.vector, _THREADS), "float32")
        wait_for_previous(variant.overlap)
        for side in (args.q, args.k):
            _store_partials(variant, side, _over_heads(variant, args, side, cta), sums, cta)


@dataclass(frozen=True)
class _Head:
    """Where a head starts in ``grad_out`` and in ``x``, and its token's position."""

    grad_offset: Expr
    x_offset: Expr
    position: Expr


def _locate(variant: RotateVariant, args: _Arguments, side: _Heads, index: Expr) -> _Head:
    token = T.cast(fast_divide(T.cast(index, variant.index_type), side.heads), "int64")
    sequence = T.cast(fast_divide(T.cast(token, variant.index_type), args.seq_len), "int64")
    head = pin(index - token * side.heads.value)
    own = pin(token - sequence * args.seq_len.value)
    grad_offset, x_offset = (
        pin(sequence * one.batch_stride + own * one.token_stride + head * one.head_stride)
        for one in (side.grad_out, side.x)
    )
    if variant.position_dtype is not None:
        own = pin(T.cast(args.positions[token, 0], "int64"))
    return _Head(grad_offset, x_offset, own)


@macro
def _over_heads(variant: RotateVariant, args: _Arguments, side: _Heads, cta: Expr) -> Buffer:
    """Store the gradients of this CTA's heads, and return this thread's sums for that of the weight.

    With ``g`` the gradient rotated back and times the weight, a head's is ``(g - x_hat * mean(g * x_hat)) *
    rstd``.
    """
    vector, lanes = variant.vector, variant.lanes
    iterations = ceil_div(variant.chunks, lanes)
    lane = T.get_thread_binding() % lanes
    x, result = [T.alloc_local((2, vector), variant.dtype) for _ in range(2)]
    weight = T.alloc_local((2, vector), variant.weight_dtype)
    grad = T.alloc_local((2, vector), "float32")
    moments = T.alloc_local((2,), "float32")  # The sums of x * x, and of x * g.
    grad_weight = T.alloc_local((iterations, 2, vector), "float32")
    T.clear(grad_weight)

    at_once = _THREADS // lanes
    first = pin(T.cast(cta, "int64") * at_once)
    stride = pin(T.cast(args.ctas, "int64") * at_once)
    for step in T.serial(pin(T.cast(T.ceildiv(side.count - first, stride), "int32"))):
        # Threads past the last head repeat it and keep nothing, so that all lanes take part in the shuffles.
        index = pin(first + step * stride + T.get_thread_binding() // lanes)
        head = _locate(variant, args, side, pin(T.min(index, side.count - 1)))

        # First pass: the moments. A head that takes several iterations is then read again.
        T.clear(moments)
        for iteration in T.serial(iterations):
            chunk = iteration * lanes + lane
            _load(variant, args, side, head, chunk, x, weight, grad)
            for i in tuple(range(2)):
                if 2 * chunk + i < variant.head_vectors:
                    for v in T.unroll(vector):
                        moments[0] += upcast(x[i, v]) * upcast(x[i, v])
                        moments[1] += upcast(x[i, v]) * (grad[i, v] * upcast(weight[i, v]))
        warp_reduce_array(moments, SUM, lanes)
        rstd = pin(T.rsqrt(moments[0] * (1 / variant.head_dim) + args.eps))
        projection = pin(moments[1] * rstd * (1 / variant.head_dim))

        # Second pass: the gradients.
        for iteration in T.serial(iterations):
            chunk = iteration * lanes + lane
            if iterations > 1:
                _load(variant, args, side, head, chunk, x, weight, grad)
            for i, at in tuple(enumerate(chunk_vectors(variant, chunk))):
                if index < side.count and 2 * chunk + i < variant.head_vectors:
                    for v in T.unroll(vector):
                        x_hat = upcast(x[i, v]) * rstd
                        grad_weight[iteration, i, v] += grad[i, v] * x_hat
                        of_x = (grad[i, v] * upcast(weight[i, v]) - x_hat * projection) * rstd
                        result[i, v] = T.cast(of_x, variant.dtype)
                    for v in T.vectorized(vector):
                        side.grad_x[index * variant.head_vectors + at, v] = result[i, v]
    return grad_weight


@macro
def _load(
    variant: RotateVariant,
    args: _Arguments,
    side: _Heads,
    head: _Head,
    chunk: Expr,
    x: Buffer,
    weight: Buffer,
    grad: Buffer,
) -> None:
    """Load a chunk of a head, of the weight, and of the output's gradient, which is rotated back."""
    vector = variant.vector
    vectors = chunk_vectors(variant, chunk)
    given = T.alloc_local((2, vector), variant.dtype)
    cos, sin = [T.alloc_local((vector,), variant.table_dtype) for _ in range(2)]
    load_chunk(side.x.data, head.x_offset, vectors, x)
    load_chunk(side.grad_out.data, head.grad_offset, vectors, given)
    load_chunk(side.weight, 0, vectors, weight)
    row = pin(T.max(T.min(head.position, args.table_rows - 1), 0))
    if chunk < variant.rotary_chunks:
        load_cos_sin(variant, (args.cos, args.sin), row, chunk, cos, sin)
    for i in tuple(range(2)):
        for v in T.unroll(vector):
            grad[i, v] = upcast(given[i, v])
    if chunk < variant.rotary_chunks:
        rotate_pairs(variant, grad, cos, sin, row == head.position)


@macro
def _store_partials(
    variant: RotateVariant, side: _Heads, grad_weight: Buffer, sums: Buffer, cta: Expr
) -> None:
    """Add up the sums of the threads that have the same columns, into this CTA's row of the workspace."""
    vector, lanes = variant.vector, variant.lanes
    thread = T.get_thread_binding()
    total = T.alloc_local((1,), "float32")
    for iteration in T.serial(grad_weight.shape[0]):
        for i in T.unroll(2 * vector):
            sums[i, thread] = grad_weight[iteration, i // vector, i % vector]
        T.sync_threads()  # Wait for every thread's sums.
        chunk = iteration * lanes + thread % lanes
        vectors = chunk_vectors(variant, chunk)
        for step in T.unroll(ceil_div(2 * vector * lanes, _THREADS)):
            i = pin((step * _THREADS + thread) // lanes)
            if i < 2 * vector and 2 * chunk + i // vector < variant.head_vectors:
                total[0] = 0
                for other in T.serial(_THREADS // lanes):
                    total[0] += sums[i, other * lanes + thread % lanes]
                at = T.cast(cta, "int64") * variant.head_vectors + T.Select(i < vector, *vectors)
                side.partials[at, i % vector] = total[0]
        T.sync_threads()  # Wait until they have been read.
