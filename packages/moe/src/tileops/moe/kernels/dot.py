"""One CTA's dot products of a few weight rows, in 16 bits, FP8 or MXFP4, with a vector of activations.

Threads stride along K with 16-byte loads, and issue all loads of an iteration before they use the first.

The tensor cores do the arithmetic, since they take 16-bit pairs as they are and accumulate in float32. A lane
passes its weights of two rows as its part of A, and its activations as its part of B. Lanes ``4 g`` to
``4 g + 3`` hold rows ``g`` and ``g + 8`` of A and column ``g`` of B, so the diagonals of the result's two
halves have the dot products of each quad. The rest of it is dropped.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tileops.gemm.kernels.common import mxfp4
from tileops.moe.kernels import dot_fp8
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.mma import PTX_TYPES
from tileops.tiles.warp import lane_id

QUAD = 4
"""The lanes that share a partial sum."""
_WORDS = 4  # In a 16-byte vector.

# Predicated loads, which give zeros where they are off. Unlike a load under a branch, none waits for another.
PRELUDE = (
    mxfp4.PRELUDE
    + r"""
#define LOAD_VECTOR_IF(name, instruction) \
  __device__ __forceinline__ void name(unsigned* v, const void* source, int on) { \
    v[0] = v[1] = v[2] = v[3] = 0; \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p " instruction " {%0, %1, %2, %3}, [%4]; }" \
                 : "+r"(v[0]), "+r"(v[1]), "+r"(v[2]), "+r"(v[3]) : "l"(source), "r"(on) : "memory"); \
  }
LOAD_VECTOR_IF(load_weights_if, "ld.global.L1::no_allocate.v4.u32")
LOAD_VECTOR_IF(load_activations_if, "ld.global.v4.u32")
__device__ __forceinline__ unsigned load_byte_if(const void* source, int on) {
  unsigned byte = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u8 %0, [%1]; }"
               : "+r"(byte) : "l"(source), "r"(on) : "memory");
  return byte;
}
"""
)


class DotConfig(NamedTuple):
    """A CTA of ``threads`` owns ``rows`` rows, an even number. ``ctas_per_sm`` bounds its registers."""

    threads: int
    rows: int
    ctas_per_sm: int


@dataclass(frozen=True)
class DotOperands:
    """What a thread works on, as number ``lane`` of ``lanes`` that share rows of ``length`` vectors.

    ``weights`` and ``x`` are rows of four ``uint32``. All counts are in such vectors of weights.

    Attributes:
        dtype: That of the activations.
        scales: Those of MXFP4 weights, one for each vector; those of FP8 weights, one for each block; or None
            for weights in ``dtype``.
        start: Where the first row starts, as an ``int64``; and ``x_start``, where the activations do.
        row_offsets: Of each row from the first.
        active: Whether the thread loads anything. If not, its sums are zero.
        scale_starts: With FP8 weights, where the scales start of each equal run of the rows.
    """

    dtype: str
    weights: Buffer
    scales: Buffer
    x: Buffer
    start: Expr
    x_start: Expr
    row_offsets: Sequence[int]
    length: int
    lane: Expr
    lanes: int
    active: Expr
    scale_starts: Sequence[Expr] = ()

    @property
    def is_fp8(self) -> bool:
        return len(self.scale_starts) > 0

    @property
    def is_mxfp4(self) -> bool:
        return self.scales is not None and not self.is_fp8

    @property
    def x_vectors(self) -> int:
        """The vectors of activations that go with one of weights."""
        weights = dot_fp8.VECTOR if self.is_fp8 else mxfp4.BLOCK if self.is_mxfp4 else 8
        return weights // (4 if self.dtype == "float32" else 8)


@macro
def partial_sums(config: DotConfig, operands: DotOperands, after_first_loads: Callable[[], None]) -> Buffer:
    """Return shared memory that has, for each row, the partial sum of each quad of the CTA.

    ``after_first_loads`` runs once, when the first weights are under way and no activation has been read.
    """
    x_vectors = operands.x_vectors
    rows = tuple(range(config.rows))
    T.annotate_min_blocks_per_sm(config.ctas_per_sm)
    sums = T.alloc_shared((config.rows, config.threads // QUAD), "float32")
    weight_words = T.alloc_local((config.rows, _WORDS), "uint32")
    scale_bytes = T.alloc_local((config.rows,), "uint32")
    x_words = T.alloc_local((x_vectors * _WORDS,), "uint32")
    acc = T.alloc_local((2 * config.rows,), "float32")
    for r in T.unroll(2 * config.rows):
        acc[r] = 0

    # Mainloop.
    for iteration in T.unroll(ceil_div(operands.length, operands.lanes), unroll_factor=1):
        position = pin(iteration * operands.lanes + operands.lane)
        on = pin(T.Select(T.And(position < operands.length, operands.active), 1, 0))
        first = pin(operands.start + T.cast(position, "int64"))
        for r in rows:
            _load_if("weights", weight_words[r, 0], operands.weights[first + operands.row_offsets[r], 0], on)
            if operands.is_mxfp4:
                scale_bytes[r] = _load_byte_if(operands.scales, first + operands.row_offsets[r], on)
        block_scales = [_load_block_scale(operands, start, position) for start in operands.scale_starts]
        if iteration == 0:
            after_first_loads()
        x_first = pin((operands.x_start + T.cast(position, "int64")) * x_vectors)
        for i in tuple(range(x_vectors)):
            _load_if("activations", x_words[i * _WORDS], operands.x[x_first + i, 0], on)
        if operands.is_fp8:
            of_rows = [
                T.Select(on != 0, block_scales[r * len(block_scales) // config.rows], T.float32(0))
                for r in rows
            ]
            # With expert parallelism most warps have nothing loaded, and this arithmetic is not free.
            if T.call_extern("int32", "__any_sync", T.uint32(0xFFFFFFFF), on) != 0:
                dot_fp8.multiply(acc, weight_words, of_rows, x_words, operands.dtype)
        else:
            _multiply(operands.dtype, acc, weight_words, scale_bytes if operands.is_mxfp4 else None, x_words)

    # Quad g has its diagonal elements in lane g // 2, in the register of parity g % 2.
    quad = lane_id() // QUAD
    if lane_id() % QUAD == quad // 2:
        for r in rows:
            value = T.Select(quad % 2 == 0, acc[2 * r], acc[2 * r + 1])
            sums[r, T.get_thread_binding() // QUAD] = (
                mxfp4.rescale(operands.dtype, value) if operands.is_mxfp4 else value
            )
    T.sync_threads()  # Wait for every warp's sums.
    return sums


def _load_if(kind: str, target: Expr, source: Expr, on: Expr) -> None:
    pointer = T.access_ptr(target, "w", _WORDS)
    T.evaluate(T.call_extern("void", f"load_{kind}_if", pointer, T.address_of(source), on))


def _load_byte_if(source: Buffer, place: Expr, on: Expr) -> Expr:
    return T.call_extern("uint32", "load_byte_if", T.address_of(source[place, 0]), on)


def _load_block_scale(operands: DotOperands, start: Expr, position: Expr) -> Expr:
    """Past the row's end, this loads its last scale again."""
    block = T.min(position, operands.length - 1) // dot_fp8.BLOCK_LANES
    return pin(operands.scales[pin(start + T.cast(block, "int64")), 0])


