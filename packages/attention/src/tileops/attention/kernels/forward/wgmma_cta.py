"""A CTA of `forward_wgmma`: its tile sizes, register budgets and shared memory, and the choice among them."""

from dataclasses import dataclass, replace

from tileops.attention.kernels.call_spec import AttentionCall
from tileops.attention.kernels.common.problem import ForwardProblem
from tileops.attention.kernels.common.tma_copy import STORE_BUFFER_BYTES
from tileops.attention.kernels.common.variant import AttentionVariant, variant_of
from tileops.attention.kernels.common.work_queue import QUEUE_BYTES, WorkQueue, WorkTile
from tileops.tiles import Buffer, Expr, T, wgmma
from tileops.tiles.pipeline import Pipeline, usable_smem
from tileops.tiles.tile import tile_bytes

PRODUCER_WARPS = 4
MIN_PAGE_BOX_ROWS = 16
"""The fewest keys that one TMA load takes from a paged cache. Smaller pages are left to `forward_mma`."""


@dataclass(frozen=True)
class RegisterBudget:
    """The registers of a thread in each role.

    Summed over the warpgroups they must not pass what the CTA starts with, or ``setmaxnreg.inc`` waits for
    ever. That is 3 * 168 with two consumers, and 4 * 128 with three.
    """

    producer: int
    consumer: int


_TWO_CONSUMERS = RegisterBudget(producer=24, consumer=240)
_THREE_CONSUMERS = RegisterBudget(producer=32, consumer=160)
_SMALL_PAGES = RegisterBudget(producer=40, consumer=232)  # The producer gathers several pages for a block.
_FP8_CACHE = RegisterBudget(producer=104, consumer=200)  # Its upcast takes a fifth longer with 56.


@dataclass(frozen=True)
class SmemLayout:
    """The byte at which each part of shared memory starts. The pipelines of Q, K and V come before them."""

    store_start: int
    fp8_blocks: int
    queue: int
    end: int


