"""The gradient of grouped weights: the dense persistent schedule, with each group's own tokens as K.

A group's last K step must not see the next group's tokens. So the operands are described to TMA as a batch of
overlapping matrices of 64 rows, one from each token on. A short K step starts at a negative row of its
matrix, where TMA fills in zeros.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tileops.core import Kernel, per_bucket, program
from tileops.gemm.kernels.call_spec import Epilogue, GemmCall, GroupedWeightBwdInterface
from tileops.gemm.kernels.common import cost_model
from tileops.gemm.kernels.dense import persistent
from tileops.gemm.kernels.dense.arguments import GemmArgs, GemmVariant
from tileops.gemm.kernels.dense.persistent import BLOCK_K, GemmTMAKernel, PersistentConfig
from tileops.gemm.kernels.grouped.offsets import group_end
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.mainloop import Mainloop
from tileops.tiles.ptxas import warp_uniform


class GroupedWeightGradKernel(Kernel, GroupedWeightBwdInterface):
    """The persistent TMA and WGMMA schedule, with a K for each GEMM of the batch."""

    supported_archs = (90,)
    replayable = True
    by_bucket = True

    def __init__(self, dtype: torch.dtype, config: PersistentConfig, sm_count: int) -> None:
        self.init_config(config)
        self.kernel = grouped_weight_grad(dtype_name(dtype), config)
        self._sm_count = sm_count

    @classmethod
    def config_for(cls, call: GemmCall) -> PersistentConfig:
        return GemmTMAKernel.config_for(call)

    def forward(self, a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
        groups = len(offsets)
        k, m = a.shape
        n = b.shape[1]
        block_n = _block_n(k, self.config.block_ns, self._sm_count, groups, m, n)
        d = a.new_empty(groups, m, n)
        self.kernel.on(a)(a, b, d, offsets, groups, m, n, k, self._sm_count, block_n)
        return d


@per_bucket
def _block_n(tokens: int, block_ns: range, sm_count: int, groups: int, m: int, n: int) -> int:
    average = cost_model.Sizes(sm_count, groups, m, n, tokens // groups)
    return cost_model.best_persistent_block_n(average, block_ns)[1]


@program(EXPLICIT_PASSES, by_address=True)
def grouped_weight_grad(dtype: str, config: PersistentConfig) -> Any:
    variant = GemmVariant(
        dtype,
        trans_a=True,
        trans_b=False,
        epilogue=Epilogue(),
        load_alignment=8,
        store_alignment=8,
        joint=False,
    )

    def overlapping(address: Expr, tokens: Expr, columns: Expr) -> Buffer:
        stride = T.cast(columns, "int64")
        return T.make_tensor(address, (tokens, BLOCK_K, columns), dtype, (stride, stride, 1))

    # fmt: off
    @T.prim_func  # type: ignore[untyped-decorator]
    def gemm(  # type: ignore[no-untyped-def]
        a: T.ptr, b: T.ptr, d: T.ptr, offsets: T.ptr,
        groups: T.int32, m: T.int32, n: T.int32, k: T.int32, sm_count: T.int32, block_n: T.int32,
    ):
        grad = T.make_tensor(d, (groups, m, n), dtype, (T.cast(n, "int64") * m, T.cast(n, "int64"), 1))
        args = GemmArgs(
            variant, overlapping(a, k, m), overlapping(b, k, n), grad, groups, m, n, k, sm_count, block_n
        )
        persistent.schedule(args, config, _GroupedK(vectors_at(offsets, 1, "int32"), groups, k))
    # fmt: on

    return gemm


@dataclass(frozen=True)
class _GroupedK:
    """The `persistent.VariableK` of a batch whose GEMMs are the groups."""

    offsets: Buffer
    groups: Expr
    total_tokens: Expr

    def k_steps(self, batch: Expr) -> Expr:
        _, tokens = self._token_range(batch)
        return warp_uniform(_k_steps(tokens))

    def load(self, mainloop: Mainloop, batch: Expr, row: Expr, column: Expr) -> None:
        _load(mainloop, *self._token_range(batch), row, column)

    def _token_range(self, group: Expr) -> tuple[Expr, Expr]:
        """Return a group's first token, and how many it has."""
        start = group_end(self.offsets, group - 1, self.groups, self.total_tokens)
        end = group_end(self.offsets, group, self.groups, self.total_tokens)
        return start, pin(T.max(end - start, 0))


def _k_steps(tokens: Expr) -> Expr:
    return T.max(ceil_div(tokens, BLOCK_K), 1)  # An empty group takes one step of zeros.


@macro
def _load(mainloop: Mainloop, start: Expr, tokens: Expr, row: Expr, column: Expr) -> None:
    for step in T.unroll(_k_steps(tokens), unroll_factor=1):
        matrix = start + step * BLOCK_K
        k = T.min(tokens - (step + 1) * BLOCK_K, 0)  # Negative by the tokens that a last step lacks.
        mainloop.load((matrix, row), (matrix, column), k)
