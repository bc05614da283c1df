"""The activation between an expert's two GEMMs, in float32. A thread makes one vector of a row."""

from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.moe.kernels.call_spec import ActivationCall, ActivationFwdInterface
from tileops.tiles import Expr, T, ceil_div, macro, pin
from tileops.tiles.activations import activate
from tileops.tiles.arguments import Int32, Int64, Pointer, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import QUICK, upcast

_THREADS = 128
_VECTOR = 8
_SWIGLU_ALPHA = 1.702
_SWIGLU_LIMIT = 7.0


def projections(activation: str) -> int:
    """Return how many values of ``gate_up`` make one result: a gate and an up, or only an up."""
    return 1 if activation == "relu2" else 2


def is_interleaved(activation: str) -> bool:
    """Return whether gate and up alternate. Otherwise all gates come first."""
    return activation == "clamped_swiglu"


def apply_activation(activation: str, values: list[Expr]) -> Expr:
    """Return the activation of float32 ``values``, of which there are `projections`. NaN stays NaN."""
    if activation == "relu2":
        positive = pin(activate("relu", values[0]))
        return positive * positive
    gate, up = values
    if activation == "clamped_swiglu":
        limit = T.float32(_SWIGLU_LIMIT)
        gate = pin(T.Select(gate > limit, limit, gate))
        up = T.Select(up > limit, limit, T.Select(up < -limit, -limit, up))
        return (up + 1) * gate * QUICK.sigmoid(gate * _SWIGLU_ALPHA)
    return activate(activation, gate) * up


class ActivationVariant(NamedTuple):
    """What a program is compiled for."""

    dtype: str
    activation: str
    scaled: bool
    pdl: bool


class _Arguments(NamedTuple):
    rows: Pointer
    scales: Pointer
    y: Pointer
    vectors: Int64
    row_vectors: Int32


class ActivationKernel(Kernel, ActivationFwdInterface):
    """The schedule for every activation and width."""

    replayable = True

    def __init__(self, variant: ActivationVariant) -> None:
        self.kernel = activate_rows(variant)
        self._projections = projections(variant.activation)

    @classmethod
    def variant_for(cls, call: ActivationCall) -> ActivationVariant:
        return ActivationVariant(dtype_name(call.dtype), call.activation, call.scaled, pdl=call.arch >= 90)

    def forward(self, rows: Tensor, scales: Tensor | None) -> Tensor:
        y = rows.new_empty(rows.shape[0], rows.shape[1] // self._projections)
        self.kernel.on(rows)(rows, scales, y, y.numel() // _VECTOR, y.shape[1] // _VECTOR)
        return y


@program(EXPLICIT_PASSES, by_address=True)
def activate_rows(variant: ActivationVariant) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(variant, args))


@macro
def _schedule(variant: ActivationVariant, args: _Arguments) -> None:
    count = projections(variant.activation)
    parts = tuple(range(count))
    interleaved = is_interleaved(variant.activation)
    rows = vectors_at(args.rows, _VECTOR, variant.dtype)
    scales = vectors_at(args.scales, 1, "float32")
    y = vectors_at(args.y, _VECTOR, variant.dtype)
    ctas = T.cast(ceil_div(args.vectors, _THREADS), "int32")
    with T.Kernel(ctas, threads=_THREADS, name="moe_activation") as cta:
        loaded = T.alloc_local((count * _VECTOR,), variant.dtype)
        result = T.alloc_local((_VECTOR,), variant.dtype)

        # Prologue. Past the end, a thread takes the last vector again.
        row_vectors = T.cast(args.row_vectors, "int64")
        index = pin(T.min(T.cast(cta, "int64") * _THREADS + T.get_thread_binding(), args.vectors - 1))
        row = pin(T.truncdiv(index, row_vectors))
        wait_for_previous(variant.pdl)

        for part in parts:
            source = pin(
                2 * index + part if interleaved else index + (row * (count - 1) + part) * row_vectors
            )
            for v in T.vectorized(_VECTOR):
                loaded[part * _VECTOR + v] = rows[source, v]
        scale = pin(scales[row, 0]) if variant.scaled else 1
        for i in tuple(range(_VECTOR)):
            places = [2 * i + part if interleaved else part * _VECTOR + i for part in parts]
            values = [pin(upcast(loaded[place]) * scale) for place in places]
            result[i] = T.cast(apply_activation(variant.activation, values), variant.dtype)
        for v in T.vectorized(_VECTOR):
            y[index, v] = result[v]