@dataclass(frozen=True)
class ForwardWgmmaConfig:
    """The tile sizes and the depth of each buffer.

    Attributes:
        consumer_warpgroups: Each has 64 rows of the Q tile.
        block_keys: The rows of a block of K or V.
        q_in_registers: Whether Q K^T takes Q from registers, so that it reads only K from shared memory.
        page_box_rows: The keys that one TMA load takes from a page of a 16-bit cache, or else 0.
        q_stages: At most 2, which is what the work queue has entries for.
        store_buffers: How many panels (64 columns) of O a warp can be storing at once.
    """

    consumer_warpgroups: int
    block_keys: int
    q_in_registers: bool
    page_box_rows: int = 0
    q_stages: int = 1
    kv_stages: int = 2
    store_buffers: int = 1

    @property
    def consumer_warps(self) -> int:
        return 4 * self.consumer_warpgroups

    @property
    def tile_rows(self) -> int:
        return self.consumer_warpgroups * wgmma.M

    @property
    def max_pack(self) -> int:
        """The most heads that the rows of a tile can be shared out to, in whole warps."""
        return self.consumer_warps & -self.consumer_warps

    @property
    def gathers(self) -> bool:
        """Whether a block of K or V is several TMA boxes, each in a page of its own."""
        return 0 < self.page_box_rows < self.block_keys

    def register_budget(self, variant: AttentionVariant) -> RegisterBudget:
        if variant.fp8_cache:
            return _FP8_CACHE
        if self.consumer_warpgroups == 3:
            return _THREE_CONSUMERS
        return _SMALL_PAGES if self.gathers and not self.q_in_registers else _TWO_CONSUMERS

    def stage_bytes(self, variant: AttentionVariant) -> tuple[int, int, int]:
        """Return the size of a stage of Q, of K and of V."""
        return (
            tile_bytes(self.tile_rows, variant.head_dim),
            tile_bytes(self.block_keys, variant.head_dim),
            tile_bytes(self.block_keys, variant.value_dim),
        )

    def smem_layout(self, variant: AttentionVariant) -> SmemLayout:
        q_bytes, k_bytes, v_bytes = self.stage_bytes(variant)
        store_start = self.q_stages * q_bytes + self.kv_stages * (k_bytes + v_bytes)
        fp8_blocks = store_start + self.consumer_warps * self.store_buffers * STORE_BUFFER_BYTES
        queue = fp8_blocks + ((k_bytes + v_bytes) // 2 if variant.fp8_cache else 0)
        return SmemLayout(store_start, fp8_blocks, queue, queue + QUEUE_BYTES)


@dataclass(frozen=True)
class Cta:
    """What both roles of a CTA work with. ``warp`` counts the consumers first, then the producer."""

    problem: ForwardProblem
    config: ForwardWgmmaConfig
    smem: Buffer
    warp: Expr
    q_pipeline: Pipeline
    k_pipeline: Pipeline
    v_pipeline: Pipeline

    @property
    def smem_layout(self) -> SmemLayout:
        return self.config.smem_layout(self.problem.variant)

    @property
    def queue(self) -> WorkQueue:
        return WorkQueue(self.smem, self.smem_layout.queue)

    @property
    def tile_tokens(self) -> Expr:
        return self.problem.over_pack(self.config.tile_rows)

    @property
    def _short_tile_is_last(self) -> bool:
        return self.config.tile_rows % self.config.block_keys == 0 or self.problem.log_pack is not None

    def first_tile_rows(self, seq_rows: Expr) -> Expr:
        """Return the rows that a sequence's first tile stores. The other tiles follow on from there.

        A sequence's length is seldom a multiple of the tile, so one of its tiles is short. With three
        warpgroups on one head that is the first, which a causal mask makes the cheapest. Else it is the last,
        so that the tiles stay aligned with the KV blocks.
        """
        if self._short_tile_is_last:
            return self.tile_tokens
        return (T.truncmod(T.truncdiv(seq_rows - 1, wgmma.M), self.config.consumer_warpgroups) + 1) * wgmma.M

    def end_row(self, work: WorkTile) -> Expr:
        """Return the row from which on a tile stores nothing: the sequence's end, or a short first tile's."""
        if self._short_tile_is_last:
            return work.seq_rows
        first_tile_end = T.min(self.first_tile_rows(work.seq_rows), work.seq_rows)
        return T.Select(work.first_row == 0, first_tile_end, work.seq_rows)

    def warp_row(self, work: WorkTile) -> Expr:
        """Return the first of this consumer warp's 16 rows, counted in its sequence."""
        return work.first_row + self.problem.over_pack(self.warp) * 16

    def warp_head(self, work: WorkTile) -> Expr:
        """Return the head of the output that those rows belong to."""
        splits = self.problem.key_splits
        return work.head + self.problem.place_in_pack(self.warp) * (1 if splits is None else splits)


def configs_for(call: AttentionCall) -> list[ForwardWgmmaConfig]:
    """Return the configs that are worth timing, the default first."""
    widest = max(call.width, call.value_width)
    if call.fp8_cache:  # The upcast takes registers and shared memory.
        block_keys = 128 if widest <= 128 else 64 if widest <= 192 else 32
        return [_fit(call, ForwardWgmmaConfig(2, block_keys, q_in_registers=False))]
    if call.value_width > 128 or call.width > 192:
        configs = [ForwardWgmmaConfig(2, 64, q_in_registers=False)]
    elif call.width > 128 or call.mask_dtype:
        configs = [ForwardWgmmaConfig(2, 128, q_in_registers=False)]
    else:
        configs = [ForwardWgmmaConfig(2, 128, q_in_registers) for q_in_registers in (True, False)]
        # The producer of small pages needs the registers.
        if call.layout == "paged" and call.page_rows < 128:
            configs.reverse()
    if widest <= 64 and not call.mask_dtype:
        # A third warpgroup hides more of the softmax, but its taller tile fits a narrow window less well,
        # and a short sequence has no rows for it.
        place = 1 if call.narrow_band or call.short_queries else 0
        configs.insert(place, ForwardWgmmaConfig(3, 128, q_in_registers=False))
    return [_fit(call, config) for config in configs]


def _fit(call: AttentionCall, config: ForwardWgmmaConfig) -> ForwardWgmmaConfig:
    """Return ``config`` fitted to the call's pages, with deeper buffers as far as shared memory goes."""

    def fits(deeper: ForwardWgmmaConfig) -> bool:
        return deeper.smem_layout(variant_of(call)).end <= usable_smem(call.smem_budget)

    if call.layout == "paged" and not call.fp8_cache:
        one_box = call.page_rows % config.block_keys == 0
        config = replace(config, page_box_rows=config.block_keys if one_box else MIN_PAGE_BOX_ROWS)
    if not config.q_in_registers and fits(replace(config, q_stages=2)):
        config = replace(config, q_stages=2)
    if fits(replace(config, store_buffers=2)):
        config = replace(config, store_buffers=2)
    return config
