"""What every schedule's program shares: its parameters, the order of its tiles, and the epilogue.

Addresses, sizes and strides are all run-time arguments, so one program serves every shape and batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tileops.gemm.kernels.call_spec import Epilogue
from tileops.tiles import T, macro, pin
from tileops.tiles.activations import activate, backpropagate

_TANH_SATURATES = -5.157855  # Below this input of tanh GELU, CUDA's float32 tanh gives exactly -1.


class Variant(NamedTuple):
    """The facts of a call that a program is compiled for.

    Attributes:
        load_width: Elements that divide the operands' row lengths and strides.
        store_width: Elements that divide ``n``.
        joint: Whether ``a`` is multiplied by three matrices, each with a result of its own.
    """

    dtype: str
    trans_a: bool
    trans_b: bool
    epilogue: Epilogue
    load_width: int
    store_width: int
    joint: bool


class Operands(NamedTuple):
    """A program's view of one call. ``a``, ``b``, ``d`` and ``extra`` have a batch axis.

    ``width`` is that of a tile, in a schedule that takes it at run time. ``up`` is the second ``b`` of a
    gated product, and ``further`` holds the other products of a joint one.
    """

    variant: Variant
    a: Any
    b: Any
    d: Any
    bias: Any
    extra: Any
    batch: Any
    m: Any
    n: Any
    k: Any
    sm_count: Any
    width: Any
    up: Any = None
    further: tuple["Operands", ...] = ()

    def columns(self, rows: Any) -> Any:
        """Return how many columns of the result come from a tile with so many ``rows`` of weights."""
        return rows // 2 if self.variant.epilogue.gated else rows

    @property
    def ends(self) -> tuple[Any, Any]:
        """``m`` and ``n`` with any padding. Along a stored row, TMA can start only at a whole vector."""
        return (
            self.a.shape[2] if self.variant.trans_a else self.m,
            self.n if self.variant.trans_b else self.b.shape[2],
        )


def gemm_function(schedule: Callable[..., None], variant: Variant, config: Any) -> Any:
    """Return the ``T.prim_func`` that runs the macro ``schedule(operands, config)``."""

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def gemm(  # type: ignore[no-untyped-def]
        a: T.ptr, b: T.ptr, d: T.ptr, bias: T.ptr, extra: T.ptr,
        batch: T.int32, m: T.int32, n: T.int32, k: T.int32,
        a_batch_stride: T.int64, a_row_stride: T.int64, b_batch_stride: T.int64, b_row_stride: T.int64,
        sm_count: T.int32, width: T.int32,
    ):
        strides, tiling = (a_batch_stride, a_row_stride, b_batch_stride, b_row_stride), (sm_count, width)
        schedule(_operands(variant, (a, b, d, bias, extra), (batch, m, n, k), strides, tiling), config)
    # fmt: on

    return gemm


def joint_function(schedule: Callable[..., None], variant: Variant, config: Any) -> Any:
    """`gemm_function`, or for a joint variant one that takes the further products after the first."""
    if not variant.joint:
        return gemm_function(schedule, variant, config)

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def gemm(  # type: ignore[no-untyped-def]
        a: T.ptr, b: T.ptr, d: T.ptr, bias: T.ptr, extra: T.ptr,
        batch: T.int32, m: T.int32, n: T.int32, k: T.int32,
        a_batch_stride: T.int64, a_row_stride: T.int64, b_batch_stride: T.int64, b_row_stride: T.int64,
        sm_count: T.int32, width: T.int32,
        b2: T.ptr, d2: T.ptr, bias2: T.ptr, n2: T.int32, b3: T.ptr, d3: T.ptr, bias3: T.ptr, n3: T.int32,
    ):
        strides, tiling = (a_batch_stride, a_row_stride, b_batch_stride, b_row_stride), (sm_count, width)
        first = _operands(variant, (a, b, d, bias, extra), (batch, m, n, k), strides, tiling)
        further = tuple([
            _operands(variant, (None, *own[:3], None), (batch, m, own[3], k), strides, tiling)
            for own in ((b2, d2, bias2, n2), (b3, d3, bias3, n3))
        ])
        schedule(first._replace(further=further), config)
    # fmt: on

    return gemm


def _operands(variant: Variant, addresses: Any, sizes: Any, strides: Any, tiling: Any) -> Operands:
    batch, m, n, k = sizes

    def multiple(value: Any, width: int) -> Any:
        """Restate ``value`` so that TileLang can see that it is a multiple of ``width``, and vectorise."""
        return (value >> (width.bit_length() - 1)) * width if width > 1 else value

    def operand(address: Any, rows: Any, columns: Any, batch_stride: Any, row_stride: Any) -> Any:
        # TMA takes no stride of 0, so a matrix that the batch shares becomes a batch of one: see `item_of`.
        width = variant.load_width
        # Rows that were padded with zeros are read with those.
        shape = (T.Select(batch_stride == 0, 1, batch), rows, multiple(columns + (width - 1), width))
        strides = (multiple(T.max(batch_stride, width), width), multiple(row_stride, width), 1)
        return T.make_tensor(address, shape, variant.dtype, strides)

    a = (
        None
        if addresses[0] is None
        else operand(addresses[0], *((k, m) if variant.trans_a else (m, k)), *strides[:2])
    )
    b = operand(addresses[1], *((n, k) if variant.trans_b else (k, n)), *strides[2:])
    up = operand(addresses[4], n, k, *strides[2:]) if variant.epilogue.gated else None
    n = multiple(n, variant.store_width)
    row = T.cast(n, "int64")
    result = ((batch, m, n), variant.dtype, (row * m, row, 1))
    d = T.make_tensor(addresses[2], *result)
    bias = T.make_tensor(addresses[3], (n,), variant.dtype) if variant.epilogue.bias else None
    extra = T.make_tensor(addresses[4], *result) if variant.epilogue.extra else None
    return Operands(variant, a, b, d, bias, extra, batch, m, n, k, tiling[0], tiling[1], up)


def item_of(operand: Any, item: Any) -> Any:
    """Return where on its batch axis an operand keeps the matrix of product number ``item``."""
    return pin(T.min(item, operand.shape[0] - 1))


def blocks_of(size: Any, block: Any) -> Any:
    """Return how many blocks cover ``size``, which is not negative."""
    return T.truncdiv(size + (block - 1), block)


def start_of(tile: Any, extent: Any, size: Any) -> Any:
    """Return where tile number ``tile`` starts on an axis of ``size``.

    TMA is several times slower past an edge than inside it. So a last tile that would stick out moves back
    over the one before, and stores some of the same values again.
    """
    return pin(T.max(T.min(tile * extent, size - extent), 0))


@macro
def locate_tile(index: Any, row_tiles: Any, column_tiles: Any, band: int) -> tuple[Any, Any, Any]:
    """Return the batch item, tile row and tile column of tile number ``index``.

    Tiles go through bands of ``band`` rows, a column at a time. Tiles that run together thus read a
    compact part of both operands, which stays in L2.
    """
    item = pin(T.truncdiv(index, row_tiles * column_tiles))
    in_item = pin(index - item * row_tiles * column_tiles)
    first_row = pin(T.truncdiv(in_item, T.min(row_tiles, band) * column_tiles) * band)
    in_band = pin(in_item - first_row * column_tiles)
    height = pin(T.min(row_tiles - first_row, band))
    column = pin(T.truncdiv(in_band, height))
    return item, pin(first_row + in_band - column * height), column


def finish(operands: Operands, product: Any, bias: Any, extra: Any) -> Any:
    """Return one element of the result, from its float32 product and its elements of the optional inputs.

    Under a gate, ``extra`` is the second float32 product.
    """
    epilogue = operands.variant.epilogue
    value = product + T.cast(bias, "float32") if epilogue.bias else product
    if epilogue.activation and epilogue.gated:
        value = activate(epilogue.activation, _saturated(epilogue, value)) * extra
    elif epilogue.activation and epilogue.derivative:
        value = backpropagate(epilogue.activation, _saturated(epilogue, value), T.cast(extra, "float32"))
    else:
        value = activate(epilogue.activation, value) if epilogue.activation else value
        value = value + T.cast(extra, "float32") if epilogue.extra else value
    return T.cast(value, operands.variant.dtype)


def _saturated(epilogue: Epilogue, value: Any) -> Any:
    """Where torch's tanh GELU and its slope are 0, return an input at which ours are 0 too.

    An infinite factor then makes NaN, as in torch.
    """
    if epilogue.activation != "gelu_tanh":
        return value
    return T.Select(value < _TANH_SATURATES, value - 16, value)


def finish_at(operands: Operands, product: Any, item: Any, row: Any, column: Any, up: Any = None) -> Any:
    """`finish`, reading the optional inputs at a place that lies inside the result."""
    bias = None if operands.bias is None else operands.bias[column]
    extra = up if operands.extra is None else operands.extra[item, row, column]
    return finish(operands, product, bias, extra)
