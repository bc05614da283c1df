"""The experts of a few tokens as two GEMVs, which index the weights by ``ids`` and need no permutation.

In the first, a CTA takes a few rows of one pair's ``gate_up``, and applies bias, activation and routing
weight. The second sees a token's experts as one long K: a CTA takes a few rows of each one's ``down``, and
adds the biases and the residual. CTAs that take the same rows are neighbours, so that tokens share an expert
through L2.

The first launch lets the second start only after it has itself waited for the kernel before. So the second
can read ``ids``, and have its first weights in registers, while the first still runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.gemm.kernels.common import mxfp4
from tileops.moe.kernels.activation import apply_activation, is_interleaved, projections
from tileops.moe.kernels.call_spec import GemvCall, GemvFwdInterface, Projection
from tileops.moe.kernels.dot import PRELUDE, QUAD, DotConfig, DotOperands, partial_sums
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.arguments import Int32, Pointer, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, round_up, vectors_at, wait_for_previous
from tileops.tiles.maths import upcast
from tileops.tiles.reduce import SUM, WARP_SIZE, warp_reduce

_COLUMN_LANES = WARP_SIZE // QUAD  # The threads that finish one output, each with a quad of every warp.


class GemvVariant(NamedTuple):
    """What a program is compiled for: ``columns`` outputs, from rows of ``row_vectors`` 16-byte vectors.

    ``activation`` is empty for ``down``, and only that has a residual.
    """

    dtype: str
    mxfp4: bool
    top_k: int
    columns: int
    row_vectors: int
    activation: str
    has_bias: bool
    has_residual: bool
    weights_on_input: bool
    pdl: bool


@dataclass(frozen=True)
class GemvConfig:
    """The configs of the two launches."""

    gate_up: DotConfig
    down: DotConfig


class _Arguments(NamedTuple):
    x: Pointer
    matrices: Pointer
    scales: Pointer
    bias: Pointer
    residual: Pointer
    y: Pointer
    weights: Pointer
    ids: Pointer
    tokens: Int32
    experts: Int32
    first_expert: Int32


class GemvKernel(Kernel, GemvFwdInterface):
    """The schedule for weights in 16 bits and in MXFP4."""

    replayable = True

    def __init__(self, variants: tuple[GemvVariant, GemvVariant], config: GemvConfig) -> None:
        self.init_config(config)
        self.kernel = gemv(variants[0], config.gate_up)
        self._down = gemv(variants[1], config.down)
        self._inner = variants[0].columns

    @classmethod
    def variants_for(cls, call: GemvCall) -> tuple[GemvVariant, GemvVariant]:
        variant = partial(GemvVariant, dtype_name(call.dtype), call.mxfp4, call.top_k, pdl=call.arch >= 90)
        vector = mxfp4.BLOCK if call.mxfp4 else 8
        return (
            variant(
                call.inner,
                call.hidden // vector,
                call.activation,
                call.gate_up_bias,
                False,
                call.weights_on_input,
            ),
            variant(call.hidden, call.inner // vector, "", call.down_bias, call.residual, False),
        )

    @classmethod
    def candidates(cls, call: GemvCall) -> Sequence[GemvConfig]:
        first, second = cls.variants_for(call)
        gate_up = DotConfig(_threads_for(first.row_vectors), rows=8, unroll=1)
        down = DotConfig(_threads_for(call.top_k * second.row_vectors), rows=8, unroll=1)
        return [GemvConfig(gate_up, down)]

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Projection,
        down: Projection,
        residual: Tensor | None,
        first_expert: int,
    ) -> Tensor:
        routing = weights, ids, x.shape[0], gate_up.weight.shape[0], first_expert
        activated = x.new_empty((*ids.shape, self._inner))
        y = x.new_empty(x.shape)
        self.kernel.on(x)(x, *gate_up, None, activated, *routing)
        self._down.on(x)(activated, *down, residual, y, *routing)
        return y


def _threads_for(vectors: int) -> int:
    """Return the CTA size that covers ``vectors`` with the fewest idle threads, and in the fewest steps."""
    return min((384, 256, 128, 96), key=lambda threads: round_up(vectors, threads))


@program(EXPLICIT_PASSES, by_address=True)
def gemv(variant: GemvVariant, config: DotConfig) -> Any:
    schedule = _gate_up if variant.activation else _down
    return prim_func(_Arguments, lambda args: schedule(variant, config, _as_buffers(variant.dtype, args)))


def _as_buffers(dtype: str, args: _Arguments) -> _Arguments:
    return args._replace(
        x=vectors_at(args.x, 4, "uint32"),
        matrices=vectors_at(args.matrices, 4, "uint32"),
        scales=vectors_at(args.scales, 1, "uint8"),
        bias=vectors_at(args.bias, 1, dtype),
        residual=vectors_at(args.residual, 1, dtype),
        y=vectors_at(args.y, 1, dtype),
        weights=vectors_at(args.weights, 1, "float32"),
        ids=vectors_at(args.ids, 1, "int32"),
    )


@macro
def _gate_up(variant: GemvVariant, config: DotConfig, args: _Arguments) -> None:
    activation = variant.activation
    parts = tuple(range(projections(activation)))
    columns = config.rows // len(parts)
    pairs = args.tokens * variant.top_k
    grid = pairs * (variant.columns // columns)
    with T.Kernel(grid, threads=config.threads, prelude=PRELUDE, name="moe_gate_up") as cta:
        inputs = T.alloc_local((3,), "float32")  # The routing weight, and the biases of gate and up.

        # Prologue. The CTA's rows are its columns' gates, and then their ups.
        tile = pin(T.truncdiv(cta, pairs))
        pair = pin(cta - tile * pairs)
        x_start = _times(T.truncdiv(pair, variant.top_k), variant.row_vectors)
        column_stride = 2 if is_interleaved(activation) else 1
        part_stride = 1 if is_interleaved(activation) else variant.columns
        rows = [part * part_stride + i * column_stride for part in parts for i in tuple(range(columns))]
        column = _own_column(columns)
        wait_for_previous(variant.pdl)
        expert, on_rank = _local_expert(args, pair)
        first_row = pin(_times(expert, len(parts) * variant.columns) + tile * columns * column_stride)
        start = pin(first_row * variant.row_vectors)

        # Mainloop.
        locate = partial(_locate_in_expert, start, on_rank)
        operands = _operands(variant, args, x_start, variant.row_vectors, rows, locate)
        own_rows = [first_row + (part * part_stride + column * column_stride) for part in parts]
        load_inputs = partial(_load_gate_up_inputs, variant, args, inputs, pair, own_rows)
        sums = partial_sums(config, operands, load_inputs)

        # Epilogue.
        if T.get_thread_binding() < round_up(columns * _COLUMN_LANES, WARP_SIZE):
            totals = [_total(sums, part * columns + column, 0) for part in parts]
            if variant.weights_on_input:
                result = apply_activation(activation, [pin(total * inputs[0]) for total in totals])
            else:
                result = (
                    apply_activation(activation, [pin(totals[i] + inputs[1 + i]) for i in parts]) * inputs[0]
                )
            if T.get_thread_binding() % _COLUMN_LANES == 0:
                args.y[_times(pair, variant.columns) + (tile * columns + column), 0] = T.cast(
                    result, variant.dtype
                )


@macro
def _load_gate_up_inputs(
    variant: GemvVariant, args: _Arguments, inputs: Buffer, pair: Expr, rows: list[Expr]
) -> None:
    inputs[0] = _load(args.weights, pair)
    for part in tuple(range(len(rows))):
        inputs[1 + part] = upcast(_load(args.bias, rows[part])) if variant.has_bias else 0


@macro
def _down(variant: GemvVariant, config: DotConfig, args: _Arguments) -> None:
    columns = config.rows
    grid = args.tokens * (variant.columns // columns)
    with T.Kernel(grid, threads=config.threads, prelude=PRELUDE, name="moe_down") as cta:
        addend = T.alloc_local((1,), "float32")

        # Prologue.
        tile = pin(T.truncdiv(cta, args.tokens))
        token = pin(cta - tile * args.tokens)
        length = variant.top_k * variant.row_vectors
        column = _own_column(columns)

        # Mainloop. It waits for the first launch once its first weights are under way.
        locate = partial(_locate_in_token, variant, args, token, tile * columns)
        operands = _operands(variant, args, _times(token, length), length, tuple(range(columns)), locate)
        load_addend = partial(_load_addend, variant, args, addend, token, tile * columns + column)
        sums = partial_sums(config, operands, load_addend)

        # Epilogue.
        if T.get_thread_binding() < round_up(columns * _COLUMN_LANES, WARP_SIZE):
            total = _total(sums, column, addend[0])
            if T.get_thread_binding() % _COLUMN_LANES == 0:
                args.y[_times(token, variant.columns) + (tile * columns + column), 0] = T.cast(
                    total, variant.dtype
                )


@macro
def _load_addend(variant: GemvVariant, args: _Arguments, addend: Buffer, token: Expr, column: Expr) -> None:
    """Load this thread's share of a column's residual and weighted biases, and wait for the first launch."""
    lane = T.get_thread_binding() % _COLUMN_LANES
    addend[0] = 0
    if variant.has_residual:
        residual = pin(upcast(_load(args.residual, _times(token, variant.columns) + column)))
        addend[0] = T.Select(lane == 0, residual, T.float32(0))
    if variant.has_bias:
        for first in tuple(range(0, variant.top_k, _COLUMN_LANES)):
            k = first + lane
            pair = pin(token * variant.top_k + T.min(k, variant.top_k - 1))
            weight = pin(_load(args.weights, pair))
            expert, on_rank = _local_expert(args, pair)
            bias = pin(upcast(_load(args.bias, _times(expert, variant.columns) + column)))
            addend[0] += T.Select(T.And(k < variant.top_k, on_rank), weight * bias, T.float32(0))
    wait_for_previous(variant.pdl)


def _operands(
    variant: GemvVariant, args: _Arguments, x_start: Expr, length: int, rows: Sequence[int], locate: Any
) -> DotOperands:
    return DotOperands(
        dtype=variant.dtype,
        weights=args.matrices,
        scales=args.scales if variant.mxfp4 else None,
        x=args.x,
        x_start=x_start,
        length=length,
        row_offsets=[row * variant.row_vectors for row in rows],
        locate=locate,
    )


def _locate_in_expert(start: Expr, on_rank: Expr, position: Expr) -> tuple[Expr, Expr]:
    return pin(start + T.cast(position, "int64")), on_rank


def _locate_in_token(
    variant: GemvVariant, args: _Arguments, token: Expr, first_row: Expr, position: Expr
) -> tuple[Expr, Expr]:
    k = pin(T.truncdiv(position, variant.row_vectors))
    expert, on_rank = _local_expert(args, token * variant.top_k + k)
    start = (_times(expert, variant.columns) + first_row) * variant.row_vectors
    return _locate_in_expert(start, on_rank, position - k * variant.row_vectors)


def _local_expert(args: _Arguments, pair: Expr) -> tuple[Expr, Expr]:
    """Return a pair's expert among this rank's, or 0 if it is another's; and whether it is this rank's."""
    expert = pin(_load(args.ids, pair))
    on_rank = T.And(expert >= args.first_expert, expert < args.first_expert + args.experts)
    return pin(T.Select(on_rank, expert - args.first_expert, 0)), on_rank


def _own_column(columns: int) -> Expr:
    """Return which of the CTA's columns this thread helps to finish. Spare threads repeat the last."""
    return pin(T.min(T.get_thread_binding() // _COLUMN_LANES, columns - 1))


def _total(sums: Buffer, row: Expr, addend: Expr) -> Expr:
    """Return the sum of a row's partial sums, and of the ``addend`` of each thread that finishes it."""
    lane = T.get_thread_binding() % _COLUMN_LANES
    own = sum(sums[row, first + lane] for first in range(0, int(sums.shape[1]), _COLUMN_LANES))
    return warp_reduce(own + addend, SUM, _COLUMN_LANES)


def _load(tensor: Buffer, index: Expr) -> Expr:
    return tensor[pin(T.cast(index, "int64")), 0]


def _times(count: Expr, stride: Expr) -> Expr:
    """Return the product in 64 bits."""
    return pin(T.cast(count, "int64") * T.cast(stride, "int64"))
