"""The validator, which holds a package's code to its specs."""

from tileops.validator.levels import LEVELS, validate
from tileops.validator.package import Finding

__all__ = ["LEVELS", "Finding", "validate"]
