"""What each call of the family is to the kernels that can serve it.

Logits and probabilities are ``(..., width)``, in rows that are dense and evenly spaced from a 16-byte
boundary on. Every other tensor is contiguous. A setting has one value a row, or is None. The family's README
has the rules.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tileops.core import CallSpec, KernelInterface


class Settings(NamedTuple):
    """The sampling parameters, which say which of a row's logits are kept."""

    temperature: Tensor | None = None
    top_k: Tensor | None = None
    top_p: Tensor | None = None
    min_p: Tensor | None = None


class Penalties(NamedTuple):
    repetition: Tensor | None
    presence: Tensor | None
    frequency: Tensor | None


@dataclass(frozen=True, kw_only=True)
class RowsCall(CallSpec):
    """``rows`` rows of ``width`` values. ``index_dtype`` is that of any input of indices or ``top_k``."""

    rows: int
    width: int
    dtype: torch.dtype
    index_dtype: torch.dtype

    @property
    def dynamic_fields(self) -> tuple[str, ...]:
        return ("rows",)


class MaskFwdInterface(KernelInterface):
    """Logits, with -inf for those that the settings do not keep."""

    request = RowsCall

    @abstractmethod
    def forward(self, logits: Tensor, settings: Settings) -> Tensor:
        """Return a new contiguous tensor."""


class LogitsDrawFwdInterface(KernelInterface):
    """A token from the softmax of the logits that the settings keep."""

    request = RowsCall

    @abstractmethod
    def forward(self, logits: Tensor, seeds: Tensor, settings: Settings) -> Tensor:
        """Return the int64 tokens, which depend on each row's seed as the reference's do."""


class ProbsDrawFwdInterface(KernelInterface):
    """A token in proportion to its probability."""

    request = RowsCall

    @abstractmethod
    def forward(self, probs: Tensor, seeds: Tensor) -> Tensor:
        """Return the int64 tokens, which depend on each row's seed as the reference's do."""


class ChainFwdInterface(KernelInterface):
    """Accepting each sequence's draft tokens up to the first rejection, and sampling one more."""

    request = RowsCall

    @abstractmethod
    def forward(
        self, draft_probs: Tensor, draft_tokens: Tensor, target_probs: Tensor, seeds: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the tokens, padded with -1, and how many were accepted. All inputs are contiguous."""


class PenaltiesFwdInterface(KernelInterface):
    """Logits, less the penalties of the tokens that a sequence already has."""

    request = RowsCall

    @abstractmethod
    def forward(
        self, logits: Tensor, counts: Tensor, in_prompt: Tensor, rows: Tensor | None, penalties: Penalties
    ) -> Tensor:
        """Return new float32 logits. All inputs are contiguous."""
