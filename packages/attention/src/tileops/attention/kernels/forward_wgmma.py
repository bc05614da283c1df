"""The Hopper forward pass for many queries: persistent, with TMA and WGMMA.

One warpgroup loads queries, keys and values, each into its own ring. Each of the others has 64 queries. In a
turn it starts the scores of one key tile and the sums of the one before, then works out the softmax while
those sums and the other warpgroups' products run. Turns go on across tiles of queries, so the tensor cores
are busy while a tile is stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tileops.attention.kernels import boxes, channels, coded, launch, softmax, strips, widening
from tileops.attention.kernels.call_spec import AttentionCall
from tileops.attention.kernels.channels import Item
from tileops.attention.kernels.forward_block import PAGE_PIECE, Block, ForwardConfig, end_of
from tileops.attention.kernels.forward_loads import load_all, widen_all
from tileops.attention.kernels.prefill import PrefillKernel
from tileops.attention.kernels.problem import Problem, Variant, attention_function
from tileops.attention.kernels.scores import Place, adjust, lane, once_if, warp_index
from tileops.attention.kernels.sequences import band_of, head_at
from tileops.attention.kernels.strips import Strips, round_up, tile_bytes
from tileops.core import Program, program
from tileops.tiles import T, macro, pin, wgmma
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.ring import largest_arena
from tileops.tiles.tile import STRIP, Tile


def _fitted(call: AttentionCall, config: ForwardConfig) -> ForwardConfig:
    """Return ``config`` with more slots, as far as there is room."""

    def fits(wish: ForwardConfig) -> bool:
        return wish.shared_bytes(launch.variant_of(call)) <= largest_arena(call.smem_budget)

    if call.layout == "paged" and not call.coded:
        config = replace(config, piece=config.keys if call.page_rows % config.keys == 0 else PAGE_PIECE)
    if not config.held and fits(replace(config, query_stages=2)):
        config = replace(config, query_stages=2)
    if fits(replace(config, staged=2)):
        config = replace(config, staged=2)
    return config


class ForwardWgmmaKernel(PrefillKernel):
    """The persistent TMA and WGMMA schedule."""

    supported_archs = (90,)

    @classmethod
    def refusal(cls, call: AttentionCall) -> str | None:
        if call.decode_rows or call.empty:
            return "needs many queries, and a key"
        if call.layout == "paged" and call.page_rows < PAGE_PIECE:
            return f"needs evenly spaced pages of a multiple of {PAGE_PIECE} tokens"
        return None

    @classmethod
    def config_for(cls, call: AttentionCall) -> ForwardConfig:
        return cls.candidates(call)[0]

    @classmethod
    def candidates(cls, call: AttentionCall) -> Sequence[ForwardConfig]:
        widest = max(call.width, call.value_width)
        if call.coded:  # Widening takes registers and shared memory.
            keys = 128 if widest <= 128 else 64 if widest <= 192 else 32
            return [_fitted(call, ForwardConfig(2, keys, held=False))]
        if call.value_width > 128 or call.width > 192:
            configs = [ForwardConfig(2, 64, held=False)]
        elif call.width > 128 or call.mask_dtype or call.layout == "paged":
            configs = [ForwardConfig(2, 128, held=False)]
        else:
            configs = [ForwardConfig(2, 128, held=True), ForwardConfig(2, 128, held=False)]
        if widest <= 64 and not call.mask_dtype:
            # A third warpgroup hides more of the softmax, but its taller tile fits a narrow band less well.
            configs.insert(int(call.narrow_band), ForwardConfig(3, 128, held=False))
        return [_fitted(call, config) for config in configs]

    @staticmethod
    def program(variant: Variant, config: ForwardConfig) -> Program:
        return forward_wgmma(variant, config)


@program(EXPLICIT_PASSES, by_address=True)
def forward_wgmma(variant: Variant, config: ForwardConfig) -> Any:
    return attention_function(_schedule, variant, config, backward=False)


@dataclass(frozen=True)
class _Registers:
    """What a multiplying thread holds. The operands are as `wgmma.start` takes them, in the first slots."""

    operands: tuple[Any, ...]
    scores: Any
    weights: Any
    sums: Any
    state: softmax.Softmax


@macro
def _schedule(p: Problem, config: ForwardConfig) -> None:
    variant, warps, (few, many) = p.variant, 4 * config.groups, config.registers(p.variant)
    writers, prelude = widening.WARPS if variant.coded else 1, coded.prelude_for(variant.coded)
    with T.Kernel(p.plan.blocks, threads=32 * warps + 128, name="forward_wgmma", prelude=prelude) as block:
        arena = T.alloc_shared((config.shared_bytes(variant),), "uint8")
        queries = channels.new_channel(0, tile_bytes(config.rows, variant.width), config.query_stages, warps)
        keys = channels.new_channel(
            queries.end, tile_bytes(config.keys, variant.width), config.key_stages, warps, writers
        )
        values = channels.new_channel(
            keys.end, tile_bytes(config.keys, variant.value_width), config.key_stages, warps, writers
        )
        scales: Any = vectors_at(p.results[1], 1, "float32") if variant.coded else None
        b = Block(p, config, arena, warp_index(), queries, keys, values, scales)
        wait_for_previous(True)
        if b.warp >= warps:
            T.set_max_nreg(few, 0)
            if variant.coded:
                widen_all(b, block, b.warp - warps)
            elif b.warp < warps + 3 and T.shuffle_elect(32):
                load_all(b, block, b.warp - warps)
        else:
            T.set_max_nreg(many, 1)
            _multiply_all(replace(b, p=replace(p, scale=pin(p.scale * scales[0, 0]))) if variant.coded else b)


def _value_dtype(variant: Variant) -> str:
    return widening.VALUE_DTYPE if variant.coded else variant.dtype


@macro
def _multiply_all(b: Block) -> None:
    p, config, variant = b.p, b.config, b.p.variant
    depth, columns = round_up(variant.width, 16), round_up(variant.value_width, STRIP)
    q_tile, k_tile = Tile(None, True, config.rows, depth), Tile(None, True, config.keys, depth, b.keys.start)
    v_tile = Tile(None, False, columns, config.keys, b.values.start)
    left = (
        T.alloc_local((depth // 4,), "uint32")
        if config.held
        else (q_tile, wgmma.describe(q_tile, b.arena, b.warp))
    )
    r = _Registers(
        (left, *[(tile, wgmma.describe(tile, b.arena)) for tile in (k_tile, v_tile)]),
        T.alloc_local((config.keys // 2,), "float32"),
        T.alloc_local((config.keys // 4,), "uint32"),
        T.alloc_local((columns // 2,), "float32"),
        softmax.new_softmax(),
    )
    factors, more = T.alloc_local((2,), "float32"), T.alloc_local((1,), "bool")
    number = T.alloc_local((1,), "int32")
    number[0] = 0
    more[0] = True
    channels.wait(b.keys)
    while more[0]:
        channels.wait(b.queries)
        if config.held:
            strips.load_rows(left, Strips(b.arena, b.queries.offset, config.rows), b.warp * 16)
            T.sync_warp()
            channels.release(b.queries)
        _start_turn(b, r, b.item(number[0] - 1).steps > 1)
        _conclude(b, r, b.item(number[0] - 1), factors)
        _weigh_turn(b, r, b.item(number[0]), 0)
        done = b.item(number[0] - 1)
        for _ in once_if(done.row + b.warp * 16 < end_of(config, done)):
            staging = (b.arena, b.values.end + b.warp * config.staged * boxes.STAGING, config.staged)
            boxes.store(p, p.out, done.run, (done.head, done.row + b.warp * 16), r.sums, factors, staging)
        strips.pack_all(_value_dtype(variant), r.weights, r.scores)
        item = b.item(number[0])
        for step in T.unroll(item.steps - 1, unroll_factor=1):
            _start_turn(b, r, step > 0)
            _weigh_turn(b, r, item, step + 1)
            softmax.rescale(r.sums, r.state)
            strips.pack_all(_value_dtype(variant), r.weights, r.scores)
        more[0] = item.steps > 0
        number[0] += 1
    T.tma_store_wait(0)


@macro
def _start_turn(b: Block, r: _Registers, add: Any) -> None:
    queries, keys, values = map(channels.in_slot, r.operands, (b.queries, b.keys, b.values))
    wgmma.start(r.scores, b.p.variant.dtype, queries, keys, False)
    channels.wait(b.values)
    wgmma.start(r.sums, _value_dtype(b.p.variant), r.weights, values, add)


@macro
def _weigh_turn(b: Block, r: _Registers, item: Item, step: Any) -> None:
    p, top = b.p, item.row + b.warp * 16
    T.wait_wgmma(1)
    T.warpgroup_fence_operand(r.scores)
    channels.release(b.keys)
    if not b.config.held:  # noqa: SIM102  (one is decided while tracing)
        if step == item.steps - 1:
            channels.release(b.queries)
    rows = [top + lane() // 4 + 8 * half for half in (0, 1)]
    inside = [row if p.variant.mask is None else T.min(row, item.length - 1) for row in rows]
    band, column = band_of(p, item.length, item.columns), pin((item.first + step) * b.config.keys)
    place = Place(band, item.index, (inside[0], inside[1]), (item.head, item.head), (top, top + 15), column)
    for _ in once_if(item.steps > 0) if type(step) is int else (0,):
        adjust(p, r.scores, place)
        softmax.weigh(p, r.scores, r.state, type(step) is int)
        T.warpgroup_fence_operand(r.scores)
        channels.wait(b.keys)
    T.wait_wgmma(0)
    T.warpgroup_fence_operand(r.sums)
    channels.release(b.values)


@macro
def _conclude(b: Block, r: _Registers, item: Item, factors: Any) -> None:
    """Store a finished tile's log-sum-exp, set its ``factors``, and start a new softmax."""
    for half in (0, 1):
        of_keys, factor = softmax.conclude(b.p, r.state, half)
        mass, share = softmax.with_sink(b.p, of_keys, item.head)
        factors[half] = factor * share * b.scales[1, 0] if b.p.variant.coded else factor * share
        row = item.row + b.warp * 16 + lane() // 4 + 8 * half
        if T.And(lane() % 4 == 0, row < end_of(b.config, item)):
            b.p.rows.vectors[head_at(b.p.rows, item.run, row, item.head), 0] = softmax.log_of(mass)
    softmax.reset(r.state)
