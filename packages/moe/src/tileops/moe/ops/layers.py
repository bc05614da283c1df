"""Whole expert layers, made of other ops."""

from dataclasses import KW_ONLY

import torch
from torch import Tensor

from tileops.core import Op, shared_op, tensor_core_roof
from tileops.elementwise import SiLUAndMulFwdOp
from tileops.gemm import GroupedGemmFP8FwdOp, GroupedGemmFwdOp
from tileops.moe.ops.routing import FusedTopKFwdOp, MoECombineFwdOp, MoEPermuteFwdOp, Scoring
from tileops.quantization import QuantizeFwdOp, SiLUAndMulQuantizeFwdOp


class _LayerOp(Op):
    def roof_key(self) -> str:
        return tensor_core_roof(self.last_call.indices["W"])


class FusedMoEExpertsFwdOp(_LayerOp):
    """Return each token's weighted sum of ``down[e] @ (silu(gate[e] @ x) * (up[e] @ x))`` over its ``ids``.

    ``gate_up`` has the gate's rows first. FP8 weights need a scale for each block of 128 by 128.

    Args:
        first_expert: The id of the first expert in ``gate_up`` and ``down``. Ids of others add nothing.
    """

    _: KW_ONLY
    first_expert: int = 0

    def __post_init__(self) -> None:
        target = self.target
        self._quantize = QuantizeFwdOp("group", target=target)
        self._gate_up = GroupedGemmFwdOp(target=target)
        self._down = GroupedGemmFwdOp(target=target)
        dtypes = torch.bfloat16, torch.float16
        self._gate_up_fp8 = {dtype: GroupedGemmFP8FwdOp(dtype=dtype, target=target) for dtype in dtypes}
        self._down_fp8 = {dtype: GroupedGemmFP8FwdOp(dtype=dtype, target=target) for dtype in dtypes}
        self._gate = SiLUAndMulFwdOp(target=target)
        self._gate_fp8 = SiLUAndMulQuantizeFwdOp("group", target=target)
        self._combine = MoECombineFwdOp(target=target)

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Tensor,
        down: Tensor,
        gate_up_scale: Tensor | None = None,
        down_scale: Tensor | None = None,
    ) -> Tensor:
        permute = shared_op(MoEPermuteFwdOp, len(gate_up), first_expert=self.first_expert, target=self.target)
        # Each stage rebinds `rows`, which frees the memory of its input for the next stage.
        if gate_up_scale is None:
            rows, offsets, places, _ = permute(x, ids)
            rows = self._gate_up(rows, gate_up, offsets)
            rows = self._gate(rows)
            rows = self._down(rows, down, offsets)
        else:
            rows, scale = self._quantize(x)
            rows, offsets, places, scale = permute(rows, ids, scale)
            rows = self._gate_up_fp8[x.dtype](rows, gate_up, offsets, scale, gate_up_scale)
            rows, scale = self._gate_fp8(rows)
            rows = self._down_fp8[x.dtype](rows, down, offsets, scale, down_scale)
        y: Tensor = self._combine(rows, weights, places)
        return y


class FusedMoEFwdOp(_LayerOp):
    """`FusedTopKFwdOp` and then `FusedMoEExpertsFwdOp`. ``logits`` covers the experts of all ranks."""

    top_k: int
    _: KW_ONLY
    scoring: Scoring = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    first_expert: int = 0

    def __post_init__(self) -> None:
        routing = {name: value for name, value in self.params.items() if name != "first_expert"}
        self._route = FusedTopKFwdOp(**routing, target=self.target)
        self._experts = FusedMoEExpertsFwdOp(first_expert=self.first_expert, target=self.target)

    def forward(
        self,
        x: Tensor,
        logits: Tensor,
        gate_up: Tensor,
        down: Tensor,
        bias: Tensor | None = None,
        gate_up_scale: Tensor | None = None,
        down_scale: Tensor | None = None,
    ) -> Tensor:
        y: Tensor = self._experts(x, *self._route(logits, bias), gate_up, down, gate_up_scale, down_scale)
        return y
