"""The family's call specs and kernel interfaces, and the constants of its formats.

Tensors are contiguous and aligned to 16 bytes, unless an interface says otherwise. Outputs are new and
contiguous. The family's README has the formulas.
"""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from tileops.core import CallSpec, KernelInterface

GROUP = 128
"""The length of a group that shares a scale, and each side of a block that does."""
QMAX = {"float8_e4m3fn": 448, "int8": 127}
"""The largest quantized value of each 8-bit dtype."""
MIN_AMAX = 2.0**-100
"""The floor of an absolute maximum (amax), so that even the scale of zeros can be divided by."""
MIN_INT4_SCALE = 2.0**-20
"""The floor of an int4 scale, which float16 has to hold."""
PACK_ORDER = {"gptq": (0, 1, 2, 3, 4, 5, 6, 7), "awq": (0, 4, 1, 5, 2, 6, 3, 7)}
"""The position of each of eight consecutive int4 values in their 32-bit word, counted from its low end."""
ZERO_POINT_OFFSET = {"gptq": 1, "awq": 0}
"""What a checkpoint subtracts from each zero point of a packed word. A smaller one borrows from the next."""


@dataclass(frozen=True, kw_only=True)
class ScaledCall(CallSpec):
    """Rows of ``width`` values in ``dtype``, and their FP8 or int8 form with its scales.

    Attributes:
        per: The granularity of the scales: ``"row"``, ``"group"``, ``"block"`` or ``"tensor"``.
        code_dtype: The dtype of the quantized values.
        source: ``"plain"``, or the op that is fused in before: ``"norm"``, ``"add_norm"``, ``"gate"``, or
            ``"smooth"``, which divides by a float32 weight.
        fixed: Whether the per-tensor scale is given (static quantization).
        whole_vectors: Whether the number of elements is a multiple of 8.
    """

    width: int
    per: str
    dtype: torch.dtype
    code_dtype: torch.dtype = torch.float8_e4m3fn
    scale_dtype: torch.dtype = torch.float32
    source: str = "plain"
    fixed: bool = False
    whole_vectors: bool = True


@dataclass(frozen=True, kw_only=True)
class Int4Call(CallSpec):
    """A weight in ``dtype``, and its int4 form in a checkpoint's ``layout``.

    Attributes:
        group_size: How many inputs share a scale; 0 where that follows from the tensors.
        indexed: Whether the call passes ``g_idx``.
    """

    layout: str
    dtype: torch.dtype
    scale_dtype: torch.dtype
    group_size: int = 0
    indexed: bool = False


class QuantizeFwdInterface(KernelInterface):
    """Quantization to FP8 or int8, with float32 scales."""

    request = ScaledCall

    @abstractmethod
    def forward(self, x: Tensor, fixed_scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the quantized values and their scales.

        Per row or group, ``x`` may have a row stride, as `tileops.tiles.host.as_rows` allows.
        """


class FusedQuantizeFwdInterface(KernelInterface):
    """Quantization per row or group, fused with the op that ``call.source`` names."""

    request = ScaledCall

    @abstractmethod
    def forward(
        self, x: Tensor, weight: Tensor | None, residual: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the quantized values, their scales, and ``x + residual`` if there is a residual.

        ``x`` and ``residual`` may have a row stride, as `tileops.tiles.host.as_rows` allows.
        """


class DequantizeFwdInterface(KernelInterface):
    """Dequantization from FP8 or int8."""

    request = ScaledCall

    @abstractmethod
    def forward(self, q: Tensor, scale: Tensor) -> Tensor:
        """Return each quantized value times its scale."""


class QuantizeInt4FwdInterface(KernelInterface):
    """Quantization of a weight to int4."""

    request = Int4Call

    @abstractmethod
    def forward(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the packed int4 values, the scales and the packed zero points."""


class DequantizeInt4FwdInterface(KernelInterface):
    """Dequantization of an int4 weight."""

    request = Int4Call

    @abstractmethod
    def forward(self, qweight: Tensor, scales: Tensor, qzeros: Tensor, g_idx: Tensor | None) -> Tensor:
        """Return the weight as ``(outputs, inputs)``. Entries of ``g_idx`` are clamped to the groups."""


# Compatibility only: the older names, which released backends import.
LARGEST = QMAX
LEAST_PEAK = MIN_AMAX
LEAST_STEP = MIN_INT4_SCALE
LEAST_ZERO = ZERO_POINT_OFFSET
NIBBLES = PACK_ORDER
