"""Which configs of the swap-AB GEMM serve a call, and which of them does until it is tuned."""

from dataclasses import replace

from tileops.core import is_batch_invariant
from tileops.gemm.kernels.call_spec import GROUP, QuantizedGemmCall
from tileops.gemm.kernels.common.cost_model import resident_clusters
from tileops.gemm.kernels.swap_ab.config import (
    LARGE_BLOCK_N,
    SwapABConfig,
    step_cycles,
    tiles_in_a_wave,
    tiling_for,
)
from tileops.tiles import ceil_div
from tileops.tiles.pipeline import usable_smem
from tileops.tiles.tile import SWIZZLE_BYTES

_UNSWAPPED_BLOCK_MS = range(GROUP, 2 * GROUP + 1, GROUP)
_NARROW_BLOCK_MS = range(GROUP // 2, GROUP + 1, GROUP // 2)
_SMALL_BLOCK_MS = range(16, 65, 16)
_LARGE_BLOCK_MS = range(32, 257, 32)
_SMALL_GROUP_TOKENS = 40  # On average; some groups then have more than a small tile's 64.
_DECODE_GROUP_TOKENS = 10  # Likewise, for a tile of 16.
# The mean tokens of a group for which unswapped tiles pay. In between, a second tile is too empty.
_UNSWAPPED_GROUP_TOKENS = range(64, 129)
_LONG_GROUP_TOKENS = 192
# From here on, a scale for each token slows a swapped tile more than TMA's padding would.
_NARROW_TOKENS = 33
_LONG_K_STEPS = 64
_RESERVED_SMEM_BYTES = 1024  # What CUDA keeps for each CTA.

# The token counts at which FP8 blocks with a bias look for a split of K.
_FP8_SPLIT_TOKENS = range(17, 129)
_HALF_BLOCK_MS = range(32, 129, 32)
_LARGE_SPLITS = (2, 3, 4)
# These two are estimates. A split has to promise `_MIN_SPEED_UP`, since less would be within their error.
_REDUCE_CYCLES = 2500
_MEMORY_BYTES_PER_CYCLE = 18  # Of each SM, when all of them load.
_MIN_SPEED_UP = 1.2
# A large tile of int4, fitted on an H200: the least time for 64 inputs, by the panels of a K step; the same
# for each token, if the tensor cores set the pace; and a wave's reduction, for each CTA of a cluster.
_INT4_PANEL_US = {1: 0.27, 2: 0.19}
_INT4_TOKEN_US = 0.00265
_INT4_REDUCE_US = 1.0


def candidates(call: QuantizedGemmCall) -> list[SwapABConfig]:
    """Return the configs for a call, the default first.

    Under batch invariance all are swapped and none splits K, so they differ only in their tiles' sizes.
    """
    configs = _basic_candidates(call)
    if is_batch_invariant():
        return [config for config in configs if config.splits == 1]
    if call.groups and _can_unswap(call):
        unswapped = replace(_large_config(call), block_ms=_UNSWAPPED_BLOCK_MS)
        mean = ceil_div(call.m, call.groups)
        pays = mean in _UNSWAPPED_GROUP_TOKENS or mean >= _LONG_GROUP_TOKENS
        return [unswapped, *configs] if pays else [*configs, unswapped]
    if not call.groups and call.group_size and call.m > _SMALL_BLOCK_MS[0]:
        return list(dict.fromkeys([*_int4_candidates(call), *configs]))
    if _can_unswap(call):
        return list(dict.fromkeys([_best_for_blocks(call, configs[0]), *configs, _narrow_config(call)]))
    best = configs[0]
    splitting = _splitting_candidates(call)
    for config in splitting:
        if _call_cycles(call, config) * _MIN_SPEED_UP < _call_cycles(call, best):
            best = config
    return list(dict.fromkeys([best, *configs, *splitting]))


def gated_config(call: QuantizedGemmCall) -> SwapABConfig:
    """An unswapped tile, with a block of the gate and the same block of the up projection."""
    return replace(_large_config(call), block_ms=_UNSWAPPED_BLOCK_MS[-1:])


def batched_candidates(call: QuantizedGemmCall) -> list[SwapABConfig]:
    """Return the configs for a batch, the default first. None splits K."""
    small = _small_config(call, splits=1)
    large = _large_config(call)
    return [small, large] if call.m <= _SMALL_BLOCK_MS[-1] else [large, small]


def _can_unswap(call: QuantizedGemmCall) -> bool:
    return call.per == "block" and not call.bias and not is_batch_invariant()


def _count_k_steps(call: QuantizedGemmCall) -> int:
    return ceil_div(call.k * call.operands.itemsize, SWIZZLE_BYTES)


def _best_for_blocks(call: QuantizedGemmCall, basic: SwapABConfig) -> SwapABConfig:
    """Narrow tiles serve FP8 blocks where they fill the GPU at most once, and no split of K does better."""
    if call.m < _NARROW_TOKENS or basic.splits > 2:
        return basic
    tiles = ceil_div(call.m, 64) * ceil_div(call.n, GROUP)
    return _narrow_config(call) if tiles <= call.sm_count or call.m <= 64 else _large_config(call)


def _int4_candidates(call: QuantizedGemmCall) -> list[SwapABConfig]:
    """Return the large tiles, the fastest first. Up to 128 tokens leave room for K steps of two panels."""
    whole = _large_config(call)
    half = replace(whole, block_ms=_HALF_BLOCK_MS, panels=2)
    splits = [splits for splits in _LARGE_SPLITS if _count_k_steps(call) >= 8 * splits]
    configs = [whole, half, *(replace(half, splits=count) for count in splits)]
    configs += [replace(whole, splits=count) for count in splits[:1]]

    def time_us(config: SwapABConfig) -> float:
        block_m = tiling_for(config, call.sm_count, 0, call.m, call.n).block_m
        tiles = ceil_div(call.m, block_m) * ceil_div(call.n, config.block_n)
        panel_us: float = (_INT4_PANEL_US[config.panels] ** 4 + (block_m * _INT4_TOKEN_US) ** 4) ** 0.25
        reduce_us = _INT4_REDUCE_US * (config.splits + block_m / 128) if config.splits > 1 else 0
        tile_us = _count_k_steps(call) / config.splits * panel_us + reduce_us
        return ceil_div(tiles, tiles_in_a_wave(config, call.sm_count)) * tile_us

    return sorted(configs, key=time_us)


def _splitting_candidates(call: QuantizedGemmCall) -> list[SwapABConfig]:
    """Return the ways to spread a few tiles over the SMs, in one wave and with an SM for each CTA.

    In the FP8 mainloop a warpgroup waits for its own WGMMAs at each K step. So a narrow tile takes almost
    as long as a wide one, and it is a split of K that makes a call faster.
    """
    if call.groups or call.per != "block" or call.m not in _FP8_SPLIT_TOKENS:
        return []
    large = replace(_large_config(call), block_ms=_HALF_BLOCK_MS)
    configs = [_small_config(call, splits) for splits in (2, 4)]
    configs += [replace(large, splits=splits) for splits in _LARGE_SPLITS]
    return [
        config
        for config in configs
        if _count_k_steps(call) >= 4 * config.splits
        and ceil_div(call.m, config.block_ms[-1]) * ceil_div(call.n, config.block_n)
        <= resident_clusters(call.sm_count, config.splits)
    ]


def _call_cycles(call: QuantizedGemmCall, config: SwapABConfig) -> float:
    """Estimate a call that is not grouped. A small tile's K step takes as long as a large one's."""
    block_m = tiling_for(config, call.sm_count, 0, call.m, call.n).block_m
    waves = ceil_div(
        ceil_div(call.m, block_m) * ceil_div(call.n, config.block_n), tiles_in_a_wave(config, call.sm_count)
    )
    mainloop = waves * ceil_div(_count_k_steps(call), config.splits) * step_cycles(block_m)
    memory = call.n * call.k / (_MEMORY_BYTES_PER_CYCLE * call.sm_count)
    return max(mainloop, memory) + (_REDUCE_CYCLES if config.splits > 1 else 0)


def _basic_candidates(call: QuantizedGemmCall) -> list[SwapABConfig]:
    """Return those that every format has, the best first."""
    large = _large_config(call)
    n_tiles = ceil_div(call.n, 64)
    if call.m > max(_SMALL_GROUP_TOKENS * call.groups, _SMALL_BLOCK_MS[-1]):
        small = _small_config(call, splits=1)
        one_small_wave = not call.groups and ceil_div(call.m, _SMALL_BLOCK_MS[-1]) * n_tiles <= call.sm_count
        return [small, large] if one_small_wave else [large, small]
    k_steps = _count_k_steps(call)
    possible_splits = [splits for splits in (4, 2) if not call.groups and k_steps >= 4 * splits]
    # Half of the SMs can draw all of the bandwidth, but cannot dequantize int4 at that rate.
    if call.group_size:
        max_ctas = {2: 2.5 * call.sm_count, 4: (1.7 if k_steps >= 2 * _LONG_K_STEPS else 1.5) * call.sm_count}
    else:
        max_ctas = {2: (1 if k_steps >= _LONG_K_STEPS else 0.7) * call.sm_count, 4: 0.7 * call.sm_count}
    default_splits = next((splits for splits in possible_splits if n_tiles * splits <= max_ctas[splits]), 1)
    all_splits = dict.fromkeys([default_splits, 1, *possible_splits])
    fitted = [_small_config(call, splits) for splits in all_splits]
    others = [_small_config(call, splits, is_crowded=splits == 1) for splits in all_splits]
    return list(dict.fromkeys([*fitted, *others, large]))


def _large_config(call: QuantizedGemmCall) -> SwapABConfig:
    """One CTA on each SM, with two consumer warpgroups."""
    block_ms = _UNSWAPPED_BLOCK_MS if _can_unswap(call) and not call.groups else _LARGE_BLOCK_MS
    return SwapABConfig(
        LARGE_BLOCK_N, block_ms, splits=1, ctas_per_sm=1, smem_bytes=usable_smem(call.smem_budget)
    )


def _narrow_config(call: QuantizedGemmCall) -> SwapABConfig:
    """One CTA on each SM, with one consumer warpgroup on 64 tokens."""
    return replace(_large_config(call), block_n=64, block_ms=_NARROW_BLOCK_MS)


def _small_config(call: QuantizedGemmCall, splits: int, is_crowded: bool | None = None) -> SwapABConfig:
    """Several CTAs on each SM, with one consumer warpgroup.

    In 4-bit decode, a K step is four times as long for as many bytes, and more warps hide the dequantization.
    """
    four_bits = call.group_size > 0 or call.per == "mxfp4"
    decode = four_bits and call.m <= max(_SMALL_BLOCK_MS[0], _DECODE_GROUP_TOKENS * call.groups)
    # Unless the tiles crowd the GPU, PDL would put three CTAs on an SM while another SM idles.
    if is_crowded is None:
        is_crowded = call.groups > 0 or splits * ceil_div(call.n, 64) > 2 * call.sm_count
    ctas_per_sm = 3 if decode and is_crowded else 2
    return SwapABConfig(
        block_n=64,
        block_ms=_SMALL_BLOCK_MS[:1] if decode else _SMALL_BLOCK_MS,
        splits=splits,
        ctas_per_sm=ctas_per_sm,
        smem_bytes=usable_smem(call.smem_budget // ctas_per_sm - _RESERVED_SMEM_BYTES),
        panels=4 if decode else 1,
    )
