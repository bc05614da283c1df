"""The Hopper GEMM for operands whose rows TMA cannot read, since they are not a multiple of 8 long.

Each such operand is copied into rows that are padded with zeros, and one of the TMA kernels runs on the
copies. They cost far less than narrow loads in the mainloop would.

Where the copies would be too large, the result is computed in chunks of the batch, the rows or the columns.
Each chunk pads its own part of the operands, into the same scratch memory.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, is_batch_invariant
from tileops.gemm.kernels.call_spec import GemmCall, ScaledGemmFwdInterface
from tileops.gemm.kernels.common.cost_model import Sizes, row_cost
from tileops.gemm.kernels.dense.base import MAX_SCRATCH_BYTES, GemmKernel, dtype_refusal
from tileops.gemm.kernels.dense.long_k import GemmLongKKernel
from tileops.gemm.kernels.dense.pad_rows import padded_copy, pitch_of
from tileops.gemm.kernels.dense.persistent import GemmTMAKernel
from tileops.gemm.kernels.dense.split_k import GemmSplitKKernel
from tileops.tiles import ceil_div
from tileops.tiles.language import round_up

_VECTOR = 8
_MIN_K = {1: 32, 2: 256, 4: 256}  # By alignment. Below this, a kernel of one launch is as good.
# A chunk has a multiple of these, so that it starts on a 16-byte boundary and fills its tiles.
_CHUNK_STEPS = {"batch": 8, "m": 128, "n": 128}


@dataclass(frozen=True, kw_only=True)
class _PaddedCall(GemmCall):
    @property
    def alignment(self) -> int:
        return _VECTOR

    @property
    def sizes(self) -> Sizes:
        """The rows of a copy start cache lines."""
        sizes = super().sizes
        pitches = self.m if self.trans_a else self.k, self.k if self.trans_b else self.n
        costs = [1.0 if pitch % _VECTOR else row_cost(pitch) for pitch in pitches]
        return sizes._replace(a_row_cost=costs[0], b_row_cost=costs[1])


class _Chunk(NamedTuple):
    """The largest part of the result that one launch computes."""

    batch: int
    m: int
    n: int


def _copy_bytes(call: GemmCall, chunk: _Chunk) -> tuple[int, int]:
    """Return upper bounds of the sizes of a chunk's copies of ``a``, and of all weights."""

    def size(whole: int, part: int, k_major: bool) -> int:
        rows, columns = (part, call.k) if k_major else (call.k, part)
        is_aligned = (call.k if k_major else whole) % _VECTOR == 0
        return 0 if is_aligned else 2 * chunk.batch * rows * pitch_of(columns)

    total_n = replace(call, n=chunk.n).sizes.n
    return size(call.m, chunk.m, not call.trans_a), size(call.n, total_n, call.trans_b)


def _chunk_for(call: GemmCall) -> _Chunk | None:
    """Return the whole result if its copies fit, else the largest even chunks whose do, or else None.

    The batch is cut first, since nothing is then copied twice. The weights are cut before the rows only while
    they take over half of the memory, so fewer tokens never make a call cut them.
    """
    chunk = _Chunk(call.batch, call.m, call.n)
    while sum(sizes := _copy_bytes(call, chunk)) > MAX_SCRATCH_BYTES:
        gains = {"batch": sum(sizes), "m": sizes[0], "n": sizes[1]}
        order = ("batch", "n", "m") if 2 * sizes[1] > MAX_SCRATCH_BYTES else ("batch", "m", "n")
        axes = [axis for axis in order if gains[axis] and getattr(chunk, axis) > _CHUNK_STEPS[axis]]
        if call.further or not axes:
            return None
        axis = axes[0]
        whole, step = getattr(call, axis), _CHUNK_STEPS[axis]
        count = ceil_div(whole, round_up(getattr(chunk, axis), step) - step)
        chunk = chunk._replace(**{axis: round_up(ceil_div(whole, count), step)})
    return chunk


def _after_padding(call: GemmCall) -> tuple[type[GemmKernel], GemmCall]:
    """Return the kernel that runs on a chunk's copies, and its call."""
    chunk = _chunk_for(call)
    assert chunk is not None
    # The rows of a chunk of the result are only as aligned as those of the whole.
    n = chunk.n - (chunk.n - call.n) % _VECTOR
    padded = _PaddedCall(**{**vars(call), "batch": chunk.batch, "m": chunk.m, "n": n})
    kernel_types = GemmLongKKernel, GemmSplitKKernel, GemmTMAKernel
    return next(kernel for kernel in kernel_types if not kernel.refusal(padded)), padded


