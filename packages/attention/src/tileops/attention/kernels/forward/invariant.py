"""The forward kernel under batch invariance: a query gets the same bits prefilled, chunked or decoded.

Every call of a head size takes one config of `mma_attention`, on any GPU. The query heads of a KV head are
packed into the rows of a tile, and one CTA goes over all its keys, in blocks counted from the sequence's
first. A block that a row does not see adds exact zeros to it, and `RowSoftmax` decides nothing by other rows.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from tileops.attention.kernels.call_spec import MAX_NARROW_HEAD, AttentionCall, AttentionFwdInterface, Inputs
from tileops.attention.kernels.common import fp8, padding
from tileops.attention.kernels.common.arguments import forward_arguments
from tileops.attention.kernels.common.mma_attention import MmaConfig, QueryTile, attend, store_output
from tileops.attention.kernels.common.problem import ForwardProblem, make_forward_problem
from tileops.attention.kernels.common.scheduler import SchedulerArguments, for_each_tile
from tileops.attention.kernels.common.sequences import SeqInfo, window_of
from tileops.attention.kernels.common.variant import AttentionKernel, AttentionVariant, variant_of
from tileops.attention.kernels.forward.base import PrefillArguments
from tileops.core import program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.online_softmax import Normalizer

_CTAS_PER_SM = 16  # Not all resident at once: the GPU starts them as others end.


class InvariantKernel(AttentionKernel, AttentionFwdInterface):
    """The one schedule for prefill and decode."""

    general = True

    def __init__(self, variant: AttentionVariant, config: MmaConfig, sm_count: int) -> None:
        super().__init__(variant, config, sm_count)
        self.kernel = forward_invariant(variant, config)

    @classmethod
    def variant_for(cls, call: AttentionCall) -> AttentionVariant:
        return variant_of(call)._replace(batch_invariant=True)

    @classmethod
    def config_for(cls, call: AttentionCall) -> MmaConfig:
        """Only the head size decides the order of the sums. The stages are free."""
        widest = max(call.width, call.value_width)
        if widest > MAX_NARROW_HEAD:
            config = MmaConfig(
                row_warps=2, key_warps=1, column_warps=4, warp_keys=32 if call.latent else 16, stages=3
            )
        else:
            config = MmaConfig(
                row_warps=4, key_warps=1, column_warps=1, warp_keys=64 if widest <= 128 else 32, stages=3
            )
        return (
            config if config.smem_bytes(variant_of(call)) <= call.smem_budget else replace(config, stages=2)
        )

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        forward = forward_arguments(inputs)
        sizes = forward.inputs
        tile_rows = self.config.tile_rows
        tile_tokens = max(tile_rows // sizes.group, 1)
        if inputs.k_offsets is None:
            token_tiles = sizes.batch * ceil_div(sizes.q_tokens, tile_tokens)
        else:  # Each sequence may end in a partial tile.
            token_tiles = sizes.q_tokens // tile_tokens + sizes.batch
        tiles = token_tiles * sizes.kv_heads * ceil_div(sizes.group, tile_rows)
        scheduler = SchedulerArguments(min(tiles, _CTAS_PER_SM * self.sm_count), paired=0, skip_up_to=0)
        self.kernel.on(inputs.q)(*flatten(PrefillArguments(forward, scheduler)))
        return forward.out, forward.lse


@dataclass(frozen=True, kw_only=True)
class _PackedProblem(ForwardProblem):
    """To the scheduler, a head is up to ``tile_rows`` query heads of one KV head."""

    tile_rows: int

    @property
    def tiles_per_group(self) -> Expr:
        return ceil_div(self.group, self.tile_rows)

    @property
    def query_heads(self) -> Expr:
        return pin(self.k.heads * self.tiles_per_group)


@program(EXPLICIT_PASSES, by_address=True)
def forward_invariant(variant: AttentionVariant, config: MmaConfig) -> Any:
    def body(args: PrefillArguments) -> None:
        problem = make_forward_problem(variant, args.forward)
        _kernel(_PackedProblem(**vars(problem), tile_rows=config.tile_rows), args.scheduler, config)

    return prim_func(PrefillArguments, body)


@macro
def _kernel(problem: _PackedProblem, scheduler: SchedulerArguments, config: MmaConfig) -> None:
    prelude = fp8.prelude(problem.variant.fp8_cache)
    with T.Kernel(
        scheduler.ctas, threads=config.threads, name="forward_invariant", prelude=prelude
    ) as cta_index:
        smem = T.alloc_shared((config.smem_bytes(problem.variant),), "uint8")
        tile_tokens = pin(T.max(T.truncdiv(config.tile_rows, problem.group), 1))
        wait_for_previous(problem.variant.pdl)
        visit = partial(_process_tile, problem, config, smem, tile_tokens)
        for_each_tile(problem, scheduler, cta_index, tile_tokens, visit)
        if problem.variant.padded:
            thread = cta_index * config.threads + T.get_thread_binding()
            padding.clear_output(problem, thread, scheduler.ctas * config.threads)


def _process_tile(
    problem: _PackedProblem,
    config: MmaConfig,
    smem: Buffer,
    tile_tokens: Expr,
    queries: SeqInfo,
    keys: SeqInfo,
    packed_head: Expr,
    first_token: Expr,
) -> None:
    window = window_of(problem, queries.length, keys.length)
    tokens = pin(T.min(queries.length - first_token, tile_tokens))
    kv_head = pin(T.truncdiv(packed_head, problem.tiles_per_group))
    in_group = pin((packed_head - kv_head * problem.tiles_per_group) * config.tile_rows)
    first_head = pin(kv_head * problem.group + in_group)
    heads = pin(T.min(problem.group - in_group, config.tile_rows))
    tile = QueryTile(queries, keys, window, kv_head, first_token, tokens, first_head, heads)
    first_block, blocks = window.blocks(first_token, first_token + tokens - 1, config.block_keys)

    def emit(row: Expr, vector: Expr, values: Buffer, normalizer: Normalizer) -> None:
        store_output(problem, queries, tile.token_and_head(row), vector, values, normalizer)

    attend(problem, config, smem, tile, first_block, blocks, with_sinks=True, emit=emit)
