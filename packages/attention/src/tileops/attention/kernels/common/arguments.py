"""The launch arguments that several schedules take, and how the host fills them in from a call's tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from tileops.attention.kernels.call_spec import Inputs
from tileops.tiles.arguments import Float32, Int32, Int64, Pointer
from tileops.tiles.maths import fast_divisor

VECTOR = 8
"""The 16-bit elements in a vector of 16 bytes."""


class Strides(NamedTuple):
    """The strides of a tensor of heads, in vectors. ``outer`` is that of a dense batch, or of pages."""

    outer: Int64
    token: Int64
    head: Int64


class MaskArguments(NamedTuple):
    """A mask or bias, whose keys are contiguous. Its strides are in elements."""

    data: Pointer = None
    batch_stride: Int64 = 0
    head_stride: Int64 = 0
    query_stride: Int64 = 0


class PageArguments(NamedTuple):
    """The block table of a paged cache, and the `fast_divisor` of its page size."""

    table: Pointer = None
    table_stride: Int64 = 0
    size_multiplier: Int64 = 0
    size_shift: Int32 = 0


class InputArguments(NamedTuple):
    """What both passes read of `Inputs`.

    Attributes:
        group: The query heads of each KV head.
        q_tokens, k_tokens: The length of the token axis: of a sequence, a packed batch, or a page.
    """

    q: Pointer
    k: Pointer
    v: Pointer
    q_strides: Strides
    k_strides: Strides
    v_strides: Strides
    mask: MaskArguments
    q_offsets: Pointer
    k_offsets: Pointer
    has_q_offsets: Int32
    batch: Int32
    kv_heads: Int32
    group: Int32
    q_tokens: Int32
    k_tokens: Int32
    window_left: Int32
    window_right: Int32
    scale: Float32
    softcap: Float32


class ForwardArguments(NamedTuple):
    """What every forward kernel reads and writes, in prefill and in decode."""

    inputs: InputArguments
    pages: PageArguments
    sinks: Pointer
    cache_scales: Pointer
    out: Pointer
    lse: Pointer


def strides_of(heads: Tensor) -> Strides:
    """Return the strides of a tensor of heads. An axis of one element gets 1, since TMA takes no 0."""
    sizes_and_strides = zip(heads.shape, heads.stride(), strict=True)
    *outer, token, head, _ = [stride // VECTOR if size > 1 else 1 for size, stride in sizes_and_strides]
    return Strides(outer[0] if outer else 0, token, head)


def batch_of(inputs: Inputs) -> int:
    """Return the number of sequences."""
    if inputs.k_offsets is None:
        return inputs.q.shape[0]
    if inputs.table is None:
        return inputs.k_offsets.shape[0] - 1
    return inputs.k_offsets.shape[0]


def _mask_arguments(mask: Tensor | None) -> MaskArguments:
    if mask is None:
        return MaskArguments()
    sizes_and_strides = zip(mask.shape[:3], mask.stride(), strict=False)
    return MaskArguments(mask, *[stride if size > 1 else 0 for size, stride in sizes_and_strides])


def input_arguments(inputs: Inputs) -> InputArguments:
    q_tokens, heads, _ = inputs.q.shape[-3:]
    k_tokens, kv_heads, _ = inputs.k.shape[-3:]
    return InputArguments(
        q=inputs.q,
        k=inputs.k,
        v=inputs.v,
        q_strides=strides_of(inputs.q),
        k_strides=strides_of(inputs.k),
        v_strides=strides_of(inputs.v),
        mask=_mask_arguments(inputs.mask),
        q_offsets=inputs.q_offsets,
        k_offsets=inputs.k_offsets,
        has_q_offsets=int(inputs.q_offsets is not None),
        batch=batch_of(inputs),
        kv_heads=kv_heads,
        group=heads // kv_heads,
        q_tokens=q_tokens,
        k_tokens=k_tokens,
        window_left=inputs.left,
        window_right=inputs.right,
        scale=inputs.scale,
        softcap=inputs.cap,
    )


def forward_arguments(inputs: Inputs) -> ForwardArguments:
    """Allocate the LSE and, unless it is given, the output, and return them among the arguments."""
    pages = PageArguments()
    if inputs.table is not None:
        _, multiplier, shift = fast_divisor(inputs.k.shape[-3])
        pages = PageArguments(inputs.table, inputs.table.shape[1], multiplier, shift)
    rows = inputs.q.shape[:-1]
    return ForwardArguments(
        inputs=input_arguments(inputs),
        pages=pages,
        sinks=inputs.sinks,
        cache_scales=inputs.cache_scales,
        out=inputs.q.new_empty(*rows, inputs.value_width) if inputs.out is None else inputs.out,
        lse=inputs.q.new_empty(rows, dtype=torch.float32),
    )
