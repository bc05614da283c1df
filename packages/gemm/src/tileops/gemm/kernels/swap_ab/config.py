"""What a swap-AB program is compiled for, and the tile size and grid of a launch.

M counts tokens and N the weight's rows, as in the result, although WGMMA has them the other way round.
"""

from dataclasses import dataclass
from math import hypot
from typing import Literal, NamedTuple

from tileops.core import per_bucket
from tileops.gemm.kernels.call_spec import GROUP
from tileops.gemm.kernels.common.cost_model import resident_clusters
from tileops.tiles import ceil_div

LONG_GROUP = 256
"""Int4 weights with groups from this size on share a program."""
LARGE_BLOCK_N = 128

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
        activation: That of a gate, which is the first half of an unswapped weight's rows; see `gated`.
        batched: Whether both operands and the result have ``groups`` matrices, all of one size.
    """

    dtype: str
    quant_dtype: str
    scaling: Scaling
    grouped: bool
    trans_b: bool
    has_bias: bool
    int4_group_size: int
    activation: str | None = None
    batched: bool = False

    @property
    def int4(self) -> bool:
        return self.int4_group_size > 0

    @property
    def w4a8(self) -> bool:
        """Whether an int4 weight also has a scale for each output, and each token has one."""
        return self.int4 and self.scaling == "epilogue"

    @property
    def mxfp4(self) -> bool:
        return self.scaling == "mxfp4"

    @property
    def unswapped(self) -> bool:
        return self.scaling == "unswapped_block"

    @property
    def gated(self) -> bool:
        return self.activation is not None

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

    @property
    def unswapped(self) -> bool:
        """Whether block M counts whole or half blocks of the weight; see `SwapABVariant`."""
        return self.block_ms.step >= GROUP // 2

    @property
    def is_narrow(self) -> bool:
        """Whether it is an unswapped tile of only 64 tokens."""
        return self.unswapped and self.consumer_warpgroups == 1

    @property
    def scatters(self) -> bool:
        """Whether each CTA of a cluster reduces and stores a share of the tile, and not the first all."""
        return self.splits > 1 and self.consumer_warpgroups > 1


class Tiling(NamedTuple):
    """The part of a tiling that is chosen at run time; see `arguments.SwapABArgs`."""

    block_m: int
    box_m: int
    clusters: int


def tiling_for(config: SwapABConfig, sm_count: int, groups: int, m: int, n: int) -> Tiling:
    """``groups`` is 0 for a GEMM that is not grouped."""
    step = config.block_ms.step
    n_tiles = ceil_div(n, config.block_n)
    wave = tiles_in_a_wave(config, sm_count)
    block_m = min(ceil_div(m, step) * step, config.block_ms[-1])
    if groups and config.unswapped:  # The tokens are along N.
        max_n_tiles = n // config.block_n + min(groups, n) + 1
        return Tiling(block_m, box_m=min(block_m, m), clusters=min(wave, ceil_div(m, block_m) * max_n_tiles))
    if groups:
        # A smaller tile leaves room for more stages, so it has at most four times an average group.
        block_m = min(block_m, max(ceil_div(4 * m, groups * step) * step, 32))
        if m < 384 * groups:
            block_m = min(block_m, 192)
        max_m_tiles = m // block_m + min(groups, m) + 1
        return Tiling(block_m, box_m=step, clusters=min(wave, max_m_tiles * n_tiles))
    if config.unswapped:  # The tokens are then along N.
        block_m = _block_m_by_n(n, config, wave, m)
    elif config.consumer_warpgroups > 1:
        block_m = _block_m_by_m(m, config, wave, n)
    tiles = ceil_div(m, block_m) * n_tiles
    # Under split-K a cluster has one tile. Else, the fewest CTAs that need no more waves than all SMs would.
    clusters = tiles if config.splits > 1 else ceil_div(tiles, ceil_div(tiles, wave))
    return Tiling(block_m, box_m=min(block_m, m), clusters=clusters)


def tiles_in_a_wave(config: SwapABConfig, sm_count: int) -> int:
    """Return how many tiles the GPU has under way at once."""
    return resident_clusters(sm_count, config.splits) if config.scatters else sm_count * config.ctas_per_sm


def step_cycles(block_m: int) -> float:
    """For one K step of a large tile: a smooth maximum of the WGMMAs and the loads from L2."""
    return hypot(4 * block_m, 2.2 * (LARGE_BLOCK_N + block_m))


def _best_block_m(m: int, config: SwapABConfig, wave: int, n: int) -> int:
    step = config.block_ms.step

    def cycles(block_m: int) -> float:
        waves = ceil_div(ceil_div(m, block_m) * ceil_div(n, config.block_n), wave)
        return waves * step_cycles(block_m)

    return min(range(min(ceil_div(m, step) * step, config.block_ms[-1]), 0, -step), key=cycles)


_block_m_by_m = per_bucket(_best_block_m)


@per_bucket
def _block_m_by_n(n: int, config: SwapABConfig, wave: int, m: int) -> int:
    return _best_block_m(m, config, wave, n)
