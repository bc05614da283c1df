"""Whether each element of a result is as close to the truth as torch would get in the same dtype.

The truth is the reference on inputs widened to fp32, or to fp64 if they or the output are fp32 already. An
element may be off by the sum of:

- one step of its dtype at its own size, for the rounding of the output;
- half a step at the mean size of the output, for another order of summation where terms cancel;
- three times torch's worst error beyond the rounding of its own output.

The rounding of the largest element thus gives the others no slack. Integers must be equal. A complex number
counts as its two parts. Nothing is wider than fp64, so there torch's error is how far its result moves when
the inputs' last bits do.

The last two terms are the slack. A row that is much smaller than the others gets less of it, by its own mean
size, unless the reference uses autograd: see `_row_slack`. No row gets more.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch._C._autograd import _get_sequence_nr

from tileops.core.tensors import Inputs, as_tuple, device_of, without_autocast

__all__ = ["AccuracyError", "Expectation", "accumulated", "at_a_step", "check", "expect", "no_finer_than"]

_MARGIN = 3
_ROUGHLY = 0.02
_WIDENED = (torch.float16, torch.bfloat16, torch.float32)
# Sums in fp32 and the fast exp and division of a GPU are off by several steps of fp32.
_FINEST_STEP = 16
# Too few elements to show how large torch's error can be, and how many more samples make up for it.
_FEW = 64
_SAMPLES = 8
# The mean of fewer elements may be tiny by chance, so shorter rows are taken together with their neighbours.
_SHORTEST_ROW = 32
# An output of fewer elements has too few rows to show how torch's error goes with their size.
_LEAST_POOLED = 256
# Rows of one scale differ by chance too. A row's slack applies only where it is this many times less.
_MUCH_LESS = 3
# What fp32 arithmetic may leave of terms that cancel, as a share of their size.
_RESIDUE = 2**-16
# A row that moves by this share of its size when the inputs are shaken is such a residue.
_UNSTABLE = 1 / 8
# A call with a larger tensor is not sampled for the sake of its rows.
_MOST_SAMPLED = 2**22
# Fast exp and division flush denormals to zero, and a later factor magnifies what was lost.
_FLUSHED = 2.0**-100
_finding_truth = ContextVar("tileops_finding_truth", default=False)


class AccuracyError(AssertionError):
    """A result is wrong."""


@dataclass(frozen=True)
class _Rows:
    """For each run of ``length`` elements: its mean size, torch's error in it, and the terms of its slack."""

    length: int
    mean: torch.Tensor
    error: torch.Tensor
    pooled_error: torch.Tensor
    residue: torch.Tensor
    slack: torch.Tensor


@dataclass(frozen=True)
class _Expected:
    truth: torch.Tensor
    dtype: torch.dtype
    also_right: Sequence[torch.Tensor] = ()
    step: float = 0.0
    mean: float = 0.0
    error: float = 0.0
    slack: float = 0.0
    rows: _Rows | None = None
    is_complex: bool = False


