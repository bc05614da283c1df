"""The partial results that `split_kv` leaves in scratch memory, and the kernel that combines them.

A split can cut at most two tiles, so each CTA has two slots: one for the rest of a tile that an earlier split
began, and one for the first part of a tile that later splits go on with. Its header describes the latter.

Rows wider than 256 have other headers and another kernel: see `combine_wide`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.attention.kernels.common import fp8
from tileops.attention.kernels.common.arguments import ForwardArguments
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.core import program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import infinity
from tileops.tiles.online_softmax import Normalizer, merge, weighted
from tileops.tiles.warp import lane_id

_WARPS = 4
_PARTS_IN_FLIGHT = 9  # How many parts a thread loads before it uses the first.
_MAX_LOG_LANE_GROUPS = 3


@dataclass(frozen=True)
class CutTile:
    """A tile that is in ``parts``, with the row of the LSE at which it starts, and its tokens and heads."""

    parts: Expr
    first_row: Expr
    tokens: Expr
    heads: Expr


@dataclass(frozen=True)
class Cut:
    """Where a split meets a tile of ``tokens`` by ``heads``, of whose cost ``before`` precedes the split."""

    before: Expr
    tile_cost: Expr
    split_cost: Expr
    is_first: Expr
    is_whole: Expr
    first_row: Callable[[], Expr]
    tokens: Expr
    heads: Expr


@dataclass(frozen=True)
class Partials:
    """Scratch memory, as float4s: all headers, then all slots. A slot's row is its O, then its normalizer."""

    scratch: Buffer
    value_dim: int
    tile_rows: int
    ctas: Expr
    ctas_per_split: Expr

    @property
    def float4s(self) -> int:
        """The float4s in a row of O."""
        return self.value_dim // 4

    def slot(self, cta_index: Expr, is_first_part: Expr) -> Expr:
        return 2 * cta_index + T.cast(is_first_part, "int32")

    def row_start(self, slot: Expr, row: Expr) -> Expr:
        return pin(self.ctas + (slot * self.tile_rows + row) * (self.float4s + 1))

    @property
    def is_recorder(self) -> Expr:
        """Whether this is the thread of its CTA that writes the header."""
        return T.get_thread_binding() == 0

    @macro
    def record_whole(self, cta_index: Expr) -> None:
        """Have the CTA say that it has nothing to combine, until `record_part` says otherwise."""
        if T.And(self.is_recorder, T.Not(T.isnullptr(self.scratch.data))):
            self.write_header(cta_index, CutTile(0, 0, 0, 0))

    @macro
    def record_part(self, cta_index: Expr, part: Cut) -> None:
        """Have the CTA write its header, if this part is what that describes."""
        if T.And(T.And(part.is_first, T.Not(part.is_whole)), self.is_recorder):
            first_row = part.first_row()
            parts = T.cast(ceil_div(part.tile_cost - part.before, part.split_cost), "int32")
            self.write_header(cta_index, CutTile(parts, first_row, part.tokens, part.heads))

    @macro
    def write_header(self, cta_index: Expr, tile: CutTile) -> None:
        for i, word in tuple(enumerate(vars(tile).values())):
            self.scratch[cta_index, i] = T.reinterpret(T.cast(word, "int32"), "float32")

    def read_header(self, cta_index: Expr) -> CutTile:
        return CutTile(*[pin(T.reinterpret(self.scratch[cta_index, i], "int32")) for i in range(4)])

    @macro
    def write_vector(
        self, slot: Expr, row: Expr, vector: Expr, values: Buffer, normalizer: Normalizer
    ) -> None:
        """Write eight floats of a row, and with the first of them its normalizer."""
        start = self.row_start(slot, row)
        for half in T.unroll(2):
            for i in T.vectorized(4):
                self.scratch[start + 2 * vector + half, i] = values[4 * half + i]
        if vector == 0:
            self.write_normalizer(start, normalizer)

    @macro
    def write_normalizer(self, row_start: Expr, normalizer: Normalizer) -> None:
        self.scratch[row_start + self.float4s, 0] = normalizer.max
        self.scratch[row_start + self.float4s, 1] = normalizer.sum


