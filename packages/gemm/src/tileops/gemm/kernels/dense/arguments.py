"""The launch arguments of the dense kernels, and the tensors that a program makes of them.

Addresses, sizes and strides are all run-time arguments, so one program serves every shape and batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tileops.gemm.kernels.call_spec import Epilogue
from tileops.tiles import Buffer, Expr, T, pin


class GemmVariant(NamedTuple):
    """What a program is compiled for.

    Attributes:
        load_alignment: A number of elements that divides the operands' row lengths and strides.
        store_alignment: One that divides ``n``.
        joint: Whether ``a`` is multiplied by three matrices, as in a QKV projection, with a result for each.
    """

    dtype: str
    trans_a: bool
    trans_b: bool
    epilogue: Epilogue
    load_alignment: int
    store_alignment: int
    joint: bool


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


Schedule = Callable[[GemmArgs, Any], None]


def gemm_function(schedule: Schedule, variant: GemmVariant, config: Any) -> Any:
    """Return the ``T.prim_func`` that runs the macro ``schedule(args, config)``."""
    if variant.joint:
        return _joint_function(schedule, variant, config)

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def gemm(  # type: ignore[no-untyped-def]
        a: T.ptr, b: T.ptr, d: T.ptr, bias: T.ptr, extra: T.ptr,
        batch: T.int32, m: T.int32, n: T.int32, k: T.int32,
        a_batch_stride: T.int64, a_row_stride: T.int64, b_batch_stride: T.int64, b_row_stride: T.int64,
        sm_count: T.int32, dynamic_block: T.int32,
    ):
        scalars = _Scalars(
            batch, m, k, (a_batch_stride, a_row_stride), (b_batch_stride, b_row_stride),
            sm_count, dynamic_block,
        )
        schedule(_make_args(variant, scalars, n, a=a, b=b, d=d, bias=bias, extra=extra), config)
    # fmt: on

    return gemm


def _joint_function(schedule: Schedule, variant: GemmVariant, config: Any) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def gemm(  # type: ignore[no-untyped-def]
        a: T.ptr, b: T.ptr, d: T.ptr, bias: T.ptr, extra: T.ptr,
        batch: T.int32, m: T.int32, n: T.int32, k: T.int32,
        a_batch_stride: T.int64, a_row_stride: T.int64, b_batch_stride: T.int64, b_row_stride: T.int64,
        sm_count: T.int32, dynamic_block: T.int32,
        b2: T.ptr, d2: T.ptr, bias2: T.ptr, n2: T.int32, b3: T.ptr, d3: T.ptr, bias3: T.ptr, n3: T.int32,
    ):
        scalars = _Scalars(
            batch, m, k, (a_batch_stride, a_row_stride), (b_batch_stride, b_row_stride),
            sm_count, dynamic_block,
        )
        first = _make_args(variant, scalars, n, a=a, b=b, d=d, bias=bias, extra=extra)
        second = _make_args(variant, scalars, n2, b=b2, d=d2, bias=bias2)
        third = _make_args(variant, scalars, n3, b=b3, d=d3, bias=bias3)
        schedule(first._replace(further=(second, third)), config)
    # fmt: on

    return gemm


def batch_index(operand: Buffer, batch: Expr) -> Expr:
    """Return where on its batch axis an operand has that matrix: at 0, if the whole batch shares one."""
    return pin(T.min(batch, operand.shape[0] - 1))


class _Scalars(NamedTuple):
    """The arguments that the GEMMs of a joint launch share. Strides are those of the batch and of a row."""

    batch: Expr
    m: Expr
    k: Expr
    a_strides: tuple[Expr, Expr]
    b_strides: tuple[Expr, Expr]
    sm_count: Expr
    dynamic_block: Expr


def _make_args(
    variant: GemmVariant,
    scalars: _Scalars,
    n: Expr,
    *,
    a: Expr = None,
    b: Expr,
    d: Expr,
    bias: Expr,
    extra: Expr = None,
) -> GemmArgs:
    """Make tensors of the addresses."""
    batch, m, k, a_strides, b_strides, sm_count, dynamic_block = scalars
    epilogue = variant.epilogue
    a_shape = (k, m) if variant.trans_a else (m, k)
    b_shape = (n, k) if variant.trans_b else (k, n)
    aligned_n = _as_multiple(n, variant.store_alignment)

    def result(address: Expr) -> Buffer:
        row_stride = T.cast(aligned_n, "int64")
        return T.make_tensor(address, (batch, m, aligned_n), variant.dtype, (row_stride * m, row_stride, 1))

    return GemmArgs(
        variant,
        a=None if a is None else _operand(variant, a, batch, a_shape, a_strides),
        b=_operand(variant, b, batch, b_shape, b_strides),
        up=_operand(variant, extra, batch, (n, k), b_strides) if epilogue.gated else None,
        d=result(d),
        bias=T.make_tensor(bias, (aligned_n,), variant.dtype) if epilogue.bias else None,
        extra=result(extra) if epilogue.extra else None,
        batch=batch,
        m=m,
        n=aligned_n,
        k=k,
        sm_count=sm_count,
        dynamic_block=dynamic_block,
    )


def _operand(
    variant: GemmVariant, address: Expr, batch: Expr, shape: tuple[Expr, Expr], strides: tuple[Expr, Expr]
) -> Buffer:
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
