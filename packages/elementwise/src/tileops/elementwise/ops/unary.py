"""Pointwise functions of one tensor."""

from dataclasses import KW_ONLY
from typing import ClassVar, Literal

import torch
from torch import Tensor

from tileops.elementwise.ops.pointwise import Application, PointwiseOp


class _UnaryOp(PointwiseOp):
    """Its formula takes ``x``, then the params."""

    formula: ClassVar[str]
    strided_inputs = ("x",)

    def forward(self, x: Tensor) -> Tensor:
        return self._apply(*self._application(x))

    def _application(self, x: Tensor) -> Application:
        return self.formula, x, *self.params.values()


class ReluFwdOp(_UnaryOp):
    """``torch.relu``."""

    formula = "relu"


class GeluFwdOp(_UnaryOp):
    """``torch.nn.functional.gelu``."""

    approximate: Literal["none", "tanh"] = "none"

    def _application(self, x: Tensor) -> Application:
        return "gelu_tanh" if self.approximate == "tanh" else "gelu", x


class SiluFwdOp(_UnaryOp):
    """``torch.nn.functional.silu``."""

    formula = "silu"


class SigmoidFwdOp(_UnaryOp):
    """``torch.sigmoid``."""

    formula = "sigmoid"


class TanhFwdOp(_UnaryOp):
    """``torch.tanh``."""

    formula = "tanh"


class LeakyReluFwdOp(_UnaryOp):
    """``torch.nn.functional.leaky_relu``."""

    formula = "leaky_relu"

    negative_slope: float = 0.01


class EluFwdOp(_UnaryOp):
    """``torch.nn.functional.elu``."""

    formula = "elu"

    alpha: float = 1.0


class SeluFwdOp(_UnaryOp):
    """``torch.nn.functional.selu``."""

    formula = "selu"


class SoftplusFwdOp(_UnaryOp):
    """``torch.nn.functional.softplus``."""

    formula = "softplus"

    beta: float = 1.0
    threshold: float = 20.0


class MishFwdOp(_UnaryOp):
    """``torch.nn.functional.mish``."""

    formula = "mish"


class HardswishFwdOp(_UnaryOp):
    """``torch.nn.functional.hardswish``."""

    formula = "hardswish"


class HardsigmoidFwdOp(_UnaryOp):
    """``torch.nn.functional.hardsigmoid``."""

    formula = "hardsigmoid"


class HardtanhFwdOp(_UnaryOp):
    """``torch.nn.functional.hardtanh``."""

    formula = "hardtanh"

    min_val: float = -1.0
    max_val: float = 1.0


class ExpFwdOp(_UnaryOp):
    """``torch.exp``."""

    formula = "exp"


class Expm1FwdOp(_UnaryOp):
    """``torch.expm1``."""

    formula = "expm1"


class LogFwdOp(_UnaryOp):
    """``torch.log``."""

    formula = "log"


class Log1pFwdOp(_UnaryOp):
    """``torch.log1p``."""

    formula = "log1p"


class SqrtFwdOp(_UnaryOp):
    """``torch.sqrt``."""

    formula = "sqrt"


class RsqrtFwdOp(_UnaryOp):
    """``torch.rsqrt``."""

    formula = "rsqrt"


class ReciprocalFwdOp(_UnaryOp):
    """``torch.reciprocal``."""

    formula = "reciprocal"


class AbsFwdOp(_UnaryOp):
    """``torch.abs``."""

    formula = "abs"


class NegFwdOp(_UnaryOp):
    """``torch.neg``."""

    formula = "neg"


class SignFwdOp(_UnaryOp):
    """``torch.sign``."""

    formula = "sign"


class SinFwdOp(_UnaryOp):
    """``torch.sin``."""

    formula = "sin"


class CosFwdOp(_UnaryOp):
    """``torch.cos``."""

    formula = "cos"


class ErfFwdOp(_UnaryOp):
    """``torch.erf``."""

    formula = "erf"


class FloorFwdOp(_UnaryOp):
    """``torch.floor``."""

    formula = "floor"


class CeilFwdOp(_UnaryOp):
    """``torch.ceil``."""

    formula = "ceil"


class RoundFwdOp(_UnaryOp):
    """``torch.round``."""

    _: KW_ONLY
    decimals: int = 0

    def _application(self, x: Tensor) -> Application:
        if not self.decimals:
            return "round", x
        return (
            "round_to_fraction" if self.decimals > 0 else "round_to_multiple",
            x,
            10.0 ** abs(self.decimals),
        )


class TruncFwdOp(_UnaryOp):
    """``torch.trunc``."""

    formula = "trunc"


class IsnanFwdOp(_UnaryOp):
    """``torch.isnan``."""

    formula = "isnan"


class IsinfFwdOp(_UnaryOp):
    """``torch.isinf``."""

    formula = "isinf"


class IsfiniteFwdOp(_UnaryOp):
    """``torch.isfinite``."""

    formula = "isfinite"


class NanToNumFwdOp(_UnaryOp):
    """``torch.nan_to_num``."""

    nan: float | None = 0.0
    posinf: float | None = None
    neginf: float | None = None

    def _application(self, x: Tensor) -> Application:
        info = torch.finfo(x.dtype)
        posinf = info.max if self.posinf is None else self.posinf
        neginf = info.min if self.neginf is None else self.neginf
        return "nan_to_num", x, self.nan or 0.0, posinf, neginf


class LogicalNotFwdOp(_UnaryOp):
    """``torch.logical_not``."""

    formula = "logical_not"


class BitwiseNotFwdOp(_UnaryOp):
    """``torch.bitwise_not``."""

    def _application(self, x: Tensor) -> Application:
        return "logical_not" if x.dtype == torch.bool else "bitwise_not", x