class Expectation:
    """What a call should give. See `expect`."""

    def __init__(self, outputs: list[_Expected | None], written: dict[int, _Expected | None]) -> None:
        self._outputs = outputs
        self._written = written

    def check(self, result: Any, inputs: Inputs = ()) -> float:
        """Raise `AccuracyError` unless ``result`` is right; return the largest share of an allowance used.

        Args:
            result: What the op returned.
            inputs: Its inputs after the call, if it writes any.
        """
        outputs = as_tuple(result, len(self._outputs))
        if len(outputs) != len(self._outputs):
            raise AccuracyError(f"expected {len(self._outputs)} outputs, got {len(outputs)}")
        if self._written and not inputs:
            raise ValueError("the op writes some of its inputs, so pass them too")
        shares = [_check(outputs[at], want, f"output {at}") for at, want in enumerate(self._outputs)]
        shares += [_check(inputs[at], want, f"input {at}") for at, want in self._written.items()]
        return max(shares, default=0.0)

    def check_roughly(self, result: Any) -> None:
        """Raise `AccuracyError` unless each output is right to 2% as a whole, as one that rounds more is."""
        outputs = as_tuple(result, len(self._outputs))
        if len(outputs) != len(self._outputs):
            raise AccuracyError(f"expected {len(self._outputs)} outputs, got {len(outputs)}")
        for at, (output, want) in enumerate(zip(outputs, self._outputs, strict=True)):
            if want is None or not want.dtype.is_floating_point or _parts(output).shape != want.truth.shape:
                _check(output, want, f"output {at}")
                continue
            value = _parts(output).to(want.truth.dtype)
            # An infinity that is right would leave no norm to compare with.
            is_infinite = want.truth.isinf() & (value == want.truth)
            error, size = (
                torch.linalg.vector_norm(values.masked_fill(is_infinite, 0), dtype=torch.float64)
                for values in (value - want.truth, want.truth)
            )
            if not error / size.clamp(min=_FLUSHED) <= _ROUGHLY:
                raise AccuracyError(f"output {at} is off by {error / size:.1%} of its norm")


def expect(reference: Callable[..., Any], inputs: Inputs, mutated: Sequence[int] = ()) -> Expectation:
    """Work out what ``reference(*inputs)`` should give, leaving ``inputs`` as they are.

    Args:
        reference: Plain torch code that computes in the dtype of its inputs, such as ``op.reference``.
        inputs: The inputs before the call.
        mutated: Positions of the inputs that it writes.
    """
    narrow = any(t is not None and t.dtype in (torch.float16, torch.bfloat16) for t in inputs)
    wide = torch.float32 if narrow else torch.float64
    inexact = {
        t.dtype.to_real() for t in inputs if t is not None and (t.is_floating_point() or t.is_complex())
    }
    widest = inexact == {torch.float64}

    def results(convert: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
        def converted(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_complex():
                return torch.complex(converted(tensor.real), converted(tensor.imag))
            return convert(tensor) if tensor.dtype in (inexact if widest else _WIDENED) else tensor

        given = [t if t is None else converted(t) for t in inputs]
        given = [t.clone() if t is not None and at in mutated else t for at, t in enumerate(given)]
        return [*as_tuple(reference(*given), 0), *(given[at] for at in mutated)]

    generator = torch.Generator(device_of(inputs)).manual_seed(0)

    def shaken(tensor: torch.Tensor) -> torch.Tensor:
        """Move each value by as much as rounding it could have."""
        noise = torch.rand(tensor.shape, generator=generator, dtype=wide, device=tensor.device)
        steps = 2 if widest else 0.5  # Less would be rounded away in fp64.
        return tensor.to(wide) * (1 + (noise - 0.5) * (torch.finfo(tensor.dtype).eps * steps))

    with torch.no_grad(), without_autocast(device_of(inputs)), without_tf32():
        nodes = _get_sequence_nr()
        token = _finding_truth.set(True)
        try:
            truths = results(lambda t: t.to(wide))
        finally:
            _finding_truth.reset(token)
        # A backward pass starts from the rounded result of its forward pass. That error is at the scale of a
        # gradient's terms, and one number for a whole row, so neither its size nor torch's luck bounds it.
        by_rows = _get_sequence_nr() == nodes  # Autograd has recorded nothing.
        owns = results(lambda t: t)
        samples = cache(lambda: [results(shaken) for _ in range(_SAMPLES)])

        @cache
        def finer() -> list[list[Any]]:
            with suppress(Exception):  # A reference for 16-bit inputs need not take fp64.
                return [results(lambda t: t.double())] if narrow else []
            return []

        # In fp64 the samples are the only measure of torch's error, so they are taken at any size.
        affordable = widest or all(t is None or t.numel() <= _MOST_SAMPLED for t in (*inputs, *truths))

        def sampled(at: int) -> list[torch.Tensor]:
            if truths[at].numel() < _FEW:
                return [sample[at] for sample in samples()]
            # In the tail of a GELU the fp32 truth is itself a residue, which shaking does not move.
            found = (sample[at] for sample in (*samples(), *finer())) if affordable else ()
            return [one for one in found if one.shape == truths[at].shape]

        def truth_of(at: int) -> Any:
            """An fp32 truth has as much error as an fp32 output has, and would hide torch's."""
            truth = truths[at]
            is_coarse = truth.dtype == owns[at].dtype == torch.float32 and not vars(truth)
            if is_coarse and affordable and finer() and (exact := finer()[0][at]).shape == truth.shape:
                return torch.where(truth.isfinite() & exact.isfinite(), exact, truth)
            return truth

        expected = [
            None if own is None else _expected(truth_of(at), own, partial(sampled, at), by_rows, widest)
            for at, own in enumerate(owns)
        ]
    count = len(expected) - len(mutated)
    return Expectation(expected[:count], dict(zip(mutated, expected[count:], strict=True)))


def accumulated(tensor: torch.Tensor) -> torch.Tensor:
    """Return an input of a long recurrence in float32 or wider, and in float64 for the truth.

    A float32 truth has as much rounding error in a float32 output as a kernel has, and cannot measure it.
    """
    is_truth = not torch.compiler.is_compiling() and _finding_truth.get()
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64 if is_truth else torch.float32))


