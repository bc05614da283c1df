"""The routed experts in 16 bits as autograd takes them, and their gradients.

Of the tensors that have a row for each pair, only the output of ``gate_up`` is saved. The backward pass
permutes and activates again, and needs no output of ``down``: a routing weight commutes with that GEMM.
"""

from dataclasses import KW_ONLY

from torch import Tensor

from tileops.gemm import GroupedGemmFwdOp, GroupedWeightBwdOp
from tileops.moe.ops.base import ExpertsOp
from tileops.moe.ops.experts import MoEActivationBwdOp, MoEActivationFwdOp
from tileops.moe.ops.routing import MoECombineFwdOp


class MoEExpertsFwdOp(ExpertsOp):
    """`FusedMoEExpertsFwdOp` in 16 bits and without biases. It also returns each row's ``gate_up`` output."""

    _: KW_ONLY
    transposed: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._gemm = GroupedGemmFwdOp(not self.transposed, target=self.target)

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Tensor,
        down: Tensor,
        residual: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        experts = len(gate_up)
        rows, offsets, places, _ = self._permute(experts, x, ids)
        rows = projected = self._gemm(rows, gate_up, offsets)
        rows = self._gemm(self._activate(experts, rows, weights, ids), down, offsets)
        return self._combine(rows, weights, places, residual), projected


class MoEExpertsBwdOp(ExpertsOp):
    """The gradients of `MoEExpertsFwdOp`; None for one that is not needed. The residual's is ``grad_y``."""

    _: KW_ONLY
    transposed: bool = False
    needs_x: bool = True
    needs_weights: bool = True
    needs_gate_up: bool = True
    needs_down: bool = True
    needs_residual: bool = False

    def __post_init__(self) -> None:
        target = self.target
        scales_output = not self.weights_on_input
        self._weighted = MoEActivationFwdOp(self.activation, scales_output=scales_output, target=target)
        self._through = MoEActivationBwdOp(self.activation, scales_output=scales_output, target=target)
        self._over_features = GroupedGemmFwdOp(self.transposed, target=target)
        self._over_tokens = GroupedWeightBwdOp(target=target)
        self._sum = MoECombineFwdOp(weighted=False, target=target)

    def forward(
        self,
        grad_y: Tensor,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Tensor,
        down: Tensor,
        projected: Tensor,
    ) -> tuple[Tensor | None, ...]:
        experts = len(gate_up)
        grad_x = grad_weights = grad_gate_up = grad_down = None
        grad_rows, offsets, places, _ = self._permute(experts, grad_y, ids)
        scales = self._weights_by_row(experts, weights, ids)
        if self.needs_down:
            grad_down = self._weight_grad(grad_rows, self._weighted(projected, scales), offsets)
        if self.needs_x or self.needs_weights or self.needs_gate_up:
            grad_rows = self._over_features(grad_rows, down, offsets)
            grad_rows, grad_scales = self._through(grad_rows, projected, scales)
        if self.needs_weights:
            by_pair = self._sum(grad_scales, weights.reshape(-1, 1), places.reshape(-1, 1))
            grad_weights = by_pair.view(weights.shape)
        if self.needs_gate_up:
            grad_gate_up = self._weight_grad(grad_rows, self._permute(experts, x, ids)[0], offsets)
        if self.needs_x:
            grad_x = self._sum(self._over_features(grad_rows, gate_up, offsets), weights, places)
        return grad_x, grad_weights, grad_gate_up, grad_down, grad_y if self.needs_residual else None

    def _weight_grad(self, grad_outputs: Tensor, inputs: Tensor, offsets: Tensor) -> Tensor:
        pair = (inputs, grad_outputs) if self.transposed else (grad_outputs, inputs)
        grad: Tensor = self._over_tokens(*pair, offsets)
        return grad
