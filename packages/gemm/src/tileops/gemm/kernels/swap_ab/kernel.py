"""The persistent, warp-specialized Hopper GEMM for quantized operands and for groups of tokens.

It swaps A and B: a consumer warpgroup has 64 rows of the weight on WGMMA's M axis, which is fixed, and the
tokens on its N axis. So each tile is only as wide as its group needs. A producer thread loads by TMA. With
scales for each K step, three more warps load those.

Many tokens get one CTA on each SM, with two consumer warpgroups. Few get several CTAs with one. If either
leaves SMs idle, the CTAs of a cluster split K.

Shared memory holds the pipeline's stages, then the scales of each stage, and then the epilogue's buffers.
`scheduler` hands out the tiles, `fp8`, `int4` and `mxfp4` have those types' mainloops, and `epilogue` stores.
`unswapped` stores such a tile, and `gated` one under a gate.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.gemm.kernels.call_spec import (
    GROUP,
    GatedFP8Call,
    GatedFP8FwdInterface,
    QuantizedGemmCall,
    QuantizedGemmFwdInterface,
)
from tileops.gemm.kernels.common.mxfp4 import PRELUDE as MXFP4_PRELUDE
from tileops.gemm.kernels.swap_ab import epilogue, fp8, gated, int4, mxfp4, split_k, unswapped
from tileops.gemm.kernels.swap_ab.arguments import SwapABArgs, swap_ab_function
from tileops.gemm.kernels.swap_ab.candidates import candidates, gated_config
from tileops.gemm.kernels.swap_ab.config import (
    LONG_GROUP,
    Scaling,
    SwapABConfig,
    SwapABVariant,
    tiling_for,
)
from tileops.gemm.kernels.swap_ab.scheduler import KRange, WorkTile, for_each_tile
from tileops.tiles import Buffer, Expr, T, ceil_div, cluster, macro, mma, pin, tma, wgmma
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.mainloop import Mainloop
from tileops.tiles.pipeline import MAX_STAGES, make_dynamic_pipeline
from tileops.tiles.ptxas import warp_uniform
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS, OperandTile
from tileops.tiles.warp import WARP_SIZE

# With two consumer warpgroups, the producer's warpgroup gives them most of its registers.
_PRODUCER_REGISTERS = 40
_CONSUMER_REGISTERS = 232
_PREFETCH_THREADS = 128

_SCALING: dict[str | None, Scaling] = {
    None: "none",
    "tensor": "epilogue",
    "row": "epilogue",
    "group": "group",
    "block": "block",
    "mxfp4": "mxfp4",
}


class SwapABKernel(Kernel, QuantizedGemmFwdInterface):
    """The persistent schedule with A and B swapped."""

    supported_archs = (90,)
    replayable = True
    by_bucket = True
    tuning_name = "tileops.gemm.kernels.by_tokens.TokensKernel"

    def __init__(self, variant: SwapABVariant, config: SwapABConfig, sm_count: int) -> None:
        self.init_config(config)
        if config.unswapped:
            variant = variant._replace(scaling="unswapped_block")
        self.kernel = gemm_swap_ab(variant, config)
        self._variant = variant
        self._sm_count = sm_count

    @classmethod
    def candidates(cls, call: QuantizedGemmCall) -> Sequence[SwapABConfig]:
        return candidates(call)

    @classmethod
    def variant_for(cls, call: QuantizedGemmCall) -> SwapABVariant:
        return SwapABVariant(
            dtype=dtype_name(call.dtype),
            quant_dtype=dtype_name(call.operands) if call.operands.itemsize == 1 else "",
            scaling=_SCALING[call.per],
            grouped=call.groups > 0,
            trans_b=call.trans_b,
            has_bias=call.bias,
            int4_group_size=call.group_size if call.group_size in (0, 32, 64, 128) else LONG_GROUP,
        )

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        offsets: Tensor | None,
        x_scale: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
    ) -> Tensor:
        return self.launch(x, weight, offsets, x_scale, weight_scale, bias, None)

    def launch(
        self,
        x: Tensor,
        weight: Tensor,
        offsets: Tensor | None,
        x_scale: Tensor | None,
        weight_scale: Tensor | None,
        bias: Tensor | None,
        y_scale: Tensor | None,
    ) -> Tensor:
        """`forward`, with the scales of the result's columns that W4A8 has."""
        variant = self._variant
        m = x.shape[:-1].numel()
        k = x.shape[-1] * x.itemsize // 2
        if variant.int4 and weight_scale is not None:
            row_scales, n, _ = weight_scale.shape[-3:]
            groups = row_scales if offsets is None else len(offsets)
            scale_stride = k // row_scales // SWIZZLE_ELEMENTS
        else:
            groups = 1 if offsets is None else len(offsets)
            n = weight.shape[1 if variant.mxfp4 else -2 if variant.trans_b else -1]
            scale_stride = int(x_scale is not None and x_scale.dim() > 0)
        y = x.new_empty((*x.shape[:-1], n), dtype=getattr(torch, variant.dtype))
        if variant.unswapped:
            x, weight = weight, x
            x_scale, weight_scale = weight_scale, x_scale
            m, n = n, m
        tiling = tiling_for(self.config, self._sm_count, groups if variant.grouped else 0, m, n)
        tensors = x, weight, y, offsets, x_scale, weight_scale, bias, y_scale
        self.kernel.on(x)(*tensors, groups, m, n, k, *tiling, scale_stride)
        return y