def at_a_step(result: Callable[[int], torch.Tensor]) -> torch.Tensor:
    """Return ``result(0)``, as the output of a reference that jumps where two computed numbers meet.

    ``result(-1)`` and ``result(1)`` are the output when rounding tips each close comparison one way, or the
    other. A check also accepts an element that is exactly that of either.
    """
    output = result(0)
    if not torch.compiler.is_compiling() and _finding_truth.get():
        vars(output)["also_right"] = result(-1), result(1)
    return output


def no_finer_than(dtype: torch.dtype, output: torch.Tensor) -> torch.Tensor:
    """Return a reference's ``output``, to be checked by the steps of ``dtype``.

    This is for instructions that keep fewer bits than the output has, such as Hopper's FP8 GEMMs.
    """
    if not torch.compiler.is_compiling() and _finding_truth.get():
        vars(output)["stepped_as"] = dtype
    return output


def check(actual: torch.Tensor, truth: torch.Tensor, own: torch.Tensor, name: str = "output") -> float:
    """Check one tensor, as `Expectation.check` does, given the truth and torch's own result in its dtype."""
    return _check(actual, _expected(truth.detach(), own.detach(), list, by_rows=True), name)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Have torch compute fp32 matmuls in fp32."""
    backends: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn.conv)  # type: ignore[attr-defined]
    lowered = [backend for backend in backends if backend.fp32_precision == "tf32"]
    for backend in lowered:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend in lowered:
            backend.fp32_precision = "tf32"


def _expected(
    truth: torch.Tensor,
    own: torch.Tensor,
    samples: Callable[[], list[torch.Tensor]],
    by_rows: bool,
    widest: bool = False,
) -> _Expected:
    """``samples`` gives the truth for inputs shaken by their rounding, and in fp64, if it can be afforded."""
    if own.is_complex():
        parts = _expected(_parts(truth), _parts(own), lambda: list(map(_parts, samples())), by_rows, widest)
        return replace(parts, is_complex=True)
    also_right = vars(truth).get("also_right", ())
    if not own.is_floating_point() or not own.numel():
        return _Expected(truth, own.dtype, also_right)
    step = max(_step(own.dtype), _step(vars(truth).get("stepped_as", own.dtype)))
    truth = (truth if truth.dtype == torch.float64 else truth.float()).detach().contiguous()
    info = torch.finfo(own.dtype)
    size = _finite(truth.abs())
    size.masked_fill_(size > info.max, 0)
    mean = float(size.sum(dtype=torch.float64)) / max(int(size.count_nonzero()), 1)
    errors = _distance(own, truth).sub_(size, alpha=info.eps / 2)
    error = max(0.0, float(errors.max()))
    if truth.numel() < _FEW or widest:
        error = max([error, *(float(_distance(sample, truth).max()) for sample in samples())])
    slack = _MARGIN * error + step / 2 * mean + info.tiny * info.eps
    whole = _Expected(truth, own.dtype, also_right, step, mean, error, slack)
    return replace(whole, rows=_row_slack(whole, size, errors, samples)) if by_rows else whole


def _row_slack(
    whole: _Expected, size: torch.Tensor, errors: torch.Tensor, samples: Callable[[], list[torch.Tensor]]
) -> _Rows | None:
    """Work out the slack of each row along the last axis, if any row is to get less than the whole output's.

    It has the same two terms, at the row's own mean size. But a row may be small because its terms cancel,
    and a kernel then leaves a residue at the scale of the terms. So its slack stays above what fp32 would
    leave of the largest element, unless shaking the inputs shows that the row is stable.
    """
    width = size.shape[-1] if size.dim() else 1
    length = width * math.ceil(_SHORTEST_ROW / width)
    if size.numel() < max(2 * length, _LEAST_POOLED):
        return None
    sizes = _as_rows(size, length)
    mean = sizes.sum(1, dtype=torch.float64) / sizes.count_nonzero(1).clamp_(min=1)
    error = _as_rows(errors, length).amax(1).clamp_(min=0).double()
    pooled_error, info = _pooled(error, mean), torch.finfo(whole.dtype)
    slack = _MARGIN * pooled_error + whole.step / 2 * mean + info.tiny * info.eps
    residue = (_RESIDUE * mean).clamp_(min=_FLUSHED)
    smaller = (slack.maximum(residue) * _MUCH_LESS < whole.slack) & (mean > 0)
    if not smaller.any():
        return None
    of_largest = torch.full_like(mean, _RESIDUE * float(size.max()))
    if (smaller & (slack < of_largest)).any() and (shaken := samples()):
        moved = torch.stack([_as_rows(_distance(one, whole.truth), length).amax(1) for one in shaken]).amax(0)
        of_largest = torch.where(moved < _UNSTABLE * mean, of_largest.minimum(_MARGIN * moved), of_largest)
    residue = residue.maximum(of_largest)
    slack = slack.maximum(residue)
    slack = torch.where(smaller & (slack * _MUCH_LESS < whole.slack), slack, whole.slack)
    return _Rows(length, mean, error, pooled_error, residue, slack)


def _pooled(error: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
    """For each row, torch's worst error in any row, scaled down if that row is the larger one.

    The error in the row itself is too small a sample: torch may have been lucky there.
    """
    mean, order = mean.sort()
    error = error[order]
    of_smaller = error.cummax(0).values
    of_larger = _finite(error / mean).flip(0).cummax(0).values.flip(0) * mean
    return torch.empty_like(error).index_copy_(0, order, of_smaller.maximum(of_larger))


def _parts(values: torch.Tensor) -> torch.Tensor:
    """Return complex numbers as real rows of twice the length, and any others as they are."""
    if not values.is_complex():
        return values
    return torch.view_as_real(torch.atleast_1d(values).resolve_conj()).flatten(-2)


def _as_rows(values: torch.Tensor, length: int) -> torch.Tensor:
    """Return whole runs of ``length`` elements, as a view if ``values`` is contiguous."""
    return values.reshape(-1)[: values.numel() // length * length].view(-1, length)


def _distance(values: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    return _finite((values.to(truth.dtype) - truth).abs_())


def _finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num_(0.0, 0.0, 0.0)


def _step(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps * (_FINEST_STEP if dtype.itemsize >= 4 else 1)


def _check(actual: Any, expected: _Expected | None, name: str) -> float:
    if expected is not None and expected.is_complex:
        if not (isinstance(actual, torch.Tensor) and actual.is_complex()):
            raise AccuracyError(f"{name}: expected complex numbers, got {getattr(actual, 'dtype', actual)}")
        actual, name = _parts(actual), f"{name}, as real and imaginary parts"
    want = None if expected is None else (tuple(expected.truth.shape), expected.dtype)
    got = (tuple(actual.shape), actual.dtype) if isinstance(actual, torch.Tensor) else actual
    if got != want:
        raise AccuracyError(f"{name}: expected {want}, got {got}")
    if expected is None or not actual.numel():
        return 0.0
    truth = expected.truth
    value = actual.detach().to(truth.device, truth.dtype)
    if actual.is_floating_point():
        allowed = _allowed(expected)
        share = (value - truth).abs_().div_(allowed).nan_to_num_(torch.inf, torch.inf)
        # A finite truth at or past the end of the dtype's range may round to infinity.
        overflow = value.isinf() & (value.sign() * truth + allowed > torch.finfo(actual.dtype).max)
        share.masked_fill_((value == truth) | (value.isnan() & truth.isnan()) | overflow, 0)
    else:
        allowed = torch.zeros_like(truth)
        share = torch.where(value == truth, 0.0, torch.inf)
    for other in expected.also_right:
        share.masked_fill_(value == other, 0)
    if (worst := float(share.max())) <= 1:
        return worst
    at = tuple(int(index) for index in torch.unravel_index(share.argmax().cpu(), share.shape))
    raise AccuracyError(
        f"{name}: {int((share > 1).sum())} of {share.numel()} elements are wrong; the worst, at {at}, is "
        f"{value[at].item():.8g} and should be within {allowed[at].item():.3g} of {truth[at].item():.8g}"
        + (_explained(expected, value, share) if actual.is_floating_point() else "")
    )


def _allowed(expected: _Expected) -> torch.Tensor:
    allowed, rows = expected.truth.abs().mul_(expected.step), expected.rows
    if rows is None:
        return allowed.add_(expected.slack)
    _as_rows(allowed, rows.length).add_(rows.slack.to(allowed.dtype)[:, None])
    allowed.view(-1)[len(rows.slack) * rows.length :].add_(expected.slack)
    return allowed


def _explained(expected: _Expected, value: torch.Tensor, share: torch.Tensor) -> str:
    """Give the terms of the worst element's allowance, by which to tell a fault from an unfair check."""
    at, rows, half = int(share.argmax()), expected.rows, expected.step / 2
    truth = expected.truth.view(-1)[at].item()
    text = (
        f"\nIt is off by {share.max().item():.3g} allowances. One step at its size is "
        f"{expected.step * abs(truth):.3g}.\nThe whole output's slack is {expected.slack:.3g}: "
        f"{half * expected.mean:.3g} for its mean size of {expected.mean:.3g}, "
        f"and {_MARGIN} times torch's worst error of {expected.error:.3g}."
    )
    if rows is None or (row := at // rows.length) >= len(rows.slack) or rows.slack[row] == expected.slack:
        return f"{text} That applies to this row."
    distance = (value - expected.truth).abs_().sub_(expected.truth.abs(), alpha=expected.step)
    wrong_rows = int(_as_rows(share > 1, rows.length).any(1).sum())
    return (
        f"{text} {int((distance > expected.slack).sum())} elements are beyond that.\n"
        f"The slack of this row of {rows.length} is {rows.slack[row]:.3g}: {half * rows.mean[row]:.3g} "
        f"for its mean size of {rows.mean[row]:.3g}, and {_MARGIN} times torch's error of "
        f"{rows.pooled_error[row]:.3g} at that size ({rows.error[row]:.3g} in this row); at least "
        f"{rows.residue[row]:.3g} for terms that cancel. {wrong_rows} of {len(rows.slack)} rows are wrong."
    )