class CombineArguments(NamedTuple):
    """The launch arguments of `combine`.

    Attributes:
        ctas, ctas_per_split: Those of `split_kv`.
        tile_heads: The most heads that a tile has.
        heads: The query heads of a token.
        log_lane_groups: A warp is ``1 << log_lane_groups`` groups of lanes, which read different parts.
        warps_per_head: How many warps share the columns of a head.
    """

    out: Pointer
    lse: Pointer
    scratch: Pointer
    ctas: Int32
    ctas_per_split: Int32
    tile_heads: Int32
    heads: Int32
    log_lane_groups: Int32
    warps_per_head: Int32


class CombineLauncher:
    """The host side of `combine`."""

    def __init__(self, variant: AttentionVariant, tile_rows: int) -> None:
        self.program = combine(variant.dtype, variant.value_dim, tile_rows, variant.pdl)
        self._float4s = variant.value_dim // 4
        self._tile_rows = tile_rows

    def limit_splits(self, splits: int, ctas_per_split: int) -> int:
        """Return as many of these splits as scratch memory has room for."""
        return splits

    def new_scratch(self, like: Tensor, ctas: int, ctas_per_split: int) -> Tensor:
        cta_float4s = 2 * self._tile_rows * (self._float4s + 1)
        return like.new_empty(ctas + ctas * cta_float4s, 4, dtype=torch.float32)

    def launch(
        self, forward: ForwardArguments, scratch: Tensor, ctas: int, ctas_per_split: int, likely_parts: int
    ) -> None:
        """Combine each cut tile. ``likely_parts`` is a guess at how many parts one has, for speed alone."""
        log_lane_groups = min(((likely_parts - 1) // _PARTS_IN_FLIGHT).bit_length(), _MAX_LOG_LANE_GROUPS)
        arguments = CombineArguments(
            out=forward.out,
            lse=forward.lse,
            scratch=scratch,
            ctas=ctas,
            ctas_per_split=ctas_per_split,
            tile_heads=min(forward.inputs.group, self._tile_rows),
            heads=forward.lse.shape[-1],
            log_lane_groups=log_lane_groups,
            warps_per_head=ceil_div(self._float4s, 32 >> log_lane_groups),
        )
        self.program.on(scratch)(*flatten(arguments))


@program(EXPLICIT_PASSES, by_address=True)
def combine(dtype: str, value_dim: int, tile_rows: int, pdl: bool) -> Any:
    def body(args: CombineArguments) -> None:
        scratch = vectors_at(args.scratch, 4, "float32")
        partials = Partials(scratch, value_dim, tile_rows, args.ctas, args.ctas_per_split)
        results = _Results(vectors_at(args.out, 2, "uint32"), vectors_at(args.lse, 1, "float32"), dtype)
        _kernel(args, partials, results, pdl)

    return prim_func(CombineArguments, body)


@dataclass(frozen=True)
class _Results:
    out: Buffer
    lse: Buffer
    dtype: str


@macro
def _kernel(args: CombineArguments, partials: Partials, results: _Results, pdl: bool) -> None:
    """Along x the grid is that of `split_kv`, and along y are the warps of one tile."""
    with T.Kernel(
        args.ctas,
        ceil_div(args.tile_heads * args.warps_per_head, _WARPS),
        threads=32 * _WARPS,
        name="merge_parts",
        prelude=fp8.prelude(),
    ) as (first_cta, y):
        head, column = _head_and_column(args, y * _WARPS + T.get_thread_binding() // 32)
        wait_for_previous(pdl)
        _combine_tile(args, partials, results, first_cta, head, column)


def _head_and_column(args: CombineArguments, warp: Expr) -> tuple[Expr, Expr]:
    """Return the head and the float4 that this thread takes, if its warp has that number in a tile."""
    head = pin(T.truncdiv(warp, args.warps_per_head))
    first_column = (warp - head * args.warps_per_head) << (5 - args.log_lane_groups)
    return head, pin(first_column + (lane_id() & ((32 >> args.log_lane_groups) - 1)))


@macro
def _combine_tile(
    args: CombineArguments, partials: Partials, results: _Results, first_cta: Expr, head: Expr, column: Expr
) -> None:
    """Combine one float4 of one head, in each token of the tile that a CTA of `split_kv` cut, if it did."""
    tile = partials.read_header(first_cta)
    for token in T.serial(T.Select(head < tile.heads, tile.tokens, 0)):
        out_row = T.cast(tile.first_row + token * args.heads + head, "int64")
        lane_group = lane_id() >> (5 - args.log_lane_groups)
        row = token * tile.heads + head
        acc, normalizer = _combine_row(args, partials, first_cta, tile.parts, lane_group, row, column)
        if T.And(lane_group == 0, column < partials.float4s):
            words = T.alloc_local((2,), "uint32")
            mma.pack_fragment(results.dtype, words, acc)
            for i in T.vectorized(2):
                results.out[out_row * partials.float4s + T.cast(column, "int64"), i] = words[i]
            if column == 0:
                results.lse[out_row, 0] = normalizer.lse


@macro
def _combine_row(
    args: CombineArguments,
    partials: Partials,
    first_cta: Expr,
    parts: Expr,
    lane_group: Expr,
    row: Expr,
    column: Expr,
) -> tuple[Buffer, Normalizer]:
    """Return float4 number ``column`` of a row's output over all parts, and the row's normalizer."""
    in_flight = _PARTS_IN_FLIGHT
    acc = T.alloc_local((4,), "float32")
    max_and_sum = T.alloc_local((2,), "float32")
    outputs = T.alloc_local((in_flight, 4), "float32")
    normalizers = T.alloc_local((in_flight, 2), "float32")
    max_and_sum[0] = -infinity()
    max_and_sum[1] = 0
    for i in T.unroll(4):
        acc[i] = 0

    # Each lane group merges its own parts. Past the last, it loads that again and takes it as empty.
    for iteration in T.unroll(ceil_div(parts, in_flight << args.log_lane_groups), unroll_factor=1):
        for j in T.unroll(in_flight):
            wanted = ((iteration * in_flight + j) << args.log_lane_groups) + lane_group
            part = pin(T.min(wanted, parts - 1))
            start = partials.row_start(partials.slot(first_cta + part * args.ctas_per_split, part == 0), row)
            for i in T.vectorized(4):
                outputs[j, i] = partials.scratch[start + T.min(column, partials.float4s - 1), i]
            for i in T.vectorized(2):
                normalizers[j, i] = partials.scratch[start + partials.float4s, i]
            normalizers[j, 0] = T.Select(wanted < parts, normalizers[j, 0], -infinity())
        _merge_into(acc, max_and_sum, outputs, normalizers, in_flight)

    # The lane groups merge their results.
    for level in T.unroll(args.log_lane_groups, unroll_factor=1):
        for i in T.unroll(4):
            outputs[0, i] = T.shfl_xor(acc[i], 16 >> level)
        for i in T.unroll(2):
            normalizers[0, i] = T.shfl_xor(max_and_sum[i], 16 >> level)
        _merge_into(acc, max_and_sum, outputs, normalizers, 1)
    return acc, Normalizer(max_and_sum[0], max_and_sum[1])


@macro
def _merge_into(acc: Buffer, max_and_sum: Buffer, outputs: Buffer, normalizers: Buffer, count: int) -> None:
    """Merge the first ``count`` loaded parts into the result so far."""
    parts = [Normalizer(normalizers[j, 0], normalizers[j, 1]) for j in range(count)]
    joint, weights = merge([*parts, Normalizer(max_and_sum[0], max_and_sum[1])])
    for i in T.unroll(4):
        terms = [weighted(outputs[j, i], part, weights[j]) for j, part in enumerate(parts)]
        acc[i] = sum(terms, acc[i] * weights[-1])
    max_and_sum[0] = joint.max
    max_and_sum[1] = joint.sum
