"""What follows the GEMM on a chunk of logits, with a CTA for each row.

A first pass is an online softmax. From its sums follow the row's loss, or its label's log-probability and its
entropy. If gradients are needed, a second pass overwrites the logits with theirs.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, NamedTuple

from tileops.core import program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Float32, Int32, Int64, Pointer, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import Precise, Quick, cuda, not_a_number, upcast
from tileops.tiles.reduce import MAX, SUM, cta_reduce, cta_reduce_array

_THREADS = 512
_LOWEST = -3e38  # The first maximum. It is finite, so that a thread without logits adds 0 and not NaN.
_MATHS = Quick()


class RowsVariant(NamedTuple):
    """What a program is compiled for. A load has ``vector`` logits."""

    function: Literal["loss", "log_probs"]
    dtype: str
    label_dtype: str
    vector: int
    capped: bool
    gradients: bool


class RowsArguments(NamedTuple):
    """``first`` and ``second`` have a float32 for each row.

    They get its loss and whether it counts, or its log-probability and entropy. For the gradient of the last
    two they are only read, and hold the gradients of those.
    """

    logits: Pointer
    labels: Pointer
    first: Pointer
    second: Pointer
    rows: Int32
    classes: Int32
    ignore_index: Int64
    softcap: Float32
    temperature: Float32
    label_smoothing: Float32
    z_loss: Float32


@dataclass(frozen=True)
class _Softmax:
    """A row's log-probabilities are its scores, less ``peak``, less ``log_total``.

    ``moment`` is the mean score for a loss, and else the entropy.
    """

    peak: Expr
    log_total: Expr
    moment: Expr


@dataclass(frozen=True)
class _Terms:
    """A score's gradient is ``p * (plain + by_log * log(p))``, plus ``at_label``, or else ``uniform``."""

    plain: Expr
    by_log: Expr
    uniform: Expr
    at_label: Expr


@program(EXPLICIT_PASSES, by_address=True)
def logit_rows(variant: RowsVariant) -> Any:
    return prim_func(RowsArguments, lambda args: _schedule(variant, args))


