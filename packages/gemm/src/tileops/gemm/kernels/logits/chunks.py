"""A linear layer and a function of its logits, which exist only for a chunk of rows at a time.

For each chunk, a GEMM writes the logits, and `rows` reduces them and overwrites them with their gradients. A
second GEMM then gives those rows of the input's gradient, and a third adds to the weight's in place, all but
the `label_terms`. The first chunk overwrites it.

The GEMMs are `persistent`, or `cp_async` where TMA cannot serve. Nothing is chosen by the token count.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel
from tileops.core.common_programs import column_sum
from tileops.gemm.kernels.call_spec import (
    Epilogue,
    GemmCall,
    LinearLossFwdInterface,
    LogitsCall,
    LogProbsBwdInterface,
    LogProbsFwdInterface,
)
from tileops.gemm.kernels.dense.arguments import GemmVariant
from tileops.gemm.kernels.dense.base import GemmKernel
from tileops.gemm.kernels.dense.cp_async import GemmCpAsyncKernel
from tileops.gemm.kernels.dense.persistent import BLOCK_M, GemmTMAKernel
from tileops.gemm.kernels.logits.label_terms import LabelTerms, add_terms, take_terms
from tileops.gemm.kernels.logits.rows import RowsVariant, logit_rows
from tileops.tiles.arguments import flatten
from tileops.tiles.host import dtype_name

_CHUNK_BYTES = 128 * 2**20
_MIN_CHUNK_ROWS = 512  # With fewer, reading and writing the weight's gradient takes longer than its GEMM.
_VECTOR = 8

Gradients = tuple[Tensor | None, Tensor | None]


class _Gemm(NamedTuple):
    """What one of the GEMMs is constructed from."""

    kernel_type: type[GemmKernel]
    variant: GemmVariant
    config: Any
    sm_count: int

    def build(self) -> GemmKernel:
        return self.kernel_type(self.variant, self.config, self.sm_count)


class _Gemms(NamedTuple):
    """Those of a chunk; None for one that is not needed."""

    logits: _Gemm
    for_x: _Gemm | None
    for_weight: _Gemm | None
    onto_weight: _Gemm | None


def _chunk_rows(classes: int) -> int:
    return max(_CHUNK_BYTES // (2 * classes) // BLOCK_M * BLOCK_M, _MIN_CHUNK_ROWS)


def _gemms(call: LogitsCall, rows: int) -> _Gemms:
    is_aligned = call.classes % _VECTOR == call.hidden % _VECTOR == 0
    kernel_type = GemmTMAKernel if call.arch == 90 and is_aligned else GemmCpAsyncKernel

    def gemm(of: GemmCall, in_place: bool = False) -> _Gemm:
        epilogue = Epilogue(extra=in_place and kernel_type is GemmCpAsyncKernel)
        variant = kernel_type.variant_for(of)._replace(epilogue=epilogue, in_place=in_place)
        return _Gemm(kernel_type, variant, kernel_type.config_for(of), call.sm_count)

    facts: dict[str, Any] = {
        name: getattr(call, name) for name in ("device", "arch", "sm_count", "smem_budget")
    }
    logits = GemmCall(
        m=rows, n=call.classes, k=call.hidden, dtype=call.dtype, trans_a=False, trans_b=True, **facts
    )
    for_x = replace(logits, n=call.hidden, k=call.classes, trans_b=False)
    for_weight = replace(for_x, m=call.classes, k=rows, trans_a=True)
    return _Gemms(
        gemm(logits),
        gemm(for_x) if call.needs_x else None,
        gemm(for_weight) if call.needs_weight else None,
        gemm(for_weight, in_place=True) if call.needs_weight else None,
    )


class _ChunksKernel(Kernel):
    function: Literal["loss", "log_probs"] = "log_probs"

    def __init__(self, rows: int, gemms: _Gemms, variant: RowsVariant, options: tuple[float, ...]) -> None:
        self._rows = rows
        self._logits = gemms.logits.build()
        self._for_x = gemms.for_x and gemms.for_x.build()
        self._for_weight = [gemm.build() for gemm in (gemms.for_weight, gemms.onto_weight) if gemm]
        self.kernel = logit_rows(variant)
        self._take_terms = take_terms(variant.dtype, variant.label_dtype)
        self._add_terms = add_terms(variant.dtype, variant.label_dtype)
        self._options = options

    @classmethod
    def entry_for(cls, call: LogitsCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        variant = RowsVariant(
            function=cls.function,
            dtype=dtype_name(call.dtype),
            label_dtype=dtype_name(call.label_dtype),
            vector=1 if call.classes % _VECTOR else _VECTOR,
            capped=call.softcap is not None,
            gradients=call.needs_x or call.needs_weight,
        )
        factors = call.softcap or 0, call.temperature, call.label_smoothing, call.z_loss
        rows = call.chunk_size or _chunk_rows(call.classes)
        arguments = rows, _gemms(call, rows), variant, (call.ignore_index, *map(float, factors))
        return arguments, partial(cls, *arguments)

    def _run(self, x: Tensor, weight: Tensor, labels: Tensor, first: Tensor, second: Tensor) -> Gradients:
        """Take every chunk through; see `rows.RowsArguments`."""
        classes, hidden = weight.shape
        tokens, step = labels.numel(), self._rows
        grad_x = None if self._for_x is None else x.new_empty(x.shape)
        grad_weight, terms = None, []
        if self._for_weight:
            grad_weight = weight.new_empty(weight.shape) if tokens else weight.new_zeros(weight.shape)
            for program in (self._for_weight[1].kernel, self._take_terms, self._add_terms):
                program.on(x)  # A longer batch is not to compile.
        if grad_weight is not None and tokens > step:  # One chunk is rounded only once as it is.
            spans = x.new_zeros(classes, 2, dtype=torch.int32)
            terms = flatten(LabelTerms(labels, x.new_empty(tokens), spans, tokens, classes, self._options[0]))
        scratch = x.new_empty(min(step, tokens), classes)
        for start in range(0, tokens, step):
            chunk = slice(start, start + step)
            rows = x.view(tokens, hidden)[chunk]
            logits = scratch[: len(rows)]
            self._logits.run(rows, weight, logits, None, None)
            by_row = [tensor.view(tokens)[chunk] for tensor in (labels, first, second)]
            self.kernel.on(x)(logits, *by_row, len(rows), classes, *self._options)
            if self._for_x is not None and grad_x is not None:
                self._for_x.run(logits, weight, grad_x.view(tokens, hidden)[chunk], None, None)
            if grad_weight is not None:
                if terms:
                    self._take_terms.on(x)(*terms, logits, start, len(rows))
                self._for_weight[start > 0].run(logits, rows, grad_weight, None, grad_weight)
        if terms:
            self._add_terms.on(x)(*terms, x, grad_weight, hidden)
        return grad_x, grad_weight


class LinearLossKernel(_ChunksKernel, LinearLossFwdInterface):
    """The chunks, and then the sums over the tokens."""

    function = "loss"

    def forward(self, x: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor | None, ...]:
        losses, counted = (x.new_empty(labels.numel(), dtype=torch.float32) for _ in range(2))
        total, count = (losses.new_empty(()) for _ in range(2))
        gradients = self._run(x, weight, labels, losses, counted)
        column_sum("float32", False).on(x)(losses, total, counted, count, 2, len(losses), 1)
        return total, count, *gradients


class LogProbsKernel(_ChunksKernel, LogProbsFwdInterface):
    """The chunks, with one GEMM."""

    def forward(self, x: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        log_probs, entropy = (x.new_empty(labels.shape, dtype=torch.float32) for _ in range(2))
        self._run(x, weight, labels, log_probs, entropy)
        return log_probs, entropy


class LogProbsGradKernel(_ChunksKernel, LogProbsBwdInterface):
    """The chunks again, since nothing of the logits was kept."""

    def forward(
        self, grad_log_probs: Tensor, grad_entropy: Tensor, x: Tensor, weight: Tensor, labels: Tensor
    ) -> Gradients:
        return self._run(x, weight, labels, grad_log_probs, grad_entropy)
