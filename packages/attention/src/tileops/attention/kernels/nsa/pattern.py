"""What the NSA kernels share: which keys a query sees, and tiles whose rows are a KV head's tokens and heads.

Both of NSA's sparse branches are attention in which a query sees its sequence's keys up to a limit. Over
compressed keys that is the number of finished blocks. Over listed blocks it is the causal mask, and the query
must also have listed the key's block. So one schedule for each pass serves both.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tileops.attention.kernels.call_spec import Blocks, NSACall
from tileops.attention.kernels.common.arguments import Strides
from tileops.attention.kernels.common.problem import HeadTensor, Problem
from tileops.attention.kernels.common.sequences import PackedTiles, SeqInfo
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.core import Kernel, is_batch_invariant
from tileops.tiles import Buffer, Expr, T, pin
from tileops.tiles.arguments import Int32, Pointer
from tileops.tiles.host import dtype_name
from tileops.tiles.language import vectors_at
from tileops.tiles.maths import Divisor, fast_divide
from tileops.tiles.tile import SwizzledTile, tile_bytes

THREADS = 128
TILE_ROWS = 64
"""The resident rows of a CTA, 16 to a warp."""


class NSAKernel(Kernel):
    """A schedule for any lengths and any number of heads, from Ampere on."""

    general = True
    replayable = True

    @classmethod
    def variant_for(cls, call: NSACall) -> AttentionVariant:
        return AttentionVariant(
            dtype=dtype_name(call.dtype),
            layout="packed",
            head_dim=call.width,
            value_dim=call.value_width,
            latent=False,
            mask_dtype=None,
            mask_pairs=False,
            softcap=False,
            sinks_dtype=None,
            pdl=call.arch >= 90,
            fp8_cache=False,
            batch_invariant=is_batch_invariant(),
        )


class PatternArguments(NamedTuple):
    """`Blocks`, and the query heads of each KV head."""

    indices: Pointer
    counts: Pointer
    has_counts: Int32
    list_length: Int32
    block_size: Divisor
    group: Divisor

    @staticmethod
    def of(blocks: Blocks, group: int) -> "PatternArguments":
        return PatternArguments(
            indices=blocks.indices,
            counts=blocks.counts,
            has_counts=int(blocks.counts is not None),
            list_length=0 if blocks.indices is None else blocks.indices.shape[-1],
            block_size=Divisor.of(blocks.size),
            group=Divisor.of(group),
        )


@dataclass(frozen=True)
class Pattern:
    """The keys that each query sees. Without ``listed``, they are compressed ones."""

    problem: Problem
    args: PatternArguments
    listed: bool

    def tiles(self, offsets: Buffer, tokens: Expr, token_rows: Expr = 1) -> PackedTiles:
        return PackedTiles(offsets, self.problem.batch, tokens, TILE_ROWS, token_rows=token_rows)

    def other_side(self, offsets: Buffer, own: SeqInfo) -> SeqInfo:
        """Return the keys of some queries, or the queries of some keys. Padding has none."""
        start, end = (pin(offsets[T.min(own.index + i, self.problem.batch), 0]) for i in (0, 1))
        return SeqInfo(own.index, start, pin(end - start))

    def limit(self, position: Expr, keys: SeqInfo) -> Expr:
        """Return the end of the keys that the query at a position of its sequence may see."""
        if self.listed:
            return pin(T.min(position + 1 + self.problem.window_right, keys.length))
        return pin(T.min(fast_divide(position + 1, self.args.block_size), keys.length))

    def entry(self, token: Expr, kv_head: Expr, number: Expr) -> Expr:
        """Return the block that is an entry of a token's list, or -1 past the list's count."""
        args = self.args
        row = pin(T.cast(token * self.problem.k.heads + kv_head, "int64"))
        count = T.if_then_else(args.has_counts != 0, args.counts[row, 0], args.list_length)
        block = pin(args.indices[row * T.cast(args.list_length, "int64") + T.cast(number, "int64"), 0])
        return pin(T.Select(number < pin(count), block, -1))

    def by_group(self, tensor: HeadTensor) -> HeadTensor:
        """Return query heads as `GroupRows` indexes them: by token, head of a group, and KV head."""
        _, token, head = tensor.strides
        return replace(tensor, strides=Strides(token, head, head * T.cast(self.problem.group, "int64")))


def make_pattern(problem: Problem, args: PatternArguments, listed: bool) -> Pattern:
    indices, counts = (vectors_at(address, 1, "int32") for address in (args.indices, args.counts))
    return Pattern(problem, args._replace(indices=indices, counts=counts), listed)


@dataclass(frozen=True, kw_only=True)
class GroupRows(SeqInfo):
    """A sequence's queries of one KV head, as ``length`` rows: token by token, and in each head by head."""

    group: Divisor

    def locate(self, row: Expr) -> tuple[Expr, Expr]:
        number = fast_divide(row, self.group)
        return pin(self.start + self.position(number)), pin(row - number * self.group.value)

    def position(self, number: Expr) -> Expr:
        """Return the position in the sequence of one of these tokens."""
        return number


def pair_bytes(variant: AttentionVariant, rows: int) -> int:
    return tile_bytes(rows, variant.head_dim) + tile_bytes(rows, variant.value_dim)


def tile_pair(variant: AttentionVariant, smem: Buffer, start: Expr, rows: int) -> list[SwizzledTile]:
    """Return the tiles of K and V, or of Q and dO, that lie from byte ``start`` on."""
    second = start + tile_bytes(rows, variant.head_dim)
    return [SwizzledTile(smem, start, rows), SwizzledTile(smem, second, rows)]
