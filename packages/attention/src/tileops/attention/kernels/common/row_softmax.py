"""An online softmax in which no row's bits depend on the other rows of its warp."""

from functools import reduce

from tileops.tiles import Buffer, T, macro, pin
from tileops.tiles.maths import cuda, infinity
from tileops.tiles.online_softmax import LOG2E, OnlineSoftmax
from tileops.tiles.reduce import MAX, warp_reduce


class RowSoftmax(OnlineSoftmax):
    """A row's maximum is always its true one, so there is no vote on whether to raise it."""

    @macro
    def update(self, scores: Buffer, first: bool = False) -> None:
        scale_log2 = LOG2E if self.scale is None else pin(self.scale * LOG2E)
        self.corrected[0] = 1
        for half in (0, 1):
            own = tuple(r for r in range(int(scores.shape[0])) if r // 2 % 2 == half)
            block_max = warp_reduce(reduce(MAX.combine, [scores[r] for r in own]), MAX, 4)
            old_max = pin(self.row_max[half])
            self.row_max[half] = MAX.combine(old_max, block_max)
            origin = pin(T.Select(self.row_max[half] == -infinity(), T.float32(0), self.row_max[half]))
            factor = cuda("exp2_flushed", (old_max - origin) * scale_log2)
            self.correction[half] = T.Select(old_max == origin, T.float32(1), factor)
            for r in own:
                scores[r] = cuda("exp2_flushed", (scores[r] - origin) * scale_log2)
            block_sum = sum([scores[r] for r in own[1:]], scores[own[0]])
            self.row_sum[half] = cuda("fmaf", self.row_sum[half], self.correction[half], block_sum)
