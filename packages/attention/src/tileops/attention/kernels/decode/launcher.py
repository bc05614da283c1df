"""The host side of decode: the config, the number of splits, and the launches of `split_kv` and `combine`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from tileops.attention.kernels.call_spec import (
    MAX_NARROW_HEAD,
    MAX_TOKENS,
    AttentionCall,
    AttentionFwdInterface,
    Inputs,
)
from tileops.attention.kernels.common.arguments import ForwardArguments, InputArguments, forward_arguments
from tileops.attention.kernels.common.mma_attention import MmaConfig
from tileops.attention.kernels.common.variant import (
    NOT_INVARIANT,
    AttentionKernel,
    AttentionVariant,
    variant_of,
)
from tileops.attention.kernels.decode.combine import CombineLauncher
from tileops.attention.kernels.decode.combine_wide import WideCombineLauncher
from tileops.attention.kernels.decode.latent_wgmma import VALUE_DIM, LatentConfig, latent_wgmma
from tileops.attention.kernels.decode.split_kv import (
    TILE_OVERHEAD,
    SplitArguments,
    SplitConfig,
    split_kv,
)
from tileops.core import Program, is_batch_invariant
from tileops.tiles import ceil_div
from tileops.tiles.arguments import flatten

_RESERVED_SMEM = 1024  # What the driver keeps for each CTA.


def split_config(call: AttentionCall, tile_rows: int) -> SplitConfig:
    """Return the config with the largest KV blocks that fit, and as many stages as there is room for."""
    variant = variant_of(call)
    row_warps = tile_rows // 16
    widest = max(call.width, call.value_width)
    column_warps = 1 if widest <= 128 else 2 if widest <= 256 else 4
    # Each CTA leaves partial results to combine. Those of MLA are large, so it takes one CTA of more warps.
    ctas_per_sm = 2 if row_warps == 1 and column_warps < 4 and call.smem_budget > 160 * 1024 else 1
    smem_budget = (call.smem_budget + _RESERVED_SMEM) // ctas_per_sm - _RESERVED_SMEM
    if column_warps == 4:
        block_shapes = [(2 // row_warps, 32 * row_warps), (1, 32), (1, 16)]
    else:
        block_shapes = [(4 // column_warps, 32 if variant.stored_dim(widest) <= 64 else 16)]
    options = (
        MmaConfig(row_warps, key_warps, column_warps, warp_keys, stages)
        for key_warps, warp_keys in block_shapes
        for stages in (6, 5, 4, 3, 2)
    )
    return SplitConfig(next(one for one in options if one.smem_bytes(variant) <= smem_budget), ctas_per_sm)


class _Splits(NamedTuple):
    """How many splits there are, the cost of each if the host knows it, and whether one may cut a tile."""

    number: int
    cost: int = 0
    cuts_tiles: bool = True


class SplitLauncher:
    """Both launches, for the decode kernel and for the short sequences of a mixed batch.

    Args:
        program: Another than `split_kv` that has its splits. It may take ``more`` arguments.
    """

    def __init__(
        self, variant: AttentionVariant, config: SplitConfig, sm_count: int, program: Program | None = None
    ) -> None:
        self._program = program or split_kv(variant, config)
        self._may_cut = not variant.batch_invariant
        self._is_dense = variant.layout == "dense"
        self._combine: CombineLauncher | WideCombineLauncher
        if variant.value_dim > MAX_NARROW_HEAD:
            self._combine = WideCombineLauncher(variant, config.mma.tile_rows, config.partial_dtype(variant))
        else:
            self._combine = CombineLauncher(variant, config.mma.tile_rows)
        self._config = config
        self._sm_count = sm_count

    def load(self, q: Tensor) -> None:
        """Compile or load both programs, so that a later call need not."""
        self._program.on(q)
        self._combine.program.on(q)

    def launch(
        self, q: Tensor, forward: ForwardArguments, max_queries: int = MAX_TOKENS, more: tuple[Any, ...] = ()
    ) -> None:
        """Write the results of the sequences that have at most ``max_queries``."""
        sizes = forward.inputs
        ctas_per_split = sizes.kv_heads * ceil_div(sizes.group, self._config.mma.tile_rows)
        max_splits = max(self._sm_count * self._config.ctas_per_sm // ctas_per_split, 1)
        max_splits = self._combine.limit_splits(max_splits, ctas_per_split)
        if self._is_dense:
            splits = _dense_splits(
                sizes, self._config, max_splits, self._sm_count / ctas_per_split, self._may_cut
            )
        else:
            # Batch sizes tend to be powers of two, and such a number of splits then cuts fewer tiles.
            power_of_two = 1 << (max_splits.bit_length() - 1)
            splits = _Splits(power_of_two if power_of_two >= 0.9 * max_splits else max_splits)
        ctas = splits.number * ctas_per_split
        scratch = self._combine.new_scratch(q, ctas, ctas_per_split) if splits.cuts_tiles else None
        arguments = SplitArguments(forward, scratch, ctas, max_queries, dense_split_cost=splits.cost)
        self._program.on(q)(*flatten(arguments), *more)
        if scratch is not None:
            likely_parts = ceil_div(splits.number, sizes.batch)
            self._combine.launch(forward, scratch, ctas, ctas_per_split, likely_parts)


def _dense_splits(
    sizes: InputArguments, split: SplitConfig, max_splits: int, splits_for_all_sms: float, may_cut: bool
) -> _Splits:
    """Return the splits of a dense batch, whose lengths the host knows."""
    config = split.mma
    queries = sizes.q_tokens
    keys = sizes.k_tokens
    tile_tokens = config.tile_rows // min(sizes.group, config.tile_rows)
    tiles = sizes.batch * ceil_div(queries, tile_tokens)
    first_block = max(keys - queries - sizes.window_left, 0) // config.block_keys
    blocks = ceil_div(keys, config.block_keys) - first_block
    tile_cost = blocks + TILE_OVERHEAD
    tiles_per_split = ceil_div(tiles, max_splits)
    uncut_splits = ceil_div(tiles, tiles_per_split)
    # One CTA an SM is enough to keep memory busy, and whole tiles spare the second launch.
    if not may_cut or uncut_splits >= 0.9 * splits_for_all_sms or blocks <= 2 * split.min_split_cost:
        return _Splits(uncut_splits, tiles_per_split * tile_cost, cuts_tiles=False)
    split_cost = max(ceil_div(tiles * tile_cost, max_splits), split.min_split_cost)
    return _Splits(ceil_div(tiles * tile_cost, split_cost), split_cost)


class SplitKVKernel(AttentionKernel, AttentionFwdInterface):
    """The schedule for decode, on every GPU."""

    tuning_name = "tileops.attention.kernels.split_kv.SplitKVKernel"
    program: Callable[..., Program] = staticmethod(split_kv)

    def __init__(self, variant: AttentionVariant, config: SplitConfig, sm_count: int) -> None:
        super().__init__(variant, config, sm_count)
        self._launcher = SplitLauncher(variant, config, sm_count, self.program(variant, config))

    @classmethod
    def refusal(cls, call: AttentionCall) -> str | None:
        if is_batch_invariant():
            return NOT_INVARIANT
        return None if call.decode_rows else "takes only sequences with few queries"

    @classmethod
    def candidates(cls, call: AttentionCall) -> Sequence[SplitConfig]:
        config = split_config(call, call.decode_rows)
        return list(dict.fromkeys([config, replace(config, ctas_per_sm=1)]))

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        forward = forward_arguments(inputs)
        self._launcher.launch(inputs.q, forward)
        return forward.out, forward.lse


class LatentWgmmaKernel(SplitKVKernel):
    """The same splits on Hopper's WGMMA, for MLA with many heads."""

    supported_archs = (90,)
    preferred_over = ("split_kv",)
    program = staticmethod(latent_wgmma)

    @classmethod
    def refusal(cls, call: AttentionCall) -> str | None:
        if is_batch_invariant():
            return NOT_INVARIANT
        if not call.latent or call.value_width != VALUE_DIM:
            return f"takes only latents of {VALUE_DIM}"
        if call.group <= 16 and not call.many_latent_rows:
            return "needs more than 16 heads times queries a sequence"
        return None

    @classmethod
    def candidates(cls, call: AttentionCall) -> Sequence[SplitConfig]:
        return [LatentConfig()]
