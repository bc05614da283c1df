"""The family's formulas in the kernel of `tileops.tiles.pointwise`, with torch's type promotion."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.elementwise.kernels.call_spec import Kind, PointwiseCall, PointwiseFwdInterface
from tileops.elementwise.kernels.formulas import FORMULAS, ROUNDS_SCALARS
from tileops.tiles import Expr, maths, pin, pointwise
from tileops.tiles.broadcast import Pattern
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.pointwise import PointwiseConfig


class PointwiseVariant(NamedTuple):
    """What a program is compiled for; see `PointwiseCall`."""

    formula: str
    kinds: tuple[Kind, ...]
    common_dtype: str
    out_dtype: str
    pattern: Pattern
    overlap: bool


class PointwiseKernel(Kernel, PointwiseFwdInterface):
    """The kernel for any shapes and strides."""

    replayable = True

    def __init__(self, variant: PointwiseVariant, config: PointwiseConfig) -> None:
        self.init_config(config)
        self.kernel = formula(variant, config)
        self._out_dtype: torch.dtype = getattr(torch, variant.out_dtype)
        self._scalar_type = float if maths.is_float(variant.common_dtype) else int

    @classmethod
    def candidates(cls, call: PointwiseCall) -> Sequence[PointwiseConfig]:
        return pointwise.CONFIGS

    @classmethod
    def variant_for(cls, call: PointwiseCall) -> PointwiseVariant:
        return PointwiseVariant(
            formula=call.formula,
            kinds=call.kinds,
            common_dtype=dtype_name(call.common),
            out_dtype=dtype_name(call.dtype),
            pattern=call.pattern,
            overlap=call.arch >= 90,
        )

    def forward(
        self,
        shape: tuple[int, ...],
        sizes: Sequence[int],
        tensors: Sequence[Tensor | None],
        numbers: Sequence[float],
    ) -> Tensor:
        first: Any = tensors[0]
        y: Tensor = first.new_empty(shape, dtype=self._out_dtype)
        # The program always takes three operands and three scalars.
        operands = (*tensors, None, None)[:3]
        scalars = map(self._scalar_type, (*numbers, 0, 0, 0)[:3])
        self.kernel.on(y)(y, *operands, *scalars, *sizes)
        return y


@program(EXPLICIT_PASSES, by_address=True)
def formula(variant: PointwiseVariant, config: PointwiseConfig) -> Any:
    compute_dtype = maths.arithmetic_type(variant.common_dtype)
    is_integer = compute_dtype != "float32"
    rounds_scalars = is_integer or variant.formula in ROUNDS_SCALARS

    def promote(value: Expr, rounds: bool) -> Expr:
        """Convert to the compute dtype; through the common dtype if ``rounds``."""
        if rounds:
            return pin(maths.rounded(value, variant.common_dtype))
        return pin(maths.convert(value, compute_dtype))

    def compute(elements: Sequence[Expr], scalars: Sequence[Expr]) -> Expr:
        promoted = {
            # A byte is exact in every float dtype, so it needs no rounding.
            "tensor": (promote(element, is_integer or element.dtype.bits > 8) for element in elements),
            "number": (promote(scalar, rounds_scalars) for scalar in scalars),
        }
        arguments = [None if kind is None else next(promoted[kind]) for kind in variant.kinds]
        result = FORMULAS[variant.formula](maths.maths_for(variant.common_dtype), *arguments)
        if hasattr(result, "asobject"):  # TVM's == and != return a proxy, not an expression.
            result = result.asobject()
        return maths.convert(result, variant.out_dtype)

    storage_dtype = "uint8" if variant.out_dtype == "bool" else variant.out_dtype
    dtypes = storage_dtype, "int64" if is_integer else "float32"
    name = f"pointwise_{variant.formula}"
    return pointwise.define(name, compute, variant.pattern, dtypes, config, variant.overlap)
