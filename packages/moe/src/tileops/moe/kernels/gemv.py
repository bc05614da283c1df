"""The experts of a few tokens as two GEMVs, which index the weights by ``ids`` and need no permutation.

In the first, a CTA takes a few rows of one pair's ``gate_up``, and applies bias and activation. In the
second, it takes a few rows of ``down`` for all experts of a token, with a group of threads for each, and adds
them up with their biases and the residual. CTAs that take the same rows are neighbours, so that tokens share
an expert through L2.

The first launch lets the second start only after it has itself waited for the kernel before. So the second
can read ``ids``, and have its first weights in registers, while the first still runs.

With FP8 weights the second launch quantizes the activation, so the first leaves that in float32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.gemm.kernels.common import mxfp4
from tileops.moe.kernels import dot_fp8
from tileops.moe.kernels.activation import apply_activation, is_interleaved, projections
from tileops.moe.kernels.call_spec import GemvCall, GemvFwdInterface, Projection
from tileops.moe.kernels.dot import PRELUDE, QUAD, DotConfig, DotOperands, partial_sums
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, round_up, vectors_at, wait_for_previous
from tileops.tiles.maths import upcast
from tileops.tiles.reduce import SUM, WARP_SIZE, warp_reduce

_THREADS_PER_SM = 768  # At least, which leaves each 80 registers.
_COLUMN_LANES = WARP_SIZE // QUAD  # The threads that finish one output.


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
    fp8: bool = False

    @property
    def inner_dtype(self) -> str:
        """That of the activation, between the two launches."""
        return "float32" if self.fp8 else self.dtype

    @property
    def prelude(self) -> str:
        return PRELUDE + (dot_fp8.PRELUDE if self.fp8 else "")

    def group_lanes(self, threads: int) -> int:
        """Return how many of a CTA's threads share an expert: whole quads, and in FP8 whole blocks."""
        unit = dot_fp8.BLOCK_LANES if self.fp8 else QUAD
        return threads // (1 if self.activation else self.top_k) // unit * unit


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
    """The schedule for weights in 16 bits, in FP8 blocks and in MXFP4."""

    replayable = True

    def __init__(self, variants: tuple[GemvVariant, GemvVariant], config: GemvConfig) -> None:
        self.init_config(config)
        self.kernel = gemv(variants[0], config.gate_up)
        self._down = gemv(variants[1], config.down)
        self._inner = variants[0].columns
        self._inner_dtype = getattr(torch, variants[0].inner_dtype)

    @classmethod
    def variants_for(cls, call: GemvCall) -> tuple[GemvVariant, GemvVariant]:
        variant = partial(
            GemvVariant, dtype_name(call.dtype), call.mxfp4, call.top_k, pdl=call.arch >= 90, fp8=call.fp8
        )
        vector = mxfp4.BLOCK if call.mxfp4 else dot_fp8.VECTOR if call.fp8 else 8
        return (
            variant(
                call.inner,
                call.hidden // vector,
                call.activation,
                call.gate_up_bias,
                False,
                call.weights_on_input,
            ),
            variant(
                call.hidden, call.inner // vector, "", call.down_bias, call.residual, call.weights_on_input
            ),
        )

    @classmethod
    def candidates(cls, call: GemvCall) -> Sequence[GemvConfig]:
        return [GemvConfig(*map(_config_for, cls.variants_for(call)))]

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
        activated = x.new_empty((*ids.shape, self._inner), dtype=self._inner_dtype)
        y = x.new_empty(x.shape)
        self.kernel.on(x)(x, *gate_up, None, activated, *routing)
        self._down.on(x)(activated, *down, residual, y, *routing)
        return y


