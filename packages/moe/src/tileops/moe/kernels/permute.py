"""The gather of the tokens' rows into the order of their experts.

A CTA copies one pair's token to its place. The pairs of a token are neighbours, and find its row in L2.

With many pairs, a launch of `sort` comes first and finds the places. With few, the sort is fused in: each
warp counts the pairs that come ahead of its CTA's, and the warps of some extra CTAs do the same for the
experts' offsets.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.moe.kernels.call_spec import PermuteFwdInterface, RowsCall
from tileops.moe.kernels.sort import CHUNK, Pairs, sort_pairs
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.host import VECTOR_BYTES
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.reduce import WARP_SIZE, warp_redux
from tileops.tiles.warp import lane_id, warp_id

_WARPS = 4
_THREADS = _WARPS * WARP_SIZE
_MAX_LOADS_IN_FLIGHT = 8
_MAX_FUSED_SORT_PAIRS = 2 * CHUNK


class PermuteVariant(NamedTuple):
    """What a program is compiled for. A thread has ``loads_in_flight`` loads of ``vector_bytes`` each."""

    vector_bytes: int
    loads_in_flight: int
    fused_sort: bool
    pdl: bool


class PermuteKernel(Kernel, PermuteFwdInterface):
    """The schedule for every dtype, which it moves as bytes."""

    replayable = True
    by_bucket = True

    def __init__(self, variant: PermuteVariant) -> None:
        self.kernel = permute(variant)
        self._sort = sort_pairs(variant.pdl)
        self._variant = variant

    @classmethod
    def variant_for(cls, call: RowsCall) -> PermuteVariant:
        vectors, left_over = divmod(call.width * call.dtype.itemsize, VECTOR_BYTES)
        if left_over:
            vector_bytes = call.dtype.itemsize
            loads_in_flight = _MAX_LOADS_IN_FLIGHT
        else:  # A thread's loads are spread evenly over the fewest iterations.
            vector_bytes = VECTOR_BYTES
            loads = max(1, ceil_div(vectors, _THREADS))
            loads_in_flight = ceil_div(loads, ceil_div(loads, _MAX_LOADS_IN_FLIGHT))
        return PermuteVariant(
            vector_bytes, loads_in_flight, fused_sort=call.pairs <= _MAX_FUSED_SORT_PAIRS, pdl=call.arch >= 90
        )

    def forward(
        self, x: Tensor, ids: Tensor, x_scale: Tensor | None, experts: int, first_expert: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        pairs = ids.numel()
        row_scales = 0 if x_scale is None else x_scale.shape[1]
        rows = x.new_empty(pairs, x.shape[1])
        offsets = ids.new_empty(experts)
        places = ids.new_empty(ids.shape)
        rows_scale = None if x_scale is None else x_scale.new_empty(pairs, row_scales)
        sort_arguments = ids, offsets, places, pairs, experts, first_expert
        if not self._variant.fused_sort:
            self._sort.on(x)(*sort_arguments)
        row_vectors = x.shape[1] * x.element_size() // self._variant.vector_bytes
        top_k = ids.shape[1]
        self.kernel.on(x)(x, rows, x_scale, rows_scale, *sort_arguments, top_k, row_vectors, row_scales)
        return rows, offsets, places, rows_scale


@dataclass(frozen=True)
class _RowCopy:
    """A matrix whose rows of ``row_vectors`` vectors are copied from ``source`` to ``target``."""

    source: Buffer
    target: Buffer
    row_vectors: Expr
    loads_in_flight: int

    def start_of(self, row: Expr) -> Expr:
        return pin(T.cast(row, "int64") * T.cast(self.row_vectors, "int64"))


@program(EXPLICIT_PASSES, by_address=True)
def permute(variant: PermuteVariant) -> Any:
    vector = (4, "uint32") if variant.vector_bytes == VECTOR_BYTES else (1, f"uint{8 * variant.vector_bytes}")

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        x: T.ptr, rows: T.ptr, x_scale: T.ptr, rows_scale: T.ptr,
        ids: T.ptr, offsets: T.ptr, places: T.ptr, count: T.int32, experts: T.int32, first_expert: T.int32,
        top_k: T.int32, row_vectors: T.int32, row_scales: T.int32,
    ):
        copies = (
            _RowCopy(vectors_at(x, *vector), vectors_at(rows, *vector), row_vectors, variant.loads_in_flight),
            _RowCopy(vectors_at(x_scale, 1, "uint32"), vectors_at(rows_scale, 1, "uint32"), row_scales, 1),
        )
        pairs = Pairs(vectors_at(ids, 1, "int32"), count, experts, first_expert)
        _schedule(
            variant, copies, pairs, vectors_at(offsets, 1, "int32"), vectors_at(places, 1, "int32"), top_k
        )
    # fmt: on

    return main


@macro
def _schedule(
    variant: PermuteVariant,
    copies: tuple[_RowCopy, ...],
    pairs: Pairs,
    offsets: Buffer,
    places: Buffer,
    top_k: Expr,
) -> None:
    ctas = pairs.count + T.ceildiv(pairs.experts, _WARPS) if variant.fused_sort else pairs.count
    with T.Kernel(ctas, threads=_THREADS, name="permute") as cta:
        wait_for_previous(variant.pdl)
        if not variant.fused_sort:
            # The sort has stored this pair's place.
            used_rows = pin(offsets[T.cast(pairs.experts - 1, "int64"), 0])
            _write_rows(copies, cta, pin(places[T.cast(cta, "int64"), 0]), used_rows, top_k)
        elif cta < pairs.count:
            # Find this pair's place.
            expert = pairs.local_expert(cta)
            ahead, used_rows = _count_ahead(pairs, expert, cta)
            place = pin(T.Select(expert < pairs.experts, ahead, -1))
            if T.get_thread_binding() == 0:
                places[T.cast(cta, "int64"), 0] = place
            _write_rows(copies, cta, place, used_rows, top_k)
        else:
            # In an extra CTA, each warp finds where one expert's rows end.
            expert = pin((cta - pairs.count) * _WARPS + warp_id())
            end, _ = _count_ahead(pairs, expert + 1, 0)
            if T.And(lane_id() == 0, expert < pairs.experts):
                offsets[T.cast(expert, "int64"), 0] = end


@macro
def _count_ahead(pairs: Pairs, expert: Expr, index: Expr) -> tuple[Expr, Expr]:
    """Return how many pairs sort ahead of one with that expert and index, and how many this rank has."""
    ahead = T.alloc_local((1,), "int32")
    on_rank = T.alloc_local((1,), "int32")
    ahead[0] = 0
    on_rank[0] = 0
    for chunk in T.unroll(T.ceildiv(pairs.count, CHUNK), unroll_factor=1):
        for pair, other in pairs.load_chunk(chunk * CHUNK):
            ahead[0] += T.Select(T.Or(other < expert, T.And(other == expert, pair < index)), 1, 0)
            on_rank[0] += T.Select(other < pairs.experts, 1, 0)
    return warp_redux(ahead[0], "add"), warp_redux(on_rank[0], "add")


@macro
def _write_rows(copies: tuple[_RowCopy, ...], pair: Expr, place: Expr, used_rows: Expr, top_k: Expr) -> None:
    """Copy a pair's token to its place, and zero the row at the pair's own index if no expert has it."""
    if place >= 0:
        _copy_row(copies, pin(T.truncdiv(pair, top_k)), place)
    if pair >= used_rows:
        _copy_row(copies, None, pair)


@macro
def _copy_row(copies: tuple[_RowCopy, ...], token: Expr | None, place: Expr) -> None:
    """Write a token's row of each matrix to ``place``, or zeros for None."""
    for copy in copies:
        vector = int(copy.target.shape[1])
        steps = tuple(range(copy.loads_in_flight))
        iteration_vectors = copy.loads_in_flight * _THREADS
        loaded = T.alloc_local((copy.loads_in_flight, vector), copy.target.dtype)
        source = None if token is None else copy.start_of(token)
        target = copy.start_of(place)
        for iteration in T.unroll(T.ceildiv(copy.row_vectors, iteration_vectors), unroll_factor=1):
            first = pin(iteration * iteration_vectors + T.get_thread_binding())
            # Past the end a thread copies the last vector again, so that no load is under a branch.
            last = copy.row_vectors - 1
            columns = [pin(T.cast(T.min(first + step * _THREADS, last), "int64")) for step in steps]
            for step in steps:
                for v in T.vectorized(vector):
                    loaded[step, v] = 0 if token is None else copy.source[source + columns[step], v]
            for step in steps:
                for v in T.vectorized(vector):
                    copy.target[target + columns[step], v] = loaded[step, v]
