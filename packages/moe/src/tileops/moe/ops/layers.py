"""Whole expert layers, made of other ops. Each stage rebinds ``rows``, which frees its input for the next."""

from dataclasses import KW_ONLY
from typing import Literal

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tileops.core import is_batch_invariant
from tileops.gemm import (
    GroupedGatedLinearFP8FwdOp,
    GroupedGemmFP8FwdOp,
    GroupedGemmMXFP4FwdOp,
    GroupedGemmW4A16FwdOp,
    GroupedLinearFwdOp,
    LinearFwdOp,
)
from tileops.moe.ops.base import ExpertsOp, LayerOp
from tileops.moe.ops.experts import (
    Activation,
    MoEGemvFP8FwdOp,
    MoEGemvFwdOp,
    MoEGemvMXFP4FwdOp,
    MoEReorderFwdOp,
)
from tileops.moe.ops.routing import FusedTopKFwdOp, Scoring
from tileops.moe.ops.training import MoEExpertsFwdOp
from tileops.quantization import QuantizeFwdOp, SiLUAndMulQuantizeFwdOp

Granularity = Literal["block", "row"]

_MIN_GEMV_TOKENS = 4
_MAX_GEMV_TOKENS = 16
_MIN_GATED_ROWS = 192  # Of an average expert. The gated GEMM pads each one's to a multiple of 64.


def _has_few_pairs(ids: Tensor, experts: int, *, fp8: bool = False) -> bool:
    """Return whether GEMVs are to serve, which they do until many pairs share an expert.

    A compiled graph for any count of tokens keeps to the GEMMs.
    """
    tokens, top_k = ids.shape
    most = max(experts // (2 * top_k), 1) if fp8 else max(experts // top_k, _MIN_GEMV_TOKENS)
    return _may_specialize(tokens <= min(most, _MAX_GEMV_TOKENS))


def _may_specialize(condition: bool) -> bool:
    """Return whether a condition on the token count may choose stages that round in a way of their own.

    It has to hold for every call that will take this way. Under batch invariance none may.
    """
    if is_batch_invariant():
        return False
    return statically_known_true(condition) if torch.compiler.is_compiling() else condition


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


class FusedMoEExpertsFwdOp(ExpertsOp):
    """Return each token's weighted sum of ``down[e] @ activation(gate_up[e] @ x)`` over its ``ids``.

    Each GEMM adds its bias. ``residual`` is added to the sum, and so is the output of a shared expert, whose
    weights are never transposed or quantized. With 16-bit weights and no biases, it has gradients.

    Args:
        first_expert: The id of the first expert in ``gate_up`` and ``down``. Ids of others add nothing.
        activation: ``"silu"``, ``"gelu"`` and ``"gelu_tanh"`` give ``f(gate) * up``, with the gate's rows
            first. ``"relu2"`` has no gate, and gives ``relu(up)**2``. ``"clamped_swiglu"`` is gpt-oss's
            ``(up + 1) * gate * sigmoid(1.702 * gate)``, with ``gate`` at most 7 and ``up`` within 7 of zero;
            its rows alternate between gate and up. ``"clamped_silu"`` is DeepSeek V4's: ``"silu"``, with
            ``gate`` at most 10 and ``up`` within 10 of zero.
        weights_on_input: Whether a routing weight multiplies the expert's input, and not its output.
        transposed: Whether 16-bit weights are stored as ``[experts, inputs, outputs]``.
        per: What has a scale in FP8 weights: a ``"block"`` of 128 by 128, or a ``"row"``.
    """

    _: KW_ONLY
    transposed: bool = False
    per: Granularity = "block"

    def __post_init__(self) -> None:
        super().__post_init__()
        target = self.target
        per_token: Literal["group", "row"] = "group" if self.per == "block" else "row"
        self._quantize = QuantizeFwdOp(per_token, target=target)
        self._silu_quantize = SiLUAndMulQuantizeFwdOp(per_token, target=target)
        self._gemm = GroupedLinearFwdOp(not self.transposed, target=target)
        dtypes = torch.bfloat16, torch.float16
        self._gemm_fp8 = {dtype: GroupedGemmFP8FwdOp(dtype, per=self.per, target=target) for dtype in dtypes}
        self._gated_fp8 = None
        if (
            self.per == "block"
            and self.activation in ("silu", "gelu", "gelu_tanh")
            and not self.weights_on_input
        ):
            self._gated_fp8 = GroupedGatedLinearFP8FwdOp(self.activation, target=target)
        self._shared = LinearFwdOp(target=target)
        self._trained = MoEExpertsFwdOp(
            first_expert=self.first_expert,
            activation=self.activation,
            weights_on_input=self.weights_on_input,
            transposed=self.transposed,
            target=target,
        )
        of_gemvs = {param.name: self.params[param.name] for param in MoEGemvFwdOp.spec.params}
        self._gemv = MoEGemvFwdOp(**of_gemvs, target=target)
        self._gemv_fp8 = MoEGemvFP8FwdOp(**of_gemvs, target=target)

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Tensor,
        down: Tensor,
        gate_up_scale: Tensor | None = None,
        down_scale: Tensor | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        residual: Tensor | None = None,
        shared_gate_up: Tensor | None = None,
        shared_down: Tensor | None = None,
    ) -> Tensor:
        experts = len(gate_up)
        if shared_gate_up is not None:
            residual = self._shared(
                self._activation(self._shared(x, shared_gate_up)), shared_down, None, residual
            )
        if gate_up_scale is not None and self.per == "block" and _has_few_pairs(ids, experts, fp8=True):
            of_fp8: Tensor = self._gemv_fp8(
                x, weights, ids, gate_up, down, gate_up_scale, down_scale, gate_up_bias, down_bias, residual
            )
            return of_fp8
        if gate_up_scale is not None:
            gemm = self._gemm_fp8[x.dtype]
            rows, scale = self._quantize(x)
            rows, offsets, places, scale = self._permute(experts, rows, ids, scale)
            has_long_groups = _may_specialize(rows.shape[0] >= _MIN_GATED_ROWS * experts)
            if self._gated_fp8 is not None and gate_up_bias is None and has_long_groups:
                rows, scale = self._gated_fp8(rows, gate_up, offsets, scale, gate_up_scale)
            else:
                rows = gemm(rows, gate_up, offsets, scale, gate_up_scale, gate_up_bias)
                if self._is_plain_silu:
                    rows, scale = self._silu_quantize(rows)
                else:
                    rows, scale = self._quantize(self._activate(experts, rows, weights, ids))
            rows = gemm(rows, down, offsets, scale, down_scale, down_bias)
        elif (
            gate_up_bias is None
            and down_bias is None
            and _needs_gradient(x, weights, gate_up, down, residual)
        ):
            trained: Tensor = self._trained(x, weights, ids, gate_up, down, residual)[0]
            return trained
        elif not self.transposed and _has_few_pairs(ids, experts):
            y: Tensor = self._gemv(x, weights, ids, gate_up, down, gate_up_bias, down_bias, residual)
            return y
        else:
            rows, offsets, places, _ = self._permute(experts, x, ids)
            rows = self._gemm(rows, gate_up, offsets, gate_up_bias)
            rows = self._activate(experts, rows, weights, ids)
            rows = self._gemm(rows, down, offsets, down_bias)
        combined: Tensor = self._combine(rows, weights, places, residual)
        return combined