@macro
def _multiply(dtype: str, acc: Buffer, weights: Buffer, scales: Buffer | None, x: Buffer) -> None:
    """Add the products of one vector of each row to ``acc``, which has two registers for a row."""
    ptx_type = PTX_TYPES[dtype]
    rows = tuple(range(int(weights.shape[0])))
    a = T.alloc_local((4,), "uint32")
    b = T.alloc_local((2,), "uint32")
    multipliers = [None if scales is None else pin(mxfp4.multiplier(dtype, scales[r])) for r in rows]
    for first_pair in tuple(range(0, int(x.shape[0]), 2)):
        for i in (0, 1):
            b[i] = _x_pair(x, first_pair + i, scales is not None)
        for first_row in rows[::2]:
            for i in (0, 1, 2, 3):
                r = first_row + i % 2
                a[i] = _weight_pair(dtype, weights, r, first_pair + i // 2, multipliers[r])
            T.ptx_mma(
                *("float32", "m16n8k16", "row", "col", ptx_type, ptx_type, "fp32"),
                *(a.data, 0, b.data, 0, acc.data, 2 * first_row, T.bool(False)),
            )


def _weight_pair(dtype: str, weights: Buffer, row: int, pair: int, multiplier: Expr | None) -> Expr:
    if multiplier is None:
        return weights[row, pair]
    return mxfp4.dequantize(dtype, weights[row, pair // 4], pair % 4, multiplier)


def _x_pair(x: Buffer, pair: int, quantized: bool) -> Expr:
    """Return the activations that go with a pair of weights. In MXFP4 those are four apart."""
    if not quantized:
        return x[pair]
    word = pair // 4 * 4 + pair % 4 // 2
    halves = 0x7632 if pair % 2 else 0x5410
    return T.call_pure_extern("uint32", "__byte_perm", x[word], x[word + 2], halves)
