"""The gradient of the activation between an expert's two GEMMs, in float32.

A warp takes a row, since the gradient of the row's scale is a sum over it. Its lanes stride over the vectors.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.moe.kernels.activation import (
    VECTOR,
    ActivationKernel,
    ActivationVariant,
    apply_activation,
    backpropagate_activation,
    projections,
)
from tileops.moe.kernels.call_spec import ActivationBwdInterface, ActivationCall
from tileops.tiles import T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import upcast
from tileops.tiles.reduce import SUM, WARP_SIZE, warp_reduce
from tileops.tiles.warp import lane_id, warp_id

_WARPS = 4


class _Arguments(NamedTuple):
    grad_y: Pointer
    rows: Pointer
    scales: Pointer
    grad_rows: Pointer
    grad_scales: Pointer
    row_count: Int32
    row_vectors: Int32


class ActivationGradKernel(Kernel, ActivationBwdInterface):
    """The schedule for every activation and width."""

    replayable = True

    def __init__(self, variant: ActivationVariant) -> None:
        self.kernel = activation_grad(variant)

    @classmethod
    def variant_for(cls, call: ActivationCall) -> ActivationVariant:
        return ActivationKernel.variant_for(call)

    def forward(self, grad_y: Tensor, rows: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
        count, width = grad_y.shape
        grad_rows = rows.new_empty(rows.shape)
        grad_scales = None if scales is None else rows.new_empty(count, 1, dtype=torch.float32)
        self.kernel.on(rows)(grad_y, rows, scales, grad_rows, grad_scales, count, width // VECTOR)
        return grad_rows, grad_scales


@program(EXPLICIT_PASSES, by_address=True)
def activation_grad(variant: ActivationVariant) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(variant, args))


@macro
def _schedule(variant: ActivationVariant, args: _Arguments) -> None:
    count = projections(variant.activation)
    parts = tuple(range(count))
    grad_y = vectors_at(args.grad_y, VECTOR, variant.dtype)
    rows = vectors_at(args.rows, VECTOR, variant.dtype)
    grad_rows = vectors_at(args.grad_rows, VECTOR, variant.dtype)
    scales = vectors_at(args.scales, 1, "float32")
    grad_scales = vectors_at(args.grad_scales, 1, "float32")
    with T.Kernel(
        ceil_div(args.row_count, _WARPS), threads=_WARPS * WARP_SIZE, name="moe_activation_grad"
    ) as cta:
        grads = T.alloc_local((VECTOR,), variant.dtype)
        loaded = T.alloc_local((count * VECTOR,), variant.dtype)
        results = T.alloc_local((count * VECTOR,), variant.dtype)
        grad_scale = T.alloc_local((1,), "float32")

        # Prologue. Past the end, a warp takes the last row again.
        row_vectors = T.cast(args.row_vectors, "int64")
        row = pin(T.cast(T.min(cta * _WARPS + warp_id(), args.row_count - 1), "int64"))
        grad_scale[0] = 0
        wait_for_previous(variant.pdl)
        scale = pin(scales[row, 0]) if variant.scaled else 1
        input_scale, output_scale = (1, scale) if variant.scales_output else (scale, 1)

        for step in T.unroll(ceil_div(args.row_vectors - lane_id(), WARP_SIZE), unroll_factor=1):
            index = pin(row * row_vectors + step * WARP_SIZE + lane_id())
            sources = [pin(variant.source_vector(index, row, row_vectors, part)) for part in parts]
            for v in T.vectorized(VECTOR):
                grads[v] = grad_y[index, v]
            for part in parts:
                for v in T.vectorized(VECTOR):
                    loaded[part * VECTOR + v] = rows[sources[part], v]
            for i in tuple(range(VECTOR)):
                places = variant.places(i)
                values = [pin(upcast(loaded[place]) * input_scale) for place in places]
                grad = pin(upcast(grads[i]) * output_scale)
                found = backpropagate_activation(variant.activation, values, grad)
                for part in parts:
                    results[places[part]] = T.cast(found[part] * input_scale, variant.dtype)
                    if variant.scaled and not variant.scales_output:
                        grad_scale[0] += found[part] * upcast(loaded[places[part]])
                if variant.scales_output:
                    grad_scale[0] += upcast(grads[i]) * apply_activation(variant.activation, values)
            for part in parts:
                for v in T.vectorized(VECTOR):
                    grad_rows[sources[part], v] = results[part * VECTOR + v]

        if variant.scaled:
            total = warp_reduce(grad_scale[0], SUM)
            if lane_id() == 0:
                grad_scales[row, 0] = total
