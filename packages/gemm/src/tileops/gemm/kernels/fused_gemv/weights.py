"""The fused GEMV's weights: where a tile lies, its way into shared memory, and its MMAs.

A warp loads just what it multiplies, so only its own lanes wait for each other. Every column of the MMA's B
operand is the token. Within a K step the order of the inputs is free, so a lane takes whole vectors of both.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tileops.gemm.kernels.fused_gemv.arguments import ROW_BYTES, TILE_ROWS, Arguments, Layout
from tileops.gemm.kernels.swap_ab import int4
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.mma import PTX_TYPES
from tileops.tiles.warp import lane_id

PRELUDE = (
    int4.PRELUDE
    + r"""
// ptxas miscompiles a cp.async with a cache hint if it can put part of the shared address in a uniform
// register. After a shuffle it cannot.
__device__ __forceinline__ unsigned opaque_address(void* shared) {
  return __shfl_sync(0xffffffff, smem_ptr_to_uint(shared), threadIdx.x);
}
// Weights are read once. As evict-first, they leave activations and the KV cache in L2.
__device__ __forceinline__ void copy_vector(unsigned to, uint64_t from) {
  const uint64_t evict_first = 0x12F0000000000000ull;
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
               : : "r"(to), "l"(from), "l"(evict_first) : "memory");
}
__device__ __forceinline__ void prefetch_address(uint64_t from) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(from));
}
__device__ __forceinline__ unsigned upcast_fp8_pair(unsigned pair) {
  unsigned halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((unsigned short)pair));
  return halves;
}
"""
)
_PANEL_BYTES = 2048  # The int4 values of 64 rows by 64 inputs, of which a tile has a quarter.


class Tile(NamedTuple):
    """The addresses of a tile's first weight, scale and bias, and the rows of the weight that it is in."""

    values: Expr
    scales: Expr
    bias: Expr
    rows: Expr

    def of_lane(self, lane: Expr) -> "Tile":
        """Return the tile that another lane holds. A shuffle is never dropped, so there is none of None."""
        return Tile(*(None if value is None else pin(T.shfl_sync(value, lane)) for value in self))


def address_of(tensor: Buffer) -> Expr:
    return T.call_pure_extern("uint64", "reinterpret_cast<uint64_t>", tensor.data)


def offset(address: Expr, index: Expr, stride: Expr) -> Expr:
    """Return ``address + index * stride``, of factors that each fit 32 bits."""
    return address + T.cast(T.cast(index, "uint32"), "uint64") * T.cast(T.cast(stride, "uint32"), "uint64")


def prefetch(address: Expr) -> None:
    T.evaluate(T.call_extern("void", "prefetch_address", address))


