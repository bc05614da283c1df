"""Writing new keys and values into a paged cache. A CTA takes a token, and a thread one vector at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.attention.kernels.call_spec import FP8CacheWriteFwdInterface
from tileops.attention.kernels.common import fp8
from tileops.attention.kernels.common.arguments import VECTOR, Strides, strides_of
from tileops.attention.kernels.common.problem import HeadTensor
from tileops.core import Kernel, program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous

_THREADS = 256


class CopyArguments(NamedTuple):
    """The new keys or values, their cache, and the vectors in one of their heads."""

    new: Pointer
    new_strides: Strides
    cache: Pointer
    cache_strides: Strides
    vectors: Int32


class CacheWriteArguments(NamedTuple):
    k: CopyArguments
    v: CopyArguments
    slots: Pointer
    scales: Pointer
    tokens: Int32
    heads: Int32
    pages: Int32
    page_size: Int32


class CacheWriteKernel(Kernel, FP8CacheWriteFwdInterface):
    """One program for all sizes."""

    general = True
    replayable = True

    def __init__(
        self, slot_dtype: torch.dtype, quantize_from: torch.dtype | None, one_scale: bool, arch: int
    ) -> None:
        source_dtype = None if quantize_from is None else dtype_name(quantize_from)
        self.kernel = cache_write(dtype_name(slot_dtype), source_dtype, pdl=arch >= 90, one_scale=one_scale)

    def forward(
        self,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        scales: Tensor | None = None,
    ) -> None:
        if slots.numel() == 0:
            return
        pages, page_size, heads, _ = k_cache.shape
        arguments = CacheWriteArguments(
            k=CopyArguments(k, strides_of(k), k_cache, strides_of(k_cache), k.shape[-1] // VECTOR),
            v=CopyArguments(v, strides_of(v), v_cache, strides_of(v_cache), v.shape[-1] // VECTOR),
            slots=slots,
            scales=scales,
            tokens=slots.numel(),
            heads=heads,
            pages=pages,
            page_size=page_size,
        )
        self.kernel.on(k)(*flatten(arguments))


@program(EXPLICIT_PASSES, by_address=True)
def cache_write(slot_dtype: str, quantize_from: str | None, pdl: bool, one_scale: bool) -> Any:
    cache_words = 4 if quantize_from is None else 2  # The words that eight values take in the cache.

    def body(args: CacheWriteArguments) -> None:
        def tensor(address: Expr, strides: Strides, words: int) -> HeadTensor:
            return HeadTensor(vectors_at(address, words, "uint32"), strides, 0, args.tokens, args.heads)

        sources = [tensor(one.new, one.new_strides, 4) for one in (args.k, args.v)]
        caches = [tensor(one.cache, one.cache_strides, cache_words) for one in (args.k, args.v)]
        slots = vectors_at(args.slots, 1, slot_dtype)
        scales = vectors_at(args.scales, 1, "float32")
        _kernel(args, sources, caches, slots, scales, quantize_from, pdl, one_scale)

    return prim_func(CacheWriteArguments, body)


@macro
def _kernel(
    args: CacheWriteArguments,
    sources: list[HeadTensor],
    caches: list[HeadTensor],
    slots: Buffer,
    scales: Buffer,
    quantize_from: str | None,
    pdl: bool,
    one_scale: bool,
) -> None:
    """The vectors of a token are numbered head by head, in each the key's and then the value's."""
    prelude = fp8.prelude(quantize_from is not None)
    with T.Kernel(args.tokens, threads=_THREADS, name="cache_write", prelude=prelude) as token:
        thread = T.get_thread_binding()
        head_vectors = args.k.vectors + args.v.vectors
        words = T.alloc_local((4,), "uint32")
        wait_for_previous(pdl)
        slot = pin(T.cast(slots[token, 0], "int64"))
        for iteration in T.unroll(ceil_div(args.heads * head_vectors - thread, _THREADS), unroll_factor=1):
            head = pin(T.truncdiv(iteration * _THREADS + thread, head_vectors))
            index = pin(iteration * _THREADS + thread - head * head_vectors)
            for is_value, is_own in ((0, index < args.k.vectors), (1, index >= args.k.vectors)):
                source = sources[is_value]
                cache = caches[is_value]
                vector = T.cast(index - is_value * args.k.vectors, "int64")
                if is_own:
                    # The load does not depend on the slot, so the two loads overlap.
                    start = source.index(0, token, head)
                    for i in T.vectorized(4):
                        words[i] = source.vectors[start + vector, i]
                    if T.And(slot >= 0, slot < T.cast(args.pages, "int64") * T.cast(args.page_size, "int64")):
                        page = pin(T.truncdiv(T.cast(slot, "int32"), args.page_size))
                        target = cache.index(page, T.cast(slot, "int32") - page * args.page_size, head)
                        if quantize_from is not None:
                            _quantize(quantize_from, words, scales, 0 if one_scale else is_value)
                        for i in T.vectorized(cache.vectors.shape[1]):
                            cache.vectors[target + vector, i] = words[i]


@macro
def _quantize(dtype: str, words: Buffer, scales: Buffer, which: int) -> None:
    """Turn four words of 16-bit values into two of FP8, in place."""
    for i in (0, 1):
        words[i] = fp8.quantize(dtype, words[2 * i], words[2 * i + 1], scales[which, 0])
