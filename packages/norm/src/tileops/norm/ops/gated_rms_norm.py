"""The gated RMS norm that ends a linear attention or Mamba-2 layer, and its gradients."""

from dataclasses import KW_ONLY
from typing import Literal

from tileops.core import Op


class GatedRMSNormFwdOp(Op):
    """``rms_norm(x) * weight * activation(z)`` along the last axis, in float32 up to its one rounding."""

    eps: float = 1e-6
    _: KW_ONLY
    activation: Literal["silu", "sigmoid"] = "silu"
    norm_before_gate: bool = True
    group_size: int | None = None


class GatedRMSNormBwdOp(Op):
    """The gradients of `GatedRMSNormFwdOp`."""

    eps: float = 1e-6
    _: KW_ONLY
    activation: Literal["silu", "sigmoid"] = "silu"
    norm_before_gate: bool = True
    group_size: int | None = None
