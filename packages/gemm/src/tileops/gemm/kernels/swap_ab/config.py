"""What a swap-AB program is compiled for, and the choice of its tile sizes and grid.

M counts tokens and N the weight's rows, as in the result, although WGMMA has them the other way round.
"""

from dataclasses import dataclass
from math import hypot
from typing import Literal, NamedTuple

from tileops.core import per_bucket
from tileops.gemm.kernels.call_spec import QuantizedGemmCall
from tileops.tiles import ceil_div
from tileops.tiles.pipeline import usable_smem
from tileops.tiles.tile import SWIZZLE_BYTES

LONG_GROUP = 256
"""Int4 weights with groups from this size on share a program."""
UNSWAPPED_BLOCK_MS = range(128, 257, 128)
"""The values of block M that mark a config as unswapped: whole blocks of the weight's scales."""

_SMALL_BLOCK_MS = range(16, 65, 16)
_LARGE_BLOCK_MS = range(32, 257, 32)
_SMALL_GROUP_TOKENS = 40  # On average; some groups then have more than a small tile's 64.
_DECODE_GROUP_TOKENS = 10  # Likewise, for a tile of 16.
_RESERVED_SMEM_BYTES = 1024  # What CUDA keeps for each CTA.

Scaling = Literal["none", "epilogue", "group", "block", "unswapped_block", "mxfp4"]


class SwapABVariant(NamedTuple):
    """What a program is compiled for.

    Attributes:
        quant_dtype: The 8-bit type of both operands, or empty.
        scaling: How they are scaled. Scales per row or tensor are applied in the ``epilogue``, and those per
            ``group`` or ``block`` at each K step. With ``unswapped_block``, the host passes the tokens as the
            weight and the weight as the tokens, which undoes the swap. A thread then needs two scales for a K
            step, and not one for each column of its accumulator. ``mxfp4`` is a weight in that format, and
            tokens in 16 bits.
        int4_group_size: For an int4 weight, how many inputs share a scale, up to `LONG_GROUP`; else 0.
    """

    dtype: str
    quant_dtype: str
    scaling: Scaling
    grouped: bool
    trans_b: bool
    has_bias: bool
    int4_group_size: int

    @property
    def int4(self) -> bool:
        return self.int4_group_size > 0

    @property
    def mxfp4(self) -> bool:
        return self.scaling == "mxfp4"

    @property
    def unswapped(self) -> bool:
        return self.scaling == "unswapped_block"

    @property
    def scales_each_step(self) -> bool:
        """Whether each K step has scales of its own."""
        return self.scaling in ("group", "block", "unswapped_block")


@dataclass(frozen=True)
class SwapABConfig:
    """A tile has ``block_n`` rows of the weight and one of ``block_ms`` tokens.

    Attributes:
        splits: The CTAs of a cluster, which split K.
        panels: How many times 128 bytes of each token a K step takes.
    """

    block_n: int
    block_ms: range
    splits: int
    ctas_per_sm: int
    smem_bytes: int
    panels: int = 1

    @property
    def consumer_warpgroups(self) -> int:
        return self.block_n // 64


def candidates(call: QuantizedGemmCall) -> list[SwapABConfig]:
    """Return the configs for a call, the default first."""
    large = _large_config(call)
    n_tiles = ceil_div(call.n, 64)
    if call.m > max(_SMALL_GROUP_TOKENS * call.groups, _SMALL_BLOCK_MS[-1]):
        small = _small_config(call, splits=1)
        one_small_wave = not call.groups and ceil_div(call.m, _SMALL_BLOCK_MS[-1]) * n_tiles <= call.sm_count
        return [small, large] if one_small_wave else [large, small]
    k_steps = ceil_div(call.k * call.operands.itemsize, SWIZZLE_BYTES)
    possible_splits = [splits for splits in (4, 2) if not call.groups and k_steps >= 4 * splits]
    # Half of the SMs can draw all of the bandwidth, but cannot dequantize int4 at that rate.
    max_ctas = (1.5 if call.group_size else 0.7) * call.sm_count
    default_splits = next((splits for splits in possible_splits if n_tiles * splits <= max_ctas), 1)
    all_splits = dict.fromkeys([default_splits, 1, *possible_splits])
    return [*(_small_config(call, splits) for splits in all_splits), large]


