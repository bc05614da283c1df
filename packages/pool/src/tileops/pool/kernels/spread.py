"""The gradient of global pooling with the channels first: a broadcast of one source over each plane.

A thread writes one vector, which may reach into the next plane, so unaligned planes take 16-byte stores.
"""

from functools import partial
from typing import Any

from tileops.core import program
from tileops.pool.kernels.arguments import THREADS, Arguments, Variant, as_vectors, locate_tile
from tileops.pool.kernels.call_spec import Extents
from tileops.pool.kernels.geometry import Geometry, Place
from tileops.pool.kernels.reducers import alloc_vectors, load_if, reducer_for, store_if
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import prim_func
from tileops.tiles.host import VECTOR_BYTES
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.strided import View

_MIN_PLANE = 8  # The longest vector, which must not span three planes.


def spreads(variant: Variant, extents: Extents) -> bool:
    is_whole = variant.is_backward and variant.planar and variant.windows.axes == ("whole",)
    return is_whole and extents.inputs[0] >= _MIN_PLANE


@program(EXPLICIT_PASSES, by_address=True)
def spread_planes(variant: Variant) -> Any:
    """A tile of its arguments is one element."""
    return prim_func(Arguments, partial(_kernel, variant))


@macro
def _kernel(variant: Variant, arguments: Arguments) -> None:
    vector = VECTOR_BYTES // T.dtype(variant.dtype).bytes
    tensors = arguments.tensors(variant)
    sources, elements = [as_vectors(some, 1) for some in tensors]
    vectors = as_vectors(tensors[1], vector)
    grid = T.cast(ceil_div(arguments.tiles, THREADS * vector), "int32")
    with T.Kernel(grid, threads=THREADS, name="spread_planes") as cta:
        number = pin(variant.as_index(cta) * THREADS + T.get_thread_binding())
        left = pin(variant.as_index(arguments.tiles) - number * vector)
        results = alloc_vectors(vectors)
        wait_for_previous(variant.pdl)
        for i, value in tuple(enumerate(_gather(variant, arguments, sources, number * vector, left, vector))):
            results[0][i] = T.cast(value, variant.dtype)
        store_if(left >= vector, vectors, number, results)
        if left < vector:
            for i in T.unroll(vector - 1):
                if i < left:
                    elements[0].store((number * vector + i,), results[0], i)


def _gather(
    variant: Variant, arguments: Arguments, sources: list[View], first: Expr, left: Expr, count: int
) -> list[Expr]:
    """Return ``count`` elements from number ``first`` on, of which the tensor has ``left``."""
    reducer = reducer_for(variant)
    geometry = Geometry(variant, arguments.axes(variant))
    source = Place(geometry, [0])
    tile = locate_tile(variant, arguments, first)
    position = tile.coordinates[0]
    in_plane = pin(geometry.inputs[0] - position)
    own = load_if(True, sources, tile.outer, reducer.padding())
    following = load_if(in_plane < left, sources, tile.outer + 1, reducer.padding())

    def gradient(loaded: list[Buffer], at: Expr) -> Expr:
        # That of a mean is the same at each place, so nvcc divides once for each plane.
        target = Place(geometry, [at])
        return reducer.accumulate(reducer.initial(target), [one[0] for one in loaded], source, target)[0]

    return [
        pin(T.Select(i < in_plane, pin(gradient(own, position + i)), pin(gradient(following, i - in_plane))))
        for i in range(count)
    ]
