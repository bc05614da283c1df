"""From the accumulator to the target: bias, residual, activation and one rounding, in either memory format.

In the GEMMs a warpgroup holds 64 channels by many pixels. It passes 32 pixels at a time through shared memory
in float32, and its threads read them back in the target's order, so that loads and stores are coalesced.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

from torch import Tensor

from tileops.convolution.kernels.call_spec import ConvCall, Epilogue, Fused
from tileops.convolution.kernels.common.geometry import Geometry, Phase, Windows, inside
from tileops.convolution.kernels.common.pack import vector_of
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, wgmma
from tileops.tiles.activations import activate, backpropagate
from tileops.tiles.arguments import Int64, Pointer
from tileops.tiles.host import dtype_name
from tileops.tiles.indexing import ravel
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import maths_for, upcast
from tileops.tiles.ptxas import once_if
from tileops.tiles.strided import View
from tileops.tiles.warp import lane_id

# With plain stores, nvcc splits every other vector of `store_tile` into four.
STORING_PASSES = {**EXPLICIT_PASSES, "tl.enable_lower_ldgstg": True}
WARPGROUP = 128
CHUNK = 32
_PITCH = wgmma.M + 4  # The padding avoids bank conflicts.
_VALUES = CHUNK * wgmma.M // WARPGROUP
STAGING_BYTES = 2 * CHUNK * _PITCH * 4
"""The shared memory of one warpgroup: two buffers, so that a chunk takes one barrier."""


class ConvVariant(NamedTuple):
    """What a program that writes a target is compiled for. A store takes ``store_vector`` channels."""

    dtype: str
    windows: Windows
    epilogue: Epilogue
    store_vector: int
    pdl: bool

    @classmethod
    def of(cls, call: ConvCall, channels: int) -> "ConvVariant":
        """``channels`` is how many the kernel takes as one run."""
        vector = vector_of(call.dtype)
        store_vector = vector if call.channels_last and channels % vector == 0 else 1
        return cls(dtype_name(call.dtype), call.windows, call.epilogue, store_vector, call.arch >= 90)


class TargetArguments(NamedTuple):
    """The target and the epilogue's inputs. Strides count vectors of the variant's ``store_vector``."""

    result: Pointer
    bias: Pointer
    residual: Pointer
    grad: Pointer
    batch_stride: Int64
    channel_stride: Int64
    pixel_stride: Int64

    @classmethod
    def of(cls, variant: ConvVariant, target: Tensor, fused: Fused) -> "TargetArguments":
        vectors = target.shape[1] // variant.store_vector
        pixels = prod(target.shape[2:])
        is_last = variant.store_vector > 1 or target.stride(1) == 1
        return cls._make((target, *fused, vectors * pixels, *((1, vectors) if is_last else (pixels, 1))))


class Pixel(NamedTuple):
    """Whether a pixel is in the target, and the offset of its first channel there."""

    exists: Expr
    offset: Expr


class Target:
    """A program's view of its `TargetArguments`. Construct it before the kernel."""

    def __init__(self, variant: ConvVariant, args: TargetArguments, geometry: Geometry) -> None:
        def view(address: Expr) -> View:
            channel_stride = args.channel_stride if variant.store_vector == 1 else 1
            return View(vectors_at(address, variant.store_vector, variant.dtype), (1, channel_stride))

        self.variant = variant
        self.args = args
        self.geometry = geometry
        self.result = view(args.result)
        self.residual = view(args.residual) if variant.epilogue.residual else None
        self.grad = view(args.grad) if variant.epilogue.derivative else None
        self.biases = vectors_at(args.bias, 1, variant.dtype) if variant.epilogue.bias else None

    def pixel(self, phases: Sequence[Phase], image: Expr, coords: Sequence[Expr]) -> Pixel:
        """Return the pixel at these coordinates among those of a phase."""
        at = [
            pin(coord * phase.window.phases + phase.number)
            for phase, coord in zip(phases, coords, strict=True)
        ]
        sizes = self.geometry.target_sizes
        offset = T.cast(image, "int64") * self.args.batch_stride
        offset += T.cast(ravel(at, sizes), "int64") * self.args.pixel_stride
        return Pixel(inside([image, *at], [self.geometry.batch, *sizes]), pin(offset))

    def bias(self, channel: Expr) -> Expr:
        return T.float32(0) if self.biases is None else pin(upcast(self.biases[channel, 0]))

    def load_inputs(self, index: tuple[Expr, Expr], residual: Buffer, grad: Buffer, start: Expr) -> None:
        """Read one vector of each input that is an image, at a pixel's offset and a vector of channels."""
        for view, registers in ((self.residual, residual), (self.grad, grad)):
            if view is not None:
                view.load(index, registers, start)

    def finish(self, value: Expr, residual: Expr, grad: Expr) -> Expr:
        """Return an element of the target, from its accumulator with the bias added."""
        epilogue = self.variant.epilogue
        maths = maths_for(self.variant.dtype)
        value = pin(value + upcast(residual)) if epilogue.residual else value
        if epilogue.activation and epilogue.derivative:
            value = backpropagate(epilogue.activation, value, upcast(grad), maths)
        elif epilogue.activation:
            value = activate(epilogue.activation, value, maths)
        return T.cast(value, self.variant.dtype)