def _large_config(call: QuantizedGemmCall) -> SwapABConfig:
    """One CTA on each SM, with two consumer warpgroups."""
    unswapped = call.per == "block" and not (call.groups or call.bias)
    block_ms = UNSWAPPED_BLOCK_MS if unswapped else _LARGE_BLOCK_MS
    return SwapABConfig(128, block_ms, splits=1, ctas_per_sm=1, smem_bytes=usable_smem(call.smem_budget))


def _small_config(call: QuantizedGemmCall, splits: int) -> SwapABConfig:
    """Several CTAs on each SM, with one consumer warpgroup.

    In 4-bit decode, a K step is four times as long for as many bytes, and more warps hide the dequantization.
    """
    four_bits = call.group_size > 0 or call.per == "mxfp4"
    decode = four_bits and call.m <= max(_SMALL_BLOCK_MS[0], _DECODE_GROUP_TOKENS * call.groups)
    ctas_per_sm = 3 if decode and splits == 1 else 2
    return SwapABConfig(
        block_n=64,
        block_ms=_SMALL_BLOCK_MS[:1] if decode else _SMALL_BLOCK_MS,
        splits=splits,
        ctas_per_sm=ctas_per_sm,
        smem_bytes=usable_smem(call.smem_budget // ctas_per_sm - _RESERVED_SMEM_BYTES),
        panels=4 if decode else 1,
    )


class Tiling(NamedTuple):
    """The part of a tiling that is chosen at run time; see `arguments.SwapABArgs`."""

    block_m: int
    box_m: int
    clusters: int


def tiling_for(config: SwapABConfig, sm_count: int, groups: int, m: int, n: int) -> Tiling:
    """``groups`` is 0 for a GEMM that is not grouped."""
    step = config.block_ms.step
    n_tiles = ceil_div(n, config.block_n)
    wave = sm_count * config.ctas_per_sm
    block_m = min(ceil_div(m, step) * step, config.block_ms[-1])
    if groups:
        # A smaller tile leaves room for more stages, so it has at most four times an average group.
        block_m = min(block_m, max(ceil_div(4 * m, groups * step) * step, 32))
        if m < 384 * groups:
            block_m = min(block_m, 192)
        max_m_tiles = m // block_m + min(groups, m) + 1
        return Tiling(block_m, box_m=step, clusters=min(wave, max_m_tiles * n_tiles))
    if config.block_ms == UNSWAPPED_BLOCK_MS:  # The tokens are then along N.
        block_m = _block_m_by_n(n, config, wave, m)
    elif config.consumer_warpgroups > 1:
        block_m = _block_m_by_m(m, config, wave, n)
    tiles = ceil_div(m, block_m) * n_tiles
    # Under split-K a cluster has one tile. Else, the fewest CTAs that need no more waves than all SMs would.
    clusters = tiles if config.splits > 1 else ceil_div(tiles, ceil_div(tiles, wave))
    return Tiling(block_m, box_m=min(block_m, m), clusters=clusters)


def _best_block_m(m: int, config: SwapABConfig, wave: int, n: int) -> int:
    step = config.block_ms.step

    def cycles(block_m: int) -> float:
        """For one K step of each wave: a smooth maximum of the WGMMAs and the loads from L2."""
        waves = ceil_div(ceil_div(m, block_m) * ceil_div(n, config.block_n), wave)
        return waves * hypot(4 * block_m, 2.2 * (config.block_n + block_m))

    return min(range(min(ceil_div(m, step) * step, config.block_ms[-1]), 0, -step), key=cycles)


_block_m_by_m = per_bucket(_best_block_m)


@per_bucket
def _block_m_by_n(n: int, config: SwapABConfig, wave: int, m: int) -> int:
    return _best_block_m(m, config, wave, n)
