"""The Hopper GEMM for operands whose rows TMA cannot read, since they are not a multiple of 8 long.

Each such operand is copied into rows that are padded with zeros, and one of the TMA schedules multiplies
those. The copies cost far less than narrow loads in the product would.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from tileops.core import Kernel, program
from tileops.gemm.kernels.call_spec import GemmCall, JointGemmFwdInterface
from tileops.gemm.kernels.launch import GemmKernel
from tileops.gemm.kernels.split_k import GemmSplitKKernel
from tileops.gemm.kernels.tiling import count
from tileops.gemm.kernels.tma import GemmTMAKernel
from tileops.tiles import T, macro, pin
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous

_MOST_SCRATCH = 256 * 2**20
_VECTOR = 8
_LINE = 64  # Padded rows start a line of the cache.
_LEAST_K = {1: 64, 2: 256, 4: 256}  # By alignment. Below this, the general kernel's one launch is as good.
_THREADS = 256


@dataclass(frozen=True, kw_only=True)
class _PaddedCall(GemmCall):
    @property
    def alignment(self) -> int:
        return _VECTOR


def _after_padding(call: GemmCall) -> tuple[type[GemmKernel], GemmCall]:
    padded = _PaddedCall(**vars(call))
    return GemmTMAKernel if GemmSplitKKernel.refusal(padded) else GemmSplitKKernel, padded


def _scratch(call: GemmCall) -> int:
    """Return the most bytes that the copies take."""
    a = (call.k, call.m) if call.trans_a else (call.m, call.k)
    b = (call.sizes.n, call.k) if call.trans_b else (call.k, call.n)
    return 2 * call.batch * sum(rows * count(size, _LINE) * _LINE for rows, size in (a, b) if size % _VECTOR)


class GemmPaddedKernel(Kernel, JointGemmFwdInterface):
    """Padded copies, and then whichever TMA schedule suits their sizes."""

    supported_archs = (90,)
    replayable = True

    def __init__(self, product: Callable[[], Kernel], gated: bool) -> None:
        self._product, self._copy, self._gated = product(), pad_rows(), gated
        self.init_config(self._product.config)

    @classmethod
    def refusal(cls, call: GemmCall) -> str | None:
        if call.alignment == _VECTOR:
            return "has nothing to pad"
        if call.k < _LEAST_K[call.alignment]:
            return f"gains nothing with K under {_LEAST_K[call.alignment]}"
        if (scratch := _scratch(call)) > _MOST_SCRATCH:
            return f"would copy {scratch} bytes, and may take {_MOST_SCRATCH}"
        return None

    @classmethod
    def candidates(cls, call: GemmCall) -> Sequence[Any]:
        schedule, padded = _after_padding(call)
        return schedule.candidates(padded)

    @classmethod
    def entry_for(cls, call: GemmCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        schedule, padded = _after_padding(call)
        identity, product = schedule.entry_for(padded, config)
        return identity, partial(cls, product, call.epilogue.gated)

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
        further = [(self._padded(matrix), its_bias) for matrix, its_bias in further]
        return self._product(self._padded(a), self._padded(b), bias, extra, further)

    def _padded(self, operand: Tensor) -> Tensor:
        *batch, rows, columns = operand.shape
        if columns % _VECTOR == 0:
            return operand
        *apart, row_stride, _ = operand.stride()
        items, pitch = batch[0] if batch and apart[0] else 1, count(columns, _LINE) * _LINE
        copy = operand.new_empty(items, rows, pitch)
        sizes = items * rows, rows, columns, pitch // _VECTOR
        self._copy.on(operand)(operand, operand, copy, *sizes, apart[0] if batch else 0, row_stride)
        return copy.as_strided(operand.shape, (*[rows * pitch if step else 0 for step in apart], pitch, 1))


@program(EXPLICIT_PASSES, by_address=True)
def pad_rows() -> Any:
    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        words: T.ptr, elements: T.ptr, copy: T.ptr,
        all_rows: T.int32, rows: T.int32, columns: T.int32, pitch: T.int32,
        batch_stride: T.int64, row_stride: T.int64,
    ):
        tensors = (
            vectors_at(words, 4, "uint32"), vectors_at(elements, 1, "uint16"), vectors_at(copy, 4, "uint32")
        )
        _schedule(tensors, (all_rows, rows, columns, pitch), (batch_stride, row_stride))
    # fmt: on

    return main


@macro
def _schedule(tensors: tuple[Any, Any, Any], sizes: tuple[Any, ...], strides: tuple[Any, Any]) -> None:
    """A thread writes one vector, which it cuts from the two aligned ones that it lies in."""
    (words, elements, copy), (all_rows, rows, columns, pitch) = tensors, sizes
    with T.Kernel(T.ceildiv(all_rows * pitch, _THREADS), threads=_THREADS, name="pad_rows") as block:
        both, result = T.alloc_local((8,), "uint32"), T.alloc_local((4,), "uint32")
        place = pin(block * _THREADS + T.get_thread_binding())
        row = pin(T.truncdiv(place, pitch))
        item, column = pin(T.truncdiv(row, rows)), pin((place - row * pitch) * _VECTOR)
        first = pin(
            T.cast(item, "int64") * strides[0] + T.cast(row - item * rows, "int64") * strides[1] + column
        )
        wait_for_previous(True)
        if row < all_rows:
            if column + 2 * _VECTOR <= columns:
                for half in (0, 1):
                    vector = pin((first >> 3) + half)
                    for v in T.vectorized(4):
                        both[4 * half + v] = words[vector, v]
                shifted = _shifted([both[i] for i in range(8)], pin(T.cast(first & 7, "uint32")))
                for i in (0, 1, 2, 3):
                    result[i] = shifted[i]
            else:  # The second vector might lie past the tensor.
                for i in T.unroll(_VECTOR):
                    both[i] = T.if_then_else(
                        column + i < columns, T.cast(elements[first + i, 0], "uint32"), 0
                    )
                for i in T.unroll(4):
                    result[i] = both[2 * i] | both[2 * i + 1] << 16
            for v in T.vectorized(4):
                copy[place, v] = result[v]


def _shifted(words: list[Any], elements: Any) -> list[Any]:
    """Return the four words that begin so many ``elements`` into eight."""
    for step in (2, 1):
        words = [
            pin(T.Select(elements & 2 * step != 0, b, a)) for a, b in zip(words, words[step:], strict=False)
        ]
    return [
        T.call_pure_extern("uint32", "__funnelshift_r", words[i], words[i + 1], elements << 4)
        for i in range(4)
    ]
