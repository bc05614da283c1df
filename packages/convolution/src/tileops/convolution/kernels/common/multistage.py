"""The gather kernels' mainloop: all threads fill a multistage pipeline by ``cp.async``, and all multiply.

Eight threads copy a row of 128 bytes. Each names its own source, so a row can be any pixel, or zeros. A warp
holds 16 rows of the result in WGMMA's layout, whichever instruction multiplies.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch

from tileops.convolution.kernels.call_spec import ConvCall
from tileops.convolution.kernels.common.kernel import ConvKernel
from tileops.convolution.kernels.common.pack import vector_of
from tileops.tiles import Buffer, Expr, T, macro, mma, pin, wgmma
from tileops.tiles.ptxas import once_if
from tileops.tiles.tile import SWIZZLE_BYTES, OperandTile, SwizzledTile
from tileops.tiles.warp import lane_id

ROW_VECTORS = 8


@dataclass(frozen=True)
class GatherConfig:
    """A tile of ``block_m`` by ``block_n``, multiplied by ``"wgmma"``, ``"mma"`` or ``"fma"``.

    Attributes:
        vector: The elements in 16 bytes.
    """

    block_m: int
    block_n: int
    instruction: str
    vector: int
    stages: int = 3

    @classmethod
    def of(cls, call: ConvCall, block_m: int, block_n: int, use_wgmma: bool) -> "GatherConfig":
        if call.dtype == torch.float32:  # It has a second accumulator to hold.
            return cls(block_m, 64, "fma", vector_of(call.dtype))
        return cls(block_m, block_n, "wgmma" if use_wgmma else "mma", vector_of(call.dtype))

    @property
    def block_k(self) -> int:
        return ROW_VECTORS * self.vector

    @property
    def threads(self) -> int:
        return 2 * self.block_m

    @property
    def rows_at_once(self) -> int:
        """How many rows the CTA copies with one instruction."""
        return self.threads // ROW_VECTORS

    @property
    def stage_bytes(self) -> int:
        return (self.block_m + self.block_n) * SWIZZLE_BYTES

    @property
    def smem_bytes(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def ctas_per_sm(self) -> int:
        """As many as fit into a Hopper SM, with its shared memory and at least 128 registers a thread."""
        return min(227 * 1024 // self.smem_bytes, 512 // self.threads)


def gemm_refusal(call: ConvCall, use_wgmma: bool) -> str | None:
    if call.is_depthwise:
        return "a group of one channel is no GEMM"
    return "takes float16 and bfloat16, got float32" if use_wgmma and call.dtype == torch.float32 else None


class GatherKernel(ConvKernel):
    """A schedule for all but depthwise calls, by ``mma.sync`` or, in float32, on the CUDA cores."""

    general = True
    use_wgmma: ClassVar[bool] = False

    @classmethod
    def refusal(cls, call: ConvCall) -> str | None:
        return gemm_refusal(call, cls.use_wgmma)


class WgmmaGatherKernel(GatherKernel):
    """The same schedule with WGMMA."""

    general = False
    supported_archs = (90,)
    use_wgmma = True


def own_row(config: GatherConfig, i: Expr) -> Expr:
    """Return the ``i``-th row of a tile of which this thread copies a vector."""
    return T.get_thread_binding() // ROW_VECTORS + i * config.rows_at_once


def own_vector(panel: Expr = 0) -> Expr:
    """Return the vector that this thread copies of each of its rows, in one panel of a tile."""
    return panel * ROW_VECTORS + T.get_thread_binding() % ROW_VECTORS


def copy_vector(tile: SwizzledTile, row: Expr, panel: Expr, source: Buffer, at: Expr, exists: Expr) -> Expr:
    """Issue the copy of vector ``at`` of ``source`` to this thread's place in a row; or of zeros."""
    vector = int(source.shape[1])
    elements = T.view(tile.smem, (tile.smem.shape[0] // source.dtype.bytes,), str(source.dtype))
    own_row_mod_8 = T.get_thread_binding() // ROW_VECTORS % 8
    byte = tile.byte(panel * tile.rows + row, own_vector(), own_row_mod_8)
    target = T.access_ptr(elements[pin(byte // 16) * vector], "w", vector)
    return T.ptx_cp_async(target, T.access_ptr(source[pin(at), 0], "r", vector), vector, exists)


@macro
def gemm(
    config: GatherConfig,
    operand: Buffer,
    k_major: bool,
    smem: Buffer,
    acc: Buffer,
    warp: Expr,
    rows: Expr,
    k_steps: Expr,
    load: Callable[[Expr, SwizzledTile, SwizzledTile], None],
) -> None:
    """Set ``acc`` to the GEMM over ``k_steps``, which may be 0.

    Args:
        operand: One of the two, for its dtype.
        k_major: Whether the rows of both tiles run along K, and not across it.
        rows: How many rows of the result are needed, at least.
        load: Issues this thread's copies of a K step into the tiles of A and B.
    """
    dtype = str(operand.dtype)
    if config.instruction == "wgmma":
        a = OperandTile(operand, k_major, config.block_m, config.block_k)
        b = OperandTile(operand, k_major, config.block_n, config.block_k, offset=a.end)
        descriptors = wgmma.make_descriptor(a, smem, warp), wgmma.make_descriptor(b, smem)

    # Prologue.
    for r in T.unroll(acc.shape[0]):
        acc[r] = 0
    for step in T.unroll(config.stages - 1, unroll_factor=1):
        for _ in once_if(step < k_steps):
            load(step, *_tiles(config, k_major, smem, step))
        T.ptx_commit_group()

    # Mainloop.
    for step in T.unroll(k_steps, unroll_factor=1):
        T.ptx_wait_group(config.stages - 2)  # Wait for this thread's copies of this step.
        if config.instruction == "wgmma":
            T.fence_proxy_async()
        T.sync_threads()  # Wait for the others' copies, and until they have multiplied the step before.
        if config.instruction == "wgmma":
            T.warpgroup_fence_operand(acc, num_regs=acc.shape[0])
            wgmma.issue_stage(acc, a, b, descriptors, pin(T.truncmod(step, config.stages)), 1)
        ahead = step + (config.stages - 1)
        for _ in once_if(ahead < k_steps):
            load(ahead, *_tiles(config, k_major, smem, ahead))
        T.ptx_commit_group()
        if config.instruction == "wgmma":
            T.wait_wgmma(0)
            T.warpgroup_fence_operand(acc, num_regs=acc.shape[0])
        else:
            for _ in once_if(warp * 16 < rows):
                multiply = _mma if config.instruction == "mma" else _fma
                multiply(dtype, k_major, acc, warp, *_tiles(config, k_major, smem, step))


def _tiles(
    config: GatherConfig, k_major: bool, smem: Buffer, step: Expr
) -> tuple[SwizzledTile, SwizzledTile]:
    offset = pin(T.truncmod(step, config.stages)) * config.stage_bytes
    a_rows, b_rows = (config.block_m, config.block_n) if k_major else (config.block_k, config.block_k)
    return SwizzledTile(smem, offset, a_rows), SwizzledTile(
        smem, offset + config.block_m * SWIZZLE_BYTES, b_rows
    )


@macro
def _mma(dtype: str, k_major: bool, acc: Buffer, warp: Expr, a: SwizzledTile, b: SwizzledTile) -> None:
    fragment = T.alloc_local((16,), "uint32")
    b_fragment = T.alloc_local((4,), "uint32")
    # The row and the vector that a lane names to `ldmatrix`, in a block of 16 by 16.
    row = lane_id() // 16 * 8 + lane_id() % 8
    vector = lane_id() // 8 % 2
    if k_major:
        mma.load_fragment(fragment, a, warp * 16)
        for k_step in T.unroll(4):
            for n_step in T.unroll(acc.shape[0] // 8):
                mma.ldmatrix(b_fragment, 0, 4, b, 16 * n_step + row, 2 * k_step + vector)
                mma.m16n16k16(dtype, acc, n_step, fragment, k_step, b_fragment)
    else:
        for k_step in T.unroll(4):
            mma.ldmatrix(fragment, 4 * k_step, 4, a, 16 * k_step + row, 2 * warp + vector, transposed=True)
        mma.gemm_nn_add(dtype, acc, fragment, b, 0)


@macro
def _fma(dtype: str, k_major: bool, acc: Buffer, warp: Expr, a: SwizzledTile, b: SwizzledTile) -> None:
    """Float32 on the CUDA cores. A K step is summed by itself, which keeps the error of a long sum small."""
    partial = T.alloc_local(acc.shape, dtype)
    for r in T.unroll(acc.shape[0]):
        partial[r] = 0
    for quad in T.unroll(ROW_VECTORS, unroll_factor=1):
        rows = _read_pair(a, k_major, wgmma.accumulator_coords(0, warp)[0], 8, quad)
        for block in T.unroll(acc.shape[0] // 4):
            columns = _read_pair(b, k_major, wgmma.accumulator_coords(4 * block, warp)[1], 1, quad)
            for k in T.unroll(4):
                for r in T.unroll(4):
                    partial[4 * block + r] += rows[r // 2, k] * columns[r % 2, k]
    for r in T.unroll(acc.shape[0]):
        acc[r] += partial[r]


@macro
def _read_pair(tile: SwizzledTile, k_major: bool, first: Expr, apart: int, quad: Expr) -> Buffer:
    """Return four K of a float32 tile, at two places on M or N that are ``apart``."""
    floats = T.view(tile.smem, (tile.smem.shape[0] // 16, 4), "float32")
    values = T.alloc_local((2, 4), "float32")
    for i in T.unroll(2):
        mn = first + i * apart
        if k_major:
            at = pin(tile.byte(mn, quad, mn % 8) // 16)
            for k in T.vectorized(4):
                values[i, k] = floats[at, k]
        else:
            for k in T.unroll(4):
                values[i, k] = floats[tile.byte(4 * quad + k, mn // 4, (4 * quad + k) % 8) // 16, mn % 4]
    return values
