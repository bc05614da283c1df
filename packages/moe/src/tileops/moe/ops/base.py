"""What the whole layers share."""

from dataclasses import KW_ONLY

from torch import Tensor

from tileops.core import Op, shared_op, tensor_core_roof
from tileops.elementwise import SiLUAndMulFwdOp
from tileops.moe.ops.experts import Activation, MoEActivationFwdOp
from tileops.moe.ops.routing import MoECombineFwdOp, MoEPermuteFwdOp, Permuted


class LayerOp(Op):
    """An op whose FLOPs are priced on the tensor cores, in the dtype of its weights."""

    def roof_key(self) -> str:
        indices = self.last_call.indices
        return tensor_core_roof(indices.get("W", indices["T"]))


class ExpertsOp(LayerOp):
    """The stages that do not depend on the weights' format."""

    _: KW_ONLY
    first_expert: int = 0
    activation: Activation = "silu"
    weights_on_input: bool = False

    def __post_init__(self) -> None:
        self._silu = SiLUAndMulFwdOp(target=self.target)
        self._activation = MoEActivationFwdOp(self.activation, target=self.target)
        self._combine = MoECombineFwdOp(weighted=not self.weights_on_input, target=self.target)

    @property
    def _is_plain_silu(self) -> bool:
        return self.activation == "silu" and not self.weights_on_input

    def _permute(self, experts: int, x: Tensor, ids: Tensor, x_scale: Tensor | None = None) -> Permuted:
        permute = shared_op(MoEPermuteFwdOp, experts, first_expert=self.first_expert, target=self.target)
        results: Permuted = permute(x, ids, x_scale)
        return results

    def _weights_by_row(self, experts: int, weights: Tensor, ids: Tensor) -> Tensor:
        return self._permute(experts, weights.reshape(-1, 1), ids.reshape(-1, 1))[0]

    def _activate(self, experts: int, rows: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """A routing weight on the input passes through ``gate_up``, which then has no bias."""
        scales = self._weights_by_row(experts, weights, ids) if self.weights_on_input else None
        activated: Tensor = self._silu(rows) if self._is_plain_silu else self._activation(rows, scales)
        return activated
