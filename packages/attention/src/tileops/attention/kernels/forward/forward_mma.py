"""The general prefill kernel: any call, on Ampere and every later GPU.

A CTA takes 64 queries of one head, 16 to a warp, over all the keys that they see; see `mma_attention`. Two
warps split the columns of a head that is wider than 256.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from tileops.attention.kernels.call_spec import MAX_NARROW_HEAD, AttentionCall
from tileops.attention.kernels.common import fp8, padding
from tileops.attention.kernels.common.arguments import ForwardArguments
from tileops.attention.kernels.common.dropout import Dropout, DropoutArguments
from tileops.attention.kernels.common.mma_attention import MmaConfig, QueryTile, attend, store_output
from tileops.attention.kernels.common.problem import ForwardProblem
from tileops.attention.kernels.common.scheduler import SchedulerArguments, for_each_tile
from tileops.attention.kernels.common.sequences import SeqInfo, window_of
from tileops.attention.kernels.common.variant import AttentionVariant, variant_of
from tileops.attention.kernels.forward.base import PrefillArguments, PrefillKernel
from tileops.attention.kernels.forward.invariant import InvariantKernel
from tileops.attention.kernels.forward.key_splits import prefill_func
from tileops.core import Kernel, Program, is_batch_invariant, program
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.online_softmax import Normalizer


class ForwardMmaKernel(PrefillKernel):
    """The schedule that takes every call of grouped-query attention."""

    general = True
    ctas_per_sm = 16  # Not all resident at once: the GPU starts them as others end.

    @classmethod
    def entry_for(cls, call: Any, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        """Under batch invariance the other kernels refuse, and this one takes the schedule of `invariant`."""
        return InvariantKernel.entry_for(call) if is_batch_invariant() else super().entry_for(call, config)

    @classmethod
    def config_for(cls, call: AttentionCall) -> MmaConfig:
        widest = max(call.width, call.value_width)
        if widest > MAX_NARROW_HEAD:
            large = MmaConfig(row_warps=4, key_warps=1, column_warps=2, warp_keys=32, stages=2)
            small = MmaConfig(row_warps=2, key_warps=1, column_warps=2, warp_keys=16, stages=2)
            return large if large.smem_bytes(variant_of(call)) <= call.smem_budget else small
        keys = 64 if widest <= 128 else 32
        return MmaConfig(row_warps=4, key_warps=1, column_warps=1, warp_keys=keys, stages=2)

    @staticmethod
    def program(variant: AttentionVariant, config: MmaConfig) -> Program:
        return forward_mma(variant, config)

    def arguments(self, forward: ForwardArguments, scheduler: SchedulerArguments) -> PrefillArguments:
        return PrefillArguments(forward, scheduler)


@program(EXPLICIT_PASSES, by_address=True)
def forward_mma(variant: AttentionVariant, config: MmaConfig) -> Any:
    def body(problem: ForwardProblem, args: PrefillArguments) -> None:
        schedule(problem, args.scheduler, config)

    return prefill_func(PrefillArguments, variant, body)


@macro
def schedule(
    problem: ForwardProblem,
    scheduler: SchedulerArguments,
    config: MmaConfig,
    dropout: DropoutArguments | None = None,
) -> None:
    prelude = fp8.prelude(problem.variant.fp8_cache)
    with T.Kernel(scheduler.ctas, threads=config.threads, name="forward_mma", prelude=prelude) as cta_index:
        smem = T.alloc_shared((config.smem_bytes(problem.variant),), "uint8")
        wait_for_previous(problem.variant.pdl)
        visit = partial(_process_tile, problem, config, smem, dropout)
        for_each_tile(problem, scheduler, cta_index, config.tile_rows, visit)
        if problem.variant.padded:
            thread = cta_index * config.threads + T.get_thread_binding()
            padding.clear_output(problem, thread, scheduler.ctas * config.threads)


def _process_tile(
    problem: ForwardProblem,
    config: MmaConfig,
    smem: Buffer,
    dropout: DropoutArguments | None,
    queries: SeqInfo,
    keys: SeqInfo,
    head: Expr,
    first_row: Expr,
) -> None:
    window = window_of(problem, queries.length, keys.length)
    tokens = pin(T.min(queries.length - first_row, config.tile_rows))
    q_head = problem.q_head(head)
    kv_head = pin(T.truncdiv(q_head, problem.group))
    tile = QueryTile(queries, keys, window, kv_head, first_row, tokens, first_head=q_head, heads=1)
    visible = window.blocks(first_row, first_row + tokens - 1, config.block_keys)
    first_block, blocks = problem.share_of_blocks(head, *visible)

    def emit(row: Expr, vector: Expr, values: Buffer, normalizer: Normalizer) -> None:
        if dropout is not None:
            _scale(values, dropout.scale)
        store_output(problem, queries, (first_row + row, head), vector, values, normalizer)

    own = None if dropout is None else Dropout(dropout, queries.index, q_head)
    attend(problem, config, smem, tile, first_block, blocks, with_sinks=True, emit=emit, dropout=own)


@macro
def _scale(values: Buffer, factor: Expr) -> None:
    for i in T.unroll(values.shape[0]):
        values[i] *= factor
