"""TileLang building blocks for kernel authors. Importing them does not import TileLang."""

from tileops.tiles.language import T, by_address, macro, pin

__all__ = ["T", "by_address", "macro", "pin"]
