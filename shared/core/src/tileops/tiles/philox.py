"""Philox4x32-10 (Salmon et al., 2011), for dropout: in a kernel, and with the same bits in torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileops.tiles.language import Expr, T, pin

DRAWS = 8
"""The 16-bit numbers that one counter gives."""

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def new_seed(like: Tensor) -> Tensor:
    """Draw a seed from torch's generator, so that ``manual_seed``, checkpointing and CUDA graphs work."""
    return torch.randint_like(like.new_empty((), dtype=torch.int64), 2**63 - 1)


def split(value: Expr) -> list[Expr]:
    """In a kernel, return the low and the high word of an int64."""
    return [pin(T.cast(value, "uint32")), pin(T.cast(value >> 32, "uint32"))]


def words(counter: Sequence[Expr], key: Sequence[Expr]) -> list[Expr]:
    """In a kernel, return the four random words of a counter of four, and a key of two."""

    def multiply(word: Expr, by: int) -> tuple[Expr, Expr]:
        return pin(T.call_pure_extern("uint32", "__umulhi", word, T.uint32(by))), pin(word * T.uint32(by))

    return _rounds(counter, key, multiply, lambda word, step: word + T.uint32(step))


def words_in_torch(counter: Sequence[Tensor], seed: Tensor) -> list[Tensor]:
    """`words` for the key of a seed. Each word is held in an int64."""

    def multiply(word: Tensor, by: int) -> tuple[Tensor, Tensor]:
        product = word * by  # It wraps, which keeps the 64 bits.
        return (product >> 32) % 2**32, product % 2**32

    return _rounds(counter, [seed % 2**32, (seed >> 32) % 2**32], multiply, lambda a, b: (a + b) % 2**32)


def _rounds(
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


def halves(four: Sequence[Any]) -> list[Any]:
    """Return the `DRAWS` numbers in four words."""
    return [half for word in four for half in (word & 0xFFFF, word >> 16)]


def threshold_and_scale(p: float) -> tuple[int, float]:
    """Return the draw below which dropout drops an element, and its factor for the others."""
    return round(p * 2**16), 1 / (1 - p) if p < 1 else 0.0
