"""Linear layers that share their input, in one kernel. The weights stay separate tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from tileops.core import KernelInterface
from tileops.gemm.kernels.call_spec import Epilogue, JointGemmFwdInterface
from tileops.gemm.ops.base import DenseGemmOp, as_matrix, prepare_call, with_axes_of
from tileops.tiles.host import check_count

_MAX_JOINT_ROWS = 256  # With more, each GEMM keeps the GPU busy by itself.


class GatedLinearFwdOp(DenseGemmOp):
    """``activation(x @ gate_weight.T) * (x @ up_weight.T)``, in float32 up to its one rounding.

    Args:
        activation: ``"silu"``, ``"gelu"``, ``"gelu_tanh"`` or ``"relu"``.
    """

    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemm": JointGemmFwdInterface}
    strided_inputs = ("x",)

    activation: str = "silu"

    def forward(self, x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensor:
        epilogue = Epilogue(activation=self.activation, gated=True)
        return with_axes_of(x, self._gemm(as_matrix(x), gate_weight, False, True, epilogue, None, up_weight))


class QKVLinearFwdOp(DenseGemmOp):
    """The three projections of an attention layer, each ``x @ weight.T + bias``. All have a bias, or none."""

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
