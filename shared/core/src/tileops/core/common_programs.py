"""Whole programs of `tileops.tiles`, which several families launch as they are."""

from typing import Any

from tileops.core.program import program
from tileops.tiles.column_sum import define
from tileops.tiles.language import EXPLICIT_PASSES


@program(EXPLICIT_PASSES, by_address=True)
def column_sum(dtype: str, pdl: bool) -> Any:
    return define(dtype, pdl)
