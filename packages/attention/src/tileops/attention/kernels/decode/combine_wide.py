"""`combine` for rows wider than 256, as in MLA, where a grid over all tiles that may be cut is too large.

Here a CTA's header describes the part with which it goes on from an earlier split. Each such part has CTAs of
this kernel, which combine an equal share of its tile. So they all read about as much, however the tiles were
cut, and none has to search for its work.

The last split needs no slot for a first part, and the first none for a later one. So they share their slots.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.attention.kernels.common import fp8
from tileops.attention.kernels.common.arguments import ForwardArguments
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.attention.kernels.decode.combine import Cut, CutTile, Partials
from tileops.core import program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import cuda, exp_flushed, infinity, upcast
from tileops.tiles.online_softmax import Normalizer, weighted
from tileops.tiles.reduce import MAX
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

_LOG_WARPS = 3
_WARPS = 1 << _LOG_WARPS
_THREADS = _WARPS * WARP_SIZE
_CTAS_PER_PART = 4
_PARTS_IN_FLIGHT = 4
_MAX_SCRATCH_BYTES = 2**25 - 2**17  # Leaves a call within 32 MiB, with the LSE that MLA does not return.
_HALF_WORD = 16  # A header's count of parts has this part's number in its upper half.


def _values_per_float4(dtype: str) -> int:
    return 4 if dtype == "float32" else 8


@dataclass(frozen=True)
class WidePartials(Partials):
    """A slot's row has its O in ``dtype``."""

    dtype: str

    @property
    def float4s(self) -> int:
        return self.value_dim // _values_per_float4(self.dtype)

    @property
    def is_recorder(self) -> Expr:
        """In `latent_wgmma` the last warps have time to spare at the start of a tile."""
        return T.get_thread_binding() == T.get_thread_extent() - 1

    def slot(self, cta_index: Expr, is_first_part: Expr) -> Expr:
        last_split = self.ctas - self.ctas_per_split
        return super().slot(
            T.Select(cta_index < last_split, cta_index, cta_index - last_split), is_first_part
        )

    @macro
    def record_part(self, cta_index: Expr, part: Cut) -> None:
        if T.And(T.Not(part.is_first), self.is_recorder):
            step = pin(T.cast(T.min(part.split_cost, part.tile_cost), "int32"))
            number = pin(ceil_div(T.cast(part.before, "int32"), step))
            parts = number + ceil_div(T.cast(part.tile_cost - part.before, "int32"), step)
            tile = CutTile(number << _HALF_WORD | parts, part.first_row(), part.tokens, part.heads)
            self.write_header(cta_index, tile)


class WideCombineArguments(NamedTuple):
    """``ctas`` and ``ctas_per_split`` are those of `split_kv`, and ``heads`` those of a token."""

    out: Pointer
    lse: Pointer
    scratch: Pointer
    ctas: Int32
    ctas_per_split: Int32
    heads: Int32