class GemmPaddedKernel(Kernel, ScaledGemmFwdInterface):
    """Padded copies, and then whichever TMA kernel suits their sizes."""

    supported_archs = (90,)
    replayable = True
    by_bucket = True
    tuning_name = "tileops.gemm.kernels.padded.GemmPaddedKernel"

    def __init__(self, build_gemm: Callable[[], GemmKernel]) -> None:
        self._gemm = build_gemm()
        self.init_config(self._gemm.config)

    @classmethod
    def refusal(cls, call: GemmCall) -> str | None:
        if reason := dtype_refusal(call):
            return reason
        if call.alignment == _VECTOR:
            return "has nothing to pad"
        # The alignment of a transposed `a` follows from its token count, which must not choose the MMAs.
        min_k = 1 if is_batch_invariant() else _MIN_K[call.alignment]
        if call.k < min_k:
            return f"gains nothing with K under {min_k}"
        if _chunk_for(call) is None:
            return f"cannot cut the call into chunks whose copies fit into {MAX_SCRATCH_BYTES} bytes"
        return None

    @classmethod
    def candidates(cls, call: GemmCall) -> Sequence[Any]:
        kernel_type, padded = _after_padding(call)
        return kernel_type.candidates(padded)

    @classmethod
    def entry_for(cls, call: GemmCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        kernel_type, padded = _after_padding(call)
        is_strided = padded.n < call.n or (padded.m < call.m and call.batch > 1)
        variant = kernel_type.variant_for(padded)._replace(strided_result=is_strided)
        arguments = variant, config or kernel_type.config_for(padded), call.sm_count
        return arguments, partial(cls, partial(kernel_type, *arguments))

    def forward(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        extra: Tensor | None = None,
        further: Sequence[tuple[Tensor, Tensor | None]] = (),
    ) -> Any:
        # The chunks follow from the tensors, so that one kernel serves every token count.
        variant = self._gemm.variant
        call = GemmCall.of(a, b, variant.trans_a, variant.trans_b, variant.epilogue)
        chunk = _chunk_for(call)
        if chunk is not None and chunk != (call.batch, call.m, call.n):
            return self._in_chunks(chunk, a, b, bias, extra)
        if extra is not None and variant.epilogue.gated:
            extra = _aligned(extra)
        further = [(_aligned(weight), weight_bias) for weight, weight_bias in further]
        return self._gemm(_aligned(a), _aligned(b), bias, extra, further)

    def _in_chunks(
        self, chunk: _Chunk, a: Tensor, b: Tensor, bias: Tensor | None, extra: Tensor | None
    ) -> Tensor:
        variant = self._gemm.variant
        d = self._gemm.new_result(a, b)
        m, n = d.shape[-2:]
        a_parts = _OperandParts(a, not variant.trans_a)
        b_parts = _OperandParts(b, variant.trans_b)
        up_parts = _OperandParts(extra, True) if extra is not None and variant.epilogue.gated else None
        batches = [(part,) for part in _spans(d.shape[0], chunk.batch)] if d.dim() == 3 else [()]
        for batch in batches:
            for columns in _spans(n, chunk.n):
                its_b = b_parts.take(batch, columns)
                its_bias = None if bias is None else bias[columns]
                its_extra = None if up_parts is None else up_parts.take(batch, columns)
                for rows in _spans(m, chunk.m):
                    place = (*batch, rows, columns)
                    if extra is not None and up_parts is None:
                        its_extra = extra.view(d.shape)[place]
                    self._gemm.run(a_parts.take(batch, rows), its_b, d[place], its_bias, its_extra)
        return d


def _aligned(operand: Tensor) -> Tensor:
    return padded_copy(operand) if operand.shape[-1] % _VECTOR else operand


def _spans(size: int, step: int) -> Iterator[slice]:
    start = 0
    while start < size:  # A `range` would hold a plan to this one size.
        yield slice(start, start + step)
        start += step


class _OperandParts:
    """An operand's part of each chunk. The first is the largest, and later copies overwrite its copy."""

    def __init__(self, operand: Tensor, k_major: bool) -> None:
        self._operand = operand
        self._k_major = k_major
        self._place: tuple[slice, ...] = ()
        self._copy: Tensor | None = None

    def take(self, batch: tuple[slice, ...], span: slice) -> Tensor:
        """Return that ``span`` of M or N, in rows that TMA can read."""
        place = (*batch, span) if self._k_major else (*batch, slice(None), span)
        if self._operand.shape[-1] % _VECTOR == 0:
            return self._operand[place]
        if self._copy is None or place != self._place:
            self._place = place
            self._copy = padded_copy(self._operand[place], self._copy)
        return self._copy
