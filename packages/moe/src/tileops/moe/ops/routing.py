"""From tokens to their experts' rows, and back."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import ClassVar, Literal

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.moe.kernels.call_spec import (
    CombineCall,
    CombineFwdInterface,
    PermuteFwdInterface,
    RowsCall,
    TopKBwdInterface,
    TopKCall,
    TopKFwdInterface,
)
from tileops.moe.kernels.combine import CombineKernel
from tileops.moe.kernels.permute import PermuteKernel
from tileops.moe.kernels.top_k import TopKKernel
from tileops.moe.kernels.top_k_grad import TopKGradKernel
from tileops.tiles.host import check_count

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
Permuted = tuple[Tensor, Tensor, Tensor, Tensor | None]


class FusedTopKFwdOp(Op):
    """Return the weights and ids of each token's ``top_k`` experts, the best first, by score plus ``bias``.

    Args:
        scoring: The function from logits to scores. The weights are the scores without the bias.
        renormalize: Whether a token's weights are divided by their sum.
        scale: What they are then multiplied by.
        groups: Into how many groups of consecutive experts they are divided.
        top_groups: How many groups a token chooses from: those whose best two experts have the largest sum.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"top_k": TopKKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"top_k": TopKFwdInterface}

    top_k: int
    _: KW_ONLY
    scoring: Scoring = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1

    def forward(self, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        check_count(self.spec.name, "tokens", logits.shape[0])
        call = TopKCall(
            experts=logits.shape[1],
            groups=self.groups,
            scoring=self.scoring,
            biased=bias is not None,
            dtype=logits.dtype,
            device=logits.device,
        )
        kernel = self.kernel_for("top_k", call)
        results: tuple[Tensor, Tensor] = kernel(
            logits, bias, self.top_k, self.top_groups, self.renormalize, self.scale
        )
        return results


class FusedTopKBwdOp(Op):
    """The gradient of `FusedTopKFwdOp`'s logits. ``bias`` only chooses the experts, and so has none."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"top_k_grad": TopKGradKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"top_k": TopKBwdInterface}

    _: KW_ONLY
    scoring: Scoring = "softmax"
    renormalize: bool = True
    scale: float = 1.0

    def forward(self, grad_weights: Tensor, logits: Tensor, ids: Tensor) -> Tensor:
        check_count(self.spec.name, "tokens", logits.shape[0])
        call = TopKCall(
            experts=logits.shape[1],
            groups=1,
            scoring=self.scoring,
            biased=False,
            dtype=logits.dtype,
            device=logits.device,
        )
        grad: Tensor = self.kernel_for("top_k", call)(grad_weights, logits, ids, self.renormalize, self.scale)
        return grad


class MoEPermuteFwdOp(Op):
    """Return a row for each of ``ids``, sorted stably by expert; their end offsets; and each id's place.

    The fourth result is the same rows of ``x_scale``, or None. An id that is not among the ``experts`` from
    ``first_expert`` on has the place -1, and leaves a row of zeros past the last offset.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"permute": PermuteKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"permute": PermuteFwdInterface}

    experts: int
    _: KW_ONLY
    first_expert: int = 0

    def forward(self, x: Tensor, ids: Tensor, x_scale: Tensor | None = None) -> Permuted:
        check_count(self.spec.name, "ids", ids.numel())
        check_count(self.spec.name, "columns", max(x.shape[1], 0 if x_scale is None else x_scale.shape[1]))
        call = RowsCall(pairs=ids.numel(), width=x.shape[1], dtype=x.dtype, device=x.device)
        results: Permuted = self.kernel_for("permute", call)(x, ids, x_scale, self.experts, self.first_expert)
        return results


class MoECombineFwdOp(Op):
    """Return each token's sum of ``weights * rows[places]``, plus ``residual``.

    A place outside ``rows`` adds nothing.

    Args:
        weighted: Whether the weights count. They do not if the experts' inputs have had them.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"combine": CombineKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"combine": CombineFwdInterface}

    _: KW_ONLY
    weighted: bool = True

    def forward(
        self, rows: Tensor, weights: Tensor, places: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        check_count(self.spec.name, "tokens, rows or columns", max(places.shape[0], *rows.shape))
        call = CombineCall(
            pairs=places.numel(),
            width=rows.shape[1],
            dtype=rows.dtype,
            weighted=self.weighted,
            residual=residual is not None,
            device=rows.device,
        )
        kernel = self.kernel_for("combine", call)
        y: Tensor = (
            kernel(rows, weights, places) if residual is None else kernel(rows, weights, places, residual)
        )
        return y