class WideCombineLauncher:
    """The host side of `combine_wide`, with the methods of `combine.CombineLauncher`."""

    def __init__(self, variant: AttentionVariant, tile_rows: int, partial_dtype: str) -> None:
        self.program = combine_wide(variant.dtype, partial_dtype, variant.value_dim, tile_rows, variant.pdl)
        self._cta_float4s = 2 * tile_rows * (variant.value_dim // _values_per_float4(partial_dtype) + 1)

    def limit_splits(self, splits: int, ctas_per_split: int) -> int:
        room = _MAX_SCRATCH_BYTES // 16 + ctas_per_split * self._cta_float4s
        return max(min(splits, room // (ctas_per_split * (1 + self._cta_float4s))), 1)

    def new_scratch(self, like: Tensor, ctas: int, ctas_per_split: int) -> Tensor:
        return like.new_empty(ctas + (ctas - ctas_per_split) * self._cta_float4s, 4, dtype=torch.float32)

    def launch(
        self, forward: ForwardArguments, scratch: Tensor, ctas: int, ctas_per_split: int, likely_parts: int
    ) -> None:
        heads = forward.lse.shape[-1]
        arguments = WideCombineArguments(forward.out, forward.lse, scratch, ctas, ctas_per_split, heads)
        self.program.on(scratch)(*flatten(arguments))


@program(EXPLICIT_PASSES, by_address=True)
def combine_wide(dtype: str, partial_dtype: str, value_dim: int, tile_rows: int, pdl: bool) -> Any:
    def body(args: WideCombineArguments) -> None:
        scratch = vectors_at(args.scratch, 4, "float32")
        partials = WidePartials(scratch, value_dim, tile_rows, args.ctas, args.ctas_per_split, partial_dtype)
        _kernel(args, partials, dtype, pdl)

    return prim_func(WideCombineArguments, body)


@macro
def _kernel(args: WideCombineArguments, partials: WidePartials, dtype: str, pdl: bool) -> None:
    """A group of warps combines a chunk of 32 float4s. With more parts, it has more warps."""
    out = vectors_at(args.out, _values_per_float4(partials.dtype) // 2, "uint32")
    lse = vectors_at(args.lse, 1, "float32")
    grid = args.ctas, _CTAS_PER_PART
    with T.Kernel(*grid, threads=_THREADS, name="combine_wide", prelude=fp8.prelude()) as (cta_index, y):
        T.annotate_min_blocks_per_sm(_CTAS_PER_PART)
        words = T.alloc_local((out.shape[1],), "uint32")
        exchange = T.alloc_shared((_values_per_float4(partials.dtype) + 2, _THREADS), "float32")
        wait_for_previous(pdl)
        tile = partials.read_header(cta_index)
        if tile.parts != 0:
            # Find this part's share of the tile's chunks.
            number = tile.parts >> _HALF_WORD
            parts = pin(tile.parts & (1 << _HALF_WORD) - 1)
            first_cta = pin(cta_index - number * args.ctas_per_split)
            float4s = tile.tokens * tile.heads * partials.float4s
            each = pin(ceil_div(ceil_div(float4s, WARP_SIZE), parts - 1))
            end = pin(T.min(number * each * WARP_SIZE, float4s))
            log_warps = pin(T.min(32 - T.clz((parts - 1) // _PARTS_IN_FLIGHT), _LOG_WARPS))
            member = pin(warp_id() & (1 << log_warps) - 1)

            # Past the share's end, a thread repeats its last float4.
            cta_float4s = _THREADS >> log_warps
            start = pin((number - 1) * each * WARP_SIZE + y * cta_float4s)
            for iteration in T.unroll(ceil_div(end - start, _CTAS_PER_PART * cta_float4s), unroll_factor=1):
                chunk = iteration * _CTAS_PER_PART * cta_float4s + (warp_id() >> log_warps) * WARP_SIZE
                index = pin(start + chunk + lane_id())
                row = pin(T.truncdiv(T.min(index, end - 1), partials.float4s))
                column = pin(T.min(index, end - 1) - row * partials.float4s)
                sums, joint_max = _sum_own_parts(partials, first_cta, parts, (member, log_warps), row, column)
                if log_warps > 0:
                    _add_up_warps(sums, joint_max, exchange, member, log_warps)
                count = sums.shape[0] - 1
                inverse = pin(T.Select(sums[count] == 0, T.float32(0), cuda("__fdividef", 1, sums[count])))
                for i in T.unroll(count):
                    sums[i] *= inverse
                token = pin(T.truncdiv(row, tile.heads))
                out_row = pin(T.cast(tile.first_row + token * (args.heads - tile.heads) + row, "int64"))
                mma.pack_fragment(dtype, words, sums)
                if T.And(member == 0, index < end):
                    for i in T.vectorized(words.shape[0]):
                        out[out_row * partials.float4s + T.cast(column, "int64"), i] = words[i]
                    if column == 0:
                        lse[out_row, 0] = Normalizer(joint_max[0], sums[count]).lse


@macro
def _sum_own_parts(
    partials: WidePartials, first_cta: Expr, parts: Expr, warps: tuple[Expr, Expr], row: Expr, column: Expr
) -> tuple[Buffer, Buffer]:
    """Return a float4's weighted values and the sum of the weights, and the maximum that scales those."""
    member, log_warps = warps
    count = _values_per_float4(partials.dtype)
    steps = tuple(range(_PARTS_IN_FLIGHT))
    sums = T.alloc_local((count + 1,), "float32")
    joint_max = T.alloc_local((1,), "float32")
    loaded = T.alloc_local((_PARTS_IN_FLIGHT, 4), "float32")
    normalizers = T.alloc_local((_PARTS_IN_FLIGHT, 2), "float32")
    joint_max[0] = -infinity()
    for i in T.unroll(count + 1):
        sums[i] = 0

    # Past the last part, a warp loads that again and takes it as empty.
    for iteration in T.unroll(((parts - 1) // _PARTS_IN_FLIGHT >> log_warps) + 1, unroll_factor=1):
        for j in T.unroll(_PARTS_IN_FLIGHT):
            wanted = ((iteration * _PARTS_IN_FLIGHT + j) << log_warps) + member
            part = pin(T.min(wanted, parts - 1))
            start = partials.row_start(
                partials.slot(first_cta + part * partials.ctas_per_split, part == 0), row
            )
            for i in T.vectorized(4):
                loaded[j, i] = partials.scratch[start + column, i]
            for i in T.vectorized(2):
                normalizers[j, i] = partials.scratch[start + partials.float4s, i]
            normalizers[j, 0] = T.Select(wanted < parts, normalizers[j, 0], -infinity())
        earlier_max = pin(joint_max[0])
        joint_max[0] = reduce(MAX.combine, [normalizers[j, 0] for j in steps], earlier_max)
        origin = _rescale(sums, earlier_max, joint_max[0])
        for j in steps:
            one = Normalizer(normalizers[j, 0], normalizers[j, 1])
            weight = pin(exp_flushed(one.max - origin) * one.sum)
            sums[count] += weight
            for i in tuple(range(count)):
                sums[i] += weighted(_value(partials.dtype, loaded, j, i), one, weight)
    return sums, joint_max


@macro
def _add_up_warps(sums: Buffer, joint_max: Buffer, exchange: Buffer, member: Expr, log_warps: Expr) -> None:
    """Leave the first warp of each group with the results of all."""
    thread = T.get_thread_binding()
    first = pin(thread - member * WARP_SIZE)
    count = sums.shape[0]
    own_max = pin(joint_max[0])
    exchange[count, thread] = own_max
    T.sync_threads()  # Wait for every warp's maximum, and until the last iteration's sums have been read.
    for other in T.unroll(_WARPS):
        at = first + (other & (1 << log_warps) - 1) * WARP_SIZE
        joint_max[0] = MAX.combine(joint_max[0], exchange[count, at])
    _rescale(sums, own_max, joint_max[0])
    for i in T.unroll(count):
        exchange[i, thread] = sums[i]
    T.sync_threads()  # Wait for every warp's sums.
    for other in T.unroll(T.Select(member == 0, (1 << log_warps) - 1, 0), unroll_factor=2):
        for i in T.unroll(count):
            sums[i] += exchange[i, thread + (other + 1) * WARP_SIZE]


@macro
def _rescale(sums: Buffer, old_max: Expr, new_max: Expr) -> Expr:
    """Bring sums to a new maximum, and return what to subtract from a part's to weigh it."""
    origin = pin(T.Select(new_max == -infinity(), T.float32(0), new_max))
    correction = pin(exp_flushed(old_max - origin))
    for i in T.unroll(sums.shape[0]):
        sums[i] *= correction
    return origin


def _value(dtype: str, float4s: Buffer, j: int, i: int) -> Expr:
    """Return value ``i`` of the ``dtype`` whose bits float4 number ``j`` holds."""
    if dtype == "float32":
        return float4s[j, i]
    bits = T.reinterpret(float4s[j, i // 2], "uint32") >> 16 * (i % 2)
    return upcast(T.reinterpret(T.cast(bits, "uint16"), dtype))
