"""TileLang's language, imported only once a program is traced."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeAlias, overload

from tileops.tiles._importing import import_tilelang

Buffer: TypeAlias = Any
"""A TileLang buffer, in global memory, shared memory or registers."""
Expr: TypeAlias = Any
"""A TileLang expression, or a Python number that stands for one."""

# For a program that writes out its own warp specialisation, barriers and bounds checks: TileLang adds none.
EXPLICIT_PASSES = {
    "tl.disable_warp_specialized": True,
    "tl.disable_thread_storage_sync": True,
    "tl.disable_safe_memory_legalize": True,
    # Nor is it to ask Z3 about each index, which proves nothing here and can take a minute.
    "arith.z3_rlimit": 1,
}


class _Language:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that inspect a module's globals must not cause the import.
            raise AttributeError(name)
        return getattr(import_tilelang().language, name)


T: Any = _Language()


def macro(function: Callable[..., Any]) -> Callable[..., Any]:
    """``T.macro``, for use at the top level of a module."""
    traced = cache(lambda: T.macro(function))

    @wraps(function)
    def expand(*args: Any, **kwargs: Any) -> Any:
        return traced()(*args, **kwargs)

    return expand


@macro
def pin(value: Expr) -> Expr:
    """Return ``value``, computed once into a register.

    TileLang copies a named expression into each of its uses. After a few divisions that build on each
    other, its simplifier takes minutes over the result.
    """
    register = T.alloc_local((1,), getattr(value, "dtype", "int32"))
    register[0] = value
    return register[0]


@overload
def ceil_div(size: int, step: int) -> int: ...
@overload
def ceil_div(size: Expr, step: Expr) -> Expr: ...
def ceil_div(size: Expr, step: Expr) -> Expr:
    """Return how many ``step`` cover ``size``, which is not negative: on the host, or in a program."""
    if isinstance(size, int) and isinstance(step, int):
        return (size + (step - 1)) // step
    return T.truncdiv(size + (step - 1), step)


def round_up(size: int, step: int) -> int:
    """Return the least multiple of ``step`` that covers ``size``."""
    return ceil_div(size, step) * step


def vectors_at(address: Expr, vector: int, dtype: str) -> Buffer:
    """Return the tensor at ``address`` as rows of one vector. Nothing checks its length."""
    return T.make_tensor(address, (T.int64(2**40), vector), dtype)


@macro
def wait_for_previous(overlap: bool) -> None:
    """Wait for the stream's previous kernel, and let the next one start.

    ``overlap`` turns on programmatic dependent launch (PDL), which needs Hopper or later. The kernel then
    starts early, and must not touch what the previous one reads or writes before this call.
    """
    if overlap:
        T.pdl_sync()
        T.pdl_trigger()


def copy_async(
    target: Buffer, to: tuple[Expr, ...], source: Buffer, at: tuple[Expr, ...], count: int
) -> Expr:
    """Issue a ``cp.async`` of ``count`` elements, 4, 8 or 16 bytes in all, from global to shared memory."""
    return T.ptx_cp_async(T.access_ptr(target[to], "w", count), T.access_ptr(source[at], "r", count), count)


# Compatibility only: an older name, which released kernels import.


def running_sum(value: Expr) -> Expr:
    """An older name for `tileops.tiles.reduce.warp_prefix_sum`."""
    from tileops.tiles.reduce import warp_prefix_sum  # That module imports this one.

    return warp_prefix_sum(value)
