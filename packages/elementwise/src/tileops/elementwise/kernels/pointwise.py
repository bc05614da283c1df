"""The family's formulas on the schedule of `tileops.tiles.pointwise`, with torch's promotion."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.elementwise.kernels.call_spec import Kind, PointwiseCall, PointwiseFwdInterface
from tileops.elementwise.kernels.formulas import FORMULAS, ROUND_NUMBERS
from tileops.tiles import maths, pin, pointwise
from tileops.tiles.broadcast import Pattern
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.pointwise import PointwiseConfig


class Variant(NamedTuple):
    """The facts of a call that a program is compiled for; see `PointwiseCall`."""

    formula: str
    kinds: tuple[Kind, ...]
    common: str
    dtype: str
    pattern: Pattern
    overlap: bool


class PointwiseKernel(Kernel, PointwiseFwdInterface):
    """The schedule for any shapes and strides."""

    replayable = True

    def __init__(self, variant: Variant, config: PointwiseConfig) -> None:
        self.init_config(config)
        self.kernel = formula(variant, config)
        self._dtype: torch.dtype = getattr(torch, variant.dtype)
        self._number = float if maths.is_float(variant.common) else int

    @classmethod
    def candidates(cls, call: PointwiseCall) -> Sequence[PointwiseConfig]:
        return pointwise.CONFIGS

    @classmethod
    def entry_for(cls, call: PointwiseCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        dtypes = dtype_name(call.common), dtype_name(call.dtype)
        variant = Variant(call.formula, call.kinds, *dtypes, call.pattern, overlap=call.arch >= 90)
        identity = variant, config or pointwise.CONFIGS[0]
        return identity, partial(cls, *identity)

    def forward(
        self,
        shape: tuple[int, ...],
        sizes: Sequence[int],
        tensors: Sequence[Tensor | None],
        numbers: Sequence[float],
    ) -> Tensor:
        first: Any = tensors[0]
        y: Tensor = first.new_empty(shape, dtype=self._dtype)
        self.kernel.on(y)(y, *(*tensors, None, None)[:3], *map(self._number, (*numbers, 0, 0, 0)[:3]), *sizes)
        return y


@program(EXPLICIT_PASSES, by_address=True)
def formula(variant: Variant, config: PointwiseConfig) -> Any:
    arithmetic = maths.arithmetic_type(variant.common)

    def promoted(value: Any, rounds: bool) -> Any:
        return pin(maths.rounded(value, variant.common) if rounds else maths.convert(value, arithmetic))

    def element(elements: Sequence[Any], numbers: Sequence[Any]) -> Any:
        given = {
            # A byte is exact in every float.
            "tensor": (promoted(e, e.dtype.bits > 8 or arithmetic != "float32") for e in elements),
            "number": (
                promoted(n, variant.formula in ROUND_NUMBERS or arithmetic != "float32") for n in numbers
            ),
        }
        arguments = [kind and next(given[kind]) for kind in variant.kinds]
        result = FORMULAS[variant.formula](maths.maths_for(variant.common), *arguments)
        return maths.convert(result.asobject() if hasattr(result, "asobject") else result, variant.dtype)

    stored = "uint8" if variant.dtype == "bool" else variant.dtype
    dtypes = stored, "float32" if arithmetic == "float32" else "int64"
    return pointwise.define(
        f"pointwise_{variant.formula}", element, variant.pattern, dtypes, config, variant.overlap
    )
