"""How the producer warpgroup of `forward_wgmma` fills a stage of K or V from an FP8 cache.

A block ahead, each thread copies its share of the FP8 values by ``cp.async`` to shared memory that only it
reads, so no barrier is needed for them. Once it has acquired a stage, it upcasts them into the layout that
TMA would have given 16-bit values. Four threads take the 64 values of a panel's row. A thread's rows all lie
in one aligned group of 16, and so in one page.

K is upcast to the dtype of Q. V always becomes float16, which takes the fewest instructions.
"""

from dataclasses import dataclass, replace
from itertools import product

from tileops.attention.kernels.common import cp_async, fp8
from tileops.attention.kernels.common.arguments import VECTOR
from tileops.attention.kernels.common.problem import HeadTensor
from tileops.attention.kernels.common.sequences import SeqInfo
from tileops.attention.kernels.forward.wgmma_cta import PRODUCER_WARPS, Cta
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.pipeline import Pipeline
from tileops.tiles.tile import SwizzledTile
from tileops.tiles.warp import WARP_SIZE

V_DTYPE = "float16"
_THREADS = PRODUCER_WARPS * WARP_SIZE
_GROUP_ROWS = 16


@dataclass(frozen=True)
class CacheRows:
    """The page and slot of a thread's first row of a block, and the sequence's rows from there on."""

    page: Expr
    slot: Expr
    remaining: Expr

    def only_if(self, condition: Expr) -> "CacheRows":
        return replace(self, remaining=T.Select(condition, self.remaining, 0))


@dataclass(frozen=True)
class Upcaster:
    """Moves blocks of ``rows`` from ``tensor`` into ``pipeline``, by way of byte ``offset`` of ``smem``."""

    tensor: HeadTensor
    dtype: str
    pipeline: Pipeline
    smem: Buffer
    offset: int
    rows: int

    @property
    def _group_threads(self) -> int:
        return _THREADS * _GROUP_ROWS // self.rows

    @property
    def _first_row(self) -> Expr:
        return _thread() // self._group_threads * _GROUP_ROWS + _thread() % self._group_threads // 4

    def _vectors(self) -> tuple[tuple[Expr, int, int], ...]:
        """Return this thread's vectors: the byte in shared memory, the row after its first, the panel."""
        rows = range(0, _GROUP_ROWS, self._group_threads // 4)
        panels = range(ceil_div(self.tensor.dim, 4 * VECTOR))
        return tuple(
            (self.offset + (index * _THREADS + _thread()) * 16, row, panel)
            for index, (row, panel) in enumerate(product(rows, panels))
        )

    def locate(self, keys: SeqInfo, block: Expr) -> CacheRows:
        """Look up this thread's rows of a block."""
        row = pin(block * self.rows + self._first_row)
        page, slot = keys.locate(pin(T.max(T.min(row, keys.length - 1), 0)))
        return CacheRows(page, slot, pin(keys.length - row))

    @macro
    def prefetch(self, source: CacheRows, kv_head: Expr) -> None:
        """Start to copy this thread's FP8 values, as one group, with zeros out of bounds."""
        tensor = self.tensor
        own_vector = _thread() % 4
        row_vectors = tensor.dim // VECTOR
        start = pin(tensor.index(source.page, source.slot, kv_head) + T.cast(own_vector, "int64"))
        for byte, row, panel in self._vectors():
            in_bounds = row < source.remaining
            if 4 * panel + 4 > row_vectors:
                in_bounds = T.And(in_bounds, 4 * panel + own_vector < row_vectors)
            vector = start + row * tensor.strides.token + 4 * panel
            cp_async.load_vector(self.smem, byte, tensor, vector, in_bounds)
        T.ptx_commit_group()

    @macro
    def upcast(self) -> None:
        """Upcast the older of the two groups in flight into the pipeline's next stage."""
        pipeline = self.pipeline
        smem_vectors = T.view(self.smem, (self.smem.shape[0] // 16, 4), "uint32")
        own_vectors = tuple(enumerate(self._vectors()))
        quantized = T.alloc_local((4 * len(own_vectors),), "uint32")
        values = T.alloc_local((4,), "uint32")
        stage = SwizzledTile(self.smem, pin(pipeline.offset), self.rows)
        T.ptx_wait_group(1)  # Wait for this thread's own copies.
        for index, (byte, _, _) in own_vectors:
            for i in T.vectorized(4):
                quantized[4 * index + i] = smem_vectors[byte // 16, i]
        pipeline.producer_acquire()  # Wait for the consumers' GEMM on the stage's earlier block.
        for index, (_, row_offset, panel) in own_vectors:
            row = self._first_row + row_offset
            for half in (0, 1):  # A vector of FP8 becomes two of 16 bits.
                for i in (0, 1, 2, 3):
                    values[i] = fp8.upcast_adjacent(
                        self.dtype, quantized[4 * index + 2 * half + i // 2], i % 2
                    )
                target = pin(stage.byte(row, 8 * panel + _thread() % 4 * 2 + half, row % 8) // 16)
                for i in T.vectorized(4):
                    smem_vectors[target, i] = values[i]
        T.fence_proxy_async()  # WGMMA reads through the async proxy.
        T.sync_warp()
        if T.shuffle_elect(32):
            pipeline.producer_commit()
        pipeline.advance()


def make_upcasters(cta: Cta) -> tuple[Upcaster, Upcaster]:
    """Return those of K and of V."""
    problem = cta.problem
    rows = cta.config.block_keys
    k_offset = cta.smem_layout.fp8_blocks
    v_offset = k_offset + cta.k_pipeline.stage_bytes // 2
    return (
        Upcaster(problem.k, problem.variant.dtype, cta.k_pipeline, cta.smem, k_offset, rows),
        Upcaster(problem.v, V_DTYPE, cta.v_pipeline, cta.smem, v_offset, rows),
    )


def _thread() -> Expr:
    return T.get_thread_binding() % _THREADS
