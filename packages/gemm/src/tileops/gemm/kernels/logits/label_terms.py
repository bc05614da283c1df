"""The labels' share of the weight's gradient, which is kept out of its 16-bit sum over the chunks.

A token adds about ``-x`` to its label's row, and a far smaller term to every other row. Rounded together
after each chunk, the small terms would be lost. So `take_terms` moves the gradient of each label's logit out
of the chunk before that GEMM. After the last chunk, `add_terms` sums each class's in float32, in token order.
"""

from typing import Any, NamedTuple

from tileops.core import program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Int64, Pointer, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import upcast
from tileops.tiles.warp import WARP_SIZE, lane_id

_THREADS = 256
_COLUMNS = 8  # Of a thread.


class LabelTerms(NamedTuple):
    """What both programs share.

    Attributes:
        terms: For each token, the gradient of its label's logit.
        spans: For each class, how many tokens there are from its first on, and up to its last.
            They start as zeros.
    """

    labels: Pointer
    terms: Pointer
    spans: Pointer
    tokens: Int32
    classes: Int32
    ignore_index: Int64


class _TakeArguments(NamedTuple):
    shared: LabelTerms
    grad_logits: Pointer
    first_token: Int32
    rows: Int32


class _AddArguments(NamedTuple):
    shared: LabelTerms
    x: Pointer
    grad_weight: Pointer
    hidden: Int32


@program(EXPLICIT_PASSES, by_address=True)
def take_terms(dtype: str, label_dtype: str) -> Any:
    return prim_func(
        _TakeArguments, lambda args: _take(dtype, _buffers(args.shared, dtype, label_dtype), args)
    )


@program(EXPLICIT_PASSES, by_address=True)
def add_terms(dtype: str, label_dtype: str) -> Any:
    return prim_func(_AddArguments, lambda args: _add(dtype, _buffers(args.shared, dtype, label_dtype), args))


def _buffers(shared: LabelTerms, dtype: str, label_dtype: str) -> LabelTerms:
    return shared._replace(
        labels=vectors_at(shared.labels, 1, label_dtype),
        terms=vectors_at(shared.terms, 1, dtype),
        spans=vectors_at(shared.spans, 2, "int32"),
    )


def _label_of(shared: LabelTerms, token: Expr) -> Expr:
    """Return a token's class, or -1 if its label is ignored or out of range."""
    label = pin(T.cast(shared.labels[token, 0], "int64"))
    in_range = T.And(label >= 0, label < T.cast(shared.classes, "int64"))
    return pin(T.Select(T.And(in_range, label != shared.ignore_index), T.cast(label, "int32"), -1))


def _at(row: Expr, width: Expr, column: Expr) -> Expr:
    return pin(T.cast(row, "int64") * T.cast(width, "int64") + T.cast(column, "int64"))


@macro
def _take(dtype: str, shared: LabelTerms, args: _TakeArguments) -> None:
    """A thread takes one row of the chunk."""
    grad_logits = vectors_at(args.grad_logits, 1, dtype)
    with T.Kernel(ceil_div(args.rows, _THREADS), threads=_THREADS, name="take_label_terms") as cta:
        row = pin(cta * _THREADS + T.get_thread_binding())
        if row < args.rows:
            token = pin(args.first_token + row)
            label = _label_of(shared, token)
            if label >= 0:
                place = _at(row, shared.classes, label)
                shared.terms[token, 0] = grad_logits[place, 0]
                grad_logits[place, 0] = T.cast(0, dtype)
                for side, count in ((0, shared.tokens - token), (1, token + 1)):
                    T.call_extern(
                        "int32", "atomicMax", T.access_ptr(shared.spans[label, side], "rw", 1), count
                    )


@macro
def _add(dtype: str, shared: LabelTerms, args: _AddArguments) -> None:
    """The CTA of a class's first token does its row, and the others end at once."""
    x = vectors_at(args.x, 1, dtype)
    grad_weight = vectors_at(args.grad_weight, 1, dtype)
    with T.Kernel(shared.tokens, threads=_THREADS, name="add_label_terms") as token:
        acc = T.alloc_local((_COLUMNS,), "float32")
        label = _label_of(shared, token)
        if label >= 0 and shared.spans[label, 0] == shared.tokens - token:
            end = pin(shared.spans[label, 1])
            for slab in T.unroll(ceil_div(args.hidden, _THREADS * _COLUMNS), unroll_factor=1):
                first = pin(slab * _THREADS * _COLUMNS + T.get_thread_binding())
                # Past the row's end a thread reads the last column again.
                columns = [pin(T.min(first + i * _THREADS, args.hidden - 1)) for i in tuple(range(_COLUMNS))]
                for i in tuple(range(_COLUMNS)):
                    acc[i] = 0
                for step in T.unroll(ceil_div(end - token, WARP_SIZE), unroll_factor=1):
                    _add_matches(shared, x, args.hidden, acc, columns, label, token + step * WARP_SIZE, end)
                for i in tuple(range(_COLUMNS)):
                    if first + i * _THREADS < args.hidden:
                        place = _at(label, args.hidden, columns[i])
                        grad_weight[place, 0] = T.cast(acc[i] + upcast(grad_weight[place, 0]), dtype)


@macro
def _add_matches(
    shared: LabelTerms,
    x: Buffer,
    hidden: Expr,
    acc: Buffer,
    columns: list[Expr],
    label: Expr,
    start: Expr,
    end: Expr,
) -> None:
    """Have a warp look at 32 tokens from ``start`` on, and add the terms of those that have ``label``."""
    matches = T.alloc_local((1,), "uint32")
    own = pin(start + lane_id())
    is_match = T.And(own < end, _label_of(shared, T.min(own, end - 1)) == label)
    matches[0] = T.call_extern("uint32", "__ballot_sync", T.uint32(0xFFFFFFFF), is_match)
    while matches[0] != 0:
        token = pin(start + T.call_pure_extern("int32", "__ffs", matches[0]) - 1)
        term = pin(upcast(shared.terms[token, 0]))
        for i in tuple(range(_COLUMNS)):
            acc[i] += term * upcast(x[_at(token, hidden, columns[i]), 0])
        matches[0] &= matches[0] - T.uint32(1)
