"""The split-K Hopper GEMM for few rows, which is bound by reading ``b`` and has too few tiles for the SMs.

It swaps A and B: the weight's rows lie on WGMMA's M axis, which is fixed at 64, and the tokens on its N axis,
which is a run-time multiple of 16. Block M and block N are those of the result, before the swap.

The CTAs of a cluster split K. In each, a producer thread loads by TMA, and one or two consumer warpgroups run
WGMMA. They then write their float32 accumulators over the pipeline's stages, and each CTA reduces a share of
the tile through distributed shared memory, in a fixed order. So there is no workspace and no second launch,
and the result is deterministic.

With programmatic dependent launch, a CTA starts while the previous kernel ends. Until that one is done it may
not load, but it prefetches its first weights into L2, so memory stays busy between the two.

Under batch invariance no cluster splits K. Each element is then one chain of WGMMAs, as in `persistent`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from operator import add
from typing import Any

from tileops.core import Program, is_batch_invariant, program
from tileops.gemm.kernels.call_spec import GemmCall
from tileops.gemm.kernels.common import cost_model
from tileops.gemm.kernels.common.tile_order import rasterize, tile_start
from tileops.gemm.kernels.dense.arguments import GemmArgs, GemmVariant, batch_index, gemm_function
from tileops.gemm.kernels.dense.base import GemmKernel, alignment_refusal
from tileops.gemm.kernels.dense.epilogue import apply_epilogue_at
from tileops.gemm.kernels.dense.fused_weights import count_n_tiles, load_gated, load_joint, select_gemm
from tileops.tiles import Buffer, Expr, T, ceil_div, cluster, macro, pin, wgmma
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.mainloop import make_mainloop
from tileops.tiles.pipeline import usable_smem
from tileops.tiles.reduce import cluster_gather
from tileops.tiles.tile import OperandTile

_SMALL_M = 64  # Up to this, one tile has all rows.
_MAX_BLOCK_M = 256
_WIDE_N = 256
_SHORT_K = 512
_SHORT_K_SMEM_BYTES = 72 * 1024  # Three CTAs fit on an SM, and hide each other's prologue and epilogue.
_RASTER_SWIZZLE = 8
_PREFETCH_K_STEPS = 4
_LINE_ELEMENTS = 64  # In a cache line.


@dataclass(frozen=True)
class SplitKConfig:
    """A tile has one of ``block_ms`` rows and ``block_n`` columns, and a cluster of ``splits`` CTAs.

    Tuning may fix one ``block_m``.
    """

    block_ms: range
    block_n: int
    block_k: int
    splits: int
    smem_bytes: int
    block_m: int | None = None

    @property
    def consumer_threads(self) -> int:
        """A warpgroup for every 64 columns."""
        return 2 * self.block_n

    @property
    def threads(self) -> int:
        """The consumers, and the producer's warp."""
        return self.consumer_threads + 32

    @property
    def partial_stride(self) -> int:
        """The floats in a row of a CTA's partial tile. The padding avoids bank conflicts."""
        return self.block_n + 4


def _has_small_m(call: GemmCall) -> bool:
    return call.m <= _SMALL_M and not call.trans_a


def _small_m_config(call: GemmCall, block_n: int, splits: int) -> SplitKConfig:
    short_k = call.k <= _SHORT_K and block_n == 64
    smem_bytes = _SHORT_K_SMEM_BYTES if short_k else usable_smem(call.smem_budget)
    return SplitKConfig(range(16, _SMALL_M + 1, 16), block_n, 128, splits, smem_bytes)


