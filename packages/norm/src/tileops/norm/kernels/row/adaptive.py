"""Adaptive layer norm's gradients, and its gate, on the schedules of `forward` and `backward`.

``gate * (x_hat * (1 + scale) + shift)`` is a layer norm whose weight and bias are products with the gate.
Those have one row a sample, so a small launch folds the gate in, and another unfolds their gradients.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.core.common_programs import column_sum
from tileops.norm.kernels.call_spec import (
    AdaNormBwdCall,
    AdaNormBwdInterface,
    AdaNormZeroFwdInterface,
    RowNormCall,
)
from tileops.norm.kernels.row.backward import RowNormBwdConfig, RowNormBwdKernel, row_norm_bwd_by_sample
from tileops.norm.kernels.row.common import RowNormVariant
from tileops.norm.kernels.row.forward import RowNormKernel
from tileops.tiles import T, ceil_div, macro
from tileops.tiles.arguments import Int64, Pointer, flatten, prim_func
from tileops.tiles.host import check_count, row_stride
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import upcast
from tileops.tiles.rows import RowLayout

_THREADS = 256


def _folded(variant: RowNormVariant) -> RowNormVariant:
    return variant._replace(param_dtype="float32", form=variant.form._replace(offset=0))


def _fold(variant: RowNormVariant, scale: Tensor, shift: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
    weight, bias = (scale.new_empty(scale.shape, dtype=torch.float32) for _ in range(2))
    arguments = _Arguments(scale, shift, gate, weight, bias, scale.numel())
    fold_gate(variant.param_dtype, False, variant.pdl).on(scale)(*flatten(arguments))
    return weight, bias


class AdaNormZeroKernel(Kernel, AdaNormZeroFwdInterface):
    """The kernel for rows of any width."""

    replayable = True

    def __init__(self, variant: RowNormVariant, config: RowLayout, eps: float) -> None:
        self.init_config(config)
        self._variant = variant
        self._norm = RowNormKernel(_folded(variant), config, eps)

    @classmethod
    def candidates(cls, call: RowNormCall) -> Sequence[RowLayout]:
        return RowNormKernel.candidates(call)

    @classmethod
    def variant_for(cls, call: RowNormCall) -> RowNormVariant:
        return RowNormVariant.of(call)

    def forward(self, x: Tensor, scale: Tensor, shift: Tensor, gate: Tensor) -> Tensor:
        return self._norm.forward(x, None, *_fold(self._variant, scale, shift, gate))[0]


class AdaNormBwdKernel(Kernel, AdaNormBwdInterface):
    """The kernel for rows of any width. Each sample gets an equal share of the CTAs, and at least one."""

    replayable = True

    def __init__(self, variant: RowNormVariant, gated: bool, config: RowNormBwdConfig, eps: float) -> None:
        self.init_config(config)
        self._variant = variant
        of_norm = _folded(variant) if gated else variant
        self._program = row_norm_bwd_by_sample(of_norm, config.layout)
        self._sum = column_sum(of_norm.param_dtype, variant.pdl)
        self._eps = eps

    @classmethod
    def candidates(cls, call: AdaNormBwdCall) -> Sequence[RowNormBwdConfig]:
        return RowNormBwdKernel.candidates(call)

    @classmethod
    def variant_for(cls, call: AdaNormBwdCall) -> RowNormVariant:
        return RowNormVariant.of(call)

    def forward(
        self, grad_y: Tensor, x: Tensor, scale: Tensor, shift: Tensor | None, gate: Tensor | None
    ) -> tuple[Tensor, ...]:
        samples, width = scale.shape
        count = x.numel() // scale.numel()
        ctas = min(max(1, self.config.ctas // samples), ceil_div(count, self.config.layout.rows))
        check_count("adaptive layer norm: scale", "elements", scale.numel())
        weight = scale if gate is None or shift is None else _fold(self._variant, scale, shift, gate)[0]
        grad_x = x.new_empty(x.shape)
        partials = [x.new_empty((ctas, samples, width), dtype=torch.float32) for _ in range(2)]
        grad_weight, grad_bias = (weight.new_empty(weight.shape) for _ in range(2))
        if count:
            strides = row_stride(grad_y, width), row_stride(x, width)
            self._program.on(x)(
                grad_y, x, weight, grad_x, *partials, samples, count, *strides, ctas, self._eps
            )
        self._sum.on(x)(partials[0], grad_weight, partials[1], grad_bias, 2, ctas, scale.numel())
        if gate is None:
            return grad_x, grad_weight, grad_bias
        grads = [scale.new_empty(scale.shape) for _ in range(3)]
        arguments = _Arguments(scale, shift, gate, grad_weight, grad_bias, scale.numel(), *grads)
        fold_gate(self._variant.param_dtype, True, self._variant.pdl).on(x)(*flatten(arguments))
        return grad_x, *grads


class _Arguments(NamedTuple):
    """``weight`` and ``bias`` are written, or in the backward pass are the gradients that are read."""

    scale: Pointer
    shift: Pointer
    gate: Pointer
    weight: Pointer
    bias: Pointer
    elements: Int64
    grad_scale: Pointer = None
    grad_shift: Pointer = None
    grad_gate: Pointer = None


@program(EXPLICIT_PASSES, by_address=True)
def fold_gate(dtype: str, backward: bool, pdl: bool) -> Any:
    return prim_func(_Arguments, partial(_kernel, dtype, backward, pdl))


@macro
def _kernel(dtype: str, backward: bool, pdl: bool, args: _Arguments) -> None:
    scale, shift, gate = [vectors_at(address, 1, dtype) for address in args[:3]]
    weight, bias = [vectors_at(address, 1, "float32") for address in (args.weight, args.bias)]
    grad_scale, grad_shift, grad_gate = [vectors_at(address, 1, dtype) for address in args[-3:]]
    with T.Kernel(
        T.cast(T.ceildiv(args.elements, _THREADS), "int32"), threads=_THREADS, name="fold_gate"
    ) as block:
        at = T.cast(block, "int64") * _THREADS + T.get_thread_binding()
        wait_for_previous(pdl)
        if at < args.elements:
            factor = 1 + upcast(scale[at, 0])
            if backward:
                grad_scale[at, 0] = T.cast(weight[at, 0] * upcast(gate[at, 0]), dtype)
                grad_shift[at, 0] = T.cast(bias[at, 0] * upcast(gate[at, 0]), dtype)
                grad_gate[at, 0] = T.cast(weight[at, 0] * factor + bias[at, 0] * upcast(shift[at, 0]), dtype)
            else:
                weight[at, 0] = factor * upcast(gate[at, 0])
                bias[at, 0] = upcast(shift[at, 0]) * upcast(gate[at, 0])
