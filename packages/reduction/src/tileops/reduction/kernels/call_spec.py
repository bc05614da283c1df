"""What a reduction is to the kernels that can serve it.

All tensors of a call are on ``call.device`` and start on a 16-byte boundary. They are contiguous unless an
interface says otherwise. Floats are computed in float32, and equal inputs give equal bits.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import CallSpec, KernelInterface
from tileops.tiles.broadcast import Pattern


class Cut(NamedTuple):
    """A tensor viewed as three axes, of which the middle one is reduced or scanned.

    With an ``inner`` of 1 the kernels work along rows, and else down columns.
    """

    outer: int
    length: int
    inner: int


@dataclass(frozen=True, kw_only=True)
class AxisCall(CallSpec):
    """What the calls share.

    Attributes:
        dtype: That of the input.
        cast: What its elements are converted to before anything else.
    """

    cut: Cut
    dtype: torch.dtype
    cast: torch.dtype

    @property
    def dynamic_fields(self) -> tuple[str, ...]:
        return ("cut.outer", "cut.length")


@dataclass(frozen=True, kw_only=True)
class ReduceCall(AxisCall):
    """One of the family's `reducers`, along ``cut``.

    Attributes:
        results: The dtype of each result.
        number: The reducer's scalar parameter, such as a variance's correction.
    """

    reducer: str
    results: tuple[torch.dtype, ...]
    number: float = 0.0


class ReduceFwdInterface(KernelInterface):
    """A reduction over any axes."""

    request = ReduceCall

    @abstractmethod
    def forward(self, x: Tensor, cuts: Sequence[Cut], shape: tuple[int, ...]) -> Sequence[Tensor]:
        """Return new results of ``shape``, which has elements.

        Args:
            x: Dense rows of ``length * inner`` elements, contiguous or a multiple of 16 bytes apart.
            cuts: ``call.cut``, whose length may be 0; then one for each further run of axes, of what is left.
        """


@dataclass(frozen=True, kw_only=True)
class ScanCall(AxisCall):
    """``reducer`` is ``sum`` or ``prod``. The result's dtype is ``cast``."""

    reducer: str


class ScanFwdInterface(KernelInterface):
    """The inclusive scan of a sum or product along an axis."""

    request = ScanCall

    @abstractmethod
    def forward(self, x: Tensor, cut: Cut) -> Tensor:
        """Return a new tensor of the shape of ``x``."""


@dataclass(frozen=True, kw_only=True)
class SoftmaxCall(AxisCall):
    """``form`` is ``softmax``, ``log_softmax``, or either with ``_bwd``. The result's dtype is ``cast``."""

    form: str


class SoftmaxFwdInterface(KernelInterface):
    """Softmax, its logarithm, or the gradient of either: one reduction along the axis, then each element."""

    request = SoftmaxCall

    @abstractmethod
    def forward(self, inputs: Sequence[Tensor], cut: Cut) -> Tensor:
        """Return a new tensor of the inputs' shape.

        ``inputs`` are ``(x,)``, or ``(grad_y, y)``. If ``inner`` is 1 and ``length`` a multiple of 16 bytes,
        they may be dense rows that lie any such multiple apart.
        """


@dataclass(frozen=True, kw_only=True)
class CrossEntropyCall(AxisCall):
    """Rows of logits, each with the index of its class. ``cast`` is the loss's dtype; ``inner`` is 1."""

    target_dtype: torch.dtype
    ignore_index: int
    reduction: str
    label_smoothing: float


class CrossEntropyFwdInterface(KernelInterface):
    """The loss. A class that is out of range, and not ignored, gives NaN."""

    request = CrossEntropyCall

    @abstractmethod
    def forward(self, logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return a new loss, and the ``peak``, ``log_total`` and ``counted`` that its gradient needs.

        These are each row's maximum, the logarithm of its sum of ``exp(logit - maximum)``, and for a mean
        the number of rows that are not ignored. ``logits`` are rows as `SoftmaxFwdInterface` takes them;
        there may be none.
        """


class CrossEntropyBwdInterface(KernelInterface):
    """The gradient of `CrossEntropyFwdInterface`."""

    request = CrossEntropyCall

    @abstractmethod
    def forward(
        self,
        logits: Tensor,
        target: Tensor,
        grad_loss: Tensor,
        peak: Tensor,
        log_total: Tensor,
        counted: Tensor | None,
    ) -> Tensor:
        """Return a new contiguous tensor like ``logits``, which are rows as in the forward pass."""


@dataclass(frozen=True, kw_only=True)
class LogSumExpBwdCall(CallSpec):
    """``pattern`` is that of the gradient, the input and the result, broadcast to the input's shape."""

    dtype: torch.dtype
    pattern: Pattern


class LogSumExpBwdInterface(KernelInterface):
    """``grad_y * exp(x - y)``."""

    request = LogSumExpBwdCall

    @abstractmethod
    def forward(self, grad_y: Tensor, x: Tensor, y: Tensor, sizes: Sequence[int]) -> Tensor:
        """Return a new tensor like ``x``. ``sizes`` goes with the pattern; see `tileops.tiles.broadcast`."""


@dataclass(frozen=True, kw_only=True)
class ReduceBwdCall(CallSpec):
    """One of the steps in `tileops.reduction.kernels.reduce.backward`, with a result of ``dtype``."""

    step: str
    dtype: torch.dtype
    pattern: Pattern


class ReduceBwdInterface(KernelInterface):
    """An elementwise step of a reduction's gradient."""

    request = ReduceBwdCall

    @abstractmethod
    def forward(
        self, shape: tuple[int, ...], sizes: Sequence[int], tensors: Sequence[Any], scalars: Sequence[float]
    ) -> Tensor:
        """Return a new tensor of ``shape``. The tensors are strided as the pattern and ``sizes`` say."""


class CumprodBwdInterface(KernelInterface):
    """The gradient of a cumulative product."""

    request = ScanCall

    @abstractmethod
    def forward(self, grad_y: Tensor, x: Tensor, y: Tensor, cut: Cut) -> Tensor:
        """Return a new tensor like ``x``. The other two are of the dtype ``cast``."""


class NLLLossFwdInterface(KernelInterface):
    """The negative log-likelihood. ``dtype`` and ``cast`` are both that of the tensors."""

    request = CrossEntropyCall

    @abstractmethod
    def forward(
        self, log_probs: Tensor, target: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return a new loss, and for a mean the sum of the rows' weights. There may be no rows."""


class NLLLossBwdInterface(KernelInterface):
    """The gradient of `NLLLossFwdInterface`."""

    request = CrossEntropyCall

    @abstractmethod
    def forward(
        self,
        log_probs: Tensor,
        target: Tensor,
        weight: Tensor | None,
        grad_loss: Tensor,
        counted: Tensor | None,
    ) -> Tensor:
        """Return a new tensor like ``log_probs``, whose values it does not read."""
