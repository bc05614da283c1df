"""Split-K through a workspace: each CTA takes a slice of K, and a second launch adds the slices.

That launch adds in a fixed order, so the result is deterministic, and then applies the epilogue.
"""

from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch

from tileops.core import Program, program
from tileops.gemm.kernels.dense.arguments import GemmArgs, GemmLaunch, GemmVariant, make_args
from tileops.gemm.kernels.dense.epilogue import apply_epilogue_at
from tileops.tiles import Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous

_SUM_THREADS = 256
_SLICES_PER_THREAD = 8


class SlicedLaunch(NamedTuple):
    """Both programs take this. ``partials`` is the float32 workspace, of ``(slices, batch, m, n)``."""

    gemm: GemmLaunch
    partials: Pointer
    slices: Int32


def launch_sliced(multiply: Program, add_up: Program, launch: GemmLaunch, slices: int) -> None:
    """Allocate the workspace, and launch the program that fills it and then a `sum_slices`."""
    partials = launch.a.new_empty(slices, launch.batch, launch.m, launch.columns.n, dtype=torch.float32)
    arguments = flatten(SlicedLaunch(launch, partials, slices))
    multiply.on(launch.a)(*arguments)
    add_up.on(launch.a)(*arguments)


def steps_of_slice(k_slice: Expr, slices: Expr, k_steps: Expr) -> tuple[Expr, Expr]:
    """Return a slice's first K step, and how many it has. The first slices have one more than the others."""
    fewest = pin(T.truncdiv(k_steps, slices))
    longer_slices = pin(k_steps - fewest * slices)
    first = pin(k_slice * fewest + T.min(k_slice, longer_slices))
    return first, pin(fewest + T.cast(k_slice < longer_slices, "int32"))


@program(EXPLICIT_PASSES, by_address=True)
def sum_slices(variant: GemmVariant, pdl: bool) -> Any:
    return prim_func(
        SlicedLaunch,
        lambda launch: _sum(make_args(variant, launch.gemm), launch.partials, launch.slices, pdl),
    )


@macro
def _sum(args: GemmArgs, workspace: Expr, slices: Expr, pdl: bool) -> None:
    """A thread adds up to eight slices of one vector. With more slices, several threads share the vector."""
    vector = min(args.variant.store_alignment, 4)
    partials = vectors_at(workspace, vector, "float32")
    row_vectors = args.n // vector
    vectors = args.batch * args.m * row_vectors
    sharers = ceil_div(slices, _SLICES_PER_THREAD)
    cta_vectors = T.truncdiv(_SUM_THREADS, sharers)
    with T.Kernel(ceil_div(vectors, cta_vectors), threads=_SUM_THREADS, name="sum_slices") as cta:
        subtotals = T.alloc_shared((_SUM_THREADS, vector), "float32")
        terms = T.alloc_local((_SLICES_PER_THREAD, vector), "float32")
        total = T.alloc_local((vector,), "float32")
        result = T.alloc_local((vector,), args.variant.dtype)
        thread = T.get_thread_binding()

        # Prologue.
        width = pin(cta_vectors)
        sharer = pin(T.truncdiv(thread, width))
        index = pin((cta - sharer) * width + thread)
        first_slice = sharer * _SLICES_PER_THREAD
        wait_for_previous(pdl)

        # Past the last slice or vector, a thread loads that again and drops it, so no load is under a branch.
        for step in T.unroll(_SLICES_PER_THREAD):
            source = pin(T.min(first_slice + step, slices - 1) * vectors + T.min(index, vectors - 1))
            for v in T.vectorized(vector):
                terms[step, v] = partials[source, v]
        for v in T.unroll(vector):
            kept = [
                T.Select(first_slice + step < slices, terms[step, v], T.float32(0))
                for step in tuple(range(_SLICES_PER_THREAD))
            ]
            total[v] = reduce(add, kept)
        for v in T.vectorized(vector):
            subtotals[thread, v] = total[v]
        T.sync_threads()  # Wait for the other threads of this vector.

        # Epilogue: the first of them adds the subtotals in order, and stores.
        if T.And(sharer == 0, index < vectors):
            for other in T.serial(1, sharers):
                for v in T.vectorized(vector):
                    terms[0, v] = subtotals[other * width + thread, v]
                for v in T.unroll(vector):
                    total[v] += terms[0, v]
            stacked_row = pin(T.truncdiv(index, row_vectors))
            batch = pin(T.truncdiv(stacked_row, args.m))
            row = pin(stacked_row - batch * args.m)
            in_row = pin(index - stacked_row * row_vectors)
            for v in T.unroll(vector):
                result[v] = apply_epilogue_at(args, batch, row, in_row * vector + v, total[v])
            for v in T.vectorized(vector):
                args.d[batch, row, in_row * vector + v] = result[v]
