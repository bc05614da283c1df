"""Philox4x32-10 (Salmon et al., 2011), on any kind of 32-bit word: the kernel's, or the reference's."""

from collections.abc import Callable, Sequence
from typing import Any

DRAWS = 8
"""The 16-bit numbers that one counter gives."""

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def rounds(
    counter: Sequence[Any],
    key: Sequence[Any],
    multiply: Callable[[Any, int], tuple[Any, Any]],
    add: Callable[[Any, int], Any],
) -> list[Any]:
    """Return four random words. ``multiply`` gives a product's high and low word, and ``add`` wraps."""
    state = list(counter)
    for done in range(10):
        keys = [add(word, done * step % 2**32) for word, step in zip(key, _KEY_STEPS, strict=True)]
        first_high, first_low = multiply(state[0], _MULTIPLIERS[0])
        third_high, third_low = multiply(state[2], _MULTIPLIERS[1])
        state = [third_high ^ state[1] ^ keys[0], third_low, first_high ^ state[3] ^ keys[1], first_low]
    return state


def halves(words: Sequence[Any]) -> list[Any]:
    """Return the `DRAWS` numbers in four words."""
    return [half for word in words for half in (word & 0xFFFF, word >> 16)]


def threshold_and_scale(p: float) -> tuple[int, float]:
    """Return the draw below which dropout drops an element, and its factor for the others."""
    return round(p * 2**16), 1 / (1 - p) if p < 1 else 0.0
