"""The fused GEMV's input, which every CTA prepares for itself: residual, norm weight and FP8 quantization.

The norm's ``1 / rms`` is a factor of the whole row, so with FP8 weights it joins the row's scale in the
epilogue. Quantized values stay in float16, which holds them exactly.
"""

from tileops.gemm.kernels.fused_gemv.arguments import VECTOR, Arguments, Layout
from tileops.gemm.kernels.fused_gemv.weights import address_of, offset, prefetch
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin
from tileops.tiles.maths import FP8_MAX, MIN_AMAX, cuda, upcast
from tileops.tiles.reduce import MAX, SUM, ReduceOp, warp_reduce
from tileops.tiles.warp import lane_id, warp_id

PRELUDE = (
    mma.PRELUDE
    + r"""
__device__ __forceinline__ unsigned pack_through_fp8(float low, float high) {
  unsigned halves;
  asm("{ .reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, %1, %2; cvt.rn.f16x2.e4m3x2 %0, pair; }"
      : "=r"(halves) : "f"(high), "f"(low));
  return halves;
}
"""
)


def _iterations(layout: Layout) -> tuple[int, ...]:
    return tuple(range(ceil_div(layout.variant.k // VECTOR, layout.threads)))


def _vector(layout: Layout, iteration: int) -> Expr:
    return iteration * layout.threads + T.get_thread_binding()


@macro
def prefetch_norm_weight(layout: Layout, args: Arguments) -> None:
    for i in T.unroll(ceil_div(layout.variant.k // 32, layout.threads)):
        if _vector(layout, i) < layout.variant.k // 32:
            prefetch(offset(address_of(args.norm_weight), _vector(layout, i), 64))


@macro
def load_row(layout: Layout, row: Buffer) -> Buffer:
    """Return this thread's vectors of a row. Past the end it loads the last one again."""
    values = T.alloc_local((len(_iterations(layout)), VECTOR), layout.variant.dtype)
    for i in _iterations(layout):
        vector = pin(T.min(_vector(layout, i), layout.variant.k // VECTOR - 1))
        for v in T.vectorized(VECTOR):
            values[i, v] = row[vector, v]
    return values


@macro
def add_residual(layout: Layout, args: Arguments, x: Buffer, residual: Buffer, cta: Expr) -> None:
    """Add ``residual`` to ``x``. The first CTA also stores the sum."""
    for i in _iterations(layout):
        for v in T.unroll(VECTOR):
            x[i, v] = T.cast(upcast(x[i, v]) + upcast(residual[i, v]), layout.variant.dtype)
        if cta == 0 and _vector(layout, i) < layout.variant.k // VECTOR:
            for v in T.vectorized(VECTOR):
                args.summed[_vector(layout, i), v] = x[i, v]


@macro
def store_input(layout: Layout, args: Arguments, smem: Buffer, x: Buffer, norm_weight: Buffer) -> Expr:
    """Write the MMAs' input to shared memory, and return the factor that is left for the epilogue."""
    variant = layout.variant
    vectors = variant.k // VECTOR
    values = T.alloc_local((len(_iterations(layout)), VECTOR), "float32")
    amax = T.alloc_local((len(_iterations(layout)),), "float32")
    squares = T.alloc_local((1,), "float32")
    factor = T.alloc_local((1,), "float32")
    words = T.alloc_local((4,), "uint32")

    # This thread's share of the row's statistics.
    squares[0] = 0
    for i in _iterations(layout):
        amax[i] = MIN_AMAX
        for v in T.unroll(VECTOR):
            values[i, v] = upcast(x[i, v])
        if variant.norm:
            squares[0] += T.Select(_vector(layout, i) < vectors, _sum_of_squares(values, i), T.float32(0))
            for v in T.unroll(VECTOR):
                weight = upcast(norm_weight[i, v]) + 1 if variant.unit_offset else upcast(norm_weight[i, v])
                values[i, v] = cuda("__fmul_rn", values[i, v], weight)
        for v in T.unroll(VECTOR):
            amax[i] = cuda("fmaxf", amax[i], T.abs(values[i, v]))

    # The whole row's.
    if variant.norm:
        _post(layout, smem, 0, squares[0], SUM)
    if variant.format == "row":
        for i in _iterations(layout)[1:]:
            amax[0] = cuda("fmaxf", amax[0], amax[i])
        _post(layout, smem, 1, amax[0], MAX)
    if variant.norm or variant.format == "row":
        T.sync_threads()  # Wait for every warp's statistics.
    factor[0] = 1
    if variant.norm:
        factor[0] = T.rsqrt(_collect(layout, smem, 0, SUM) * (1 / variant.k) + args.eps)
    row_scale = pin(_collect(layout, smem, 1, MAX) * (1 / FP8_MAX)) if variant.format == "row" else None

    # Quantize or round, and store.
    for i in _iterations(layout):
        vector = _vector(layout, i)
        if variant.format == "block":
            group_scale = pin(warp_reduce(amax[i], MAX, layout.block_k // VECTOR) * (1 / FP8_MAX))
            _quantize(words, values, i, group_scale)
            if vector < vectors and vector % 16 == 0:
                smem[layout.x_scales_start + vector // 16] = T.reinterpret(group_scale, "uint32")
        elif variant.format == "row":
            _quantize(words, values, i, row_scale)
        else:
            for w in T.unroll(4):
                words[w] = mma.pack(
                    variant.dtype, values[i, 2 * w] * factor[0], values[i, 2 * w + 1] * factor[0]
                )
        if vector < vectors:
            if variant.format == "int4":  # The packed weights have the MMA's own order of the inputs.
                for w in T.unroll(4):
                    smem[layout.x_start + vector // 8 * 32 + w * 8 + vector % 8] = words[w]
            else:
                for w in T.vectorized(4):
                    smem[layout.x_start + vector * 4 + w] = words[w]
    if variant.format == "row":
        factor[0] *= row_scale
    elif variant.format != "block":
        factor[0] = 1
    return factor[0]


def _sum_of_squares(values: Buffer, i: int) -> Expr:
    return sum(values[i, v] * values[i, v] for v in range(VECTOR))


@macro
def _post(layout: Layout, smem: Buffer, statistic: int, value: Expr, op: ReduceOp) -> None:
    of_warp = warp_reduce(value, op)
    smem[layout.statistics_start + statistic * layout.config.warps + warp_id()] = T.reinterpret(
        of_warp, "uint32"
    )


def _collect(layout: Layout, smem: Buffer, statistic: int, op: ReduceOp) -> Expr:
    warps = layout.config.warps
    word = smem[layout.statistics_start + statistic * warps + lane_id() % warps]
    return warp_reduce(T.reinterpret(word, "float32"), op, warps)


def _divide(value: Expr, scale: Expr, reciprocal: Expr) -> Expr:
    """Return ``value / scale`` as a division rounds it, so that ties go as in the quantization ops."""
    estimate = pin(value * reciprocal)
    return cuda("fmaf", cuda("fmaf", -estimate, scale, value), reciprocal, estimate)


@macro
def _quantize(words: Buffer, values: Buffer, i: int, scale: Expr) -> None:
    reciprocal = pin(cuda("__frcp_rn", scale))
    for w in (0, 1, 2, 3):
        pair = [_divide(values[i, 2 * w + v], scale, reciprocal) for v in (0, 1)]
        words[w] = T.call_pure_extern("uint32", "pack_through_fp8", *pair)
