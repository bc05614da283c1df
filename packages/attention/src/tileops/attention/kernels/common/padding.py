"""The padding of a batch: its tokens past the last offset, for which no tile stores anything."""

from tileops.attention.kernels.common.problem import ForwardProblem, HeadTensor, Problem
from tileops.tiles import Expr, T, macro, pin
from tileops.tiles.maths import infinity


def clear_output(problem: ForwardProblem, thread: Expr, threads: Expr) -> None:
    """Give padding an output of zeros and an LSE of -inf; see `fill_padding`."""
    fill_padding(problem, problem.out, 0, thread, threads)
    fill_padding(problem, problem.lse, -infinity(), thread, threads)


@macro
def fill_padding(
    problem: Problem, tensor: HeadTensor, value: Expr, thread: Expr, threads: Expr, of_keys: bool = False
) -> None:
    """Have ``threads`` threads of the grid, numbered by ``thread``, fill a contiguous tensor's padding."""
    offsets = problem.k_offsets if of_keys else problem.q_offsets
    end = pin(T.cast(tensor.tokens, "int64") * tensor.strides.token)
    vector = T.alloc_local((1,), "int64")
    vector[0] = T.cast(offsets[problem.batch, 0], "int64") * tensor.strides.token + T.cast(thread, "int64")
    while vector[0] < end:
        for i in T.vectorized(tensor.vectors.shape[1]):
            tensor.vectors[vector[0], i] = T.cast(value, tensor.vectors.dtype)
        vector[0] += T.cast(threads, "int64")