def _config_for(variant: GemvVariant) -> DotConfig:
    """The CTA's groups cover a row each with the fewest idle threads, and then in the fewest steps."""
    sizes = [threads for threads in (384, 256, 128, 96) if variant.group_lanes(threads)]
    threads = min(sizes, key=lambda size: size * ceil_div(variant.row_vectors, variant.group_lanes(size)))
    return DotConfig(threads, rows=8, ctas_per_sm=_THREADS_PER_SM // threads)


@program(EXPLICIT_PASSES, by_address=True)
def gemv(variant: GemvVariant, config: DotConfig) -> Any:
    schedule = _gate_up if variant.activation else _down
    return prim_func(_Arguments, lambda args: schedule(variant, config, _as_buffers(variant, args)))


def _as_buffers(variant: GemvVariant, args: _Arguments) -> _Arguments:
    dtype = variant.dtype
    return args._replace(
        x=vectors_at(args.x, 4, "uint32"),
        matrices=vectors_at(args.matrices, 4, "uint32"),
        scales=vectors_at(args.scales, 1, "float32" if variant.fp8 else "uint8"),
        bias=vectors_at(args.bias, 1, dtype),
        residual=vectors_at(args.residual, 1, dtype),
        y=vectors_at(args.y, 1, variant.inner_dtype if variant.activation else dtype),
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
    with T.Kernel(grid, threads=config.threads, prelude=variant.prelude, name="moe_gate_up") as cta:
        inputs = T.alloc_local((3,), "float32")  # Any routing weight, and the biases of gate and up.
        thread = T.get_thread_binding()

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
        operands = _operands(variant, args, first_row, start, x_start, rows, thread, config.threads, on_rank)
        own_rows = [first_row + (part * part_stride + column * column_stride) for part in parts]
        load_inputs = partial(_load_gate_up_inputs, variant, args, inputs, pair, own_rows)
        sums = partial_sums(config, operands, load_inputs)

        # Epilogue. Each of a column's threads adds up a quad of every warp.
        if thread < round_up(columns * _COLUMN_LANES, WARP_SIZE):
            quads = [
                first + thread % _COLUMN_LANES
                for first in tuple(range(0, config.threads // QUAD, _COLUMN_LANES))
            ]
            values = [
                pin(_total(sums, part * columns + column, quads) * inputs[0] + inputs[1 + part])
                for part in parts
            ]
            result = apply_activation(activation, values)
            if thread % _COLUMN_LANES == 0:
                args.y[_times(pair, variant.columns) + (tile * columns + column), 0] = T.cast(
                    result, variant.inner_dtype
                )


@macro
def _load_gate_up_inputs(
    variant: GemvVariant, args: _Arguments, inputs: Buffer, pair: Expr, rows: list[Expr]
) -> None:
    inputs[0] = _load(args.weights, pair) if variant.weights_on_input else 1
    for part in tuple(range(len(rows))):
        inputs[1 + part] = upcast(_load(args.bias, rows[part])) if variant.has_bias else 0


@macro
def _down(variant: GemvVariant, config: DotConfig, args: _Arguments) -> None:
    columns = config.rows
    lanes = variant.group_lanes(config.threads)
    steps = tuple(range(ceil_div(variant.top_k, _COLUMN_LANES)))
    grid = args.tokens * (variant.columns // columns)
    with T.Kernel(grid, threads=config.threads, prelude=variant.prelude, name="moe_down") as cta:
        residual = T.alloc_local((1,), "float32")
        inputs = T.alloc_local((len(steps), 2), "float32")  # The weight and bias of each of `own_ks`.
        thread = T.get_thread_binding()

        # Prologue. Thread group k takes the token's expert k.
        tile = pin(T.truncdiv(cta, args.tokens))
        token = pin(cta - tile * args.tokens)
        column = _own_column(columns)
        own_ks = [i * _COLUMN_LANES + thread % _COLUMN_LANES for i in steps]
        pair = pin(token * variant.top_k + T.min(thread // lanes, variant.top_k - 1))
        expert, on_rank = _local_expert(args, pair)
        first_row = _times(expert, variant.columns) + tile * columns
        start = pin(first_row * variant.row_vectors)
        active = T.And(on_rank, thread < lanes * variant.top_k)

        # Mainloop. It waits for the first launch once its first weights are under way.
        x_start = _times(pair, variant.row_vectors)
        operands = _operands(
            variant, args, first_row, start, x_start, tuple(range(columns)), thread % lanes, lanes, active
        )
        load_inputs = partial(
            _load_down_inputs, variant, args, residual, inputs, token, tile * columns + column, own_ks
        )
        sums = partial_sums(config, operands, load_inputs)

        # Epilogue. Each of a column's threads finishes some experts, and weighs them.
        if thread < round_up(columns * _COLUMN_LANES, WARP_SIZE):
            terms = [
                _weighted_output(variant, sums, column, lanes // QUAD, own_ks[i], inputs[i, 0], inputs[i, 1])
                for i in steps
            ]
            total = warp_reduce(sum(terms), SUM, _COLUMN_LANES) + residual[0]
            if thread % _COLUMN_LANES == 0:
                args.y[_times(token, variant.columns) + (tile * columns + column), 0] = T.cast(
                    total, variant.dtype
                )


@macro
def _load_down_inputs(
    variant: GemvVariant,
    args: _Arguments,
    residual: Buffer,
    inputs: Buffer,
    token: Expr,
    column: Expr,
    ks: list[Expr],
) -> None:
    """Load what the epilogue needs, with zeros for another rank's expert, and wait for the first launch."""
    place = _times(token, variant.columns) + column
    residual[0] = upcast(_load(args.residual, place)) if variant.has_residual else 0
    for i in tuple(range(len(ks))):
        pair = pin(token * variant.top_k + T.min(ks[i], variant.top_k - 1))
        weight = T.float32(1) if variant.weights_on_input else pin(_load(args.weights, pair))
        expert, on_rank = _local_expert(args, pair)
        place = _times(expert, variant.columns) + column
        bias = pin(upcast(_load(args.bias, place))) if variant.has_bias else T.float32(0)
        inputs[i, 0] = T.Select(on_rank, weight, T.float32(0))
        inputs[i, 1] = T.Select(on_rank, bias, T.float32(0))
    wait_for_previous(variant.pdl)


def _weighted_output(
    variant: GemvVariant, sums: Buffer, column: Expr, quads: int, k: Expr, weight: Expr, bias: Expr
) -> Expr:
    """Return what a token's expert ``k`` adds to a column: nothing from ``top_k`` on."""
    first = pin(T.min(k, variant.top_k - 1) * quads)
    output = pin(_sum_of([sums[column, first + quad] for quad in range(quads)]) + bias)
    return T.Select(k < variant.top_k, weight * output, T.float32(0))


def _operands(
    variant: GemvVariant,
    args: _Arguments,
    first_row: Expr,
    start: Expr,
    x_start: Expr,
    rows: Sequence[int],
    lane: Expr,
    lanes: int,
    active: Expr,
) -> DotOperands:
    # The gates of a CTA lie in one block of FP8 weights, and so do its ups.
    runs = rows[:: len(rows) // (projections(variant.activation) if variant.activation else 1)]
    row_blocks = variant.row_vectors // dot_fp8.BLOCK_LANES
    return DotOperands(
        dtype=variant.dtype if variant.activation else variant.inner_dtype,
        weights=args.matrices,
        scales=args.scales if variant.mxfp4 or variant.fp8 else None,
        x=args.x,
        start=start,
        x_start=x_start,
        row_offsets=[row * variant.row_vectors for row in rows],
        length=variant.row_vectors,
        lane=lane,
        lanes=lanes,
        active=active,
        scale_starts=[pin((first_row + row) // dot_fp8.BLOCK * row_blocks) for row in runs if variant.fp8],
    )


def _local_expert(args: _Arguments, pair: Expr) -> tuple[Expr, Expr]:
    """Return a pair's expert among this rank's, or 0 if it is another's; and whether it is this rank's."""
    expert = pin(_load(args.ids, pair))
    on_rank = T.And(expert >= args.first_expert, expert < args.first_expert + args.experts)
    return pin(T.Select(on_rank, expert - args.first_expert, 0)), on_rank


def _own_column(columns: int) -> Expr:
    """Return which of the CTA's columns this thread helps to finish. Spare threads repeat the last."""
    return pin(T.min(T.get_thread_binding() // _COLUMN_LANES, columns - 1))


def _total(sums: Buffer, row: Expr, quads: list[Expr]) -> Expr:
    """Return the sum of a row's partial sums, of which this thread reads those of ``quads``."""
    return warp_reduce(_sum_of([sums[row, quad] for quad in quads]), SUM, _COLUMN_LANES)


def _sum_of(terms: list[Expr]) -> Expr:
    """Add in a tree, which has a shorter latency than a chain."""
    half = len(terms) // 2
    return _sum_of(terms[:half]) + _sum_of(terms[half:]) if half else terms[0]


def _load(tensor: Buffer, index: Expr) -> Expr:
    return tensor[pin(T.cast(index, "int64")), 0]


def _times(count: Expr, stride: Expr) -> Expr:
    """Return the product in 64 bits."""
    return pin(T.cast(count, "int64") * T.cast(stride, "int64"))
