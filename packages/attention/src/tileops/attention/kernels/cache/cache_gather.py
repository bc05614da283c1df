"""Gathering sequences from a paged cache into a packed tensor.

A warp takes a token. It finds the token's sequence by a search of the offsets, 32 at a time, and copies the
token's vectors with several loads in flight.
"""

from typing import Any, NamedTuple

from torch import Tensor

from tileops.attention.kernels.call_spec import CacheGatherFwdInterface
from tileops.attention.kernels.common.arguments import VECTOR, Strides, strides_of
from tileops.attention.kernels.common.problem import HeadTensor, head_vectors
from tileops.attention.kernels.common.sequences import sequence_of_token
from tileops.core import Kernel, program
from tileops.tiles import Buffer, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Int64, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import fast_divide, fast_divisor
from tileops.tiles.warp import WARP_SIZE, lane_id

_WARPS = 4
_LOADS_IN_FLIGHT = 4


class CacheGatherArguments(NamedTuple):
    """``vectors`` are those of one head, and come with their `fast_divisor`."""

    cache: Pointer
    cache_strides: Strides
    table: Pointer
    table_stride: Int64
    offsets: Pointer
    out: Pointer
    batch: Int32
    tokens: Int32
    heads: Int32
    page_size: Int32
    vectors: Int32
    vectors_multiplier: Int64
    vectors_shift: Int32


class CacheGatherKernel(Kernel, CacheGatherFwdInterface):
    """One program for all sizes."""

    general = True
    replayable = True

    def __init__(self, arch: int) -> None:
        self.kernel = cache_gather(pdl=arch >= 90)

    def forward(self, cache: Tensor, table: Tensor, offsets: Tensor, out: Tensor) -> None:
        if out.numel() == 0:
            return
        _, page_size, heads, width = cache.shape
        vectors, multiplier, shift = fast_divisor(width // VECTOR)
        arguments = CacheGatherArguments(
            cache=cache,
            cache_strides=strides_of(cache),
            table=table,
            table_stride=table.shape[1],
            offsets=offsets,
            out=out,
            batch=table.shape[0],
            tokens=out.shape[0],
            heads=heads,
            page_size=page_size,
            vectors=vectors,
            vectors_multiplier=multiplier,
            vectors_shift=shift,
        )
        self.kernel.on(out)(*flatten(arguments))


@program(EXPLICIT_PASSES, by_address=True)
def cache_gather(pdl: bool) -> Any:
    def body(args: CacheGatherArguments) -> None:
        cache = HeadTensor(head_vectors(args.cache), args.cache_strides, 0, args.page_size, args.heads)
        table = vectors_at(args.table, 1, "int32")
        _kernel(args, cache, table, vectors_at(args.offsets, 1, "int32"), head_vectors(args.out), pdl)

    return prim_func(CacheGatherArguments, body)


@macro
def _kernel(
    args: CacheGatherArguments, cache: HeadTensor, table: Buffer, offsets: Buffer, out: Buffer, pdl: bool
) -> None:
    with T.Kernel(
        ceil_div(args.tokens, _WARPS), threads=_WARPS * WARP_SIZE, name="cache_gather"
    ) as cta_index:
        words = T.alloc_local((_LOADS_IN_FLIGHT, 4), "uint32")
        start = T.alloc_local((1,), "int64")
        token = pin(cta_index * _WARPS + T.get_thread_binding() // WARP_SIZE)
        row_vectors = pin(args.heads * args.vectors)
        wait_for_previous(pdl)

        # Find the token in the cache, unless it lies past the last sequence.
        sequence = sequence_of_token(offsets, args.batch, token)
        in_sequence = pin(T.And(sequence < args.batch, token < args.tokens))
        start[0] = 0
        if in_sequence:
            position = pin(token - offsets[sequence, 0])
            column = pin(T.truncdiv(position, args.page_size))
            page = pin(table[T.cast(sequence, "int64") * args.table_stride + T.cast(column, "int64"), 0])
            start[0] = cache.index(page, position - column * args.page_size, 0)

        # Copy it.
        for iteration in T.unroll(ceil_div(row_vectors, _LOADS_IN_FLIGHT * WARP_SIZE), unroll_factor=1):
            first = pin(iteration * _LOADS_IN_FLIGHT * WARP_SIZE + lane_id())
            for j in T.unroll(_LOADS_IN_FLIGHT):
                index = pin(first + j * WARP_SIZE)
                head = fast_divide(index, (args.vectors, args.vectors_multiplier, args.vectors_shift))
                in_head = T.cast(index - head * args.vectors, "int64")
                source = pin(start[0] + T.cast(head, "int64") * cache.strides.head + in_head)
                for i in T.unroll(4):
                    words[j, i] = T.uint32(0)
                if T.And(in_sequence, index < row_vectors):
                    for i in T.vectorized(4):
                        words[j, i] = cache.vectors[source, i]
            for j in T.unroll(_LOADS_IN_FLIGHT):
                index = pin(first + j * WARP_SIZE)
                target = pin(T.cast(token, "int64") * T.cast(row_vectors, "int64") + T.cast(index, "int64"))
                if T.And(token < args.tokens, index < row_vectors):
                    for i in T.vectorized(4):
                        out[target, i] = words[j, i]
