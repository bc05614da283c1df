"""The family's call specs and kernel interfaces.

Tensors are contiguous and aligned to 16 bytes, and outputs are new. A pair is a token and one of its experts,
numbered as the elements of ``ids``. Its place is the index of its row after the permutation. The family's
README has the formulas.
"""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from tileops.core import CallSpec, KernelInterface


@dataclass(frozen=True, kw_only=True)
class TopKCall(CallSpec):
    """Logits in ``dtype`` for ``experts`` experts, which fall into ``groups`` equal groups."""

    experts: int
    groups: int
    scoring: str
    biased: bool
    dtype: torch.dtype


@dataclass(frozen=True, kw_only=True)
class RowsCall(CallSpec):
    """A row of ``width`` values in ``dtype`` for each of ``pairs`` pairs."""

    pairs: int
    width: int
    dtype: torch.dtype

    @property
    def dynamic_fields(self) -> tuple[str, ...]:
        return ("pairs",)


class TopKFwdInterface(KernelInterface):
    """Top-k routing: each token's experts."""

    request = TopKCall

    @abstractmethod
    def forward(
        self,
        logits: Tensor,
        bias: Tensor | None,
        top_k: int,
        top_groups: int,
        renormalize: bool,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        """Return their weights and ids, the best first. NaN ranks first, and ties go to the lower id."""


class PermuteFwdInterface(KernelInterface):
    """The tokens' rows, sorted stably by expert."""

    request = RowsCall

    @abstractmethod
    def forward(
        self, x: Tensor, ids: Tensor, x_scale: Tensor | None, experts: int, first_expert: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the rows, the experts' end offsets, each pair's place or -1, and any rows of ``x_scale``.

        Rows past the last expert's are zeros. There may be no tokens, or no columns.
        """


class CombineFwdInterface(KernelInterface):
    """Each token's weighted sum of its rows."""

    request = RowsCall

    @abstractmethod
    def forward(self, rows: Tensor, weights: Tensor, places: Tensor) -> Tensor:
        """Return the sums. A place outside ``rows`` adds nothing, whatever its weight."""
