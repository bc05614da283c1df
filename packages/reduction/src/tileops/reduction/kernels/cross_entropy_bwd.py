"""The gradient of cross-entropy, from the totals that the forward pass found: one read and one write.

Short rows share a block, and a long one is cut into parts. No size is compiled in.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.reduction.kernels.call_spec import CrossEntropyBwdInterface, CrossEntropyCall
from tileops.reduction.kernels.cross_entropy import for_label
from tileops.reduction.kernels.states import THREADS
from tileops.reduction.kernels.teams import (
    Effort,
    Row,
    blocks_for,
    ceil_div,
    log2_up,
    row_vector,
    shares,
    start_row,
)
from tileops.tiles import T, macro, maths, pin
from tileops.tiles.host import dtype_name, row_stride
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous

_WAVE = 4 * 2048  # The vectors that an SM's threads hold, at four each.


class Variant(NamedTuple):
    """The facts of a call that the program is compiled for, and the vectors that a thread takes."""

    dtype: str
    loss_dtype: str
    target_dtype: str
    reduction: str
    vector: int
    depth: int
    overlap: bool


class CrossEntropyBwdKernel(Kernel, CrossEntropyBwdInterface):
    """The gradient."""

    replayable = True

    def __init__(self, variant: Variant, effort: Effort, options: tuple[int, float]) -> None:
        self.init_config(effort)
        self.kernel = cross_entropy_bwd(variant)
        self._variant, self._options = variant, options

    @classmethod
    def candidates(cls, call: CrossEntropyCall) -> Sequence[Effort]:
        # Blocks that all fit the card at once would read together, and then leave memory idle together.
        one_wave = call.cut.outer * call.cut.length // row_vector(call.dtype) <= call.sm_count * _WAVE
        return [Effort(depth) for depth in ((1, 2, 4) if one_wave else (4, 2, 1))]

    @classmethod
    def entry_for(cls, call: CrossEntropyCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        effort, (dtype, loss, target) = (
            config or cls.candidates(call)[0],
            (call.dtype, call.cast, call.target_dtype),
        )
        names = dtype_name(dtype), dtype_name(loss), dtype_name(target)
        variant = Variant(*names, call.reduction, row_vector(dtype), effort.depth, call.arch >= 90)
        identity = variant, effort, (call.ignore_index, call.label_smoothing)
        return identity, partial(cls, *identity)

    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        grad_loss: Tensor,
        peak: Tensor,
        log_total: Tensor,
        counted: Tensor | None,
    ) -> Tensor:
        grad, classes = logits.new_empty(logits.shape), logits.shape[-1]
        threads = max(ceil_div(classes // self._variant.vector, self._variant.depth), 1)
        sizes = target.numel(), classes, row_stride(logits, classes)
        teams = min(log2_up(threads), log2_up(THREADS)), ceil_div(threads, THREADS)
        self.kernel.on(logits)(
            logits, grad, target, grad_loss, peak, log_total, counted, *sizes, *teams, *self._options
        )
        return grad


@program(EXPLICIT_PASSES, by_address=True)
def cross_entropy_bwd(variant: Variant) -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        logits: T.ptr, grad: T.ptr,
        target: T.ptr, grad_loss: T.ptr, peak: T.ptr, log_total: T.ptr, counted: T.ptr,
        rows: T.int64, classes: T.int64, stride: T.int64, shift: T.int32, parts: T.int32,
        ignore_index: T.int64, smoothing: T.float32,
    ):
        given = [vectors_at(target, 1, variant.target_dtype), vectors_at(grad_loss, 1, variant.loss_dtype)]
        saved = [vectors_at(at, 1, "float32") for at in (peak, log_total, counted)]
        _schedule(
            variant,
            [vectors_at(at, variant.vector, variant.dtype) for at in (logits, grad)],
            partial(_gradient_of, variant, (*given, *saved), classes, ignore_index, smoothing),
            (rows, classes, stride, shift, parts),
        )
    # fmt: on

    return main


def _gradient_of(
    variant: Variant, per_row: Any, classes: Any, ignore_index: Any, smoothing: Any, row: Row
) -> Callable[[Any, Any, int], Any]:
    """Return the function from a logit, which lies ``v`` columns after ``first``, to its gradient."""
    target, grad_loss, peaks, log_totals, counted = per_row
    label, peak = pin(T.cast(target[row.index, 0], "int64")), pin(peaks[row.index, 0])
    scale = maths.wide(grad_loss[row.index if variant.reduction == "none" else 0, 0])
    scale = maths.QUICK.divide(scale, counted[0, 0]) if variant.reduction == "mean" else scale
    scale = pin(for_label(label, classes, ignore_index, scale))
    factor = pin(scale * maths.maths_for(variant.dtype).exp(-log_totals[row.index, 0]))
    level = pin(scale * maths.QUICK.divide(smoothing, maths.wide(T.cast(classes, "int32"))))
    chosen = pin(level + scale * (1 - smoothing))

    def gradient(logit: Any, first: Any, v: int) -> Any:
        # In 32 bits, which tell apart as many classes as the op admits.
        is_label = pin(T.cast(label, "int32") - T.cast(first, "int32")) == v
        share = maths.exp_flushed(maths.wide(logit) - peak) * factor
        return T.cast(share - T.Select(is_label, chosen, level), variant.dtype)

    return gradient


@macro
def _schedule(variant: Variant, tensors: Any, gradient_of: Callable[[Row], Any], sizes: Any) -> None:
    (logits, grad), (rows, classes, stride, shift, parts), vector = tensors, sizes, variant.vector
    blocks = blocks_for(rows, THREADS >> shift) * parts
    with T.Kernel(blocks, threads=THREADS, prelude=maths.PRELUDE, name="cross_entropy_bwd") as block:
        held, steps = T.alloc_local((variant.depth, vector), variant.dtype), tuple(range(variant.depth))
        team = pin(T.truncdiv(block, parts))
        row, part = start_row(team, rows, classes, classes, shift, vector), pin(block - team * parts)
        count, source, result = (
            pin(T.cast(row.vectors, "int32")),
            row.first_vector(stride),
            row.first_vector(classes),
        )
        places = [pin((part * variant.depth + step << shift) + row.lane) for step in steps]
        wait_for_previous(variant.overlap)
        if count > 0:
            for step in steps:  # One past the end repeats the last, so that no load has a condition.
                at = pin(source + T.cast(T.min(places[step], count - 1), "int64"))
                for v in T.vectorized(vector):
                    held[step, v] = logits[at, v]
        gradient = gradient_of(row)
        for step in steps:
            for v in tuple(range(vector)):
                held[step, v] = gradient(held[step, v], row.head + places[step] * vector, v)
            if T.And(row.real, places[step] < count):
                for v in T.vectorized(vector):
                    grad[result + T.cast(places[step], "int64"), v] = held[step, v]
        for turn in T.serial(T.Select(T.And(row.real, part == 0), shares(row.loose, row.lane, shift), 0)):
            column = row.loose_column(row.lane + (turn << shift))
            place = row.element(classes, column)
            grad[place[0], place[1]] = gradient(logits[row.element(stride, column)], column, 0)
