"""Each token's weighted sum of its experts' rows, in float32.

A thread owns one vector of a token's output. It has the loads of eight rows in flight at a time, and adds
them in the order of the token's experts.
"""

from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.moe.kernels.call_spec import CombineCall, CombineFwdInterface
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.host import VECTOR_BYTES, dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import upcast

_THREADS = 128
_CTAS_PER_SM = 6
_ROWS_IN_FLIGHT = 8


class CombineVariant(NamedTuple):
    """What a program is compiled for. A load has ``vector`` elements."""

    dtype: str
    vector: int
    pdl: bool
    weighted: bool
    has_residual: bool


class CombineKernel(Kernel, CombineFwdInterface):
    """The schedule for every width and number of experts a token."""

    replayable = True
    by_bucket = True

    def __init__(self, variant: CombineVariant) -> None:
        self.kernel = combine(variant)
        self._vector = variant.vector

    @classmethod
    def variant_for(cls, call: CombineCall) -> CombineVariant:
        vector = VECTOR_BYTES // call.dtype.itemsize
        return CombineVariant(
            dtype=dtype_name(call.dtype),
            vector=1 if call.width % vector else vector,
            pdl=call.arch >= 90,
            weighted=call.weighted,
            has_residual=call.residual,
        )

    def forward(
        self, rows: Tensor, weights: Tensor, places: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        row_count, width = rows.shape
        tokens, top_k = places.shape
        y = rows.new_empty(tokens, width)
        self.kernel.on(rows)(
            rows, weights, places, residual, y, tokens, top_k, row_count, width // self._vector
        )
        return y


@program(EXPLICIT_PASSES, by_address=True)
def combine(variant: CombineVariant) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        rows: T.ptr, weights: T.ptr, places: T.ptr, residual: T.ptr, y: T.ptr,
        tokens: T.int32, top_k: T.int32, row_count: T.int32, row_vectors: T.int32,
    ):
        _schedule(
            variant,
            rows=vectors_at(rows, variant.vector, variant.dtype),
            weights=vectors_at(weights, 1, "float32"),
            places=vectors_at(places, 1, "int32"),
            residual=vectors_at(residual, variant.vector, variant.dtype),
            y=vectors_at(y, variant.vector, variant.dtype),
            tokens=tokens,
            top_k=top_k,
            row_count=row_count,
            row_vectors=row_vectors,
        )
    # fmt: on

    return main


@macro
def _schedule(
    variant: CombineVariant,
    rows: Buffer,
    weights: Buffer,
    places: Buffer,
    residual: Buffer,
    y: Buffer,
    tokens: Expr,
    top_k: Expr,
    row_count: Expr,
    row_vectors: Expr,
) -> None:
    vector = variant.vector
    steps = tuple(range(_ROWS_IN_FLIGHT))
    with T.Kernel(tokens * T.ceildiv(row_vectors, _THREADS), threads=_THREADS, name="combine") as cta:
        T.annotate_min_blocks_per_sm(_CTAS_PER_SM)
        loaded = T.alloc_local((_ROWS_IN_FLIGHT, vector), variant.dtype)
        acc = T.alloc_local((vector,), "float32")
        result = T.alloc_local((vector,), variant.dtype)

        # Prologue. Past the end of the row, a thread takes the last vector again.
        ctas_per_token = pin(T.ceildiv(row_vectors, _THREADS))
        token = pin(T.truncdiv(cta, ctas_per_token))
        cta_in_token = pin(cta - token * ctas_per_token)
        column = pin(T.min(cta_in_token * _THREADS + T.get_thread_binding(), row_vectors - 1))
        for v in T.unroll(vector):
            acc[v] = 0
        target = _offset_of(token, row_vectors, column)
        wait_for_previous(variant.pdl)
        if variant.has_residual:
            for v in T.vectorized(vector):
                result[v] = residual[target, v]

        # Mainloop over the token's experts. One without a row adds zeros, whatever its weight.
        for iteration in T.unroll(T.ceildiv(top_k, _ROWS_IN_FLIGHT), unroll_factor=1):
            ks = [iteration * _ROWS_IN_FLIGHT + step for step in steps]
            pairs = [_offset_of(token, top_k, T.min(k, top_k - 1)) for k in ks]
            place = [pin(places[pair, 0]) for pair in pairs]
            weight = [pin(weights[pair, 0]) if variant.weighted else T.float32(1) for pair in pairs]
            valid = [T.And(ks[i] < top_k, T.And(place[i] >= 0, place[i] < row_count)) for i in steps]
            sources = [_offset_of(row, row_vectors, column) for row in place]
            for step in steps:
                for v in T.vectorized(vector):
                    loaded[step, v] = 0
                if valid[step]:
                    for v in T.vectorized(vector):
                        loaded[step, v] = rows[sources[step], v]
            for step in steps:
                masked_weight = pin(T.Select(valid[step], weight[step], T.float32(0)))
                for v in T.unroll(vector):
                    acc[v] += masked_weight * upcast(loaded[step, v])

        # Epilogue: add any residual, round once, and store.
        for v in T.unroll(vector):
            result[v] = T.cast(acc[v] + upcast(result[v]) if variant.has_residual else acc[v], variant.dtype)
        for v in T.vectorized(vector):
            y[target, v] = result[v]


def _offset_of(row: Expr, stride: Expr, column: Expr) -> Expr:
    """Return ``row * stride + column`` in 64 bits."""
    return pin(T.cast(row, "int64") * T.cast(stride, "int64") + T.cast(column, "int64"))