def _default_small_m_config(call: GemmCall) -> SplitKConfig:
    """One tile has all rows, so only the reading of ``b`` counts: it should keep most SMs busy."""
    tiles = call.batch * ceil_div(call.sizes.n, 64)
    for splits, share_of_sms in () if is_batch_invariant() else ((8, 0.4), (4, 0.4), (3, 0.8), (2, 1)):
        if tiles * splits <= share_of_sms * call.sm_count and call.k >= splits * _SHORT_K:
            return _small_m_config(call, 64, splits)
    if tiles > call.sm_count:
        wider = ceil_div(tiles, call.sm_count) % 2 == 0
    else:  # Half of the SMs can draw all of the bandwidth, while the next kernel starts on the others.
        wider = 0.5 < tiles / call.sm_count <= 0.8 and call.m <= 32
    return _small_m_config(call, 128 if wider and call.k > _SHORT_K and call.n > 64 else 64, 1)


def _large_m_configs(call: GemmCall) -> list[SplitKConfig]:
    """With those for small M and the other kernels', these make at most 12 programs for one N and K."""
    step = 64 if call.trans_a else 16
    block_ms = range(step, _MAX_BLOCK_M + 1, step)
    shapes = [(128, 1), (128, 2), (128, 3)]
    if not call.trans_a:
        shapes += [(64, 1), (64, 2), (64, 3), (64, 4)]
    if is_batch_invariant():
        shapes = [(block_n, splits) for block_n, splits in shapes if splits == 1]
    smem_bytes = usable_smem(call.smem_budget)
    return [SplitKConfig(block_ms, block_n, 64, splits, smem_bytes) for block_n, splits in shapes]


def _best_block_m(sizes: cost_model.Sizes, config: SplitKConfig) -> tuple[float, int]:
    return cost_model.best_split_k_block_m(sizes, config.block_ms, config.block_n, config.splits)


