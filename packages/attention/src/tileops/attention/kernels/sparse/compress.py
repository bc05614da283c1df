"""DeepSeek V4's pooling of windows of tokens: in each channel, a sum weighted by a softmax over the window.

A thread takes one vector of an entry's channels, and goes over the window with an online softmax, four tokens
at a time. Up to eight lanes split a long window, and merge by shuffles. There is no shared memory.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from torch import Tensor

from tileops.attention.kernels.call_spec import KVCompressCall, KVCompressFwdInterface
from tileops.core import Kernel, program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, flatten, prim_func
from tileops.tiles.host import VECTOR_BYTES, dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import infinity, maths_for, upcast
from tileops.tiles.reduce import MAX, SUM, warp_reduce
from tileops.tiles.strided import Strided, View, vectorizable

_THREADS = 128
_STEP_TOKENS = 4
_MAX_LANES = 8  # So that a warp still reads 64 consecutive bytes of a token.


class CompressVariant(NamedTuple):
    """A thread has ``vector`` channels, and ``lanes`` neighbouring threads split a window."""

    dtype: str
    bias_dtype: str
    vector: int
    lanes: int
    overlap: bool
    pdl: bool


class CompressArguments(NamedTuple):
    """A sequence has ``entries``, each of ``vectors``."""

    kv: Strided
    gate: Strided
    bias: Strided
    out: Strided
    batch: Int32
    entries: Int32
    vectors: Int32
    ratio: Int32


class KVCompressKernel(Kernel, KVCompressFwdInterface):
    """One program for all widths, and for all windows that as many lanes split."""

    general = True
    replayable = True

    def __init__(self, variant: CompressVariant) -> None:
        self.kernel = kv_compress(variant)
        self._variant = variant

    @classmethod
    def variant_for(cls, call: KVCompressCall) -> CompressVariant:
        steps = ceil_div(call.ratio, _STEP_TOKENS)
        return CompressVariant(
            dtype=dtype_name(call.dtype),
            bias_dtype=dtype_name(call.bias_dtype),
            vector=VECTOR_BYTES // call.dtype.itemsize,
            lanes=min(1 << (steps.bit_length() - 1), _MAX_LANES),
            overlap=call.overlap,
            pdl=call.arch >= 90,
        )

    def forward(self, kv: Tensor, gate: Tensor, bias: Tensor) -> Tensor:
        vector = self._variant.vector
        batch, tokens, _ = kv.shape
        ratio, channels = bias.shape
        width = channels // 2 if self._variant.overlap else channels
        out = kv.new_empty(batch, tokens // ratio, width)
        tensors = vectorizable(kv, vector), vectorizable(gate, vector), bias, out
        kv_at, gate_at, bias_at, out_at = map(Strided.of, tensors)
        sizes = batch, tokens // ratio, width // vector, ratio
        self.kernel.on(out)(*flatten(CompressArguments(kv_at, gate_at, bias_at, out_at, *sizes)))
        return out


@program(EXPLICIT_PASSES, by_address=True)
def kv_compress(variant: CompressVariant) -> Any:
    def body(args: CompressArguments) -> None:
        kv, gate, out = (t.vectors(variant.dtype, 3, variant.vector) for t in (args.kv, args.gate, args.out))
        _kernel(variant, args, (kv, gate, args.bias.vectors(variant.bias_dtype, 2, variant.vector)), out)

    return prim_func(CompressArguments, body)


@dataclass(frozen=True)
class _Pool:
    """For each of a thread's channels: the largest score so far, and sums of weights relative to that."""

    variant: CompressVariant
    top: Buffer
    total: Buffer
    acc: Buffer

    def weight(self, score: Expr, top: Expr) -> Expr:
        origin = T.Select(top == -infinity(), T.float32(0), top)
        return pin(maths_for(self.variant.dtype).exp(score - origin))

    @macro
    def add(self, channel: Expr, scores: list[Expr], values: list[Expr]) -> None:
        top = pin(reduce(MAX.combine, scores, self.top[channel]))
        correction = self.weight(self.top[channel], top)
        weights = [self.weight(score, top) for score in scores]
        terms = [weight * value for weight, value in zip(weights, values, strict=True)]
        self.top[channel] = top
        self.total[channel] = sum(weights, self.total[channel] * correction)
        self.acc[channel] = sum(terms, self.acc[channel] * correction)

    def result(self, channel: Expr) -> Expr:
        """Merge the lanes of a window."""
        lanes = self.variant.lanes
        correction = self.weight(self.top[channel], warp_reduce(pin(self.top[channel]), MAX, lanes))
        acc, total = (warp_reduce(sums[channel] * correction, SUM, lanes) for sums in (self.acc, self.total))
        return T.cast(maths_for(self.variant.dtype).divide(acc, total), self.variant.dtype)


