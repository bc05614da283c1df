"""The gradients of ``activation(gate) * up``, in float32. A thread makes one vector of each."""

from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.gemm.kernels.call_spec import GateBwdInterface, GateCall
from tileops.gemm.kernels.dense.epilogue import saturate
from tileops.tiles import T, ceil_div, macro, pin
from tileops.tiles.activations import activate, backpropagate
from tileops.tiles.arguments import Int64, Pointer, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import upcast

_THREADS = 128
_VECTOR = 8


class GateVariant(NamedTuple):
    """What a program is compiled for. A load has ``vector`` elements."""

    dtype: str
    activation: str
    vector: int
    pdl: bool
    in_place: bool


class _Arguments(NamedTuple):
    grad_y: Pointer
    gate: Pointer
    up: Pointer
    grad_gate: Pointer
    grad_up: Pointer
    vectors: Int64


class GateGradKernel(Kernel, GateBwdInterface):
    """The schedule for every size."""

    replayable = True

    def __init__(self, variant: GateVariant) -> None:
        self.kernel = gate_grad(variant)
        self._variant = variant

    @classmethod
    def variant_for(cls, call: GateCall) -> GateVariant:
        vector = 1 if call.width % _VECTOR else _VECTOR
        return GateVariant(dtype_name(call.dtype), call.activation, vector, call.arch >= 90, call.in_place)

    def forward(self, grad_y: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        vectors = gate.numel() // self._variant.vector
        if self._variant.in_place:
            self.kernel.on(gate)(grad_y, gate, up, None, None, vectors)
            return gate, up
        grad_gate = gate.new_empty(gate.shape)
        grad_up = up.new_empty(up.shape)
        self.kernel.on(gate)(grad_y, gate, up, grad_gate, grad_up, vectors)
        return grad_gate, grad_up


@program(EXPLICIT_PASSES, by_address=True)
def gate_grad(variant: GateVariant) -> Any:
    return prim_func(_Arguments, lambda args: _schedule(variant, args))


@macro
def _schedule(variant: GateVariant, args: _Arguments) -> None:
    vector = variant.vector
    inputs = [vectors_at(at, vector, variant.dtype) for at in (args.grad_y, args.gate, args.up)]
    outputs = (
        [inputs[1], inputs[2], inputs[0]]
        if variant.in_place
        else [vectors_at(at, vector, variant.dtype) for at in (args.grad_gate, args.grad_up)]
    )
    with T.Kernel(
        T.cast(ceil_div(args.vectors, _THREADS), "int32"), threads=_THREADS, name="gate_grad"
    ) as cta:
        loaded = T.alloc_local((3, vector), variant.dtype)
        results = T.alloc_local((len(outputs), vector), variant.dtype)

        index = pin(T.cast(cta, "int64") * _THREADS + T.get_thread_binding())
        wait_for_previous(variant.pdl)
        if index < args.vectors:
            for i, tensor in tuple(enumerate(inputs)):
                for v in T.vectorized(vector):
                    loaded[i, v] = tensor[index, v]
            for v in T.unroll(vector):
                grad = upcast(loaded[0, v])
                gate = pin(saturate(variant.activation, upcast(loaded[1, v])))
                up = upcast(loaded[2, v])
                activated = pin(activate(variant.activation, gate))
                results[0, v] = T.cast(backpropagate(variant.activation, gate, grad * up), variant.dtype)
                results[1, v] = T.cast(grad * activated, variant.dtype)
                if variant.in_place:
                    results[2, v] = T.cast(activated * up, variant.dtype)
            for i, tensor in tuple(enumerate(outputs)):
                for v in T.vectorized(vector):
                    tensor[index, v] = results[i, v]
