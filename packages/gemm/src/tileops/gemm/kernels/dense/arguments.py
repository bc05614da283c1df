"""The launch arguments of the dense kernels, and the tensors that a program makes of them.

Addresses, sizes and strides are all run-time arguments, so one program serves every shape and batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tileops.gemm.kernels.call_spec import Epilogue
from tileops.tiles import Buffer, Expr, T, pin
from tileops.tiles.arguments import Int32, Int64, Pointer, prim_func


class GemmVariant(NamedTuple):
    """What a program is compiled for.

    Attributes:
        load_alignment: A number of elements that divides the operands' row lengths and strides.
        store_alignment: One that divides ``n``.
        joint: Whether ``a`` is multiplied by three matrices, as in a QKV projection, with a result for each.
        strided_result: Whether the result and ``extra`` are blocks of larger tensors, and not contiguous.
        scale: A factor of the accumulator.
        in_place: Whether the GEMM is added to the result. `persistent` does that by TMA, and `cp_async`
            takes the result as its ``extra``.
    """

    dtype: str
    trans_a: bool
    trans_b: bool
    epilogue: Epilogue
    load_alignment: int
    store_alignment: int
    joint: bool
    strided_result: bool = False
    scale: float = 1.0
    in_place: bool = False


class GemmArgs(NamedTuple):
    """A program's view of the call ``d = a @ b``. ``a``, ``b``, ``d`` and ``extra`` have a batch axis.

    Attributes:
        dynamic_block: The side of a tile that is chosen at run time: block N in the persistent schedule, and
            block M in the split-K one.
        up: The second ``b`` of a gated GEMM.
        further: The other GEMMs of a joint launch. They have no ``a`` of their own.
    """

    variant: GemmVariant
    a: Buffer
    b: Buffer
    d: Buffer
    batch: Expr
    m: Expr
    n: Expr
    k: Expr
    sm_count: Expr
    dynamic_block: Expr
    bias: Buffer | None = None
    extra: Buffer | None = None
    up: Buffer | None = None
    further: tuple["GemmArgs", ...] = ()

    def output_columns(self, block_n: Expr) -> Expr:
        """Return how many columns of the result a tile gives. Under a gate, half of it is from ``up``."""
        return block_n // 2 if self.variant.epilogue.gated else block_n

    @property
    def padded_m(self) -> Expr:
        """``m`` with any padding of ``a``. Along a stored row, TMA can start only at a multiple of 8."""
        return self.a.shape[2] if self.variant.trans_a else self.m

    @property
    def padded_n(self) -> Expr:
        """``n`` with any padding of ``b``."""
        return self.n if self.variant.trans_b else self.b.shape[2]


class Strides(NamedTuple):
    """In elements. An operand that the whole batch shares has a ``batch`` stride of 0."""

    batch: Int64
    row: Int64


class Columns(NamedTuple):
    """What each GEMM of a joint launch has for itself."""

    b: Pointer
    d: Pointer
    bias: Pointer
    n: Int32


class GemmLaunch(NamedTuple):
    """The parameters of a program. ``d_strides`` count only for a strided result."""

    a: Pointer
    extra: Pointer
    columns: Columns
    batch: Int32
    m: Int32
    k: Int32
    a_strides: Strides
    b_strides: Strides
    d_strides: Strides
    sm_count: Int32
    dynamic_block: Int32


class _JointLaunch(NamedTuple):
    first: GemmLaunch
    second: Columns
    third: Columns


Schedule = Callable[[GemmArgs, Any], None]


def gemm_function(schedule: Schedule, variant: GemmVariant, config: Any) -> Any:
    """Return the ``T.prim_func`` that runs the macro ``schedule(args, config)``."""
    if not variant.joint:
        return prim_func(GemmLaunch, lambda launch: schedule(make_args(variant, launch), config))

    def joint(launch: _JointLaunch) -> None:
        first = make_args(variant, launch.first)
        further = tuple(
            make_args(variant, launch.first._replace(a=None, extra=None, columns=columns))
            for columns in (launch.second, launch.third)
        )
        schedule(first._replace(further=further), config)

    return prim_func(_JointLaunch, joint)


def batch_index(operand: Buffer, batch: Expr) -> Expr:
    """Return where on its batch axis an operand has that matrix: at 0, if the whole batch shares one."""
    return pin(T.min(batch, operand.shape[0] - 1))


def make_args(variant: GemmVariant, launch: GemmLaunch) -> GemmArgs:
    """Make tensors of the addresses."""
    batch, m, k = launch.batch, launch.m, launch.k
    b, d, bias, n = launch.columns
    epilogue = variant.epilogue
    a_shape = (k, m) if variant.trans_a else (m, k)
    b_shape = (n, k) if variant.trans_b else (k, n)
    aligned_n = _as_multiple(n, variant.store_alignment)

    def result(address: Expr) -> Buffer:
        if variant.strided_result:
            strides = [_as_multiple(stride, variant.store_alignment) for stride in launch.d_strides]
        else:
            strides = [T.cast(aligned_n, "int64") * m, T.cast(aligned_n, "int64")]
        return T.make_tensor(address, (batch, m, aligned_n), variant.dtype, (*strides, 1))

    return GemmArgs(
        variant,
        a=None if launch.a is None else make_operand(variant, launch.a, batch, a_shape, launch.a_strides),
        b=make_operand(variant, b, batch, b_shape, launch.b_strides),
        up=make_operand(variant, launch.extra, batch, (n, k), launch.b_strides) if epilogue.gated else None,
        d=result(d),
        bias=T.make_tensor(bias, (aligned_n,), variant.dtype) if epilogue.bias else None,
        extra=result(launch.extra) if epilogue.extra else None,
        batch=batch,
        m=m,
        n=aligned_n,
        k=k,
        sm_count=launch.sm_count,
        dynamic_block=launch.dynamic_block,
    )


def make_operand(
    variant: GemmVariant, address: Expr, batch: Expr, shape: tuple[Expr, Expr], strides: Strides
) -> Buffer:
    """Return a batch of matrices that are stored in ``shape``."""
    alignment = variant.load_alignment
    rows, columns = shape
    batch_stride, row_stride = strides
    # TMA takes no stride of 0, so a matrix that the batch shares becomes a batch of one: see `batch_index`.
    matrices = T.Select(batch_stride == 0, 1, batch)
    batch_stride = _as_multiple(T.max(batch_stride, alignment), alignment)
    # Rows that were padded with zeros are read with their padding.
    columns = _as_multiple(columns + (alignment - 1), alignment)
    row_stride = _as_multiple(row_stride, alignment)
    return T.make_tensor(address, (matrices, rows, columns), variant.dtype, (batch_stride, row_stride, 1))


def _as_multiple(value: Expr, alignment: int) -> Expr:
    """Round down, in a form from which TileLang sees that the result is aligned, and so vectorizes."""
    return (value >> (alignment.bit_length() - 1)) * alignment if alignment > 1 else value