@macro
def prefetch_tile(
    image: View, channels: tuple[Expr, Expr], columns: Expr, locate: Callable[[Expr], Pixel]
) -> None:
    """Bring into L2 what `store_tile` will read of an image, given the same arguments."""
    vector = int(image.vectors.shape[1])
    first_channel, rows = channels
    thread = T.get_thread_binding() % WARPGROUP
    # `STORING_PASSES` would take the element of a 32-bit tensor for a load, which then has no address.
    is_wide = image.vectors.dtype.bytes == 4
    vectors = (
        T.view(image.vectors, (image.vectors.shape[0], 2 * vector), "uint16") if is_wide else image.vectors
    )
    if vector > 1:
        # A line for each pixel.
        for part in T.serial(ceil_div(columns, WARPGROUP)):
            exists, offset = locate(T.min(part * WARPGROUP + thread, columns - 1))
            if exists:
                T.prefetch_l2(vectors[offset + first_channel // vector, 0])
    else:
        # Every 16th pixel of each channel.
        exists, offset = locate(T.min(thread % 16 * 16, columns - 1))
        for row in T.serial(thread // 16, T.min(rows, wgmma.M), WARPGROUP // 16):
            if exists:
                T.prefetch_l2(vectors[image.offset((offset, first_channel + row)), 0])


@macro
def store_tile(
    target: Target,
    acc: Buffer,
    smem: Buffer,
    staging: int,
    warp: Expr,
    channels: tuple[Expr, Expr],
    columns: Expr,
    locate: Callable[[Expr], Pixel],
) -> None:
    """Finish and store a warpgroup's accumulator, of which the first ``columns`` columns are set.

    Args:
        staging: The byte of ``smem`` at which the warpgroups' `STAGING_BYTES` start.
        channels: The channel of the warpgroup's first row, and how many rows from there on are to be stored.
        locate: Gives the pixel of a column.
    """
    vector = target.variant.store_vector
    first_channel, rows = channels
    floats = T.view(smem, (smem.shape[0] // 4,), "float32")
    float4s = T.view(smem, (smem.shape[0] // 16, 4), "float32")
    values = T.alloc_local((_VALUES,), "float32")
    residual = T.alloc_local((_VALUES,), target.variant.dtype)
    grad = T.alloc_local((_VALUES,), target.variant.dtype)
    results = T.alloc_local((_VALUES,), target.variant.dtype)
    bias = T.alloc_local((2,), "float32")
    thread = T.get_thread_binding() % WARPGROUP
    start = pin((staging + warp // 4 * STAGING_BYTES) // 16)
    first_vector = pin(T.truncdiv(first_channel, vector))
    for half in T.unroll(2):
        bias[half] = target.bias(
            first_channel + T.min(wgmma.accumulator_coords(2 * half, warp % 4)[0], rows - 1)
        )
    T.sync_threads(
        1 + warp // 4, WARPGROUP
    )  # Wait until the warpgroup has read its previous tile's last chunk.

    for chunk in T.unroll(acc.shape[0] // _VALUES):
        for _ in once_if(chunk * CHUNK < columns):
            # Start loading the inputs of the pixel that this thread will store.
            own_column = lane_id() if vector == 1 else thread // 4
            exists, offset = locate(chunk * CHUNK + own_column)
            stored_rows = pin(T.Select(T.And(exists, chunk * CHUNK + own_column < columns), rows, 0))
            for i in T.unroll(_VALUES // vector):
                at = _own_vector(vector, thread, i)
                if at * vector < stored_rows:
                    target.load_inputs((offset, first_vector + at), residual, grad, i * vector)

            # From the accumulator's layout to the target's.
            buffer = start + chunk % 2 * (CHUNK * _PITCH // 4)
            for r in T.unroll(_VALUES):
                row, column = wgmma.accumulator_coords(r, thread // 32)
                floats[buffer * 4 + column * _PITCH + row] = acc[chunk * _VALUES + r] + bias[r // 2 % 2]
            T.sync_threads(1 + warp // 4, WARPGROUP)  # Wait for the warpgroup's other rows.
            for quad in T.unroll(_VALUES // 4):
                row = _own_vector(vector, thread, quad * 4 // vector) * vector + quad * 4 % vector
                place = pin(buffer + own_column * (_PITCH // 4) + row // 4)
                for v in T.vectorized(4):
                    values[quad * 4 + v] = float4s[place, v]

            for r in T.unroll(_VALUES):
                results[r] = target.finish(values[r], residual[r], grad[r])
            for i in T.unroll(_VALUES // vector):
                at = _own_vector(vector, thread, i)
                if at * vector < stored_rows:
                    target.result.store((offset, first_vector + at), results, i * vector)


def _own_vector(vector: int, thread: Expr, i: Expr) -> Expr:
    """Return which of the warpgroup's vectors of channels is a thread's ``i``-th."""
    return thread // 32 * _VALUES + i if vector == 1 else thread % 4 + 4 * i
