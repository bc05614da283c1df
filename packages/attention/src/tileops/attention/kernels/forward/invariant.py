"""The forward kernel under batch invariance: a query gets the same bits prefilled, chunked or decoded.

It is `mma_attention`, on any GPU, with one size of block for each head size. The query heads of a KV head are
packed into the rows of a tile, and one CTA goes over all its keys, in blocks counted from the sequence's
first. A block that a row does not see adds exact zeros to it, and `RowSoftmax` decides nothing by other rows.
In prefill a tile has 16 rows for each warp. In decode it has 16 in all, and the warps share their work.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from tileops.attention.kernels.call_spec import MAX_NARROW_HEAD, AttentionCall, AttentionFwdInterface, Inputs
from tileops.attention.kernels.common import fp8, padding
from tileops.attention.kernels.common.arguments import ForwardArguments, forward_arguments
from tileops.attention.kernels.common.mma_attention import MmaConfig, QueryTile, attend, store_output
from tileops.attention.kernels.common.problem import ForwardProblem, make_forward_problem
from tileops.attention.kernels.common.sequences import PackedTiles, SeqInfo, sequence_at, window_of
from tileops.attention.kernels.common.variant import AttentionKernel, AttentionVariant, variant_of
from tileops.core import program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.online_softmax import Normalizer

_MOST_CTAS = 2**20  # Up to here a CTA has one tile, and the GPU balances them as it starts each.


@dataclass(frozen=True)
class DecodeConfig(MmaConfig):
    """One tile of 16 rows, with a column warp for each 16 keys of a block."""

    gathers_scores: ClassVar[bool] = True


class InvariantArguments(NamedTuple):
    """``tiles`` counts those of all heads."""

    forward: ForwardArguments
    ctas: Int32
    tiles: Int32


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
        """Only the head size decides the order of the sums. The tile and the stages are free."""
        widest = max(call.width, call.value_width)
        keys = 64 if widest <= 128 else 32
        if widest > MAX_NARROW_HEAD:
            config = MmaConfig(
                row_warps=2, key_warps=1, column_warps=4, warp_keys=32 if call.latent else 16, stages=3
            )
        elif call.decode_rows == 16 and not (call.fp8_cache or call.latent):
            config = DecodeConfig(row_warps=1, key_warps=1, column_warps=keys // 16, warp_keys=keys, stages=3)
        else:
            config = MmaConfig(row_warps=4, key_warps=1, column_warps=1, warp_keys=keys, stages=3)
        return (
            config if config.smem_bytes(variant_of(call)) <= call.smem_budget else replace(config, stages=2)
        )

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        forward = forward_arguments(inputs)
        sizes = forward.inputs
        tile_rows = self.config.tile_rows
        tile_tokens = max(tile_rows // sizes.group, 1)
        if self.variant.layout == "dense":
            token_tiles = sizes.batch * ceil_div(sizes.q_tokens, tile_tokens)
        else:  # As `PackedTiles` numbers them, up to the last sequence's.
            token_tiles = (sizes.q_tokens + sizes.batch * (tile_tokens - 1)) // tile_tokens
        tiles = token_tiles * sizes.kv_heads * ceil_div(sizes.group, tile_rows)
        self.kernel.on(inputs.q)(*flatten(InvariantArguments(forward, max(min(tiles, _MOST_CTAS), 1), tiles)))
        return forward.out, forward.lse


@program(EXPLICIT_PASSES, by_address=True)
def forward_invariant(variant: AttentionVariant, config: MmaConfig) -> Any:
    def body(args: InvariantArguments) -> None:
        _kernel(make_forward_problem(variant, args.forward), args.ctas, args.tiles, config)

    return prim_func(InvariantArguments, body)


@macro
def _kernel(problem: ForwardProblem, ctas: Expr, tiles: Expr, config: MmaConfig) -> None:
    prelude = fp8.prelude(problem.variant.fp8_cache)
    with T.Kernel(ctas, threads=config.threads, name="forward_invariant", prelude=prelude) as cta_index:
        smem = T.alloc_shared((config.smem_bytes(problem.variant),), "uint8")
        tile_tokens = pin(T.max(T.truncdiv(config.tile_rows, problem.group), 1))
        packed_heads = pin(problem.k.heads * ceil_div(problem.group, config.tile_rows))
        wait_for_previous(problem.variant.pdl)
        for iteration in T.unroll(ceil_div(tiles - cta_index, ctas), unroll_factor=1):
            # From the last tile back, so that those with the most keys of a causal sequence start first.
            number = pin(tiles - 1 - cta_index - iteration * ctas)
            token_tile = pin(T.truncdiv(number, packed_heads))
            index, first_token = _locate(problem, token_tile, tile_tokens)
            if index < problem.batch:
                queries, keys = sequence_at(problem, index)
                if first_token < queries.length:
                    packed_head = pin(number - token_tile * packed_heads)
                    _process_tile(problem, config, smem, tile_tokens, queries, keys, packed_head, first_token)
        if problem.variant.padded:
            thread = cta_index * config.threads + T.get_thread_binding()
            padding.clear_output(problem, thread, ctas * config.threads)


def _locate(problem: ForwardProblem, token_tile: Expr, tile_tokens: Expr) -> tuple[Expr, Expr]:
    """Return a tile's sequence and its first token. Either is past the end if the tile is empty."""
    if problem.variant.layout == "dense":
        each = pin(ceil_div(problem.q.tokens, tile_tokens))
        index = pin(T.truncdiv(token_tile, each))
        return index, pin((token_tile - index * each) * tile_tokens)
    tiles = PackedTiles(
        problem.q_offsets, problem.batch, problem.q.tokens, tile_tokens, problem.has_q_offsets
    )
    queries, first_token = tiles.find(token_tile)
    return queries.index, first_token


def _process_tile(
    problem: ForwardProblem,
    config: MmaConfig,
    smem: Buffer,
    tile_tokens: Expr,
    queries: SeqInfo,
    keys: SeqInfo,
    packed_head: Expr,
    first_token: Expr,
) -> None:
    """A packed head is up to ``tile_rows`` query heads of one KV head."""
    window = window_of(problem, queries.length, keys.length)
    tokens = pin(T.min(queries.length - first_token, tile_tokens))
    tiles_per_group = ceil_div(problem.group, config.tile_rows)
    kv_head = pin(T.truncdiv(packed_head, tiles_per_group))
    in_group = pin((packed_head - kv_head * tiles_per_group) * config.tile_rows)
    first_head = pin(kv_head * problem.group + in_group)
    heads = pin(T.min(problem.group - in_group, config.tile_rows))
    tile = QueryTile(queries, keys, window, kv_head, first_token, tokens, first_head, heads)
    first_block, blocks = window.blocks(first_token, first_token + tokens - 1, config.block_keys)

    def emit(row: Expr, vector: Expr, values: Buffer, normalizer: Normalizer) -> None:
        store_output(problem, queries, tile.token_and_head(row), vector, values, normalizer)

    attend(problem, config, smem, tile, first_block, blocks, with_sinks=True, emit=emit)
