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
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, round_up, vectors_at, wait_for_previous
from tileops.tiles.maths import upcast
from tileops.tiles.reduce import SUM, WARP_SIZE, warp_reduce

_COLUMN_LANES = WARP_SIZE // QUAD  # The threads that finish one output, each with a quad of every warp.


class GemvVariant(NamedTuple):
    """What a program is compiled for. ``activation`` is None for ``down``, and only that has a residual."""

    dtype: str
    mxfp4: bool
    activation: str | None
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
    """Of either launch, which makes ``columns`` outputs from rows of ``row_vectors`` 16-byte vectors."""

    x: Pointer
    matrices: Pointer
    scales: Pointer
    bias: Pointer
    residual: Pointer
    y: Pointer
    columns: Int32
    row_vectors: Int32
    weights: Pointer
    ids: Pointer
    tokens: Int32
    top_k: Int32
    experts: Int32
    first_expert: Int32


def _vector_values(is_mxfp4: bool) -> int:
    return mxfp4.BLOCK if is_mxfp4 else 8


class GemvKernel(Kernel, GemvFwdInterface):
    """The schedule for weights in 16 bits and in MXFP4."""

    replayable = True

    def __init__(self, variants: tuple[GemvVariant, GemvVariant], config: GemvConfig) -> None:
        self.init_config(config)
        self.kernel = gemv(variants[0], config.gate_up)
        self._down = gemv(variants[1], config.down)
        self._vector = _vector_values(variants[0].mxfp4)
        self._projections = projections(variants[0].activation or "")

    @classmethod
    def variants_for(cls, call: GemvCall) -> tuple[GemvVariant, GemvVariant]:
        variant = partial(GemvVariant, dtype_name(call.dtype), call.mxfp4, pdl=call.arch >= 90)
        return (
            variant(call.activation, call.gate_up_bias, False, call.weights_on_input),
            variant(None, call.down_bias, call.residual, False),
        )

    @classmethod
    def candidates(cls, call: GemvCall) -> Sequence[GemvConfig]:
        vector = _vector_values(call.mxfp4)
        gate_up = DotConfig(_threads_for(call.hidden // vector), rows=8, unroll=1)
        down = DotConfig(_threads_for(call.top_k * call.inner // vector), rows=8, unroll=1)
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
        tokens, hidden = x.shape
        top_k = ids.shape[1]
        experts, rows = gate_up.weight.shape[:2]
        inner = rows // self._projections
        routing = weights, ids, tokens, top_k, experts, first_expert
        activated = x.new_empty(tokens, top_k, inner)
        y = x.new_empty(tokens, hidden)
        self.kernel.on(x)(x, *gate_up, None, activated, inner, hidden // self._vector, *routing)
        self._down.on(x)(activated, *down, residual, y, hidden, inner // self._vector, *routing)
        return y


def _threads_for(vectors: int) -> int:
    """Return the CTA size that covers ``vectors`` with the fewest idle threads, and in the fewest steps."""
    return min((384, 256, 128, 96), key=lambda threads: round_up(vectors, threads))


@program(EXPLICIT_PASSES, by_address=True)
def gemv(variant: GemvVariant, config: DotConfig) -> Any:
    schedule = _down if variant.activation is None else _gate_up
    return prim_func(_Arguments, partial(schedule, variant, config))


@macro
def _gate_up(variant: GemvVariant, config: DotConfig, args: _Arguments) -> None:
    activation = variant.activation or ""
    parts = tuple(range(projections(activation)))
    columns = config.rows // len(parts)
    pairs = args.tokens * args.top_k
    y = vectors_at(args.y, 1, variant.dtype)
    grid = pairs * (args.columns // columns)
    with T.Kernel(grid, threads=config.threads, prelude=PRELUDE, name="moe_gate_up") as cta:
        inputs = T.alloc_local((3,), "float32")  # The routing weight, and the biases of gate and up.

        # Prologue. The CTA's rows are its columns' gates, and then their ups.
        tile = pin(T.truncdiv(cta, pairs))
        pair = pin(cta - tile * pairs)
        x_start = _times(T.truncdiv(pair, args.top_k), args.row_vectors)
        column_stride = 2 if is_interleaved(activation) else 1
        part_stride = 1 if is_interleaved(activation) else args.columns
        rows = [part * part_stride + i * column_stride for part in parts for i in tuple(range(columns))]
        column = _own_column(columns)
        wait_for_previous(variant.pdl)
        expert, on_rank = _local_expert(args, pair)
        first_row = pin(_times(expert, len(parts) * args.columns) + tile * columns * column_stride)
        start = pin(first_row * args.row_vectors)

        # Mainloop.
        locate = partial(_locate_in_expert, start, on_rank)
        operands = _operands(variant, args, x_start, args.row_vectors, rows, locate)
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
                y[_times(pair, args.columns) + (tile * columns + column), 0] = T.cast(result, variant.dtype)


@macro
def _load_gate_up_inputs(
    variant: GemvVariant, args: _Arguments, inputs: Buffer, pair: Expr, rows: list[Expr]
) -> None:
    inputs[0] = _load(args.weights, "float32", pair)
    for part in tuple(range(len(rows))):
        inputs[1 + part] = upcast(_load(args.bias, variant.dtype, rows[part])) if variant.has_bias else 0


@macro
def _down(variant: GemvVariant, config: DotConfig, args: _Arguments) -> None:
    columns = config.rows
    y = vectors_at(args.y, 1, variant.dtype)
    grid = args.tokens * (args.columns // columns)
    with T.Kernel(grid, threads=config.threads, prelude=PRELUDE, name="moe_down") as cta:
        addend = T.alloc_local((1,), "float32")

        # Prologue.
        tile = pin(T.truncdiv(cta, args.tokens))
        token = pin(cta - tile * args.tokens)
        length = pin(args.top_k * args.row_vectors)
        column = _own_column(columns)

        # Mainloop. It waits for the first launch once its first weights are under way.
        locate = partial(_locate_in_token, args, token, tile * columns)
        operands = _operands(variant, args, _times(token, length), length, tuple(range(columns)), locate)
        load_addend = partial(_load_addend, variant, args, addend, token, tile * columns + column)
        sums = partial_sums(config, operands, load_addend)

        # Epilogue.
        if T.get_thread_binding() < round_up(columns * _COLUMN_LANES, WARP_SIZE):
            total = _total(sums, column, addend[0])
            if T.get_thread_binding() % _COLUMN_LANES == 0:
                y[_times(token, args.columns) + (tile * columns + column), 0] = T.cast(total, variant.dtype)


@macro
def _load_addend(variant: GemvVariant, args: _Arguments, addend: Buffer, token: Expr, column: Expr) -> None:
    """Load this thread's share of a column's residual and weighted biases, and wait for the first launch."""
    lane = T.get_thread_binding() % _COLUMN_LANES
    addend[0] = 0
    if variant.has_residual:
        residual = pin(upcast(_load(args.residual, variant.dtype, _times(token, args.columns) + column)))
        addend[0] = T.Select(lane == 0, residual, T.float32(0))
    if variant.has_bias:
        for step in T.unroll(ceil_div(args.top_k, _COLUMN_LANES), unroll_factor=1):
            k = step * _COLUMN_LANES + lane
            pair = pin(token * args.top_k + T.min(k, args.top_k - 1))
            weight = pin(_load(args.weights, "float32", pair))
            expert, on_rank = _local_expert(args, pair)
            bias = pin(upcast(_load(args.bias, variant.dtype, _times(expert, args.columns) + column)))
            addend[0] += T.Select(T.And(k < args.top_k, on_rank), weight * bias, T.float32(0))
    wait_for_previous(variant.pdl)


def _operands(
    variant: GemvVariant, args: _Arguments, x_start: Expr, length: Expr, rows: Sequence[Expr], locate: Any
) -> DotOperands:
    return DotOperands(
        dtype=variant.dtype,
        weights=args.matrices,
        scales=args.scales if variant.mxfp4 else None,
        x=args.x,
        x_start=x_start,
        length=length,
        row_offsets=[pin(row * args.row_vectors) for row in rows],
        locate=locate,
    )


def _locate_in_expert(start: Expr, on_rank: Expr, position: Expr) -> tuple[Expr, Expr]:
    return pin(start + T.cast(position, "int64")), on_rank


def _locate_in_token(args: _Arguments, token: Expr, first_row: Expr, position: Expr) -> tuple[Expr, Expr]:
    k = pin(T.truncdiv(position, args.row_vectors))
    expert, on_rank = _local_expert(args, token * args.top_k + k)
    start = (_times(expert, args.columns) + first_row) * args.row_vectors
    return _locate_in_expert(start, on_rank, position - k * args.row_vectors)


def _local_expert(args: _Arguments, pair: Expr) -> tuple[Expr, Expr]:
    """Return a pair's expert among this rank's, or 0 if it is another's; and whether it is this rank's."""
    expert = pin(_load(args.ids, "int32", pair))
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


def _load(address: Expr, dtype: str, index: Expr) -> Expr:
    return vectors_at(address, 1, dtype)[pin(T.cast(index, "int64")), 0]


def _times(count: Expr, stride: Expr) -> Expr:
    """Return the product in 64 bits."""
    return pin(T.cast(count, "int64") * T.cast(stride, "int64"))