class FusedMoEExpertsInt4FwdOp(ExpertsOp):
    """`FusedMoEExpertsFwdOp` on int4 weights: stacks of what `RepackInt4FwdOp` gives for each expert.

    With an order, as for GPTQ's ``desc_act``, column ``j`` of expert ``e`` multiplies input ``order[e, j]``.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._reorder = MoEReorderFwdOp(target=self.target)
        self._gemm = GroupedGemmW4A16FwdOp(target=self.target)

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Tensor,
        down: Tensor,
        gate_up_factors: Tensor,
        down_factors: Tensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        residual: Tensor | None = None,
        gate_up_order: Tensor | None = None,
        down_order: Tensor | None = None,
    ) -> Tensor:
        experts = len(gate_up)
        rows, offsets, places, _ = self._permute(experts, x, ids)
        if gate_up_order is not None:
            rows = self._reorder(rows, offsets, gate_up_order)
        rows = self._gemm(rows, gate_up, offsets, gate_up_factors, gate_up_bias)
        rows = self._activate(experts, rows, weights, ids)
        if down_order is not None:
            rows = self._reorder(rows, offsets, down_order)
        rows = self._gemm(rows, down, offsets, down_factors, down_bias)
        y: Tensor = self._combine(rows, weights, places, residual)
        return y


class FusedMoEExpertsMXFP4FwdOp(ExpertsOp):
    """`FusedMoEExpertsFwdOp` on MXFP4 weights, as a checkpoint of gpt-oss has them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._gemm = GroupedGemmMXFP4FwdOp(target=self.target)
        self._gemv = MoEGemvMXFP4FwdOp(**self.params, target=self.target)

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Tensor,
        down: Tensor,
        gate_up_scale: Tensor,
        down_scale: Tensor,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        experts = len(gate_up)
        if _has_few_pairs(ids, experts):
            y: Tensor = self._gemv(
                x, weights, ids, gate_up, down, gate_up_scale, down_scale, gate_up_bias, down_bias, residual
            )
            return y
        rows, offsets, places, _ = self._permute(experts, x, ids)
        rows = self._gemm(rows, gate_up, offsets, gate_up_scale, gate_up_bias)
        rows = self._activate(experts, rows, weights, ids)
        rows = self._gemm(rows, down, offsets, down_scale, down_bias)
        combined: Tensor = self._combine(rows, weights, places, residual)
        return combined


class FusedMoEFwdOp(LayerOp):
    """`FusedTopKFwdOp` and then `FusedMoEExpertsFwdOp`. ``logits`` covers the experts of all ranks."""

    top_k: int
    _: KW_ONLY
    scoring: Scoring = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    first_expert: int = 0
    activation: Activation = "silu"
    weights_on_input: bool = False
    transposed: bool = False
    per: Granularity = "block"

    def __post_init__(self) -> None:
        routing = dict(self.params)
        experts = {param.name: routing.pop(param.name) for param in FusedMoEExpertsFwdOp.spec.params}
        self._route = FusedTopKFwdOp(**routing, target=self.target)
        self._experts = FusedMoEExpertsFwdOp(**experts, target=self.target)

    def forward(
        self,
        x: Tensor,
        logits: Tensor,
        gate_up: Tensor,
        down: Tensor,
        bias: Tensor | None = None,
        gate_up_scale: Tensor | None = None,
        down_scale: Tensor | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        residual: Tensor | None = None,
        shared_gate_up: Tensor | None = None,
        shared_down: Tensor | None = None,
    ) -> Tensor:
        weights, ids = self._route(logits, bias)
        optional = gate_up_scale, down_scale, gate_up_bias, down_bias, residual, shared_gate_up, shared_down
        y: Tensor = self._experts(x, weights, ids, gate_up, down, *optional)
        return y
