"""Gated activations and their gradients: a thread loads a vector of the gate, and the same vector of ``up``.

Threads are numbered over the vectors of all rows, so a CTA is full at any width. From Hopper on, a launch
overlaps the end of the previous kernel (programmatic dependent launch).
"""

from collections.abc import Sequence
from math import gcd
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.elementwise.kernels.call_spec import (
    GatedBwdInterface,
    GatedCall,
    GatedFwdInterface,
    GatedPairBwdInterface,
    GatedPairFwdInterface,
)
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.activations import activate, backpropagate
from tileops.tiles.host import VECTOR_BYTES, dtype_name, row_stride
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import maths_for, upcast
from tileops.tiles.pointwise import PointwiseConfig


class GatedVariant(NamedTuple):
    """What a program is compiled for.

    Attributes:
        packed: Whether gate and up are the two halves of one tensor's rows.
        overlap: Whether to use programmatic dependent launch.
    """

    activation: str
    dtype: str
    width: int
    vector: int
    backward: bool
    packed: bool
    overlap: bool


class _GatedKernel(Kernel):
    replayable = True
    backward: ClassVar[bool]

    def __init__(self, variant: GatedVariant, config: PointwiseConfig) -> None:
        self.init_config(config)
        self.kernel = gated(variant, config)
        self._width = variant.width
        self._vector = variant.vector

    @classmethod
    def candidates(cls, call: GatedCall) -> Sequence[PointwiseConfig]:
        # Narrow vectors need more loads in flight.
        depths = (1, 2) if call.width * call.dtype.itemsize % VECTOR_BYTES == 0 else (4, 8)
        return [PointwiseConfig(threads, depth) for depth in depths for threads in (128, 256)]

    @classmethod
    def variant_for(cls, call: GatedCall) -> GatedVariant:
        return GatedVariant(
            activation=call.activation,
            dtype=dtype_name(call.dtype),
            width=call.width,
            vector=gcd(call.width, VECTOR_BYTES // call.dtype.itemsize),
            backward=cls.backward,
            packed=not call.apart,
            overlap=call.arch >= 90,
        )

    def _launch_packed(self, x: Tensor, grad_y: Tensor | None, out: Tensor) -> Tensor:
        sizes = x.numel() // 2, row_stride(x, 2 * self._width), row_stride(grad_y, self._width)
        self.kernel.on(x)(x, x, grad_y, out, out, *(size // self._vector for size in sizes))
        return out

    def _launch_pair(
        self, gate: Tensor, up: Tensor, grad_y: Tensor | None, out: Tensor, grad_up: Tensor | None
    ) -> None:
        sizes = gate.numel(), self._width, self._width
        self.kernel.on(gate)(gate, up, grad_y, out, grad_up, *(size // self._vector for size in sizes))


class GatedKernel(_GatedKernel, GatedFwdInterface):
    """The forward pass."""

    backward = False

    def forward(self, x: Tensor) -> Tensor:
        return self._launch_packed(x, None, x.new_empty((*x.shape[:-1], self._width)))


class GatedBwdKernel(_GatedKernel, GatedBwdInterface):
    """The backward pass, which recomputes the activation."""

    backward = True

    def forward(self, grad_y: Tensor, x: Tensor) -> Tensor:
        return self._launch_packed(x, grad_y, x.new_empty(x.shape))


class GatedPairKernel(_GatedKernel, GatedPairFwdInterface):
    """The forward pass on two tensors."""

    backward = False

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        y = gate.new_empty(gate.shape)
        self._launch_pair(gate, up, None, y, None)
        return y


class GatedPairBwdKernel(_GatedKernel, GatedPairBwdInterface):
    """The backward pass on two tensors."""

    backward = True

    def forward(self, grad_y: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        grads = gate.new_empty(gate.shape), up.new_empty(up.shape)
        self._launch_pair(gate, up, grad_y, *grads)
        return grads


@program(EXPLICIT_PASSES, by_address=True)
def gated(variant: GatedVariant, config: PointwiseConfig) -> Any:
    """``out`` is ``y`` in the forward pass, and the gate's gradient in the backward pass.

    The count and the row strides are in vectors.
    """

    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        gate: T.ptr,
        up: T.ptr,
        grad_y: T.ptr,
        out: T.ptr,
        grad_up: T.ptr,
        num_vectors: T.int64,
        x_stride: T.int64,
        grad_y_stride: T.int64,
    ):
        addresses = gate, up, grad_y, out, grad_up
        tensors = tuple([vectors_at(address, variant.vector, variant.dtype) for address in addresses])
        _schedule(variant, config, tensors, num_vectors, x_stride, grad_y_stride)

    return main


@macro
def _schedule(
    variant: GatedVariant,
    config: PointwiseConfig,
    tensors: tuple[Buffer, ...],
    num_vectors: Expr,
    x_stride: Expr,
    grad_y_stride: Expr,
) -> None:
    gate, up, grad_y, out, grad_up = tensors
    vector = variant.vector
    row_vectors = variant.width // vector
    up_offset = row_vectors if variant.packed else 0
    maths = maths_for(variant.dtype)
    steps = tuple(range(config.depth))
    tile_vectors = config.depth * config.threads
    grid = T.cast(T.ceildiv(num_vectors, tile_vectors), "int32")
    with T.Kernel(grid, threads=config.threads, name="gated") as cta:
        # Prologue. Threads past the end repeat the last vector, and store nothing.
        gate_regs = T.alloc_local((config.depth, vector), variant.dtype)
        up_regs = T.alloc_local((config.depth, vector), variant.dtype)
        grad_regs = T.alloc_local((config.depth, vector), variant.dtype)
        first = T.cast(cta, "int64") * tile_vectors + T.get_thread_binding()
        indices = tuple([pin(T.min(first + step * config.threads, num_vectors - 1)) for step in steps])
        rows = tuple([pin(T.cast(T.cast(index, "uint64") // row_vectors, "int64")) for index in indices])
        wait_for_previous(variant.overlap)  # Wait for the previous kernel of the stream.

        # Issue all loads.
        for step in steps:
            x_index = pin(indices[step] + rows[step] * (x_stride - row_vectors))
            for v in T.vectorized(vector):
                gate_regs[step, v] = gate[x_index, v]
            for v in T.vectorized(vector):
                up_regs[step, v] = up[x_index + up_offset, v]
            if variant.backward:
                for v in T.vectorized(vector):
                    grad_regs[step, v] = grad_y[indices[step] + rows[step] * (grad_y_stride - row_vectors), v]

        for step in steps:
            # Compute in float32. The results overwrite the inputs' registers.
            for v in T.unroll(vector):
                g = pin(upcast(gate_regs[step, v]))
                u = pin(upcast(up_regs[step, v]))
                activated = activate(variant.activation, g, maths)
                if variant.backward:
                    dy = pin(upcast(grad_regs[step, v]))
                    gate_regs[step, v] = T.cast(
                        backpropagate(variant.activation, g, dy * u, maths), variant.dtype
                    )
                    up_regs[step, v] = T.cast(dy * activated, variant.dtype)
                else:
                    gate_regs[step, v] = T.cast(activated * u, variant.dtype)

            # Store.
            if first + step * config.threads < num_vectors:
                out_index = pin(indices[step] + rows[step] * up_offset if variant.backward else indices[step])
                for v in T.vectorized(vector):
                    out[out_index, v] = gate_regs[step, v]
                if variant.backward:
                    for v in T.vectorized(vector):
                        grad_up[out_index + up_offset, v] = up_regs[step, v]
