"""Linear layers that share their input, in one kernel. The weights stay separate tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, replace
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.gemm.kernels.call_spec import Epilogue, GateBwdInterface, GateCall, JointGemmFwdInterface
from tileops.gemm.kernels.dense.gate_grad import GateGradKernel
from tileops.gemm.ops.base import (
    DenseGemmOp,
    TensorCoreOp,
    as_matrix,
    dense_kernels_without,
    prepare_call,
    with_axes_of,
)
from tileops.gemm.ops.gemm import GemmFwdOp
from tileops.gemm.ops.linear import LinearFwdOp, bias_gradient
from tileops.tiles.host import check_count

_MAX_JOINT_ROWS = 256  # With more, each GEMM keeps the GPU busy by itself.
_KERNELS = dense_kernels_without("gemm_long_k", "gemm_float32")


class GatedLinearFwdOp(DenseGemmOp):
    """``activation(x @ gate_weight.T) * (x @ up_weight.T)``, in float32 up to its one rounding.

    Args:
        activation: ``"silu"``, ``"gelu"``, ``"gelu_tanh"`` or ``"relu"``.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = _KERNELS
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemm": JointGemmFwdInterface}
    strided_inputs = ("x",)

    activation: str = "silu"

    def forward(self, x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
        epilogue = Epilogue(activation=self.activation, gated=True)
        return with_axes_of(x, self._gemm(as_matrix(x), gate_weight, False, True, epilogue, None, up_weight))


class QKVLinearFwdOp(DenseGemmOp):
    """The three projections of an attention layer, each ``x @ weight.T + bias``. All have a bias, or none."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = _KERNELS
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemm": JointGemmFwdInterface}
    strided_inputs = ("x",)

    def forward(
        self,
        x: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        v_weight: Tensor,
        q_bias: Tensor | None = None,
        k_bias: Tensor | None = None,
        v_bias: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        check_count(f"the weights of {self.spec.name}", "rows", len(q_weight) + 2 * len(k_weight))
        epilogue = Epilogue(bias=q_bias is not None)
        further = (k_weight, k_bias), (v_weight, v_bias)
        call, a, _ = prepare_call(as_matrix(x), q_weight, False, True, epilogue)
        if call.m > _MAX_JOINT_ROWS or call.trans_a:
            pairs = ((q_weight, q_bias), *further)
            results = [self._gemm(a, weight, call.trans_a, True, epilogue, bias) for weight, bias in pairs]
        else:
            kernel = self.kernel_for("gemm", replace(call, further=(len(k_weight),) * 2))
            results = kernel(a, q_weight, q_bias, None, further)
        return tuple(with_axes_of(x, result) for result in results)


class _GateOp(Op):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"gate_grad": GateGradKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gate": GateBwdInterface}

    activation: str = "silu"

    def _kernel(self, gate: Tensor, *, in_place: bool) -> Kernel:
        call = GateCall(
            width=gate.shape[-1],
            activation=self.activation,
            dtype=gate.dtype,
            in_place=in_place,
            device=gate.device,
        )
        return self.kernel_for("gate", call)


class GateBwdOp(_GateOp):
    """The gradients of ``gate`` and ``up``, given that of ``activation(gate) * up``."""

    def forward(self, grad_y: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        grads: tuple[Tensor, Tensor] = self._kernel(gate, in_place=False)(grad_y, gate, up)
        return grads


class GateInPlaceBwdOp(_GateOp):
    """`GateBwdOp` that overwrites ``gate`` and ``up`` with their gradients.

    ``grad_y`` becomes ``activation(gate) * up``, which the gradient of the next layer's weight needs.
    """

    def forward(self, grad_y: Tensor, gate: Tensor, up: Tensor) -> None:
        self._kernel(gate, in_place=True)(grad_y, gate, up)


class _ProjectionsBwdOp(TensorCoreOp):
    """The gradients of linear layers that share their input."""

    strided_inputs = ("x",)

    def __post_init__(self) -> None:
        self._linear = LinearFwdOp(target=self.target)
        self._over_tokens = GemmFwdOp(trans_a=True, trans_b=False, target=self.target)

    def _input_gradient(self, grads: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor | None:
        """Each GEMM adds the sum so far in its epilogue."""
        total = None
        for grad, weight in zip(grads, weights, strict=True):
            total = self._linear(grad, weight.T, None, total)
        return total

    def _weight_gradients(
        self, grads: Sequence[Tensor], x: Tensor, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        pairs = zip(grads, needs, strict=True)
        return [
            self._over_tokens(as_matrix(grad), as_matrix(x)) if needed else None for grad, needed in pairs
        ]


class GatedLinearBwdOp(_ProjectionsBwdOp):
    """The gradients of `GatedLinearFwdOp`; None for one that is not needed. It recomputes both GEMMs."""

    activation: str = "silu"
    _: KW_ONLY
    needs_x: bool = True
    needs_gate_weight: bool = True
    needs_up_weight: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._through_gate = GateBwdOp(self.activation, target=self.target)

    def forward(
        self, grad_y: Tensor, x: Tensor, gate_weight: Tensor, up_weight: Tensor
    ) -> tuple[Tensor | None, ...]:
        grads = self._through_gate(grad_y, self._linear(x, gate_weight), self._linear(x, up_weight))
        return (
            self._input_gradient(grads, (gate_weight, up_weight)) if self.needs_x else None,
            *self._weight_gradients(grads, x, (self.needs_gate_weight, self.needs_up_weight)),
        )


class QKVLinearBwdOp(_ProjectionsBwdOp):
    """The gradients of `QKVLinearFwdOp`; None for one that is not needed."""

    _: KW_ONLY
    needs_x: bool = True
    needs_q_weight: bool = True
    needs_k_weight: bool = True
    needs_v_weight: bool = True
    needs_q_bias: bool = False
    needs_k_bias: bool = False
    needs_v_bias: bool = False

    def forward(
        self,
        grad_q: Tensor,
        grad_k: Tensor,
        grad_v: Tensor,
        x: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        v_weight: Tensor,
    ) -> tuple[Tensor | None, ...]:
        grads = grad_q, grad_k, grad_v
        biases = zip(grads, (self.needs_q_bias, self.needs_k_bias, self.needs_v_bias), strict=True)
        return (
            self._input_gradient(grads, (q_weight, k_weight, v_weight)) if self.needs_x else None,
            *self._weight_gradients(
                grads, x, (self.needs_q_weight, self.needs_k_weight, self.needs_v_weight)
            ),
            *(
                bias_gradient(self._over_tokens, as_matrix(grad)) if needed else None
                for grad, needed in biases
            ),
        )
