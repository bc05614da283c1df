"""Copies into the layout that the GEMMs read: channels last, each group's padded with zeros to 16 bytes.

A thread gathers one vector of channels, for a run of four pixels where those are adjacent and aligned, and
else for one. A warp takes 16 runs by two vectors, so that it reads and writes whole 32-byte sectors without
shared memory.
"""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.convolution.kernels.common.geometry import unravel
from tileops.core import program
from tileops.tiles import Expr, T, ceil_div, macro, pin, round_up
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.host import VECTOR_BYTES, check_count, dense, dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import Divisor
from tileops.tiles.strided import Strided, View

_RUN = 4
_RUNS = 16  # Of half a warp.
_THREADS = 256


class _Arguments(NamedTuple):
    """All images have ``runs`` of ``run`` pixels."""

    source: Strided
    packed: Pointer
    channels: Int32
    run: Int32
    runs: Int32
    image_runs: Divisor
    groups: Divisor
    vectors: Divisor
    ctas: Int32


def vector_of(dtype: torch.dtype) -> int:
    """Return how many elements the widest access has."""
    return VECTOR_BYTES // dtype.itemsize


def pack_image(image: Tensor, groups: int) -> Tensor:
    """Return an image as a contiguous ``[B, D, H, W, groups * padded]``: a view, if it already lies so."""
    batch, channels, *sizes = image.shape
    if channels // groups % vector_of(image.dtype) == 0 and image.stride(1) == 1:
        return image.permute(0, 2, 3, 4, 1)
    packed = pack(image.view(batch, groups, channels // groups, prod(sizes)))
    return packed.view(batch, *sizes, groups * packed.shape[3])


def pack_weight(weight: Tensor, groups: int, transposed: bool) -> Tensor:
    """Return a weight as ``[groups, target channels, taps, padded source channels]``, with aligned rows."""
    outputs = weight.shape[0] // groups
    inputs = weight.shape[1]
    taps = prod(weight.shape[2:])
    last = weight.permute(0, 2, 3, 4, 1)
    if not last.is_contiguous() or last.data_ptr() % VECTOR_BYTES:
        if transposed:
            return pack(dense(weight).view(groups, 1, outputs, -1)).view(groups, inputs, taps, -1)
        return pack(dense(weight).view(-1, 1, inputs, taps)).view(groups, outputs, taps, -1)
    if transposed:
        return pack(last.view(groups, 1, outputs, -1)).view(groups, taps, inputs, -1).transpose(1, 2)
    if inputs % vector_of(weight.dtype):
        last = pack(last.view(1, 1, -1, inputs).mT)
    return last.view(groups, outputs, taps, -1)


def pack(source: Tensor) -> Tensor:
    """Copy a strided ``[images, groups, channels, pixels]`` to ``[images, pixels, groups, padded]``."""
    images, groups, channels, pixels = source.shape
    vector = vector_of(source.dtype)
    vectors = ceil_div(channels, vector)
    run = _RUN if _has_runs(source) else 1
    half_warps = ceil_div(images * (pixels // run), _RUNS) * groups * vectors
    check_count("a convolution's operand", "blocks of 256 bytes with its padding", half_warps)
    packed = source.new_empty(images, pixels, groups, round_up(channels, vector))
    arguments = _Arguments(
        Strided.of(source),
        packed,
        channels,
        run,
        runs=images * (pixels // run),
        image_runs=Divisor.of(pixels // run),
        groups=Divisor.of(groups),
        vectors=Divisor.of(vectors),
        ctas=ceil_div(half_warps, _THREADS // _RUNS),
    )
    conv_pack(dtype_name(source.dtype), vector).on(source)(*flatten(arguments))
    return packed


def _has_runs(source: Tensor) -> bool:
    return source.is_contiguous() and source.shape[3] % _RUN == 0 and source.data_ptr() % VECTOR_BYTES == 0


@program(EXPLICIT_PASSES, by_address=True)
def conv_pack(dtype: str, vector: int) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(args, dtype, vector))


@macro
def _schedule(args: _Arguments, dtype: str, vector: int) -> None:
    elements = args.source.elements(dtype, 4)
    in_runs = T.view(elements.vectors, (elements.vectors.shape[0] // _RUN, _RUN))
    runs = View(in_runs, (*[stride // _RUN for stride in elements.strides[:3]], 1))
    packed = View(
        vectors_at(args.packed, vector, dtype),
        (args.groups.value * args.vectors.value, args.vectors.value, 1),
    )
    with T.Kernel(args.ctas, threads=_THREADS, name="conv_pack") as cta:
        if args.run == 1:
            _copy_run(args, elements, packed, cta)
        else:
            _copy_run(args, runs, packed, cta)


@macro
def _copy_run(args: _Arguments, source: View, packed: View, cta: Expr) -> None:
    run = int(source.vectors.shape[1])
    vector = int(packed.vectors.shape[1])
    dtype = str(packed.vectors.dtype)
    by_channel = T.alloc_local((vector * run,), dtype)
    values = T.alloc_local((vector,), dtype)
    thread = T.get_thread_binding()
    block, group, at = unravel(cta * (_THREADS // _RUNS) + thread // _RUNS, (args.groups, args.vectors))
    number = pin(block * _RUNS + thread % _RUNS)
    image, in_image = unravel(T.min(number, args.runs - 1), (args.image_runs,))

    # Issue every load. Channels past the last repeat it, and are replaced by zeros.
    for i in T.unroll(vector):
        channel = pin(T.min(at * vector + i, args.channels - 1))
        source.load((image, group, channel, in_image), by_channel, i * run)
    for pixel in T.unroll(run):
        for i in T.unroll(vector):
            element = by_channel[i * run + pixel]
            values[i] = T.Select(at * vector + i < args.channels, element, T.cast(0, dtype))
        if number < args.runs:
            packed.store((number * run + pixel, group, at), values)
