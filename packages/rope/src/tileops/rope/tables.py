"""The cosines and sines of a model, as ``(length, rotary_dim / 2)`` tables in float32. Make them once.

Angles are computed in float64. In float32 they would be off by 0.004 at position 100000.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Device = torch.device | str | None


def rope_tables(
    rotary_dim: int, length: int, base: float = 10000.0, *, device: Device = None
) -> tuple[Tensor, Tensor]:
    """Return the tables without scaling.

    Args:
        rotary_dim: How many elements of a head are rotated.
        length: How many positions there are.
        base: A config's ``rope_theta``.
    """
    return _tables(_frequencies(rotary_dim, base, device), length)


def llama3_tables(
    rotary_dim: int,
    length: int,
    base: float = 500000.0,
    *,
    factor: float = 8.0,
    low_freq_factor: float = 1.0,
    high_freq_factor: float = 4.0,
    original_length: int = 8192,
    device: Device = None,
) -> tuple[Tensor, Tensor]:
    """Return the tables with Llama 3.1's scaling.

    A frequency with fewer than ``low_freq_factor`` periods in ``original_length`` positions is divided by
    ``factor``. One with more than ``high_freq_factor`` is kept, and those between are interpolated.
    """
    _check_positive(factor=factor, low_freq_factor=low_freq_factor, original_length=original_length)
    _check_below(low_freq_factor=low_freq_factor, high_freq_factor=high_freq_factor)
    frequencies = _frequencies(rotary_dim, base, device)
    periods = frequencies * original_length / math.tau
    ramp = (high_freq_factor - periods) / (high_freq_factor - low_freq_factor)
    return _tables(frequencies.lerp(frequencies / factor, ramp.clamp(0, 1)), length)


def yarn_tables(
    rotary_dim: int,
    length: int,
    base: float = 10000.0,
    *,
    factor: float,
    original_length: int,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    attention_factor: float | None = None,
    truncate: bool = True,
    device: Device = None,
) -> tuple[Tensor, Tensor]:
    """Return the tables with YaRN's scaling (Peng et al., 2023).

    The ramp covers the frequencies with ``beta_fast`` to ``beta_slow`` periods in ``original_length``
    positions, rounded outwards if ``truncate``. Both tables are multiplied by ``attention_factor``, which is
    ``1 + 0.1 ln(factor)`` unless given.
    """
    _check_positive(factor=factor, original_length=original_length, beta_slow=beta_slow)
    _check_below(beta_slow=beta_slow, beta_fast=beta_fast)
    frequencies = _frequencies(rotary_dim, base, device)
    first, last = (
        rotary_dim / 2 * math.log(original_length / (periods * math.tau), base)
        for periods in (beta_fast, beta_slow)
    )
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    pairs = torch.arange(len(frequencies), dtype=torch.float64, device=device)
    ramp = (pairs - first) / max(last - first, 1e-3)
    scale = 1 + 0.1 * math.log(max(factor, 1)) if attention_factor is None else attention_factor
    return _tables(frequencies.lerp(frequencies / factor, ramp.clamp(0, 1)), length, scale)


def longrope_tables(
    rotary_dim: int,
    length: int,
    base: float = 10000.0,
    *,
    short_factor: Sequence[float],
    long_factor: Sequence[float],
    factor: float,
    original_length: int,
    attention_factor: float | None = None,
    device: Device = None,
) -> tuple[Tensor, Tensor]:
    """Return the tables with LongRoPE's scaling (Ding et al., 2024), as ``(2, length, rotary_dim / 2)``.

    Each frequency is divided by its entry of ``short_factor`` in the first, and of ``long_factor`` in the
    second. ``factor`` is the model's longest context over ``original_length``. The tables are multiplied by
    ``attention_factor``, which is ``sqrt(1 + ln(factor) / ln(original_length))`` unless given.
    """
    _check_positive(factor=factor)
    if not 1 < original_length < math.inf:
        raise ValueError(f"original_length must be above 1, got {original_length!r}")
    frequencies = _frequencies(rotary_dim, base, device)
    if attention_factor is None:
        attention_factor = math.sqrt(1 + math.log(max(factor, 1), original_length))
    tables = []
    for name, divisors in (("short_factor", short_factor), ("long_factor", long_factor)):
        if len(divisors) != len(frequencies) or not all(0 < one < math.inf for one in divisors):
            raise ValueError(f"{name} must be {len(frequencies)} positive numbers, got {divisors!r}")
        tables.append(_tables(frequencies / frequencies.new_tensor(divisors), length, attention_factor))
    cos, sin = map(torch.stack, zip(*tables, strict=True))
    return cos, sin


def _frequencies(rotary_dim: int, base: float, device: Device) -> Tensor:
    if not isinstance(rotary_dim, int) or rotary_dim <= 0 or rotary_dim % 2:
        raise ValueError(f"rotary_dim must be a positive even int, got {rotary_dim!r}")
    if not 1 < base < math.inf:
        raise ValueError(f"base must be above 1, got {base!r}")
    return torch.pow(base, -torch.arange(0, rotary_dim, 2, dtype=torch.float64, device=device) / rotary_dim)


def _tables(frequencies: Tensor, length: int, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    if not isinstance(length, int) or length <= 0:
        raise ValueError(f"length must be a positive int, got {length!r}")
    angles = torch.arange(length, dtype=torch.float64, device=frequencies.device).outer(frequencies)
    return (angles.cos() * scale).float(), (angles.sin() * scale).float()


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive, got {value!r}")


def _check_below(**pair: float) -> None:
    (low, least), (high, most) = pair.items()
    if not least < most:
        raise ValueError(f"{low} must be below {high}, got {least!r} and {most!r}")
