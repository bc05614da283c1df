"""The Hopper backward kernel of five GEMMs, whose dQ differs in its last bits from run to run.

It is the pass for K and V of `backward_wgmma`, with that kernel's producer and a fifth GEMM in each
iteration. Both consumer warpgroups put their dS in shared memory, and each computes half of the block's
dQ = dS K over all 128 keys of the CTA. Each warp then adds its part to `dq_accumulator` by a bulk reduction.
A warpgroup does its elementwise work while its own GEMMs run::

    tensor cores    S    dP          dV                     dQ    dK
    CUDA cores           P     dS    dS to shared memory          dQ to shared memory

dS has two buffers, so one barrier an iteration is enough: a warpgroup that has passed it knows that the other
has finished the dQ of the iteration before.

The accumulator of a long sequence does not fit in L2, so the CTAs stream the queries in step. That gains 3 to
6% here, and would lose 6% in `backward_wgmma`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tileops.attention.kernels.backward import backward_wgmma, dq_accumulator, softmax_grad
from tileops.attention.kernels.backward.backward_wgmma import (
    CONSUMER_WARPS,
    TILE_ROWS,
    BackwardWgmmaKernel,
    Cta,
    WgmmaArguments,
)
from tileops.attention.kernels.backward.base import (
    OV,
    QK,
    BackwardArguments,
    BackwardPass,
    make_backward_problem,
)
from tileops.attention.kernels.backward.dq_accumulator import WARP_FLOAT4S
from tileops.attention.kernels.call_spec import AttentionCall, Inputs
from tileops.attention.kernels.common.scheduler import scheduler_arguments
from tileops.attention.kernels.common.scores import ScoreCoords
from tileops.attention.kernels.common.sequences import sequence_at, window_of
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.attention.kernels.common.work_queue import WorkTile
from tileops.core import Program, program
from tileops.tiles import Buffer, Expr, T, macro, mma, pin, round_up, wgmma
from tileops.tiles.arguments import flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.tile import SWIZZLE_ELEMENTS, OperandTile, SwizzledTile, address, tile_bytes
from tileops.tiles.warp import WARP_SIZE, lane_id

_MAX_HEAD = 128
_DS_BARRIER = 1
_SWIZZLE_ALIGNMENT = 1024
_PRELUDE = r"""
__device__ __forceinline__ void bulk_add(const void* target, const void* source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               :: "l"(target), "r"((unsigned)__cvta_generic_to_shared(source)), "r"(bytes) : "memory");
}
"""


class BackwardFusedKernel(BackwardWgmmaKernel):
    """The schedule for a call that does not ask for the same bits each time."""

    preferred_over = ("backward_wgmma",)

    def __init__(self, variant: AttentionVariant, config: tuple[BackwardPass, ...], sm_count: int) -> None:
        super().__init__(variant, config, sm_count)
        self._clear = dq_accumulator.clear_dq()
        self._convert = dq_accumulator.convert_dq(variant._replace(sinks_dtype=None))

    @classmethod
    def refusal(cls, call: AttentionCall) -> str | None:
        if call.deterministic:
            return "adds up dQ in no fixed order"
        if call.capped or call.mask_dtype is not None:
            return "has no registers for a softcap or a mask"
        if call.width > _MAX_HEAD or call.value_width > round_up(call.width, SWIZZLE_ELEMENTS):
            return f"takes heads of up to {_MAX_HEAD}, and values that are no wider"
        return "needs a query and a key" if call.empty else None

    @classmethod
    def candidates(cls, call: AttentionCall) -> Sequence[tuple[BackwardPass, ...]]:
        return [(BackwardPass("kv", TILE_ROWS, dq_accumulator.block_rows(call.width)),)]

    @staticmethod
    def program(variant: AttentionVariant, config: BackwardPass) -> Program:
        return backward_fused(variant, config)

    def launch_passes(self, inputs: Inputs, args: BackwardArguments) -> None:
        q = inputs.q
        float4s = dq_accumulator.count_float4s(inputs)
        accumulator = q.new_empty(float4s, 4, dtype=torch.float32)
        self._clear.on(q)(accumulator, float4s)
        super().launch_passes(inputs, args._replace(grad_q=accumulator))
        rows = dq_accumulator.block_rows(self.variant.head_dim)
        scheduler = scheduler_arguments(inputs, q, rows, self.sm_count * dq_accumulator.CONVERT_CTAS_PER_SM)
        self._convert.on(q)(*flatten(args._replace(scheduler=scheduler, stats=accumulator)))


@program(EXPLICIT_PASSES, by_address=True)
def backward_fused(variant: AttentionVariant, config: BackwardPass) -> Any:
    """In the place of dQ it takes the accumulator."""

    def body(given: WgmmaArguments) -> None:
        args = given.backward
        problem = make_backward_problem(variant, config, *given)
        process_tile = partial(_process_tile, vectors_at(args.grad_q, 4, "float32"))
        smem_bytes = _dq_offset(variant, config) + CONSUMER_WARPS * WARP_FLOAT4S * 16
        backward_wgmma.kernel(
            problem,
            args.scheduler,
            config,
            process_tile,
            smem_bytes,
            "backward_fused",
            _PRELUDE,
            in_step=True,
        )

    return prim_func(WgmmaArguments, body)


def _ds_offset(variant: AttentionVariant, config: BackwardPass, buffer: Expr) -> Expr:
    """After the shared memory of `backward_wgmma` come the two buffers of dS, and then each warp's of dQ."""
    start = round_up(backward_wgmma.smem_layout(variant, config).end, _SWIZZLE_ALIGNMENT)
    return start + buffer * tile_bytes(config.tile_rows, config.block_columns)


