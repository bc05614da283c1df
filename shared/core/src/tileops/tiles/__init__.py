"""TileLang building blocks for kernel authors. Importing them does not import TileLang."""

from tileops.tiles.language import T, macro, pin

__all__ = ["T", "macro", "pin"]
