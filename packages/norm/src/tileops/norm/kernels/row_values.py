"""What the row kernels share: what is compiled in, and the arithmetic on a thread's part of a row."""

from typing import Any, NamedTuple

import torch

from tileops.norm.kernels.call_spec import RowForm, RowNormCall
from tileops.tiles import T
from tileops.tiles.rows import RowLayout


class Variant(NamedTuple):
    """The facts of a call that a program is compiled for, apart from the width."""

    dtype: str
    param_dtype: str
    form: RowForm
    overlap: bool


def variant_of(call: RowNormCall) -> Variant:
    return Variant(name_of(call.dtype), name_of(call.param_dtype), call.form, overlap=call.arch >= 90)


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def row_stride(tensor: torch.Tensor | None, width: int) -> int:
    """Return how far apart the rows of a tensor lie."""
    return width if tensor is None or tensor.is_contiguous() else tensor.view(-1, width).stride(0)


def wide(value: Any) -> Any:
    return T.cast(value, "float32")


def deviation(layout: RowLayout, segment: Any, values: Any, i: Any, mean: Any) -> Any:
    """Return a held value less ``mean``, if there is one; 0 past the row's end."""
    if mean is None:
        return wide(values[i])
    inside = layout.holds(segment, i // layout.vector)
    return (
        wide(values[i]) - mean if inside is True else T.Select(inside, wide(values[i]) - mean, T.float32(0))
    )


def scaled(form: RowForm, value: Any, weights: Any, i: Any) -> Any:
    """Return ``value`` times a held weight."""
    if not form.weight:
        return value
    return value * (wide(weights[i]) + form.offset if form.offset else wide(weights[i]))
