"""The gated RMS norm and its gradients, on the schedules of `forward` and `backward`.

A row stays in registers from its one read to its one write. All rows of a CTA are of one group, so a thread
keeps its weights and their gradients in registers; neighbouring CTAs take the other groups of the same
tokens. Inputs have a stride for tokens and one for heads, so a slice of a fused projection is not copied.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.core.common_programs import column_sum
from tileops.norm.kernels.call_spec import GatedNormBwdInterface, GatedNormCall, GatedNormFwdInterface
from tileops.norm.kernels.row.backward import RowNormBwdConfig, store_partials
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, rows
from tileops.tiles.arguments import Float32, Int32, Pointer, flatten, prim_func
from tileops.tiles.host import REGISTERS_PER_SM, dense, dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import maths_for, upcast
from tileops.tiles.reduce import SUM, cta_reduce_array
from tileops.tiles.rows import RowLayout
from tileops.tiles.strided import Strided, vectorizable

# A thread's registers for each element that it holds, and the fewest that it needs.
_FORWARD_REGISTERS = 4
_BACKWARD_REGISTERS = 10
_MIN_REGISTERS = 64


class GatedNormVariant(NamedTuple):
    """What a gated norm is compiled for, apart from its layout."""

    dtype: str
    param_dtype: str
    groups: int
    silu: bool
    gate_first: bool
    pdl: bool


class _GatedKernel(Kernel):
    replayable = True

    @classmethod
    def variant_for(cls, call: GatedNormCall) -> GatedNormVariant:
        return GatedNormVariant(
            dtype_name(call.dtype),
            dtype_name(call.param_dtype),
            call.groups,
            silu=call.activation == "silu",
            gate_first=not call.norm_before_gate,
            pdl=call.arch >= 90,
        )


class GatedNormKernel(_GatedKernel, GatedNormFwdInterface):
    """The forward pass."""

    def __init__(self, variant: GatedNormVariant, config: RowLayout, eps: float) -> None:
        self.init_config(config)
        self._program = gated_norm(variant, config)
        self._eps = eps

    @classmethod
    def candidates(cls, call: GatedNormCall) -> Sequence[RowLayout]:
        layouts = (
            rows.row_layout(call.width, call.dtype.itemsize, held_bytes=held_bytes, block=threads)
            for held_bytes in (32, 16)
            for threads in (128, 256)
        )
        return list(dict.fromkeys(layouts))

    def forward(self, x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        y = x.new_empty(x.shape)
        self._program.on(x)(*flatten(_ForwardArguments(_inputs(self.config, x, z, weight, self._eps), y)))
        return y


class GatedNormBwdKernel(_GatedKernel, GatedNormBwdInterface):
    """The backward pass. ``config.ctas`` is the most CTAs for each group."""

    def __init__(self, variant: GatedNormVariant, config: RowNormBwdConfig, eps: float) -> None:
        self.init_config(config)
        self._program = gated_norm_bwd(variant, config.layout)
        self._sum = column_sum(variant.param_dtype, variant.pdl)
        self._eps = eps

    @classmethod
    def candidates(cls, call: GatedNormCall) -> Sequence[RowNormBwdConfig]:
        configs = []
        for held_bytes in (16, 32):
            layout = rows.row_layout(call.width, call.dtype.itemsize, held_bytes=held_bytes, block=128)
            ctas = _occupancy(layout, _BACKWARD_REGISTERS) * call.sm_count
            configs.append(RowNormBwdConfig(layout, max(1, ctas // call.groups)))
        return list(dict.fromkeys(configs))

    def forward(self, grad_y: Tensor, x: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        layout = self.config.layout
        columns = x.shape[-1]
        ctas = min(self.config.ctas, ceil_div(x.numel() // columns, layout.rows))
        grad_x = x.new_empty(x.shape)
        grad_z = x.new_empty(x.shape)
        grad_weight = weight.new_empty(columns)
        partials = x.new_empty((ctas, columns), dtype=torch.float32)
        if x.numel():
            inputs = _inputs(layout, x, z, weight, self._eps)
            arguments = _BackwardArguments(inputs, _by_head(layout, grad_y), grad_x, grad_z, partials, ctas)
            self._program.on(x)(*flatten(arguments))
        self._sum.on(x)(partials, grad_weight, partials, grad_weight, 1, ctas, columns)
        return grad_x, grad_z, grad_weight


def _occupancy(layout: RowLayout, per_element: int) -> int:
    registers = max(_MIN_REGISTERS, layout.held * per_element)
    return max(1, REGISTERS_PER_SM // (registers * layout.threads * layout.rows))


class _Inputs(NamedTuple):
    """``x`` and ``z`` are ``(tokens, heads, width)``, and each group has ``group_rows`` of their rows."""

    x: Strided
    z: Strided
    weight: Pointer
    group_rows: Int32
    heads: Int32
    eps: Float32


class _ForwardArguments(NamedTuple):
    inputs: _Inputs
    y: Pointer


class _BackwardArguments(NamedTuple):
    inputs: _Inputs
    grad_y: Strided
    grad_x: Pointer
    grad_z: Pointer
    partials: Pointer
    ctas: Int32


def _heads(layout: RowLayout, x: Tensor) -> int:
    """Return how many rows a token has: its groups, or else the size of the axis before the last."""
    return x.shape[-2] if x.shape[-1] == layout.width and x.dim() > 2 else x.shape[-1] // layout.width


def _by_head(layout: RowLayout, x: Tensor) -> Strided:
    shape = -1, _heads(layout, x), layout.width
    with suppress(RuntimeError):  # Its leading axes may not merge.
        return Strided.of(vectorizable(x.view(shape), layout.vector))
    return Strided.of(dense(x).view(shape))


def _inputs(layout: RowLayout, x: Tensor, z: Tensor, weight: Tensor, eps: float) -> _Inputs:
    count = x.numel() // x.shape[-1]
    return _Inputs(_by_head(layout, x), _by_head(layout, z), weight, count, _heads(layout, x), eps)


@dataclass(frozen=True)
class _Source:
    """An input in the program. Row ``i`` of ``matrix`` starts ``i`` vectors into it."""

    layout: RowLayout
    matrix: Buffer
    strides: tuple[Expr, Expr]

    @classmethod
    def of(cls, tensor: Strided, layout: RowLayout, dtype: str) -> "_Source":
        matrix = T.make_tensor(tensor.address, (T.int64(2**40), layout.width), dtype, (layout.vector, 1))
        shift = layout.vector.bit_length() - 1
        return cls(layout, matrix, (tensor.stride0 >> shift, tensor.stride1 >> shift))

    def start(self, row: Expr, heads: Expr) -> Expr:
        token = T.truncdiv(row, heads)
        head = row - token * heads
        return pin(T.cast(token, "int64") * self.strides[0] + T.cast(head, "int64") * self.strides[1])

    def load(self, row: Expr, heads: Expr, target: Buffer) -> None:
        rows.load(self.layout, self.matrix, self.start(row, heads), 0, target)

    def prefetch(self, row: Expr, heads: Expr) -> None:
        rows.prefetch(self.layout, self.matrix, self.start(row, heads))


@program(EXPLICIT_PASSES, by_address=True)
def gated_norm(variant: GatedNormVariant, layout: RowLayout) -> Any:
    return prim_func(_ForwardArguments, partial(_forward, variant, layout))


@program(EXPLICIT_PASSES, by_address=True)
def gated_norm_bwd(variant: GatedNormVariant, layout: RowLayout) -> Any:
    return prim_func(_BackwardArguments, partial(_backward, variant, layout))


@macro
def _forward(variant: GatedNormVariant, layout: RowLayout, args: _ForwardArguments) -> None:
    count = args.inputs.group_rows
    groups = variant.groups
    x, z = [_Source.of(tensor, layout, variant.dtype) for tensor in (args.inputs.x, args.inputs.z)]
    weight = rows.matrix(args.inputs.weight, groups, layout, variant.param_dtype)
    y = rows.matrix(args.y, count * groups, layout, variant.dtype)
    grid = T.ceildiv(count, layout.rows) * groups
    with T.Kernel(grid, threads=layout.threads * layout.rows, name="gated_norm") as block:
        T.annotate_min_blocks_per_sm(_occupancy(layout, _FORWARD_REGISTERS))
        xs, zs, results = [T.alloc_local((layout.held,), variant.dtype) for _ in range(3)]
        weights = T.alloc_local((layout.held,), variant.param_dtype)
        gated = T.alloc_local((layout.held,), "float32")
        squares = T.alloc_local((1,), "float32")

        # Prologue: load the row.
        # Threads past the last row repeat it and store nothing, so that all of them reach each barrier.
        unclamped = block // groups * layout.rows + layout.row_in_block
        row = pin(T.min(unclamped, count - 1) * groups + block % groups)
        wait_for_previous(variant.pdl)
        x.load(row, args.inputs.heads, xs)
        z.load(row, args.inputs.heads, zs)
        rows.load(layout, weight, block % groups, 0, weights)

        # The gate, and the sum of squares from before or after it.
        squares[0] = 0
        for i in T.unroll(layout.held):
            sigmoid = maths_for(variant.dtype).sigmoid(upcast(zs[i]))
            gated[i] = upcast(xs[i]) * _gate(variant, zs[i], sigmoid)
            value = gated[i] if variant.gate_first else upcast(xs[i])
            squares[0] += value * value
        cta_reduce_array(squares, SUM, layout.threads, layout.rows)

        # Epilogue: normalise and store.
        rstd = pin(T.rsqrt(squares[0] * (1 / layout.width) + args.inputs.eps))
        for i in T.unroll(layout.held):
            results[i] = T.cast(gated[i] * rstd * upcast(weights[i]), variant.dtype)
        if unclamped < count:
            rows.store(layout, results, y, row, 0)


@macro
def _backward(variant: GatedNormVariant, layout: RowLayout, args: _BackwardArguments) -> None:
    """The normalised ``value`` has the gradient ``(g - x_hat * projection) * rstd``.

    ``g`` is the gradient of ``x_hat``, which is ``value * rstd``, and ``projection`` is ``mean(g * x_hat)``.
    """
    count = args.inputs.group_rows
    heads = args.inputs.heads
    groups = variant.groups
    sources = [_Source.of(one, layout, variant.dtype) for one in (args.inputs.x, args.inputs.z, args.grad_y)]
    weight = rows.matrix(args.inputs.weight, groups, layout, variant.param_dtype)
    grad_x = rows.matrix(args.grad_x, count * groups, layout, variant.dtype)
    grad_z = rows.matrix(args.grad_z, count * groups, layout, variant.dtype)
    partials = rows.matrix(args.partials, args.ctas * groups, layout, "float32")
    with T.Kernel(args.ctas * groups, threads=layout.threads * layout.rows, name="gated_norm_bwd") as block:
        T.annotate_min_blocks_per_sm(_occupancy(layout, _BACKWARD_REGISTERS))
        xs, zs, grads, grad_xs, grad_zs = [T.alloc_local((layout.held,), variant.dtype) for _ in range(5)]
        weights = T.alloc_local((layout.held,), variant.param_dtype)
        sigmoids = T.alloc_local((layout.held,), "float32")
        grad_weight = T.alloc_local((layout.held,), "float32")
        moments = T.alloc_local((2,), "float32")  # The sums of the value's square, and of its product with g.
        terms = partial(_terms, variant, xs, zs, grads, sigmoids)

        # Prologue.
        group = block % groups
        cta = block // groups
        if variant.pdl:
            T.pdl_sync()  # Wait for the stream's previous kernel.
        rows.load(layout, weight, group, 0, weights)
        T.clear(grad_weight)

        for iteration in T.serial(pin(T.ceildiv(T.ceildiv(count, layout.rows) - cta, args.ctas))):
            # Load this iteration's row, and prefetch the next. The last row is repeated as in `_forward`.
            unclamped = pin((iteration * args.ctas + cta) * layout.rows + layout.row_in_block)
            row = pin(T.min(unclamped, count - 1) * groups + group)
            for source, target in tuple(zip(sources, (xs, zs, grads), strict=True)):
                source.load(row, heads, target)
            if count - unclamped > args.ctas * layout.rows:
                for source in sources:
                    source.prefetch(row + args.ctas * (layout.rows * groups), heads)

            # First pass: the moments.
            T.clear(moments)
            for i in T.unroll(layout.held):
                sigmoids[i] = maths_for(variant.dtype).sigmoid(upcast(zs[i]))
                value, grad = terms(i)
                moments[0] += value * value
                moments[1] += value * (grad * upcast(weights[i]))
            cta_reduce_array(moments, SUM, layout.threads, layout.rows, iteration)
            rstd = pin(T.rsqrt(moments[0] * (1 / layout.width) + args.inputs.eps))
            projection = pin(moments[1] * rstd * (1 / layout.width))

            # Second pass: store the gradients of x and z, and accumulate that of the weight.
            if unclamped < count:
                for i in T.unroll(layout.held):
                    value, grad = terms(i)
                    x_hat = value * rstd
                    grad_value = (grad * upcast(weights[i]) - x_hat * projection) * rstd
                    slope = _slope(variant, zs[i], sigmoids[i])
                    grad_weight[i] += grad * x_hat
                    if variant.gate_first:
                        grad_xs[i] = T.cast(grad_value * _gate(variant, zs[i], sigmoids[i]), variant.dtype)
                        grad_zs[i] = T.cast(grad_value * upcast(xs[i]) * slope, variant.dtype)
                    else:
                        grad_gate = x_hat * upcast(weights[i]) * upcast(grads[i])
                        grad_xs[i] = T.cast(grad_value, variant.dtype)
                        grad_zs[i] = T.cast(grad_gate * slope, variant.dtype)
                rows.store(layout, grad_xs, grad_x, row, 0)
                rows.store(layout, grad_zs, grad_z, row, 0)

        # Epilogue: let `column_sum` start, and store this CTA's partial sums for it.
        if variant.pdl:
            T.pdl_trigger()
        store_partials(layout, grad_weight, partials, block)


def _gate(variant: GatedNormVariant, z: Expr, sigmoid: Expr) -> Expr:
    return upcast(z) * sigmoid if variant.silu else sigmoid


def _slope(variant: GatedNormVariant, z: Expr, sigmoid: Expr) -> Expr:
    return sigmoid * (1 + upcast(z) * (1 - sigmoid) if variant.silu else 1 - sigmoid)


def _terms(
    variant: GatedNormVariant, xs: Buffer, zs: Buffer, grads: Buffer, sigmoids: Buffer, i: Expr
) -> tuple[Expr, Expr]:
    """Return the value that is normalised, and the gradient of ``x_hat * weight``."""
    gate = _gate(variant, zs[i], sigmoids[i])
    if variant.gate_first:
        return upcast(xs[i]) * gate, upcast(grads[i])
    return upcast(xs[i]), upcast(grads[i]) * gate
