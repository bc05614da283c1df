"""The W4A16 mainloop of the swap-AB GEMM, which dequantizes the weight into WGMMA's A fragment in registers.

The int4 values of 64 outputs by 64 inputs are 512 words, four for each thread of a warpgroup. A word has the
thread's eight values of one WGMMA, in an order in which a shift and a mask give the two of a register. The
factors, which are each group's scale and zero point, arrive with the same stage, and lie after the stages.
"""

from dataclasses import replace

from tileops.gemm.kernels.swap_ab.arguments import SwapABArgs
from tileops.gemm.kernels.swap_ab.config import LONG_GROUP
from tileops.gemm.kernels.swap_ab.scheduler import WorkTile
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, tma, wgmma
from tileops.tiles.mainloop import Mainloop
from tileops.tiles.tile import SWIZZLE_BYTES, SWIZZLE_ELEMENTS, address

PANEL_ELEMENTS = 16
"""The 16-bit elements that hold a row's int4 values for a panel of 64 inputs."""
_PANEL_WORDS = 4  # A thread's packed words of a panel.
_FRAGMENT_REGISTERS = 16  # And what they become, as pairs of 16-bit values.
_FACTOR_BYTES = 4

# An int4 value in the mantissa of a magic number (1024 in float16, 128 in bfloat16) adds to it exactly. On
# pairs of values, `origin` gives the magic number plus the zero point, `less` each value minus the zero
# point, and `times` applies the scale. Only that last step rounds.
PRELUDE = r"""
#define FOUR_BITS(name, type, power) \
  __device__ __forceinline__ unsigned origin_##name(unsigned factors) { \
    unsigned zero = __byte_perm(factors, 0, 0x3232); \
    asm("add.rn." type " %0, %0, %1;" : "+r"(zero) : "r"(power)); \
    return zero; \
  } \
  __device__ __forceinline__ unsigned less_##name(unsigned codes, unsigned origin) { \
    asm("lop3.b32 %0, %0, 0x000f000f, %1, 0xea;" : "+r"(codes) : "r"(power)); \
    asm("sub.rn." type " %0, %0, %1;" : "+r"(codes) : "r"(origin)); \
    return codes; \
  } \
  __device__ __forceinline__ unsigned times_##name(unsigned values, unsigned scale) { \
    asm("mul.rn." type " %0, %0, %1;" : "+r"(values) : "r"(scale)); \
    return values; \
  }
FOUR_BITS(float16, "f16x2", 0x64006400)
FOUR_BITS(bfloat16, "bf16x2", 0x43004300)
"""


def stage_factor_bytes(args: SwapABArgs) -> int:
    """Return the size of one stage's scales and zero points: 0 unless the weight is int4."""
    return _groups_per_stage(args) * args.config.block_n * _FACTOR_BYTES if args.variant.int4 else 0


