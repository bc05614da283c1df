"""What a backward pass needs of each query and head, worked out once, and the gradient of the sinks.

A row's terms are four floats: its log-sum-exp as `weight_of` takes it, the sum of its output times the
output's gradient less the gradient of the log-sum-exp, the plain log-sum-exp, and one unused.
"""

from typing import Any

from tileops.attention.kernels.problem import VECTOR
from tileops.attention.kernels.scores import LOG2E
from tileops.attention.kernels.sequences import tiles_of
from tileops.core import program
from tileops.tiles import T, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import cuda, infinity, wide

_THREADS = 256
_LANES = 8  # That share a row.


def _sum_over(value: Any, lanes: int) -> Any:
    for step in range(lanes.bit_length() - 1):
        value = pin(value + T.shfl_xor(value, 1 << step))
    return value


@program(EXPLICIT_PASSES, by_address=True)
def row_terms(dtype: str, width: int, biased: bool, overlap: bool) -> Any:
    count = width // VECTOR

    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        terms: T.ptr,
        grad_out: T.ptr,
        grad_lse: T.ptr,
        out: T.ptr,
        lse: T.ptr,
        rows: T.int32,
        has_grad_lse: T.int32,
    ):
        sides = [vectors_at(address, VECTOR, dtype) for address in (grad_out, out)]
        lses, lse_grads = vectors_at(lse, 1, "float32"), vectors_at(grad_lse, 1, "float32")
        result = vectors_at(terms, 4, "float32")
        with T.Kernel(tiles_of(rows, _THREADS // _LANES), threads=_THREADS, name="row_terms") as block:
            thread, held = T.get_thread_binding(), T.alloc_local((2, -(-count // _LANES), VECTOR), dtype)
            found = T.alloc_local((4,), "float32")
            row = pin(T.cast(T.min(block * (_THREADS // _LANES) + thread // _LANES, rows - 1), "int64"))
            wait_for_previous(overlap)
            for side in (0, 1):
                for turn in T.unroll(held.shape[1]):
                    at = pin(row * count + T.cast(T.min(turn * _LANES + thread % _LANES, count - 1), "int64"))
                    for i in T.vectorized(VECTOR):
                        held[side, turn, i] = sides[side][at, i]
            found[2] = T.Select(lses[row, 0] == -infinity(), infinity(), lses[row, 0])
            found[1] = 0
            for turn in T.unroll(held.shape[1]):
                if turn * _LANES + thread % _LANES < count:
                    for i in T.unroll(VECTOR):
                        found[1] += wide(held[0, turn, i]) * wide(held[1, turn, i])
            found[1] = _sum_over(found[1], _LANES) - T.if_then_else(has_grad_lse != 0, lse_grads[row, 0], 0.0)
            found[0] = found[2] * (1 if biased else LOG2E)
            found[3] = 0
            if thread % _LANES == 0:
                for i in T.vectorized(4):
                    result[row, i] = found[i]

    return main


@program(EXPLICIT_PASSES, by_address=True)
def sink_gradient(dtype: str) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(grad: T.ptr, sinks: T.ptr, terms: T.ptr, tokens: T.int32, heads: T.int32):  # type: ignore[no-untyped-def]
        result, logits = vectors_at(grad, 1, dtype), vectors_at(sinks, 1, dtype)
        rows = vectors_at(terms, 4, "float32")
        with T.Kernel(heads, threads=1024, name="sink_gradient") as head:
            thread, warps = T.get_thread_binding(), T.alloc_shared((32,), "float32")
            total = T.alloc_local((1,), "float32")
            total[0] = 0
            for turn in T.unroll(tiles_of(tokens - thread, 1024), unroll_factor=4):
                row = pin(T.cast((turn * 1024 + thread) * heads + head, "int64"))
                total[0] -= cuda("expf", wide(logits[head, 0]) - rows[row, 2]) * rows[row, 1]
            warps[thread // 32] = _sum_over(total[0], 32)
            T.sync_threads()
            total[0] = _sum_over(pin(warps[thread % 32]), 32)
            if thread == 0:
                result[head, 0] = T.cast(total[0], dtype)

    return main
