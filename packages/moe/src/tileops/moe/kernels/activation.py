"""The activation between an expert's two GEMMs, in float32. A thread makes one vector of a row."""

from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.moe.kernels.call_spec import ActivationCall, ActivationFwdInterface
from tileops.tiles import Expr, T, ceil_div, macro, pin
from tileops.tiles.activations import activate, backpropagate
from tileops.tiles.arguments import Int32, Int64, Pointer, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import QUICK, upcast

VECTOR = 8
_THREADS = 128
_SWIGLU_ALPHA = 1.702
_LIMITS = {"clamped_swiglu": 7.0, "clamped_silu": 10.0}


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
        gate, up = _clamp(activation, gate, up)
        return (up + 1) * gate * QUICK.sigmoid(gate * _SWIGLU_ALPHA)
    if activation == "clamped_silu":
        gate, up = _clamp(activation, gate, up)
        return activate("silu", gate) * up
    return activate(activation, gate) * up


def backpropagate_activation(activation: str, values: list[Expr], grad: Expr) -> list[Expr]:
    """Return the gradients of the ``values`` of `apply_activation`, from that of its result."""
    if activation == "relu2":
        return [pin(backpropagate("relu", values[0], 2 * values[0] * grad))]
    gate, up = values
    if activation not in _LIMITS:
        return [pin(backpropagate(activation, gate, grad * up)), pin(grad * activate(activation, gate))]
    limit = T.float32(_LIMITS[activation])
    clamped_gate, clamped_up = _clamp(activation, gate, up)
    if activation == "clamped_silu":
        grad_gate = backpropagate("silu", clamped_gate, grad * clamped_up)
        grad_up = grad * activate("silu", clamped_gate)
    else:
        # The gate's function is SiLU of a multiple of it, over that multiple, so the two have one slope.
        grad_gate = backpropagate("silu", clamped_gate * _SWIGLU_ALPHA, grad * (clamped_up + 1))
        grad_up = grad * clamped_gate * QUICK.sigmoid(clamped_gate * _SWIGLU_ALPHA)
    return [
        pin(T.Select(gate <= limit, grad_gate, T.float32(0))),
        pin(T.Select(T.abs(up) <= limit, grad_up, T.float32(0))),
    ]


def _clamp(activation: str, gate: Expr, up: Expr) -> tuple[Expr, Expr]:
    limit = T.float32(_LIMITS[activation])
    gate = pin(T.Select(gate > limit, limit, gate))
    return gate, T.Select(up > limit, limit, T.Select(up < -limit, -limit, up))


class ActivationVariant(NamedTuple):
    """What a program is compiled for."""

    dtype: str
    activation: str
    scaled: bool
    pdl: bool
    scales_output: bool

    def source_vector(self, index: Expr, row: Expr, row_vectors: Expr, part: int) -> Expr:
        """Return one of the vectors of ``rows`` that make vector ``index`` of the result."""
        if is_interleaved(self.activation):
            return 2 * index + part
        return index + (row * (projections(self.activation) - 1) + part) * row_vectors

    def places(self, element: int) -> list[int]:
        """Return where in those vectors the values for an element of the result lie."""
        parts = range(projections(self.activation))
        return [
            2 * element + part if is_interleaved(self.activation) else part * VECTOR + element
            for part in parts
        ]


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
        return ActivationVariant(
            dtype_name(call.dtype),
            call.activation,
            call.scaled,
            pdl=call.arch >= 90,
            scales_output=call.scaled and call.scales_output,
        )

    def forward(self, rows: Tensor, scales: Tensor | None) -> Tensor:
        y = rows.new_empty(rows.shape[0], rows.shape[1] // self._projections)
        self.kernel.on(rows)(rows, scales, y, y.numel() // VECTOR, y.shape[1] // VECTOR)
        return y


@program(EXPLICIT_PASSES, by_address=True)
def activate_rows(variant: ActivationVariant) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(variant, args))


@macro
def _schedule(variant: ActivationVariant, args: _Arguments) -> None:
    count = projections(variant.activation)
    parts = tuple(range(count))
    rows = vectors_at(args.rows, VECTOR, variant.dtype)
    scales = vectors_at(args.scales, 1, "float32")
    y = vectors_at(args.y, VECTOR, variant.dtype)
    ctas = T.cast(ceil_div(args.vectors, _THREADS), "int32")
    with T.Kernel(ctas, threads=_THREADS, name="moe_activation") as cta:
        loaded = T.alloc_local((count * VECTOR,), variant.dtype)
        result = T.alloc_local((VECTOR,), variant.dtype)

        # Prologue. Past the end, a thread takes the last vector again.
        row_vectors = T.cast(args.row_vectors, "int64")
        index = pin(T.min(T.cast(cta, "int64") * _THREADS + T.get_thread_binding(), args.vectors - 1))
        row = pin(T.truncdiv(index, row_vectors))
        wait_for_previous(variant.pdl)

        for part in parts:
            source = pin(variant.source_vector(index, row, row_vectors, part))
            for v in T.vectorized(VECTOR):
                loaded[part * VECTOR + v] = rows[source, v]
        scale = pin(scales[row, 0]) if variant.scaled else 1
        input_scale, output_scale = (1, scale) if variant.scales_output else (scale, 1)
        for i in tuple(range(VECTOR)):
            values = [pin(upcast(loaded[place]) * input_scale) for place in variant.places(i)]
            result[i] = T.cast(apply_activation(variant.activation, values) * output_scale, variant.dtype)
        for v in T.vectorized(VECTOR):
            y[index, v] = result[v]
