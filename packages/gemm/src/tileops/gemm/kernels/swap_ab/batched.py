"""A batch of FP8 GEMMs on the swap-AB schedule, whose CTAs take the tiles of one matrix after another."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tileops.core import Kernel
from tileops.gemm.kernels.call_spec import BmmFP8FwdInterface, QuantizedGemmCall
from tileops.gemm.kernels.swap_ab.candidates import batched_candidates
from tileops.gemm.kernels.swap_ab.config import SwapABConfig, SwapABVariant, tiling_for
from tileops.gemm.kernels.swap_ab.kernel import SwapABKernel, gemm_swap_ab
from tileops.tiles.language import round_up


class BmmFP8Kernel(Kernel, BmmFP8FwdInterface):
    """`SwapABKernel`'s schedule, with the batch as a launch argument."""

    supported_archs = (90,)
    replayable = True
    by_bucket = True

    def __init__(self, variant: SwapABVariant, config: SwapABConfig, sm_count: int) -> None:
        self.init_config(config)
        self.kernel = gemm_swap_ab(variant, config)
        self._dtype: torch.dtype = getattr(torch, variant.dtype)
        self._sm_count = sm_count

    @classmethod
    def candidates(cls, call: QuantizedGemmCall) -> Sequence[SwapABConfig]:
        return batched_candidates(call)

    @classmethod
    def variant_for(cls, call: QuantizedGemmCall) -> SwapABVariant:
        return SwapABKernel.variant_for(call)._replace(batched=True)

    def forward(self, x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor) -> Tensor:
        batch, m, k = x.shape
        n = weight.shape[1]
        y = x.new_empty((batch, m, n), dtype=self._dtype)
        # The batch has as many tiles as one GEMM with all the weights, each padded to whole tiles.
        tiling = tiling_for(self.config, self._sm_count, 0, m, batch * round_up(n, self.config.block_n))
        tensors = x, weight, y, None, x_scale, weight_scale, None, None
        self.kernel.on(x)(*tensors, batch, m, n, k // 2, *tiling, 0)
        return y
