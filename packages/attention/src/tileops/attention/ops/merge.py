"""Joining results of attention over different keys."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tileops.attention.kernels.call_spec import MergeCall, MergeFwdInterface
from tileops.attention.kernels.decode.merge_states import MergeStatesKernel
from tileops.core import Kernel, KernelInterface, Op


class MergeAttentionStatesFwdOp(Op):
    """The output and log-sum-exp over two sets of keys, from those over each.

    A side whose log-sum-exp is -inf counts for nothing, whatever its output holds.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"merge_states": MergeStatesKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"merge": MergeFwdInterface}

    def forward(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
        call = MergeCall(dtype=out_a.dtype, width=out_a.shape[-1], device=out_a.device)
        results: tuple[Tensor, Tensor] = self.kernel_for("merge", call)(out_a, lse_a, out_b, lse_b)
        return results
