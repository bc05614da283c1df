"""The statistics that the backward pass needs of each query and head, and the gradient of the sinks."""

from typing import Any

from tileops.attention.kernels.common.arguments import VECTOR
from tileops.core import program
from tileops.tiles import T, ceil_div, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import cuda, infinity, upcast
from tileops.tiles.online_softmax import LOG2E
from tileops.tiles.reduce import SUM, warp_reduce

# The statistics of a row are four floats, so that TMA can load them. The last is padding.
SHIFT = 0
"""The LSE as `online_softmax.probability` takes it."""
DELTA = 1
"""The sum of ``O * dO``, less the gradient of the LSE."""
_LSE = 2  # With +inf for a row that sees no key, so that its probabilities are 0.
STATS_BYTES = 16

_THREADS = 256
_ROW_LANES = 8
_CTA_ROWS = _THREADS // _ROW_LANES
_SINK_THREADS = 1024


@program(EXPLICIT_PASSES, by_address=True)
def row_stats(dtype: str, value_dim: int, has_bias: bool, pdl: bool) -> Any:
    """Eight lanes share a row. Threads past the last row repeat it, so that all reach the shuffles."""
    row_vectors = value_dim // VECTOR
    lane_vectors = ceil_div(row_vectors, _ROW_LANES)

    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        stats: T.ptr,
        grad_out: T.ptr,
        grad_lse: T.ptr,
        out: T.ptr,
        lse: T.ptr,
        rows: T.int32,
        has_grad_lse: T.int32,
    ):
        factors = [vectors_at(address, VECTOR, dtype) for address in (grad_out, out)]
        lses = vectors_at(lse, 1, "float32")
        lse_grads = vectors_at(grad_lse, 1, "float32")
        results = vectors_at(stats, 4, "float32")
        with T.Kernel(ceil_div(rows, _CTA_ROWS), threads=_THREADS, name="row_terms") as cta_index:
            thread = T.get_thread_binding()
            lane = thread % _ROW_LANES
            values = T.alloc_local((2, lane_vectors, VECTOR), dtype)
            result = T.alloc_local((4,), "float32")
            row = pin(T.cast(T.min(cta_index * _CTA_ROWS + thread // _ROW_LANES, rows - 1), "int64"))
            wait_for_previous(pdl)
            # Issue all loads before the first use.
            for factor in (0, 1):
                for j in T.unroll(lane_vectors):
                    at = pin(
                        row * row_vectors + T.cast(T.min(j * _ROW_LANES + lane, row_vectors - 1), "int64")
                    )
                    for i in T.vectorized(VECTOR):
                        values[factor, j, i] = factors[factor][at, i]
            result[_LSE] = T.Select(lses[row, 0] == -infinity(), infinity(), lses[row, 0])
            result[DELTA] = 0
            for j in T.unroll(lane_vectors):
                if j * _ROW_LANES + lane < row_vectors:
                    for i in T.unroll(VECTOR):
                        result[DELTA] += upcast(values[0, j, i]) * upcast(values[1, j, i])
            row_sum = warp_reduce(result[DELTA], SUM, _ROW_LANES)
            result[DELTA] = row_sum - T.if_then_else(has_grad_lse != 0, lse_grads[row, 0], 0.0)
            result[SHIFT] = result[_LSE] * (1 if has_bias else LOG2E)
            result[3] = 0
            if lane == 0:
                for i in T.vectorized(4):
                    results[row, i] = result[i]

    return main


@program(EXPLICIT_PASSES, by_address=True)
def sink_gradient(dtype: str) -> Any:
    """A CTA sums ``-exp(sink - LSE) * delta`` over all tokens of one head."""

    @T.prim_func  # type: ignore[untyped-decorator]
    def main(grad: T.ptr, sinks: T.ptr, stats: T.ptr, tokens: T.int32, heads: T.int32):  # type: ignore[no-untyped-def]
        result = vectors_at(grad, 1, dtype)
        logits = vectors_at(sinks, 1, dtype)
        rows = vectors_at(stats, 4, "float32")
        with T.Kernel(heads, threads=_SINK_THREADS, name="sink_gradient") as head:
            thread = T.get_thread_binding()
            of_warps = T.alloc_shared((32,), "float32")
            total = T.alloc_local((1,), "float32")
            total[0] = 0
            for i in T.unroll(ceil_div(tokens - thread, _SINK_THREADS), unroll_factor=4):
                row = pin(T.cast((i * _SINK_THREADS + thread) * heads + head, "int64"))
                total[0] -= cuda("expf", upcast(logits[head, 0]) - rows[row, _LSE]) * rows[row, DELTA]
            of_warps[thread // 32] = warp_reduce(total[0], SUM)
            T.sync_threads()  # Wait for every warp's sum.
            total[0] = warp_reduce(of_warps[thread % 32], SUM)
            if thread == 0:
                result[head, 0] = T.cast(total[0], dtype)

    return main
