"""The elementwise steps of the reductions' gradients, as kernels of `tileops.tiles.pointwise`.

A step takes its tensors, broadcast and in float32, and then its scalars. At kinks it chooses as torch does.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels.call_spec import ReduceBwdCall, ReduceBwdInterface
from tileops.tiles import Expr, T, pointwise
from tileops.tiles.broadcast import Pattern
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.maths import Precise, convert, cuda, upcast

_divide = Precise().divide
_TIED_AT_ZERO = 2  # Among the ties of a norm, which are else signs: it takes a share, and has no gradient.


def _unless(condition: Expr, value: Expr) -> Expr:
    return T.Select(condition, T.float32(0), value)


def _product(grad_times_product: Expr, x: Expr, zeros: Expr) -> Expr:
    """The product is that of the elements that are not zero."""
    only_zero = _unless(T.Or(zeros > 1, x != 0), grad_times_product)
    return T.Select(zeros == 0, _divide(grad_times_product, x), only_zero)


def _is_extreme_magnitude(x: Expr, norm: Expr) -> Expr:
    return T.Select(T.abs(x) == norm, T.Select(x > 0, 1, T.Select(x < 0, -1, _TIED_AT_ZERO)), 0)


def _norm(grad: Expr, x: Expr, norm: Expr, order: Expr) -> Expr:
    slope = cuda("copysignf", cuda("powf", _divide(T.abs(x), norm), order - 1), x)
    return _unless(T.Or(T.Or(x == 0, norm == 0), order == 0), grad * slope)


_STEPS: dict[str, Callable[..., Expr]] = {
    "share": lambda grad, count: _divide(grad, count),
    "add_share": lambda grad, other, count: other + _divide(grad, count),
    "through_sqrt": lambda grad, root: _unless(root == 0, _divide(grad, 2 * root)),
    "variance": lambda grad, x, mean, count, correction: (
        grad * (x - mean) * _divide(2, T.max(count - correction, 0))
    ),
    "one_for_zero": lambda x: T.Select(x == 0, T.float32(1), x),
    "is_zero": lambda x: T.Select(x == 0, 1, 0),
    "multiply": lambda a, b: a * b,
    "product": _product,
    "is_extreme": lambda x, extreme: T.Select(x == extreme, 1, 0),
    "is_extreme_magnitude": _is_extreme_magnitude,
    "share_of_ties": lambda grad, tie, tied: _unless(tie == _TIED_AT_ZERO, tie) * _divide(grad, tied),
    "norm_2": lambda grad, x, norm, order: _unless(norm == 0, grad * _divide(x, norm)),
    "norm": _norm,
}


class ReduceBwdKernel(Kernel, ReduceBwdInterface):
    """The kernel for any step and axes."""

    replayable = True

    def __init__(self, step: str, dtype: torch.dtype, pattern: Pattern, pdl: bool) -> None:
        self.kernel = reduce_bwd(step, dtype_name(dtype), pattern, pdl)
        self._dtype = dtype

    @classmethod
    def pdl_for(cls, call: ReduceBwdCall) -> bool:
        return call.arch >= 90

    def forward(
        self, shape: tuple[int, ...], sizes: Sequence[int], tensors: Sequence[Any], scalars: Sequence[float]
    ) -> Tensor:
        y: Tensor = tensors[0].new_empty(shape, dtype=self._dtype)
        self.kernel.on(y)(y, *(*tensors, None, None)[:3], *(*scalars, 0.0, 0.0, 0.0)[:3], *sizes)
        return y


@program(EXPLICIT_PASSES, by_address=True)
def reduce_bwd(step: str, dtype: str, pattern: Pattern, pdl: bool) -> Any:
    function = _STEPS[step]

    def element(elements: Sequence[Expr], scalars: Sequence[Expr]) -> Expr:
        arguments = [*(upcast(value) for value in elements if value is not None), *scalars]
        return convert(function(*arguments[: len(inspect.signature(function).parameters)]), dtype)

    name = f"reduce_bwd_{step}"
    return pointwise.define(name, element, pattern, (dtype, "float32"), pointwise.CONFIGS[0], pdl)
