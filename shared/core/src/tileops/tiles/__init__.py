"""TileLang building blocks for kernel authors. Importing them does not import TileLang."""

from tileops.tiles.language import Buffer, Expr, T, ceil_div, macro, pin, round_up

__all__ = ["Buffer", "Expr", "T", "ceil_div", "macro", "pin", "round_up"]