class GemmSplitKKernel(GemmKernel):
    """The split-K schedule, with A and B swapped."""

    supported_archs = (90,)
    preferred_over = ("gemm_tma",)
    supports_joint = True
    tuning_name = "tileops.gemm.kernels.split_k.GemmSplitKKernel"

    @classmethod
    def refusal(cls, call: GemmCall) -> str | None:
        if reason := alignment_refusal(call):
            return reason
        if call.n % 8 or call.further:
            return None
        if _has_small_m(call):
            has_waves = call.batch > 1 and call.batch * (call.n // _WIDE_N) >= call.sm_count // 2
            return "gains nothing on a batch whose wide tiles keep the SMs busy" if has_waves else None
        block_ns = chain(*cost_model.persistent_block_ns(call.trans_b, call.epilogue.gated))
        persistent_us, block_n = cost_model.best_persistent_block_n(call.sizes, block_ns)
        if cls.estimate_us(call) >= persistent_us:
            return (
                f"gains nothing where tiles of {cost_model.PERSISTENT_BLOCK_M} by {block_n} keep the SMs busy"
            )
        return None

    @classmethod
    def estimate_us(cls, call: GemmCall) -> float:
        """Return the cost model's time for the default config."""
        return _best_block_m(call.sizes, cls.config_for(call))[0]

    @classmethod
    def config_for(cls, call: GemmCall) -> SplitKConfig:
        if _has_small_m(call):
            return _default_small_m_config(call)
        return min(_large_m_configs(call), key=lambda config: _best_block_m(call.sizes, config))

    @classmethod
    def candidates(cls, call: GemmCall) -> Sequence[SplitKConfig]:
        if _has_small_m(call):
            others = [
                _small_m_config(call, block_n, splits) for block_n in (64, 128) for splits in (1, 2, 3, 4)
            ]
        else:  # The smallest block M for each number of tiles.
            others = [
                replace(config, block_m=block_m)
                for config in _large_m_configs(call)
                for block_m in config.block_ms
                if block_m >= _SMALL_M and ceil_div(call.m, block_m) < ceil_div(call.m, block_m - 16)
            ]
        return list(dict.fromkeys([cls.config_for(call), *others]))

    @staticmethod
    def program(variant: GemmVariant, config: SplitKConfig) -> Program:
        return gemm_split_k(variant, replace(config, block_m=None))

    def dynamic_block(self, sizes: cost_model.Sizes) -> int:
        config: SplitKConfig = self.config
        if config.block_ms[-1] == _SMALL_M:
            return ceil_div(sizes.m, 16) * 16
        return config.block_m or _best_block_m(sizes, config)[1]


@program(EXPLICIT_PASSES, by_address=True)
def gemm_split_k(variant: GemmVariant, config: SplitKConfig) -> Any:
    return gemm_function(_schedule, variant, config)


@macro
def _schedule(launch: GemmArgs, config: SplitKConfig) -> None:
    variant = launch.variant
    splits = config.splits
    block_m, block_n, block_k = launch.dynamic_block, config.block_n, config.block_k
    consumer_warps = config.consumer_threads // 32
    m_tiles = ceil_div(launch.m, block_m)
    n_tiles = count_n_tiles(launch, block_n)
    with T.Kernel(
        launch.batch * m_tiles * n_tiles * splits,
        threads=config.threads,
        cluster_dims=splits if splits > 1 else None,
        prelude=cluster.PRELUDE,
        name="gemm_split_k",
    ) as cta:
        smem = T.alloc_shared((config.smem_bytes,), "uint8")
        partial = T.view(smem, (config.smem_bytes // 4,), "float32")
        acc = T.alloc_local((config.block_ms[-1] // 2,), "float32")
        weights = OperandTile(launch.b, k_major=variant.trans_b, mn=block_n, k=block_k)
        tokens = OperandTile(launch.a, k_major=not variant.trans_a, mn=block_m, k=block_k, offset=weights.end)
        mainloop = make_mainloop(smem, config.smem_bytes, weights, tokens)
        warp = mainloop.warp
        rank = cta % splits

        # Prologue: find the cluster's tile, and this CTA's range of K.
        batch, m_tile, launch_n_tile = rasterize(
            pin(cta // splits), pin(m_tiles), pin(n_tiles), _RASTER_SWIZZLE
        )
        args, n_tile, gemm_index = select_gemm(launch, launch_n_tile, block_n)
        row = tile_start(m_tile, block_m, args.padded_m)
        column = tile_start(n_tile, args.output_columns(block_n), args.padded_n)
        steps_per_split = pin(ceil_div(ceil_div(args.k, block_k), splits))
        # A CTA whose range is empty takes one step past the end, which TMA fills with zeros.
        k_steps = pin(T.max(T.min(steps_per_split, ceil_div(args.k, block_k) - rank * steps_per_split), 1))
        k_start = pin(rank * steps_per_split * block_k)
        a_batch = batch_index(args.a, batch)
        b_batch = batch_index(args.b, batch)
        if args.m <= _MAX_BLOCK_M:
            _prefetch_weights(args, config, args.b, b_batch, column, k_start)
            if variant.epilogue.gated:
                _prefetch_weights(args, config, args.up, b_batch, column, k_start)
        T.pdl_sync()  # Wait for the previous kernel.

        # Mainloop: one thread of the last warp is the producer, and the other warps are the consumers.
        if warp == consumer_warps:
            if T.shuffle_elect(32):
                for step in T.unroll(k_steps, unroll_factor=1):
                    k = k_start + step * block_k
                    if variant.epilogue.gated:
                        load_gated(mainloop, args, row, column, k, interleave=block_n // 2, swap_ab=True)
                    elif variant.joint:
                        load_joint(mainloop, launch, gemm_index, (b_batch, column), (a_batch, row), k)
                    else:
                        mainloop.load((b_batch, column), (a_batch, row), k)
                T.pdl_trigger()
            T.sync_warp()
        else:
            mainloop.mma(k_steps, acc, tuple(config.block_ms))
        T.sync_threads()  # Wait until every consumer has read the last stage, which `partial` overwrites.

        # Epilogue: transpose the accumulators into shared memory, and reduce them over the cluster.
        if warp < consumer_warps:
            for fragment in T.unroll(config.block_ms[-1] // 16):
                if fragment * 16 < block_m:
                    for r in T.unroll(8):
                        j, i = wgmma.accumulator_coords(fragment * 8 + r, warp)
                        partial[i * config.partial_stride + j] = acc[fragment * 8 + r]
        # Wait for the partial tiles of all CTAs.
        if splits > 1:
            T.cluster_sync()
        else:
            T.sync_threads()
        _reduce_and_store(args, config, partial, rank, batch, row, column)
        if splits > 1:  # Wait for the CTAs that read this one's shared memory, which must outlive them.
            T.cluster_arrive_relaxed()
            T.cluster_wait()


@macro
def _prefetch_weights(
    args: GemmArgs, config: SplitKConfig, weight: Buffer, batch: Expr, column: Expr, k_start: Expr
) -> None:
    """Prefetch this CTA's first K steps of a weight into L2, with a cache line for each consumer thread."""
    trans_b = args.variant.trans_b
    thread = T.get_thread_binding()
    k_elements = _PREFETCH_K_STEPS * config.block_k
    lines_per_row = (k_elements if trans_b else config.block_n) // _LINE_ELEMENTS
    lines = args.output_columns(config.block_n) * k_elements // _LINE_ELEMENTS
    for step in T.unroll(ceil_div(lines, config.consumer_threads)):
        line = step * config.consumer_threads + thread
        i = (column if trans_b else k_start) + line // lines_per_row
        j = (k_start if trans_b else column) + line % lines_per_row * _LINE_ELEMENTS
        if thread < config.consumer_threads and line < lines and i < weight.shape[1] and j < weight.shape[2]:
            T.prefetch_l2(weight[batch, i, j])


@macro
def _reduce_and_store(
    args: GemmArgs, config: SplitKConfig, partial: Buffer, rank: Expr, batch: Expr, row: Expr, column: Expr
) -> None:
    """Sum this CTA's share of the tile over the cluster, apply the epilogue, and store.

    The tile's vectors are dealt to all threads of the cluster. Under a gate, a row of ``partial`` has two
    halves, of the gate and of the up projection.
    """
    splits = config.splits
    threads = config.threads
    vector = min(args.variant.store_alignment, 4)
    row_vectors = args.output_columns(config.block_n) // vector
    halves = 2 if args.variant.epilogue.gated else 1
    # Several vectors are read before the first is used, to hide the latency of distributed shared memory.
    most_per_thread = ceil_div(config.block_ms[-1] * row_vectors, splits * threads)
    in_flight = max(1, min(16 // (splits * halves), 8, most_per_thread))
    terms = T.alloc_local((in_flight, halves, splits, vector), "float32")
    result = T.alloc_local((vector,), args.variant.dtype)
    vectors = pin(T.min(args.m - row, args.dynamic_block) * row_vectors)
    columns_left = pin(args.n - column)
    for iteration in T.serial(ceil_div(vectors, in_flight * splits * threads)):
        start = pin((iteration * in_flight * splits + rank) * threads + T.get_thread_binding())

        # Read only what will be stored: a read that nothing waits for could outlive the other CTA.
        for step in T.unroll(in_flight):
            index = start + step * splits * threads
            i = index // row_vectors
            j = index % row_vectors * vector
            if index < vectors and j < columns_left:
                for half in T.unroll(halves):
                    at = i * config.partial_stride + half * (config.block_n // 2) + j
                    if splits == 1:
                        for v in T.vectorized(vector):
                            terms[step, half, 0, v] = partial[at + v]
                    else:
                        cluster_gather(lambda cta: terms[step, half, cta, 0], partial, at, splits, vector)  # noqa: B023

        # Add in the order of the ranks, and store.
        for step in T.unroll(in_flight):
            index = start + step * splits * threads
            i = row + index // row_vectors
            j = index % row_vectors
            if index < vectors and j * vector < columns_left:
                for v in T.unroll(vector):
                    totals = [
                        reduce(add, [terms[step, half, cta, v] for cta in range(splits)])
                        for half in range(halves)
                    ]
                    result[v] = apply_epilogue_at(args, batch, i, column + j * vector + v, *totals)
                for v in T.vectorized(vector):
                    args.d[batch, i, (column // vector + j) * vector + v] = result[v]
