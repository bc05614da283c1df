"""Penalties for the tokens that a sequence already has."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface
from tileops.sampling.kernels.call_spec import Penalties, PenaltiesFwdInterface
from tileops.sampling.kernels.penalties import PenaltiesKernel
from tileops.sampling.ops.base import RowsOp


class ApplyPenaltiesFwdOp(RowsOp):
    """Return float32 logits after the repetition, frequency and presence penalties, in that order.

    ``counts`` says how often a sequence has generated each token, and ``in_prompt`` marks its prompt's.
    Row ``b`` of the logits uses row ``rows[b]`` of those, and gets no penalty if there is no such row.

    The repetition penalty divides a positive logit of a token in either, and multiplies a negative one. A
    generated token's logit then loses the frequency penalty times its count, and the presence penalty.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"penalties": PenaltiesKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"rows": PenaltiesFwdInterface}

    def forward(
        self,
        logits: Tensor,
        counts: Tensor,
        in_prompt: Tensor,
        rows: Tensor | None = None,
        repetition_penalty: Tensor | None = None,
        presence_penalty: Tensor | None = None,
        frequency_penalty: Tensor | None = None,
    ) -> Tensor:
        penalties = Penalties(repetition_penalty, presence_penalty, frequency_penalty)
        penalized: Tensor = self._kernel(logits, logits.shape[0], rows)(
            logits, counts, in_prompt, rows, penalties
        )
        return penalized