def _dq_offset(variant: AttentionVariant, config: BackwardPass) -> int:
    return int(_ds_offset(variant, config, 2))


def _dq_operands(cta: Cta, ds_offset: Expr) -> tuple[wgmma.Operand, wgmma.Operand]:
    """Return this warpgroup's dS and K. The two split the columns of dQ if it has 128, and else its rows."""
    own_panel = cta.warp // 4 * tile_bytes(TILE_ROWS, SWIZZLE_ELEMENTS)
    splits_columns = cta.problem.variant.head_dim > SWIZZLE_ELEMENTS
    offsets = (ds_offset, own_panel) if splits_columns else (ds_offset + own_panel, 0)
    ds, k = (OperandTile(None, k_major=False, mn=SWIZZLE_ELEMENTS, k=TILE_ROWS, offset=at) for at in offsets)
    return wgmma.make_operand(ds, cta.smem), wgmma.make_operand(k, cta.smem)


@macro
def _process_tile(accumulator: Buffer, cta: Cta, work: WorkTile) -> None:
    problem = cta.problem
    config = cta.config
    dtype = problem.variant.dtype
    warp_row = work.first_row + cta.warp * 16
    operands = [backward_wgmma.operands_of(cta, which) for which in (QK, OV)]
    acc_grads = [T.alloc_local((one.streamed_transposed.tile.mn // 2,), "float32") for one in operands]
    acc_s = T.alloc_local((config.block_columns // 2,), "float32")
    acc_dp = T.alloc_local((config.block_columns // 2,), "float32")
    acc_dq = T.alloc_local((SWIZZLE_ELEMENTS // 2,), "float32")
    ds = T.alloc_local((config.block_columns // 4,), "uint32")
    p = T.alloc_local((config.block_columns // 4,), "uint32")
    window = window_of(problem, work.seq_columns, work.seq_rows, rows_are_keys=True)
    rows = tuple(warp_row + lane_id() // 4 + 8 * half for half in (0, 1))
    first_slot = dq_accumulator.first_slot(problem, sequence_at(problem, work.seq_index)[0])

    # Mainloop.
    for step in T.unroll(work.blocks, unroll_factor=1):
        for in_group in T.unroll(problem.group, unroll_factor=1):
            query_block, _ = cta.streamed_at(work.first_block, step, in_group)
            q_head = work.head * problem.group + in_group
            first_column = pin(query_block * config.block_columns)
            coords = ScoreCoords(window, work.seq_index, rows, (), (warp_row, warp_row + 15), first_column)

            # S and dP, and P while dP runs.
            cta.streamed.consumer_wait()  # Wait for the producer's block.
            for which, acc in ((QK, acc_s), (OV, acc_dp)):
                block = operands[which].streamed.in_stage(cta.streamed)
                wgmma.issue(acc, dtype, operands[which].resident, block, accumulate=False)
            T.wait_wgmma(1)  # Wait for this warpgroup's S.
            T.warpgroup_fence_operand(acc_s)
            stats = softmax_grad.stats_of_columns(cta.smem, pin(cta.stats_offset))
            softmax_grad.recompute_p(problem, acc_s, coords, stats, None)

            # dS. P is packed only now, when the registers of dP are free.
            T.wait_wgmma(0)  # Wait for this warpgroup's dP.
            T.warpgroup_fence_operand(acc_dp)
            softmax_grad.compute_ds(problem, ds, acc_s, acc_dp, stats)
            mma.pack_fragment(dtype, p, acc_s)

            # dV, and the exchange of dS while it runs.
            grad_out = operands[OV].streamed_transposed.in_stage(cta.streamed)
            wgmma.issue(acc_grads[OV], dtype, p, grad_out, in_group + step > 0)
            ds_offset = pin(_ds_offset(problem.variant, config, T.cast(cta.streamed.count, "int32") & 1))
            _share_ds(cta, ds, ds_offset, work.seq_rows - warp_row)

            # dQ and dK, and the reduction of dQ while dK runs.
            wgmma.issue(acc_dq, dtype, *_dq_operands(cta, ds_offset), accumulate=False)
            q = operands[QK].streamed_transposed.in_stage(cta.streamed)
            wgmma.issue(acc_grads[QK], dtype, ds, q, in_group + step > 0)
            T.wait_wgmma(1)  # Wait for this warpgroup's dV and dQ.
            T.warpgroup_fence_operand(acc_dq)
            if T.And(in_group == problem.group - 1, step == work.blocks - 1):  # That was the last use of K.
                cta.resident.consumer_release()
                cta.resident.advance()
            slot = first_slot + query_block
            _add_dq(cta, acc_dq, accumulator, dq_accumulator.warp_start(problem, slot, q_head, cta.warp))
            T.wait_wgmma(0)  # Wait for this warpgroup's dK.
            for which in (QK, OV):
                T.warpgroup_fence_operand(acc_grads[which])
            cta.streamed.consumer_release()
            cta.streamed.advance()

    # Epilogue.
    backward_wgmma.store_gradients(cta, work, warp_row, acc_grads)


@macro
def _share_ds(cta: Cta, ds: Buffer, offset: Expr, keys_left: Expr) -> None:
    """Write the warp's rows of dS to shared memory, and wait for those of all consumer warps.

    Rows past the last key are written as zeros. No mask hides those, and dQ sums over them.
    """
    tile = SwizzledTile(cta.smem, offset, TILE_ROWS)
    for block in tuple(range(int(ds.shape[0]) // 4)):
        is_key = [lane_id() // 4 + 8 * half < keys_left for half in (0, 1)]
        words = [T.Select(is_key[i % 2], ds[4 * block + i], T.uint32(0)) for i in range(4)]
        byte = tile.byte(cta.warp * 16 + lane_id() % 16, 2 * block + lane_id() // 16, lane_id() % 8)
        wgmma.stmatrix_packed(address(cta.smem, pin(byte)), words)
    T.fence_proxy_async()
    T.sync_threads(_DS_BARRIER, CONSUMER_WARPS * WARP_SIZE)


@macro
def _add_dq(cta: Cta, acc_dq: Buffer, accumulator: Buffer, target: Expr) -> None:
    """Start to add the warp's part of dQ to the accumulator, through shared memory of its own."""
    float4s = T.view(cta.smem, (cta.smem.shape[0] // 16, 4), "float32")
    start = pin(_dq_offset(cta.problem.variant, cta.config) // 16 + cta.warp * WARP_FLOAT4S)
    T.tma_store_wait(0)  # Wait until the warp's last reduction has read the buffer.
    T.sync_warp()
    for j in T.unroll(acc_dq.shape[0] // 4):
        for i in T.vectorized(4):
            float4s[start + j * WARP_SIZE + lane_id(), i] = acc_dq[4 * j + i]
    T.fence_proxy_async()
    T.sync_warp()
    if T.shuffle_elect(32):
        pointers = T.access_ptr(accumulator[target, 0], "r"), T.access_ptr(float4s[start, 0], "r")
        T.evaluate(T.call_extern("handle", "bulk_add", *pointers, WARP_FLOAT4S * 16))
        T.tma_store_arrive()
