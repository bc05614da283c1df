"""The host code that the dense kernels share: from a call to a program, and from tensors to its arguments."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from tileops.core import Kernel, Program, per_bucket
from tileops.gemm.kernels.call_spec import GemmCall, JointGemmFwdInterface
from tileops.gemm.kernels.common.cost_model import Sizes
from tileops.gemm.kernels.dense.arguments import GemmVariant
from tileops.tiles.host import dtype_name


class GemmKernel(Kernel, JointGemmFwdInterface):
    """A schedule at one variant and config. No size is compiled in.

    Attributes:
        supports_joint: Whether it runs the ``further`` GEMMs in the same launch, and not one after another.
    """

    replayable = True
    by_bucket = True
    supports_joint: ClassVar[bool] = False

    def __init__(self, variant: GemmVariant, config: Any, sm_count: int) -> None:
        self.init_config(config)
        self.kernel = self.program(variant, config)
        self._variant = variant
        self._sm_count = sm_count

    @staticmethod
    @abstractmethod
    def program(variant: GemmVariant, config: Any) -> Program:
        """Return the schedule's program."""

    @classmethod
    @abstractmethod
    def config_for(cls, call: GemmCall) -> Any:
        """Return the config that serves ``call`` until it is tuned."""

    @classmethod
    def variant_for(cls, call: GemmCall) -> GemmVariant:
        return GemmVariant(
            dtype=dtype_name(call.dtype),
            trans_a=call.trans_a,
            trans_b=call.trans_b,
            epilogue=call.epilogue,
            load_alignment=call.alignment,
            store_alignment=1 if any(n % 8 for n in (call.n, *call.further)) else 8,
            joint=cls.supports_joint and bool(call.further),
        )

    def dynamic_block(self, sizes: Sizes) -> int:
        """Return the side of a tile that the schedule takes at run time, if there is one."""
        return 0

    def forward(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None = None,
        extra: torch.Tensor | None = None,
        further: Sequence[tuple[torch.Tensor, torch.Tensor | None]] = (),
    ) -> Any:
        if further and not self.supports_joint:
            return tuple(self.forward(a, *pair) for pair in ((b, bias), *further))
        variant = self._variant
        *batch_shape, a_rows, a_columns = a.shape
        *_, b_rows, b_columns = b.shape
        batch = batch_shape[0] if batch_shape else 1
        m, k = (a_columns, a_rows) if variant.trans_a else (a_rows, a_columns)
        n = b_rows if variant.trans_b else b_columns
        a_strides = a.stride()
        b_strides = b.stride()
        d = a.new_empty(*batch_shape, m, n)
        results = [d]
        further_arguments = []
        total_n = 2 * n if variant.epilogue.gated else n
        for weight, weight_bias in further:
            results.append(a.new_empty(m, len(weight)))
            further_arguments += [weight, results[-1], weight_bias, len(weight)]
            total_n += len(weight)
            if len(weight) > 1:  # All have one row stride, which a first one of a single row would not show.
                b_rows = len(weight)
                b_strides = weight.stride()
        if variant.trans_a:
            block = _block_by_k(k, self, batch, m, total_n)
        else:
            block = _block_by_m(m, self, batch, total_n, k)
        # The stride of an axis of one element may be anything.
        self.kernel.on(a)(
            *(a, b, d, bias, extra),
            *(batch, m, n, k),
            *(a_strides[0] if batch > 1 else 0, a_strides[-2] if a_rows > 1 else a_columns),
            *(b_strides[0] if batch > 1 else 0, b_strides[-2] if b_rows > 1 else b_columns),
            *(self._sm_count, block),
            *further_arguments,
        )
        return tuple(results) if further else d


@per_bucket
def _block_by_m(m: int, kernel: GemmKernel, batch: int, n: int, k: int) -> int:
    return kernel.dynamic_block(Sizes(kernel._sm_count, batch, m, n, k))


@per_bucket
def _block_by_k(k: int, kernel: GemmKernel, batch: int, m: int, n: int) -> int:
    return kernel.dynamic_block(Sizes(kernel._sm_count, batch, m, n, k))


def alignment_refusal(call: GemmCall) -> str | None:
    """Return why the operands cannot be read 16 bytes at a time, if they cannot."""
    if call.k == 0:
        return "needs K of at least 1"
    if call.alignment < 8:
        return f"needs the operands' rows to be multiples of 8 long, and they share only {call.alignment}"
    return None