def _groups_per_stage(args: SwapABArgs) -> int:
    return max(SWIZZLE_ELEMENTS * args.config.panels // args.variant.int4_group_size, 1)


def packed_coords(position: Expr, thread: Expr) -> tuple[Expr, Expr]:
    """Return the output (of 64) and the input (of 16) of the value at a ``position`` of a thread's word."""
    row = thread // 32 * 16 + thread % 32 // 4 + position % 2 * 8
    column = position % 4 // 2 * 8 + thread % 4 * 2 + position // 4
    return row, column


def load_weights(
    args: SwapABArgs, mainloop: Mainloop, factors_start: int, tile: WorkTile, k_step: Expr
) -> None:
    """As the producer, start the TMA loads of the current stage's packed weights and factors."""
    pipeline = mainloop.pipeline
    block_n = args.config.block_n
    panels = args.config.panels
    group_size = args.variant.int4_group_size
    if group_size == LONG_GROUP:
        group = T.truncdiv(k_step * panels, args.scale_stride)
    else:
        stages_per_group = max(group_size // (SWIZZLE_ELEMENTS * panels), 1)
        group = k_step * _groups_per_stage(args) // stages_per_group

    def load(tensor: Buffer, box: tuple[int, ...], coords: tuple[Expr, ...], offset: Expr) -> None:
        strides = [2 * stride for stride in tensor.strides]
        descriptor = tma.tensor_map(tensor.data, args.variant.dtype, list(tensor.shape), strides, box)
        tma.issue_load(descriptor, coords, address(mainloop.smem, offset), pipeline.full_barrier)

    n_tile = tile.first_column // 64
    if args.variant.grouped:
        n_tile += tile.group * ceil_div(args.n, 64)
    load(
        args.weight,
        box=(block_n // 64, 4 * panels, 256),
        coords=(n_tile, 4 * panels * k_step, 0),
        offset=pipeline.offset,
    )
    load(
        args.weight_scale,
        box=(1, _groups_per_stage(args), 2 * block_n),
        coords=(tile.group, group, 2 * tile.first_column),
        offset=factors_start + pipeline.stage * stage_factor_bytes(args),
    )


@macro
def mma_loop(
    args: SwapABArgs, factors_start: int, mainloop: Mainloop, k_steps: Expr, acc: Buffer, width: int
) -> None:
    """The consumers' loop over K, for a tile of ``width`` tokens.

    Each half of a K step has fragments of its own, and is dequantized while the WGMMAs of the other run.
    """
    pipeline = mainloop.pipeline
    dtype = args.variant.dtype
    panels = args.config.panels
    groups = _groups_per_stage(args)
    chunks = max(panels, 2)
    chunk_registers = _FRAGMENT_REGISTERS * panels // chunks
    smem_words = T.view(mainloop.smem, (mainloop.smem.shape[0] // 4,), "uint32")
    packed = T.alloc_local((_PANEL_WORDS * panels,), "uint32")
    factors = T.alloc_local((groups, 2), "uint32")  # For each of this thread's two rows.
    fragments = [T.alloc_local((chunk_registers,), "uint32") for _ in range(chunks)]
    own_vector = pin(T.get_thread_binding() + mainloop.warp // 4 * 128 * (panels - 1))
    T.sync_warp()  # This tells ptxas that the warp has converged, so the loop can use uniform registers.
    for step in T.unroll(k_steps, unroll_factor=1):
        pipeline.consumer_wait()

        # From shared memory to registers: this thread's packed words and factors.
        vector = pin(pipeline.offset // 16 + own_vector)
        for panel in T.unroll(panels):
            for v in T.vectorized(_PANEL_WORDS):
                packed[_PANEL_WORDS * panel + v] = smem_words[(vector + 128 * panel) * _PANEL_WORDS + v]
        for i in T.unroll(2 * groups):
            row, _ = wgmma.accumulator_coords(i % 2 * 2, mainloop.warp)
            index = (pipeline.stage * groups + i // 2) * args.config.block_n + row
            factors[i // 2, i % 2] = smem_words[factors_start // 4 + index]

        for chunk in tuple(range(chunks)):
            # Dequantize. Registers alternate between the two rows.
            fragment = fragments[chunk]
            first = chunk * chunk_registers
            for r in tuple(range(first, first + chunk_registers)):
                factor = factors[r * groups // (_FRAGMENT_REGISTERS * panels), r % 2]
                fragment[r - first] = _dequantize(dtype, packed[r // 4], r % 4, factor)

            # Issue the WGMMAs.
            T.warpgroup_fence_operand(fragment, num_regs=chunk_registers)
            of_panel = tokens_descriptor(args, mainloop, first // _FRAGMENT_REGISTERS)
            descriptor = wgmma.advance_descriptor(of_panel, first % _FRAGMENT_REGISTERS // 2, 16)
            tokens = wgmma.Operand(replace(mainloop.b, mn=width, k=4 * chunk_registers), descriptor)
            wgmma.issue(acc, dtype, fragment, tokens, accumulate=True if chunk > 0 else step > 0)
            if (chunk + 1) % (chunks // 2) == 0:
                T.wait_wgmma(chunks // 2)  # Wait for the other half, which frees its fragments.
            if chunk + 1 == chunks // 2 and step > 0:
                pipeline.consumer_release_previous()
        pipeline.advance()
    T.wait_wgmma(0)
    T.warpgroup_fence_operand(acc, num_regs=width // 2)
    pipeline.consumer_release_previous()


def tokens_descriptor(args: SwapABArgs, mainloop: Mainloop, panel: int) -> Expr:
    """Return the descriptor of one panel of the current stage's tokens."""
    vectors = mainloop.pipeline.offset // 16 + panel * args.block_m * (SWIZZLE_BYTES // 16)
    return wgmma.advance_descriptor(mainloop.descriptors[1], vectors, 16)


def _dequantize(dtype: str, word: Expr, pair: int, factor: Expr) -> Expr:
    centred = _call(f"less_{dtype}", word >> pair * 4, _call(f"origin_{dtype}", factor))
    scale_in_both_halves = _call("__byte_perm", factor, 0, 0x1010)
    return _call(f"times_{dtype}", centred, scale_in_both_halves)


def _call(name: str, *arguments: Expr) -> Expr:
    return T.call_pure_extern("uint32", name, *arguments)
