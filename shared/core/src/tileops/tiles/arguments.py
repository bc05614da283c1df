"""Launch arguments by name, for a program that takes addresses and has too many to keep in order by hand.

One ``NamedTuple``, which may hold others, declares them. The host fills it with tensors and numbers, and the
program's body receives it filled with TileLang variables::

    class CopyArguments(NamedTuple):
        source: Pointer
        target: Pointer
        count: Int32

    @program(by_address=True)
    def copy():
        return prim_func(CopyArguments, body)

    copy().on(x)(*flatten(CopyArguments(source=x, target=y, count=len(x))))
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

from tileops.tiles.language import T

Pointer: TypeAlias = Annotated[Any, "ptr"]
"""On the host a tensor, or None if the program does not use it."""
Int32: TypeAlias = Annotated[Any, "int32"]
Int64: TypeAlias = Annotated[Any, "int64"]
Float32: TypeAlias = Annotated[Any, "float32"]

_Arguments = TypeVar("_Arguments", bound=tuple[Any, ...])


def prim_func(arguments: type[_Arguments], body: Callable[[_Arguments], None]) -> Any:
    """Return the ``T.prim_func`` that has a parameter for each field of ``arguments``, and runs ``body``."""

    @T.prim_func
    def main():  # type: ignore[no-untyped-def]
        body(_declare(arguments, ""))

    return main


def flatten(arguments: tuple[Any, ...]) -> list[Any]:
    """Return the values of ``arguments`` in the order of the parameters of `prim_func`."""
    values = []
    for value in arguments:
        if isinstance(value, tuple):
            values += flatten(value)
        else:
            values.append(value)
    return values


def _declare(arguments: Any, prefix: str) -> Any:
    fields = {}
    for name, kind in get_type_hints(arguments, include_extras=True).items():
        if get_origin(kind) is Annotated:
            fields[name] = T.arg(prefix + name, getattr(T, get_args(kind)[1])())
        elif hasattr(kind, "_fields"):
            fields[name] = _declare(kind, f"{prefix}{name}_")
        else:
            raise TypeError(
                f"{arguments.__name__}.{name} must be a Pointer, Int32, Int64, Float32 or NamedTuple, "
                f"got {kind}"
            )
    return arguments(**fields)