class GatedFP8Kernel(Kernel, GatedFP8FwdInterface):
    """The same schedule, unswapped, with the epilogue of `gated`."""

    supported_archs = (90,)
    replayable = True
    by_bucket = True

    def __init__(self, activation: str, config: SwapABConfig, sm_count: int) -> None:
        self.init_config(config)
        variant = SwapABVariant(
            dtype="bfloat16",  # TMA takes two FP8 values for one of these.
            quant_dtype="float8_e4m3fn",
            scaling="unswapped_block",
            grouped=True,
            trans_b=True,
            has_bias=False,
            int4_group_size=0,
            activation=activation,
        )
        self.kernel = gemm_swap_ab(variant, config)
        self._sm_count = sm_count

    @classmethod
    def config_for(cls, call: GatedFP8Call) -> SwapABConfig:
        return gated_config(call)

    def forward(
        self, x: Tensor, weight: Tensor, offsets: Tensor, x_scale: Tensor, weight_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        tokens = x.shape[0]
        groups, rows, k = weight.shape
        y = x.new_empty(tokens, rows // 2)
        y_scale = x_scale.new_empty(tokens, rows // (2 * GROUP))
        tiling = tiling_for(self.config, self._sm_count, groups, rows, tokens)._replace(box_m=GROUP)
        tensors = weight, x, y, offsets, weight_scale, x_scale, None, y_scale
        self.kernel.on(x)(*tensors, groups, rows, tokens, k // 2, *tiling, 0)
        return y, y_scale


@program(EXPLICIT_PASSES, by_address=True)
def gemm_swap_ab(variant: SwapABVariant, config: SwapABConfig) -> Any:
    return swap_ab_function(_schedule, variant, config)


def _stores_by_tma(variant: SwapABVariant) -> bool:
    return variant.unswapped and not variant.gated


def _smem_offsets(args: SwapABArgs) -> tuple[int, int]:
    """Return the bytes at which the stages' scales and the epilogue's buffers start."""
    storer = unswapped if _stores_by_tma(args.variant) else epilogue
    epilogue_start = args.config.smem_bytes - storer.smem_bytes(args.config)
    if args.variant.scales_each_step:  # A float for each row of 128 bytes adds a 32nd to the stages.
        return epilogue_start * 32 // 33 // SWIZZLE_BYTES * SWIZZLE_BYTES, epilogue_start
    return epilogue_start - MAX_STAGES * int4.stage_factor_bytes(args), epilogue_start


@macro
def _schedule(args: SwapABArgs) -> None:
    variant = args.variant
    config = args.config
    splits = config.splits
    consumer_warps = 4 * config.consumer_warpgroups
    large_tile = config.consumer_warpgroups > 1
    producer_warps = 4 if variant.scales_each_step or large_tile else 1
    scales_start, epilogue_start = _smem_offsets(args)
    with T.Kernel(
        args.clusters * splits,
        threads=32 * (consumer_warps + producer_warps),
        cluster_dims=splits if splits > 1 else None,
        prelude=cluster.PRELUDE + _prelude(variant),
        name="gemm_by_tokens",
    ) as cta:
        T.annotate_min_blocks_per_sm(config.ctas_per_sm)
        smem = T.alloc_shared((config.smem_bytes,), "uint8")

        # Prologue: set up the pipeline, and find this CTA's range of K.
        mainloop = _make_mainloop(args, smem, scales_start)
        smem_floats = T.view(smem, (config.smem_bytes // 4,), "float32")
        scales = fp8.StageScales(smem_floats, scales_start // 4)
        warp = mainloop.warp
        cluster_index = pin(cta // splits)
        rank = cta % splits
        total_k_steps = ceil_div(args.k, mainloop.b.k)
        first_k_step = pin(rank * total_k_steps // splits)
        k_range = KRange(first_k_step, steps=pin((rank + 1) * total_k_steps // splits - first_k_step))
        if not large_tile and not variant.grouped and not variant.batched:
            _prefetch_weights(args, cluster_index, first_k_step)
        T.pdl_sync()  # Wait for the previous kernel.

        if warp >= consumer_warps:
            # Producers: the first warp issues the TMA loads, and any others load the scales.
            if large_tile:
                T.dec_max_nreg(_PRODUCER_REGISTERS)
            if warp == consumer_warps:
                for_each_tile(args, cluster_index, partial(_load_tile, args, mainloop, scales_start, k_range))
                T.pdl_trigger()
            elif variant.scales_each_step:
                countdown = T.alloc_local((1,), "int32")
                countdown[0] = warp - consumer_warps - 1
                load_scales = partial(fp8.load_scales, args, mainloop.pipeline, scales, countdown, k_range)
                for_each_tile(args, cluster_index, load_scales)
            if splits > 1:  # The two barriers of the consumers' reduction count every thread of the cluster.
                T.sync_warp()
                T.cluster_sync()
                T.cluster_sync()
        else:
            # Consumers: the mainloop and then the epilogue of each tile.
            if large_tile:
                T.inc_max_nreg(_CONSUMER_REGISTERS)
            mma_loop = partial(_mma_loop, args, scales, scales_start)
            consume = partial(_consume_tile, args, mainloop, mma_loop, k_range.steps, epilogue_start, rank)
            for_each_tile(args, cluster_index, consume)
            if _stores_by_tma(variant):
                T.tma_store_wait(0)  # Shared memory must outlive this warp's last TMA stores.


def _prelude(variant: SwapABVariant) -> str:
    if variant.gated:
        return gated.PRELUDE
    if variant.unswapped:
        return mma.PRELUDE
    return MXFP4_PRELUDE if variant.mxfp4 else int4.PRELUDE


def _operand_tiles(args: SwapABArgs) -> tuple[OperandTile, OperandTile]:
    """Return WGMMA's A and B: the weights and the tokens of a stage."""
    variant = args.variant
    panels = args.config.panels
    weights = OperandTile(
        args.weight,
        k_major=variant.trans_b,
        mn=args.config.block_n,
        k=panels * (int4.PANEL_ELEMENTS if variant.int4 or variant.mxfp4 else SWIZZLE_ELEMENTS),
        packed_dtype=variant.quant_dtype,
    )
    tokens = OperandTile(
        args.x,
        k_major=True,
        mn=args.box_m,
        k=panels * SWIZZLE_ELEMENTS,
        offset=weights.end,
        allocated_mn=args.block_m,
        packed_dtype=variant.quant_dtype,
    )
    return weights, tokens


def _make_mainloop(args: SwapABArgs, smem: Buffer, total_bytes: int) -> Mainloop:
    """The lanes of a scale warp are producers too. An FP8 mainloop has only uniform registers to spare."""
    a, b = _operand_tiles(args)
    producers = 1 + WARP_SIZE if args.variant.scales_each_step else 1
    releases = a.mn // 16 * (WARP_SIZE if args.config.is_narrow else 1)
    pipeline = make_dynamic_pipeline(0, b.end, total_bytes, releases, producers)
    warp = pin(T.get_warp_idx_sync())
    of_a, of_b = wgmma.make_descriptor(a, smem, warp), wgmma.make_descriptor(b, smem)
    descriptors = warp_uniform(of_a), warp_uniform(of_b)
    return Mainloop(smem, a, b, pipeline, warp_uniform(warp), descriptors)


def _mma_loop(
    args: SwapABArgs, scales: fp8.StageScales, scales_start: int, tile: WorkTile
) -> Callable[..., None] | None:
    """Return the consumers' loop over K, or None where the plain one serves: for 16 bits and int8."""
    if args.variant.int4:
        return partial(int4.mma_loop, args, scales_start)
    if args.variant.mxfp4:
        return partial(mxfp4.mma_loop, args, tile)
    if args.variant.quant_dtype == "float8_e4m3fn":
        return partial(fp8.mma_loop, args, scales)
    return None


@macro
def _prefetch_weights(args: SwapABArgs, n_tile: Expr, first_k_step: Expr) -> None:
    """Prefetch this CTA's first weights into L2, which it may do before the previous kernel is done."""
    weight = args.x if args.variant.unswapped else args.weight
    thread = T.get_thread_binding()
    for step in T.unroll(2 if args.variant.int4 else 4):
        line = step * _PREFETCH_THREADS + thread
        if args.variant.int4:  # A row of the packed weight has four cache lines.
            matrix = T.min(n_tile, weight.shape[0] - 1)
            row = first_k_step * 4 * args.config.panels + line // 4
            column = line % 4 * SWIZZLE_ELEMENTS
        else:  # Eight K steps of each of the tile's first 64 rows.
            matrix = 0
            row = n_tile * (args.block_m if args.variant.unswapped else 64) + line // 8
            column = (first_k_step + line % 8) * SWIZZLE_ELEMENTS
        if T.And(thread < _PREFETCH_THREADS, T.And(row < weight.shape[1], column < weight.shape[2])):
            T.prefetch_l2(weight[matrix, row, column])


@macro
def _load_tile(
    args: SwapABArgs, mainloop: Mainloop, scales_start: int, k_range: KRange, tile: WorkTile
) -> None:
    """The producer's loop over K. Only the elected thread advances in the pipeline; it is always the same."""
    pipeline = mainloop.pipeline
    panels = args.config.panels
    k_steps = k_range.steps_of(args, tile)
    boxes = _count_boxes(args, tile)
    box_stride = args.m // 2 if args.variant.gated else args.box_m
    # The operand that has a matrix for each group.
    a_matrix, b_matrix = (0, tile.group) if args.variant.unswapped else (tile.group, 0)
    if args.variant.batched:
        b_matrix = tile.group
    nbytes = mainloop.a.end + int4.stage_factor_bytes(args) + boxes * panels * args.box_m * SWIZZLE_BYTES
    token_panel = replace(mainloop.b, k=SWIZZLE_ELEMENTS)
    if args.variant.mxfp4:
        mxfp4.prefetch_scales(args, tile)
    if T.shuffle_elect(32):
        for step in T.unroll(k_steps, unroll_factor=1):
            k = (k_range.first + step) * mainloop.b.k
            pipeline.producer_acquire()
            pipeline.producer_expect(nbytes)
            if args.variant.int4:
                int4.load_weights(args, mainloop, scales_start, tile, k_range.first + step)
            elif args.variant.mxfp4:
                mxfp4.load_weights(args, mainloop, tile, k_range.first + step)
            else:
                _load_box(mainloop, mainloop.a, a_matrix, tile.first_column, k, 0)
            for box in T.unroll(boxes, unroll_factor=1):
                for panel in tuple(range(panels)):
                    token = tile.first_token + box * box_stride
                    offset = (panel * args.block_m + box * args.box_m) * SWIZZLE_BYTES
                    _load_box(mainloop, token_panel, b_matrix, token, k + panel * SWIZZLE_ELEMENTS, offset)
            pipeline.advance()
    T.sync_warp()


def _count_boxes(args: SwapABArgs, tile: WorkTile) -> Expr:
    """Return how many TMA loads the tokens of a stage take."""
    if args.variant.gated:
        return 2
    if args.variant.grouped and not args.variant.unswapped:
        return pin(T.truncdiv(tile.padded_tokens, args.box_m))
    return 1


def _load_box(mainloop: Mainloop, box: OperandTile, matrix: Expr, row: Expr, k: Expr, offset: Expr) -> None:
    """Start a TMA load into the current stage, ``offset`` bytes after the place of ``box``."""
    pipeline = mainloop.pipeline
    tma.load_operand(box, matrix, row, k, mainloop.smem, pipeline.offset + offset, pipeline.full_barrier)


@macro
def _consume_tile(
    args: SwapABArgs,
    mainloop: Mainloop,
    mma_loop: Callable[[WorkTile], Callable[..., None] | None],
    k_steps: Expr,
    epilogue_start: int,
    rank: Expr,
    tile: WorkTile,
) -> None:
    variant = args.variant
    has_weight = tile.group < args.groups if variant.grouped else True
    # A group's last tile may have no rows for the second warpgroup.
    is_idle = False
    if variant.grouped and variant.unswapped:
        is_idle = tile.first_column + mainloop.warp // 4 * wgmma.M >= tile.column_end
    if has_weight:
        if is_idle:
            mainloop.skip(k_steps)
        else:
            _multiply_tile(args, mainloop, mma_loop(tile), k_steps, epilogue_start, rank, tile)
    elif variant.gated:
        gated.store_zeros(args, tile, mainloop.warp)
    else:
        epilogue.store_zeros(args, tile)


@macro
def _multiply_tile(
    args: SwapABArgs,
    mainloop: Mainloop,
    mma_loop: Callable[..., None] | None,
    k_steps: Expr,
    epilogue_start: int,
    rank: Expr,
    tile: WorkTile,
) -> None:
    config = args.config
    smem = mainloop.smem
    block_ms = tuple(config.block_ms)

    # Mainloop.
    acc = T.alloc_local((block_ms[-1] // 2,), "int32" if args.variant.quant_dtype == "int8" else "float32")
    stored = split_k.share_of(args, tile, rank) if config.scatters else tile
    inputs = epilogue.load_inputs(args, stored, mainloop.warp)
    narrowed = replace(mainloop, b=replace(mainloop.b, mn=tile.padded_tokens))
    narrowed.mma(k_steps, acc, block_ms, mma_loop)

    # Epilogue.
    if args.variant.gated:
        gated.store(args, smem, epilogue_start, tile, mainloop.warp, acc)
    elif args.variant.unswapped:
        unswapped.store(args, smem, epilogue_start, tile, mainloop.warp, acc)
    elif config.scatters:
        total = split_k.reduce_scatter(args, smem, tile, stored, acc)
        epilogue.store(args, smem, epilogue_start, stored, mainloop.warp, total, inputs)
    elif config.splits > 1:  # The cluster's first CTA has the sum.
        total = epilogue.reduce_splits(args, smem, epilogue_start, acc, rank)
        if rank == 0:
            epilogue.store(args, smem, epilogue_start, tile, mainloop.warp, total, inputs)
    else:
        epilogue.store(args, smem, epilogue_start, tile, mainloop.warp, acc, inputs)
