"""Linear layers whose outputs are added, in one kernel."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface
from tileops.gemm.kernels.call_spec import Epilogue, GemmSumCall, GemmSumFwdInterface
from tileops.gemm.kernels.dense.gemm_sum import GemmSumKernel
from tileops.gemm.ops.base import TensorCoreOp, as_matrix, prepare_call, with_axes_of


class LinearSumFwdOp(TensorCoreOp):
    """``x0 @ weight0.T + x1 @ weight1.T + ... + bias + residual``, in float32 up to its one rounding.

    It has two to four terms, such as a layer and its adapter, or the gradients of layers that share an input.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"gemm_sum": GemmSumKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"sum": GemmSumFwdInterface}
    strided_inputs = ("weight0", "weight1", "weight2", "weight3")

    def forward(
        self,
        x0: Tensor,
        weight0: Tensor,
        x1: Tensor,
        weight1: Tensor,
        x2: Tensor | None = None,
        weight2: Tensor | None = None,
        x3: Tensor | None = None,
        weight3: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        epilogue = Epilogue(bias=bias is not None, extra=residual is not None)
        terms = [
            prepare_call(as_matrix(x), weight, False, True, epilogue)
            for x, weight in ((x0, weight0), (x1, weight1), (x2, weight2), (x3, weight3))
            if x is not None and weight is not None
        ]
        first = terms[0][0]
        # The kernel takes all weights in one layout, which is that of the first.
        operands = [(a, b if call.trans_b == first.trans_b else b.T.contiguous()) for call, a, b in terms]
        fields: dict[str, Any] = vars(first) | {"k": sum(call.k for call, _, _ in terms)}
        kernel = self.kernel_for("sum", GemmSumCall(**fields, terms=len(terms)))
        return with_axes_of(x0, kernel(operands, bias, residual))
