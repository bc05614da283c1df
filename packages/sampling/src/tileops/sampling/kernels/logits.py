"""From logits to masked logits, or to a token.

Both find the row's threshold, and make one more pass. Or a draw applies top-p by rejection: it checks that
its token is in the nucleus, and else draws again among the larger logits. A token's noise stays the same, so
this ends at the token that a draw from the nucleus would give, after about ``1 - log(top_p)`` rounds.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.core import Program, program
from tileops.sampling.kernels import gumbel, threshold
from tileops.sampling.kernels.call_spec import LogitsDrawFwdInterface, MaskFwdInterface, RowsCall, Settings
from tileops.sampling.kernels.row_cluster import (
    SUM,
    Row,
    RowCluster,
    RowClusterKernel,
    SamplingVariant,
    for_each_vector,
    launch,
    reduce_row,
    with_marks,
)
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.host import row_stride
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import cuda, infinity, upcast


def _run(kernel: Program, logits: Tensor, result: Tensor, seeds: Tensor | None, settings: Settings) -> Tensor:
    width = logits.shape[-1]
    rows = logits.numel() // width
    kernel.on(logits)(logits, result, seeds, *settings, rows, width, row_stride(logits, width))
    return result


class MaskKernel(RowClusterKernel, MaskFwdInterface):
    """One program for every kind of mask."""

    @staticmethod
    def program(variant: SamplingVariant, ctas: int) -> Program:
        return from_logits(variant, ctas, samples=False)

    def forward(self, logits: Tensor, settings: Settings) -> Tensor:
        return _run(self.kernel, logits, logits.new_empty(logits.shape), None, settings)


class LogitsDrawKernel(RowClusterKernel, LogitsDrawFwdInterface):
    """One program for all settings."""

    @classmethod
    def candidates(cls, call: RowsCall) -> Sequence[int]:
        """The row with the most rounds of rejection sets the time, so a larger cluster pays in float32."""
        sizes = super().candidates(call)
        if call.dtype != torch.float32 or len(sizes) == 1:
            return sizes
        default = max(ctas for ctas in sizes if ctas == 2 or call.rows * ctas <= call.sm_count)
        return list(dict.fromkeys([default, *sizes]))

    @staticmethod
    def program(variant: SamplingVariant, ctas: int) -> Program:
        return from_logits(variant, ctas, samples=True)

    def forward(self, logits: Tensor, seeds: Tensor, settings: Settings) -> Tensor:
        return _run(self.kernel, logits, seeds.new_empty(seeds.shape), seeds, settings)


@program(EXPLICIT_PASSES, by_address=True)
def from_logits(variant: SamplingVariant, ctas: int, samples: bool) -> Any:
    """The ``result`` is a token for each row if it ``samples``, and else the masked logits."""

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        logits: T.ptr, result: T.ptr, seeds: T.ptr,
        temperature: T.ptr, top_k: T.ptr, top_p: T.ptr, min_p: T.ptr,
        rows: T.int32, width: T.int32, stride: T.int64,
    ):
        settings = Settings(temperature, top_k, top_p, min_p)
        if samples:
            body = partial(_sample, logits, stride, settings, seeds, result)
        else:
            body = partial(_mask, logits, stride, settings, result)
        launch("from_logits", variant, ctas, rows, width, body)
    # fmt: on

    return main


@macro
def _sample(
    logits: Expr, stride: Expr, settings: Settings, seeds: Expr, result: Expr, cluster: RowCluster
) -> None:
    row = with_marks(cluster.row_at(logits, cluster.row * stride))
    tokens = vectors_at(result, 1, "int64")
    key = gumbel.key_of(vectors_at(seeds, 1, "int64")[cluster.row, 0])
    # Of many rows, some take several rounds. Those cost more than the two passes of a 16-bit threshold.
    draw = _by_rejection if cluster.variant.dtype == "float32" or cluster.ctas == 8 else _by_threshold
    token = draw(cluster, row, settings, key)
    if cluster.is_leader:
        tokens[cluster.row, 0] = T.cast(token, "int64")


def _by_threshold(cluster: RowCluster, row: Row, settings: Settings, key: gumbel.Key) -> Expr:
    filtered = threshold.filter_logits(cluster, row, settings)
    return gumbel.sample(cluster, [row], key, filtered.log_weight, filtered.is_random)


@macro
def _by_rejection(cluster: RowCluster, row: Row, settings: Settings, key: gumbel.Key) -> Expr:
    filtered, top_p, min_p_threshold = threshold.apply_temperature_and_top_k(cluster, row, settings)
    has_top_p = threshold.needs_top_p(filtered, top_p)
    total, rejected = (T.alloc_local((1,), "float32") for _ in range(2))
    token = T.alloc_local((1,), "int32")
    is_pending = T.alloc_local((1,), "bool")
    total[0] = 1
    if has_top_p:
        total[0] = threshold.total_weight(cluster, row, filtered)
    nucleus = threshold.nucleus_of(cluster, filtered, top_p, pin(total[0]))
    lowest = pin(cuda("fmaxf", T.Select(has_top_p, nucleus.lowest, filtered.threshold), min_p_threshold))
    log_weight = partial(_above, rejected[0], -infinity(), replace(filtered, threshold=lowest).log_weight)
    rejected[0] = -infinity()
    is_pending[0] = True
    while is_pending[0]:
        token[0] = gumbel.sample(cluster, [row], key, log_weight, filtered.is_random)
        drawn = cluster.value_at(row, token[0])
        is_pending[0] = T.And(has_top_p, T.And(drawn > rejected[0], drawn < filtered.maximum))
        if pin(is_pending[0]):
            weight = partial(_above, drawn, T.uint32(0), nucleus.weight)
            is_pending[0] = reduce_row(cluster, row, SUM, T.uint32(0), weight) >= nucleus.target
            rejected[0] = drawn
    return pin(token[0])


def _above(bound: Expr, otherwise: Expr, function: Callable[..., Expr], *arguments: Expr) -> Expr:
    """Return ``function(*arguments)`` if the last of those, a logit, is above ``bound``."""
    return T.Select(arguments[-1] > bound, function(*arguments), otherwise)


def _mask(logits: Expr, stride: Expr, settings: Settings, result: Expr, cluster: RowCluster) -> None:
    row = with_marks(cluster.row_at(logits, cluster.row * stride))
    filtered = threshold.filter_logits(cluster, row, settings)
    masked = cluster.row_at(result, cluster.row * T.cast(cluster.width, "int64"))
    for_each_vector(cluster, [row], partial(_store_masked, masked, filtered.threshold))


@macro
def _store_masked(masked: Row, lowest: Expr, index: Expr, loaded: list[Buffer]) -> None:
    values = loaded[0]
    for v in T.unroll(values.shape[0]):
        values[v] = T.cast(T.Select(upcast(values[v]) < lowest, -infinity(), upcast(values[v])), values.dtype)
    for v in T.vectorized(values.shape[0]):
        masked.vectors[masked.start + T.cast(index, "int64"), v] = values[v]
