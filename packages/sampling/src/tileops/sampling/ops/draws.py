"""Sampling tokens. A row's token follows from its seed, and is 0 if none has a chance. NaN has none."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface
from tileops.sampling.kernels.call_spec import (
    ChainFwdInterface,
    LogitsDrawFwdInterface,
    ProbsDrawFwdInterface,
    Settings,
)
from tileops.sampling.kernels.chain import ChainKernel
from tileops.sampling.kernels.logits import LogitsDrawKernel
from tileops.sampling.kernels.probs import ProbsDrawKernel
from tileops.sampling.ops.base import RowsOp
from tileops.tiles.host import as_rows


class SamplingFromLogitsFwdOp(RowsOp):
    """Divide by the temperature, apply top-k, top-p and min-p in that order, and sample the softmax.

    A temperature of 0 gives the first of the largest logits.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"from_logits": LogitsDrawKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"rows": LogitsDrawFwdInterface}
    strided_inputs = ("logits",)

    def forward(
        self,
        logits: Tensor,
        seeds: Tensor,
        temperature: Tensor | None = None,
        top_k: Tensor | None = None,
        top_p: Tensor | None = None,
        min_p: Tensor | None = None,
    ) -> Tensor:
        kernel = self._kernel(logits, seeds.numel(), top_k)
        settings = Settings(temperature, top_k, top_p, min_p)
        tokens: Tensor = kernel(as_rows(logits, logits.shape[-1]), seeds, settings)
        return tokens


class SamplingFromProbsFwdOp(RowsOp):
    """Sample in proportion to ``probs``, which need not add up to 1."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"from_probs": ProbsDrawKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"rows": ProbsDrawFwdInterface}
    strided_inputs = ("probs",)

    def forward(self, probs: Tensor, seeds: Tensor) -> Tensor:
        tokens: Tensor = self._kernel(probs, seeds.numel())(as_rows(probs, probs.shape[-1]), seeds)
        return tokens


class ChainSpeculativeSamplingFwdOp(RowsOp):
    """Turn tokens drawn from ``draft_probs`` into tokens that are distributed as ``target_probs``.

    Each is accepted with probability ``min(1, target / draft)``, up to the first that is rejected or is no
    token's id. In its place comes a sample of the residual distribution ``max(0, target - draft)``, or after
    the last one a bonus token from the target. Returns those tokens, padded with -1, and how many draft
    tokens were accepted.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"chain": ChainKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"rows": ChainFwdInterface}

    def forward(
        self, draft_probs: Tensor, draft_tokens: Tensor, target_probs: Tensor, seeds: Tensor
    ) -> tuple[Tensor, Tensor]:
        kernel = self._kernel(target_probs, seeds.shape[0], draft_tokens)
        results: tuple[Tensor, Tensor] = kernel(draft_probs, draft_tokens, target_probs, seeds)
        return results
