"""Torch's ways to state a stride, a padding or a dilation, in one form."""

from collections.abc import Sequence

PerAxis = int | tuple[int, ...]


def per_axis(value: PerAxis, rank: int) -> tuple[int, ...]:
    """Return a number for each of ``rank`` spatial axes."""
    return (value,) * rank if isinstance(value, int) else value


def paddings(padding: PerAxis | str, kernel: Sequence[int], dilation: PerAxis) -> list[tuple[int, int]]:
    """Return the zeros before and after each axis. Where ``"same"`` needs an odd count, more come after."""
    if padding == "same":
        reaches = [
            step * (size - 1) for size, step in zip(kernel, per_axis(dilation, len(kernel)), strict=True)
        ]
        return [(reach // 2, reach - reach // 2) for reach in reaches]
    return [(pad, pad) for pad in per_axis(0 if isinstance(padding, str) else padding, len(kernel))]
