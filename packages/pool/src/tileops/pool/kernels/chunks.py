"""Where the chunks of packed sequences start. A thread walks all sequences to find one chunk's.

Its result is held to the tokens, so offsets that break their rules cause no access out of bounds.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import program
from tileops.tiles import T, ceil_div, macro, pin
from tileops.tiles.arguments import Int64, Pointer, flatten, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at

_THREADS = 128


class _Launch(NamedTuple):
    cu_seqlens: Pointer
    starts: Pointer
    sequences: Int64
    tokens: Int64
    chunks: Int64


def find_chunk_starts(cu_seqlens: Tensor, chunk_size: int, tokens: int, chunks: int) -> Tensor:
    """Return ``chunks + 1`` int64 offsets. Those after the last chunk are the end of the last sequence."""
    starts = cu_seqlens.new_empty(chunks + 1, dtype=torch.int64)
    launch = _Launch(cu_seqlens, starts, cu_seqlens.shape[0] - 1, tokens, chunks)
    chunk_starts(dtype_name(cu_seqlens.dtype), chunk_size).on(starts)(*flatten(launch))
    return starts


@program(EXPLICIT_PASSES, by_address=True)
def chunk_starts(dtype: str, chunk_size: int) -> Any:
    return prim_func(_Launch, partial(_kernel, dtype, chunk_size))


@macro
def _kernel(dtype: str, chunk_size: int, launch: _Launch) -> None:
    offsets = vectors_at(launch.cu_seqlens, 1, dtype)
    starts = vectors_at(launch.starts, 1, "int64")
    with T.Kernel(
        T.cast(launch.chunks // _THREADS + 1, "int32"), threads=_THREADS, name="chunk_starts"
    ) as cta:
        chunk = pin(T.cast(cta, "int64") * _THREADS + T.get_thread_binding())
        start = T.alloc_local((1,), "int64")
        ahead = T.alloc_local((1,), "int64")  # Of the current sequence's first chunk.
        start[0] = T.cast(offsets[launch.sequences, 0], "int64")
        ahead[0] = chunk
        for sequence in T.unroll(launch.sequences, unroll_factor=4):
            first = pin(T.cast(offsets[sequence, 0], "int64"))
            count = pin(ceil_div(offsets[sequence + 1, 0] - first, chunk_size))
            start[0] = T.Select(
                T.And(ahead[0] >= 0, ahead[0] < count), first + ahead[0] * chunk_size, start[0]
            )
            ahead[0] -= count
        if chunk <= launch.chunks:
            starts[chunk, 0] = T.max(T.min(start[0], launch.tokens), 0)