@macro
def _schedule(variant: RowsVariant, args: RowsArguments) -> None:
    logits = vectors_at(args.logits, variant.vector, variant.dtype)
    labels = vectors_at(args.labels, 1, variant.label_dtype)
    first = vectors_at(args.first, 1, "float32")
    second = vectors_at(args.second, 1, "float32")
    with T.Kernel(args.rows, threads=_THREADS, name="logit_rows") as row:
        # Prologue. A label out of range makes its row NaN.
        start = pin(T.cast(row, "int64") * T.cast(args.classes // variant.vector, "int64"))
        given = pin(T.cast(labels[row, 0], "int64"))
        counts = given != args.ignore_index
        in_range = T.And(given >= 0, given < T.cast(args.classes, "int64"))
        label = pin(T.Select(in_range, given, T.int64(0)))
        weight = pin(T.Select(counts, T.Select(in_range, T.float32(1), not_a_number()), T.float32(0)))
        chosen = pin(_score(variant, args, logits[start + label // variant.vector, label % variant.vector]))

        # First pass. Its barriers also come between that read of the label's logit and the second pass.
        softmax = _reduce_row(variant, args, logits, start)
        log_sum = pin(softmax.peak + softmax.log_total)
        log_prob = pin(chosen - softmax.peak - softmax.log_total)

        # The row's results, and the second pass.
        if variant.function == "loss":
            smoothing = args.label_smoothing
            smoothed = T.Select(smoothing > 0, smoothing * (log_sum - softmax.moment), T.float32(0))
            loss = smoothed - (1 - smoothing) * log_prob + args.z_loss * log_sum * log_sum
            if T.get_thread_binding() == 0:
                first[row, 0] = T.Select(counts, weight * loss, T.float32(0))
                second[row, 0] = T.Select(counts, T.float32(1), T.float32(0))
            if variant.gradients:
                plain = pin(weight * (1 + 2 * args.z_loss * log_sum))
                others = upcast(args.classes - 1) / upcast(args.classes)
                uniform = pin(-weight * smoothing / upcast(args.classes))
                terms = _Terms(plain, None, uniform, pin(weight * (smoothing * others - 1)))
                _store_gradients(variant, args, logits, start, label, softmax, terms)
        elif variant.gradients:
            at_label = pin(T.Select(counts, weight * first[row, 0], T.float32(0)))
            by_log = pin(-second[row, 0])
            terms = _Terms(pin(by_log * softmax.moment - at_label), by_log, T.float32(0), at_label)
            _store_gradients(variant, args, logits, start, label, softmax, terms)
        elif T.get_thread_binding() == 0:
            first[row, 0] = T.Select(counts, weight * log_prob, T.float32(0))
            second[row, 0] = softmax.moment


def _score(variant: RowsVariant, args: RowsArguments, logit: Expr) -> Expr:
    """Return a logit after the softcap and the temperature."""
    value = args.softcap * _tanh(args, logit) if variant.capped else upcast(logit)
    # Unlike a plain product, this is never fused into a later subtraction, so all passes agree on it.
    return value if variant.function == "loss" else cuda("__fmul_rn", value, 1 / args.temperature)


def _slope(variant: RowsVariant, args: RowsArguments, logit: Expr) -> Expr:
    """Return the derivative of `_score`."""
    if not variant.capped:
        return 1 / args.temperature
    tanh = _tanh(args, logit)
    return (1 - tanh * tanh) * (1 / args.temperature)


def _tanh(args: RowsArguments, logit: Expr) -> Expr:
    return pin(_MATHS.tanh(pin(upcast(logit) * (1 / args.softcap))))


def _steps(variant: RowsVariant, args: RowsArguments) -> Expr:
    """Return how many vectors of a row this thread takes."""
    return ceil_div(args.classes // variant.vector - T.get_thread_binding(), _THREADS)


@macro
def _reduce_row(variant: RowsVariant, args: RowsArguments, logits: Buffer, start: Expr) -> _Softmax:
    """``sums`` has that of the exponentials; and that of the scores, or of each exponential times its log."""
    lanes = tuple(range(variant.vector))
    loaded = T.alloc_local((variant.vector,), variant.dtype)
    peak = T.alloc_local((1,), "float32")
    sums = T.alloc_local((2,), "float32")
    peak[0] = _LOWEST
    sums[0] = 0
    sums[1] = 0
    for step in T.serial(_steps(variant, args)):
        at = pin(start + T.cast(step * _THREADS + T.get_thread_binding(), "int64"))
        for v in T.vectorized(variant.vector):
            loaded[v] = logits[at, v]
        scores = [pin(_score(variant, args, loaded[v])) for v in lanes]
        _raise_peak(variant, peak, sums, pin(reduce(MAX.combine, scores, peak[0])))
        for v in lanes:
            shifted = pin(scores[v] - peak[0])
            exp = pin(_MATHS.exp(shifted))
            sums[0] += exp
            sums[1] += scores[v] if variant.function == "loss" else exp * shifted

    # Over the CTA.
    _raise_peak(variant, peak, sums, pin(cta_reduce(peak[0], MAX, _THREADS)))
    cta_reduce_array(sums, SUM, _THREADS)
    log_total = pin(Precise().log(sums[0]))
    moment = sums[1] / upcast(args.classes) if variant.function == "loss" else log_total - sums[1] / sums[0]
    return _Softmax(peak[0], log_total, pin(moment))


@macro
def _raise_peak(variant: RowsVariant, peak: Buffer, sums: Buffer, to: Expr) -> None:
    drop = pin(cuda("fmaxf", peak[0] - to, _LOWEST))
    factor = pin(_MATHS.exp(drop))
    if variant.function != "loss":
        sums[1] = factor * sums[1] + factor * drop * sums[0]
    sums[0] = sums[0] * factor
    peak[0] = to


@macro
def _store_gradients(
    variant: RowsVariant,
    args: RowsArguments,
    logits: Buffer,
    start: Expr,
    label: Expr,
    softmax: _Softmax,
    terms: _Terms,
) -> None:
    values = T.alloc_local((variant.vector,), variant.dtype)
    for step in T.serial(_steps(variant, args)):
        index = pin(step * _THREADS + T.get_thread_binding())
        at = pin(start + T.cast(index, "int64"))
        for v in T.vectorized(variant.vector):
            values[v] = logits[at, v]
        for v in tuple(range(variant.vector)):
            log_prob = pin(_score(variant, args, values[v]) - softmax.peak - softmax.log_total)
            factor = terms.plain if terms.by_log is None else terms.plain + terms.by_log * log_prob
            own = T.Select(
                index * variant.vector + v == T.cast(label, "int32"), terms.at_label, terms.uniform
            )
            grad = (_MATHS.exp(log_prob) * factor + own) * _slope(variant, args, values[v])
            values[v] = T.cast(grad, variant.dtype)
        for v in T.vectorized(variant.vector):
            logits[at, v] = values[v]
