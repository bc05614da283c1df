"""The float32 GEMM: any size, layout and alignment, on Ampere and every later GPU.

A CTA of four warps owns one tile, and all its threads fill a multistage pipeline by ``cp.async``. In full
precision they multiply on the CUDA cores. With TF32 they round the operands in registers, and run
``mma.sync``. If that leaves SMs idle, K is cut into `slices`, except under batch invariance.

An operand keeps its layout in shared memory, and is still read 16 bytes at a time: which rows and which K a
thread takes is free, as long as both operands and the epilogue agree.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from tileops.core import Kernel, Program, is_batch_invariant, program
from tileops.gemm.kernels.call_spec import GemmCall
from tileops.gemm.kernels.common.cost_model import Sizes
from tileops.gemm.kernels.common.tile_order import rasterize
from tileops.gemm.kernels.dense.arguments import (
    Columns,
    GemmArgs,
    GemmLaunch,
    GemmVariant,
    batch_index,
    make_args,
)
from tileops.gemm.kernels.dense.base import GemmKernel
from tileops.gemm.kernels.dense.epilogue import apply_epilogue_at
from tileops.gemm.kernels.dense.gemv import GemvConfig, GemvKernel, shape_refusal
from tileops.gemm.kernels.dense.slices import SlicedLaunch, launch_sliced, steps_of_slice, sum_slices
from tileops.gemm.kernels.dense.tf32 import GemmTF32Kernel, TF32Config
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import cuda
from tileops.tiles.warp import lane_id, warp_id

_THREADS = 128
_VECTOR = 4
_BLOCK_K = 16
_STAGES = 4
_RASTER_SWIZZLE = 8
_MIN_SLICE_K = 256
_LOAD_COST = 24  # An estimate of what loading an element costs, in multiply-adds.

_PRELUDE = r"""
__device__ __forceinline__ void mma_tf32(float* d, const unsigned* a, const unsigned* b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
"""


@dataclass(frozen=True)
class Float32Config:
    """A tile of ``block_m`` by ``block_n``, of which each warp has a square of ``warp_side``."""

    block_m: int
    block_n: int
    warp_side: int
    ctas_per_sm: int
    tf32: bool
    cuts_k: bool = True

    def count_tiles(self, batch: Expr, m: Expr, n: Expr) -> Expr:
        return batch * ceil_div(m, self.block_m) * ceil_div(n, self.block_n)

    def count_slices(self, sizes: Sizes) -> int:
        """Return into how many slices K is cut: as many as run at once."""
        if not self.cuts_k:
            return 1
        tiles = self.count_tiles(sizes.batch, sizes.m, sizes.n)
        return int(max(min(sizes.sm_count * self.ctas_per_sm // tiles, sizes.k // _MIN_SLICE_K), 1))

    def cost(self, sizes: Sizes) -> float:
        """Return the work of the busiest SM, for each element of K."""
        slices = self.count_slices(sizes)
        ctas = ceil_div(self.count_tiles(sizes.batch, sizes.m, sizes.n) * slices, sizes.sm_count)
        tile_cost = self.block_m * self.block_n + _LOAD_COST * (self.block_m + self.block_n)
        return float(ctas * tile_cost / slices)


class GemmFloat32Kernel(GemmKernel):
    """The kernel for float32. It hands one row to `GemvKernel`, and large TF32 calls to `GemmTF32Kernel`."""

    def __init__(self, variant: GemmVariant, config: Float32Config, sm_count: int) -> None:
        super().__init__(variant, config, sm_count)
        self._sum = sum_slices(variant, pdl=False)

    @classmethod
    def refusal(cls, call: GemmCall) -> str | None:
        if call.dtype != torch.float32:
            return "takes only float32"
        return "takes one weight" if call.further or call.epilogue.gated else None

    @classmethod
    def variant_for(cls, call: GemmCall) -> GemmVariant:
        loads = _VECTOR if call.alignment >= _VECTOR else 1
        stores = 1 if call.n % _VECTOR else _VECTOR
        return super().variant_for(call)._replace(load_alignment=loads, store_alignment=stores)

    @classmethod
    def config_for(cls, call: GemmCall) -> Float32Config | TF32Config | GemvConfig:
        return cls.candidates(call)[0]

    @classmethod
    def candidates(cls, call: GemmCall) -> Sequence[Float32Config | TF32Config | GemvConfig]:
        shapes = (128, 128, 64, 2), (64, 64, 32, 4), (32, 128, 32, 4)
        configs = [Float32Config(*shape, tf32=call.tf32, cuts_k=not is_batch_invariant()) for shape in shapes]
        on_wgmma = () if GemmTF32Kernel.refusal(call) else GemmTF32Kernel.candidates(call)
        is_gemv = call.alignment >= _VECTOR and shape_refusal(call) is None
        as_gemv = [GemvKernel.config_for(call)] if is_gemv else []
        return [*as_gemv, *on_wgmma, *sorted(configs, key=lambda config: config.cost(call.sizes))]

    @classmethod
    def entry_for(cls, call: GemmCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        config = config or cls.config_for(call)
        if isinstance(config, TF32Config):
            return GemmTF32Kernel.entry_for(call, config)
        if isinstance(config, GemvConfig):
            return GemvKernel.entry_for(call, config)
        return super().entry_for(call, config)

    @staticmethod
    def program(variant: GemmVariant, config: Float32Config) -> Program:
        return gemm_float32(variant, replace(config, cuts_k=True))

    def launch(self, launch: GemmLaunch, further: Sequence[Columns]) -> None:
        slices = self.config.count_slices(self.sizes_of(launch))
        if slices > 1:
            launch_sliced(self.kernel, self._sum, launch, slices)
        else:
            self.kernel.on(launch.a)(*flatten(SlicedLaunch(launch, None, 1)))


@program(EXPLICIT_PASSES, by_address=True)
def gemm_float32(variant: GemmVariant, config: Float32Config) -> Any:
    return prim_func(
        SlicedLaunch,
        lambda launch: _schedule(make_args(variant, launch.gemm), config, launch.partials, launch.slices),
    )


@dataclass(frozen=True)
class _Operand:
    """A CTA's tile of one operand, and how a warp reads it. A row is an index along M or N.

    Attributes:
        start: The first row of the tile in its matrix.
        offset: The tile's first vector in a stage.
        warp_start: The first of this warp's rows in the tile.
        groups: Among how many groups of lanes those rows are dealt. A lane has its group's in its slots.
    """

    tensor: Buffer
    matrix: Expr
    start: Expr
    k_major: bool
    rows: int
    offset: int
    warp_start: Expr
    groups: int

    def row_of(self, group: Expr, slot: int) -> Expr:
        """Return the row that the lanes of a group have in a slot."""
        if self.k_major:
            return self.warp_start + slot * self.groups + group
        return self.warp_start + (slot // _VECTOR * self.groups + group) * _VECTOR + slot % _VECTOR

    def vector_of(self, row: Expr, k: Expr) -> Expr:
        """Return the vector of a stage that holds an element. The swizzle avoids bank conflicts."""
        if self.k_major:
            return self.offset + row * (_BLOCK_K // _VECTOR) + (k // _VECTOR ^ row // 2 % 4)
        vector = row // _VECTOR
        return self.offset + k * (self.rows // _VECTOR) + vector // 8 * 8 + (vector % 8 ^ k // _VECTOR * 2)


@macro
def _schedule(args: GemmArgs, config: Float32Config, workspace: Expr, slices: Expr) -> None:
    variant = args.variant
    block_m, block_n, side = config.block_m, config.block_n, config.warp_side
    stage_vectors = (block_m + block_n) * _BLOCK_K // _VECTOR
    pitch = block_n + _VECTOR  # Of the result's tile, which overwrites the stages.
    tiles = config.count_tiles(args.batch, args.m, args.n)
    with T.Kernel(tiles * slices, threads=_THREADS, prelude=_PRELUDE, name="gemm_float32") as cta:
        T.annotate_min_blocks_per_sm(config.ctas_per_sm)
        smem = T.alloc_shared((max(_STAGES * stage_vectors * _VECTOR, block_m * pitch),), "float32")
        acc = T.alloc_local((side * side // 32,), "float32")

        # Prologue: find this CTA's tile and slice, and start loading all stages but one.
        k_slice = pin(T.truncdiv(cta, tiles))
        m_tiles = pin(ceil_div(args.m, block_m))
        n_tiles = pin(ceil_div(args.n, block_n))
        batch, m_tile, n_tile = rasterize(pin(cta - k_slice * tiles), m_tiles, n_tiles, _RASTER_SWIZZLE)
        first_step, k_steps = steps_of_slice(k_slice, slices, ceil_div(args.k, _BLOCK_K))
        a, b = _operands(args, config, batch, m_tile, n_tile)
        for r in T.unroll(acc.shape[0]):
            acc[r] = 0
        for ahead in T.unroll(_STAGES - 1, unroll_factor=1):
            if ahead < k_steps:
                for operand in (a, b):
                    _load(variant, operand, smem, ahead * stage_vectors, (first_step + ahead) * _BLOCK_K)
            T.ptx_commit_group()

        # Mainloop.
        for step in T.unroll(k_steps, unroll_factor=1):
            T.ptx_wait_group(_STAGES - 2)
            T.sync_threads()  # Wait for all loads of this stage, and for all reads of the one before.
            later = step + _STAGES - 1
            if later < k_steps:
                for operand in (a, b):
                    _load(
                        variant,
                        operand,
                        smem,
                        later % _STAGES * stage_vectors,
                        (first_step + later) * _BLOCK_K,
                    )
            T.ptx_commit_group()
            (_multiply_tf32 if config.tf32 else _multiply)(
                acc, a, b, smem, step % _STAGES * stage_vectors, side
            )
        T.sync_threads()  # Wait for all reads of the last stage.

        # Epilogue: through shared memory, so that stores are whole cache lines.
        for r in tuple(range(int(acc.shape[0]))):
            row, column = _accumulator_coords(config, a, b, r)
            smem[row * pitch + column] = acc[r]
        T.sync_threads()  # Wait for the whole tile.
        if slices > 1:
            _store(args, smem, pitch, a, b, batch, (workspace, k_slice))
        else:
            _store(args, smem, pitch, a, b, batch, None)


def _operands(
    args: GemmArgs, config: Float32Config, batch: Expr, m_tile: Expr, n_tile: Expr
) -> list[_Operand]:
    """On the CUDA cores a warp is 8 lanes by 4. ``mma.sync`` deals the rows of both operands to 8 groups."""
    warps_across = config.block_n // config.warp_side
    a = _Operand(
        args.a,
        matrix=batch_index(args.a, batch),
        start=pin(m_tile * config.block_m),
        k_major=not args.variant.trans_a,
        rows=config.block_m,
        offset=0,
        warp_start=warp_id() // warps_across * config.warp_side,
        groups=8,
    )
    b = _Operand(
        args.b,
        matrix=batch_index(args.b, batch),
        start=pin(n_tile * config.block_n),
        k_major=args.variant.trans_b,
        rows=config.block_n,
        offset=config.block_m * _BLOCK_K // _VECTOR,
        warp_start=warp_id() % warps_across * config.warp_side,
        groups=8 if config.tf32 else 4,
    )
    return [a, b]


@macro
def _load(variant: GemmVariant, operand: _Operand, smem: Buffer, stage: Expr, first_k: Expr) -> None:
    """Start loading a K step into the stage at vector ``stage``, with zeros out of bounds."""
    width = variant.load_alignment
    tensor = operand.tensor
    across = (_BLOCK_K if operand.k_major else operand.rows) // width
    copies = operand.rows * _BLOCK_K // (width * _THREADS)
    thread = T.get_thread_binding()
    # Narrow copies are not unrolled, since their addresses would not fit in the registers.
    for copy in T.unroll(copies, unroll_factor=copies if width == _VECTOR else 1):
        i = copy * (_THREADS // across) + thread // across
        j = thread % across * width
        row, k = (i, j) if operand.k_major else (j, i)
        first_i, first_j = (operand.start, first_k) if operand.k_major else (first_k, operand.start)
        target = pin(stage + operand.vector_of(row, k))
        T.ptx_cp_async(
            T.access_ptr(smem[target * _VECTOR + j % _VECTOR], "w", width),
            T.access_ptr(tensor[operand.matrix, first_i + i, first_j + j], "r", width),
            width,
            T.And(first_i + i < tensor.shape[1], first_j + j < tensor.shape[2]),
        )


@macro
def _read(operand: _Operand, smem: Buffer, stage: Expr, group: Expr, quad: Expr, slots: int) -> Buffer:
    """Return the four K of a ``quad`` in each of a group's rows, indexed by slot and then K."""
    values = T.alloc_local((slots, _VECTOR), "float32")
    loaded = T.alloc_local((_VECTOR,), "float32")
    for i in tuple(range(slots)):
        first_slot, k = (i, 0) if operand.k_major else (i // _VECTOR * _VECTOR, i % _VECTOR)
        vector = pin(stage + operand.vector_of(operand.row_of(group, first_slot), quad * _VECTOR + k))
        for v in T.vectorized(_VECTOR):
            loaded[v] = smem[vector * _VECTOR + v]
        for v in T.unroll(_VECTOR):
            values[(first_slot, v) if operand.k_major else (first_slot + v, k)] = loaded[v]
    return values


@macro
def _multiply(acc: Buffer, a: _Operand, b: _Operand, smem: Buffer, stage: Expr, side: int) -> None:
    """Add a stage to ``acc`` on the CUDA cores."""
    rows, columns = side // a.groups, side // b.groups
    for quad in T.unroll(_BLOCK_K // _VECTOR):
        a_values = _read(a, smem, stage, lane_id() // 4, quad, rows)
        b_values = _read(b, smem, stage, lane_id() % 4, quad, columns)
        for k in T.unroll(_VECTOR):
            for i in T.unroll(rows):
                for j in T.unroll(columns):
                    acc[i * columns + j] += a_values[i, k] * b_values[j, k]


@macro
def _multiply_tf32(acc: Buffer, a: _Operand, b: _Operand, smem: Buffer, stage: Expr, side: int) -> None:
    """Add a stage to ``acc`` on the tensor cores. A lane has one quad of K, and each MMA takes half of it."""
    slots = side // 8
    a_values = _read(a, smem, stage, lane_id() // 4, lane_id() % 4, slots)
    b_values = _read(b, smem, stage, lane_id() // 4, lane_id() % 4, slots)
    a_fragment = T.alloc_local((4,), "uint32")
    b_fragments = T.alloc_local((slots, 2), "uint32")
    for half in (0, 1):
        for j, r in tuple(product(range(slots), (0, 1))):
            b_fragments[j, r] = _round_to_tf32(b_values[j, 2 * half + r])
        for i in T.unroll(slots // 2):
            for r in T.unroll(4):
                a_fragment[r] = _round_to_tf32(a_values[2 * i + r % 2, 2 * half + r // 2])
            for j in T.unroll(slots):
                T.call_extern(
                    "void",
                    "mma_tf32",
                    T.access_ptr(acc[(i * slots + j) * 4], "rw", 4),
                    T.access_ptr(a_fragment[0], "r", 4),
                    T.access_ptr(b_fragments[j, 0], "r", 2),
                )


def _round_to_tf32(value: Expr) -> Expr:
    """Add half a step of TF32, since the tensor cores truncate. NaN and infinity stay as they are.

    ptxas does ``cvt`` in place, and then copies the operands together anew for each MMA.
    """
    power_of_two = T.reinterpret(T.reinterpret(value, "uint32") & T.uint32(0xFF800000), "float32")
    return T.reinterpret(cuda("fmaf", power_of_two, 2.0**-11, value), "uint32")


def _accumulator_coords(config: Float32Config, a: _Operand, b: _Operand, register: int) -> tuple[Expr, Expr]:
    """Return the row and the column of the tile that this thread holds in ``register``."""
    columns = config.warp_side // b.groups
    if not config.tf32:
        return a.row_of(lane_id() // 4, register // columns), b.row_of(lane_id() % 4, register % columns)
    mma, r = divmod(register, 4)
    row = a.row_of(lane_id() // 4, mma // columns * 2 + r // 2)
    return row, b.row_of(lane_id() % 4 * 2 + r % 2, mma % columns)


@macro
def _store(
    args: GemmArgs,
    smem: Buffer,
    pitch: int,
    a: _Operand,
    b: _Operand,
    batch: Expr,
    sliced: tuple[Expr, Expr] | None,
) -> None:
    """Store the tile: with its epilogue, or if ``sliced`` has the workspace and a slice, as it is there."""
    width = args.variant.store_alignment
    across = b.rows // width
    values = T.alloc_local((width,), "float32")
    thread = T.get_thread_binding()
    column = pin(b.start // width + thread % across)
    for step in T.unroll(a.rows * across // _THREADS, unroll_factor=4):
        i = step * (_THREADS // across) + thread // across
        row = a.start + i
        if T.And(row < args.m, column * width < args.n):
            for v in T.vectorized(width):
                values[v] = smem[i * pitch + thread % across * width + v]
            if sliced is None:
                for v in T.unroll(width):
                    values[v] = apply_epilogue_at(args, batch, row, column * width + v, values[v])
                for v in T.vectorized(width):
                    args.d[batch, row, column * width + v] = values[v]
            else:
                partials = vectors_at(sliced[0], width, "float32")
                target = pin(((sliced[1] * args.batch + batch) * args.m + row) * (args.n // width) + column)
                for v in T.vectorized(width):
                    partials[target, v] = values[v]
