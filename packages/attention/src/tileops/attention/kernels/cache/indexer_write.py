"""Quantizing the indexer's new keys into its paged cache. Half a warp takes a token, one vector a thread."""

from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.attention.kernels.call_spec import IndexerCacheWriteFwdInterface
from tileops.attention.kernels.common import fp8
from tileops.attention.kernels.common.arguments import VECTOR
from tileops.core import Kernel, program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, maths, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import FP8_MAX, MIN_AMAX
from tileops.tiles.reduce import MAX_OR_NAN, warp_reduce
from tileops.tiles.strided import Strided, View

_THREADS = 128
_LANES = 128 // VECTOR  # Of a token.


class IndexerWriteArguments(NamedTuple):
    k: Strided
    k_cache: Strided
    k_scale: Strided
    slots: Pointer
    tokens: Int32
    capacity: Int32
    page_size: Int32


class IndexerWriteKernel(Kernel, IndexerCacheWriteFwdInterface):
    """One program for all sizes."""

    general = True
    replayable = True

    def __init__(self, quantize_from: torch.dtype, slot_dtype: torch.dtype, arch: int) -> None:
        self.kernel = indexer_write(dtype_name(quantize_from), dtype_name(slot_dtype), pdl=arch >= 90)

    def forward(self, k: Tensor, k_cache: Tensor, k_scale: Tensor, slots: Tensor) -> None:
        if k.shape[0] == 0:
            return
        arguments = IndexerWriteArguments(
            k=Strided.of(k),
            k_cache=Strided.of(k_cache),
            k_scale=Strided.of(k_scale),
            slots=slots,
            tokens=k.shape[0],
            capacity=k_scale.numel(),
            page_size=k_scale.shape[1],
        )
        self.kernel.on(k)(*flatten(arguments))


@program(EXPLICIT_PASSES, by_address=True)
def indexer_write(dtype: str, slot_dtype: str, pdl: bool) -> Any:
    def body(args: IndexerWriteArguments) -> None:
        k = _as_words(args.k, 2, 4)
        k_cache = _as_words(args.k_cache, 3, 2)
        slots = vectors_at(args.slots, 1, slot_dtype)
        _kernel(args, k, k_cache, args.k_scale.elements("float32", 2), slots, dtype, pdl)

    return prim_func(IndexerWriteArguments, body)


def _as_words(tensor: Strided, rank: int, words: int) -> View:
    """Return the view of a tensor whose vectors of eight values take that many words."""
    strides = [T.truncdiv(stride, VECTOR) for stride in tensor[1:rank]]
    return View(vectors_at(tensor.address, words, "uint32"), (*strides, 1))


def _amax(words: Buffer, dtype: str) -> Expr:
    """Return the largest magnitude of eight values. Magnitudes compare as their bits do, NaN above all."""
    magnitudes = [words[i] >> shift & T.uint32(0x7FFF) for i in range(4) for shift in (0, 16)]
    return maths.upcast(T.reinterpret(pin(T.cast(reduce(T.max, magnitudes), "uint16")), dtype))


@macro
def _kernel(
    args: IndexerWriteArguments, k: View, k_cache: View, k_scale: View, slots: Buffer, dtype: str, pdl: bool
) -> None:
    ctas = ceil_div(args.tokens, _THREADS // _LANES)
    with T.Kernel(ctas, threads=_THREADS, name="indexer_write", prelude=fp8.prelude(True)) as cta:
        vector = T.get_thread_binding() % _LANES
        token = pin(cta * (_THREADS // _LANES) + T.get_thread_binding() // _LANES)
        words = T.alloc_local((4,), "uint32")
        wait_for_previous(pdl)

        # Threads past the last token repeat it and store nothing, so that all of them reach each shuffle.
        slot = pin(T.cast(slots[T.min(token, args.tokens - 1), 0], "int64"))
        k.load((T.min(token, args.tokens - 1), vector), words)
        amax = warp_reduce(_amax(words, dtype), MAX_OR_NAN, _LANES)
        scale = pin(maths.larger(amax, T.float32(MIN_AMAX)) * T.float32(1 / FP8_MAX))
        for i in (0, 1):
            words[i] = fp8.quantize(dtype, words[2 * i], words[2 * i + 1], scale)
        if T.And(token < args.tokens, T.And(slot >= 0, slot < T.cast(args.capacity, "int64"))):
            page = pin(T.truncdiv(T.cast(slot, "int32"), args.page_size))
            in_page = pin(T.cast(slot, "int32") - page * args.page_size)
            k_cache.store((page, in_page, vector), words)
            if vector == 0:
                k_scale.vectors[k_scale.offset((page, in_page)), 0] = scale
