"""What all kernels on residual streams share: their description, and contiguous tensors as rows."""

import math

from torch import Tensor

from tileops.sequence_modeling.kernels.call_spec import Streams
from tileops.tiles import Buffer, Expr, T, macro
from tileops.tiles.host import VECTOR_BYTES, check_count, dtype_name
from tileops.tiles.language import vectors_at
from tileops.tiles.strided import View


def describe(owner: str, streams: Tensor) -> Streams:
    """Return what kernels compile in of ``[..., N, C]``. They count its rows in 32 bits."""
    count, channels = streams.shape[-2:]
    check_count(owner, "streams in all tokens", count * token_count(streams))
    return Streams(count, channels, dtype_name(streams.dtype))


def token_count(streams: Tensor) -> int:
    return math.prod(streams.shape[:-2])


def itemsize(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def widest_vector(dtype: str) -> int:
    """Return how many elements a thread can load at once."""
    return VECTOR_BYTES // itemsize(dtype)


def matrix(address: Expr, width: int, dtype: str, vector: int = 1) -> View:
    """Return contiguous rows of ``width`` elements, indexed by row and vector, with 64-bit offsets."""
    return View(vectors_at(address, vector, dtype), (width // vector, 1))


@macro
def put(target: View, index: tuple[Expr, ...], value: Expr) -> None:
    """Store one element of a `matrix` whose vectors have one."""
    target.vectors[target.offset(index), 0] = T.cast(value, target.vectors.dtype)


@macro
def load_if(condition: Expr, source: View, index: tuple[Expr, ...], target: Buffer, start: Expr = 0) -> None:
    """Load a vector into ``target[start:]``, or zeros where the condition does not hold."""
    if condition:
        source.load(index, target, start)
    else:
        for v in T.vectorized(source.vectors.shape[1]):
            target[start + v] = 0


@macro
def store_rounded(target: View, index: tuple[Expr, ...], values: Buffer) -> None:
    """Round a vector of float32 values to the target's dtype, and store it."""
    vector = int(target.vectors.shape[1])
    rounded = T.alloc_local((vector,), target.vectors.dtype)
    for v in T.unroll(vector):
        rounded[v] = T.cast(values[v], rounded.dtype)
    if vector * rounded.dtype.bytes == VECTOR_BYTES:
        # Written as an assignment, the last store of a loop is split into four by nvcc.
        words = T.reinterpret(rounded[T.Ramp(0, 1, vector)], "uint32x4")
        T.stg128(target.vectors[target.offset(index), 0], words)
    else:
        target.store(index, rounded)


def inside(index: Expr, size: int, step: int) -> Expr:
    """Return ``index < size`` for a grid that covers ``size`` in steps: True if it does so exactly."""
    return True if size % step == 0 else index < size


def both(first: Expr, second: Expr) -> Expr:
    """Return the conjunction of two conditions, either of which may be a plain True."""
    return second if first is True else first if second is True else T.And(first, second)


def flat_thread(cta: Expr, threads: int) -> Expr:
    """Return this thread's index in its grid, in 64 bits."""
    return T.cast(cta, "int64") * threads + T.get_thread_binding()


def ctas_for(count: Expr, each: int, threads: int) -> Expr:
    """Return the size of a grid with ``each`` threads for each of ``count`` items."""
    return T.cast(T.ceildiv(T.cast(count, "int64") * each, threads), "int32")