def locate(layout: Layout, args: Arguments, index: Expr) -> Tile:
    """Return tile ``index`` of the weights, which count as one matrix."""
    variant = layout.variant
    weights = (args.first, args.second, args.third)[: variant.weights]
    starts: list[Expr] = [0, args.first.tiles, args.first.tiles + args.second.tiles]

    def select(choices: Sequence[Expr]) -> Expr:
        chosen = choices[0]
        for start, choice in zip(starts[1:], choices[1:], strict=False):
            chosen = T.Select(index >= start, choice, chosen)
        return pin(chosen)

    values = select([address_of(one.values) for one in weights])
    scales = select([address_of(one.scales) for one in weights])
    bias = select([address_of(one.bias) for one in weights])
    tile = select([index - start for start in starts[: len(weights)]])
    if variant.format == "int4":
        values = offset(
            offset(values, tile >> 2, variant.k // 64 * _PANEL_BYTES), tile & 3, _PANEL_BYTES // 4
        )
    else:
        values = offset(values, tile, TILE_ROWS * layout.k_blocks * ROW_BYTES)
    if variant.format == "block":
        scales = offset(scales, tile >> 3, 4 * layout.k_blocks)
    else:
        scales = offset(scales, tile, 4 * TILE_ROWS)
    rows = select([one.tiles * TILE_ROWS for one in weights])
    return Tile(pin(values), pin(scales), pin(offset(bias, tile, 2 * TILE_ROWS)), rows)


def _copy(target: Expr, address: Expr) -> None:
    T.evaluate(T.call_extern("void", "copy_vector", target, address))


def _shared_address(smem: Buffer, word: Expr) -> Expr:
    return pin(T.call_extern("uint32", "opaque_address", T.access_ptr(smem[word], "w", 4)))


def _factors_address(layout: Layout, tile: Tile, k_block: Expr, group: Expr) -> Expr:
    first_group = T.truncdiv(k_block * layout.groups, max(layout.variant.group_size // layout.block_k, 1))
    return offset(tile.scales, first_group + group, 4 * tile.rows)


@macro
def load_stage(layout: Layout, smem: Buffer, stage: Expr, tile: Tile, k_block: Expr) -> None:
    """Start copying a K step of a tile to the word ``stage``."""
    lane = lane_id()
    row_bytes = layout.k_blocks * ROW_BYTES
    if layout.variant.format == "int4":
        source = pin(offset(tile.values, k_block * (2 * _PANEL_BYTES) + lane * 16, 1))
        target = _shared_address(smem, stage + lane * 4)
        for panel in (0, 1):
            _copy(target + panel * 512, source + T.uint64(panel * _PANEL_BYTES))
        if lane < 4 * layout.groups:
            group = lane // 4 if layout.groups > 1 else 0
            factors = offset(_factors_address(layout, tile, k_block, group), lane % 4, 16)
            _copy(target + 4 * layout.weight_words, factors)
    else:
        # Eight lanes copy a row. Odd rows swap their halves, so that `multiply` meets no bank conflict.
        source = pin(offset(tile.values, lane // 8 * row_bytes + k_block * ROW_BYTES + lane % 8 * 16, 1))
        target = _shared_address(smem, stage + (lane ^ (lane // 8 % 2 * 4)) * 4)
        for i in (0, 1, 2, 3):
            _copy(target + i * 512, source + T.uint64(4 * i * row_bytes))


@macro
def prefetch_stage(layout: Layout, tile: Tile, k_block: Expr) -> None:
    """Prefetch what `load_stage` copies into L2, with 64 bytes for a lane."""
    lane = lane_id()
    if layout.variant.format == "int4":
        values = offset(tile.values, (k_block * 2 + lane // 8) * _PANEL_BYTES + lane % 8 * 64, 1)
        if lane < 16 + layout.groups:
            prefetch(T.Select(lane < 16, values, _factors_address(layout, tile, k_block, lane % 16)))
    else:
        prefetch(offset(tile.values, (lane // 2 * layout.k_blocks + k_block) * ROW_BYTES + lane % 2 * 64, 1))


def _scale_index(layout: Layout, i: Expr) -> Expr:
    """Return which of a tile's scales by blocks this thread, one of the tile's 16, takes in step ``i``."""
    return T.min(i * TILE_ROWS + lane_id() % TILE_ROWS, layout.k_blocks - 1)


@macro
def prefetch_scales(layout: Layout, tile: Tile) -> None:
    """Prefetch a tile's bias and FP8 scales into L2."""
    if layout.variant.bias:
        prefetch(tile.bias)
    if layout.variant.format == "row":
        prefetch(tile.scales)
    for i in tuple(range(layout.block_scales // TILE_ROWS)):
        prefetch(offset(tile.scales, _scale_index(layout, i), 4))


@macro
def load_block_scales(layout: Layout, tile: Tile) -> Buffer:
    """Return this thread's share of a tile's scales."""
    stored = T.make_tensor_from_addr(tile.scales, (layout.k_blocks,), "uint32")
    scales = T.alloc_local((layout.block_scales // TILE_ROWS,), "uint32")
    for i in T.unroll(scales.shape[0]):
        scales[i] = stored[_scale_index(layout, i)]
    return scales


@macro
def store_block_scales(layout: Layout, smem: Buffer, tile: Expr, scales: Buffer) -> None:
    """Put those where `multiply` finds them. Threads that have the same one store the same value."""
    for i in T.unroll(scales.shape[0]):
        smem[layout.weight_scales_start + tile * layout.block_scales + _scale_index(layout, i)] = scales[i]


@macro
def _read_vector(words: Buffer, at: int, smem: Buffer, vector: Expr) -> None:
    index = pin(vector)
    for v in T.vectorized(4):
        words[at + v] = smem[index * 4 + v]


@macro
def multiply(layout: Layout, smem: Buffer, stage: Expr, tile: Expr, k_block: Expr, acc: Buffer) -> None:
    """Add a stage times its inputs to ``acc``, which has rows ``lane // 4`` and ``lane // 4 + 8``."""
    lane = lane_id()
    kind = layout.variant.format
    mmas = layout.block_k // 16
    groups = layout.groups if kind == "int4" else 1
    chains = max(groups, 2)  # Independent accumulators, so that MMAs overlap.
    ptx_type = PTX_TYPES[layout.variant.operand_dtype]
    stored = T.alloc_local((layout.weight_words // 32,), "uint32")
    factors = T.alloc_local((2 * groups,), "uint32")
    a = T.alloc_local((4 * mmas,), "uint32")
    b = T.alloc_local((2 * mmas,), "uint32")
    partial = T.alloc_local((4 * chains,), "float32")

    # From shared memory to registers, in two halves along K.
    x_vector = (layout.x_start + k_block * (layout.block_k // 2)) // 4
    for half in (0, 1):
        if kind == "int4":
            _read_vector(stored, 4 * half, smem, (stage >> 2) + half * 32 + lane)
        else:
            vector = (stage >> 2) + lane // 4 * 8 + (half ^ (lane // 4 % 2)) * 4 + lane % 4
            _read_vector(stored, 4 * half, smem, vector)
            _read_vector(stored, 8 + 4 * half, smem, vector + 64)
        for i in tuple(range(mmas // 4)):
            _read_vector(b, half * mmas + 4 * i, smem, x_vector + (half * 4 + lane % 4) * (mmas // 4) + i)
    if kind == "int4":
        for i in tuple(range(2 * groups)):
            factors[i] = smem[stage + layout.weight_words + i * 8 + lane // 4]

    # Upcast, and multiply.
    for i in T.unroll(4 * chains):
        partial[i] = 0
    for mma in tuple(range(mmas)):
        for register in (0, 1, 2, 3):
            a[4 * mma + register] = _fragment(layout, stored, factors, mma, register)
        T.ptx_mma(
            *("float32", "m16n8k16", "row", "col", ptx_type, ptx_type, "fp32"),
            *(a.data, 4 * mma, b.data, 2 * mma, partial.data, 4 * (mma * chains // mmas), T.bool(False)),
        )

    # Promote to the accumulator, with any scales of this step.
    for row in (0, 1):
        for group in tuple(range(groups)):
            value = partial[2 * row] + partial[4 + 2 * row] if groups == 1 else partial[4 * group + 2 * row]
            if kind == "int4":
                scale = T.reinterpret(T.cast(factors[2 * group + row], "uint16"), layout.variant.dtype)
                acc[row] += value * T.cast(scale, "float32")
            elif kind == "block":
                x_scale = T.reinterpret(smem[layout.x_scales_start + k_block], "float32")
                word = smem[layout.weight_scales_start + tile * layout.block_scales + k_block]
                acc[row] += value * x_scale * T.reinterpret(word, "float32")
            else:
                acc[row] += value


def _fragment(layout: Layout, stored: Buffer, factors: Buffer, mma: int, register: int) -> Expr:
    """Return a register of an A fragment. They alternate between the lane's two rows."""
    variant = layout.variant
    pair, row = divmod(register, 2)
    if variant.format == "half":
        return stored[8 * row + 2 * mma + pair]
    if variant.format != "int4":
        return T.call_pure_extern("uint32", "upcast_fp8_pair", stored[8 * row + mma] >> 16 * pair)
    origin = T.call_pure_extern(
        "uint32", f"origin_{variant.dtype}", factors[mma * layout.groups // 8 * 2 + row]
    )
    return T.call_pure_extern("uint32", f"less_{variant.dtype}", stored[mma] >> 4 * register, origin)
