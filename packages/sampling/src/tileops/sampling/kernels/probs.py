"""From probabilities to a token, in one pass of a cluster over its row."""

from functools import partial
from typing import Any

from torch import Tensor

from tileops.core import Program, program
from tileops.sampling.kernels import gumbel
from tileops.sampling.kernels.call_spec import ProbsDrawFwdInterface
from tileops.sampling.kernels.row_cluster import RowCluster, RowClusterKernel, SamplingVariant, launch
from tileops.tiles import Expr, T, macro
from tileops.tiles.host import row_stride
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import cuda


class ProbsDrawKernel(RowClusterKernel, ProbsDrawFwdInterface):
    """The probabilities need not add up to 1."""

    @staticmethod
    def program(variant: SamplingVariant, ctas: int) -> Program:
        return from_probs(variant, ctas)

    def forward(self, probs: Tensor, seeds: Tensor) -> Tensor:
        tokens = seeds.new_empty(seeds.shape)
        width = probs.shape[-1]
        self.kernel.on(probs)(probs, tokens, seeds, seeds.numel(), width, row_stride(probs, width))
        return tokens


@program(EXPLICIT_PASSES, by_address=True)
def from_probs(variant: SamplingVariant, ctas: int) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        probs: T.ptr, tokens: T.ptr, seeds: T.ptr, rows: T.int32, width: T.int32, stride: T.int64
    ):
        launch("from_probs", variant, ctas, rows, width, partial(_sample, probs, stride, seeds, tokens))

    return main


@macro
def _sample(probs: Expr, stride: Expr, seeds: Expr, result: Expr, cluster: RowCluster) -> None:
    tokens = vectors_at(result, 1, "int64")
    row = cluster.row_at(probs, cluster.row * stride)
    key = gumbel.key_of(vectors_at(seeds, 1, "int64")[cluster.row, 0])
    token = gumbel.sample(cluster, [row], key, partial(cuda, "__logf"))
    if cluster.is_leader:
        tokens[cluster.row, 0] = T.cast(token, "int64")
