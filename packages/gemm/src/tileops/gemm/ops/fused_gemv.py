"""Linear layers of one token, each in one launch with what a decoder does before and after it."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.gemm.kernels.call_spec import FusedGemvCall, FusedGemvFwdInterface, FusedGemvVariant, GemvWeight
from tileops.gemm.kernels.fused_gemv.kernel import FusedGemvKernel
from tileops.tiles.host import check_count, dtype_name

Activation = Literal["silu", "gelu", "gelu_tanh"]
Results = tuple[Tensor, Tensor | None]


class _FusedGemvOp(Op):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"fused_gemv": FusedGemvKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gemv": FusedGemvFwdInterface}

    activation: Activation | None = None
    eps: float = 1e-6
    unit_offset: bool = False

    def _gemv(
        self,
        format: str,
        x: Tensor,
        matrices: Sequence[GemvWeight],
        norm_weight: Tensor | None,
        x_residual: Tensor | None,
        residual: Tensor | None,
        group_size: int = 0,
    ) -> Results:
        n = sum(one.rows for one in matrices)
        check_count(self.spec.name, "bytes in a row of scales", 4 * n)
        variant = FusedGemvVariant(
            format=format,
            dtype=dtype_name(x.dtype),
            k=x.shape[1],
            weights=len(matrices),
            group_size=group_size,
            bias=matrices[0].bias is not None,
            norm=norm_weight is not None,
            unit_offset=self.unit_offset and norm_weight is not None,
            x_residual=x_residual is not None,
            activation=self.activation,
            residual=residual is not None,
        )
        kernel = self.kernel_for("gemv", FusedGemvCall(variant=variant, device=x.device))
        results: Results = kernel(x, matrices, norm_weight, x_residual, residual, self.eps)
        return results


class FusedGemvFwdOp(_FusedGemvOp):
    """``gate(rms_norm(x + x_residual) @ weight.T + bias) + residual`` of one token, and ``x + x_residual``.

    All but the GEMV is optional; the norm applies if there is a ``norm_weight``. Up to three weights count
    as their concatenation, and all have a bias or none.

    Args:
        activation: With one, the result is that of the first half of the outputs, times the second half.
        eps: The norm's.
        unit_offset: Whether the norm scales by ``1 + norm_weight``.
    """

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        norm_weight: Tensor | None = None,
        x_residual: Tensor | None = None,
        residual: Tensor | None = None,
        weight2: Tensor | None = None,
        bias2: Tensor | None = None,
        weight3: Tensor | None = None,
        bias3: Tensor | None = None,
    ) -> Results:
        layers = (weight, bias), (weight2, bias2), (weight3, bias3)
        matrices = [GemvWeight(one, None, added, len(one)) for one, added in layers if one is not None]
        return self._gemv("half", x, matrices, norm_weight, x_residual, residual)


class FusedGemvFP8FwdOp(_FusedGemvOp):
    """`FusedGemvFwdOp` with one FP8 (e4m3) weight. It quantizes its input to FP8 as well.

    Args:
        per: What has a scale in the weight: a ``"row"``, or a ``"block"`` of 128 by 128. The input then has
            one scale, or one for each group of 128.
    """

    per: Literal["row", "block"] = "row"

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        norm_weight: Tensor | None = None,
        x_residual: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Results:
        matrices = [GemvWeight(weight, weight_scale, bias, len(weight))]
        return self._gemv(self.per, x, matrices, norm_weight, x_residual, residual)


class FusedGemvW4A16FwdOp(_FusedGemvOp):
    """`FusedGemvFwdOp` with int4 weights from `RepackInt4FwdOp`, of one group size."""

    def forward(
        self,
        x: Tensor,
        packed: Tensor,
        factors: Tensor,
        bias: Tensor | None = None,
        norm_weight: Tensor | None = None,
        x_residual: Tensor | None = None,
        residual: Tensor | None = None,
        packed2: Tensor | None = None,
        factors2: Tensor | None = None,
        bias2: Tensor | None = None,
        packed3: Tensor | None = None,
        factors3: Tensor | None = None,
        bias3: Tensor | None = None,
    ) -> Results:
        layers = (packed, factors, bias), (packed2, factors2, bias2), (packed3, factors3, bias3)
        matrices = [
            GemvWeight(values, scales, added, scales.shape[1])
            for values, scales, added in layers
            if values is not None and scales is not None
        ]
        return self._gemv("int4", x, matrices, norm_weight, x_residual, residual, x.shape[1] // len(factors))
