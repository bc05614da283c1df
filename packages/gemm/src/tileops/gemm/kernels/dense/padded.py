"""The Hopper GEMM for operands whose rows TMA cannot read, since they are not a multiple of 8 long.

Each such operand is copied into rows that are padded with zeros, and one of the TMA kernels runs on the
copies. They cost far less than narrow loads in the mainloop would.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from tileops.core import Kernel, program
from tileops.gemm.kernels.call_spec import GemmCall, JointGemmFwdInterface
from tileops.gemm.kernels.dense.base import GemmKernel
from tileops.gemm.kernels.dense.persistent import GemmTMAKernel
from tileops.gemm.kernels.dense.split_k import GemmSplitKKernel
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous

_MAX_SCRATCH_BYTES = 256 * 2**20
_VECTOR = 8
_LINE_ELEMENTS = 64  # Each padded row starts a cache line.
_MIN_K = {1: 64, 2: 256, 4: 256}  # By alignment. Below this, the general kernel's one launch is as good.
_THREADS = 256


@dataclass(frozen=True, kw_only=True)
class _PaddedCall(GemmCall):
    @property
    def alignment(self) -> int:
        return _VECTOR


def _after_padding(call: GemmCall) -> tuple[type[GemmKernel], GemmCall]:
    """Return the kernel that runs on the copies, and its call."""
    padded = _PaddedCall(**vars(call))
    return GemmTMAKernel if GemmSplitKKernel.refusal(padded) else GemmSplitKKernel, padded


def _pitch(columns: int) -> int:
    return ceil_div(columns, _LINE_ELEMENTS) * _LINE_ELEMENTS


def _scratch_bytes(call: GemmCall) -> int:
    """Return an upper bound of the size of the copies."""
    a = (call.k, call.m) if call.trans_a else (call.m, call.k)
    b = (call.sizes.n, call.k) if call.trans_b else (call.k, call.n)
    return 2 * call.batch * sum(rows * _pitch(columns) for rows, columns in (a, b) if columns % _VECTOR)


class GemmPaddedKernel(Kernel, JointGemmFwdInterface):
    """Padded copies, and then whichever TMA kernel suits their sizes."""

    supported_archs = (90,)
    replayable = True
    by_bucket = True
    tuning_name = "tileops.gemm.kernels.padded.GemmPaddedKernel"

    def __init__(self, build_gemm: Callable[[], Kernel], gated: bool) -> None:
        self._gemm = build_gemm()
        self._pad_rows = pad_rows()
        self._gated = gated
        self.init_config(self._gemm.config)

    @classmethod
    def refusal(cls, call: GemmCall) -> str | None:
        if call.alignment == _VECTOR:
            return "has nothing to pad"
        if call.k < _MIN_K[call.alignment]:
            return f"gains nothing with K under {_MIN_K[call.alignment]}"
        if (scratch := _scratch_bytes(call)) > _MAX_SCRATCH_BYTES:
            return f"would copy {scratch} bytes, and may take {_MAX_SCRATCH_BYTES}"
        return None

    @classmethod
    def candidates(cls, call: GemmCall) -> Sequence[Any]:
        kernel_type, padded = _after_padding(call)
        return kernel_type.candidates(padded)

    @classmethod
    def entry_for(cls, call: GemmCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        kernel_type, padded = _after_padding(call)
        identity, build_gemm = kernel_type.entry_for(padded, config)
        return identity, partial(cls, build_gemm, call.epilogue.gated)

    def forward(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        extra: Tensor | None = None,
        further: Sequence[tuple[Tensor, Tensor | None]] = (),
    ) -> Any:
        if extra is not None and self._gated:
            extra = self._padded(extra)
        further = [(self._padded(weight), weight_bias) for weight, weight_bias in further]
        return self._gemm(self._padded(a), self._padded(b), bias, extra, further)

    def _padded(self, operand: Tensor) -> Tensor:
        """Return the operand if it is aligned, and else a view of the same shape into a padded copy."""
        *batch_shape, rows, columns = operand.shape
        if columns % _VECTOR == 0:
            return operand
        *batch_strides, row_stride, _ = operand.stride()
        batch_stride = batch_strides[0] if batch_shape else 0
        matrices = batch_shape[0] if batch_stride else 1  # One that the batch shares is copied once.
        pitch = _pitch(columns)
        copy = operand.new_empty(matrices, rows, pitch)
        sizes = matrices * rows, rows, columns, pitch // _VECTOR
        self._pad_rows.on(operand)(operand, operand, copy, *sizes, batch_stride, row_stride)
        copy_batch_strides = [rows * pitch if stride else 0 for stride in batch_strides]
        return copy.as_strided(operand.shape, (*copy_batch_strides, pitch, 1))


@program(EXPLICIT_PASSES, by_address=True)
def pad_rows() -> Any:
    """The operand is passed twice, to be read as ``vectors`` and as ``elements``."""

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        vectors: T.ptr, elements: T.ptr, copy: T.ptr,
        total_rows: T.int32, rows: T.int32, columns: T.int32, pitch_vectors: T.int32,
        batch_stride: T.int64, row_stride: T.int64,
    ):
        _schedule(
            vectors_at(vectors, 4, "uint32"),
            vectors_at(elements, 1, "uint16"),
            vectors_at(copy, 4, "uint32"),
            total_rows, rows, columns, pitch_vectors, batch_stride, row_stride,
        )
    # fmt: on

    return main


@macro
def _schedule(
    vectors: Buffer,
    elements: Buffer,
    copy: Buffer,
    total_rows: Expr,
    rows: Expr,
    columns: Expr,
    pitch_vectors: Expr,
    batch_stride: Expr,
    row_stride: Expr,
) -> None:
    """A thread writes one vector, which it cuts from the two aligned vectors that it lies in."""
    with T.Kernel(T.ceildiv(total_rows * pitch_vectors, _THREADS), threads=_THREADS, name="pad_rows") as cta:
        loaded = T.alloc_local((8,), "uint32")
        result = T.alloc_local((4,), "uint32")
        target = pin(cta * _THREADS + T.get_thread_binding())
        row = pin(T.truncdiv(target, pitch_vectors))
        batch = pin(T.truncdiv(row, rows))
        column = pin((target - row * pitch_vectors) * _VECTOR)
        source = pin(
            T.cast(batch, "int64") * batch_stride + T.cast(row - batch * rows, "int64") * row_stride + column
        )
        wait_for_previous(True)
        if row < total_rows:
            if column + 2 * _VECTOR <= columns:
                # Two aligned loads, and a shift.
                for half in (0, 1):
                    vector = pin((source >> 3) + half)
                    for v in T.vectorized(4):
                        loaded[4 * half + v] = vectors[vector, v]
                shifted = _shift_words([loaded[i] for i in range(8)], pin(T.cast(source & 7, "uint32")))
                for i in (0, 1, 2, 3):
                    result[i] = shifted[i]
            else:
                # Near the end of a row the second vector might lie past the tensor, so load each element.
                for i in T.unroll(_VECTOR):
                    loaded[i] = T.if_then_else(
                        column + i < columns, T.cast(elements[source + i, 0], "uint32"), 0
                    )
                for i in T.unroll(4):
                    result[i] = loaded[2 * i] | loaded[2 * i + 1] << 16
            for v in T.vectorized(4):
                copy[target, v] = result[v]


def _shift_words(words: list[Expr], elements: Expr) -> list[Expr]:
    """Return the four words that begin so many 16-bit ``elements`` into eight words.

    Registers cannot be indexed at run time, so it shifts by two words, by one, and by half of one.
    """
    for distance in (2, 1):
        shifts = (elements & (2 * distance)) != 0
        pairs = zip(words, words[distance:], strict=False)
        words = [pin(T.Select(shifts, later, word)) for word, later in pairs]
    return [
        T.call_pure_extern("uint32", "__funnelshift_r", words[i], words[i + 1], elements << 4)
        for i in range(4)
    ]
