"""A CTA penalizes 1024 consecutive logits of a row. Its loads are scalar, so rows need no alignment."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.sampling.kernels.call_spec import Penalties, PenaltiesFwdInterface
from tileops.tiles import Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Int64, Pointer, flatten, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import upcast

_THREADS = 128
_UNROLL = 8


class _Optional(NamedTuple):
    """A value for each row, if it is ``given``."""

    values: Pointer
    given: Int32


class _Arguments(NamedTuple):
    logits: Pointer
    counts: Pointer
    in_prompt: Pointer
    penalized: Pointer
    rows: _Optional
    repetition: _Optional
    presence: _Optional
    frequency: _Optional
    batch: Int32
    width: Int32
    states: Int64


class PenaltiesKernel(Kernel, PenaltiesFwdInterface):
    general = True
    replayable = True

    def __init__(self, dtype: torch.dtype, index_dtype: torch.dtype, arch: int) -> None:
        self._program = penalties_program(dtype_name(dtype), dtype_name(index_dtype), pdl=arch >= 90)

    def forward(
        self, logits: Tensor, counts: Tensor, in_prompt: Tensor, rows: Tensor | None, penalties: Penalties
    ) -> Tensor:
        penalized = logits.new_empty(logits.shape, dtype=torch.float32)
        batch, width = logits.shape
        picked, repetition, presence, frequency = (
            _Optional(one, int(one is not None)) for one in (rows, *penalties)
        )
        arguments = _Arguments(
            logits,
            counts,
            in_prompt,
            penalized,
            picked,
            repetition,
            presence,
            frequency,
            batch,
            width,
            counts.shape[0],
        )
        self._program.on(logits)(*flatten(arguments))
        return penalized


@program(EXPLICIT_PASSES, by_address=True)
def penalties_program(dtype: str, index_dtype: str, pdl: bool) -> Any:
    return prim_func(_Arguments, partial(_schedule, dtype, index_dtype, pdl))


def _of_row(optional: _Optional, row: Expr, default: Expr, dtype: str = "float32") -> Expr:
    values = vectors_at(optional.values, 1, dtype)
    return pin(T.if_then_else(optional.given != 0, values[row, 0], T.cast(default, dtype)))


@macro
def _schedule(dtype: str, index_dtype: str, pdl: bool, args: _Arguments) -> None:
    logits = vectors_at(args.logits, 1, dtype)
    counts = vectors_at(args.counts, 1, "int32")
    in_prompt = vectors_at(args.in_prompt, 1, "uint8")
    penalized = vectors_at(args.penalized, 1, "float32")
    chunks = ceil_div(args.width, _THREADS * _UNROLL)
    with T.Kernel(args.batch * chunks, threads=_THREADS, name="penalties") as cta:
        logit = T.alloc_local((_UNROLL,), "float32")
        count = T.alloc_local((_UNROLL,), "int32")
        prompted = T.alloc_local((_UNROLL,), "uint8")
        row = pin(T.truncdiv(cta, chunks))
        first = pin((cta - row * chunks) * (_THREADS * _UNROLL) + T.get_thread_binding())
        wait_for_previous(pdl)
        state = T.cast(_of_row(args.rows, row, row, index_dtype), "int64")
        repetition = _of_row(args.repetition, row, 1)
        presence = _of_row(args.presence, row, 0)
        frequency = _of_row(args.frequency, row, 0)
        start = pin(T.cast(row, "int64") * args.width)

        # Load. Past the row's end a thread takes its last token again.
        for i in T.unroll(_UNROLL):
            logit[i] = upcast(logits[start + T.min(first + i * _THREADS, args.width - 1), 0])
            count[i] = 0
            prompted[i] = 0
        if state >= 0 and state < args.states:
            for i in T.unroll(_UNROLL):
                index = pin(state * args.width + T.min(first + i * _THREADS, args.width - 1))
                count[i] = counts[index, 0]
                prompted[i] = in_prompt[index, 0]

        # Penalize, and store.
        for i in T.unroll(_UNROLL):
            if count[i] > 0 or prompted[i] != 0:
                logit[i] = T.Select(logit[i] < 0, logit[i] * repetition, logit[i] / repetition)
            if count[i] > 0:
                logit[i] = pin(logit[i] - frequency * T.cast(count[i], "float32")) - presence
            if first + i * _THREADS < args.width:
                penalized[start + first + i * _THREADS, 0] = logit[i]
