"""The family's call specs and kernel interfaces.

Tensors are contiguous and aligned to 16 bytes, and outputs are new. A pair is a token and one of its experts,
numbered as the elements of ``ids``. Its place is the index of its row after the permutation. The family's
README has the formulas.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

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


@dataclass(frozen=True, kw_only=True)
class CombineCall(RowsCall):
    """Whether the weights count, and whether a residual is passed."""

    weighted: bool = True
    residual: bool = False


@dataclass(frozen=True, kw_only=True)
class ActivationCall(CallSpec):
    """Rows in ``dtype``, which are ``scaled`` if each has a factor: of its values, or of its results."""

    activation: str
    scaled: bool
    dtype: torch.dtype
    scales_output: bool = False


@dataclass(frozen=True, kw_only=True)
class GemvCall(CallSpec):
    """Tokens in ``dtype``, and weights in that, in MXFP4 or in FP8 with block scales.

    ``gate_up_bias``, ``down_bias`` and ``residual`` say which inputs are passed.
    """

    hidden: int
    inner: int
    top_k: int
    dtype: torch.dtype
    mxfp4: bool
    activation: str
    weights_on_input: bool
    gate_up_bias: bool
    down_bias: bool
    residual: bool
    fp8: bool = False


class Projection(NamedTuple):
    """``gate_up`` or ``down`` of all experts, with its outputs on axis 1. FP8 and MXFP4 have a ``scale``."""

    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None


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


class TopKBwdInterface(KernelInterface):
    """The gradient of top-k routing's weights."""

    request = TopKCall

    @abstractmethod
    def forward(
        self, grad_weights: Tensor, logits: Tensor, ids: Tensor, renormalize: bool, scale: float
    ) -> Tensor:
        """Return the gradient of the logits, given the experts that were chosen."""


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

    request = CombineCall

    @abstractmethod
    def forward(
        self, rows: Tensor, weights: Tensor, places: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """Return the sums. A place outside ``rows`` adds nothing, whatever its weight.

        Unless ``call.weighted``, each weight counts as 1. ``residual`` is passed only with ``call.residual``.
        """


class ActivationFwdInterface(KernelInterface):
    """The activation between an expert's two GEMMs."""

    request = ActivationCall

    @abstractmethod
    def forward(self, rows: Tensor, scales: Tensor | None) -> Tensor:
        """Return the activation, with any ``scales`` as the call says. A row has a multiple of 8 results."""


class ActivationBwdInterface(KernelInterface):
    """The gradients of that activation."""

    request = ActivationCall

    @abstractmethod
    def forward(self, grad_y: Tensor, rows: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return those of ``rows``, and of ``scales`` if there are any. There may be no columns."""


class ReorderFwdInterface(KernelInterface):
    """Each row's columns in the order of its expert."""

    request = RowsCall

    @abstractmethod
    def forward(self, rows: Tensor, offsets: Tensor, order: Tensor) -> Tensor:
        """Return the rows. The last expert's order also serves those past the last offset."""


class GemvFwdInterface(KernelInterface):
    """The experts of a few tokens, without a permutation."""

    request = GemvCall

    @abstractmethod
    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        gate_up: Projection,
        down: Projection,
        residual: Tensor | None,
        first_expert: int,
    ) -> Tensor:
        """Return each token's sum. The id of another rank's expert adds nothing, whatever its weight."""
