"""A sigmoid in four instructions, for kernels that have few to spare on each element."""

from tileops.tiles import Expr, maths

PRELUDE = (
    maths.PRELUDE
    + r"""
__device__ __forceinline__ float reciprocal_flushed(float a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
"""
)


class _Flushed(maths.Quick):
    def sigmoid(self, x: Expr) -> Expr:
        return maths.cuda("reciprocal_flushed", 1 + maths.exp_flushed(-x))


def maths_for(dtype: str) -> maths.Precise:
    """Return the functions that are good enough for a result of ``dtype``. They need `PRELUDE`."""
    return maths.Precise() if dtype == "float32" else _Flushed()