@macro
def _kernel(variant: CompressVariant, args: CompressArguments, inputs: tuple[View, ...], out: View) -> None:
    cta_vectors = _THREADS // variant.lanes
    vectors = T.cast(args.vectors, "int64")
    all_vectors = T.cast(args.batch * args.entries, "int64") * vectors
    with T.Kernel(
        T.cast(ceil_div(all_vectors, cta_vectors), "int32"), threads=_THREADS, name="kv_compress"
    ) as cta:
        thread = T.get_thread_binding()
        pool = _Pool(variant, *[T.alloc_local((variant.vector,), "float32") for _ in range(3)])
        result = T.alloc_local((variant.vector,), variant.dtype)

        # Threads past the last vector repeat it and store nothing, so that all of them reach each shuffle.
        own = pin(T.cast(cta, "int64") * cta_vectors + T.cast(thread // variant.lanes, "int64"))
        flat_entry = pin(T.cast(T.truncdiv(T.min(own, all_vectors - 1), vectors), "int32"))
        vector = pin(T.cast(T.min(own, all_vectors - 1) - T.cast(flat_entry, "int64") * vectors, "int32"))
        sequence = pin(T.truncdiv(flat_entry, args.entries))
        entry = pin(flat_entry - sequence * args.entries)
        for channel in T.unroll(variant.vector):
            pool.top[channel] = -infinity()
            pool.total[channel] = 0
            pool.acc[channel] = 0
        wait_for_previous(variant.pdl)

        # With overlap: the first half of any previous window, and then the second half of its own.
        halves = 2 if variant.overlap else 1
        for half in T.unroll(halves):
            window = entry + half - (halves - 1)
            if window >= 0:
                _add_window(
                    pool, inputs, sequence, window * args.ratio, args.ratio, half * args.vectors + vector
                )
        for channel in T.unroll(variant.vector):
            result[channel] = pool.result(channel)
        if T.And(own < all_vectors, thread % variant.lanes == 0):
            out.store((sequence, entry, vector), result)


@macro
def _add_window(
    pool: _Pool, inputs: tuple[View, ...], sequence: Expr, start: Expr, ratio: Expr, vector: Expr
) -> None:
    """Add this lane's tokens of the window that begins at token ``start``."""
    variant = pool.variant
    dtypes = (variant.dtype, variant.dtype, variant.bias_dtype)
    kv, gate, bias = [T.alloc_local((_STEP_TOKENS * variant.vector,), dtype) for dtype in dtypes]
    lane = T.get_thread_binding() % variant.lanes
    for step in T.unroll(ceil_div(ratio, _STEP_TOKENS * variant.lanes), unroll_factor=1):
        rows = [pin((step * _STEP_TOKENS + j) * variant.lanes + lane) for j in range(_STEP_TOKENS)]
        for j in tuple(range(_STEP_TOKENS)):  # Issue all loads before the first use.
            row = T.min(rows[j], ratio - 1)
            inputs[0].load((sequence, start + row, vector), kv, j * variant.vector)
            inputs[1].load((sequence, start + row, vector), gate, j * variant.vector)
            inputs[2].load((row, vector), bias, j * variant.vector)
        for channel in T.unroll(variant.vector):
            places = [(row < ratio, j * variant.vector + channel) for j, row in enumerate(rows)]
            scores = [
                pin(T.Select(has, upcast(gate[at]) + upcast(bias[at]), -infinity())) for has, at in places
            ]
            pool.add(channel, scores, [T.Select(has, upcast(kv[at]), T.float32(0)) for has, at in places])
