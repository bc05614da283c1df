"""The corrected two-pass algorithm for a mean and a variance."""

from tileops.tiles import Buffer, Expr, T, macro, pin


@macro
def correct_mean(mean: Buffer, m2: Buffer, deviation_sum: Expr, count: Expr) -> Expr:
    """Correct ``mean[0]``, and the sum of squares ``m2[0]`` about it. Return the change of the mean.

    The rounding of a sum leaves a mean some ulps off, which a standard deviation as small as that would
    magnify. A mean below the standard deviation is left, since the deviations are rounded more than it is.
    """
    change = pin(T.Select(mean[0] * mean[0] * count > m2[0], deviation_sum / count, T.float32(0)))
    mean[0] += change
    m2[0] -= deviation_sum * change
    m2[0] = T.Select(m2[0] < 0, T.float32(0), m2[0])
    return change
