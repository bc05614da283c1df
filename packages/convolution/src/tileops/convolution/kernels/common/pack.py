"""Copies into the layout that the GEMMs read: channels last, each group's padded with zeros to 16 bytes.

A thread gathers one vector of channels. A warp takes 16 pixels by two vectors, so that it reads and writes
whole 32-byte sectors without shared memory.
"""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.convolution.kernels.common.geometry import unravel
from tileops.core import program
from tileops.tiles import T, ceil_div, macro, pin, round_up
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.host import VECTOR_BYTES, check_count, dense, dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import Divisor
from tileops.tiles.strided import Strided, View

_PIXELS = 16
_THREADS = 256


class _Arguments(NamedTuple):
    source: Strided
    packed: Pointer
    channels: Int32
    pixels: Int32
    image_pixels: Divisor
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
    half_warps = ceil_div(images * pixels, _PIXELS) * groups * vectors
    check_count("a convolution's operand", "blocks of 256 bytes with its padding", half_warps)
    packed = source.new_empty(images, pixels, groups, round_up(channels, vector))
    arguments = _Arguments(
        Strided.of(source),
        packed,
        channels,
        pixels=images * pixels,
        image_pixels=Divisor.of(pixels),
        groups=Divisor.of(groups),
        vectors=Divisor.of(vectors),
        ctas=ceil_div(half_warps, _THREADS // _PIXELS),
    )
    conv_pack(dtype_name(source.dtype), vector).on(source)(*flatten(arguments))
    return packed


@program(EXPLICIT_PASSES, by_address=True)
def conv_pack(dtype: str, vector: int) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(args, dtype, vector))


@macro
def _schedule(args: _Arguments, dtype: str, vector: int) -> None:
    source = args.source.elements(dtype, 4)
    packed = View(
        vectors_at(args.packed, vector, dtype),
        (args.groups.value * args.vectors.value, args.vectors.value, 1),
    )
    with T.Kernel(args.ctas, threads=_THREADS, name="conv_pack") as cta:
        values = T.alloc_local((vector,), dtype)
        thread = T.get_thread_binding()
        block, group, at = unravel(
            cta * (_THREADS // _PIXELS) + thread // _PIXELS, (args.groups, args.vectors)
        )
        pixel = pin(block * _PIXELS + thread % _PIXELS)
        image, in_image = unravel(pixel, (args.image_pixels,))
        if pixel < args.pixels:
            for i in T.unroll(vector):
                channel = at * vector + i
                values[i] = T.if_then_else(
                    channel < args.channels, source[image, group, channel, in_image], T.cast(0, dtype)
                )
            packed.store((pixel, group, at), values)
