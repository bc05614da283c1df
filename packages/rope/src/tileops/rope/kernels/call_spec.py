"""What a rotation is to the kernels that can serve it."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tileops.core import CallSpec, KernelInterface


@dataclass(frozen=True, kw_only=True)
class RotateCall(CallSpec):
    """Heads of ``width`` elements, whose first ``2 * angles`` are rotated in pairs.

    Attributes:
        width: The head size.
        angles: Half the rotary dimension, which is the width of the tables.
        interleaved: Whether a pair is two adjacent elements, and not two elements ``angles`` apart.
        inverse: Whether to rotate backwards, which gives the gradient.
        position_dtype: None if a token's position is its index in its sequence.
        weight_dtype: None if the heads are not normalised first.
        slot_dtype: None unless keys and values go to a cache.
        large: Whether the heads of all tokens are too many for a 32-bit index.
        unit_offset: Whether the norm scales by ``1 + weight``.
        normalize_v: Whether the values are normalised too, without a weight.
        sections, interleaved_sections: Those of `MRoPEFwdOp`. With sections, positions are ``(3, ...)``.
        strided_cache: Whether the caches are not contiguous; see `RotateIntoStridedCacheFwdInterface`.
    """

    width: int
    angles: int
    interleaved: bool
    inverse: bool
    dtype: torch.dtype
    table_dtype: torch.dtype
    position_dtype: torch.dtype | None
    weight_dtype: torch.dtype | None
    slot_dtype: torch.dtype | None
    large: bool
    eps: float
    unit_offset: bool = False
    normalize_v: bool = False
    sections: tuple[int, ...] | None = None
    interleaved_sections: bool = False
    strided_cache: bool = False


class Cached(NamedTuple):
    """What a write to the KV cache needs. ``v`` may be strided as ``k`` may; the others are contiguous."""

    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor


class RotateFwdInterface(KernelInterface):
    """The rotation of queries and keys, computed in float32 and rounded once."""

    request = RotateCall

    @abstractmethod
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Return new contiguous tensors like ``q`` and ``k``. A position outside the tables gives NaN.

        All tensors start on a 16-byte boundary. ``q`` and ``k`` are ``(..., tokens, heads, width)``, whose
        leading axes can be viewed as one. Each head is contiguous, and in a strided tensor it starts on such
        a boundary. One of the two may be empty. The other tensors are contiguous.
        """


class RotateIntoCacheFwdInterface(RotateFwdInterface):
    """That rotation, which also writes the keys and values to a paged KV cache."""

    @abstractmethod
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        cached: Cached | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return a new ``q``, and the key cache. A token whose slot is out of range is not written."""


class RotateIntoStridedCacheFwdInterface(RotateIntoCacheFwdInterface):
    """The same, for caches of under 2^31 slots that have equal strides, and may be strided as ``k`` may."""


class NormRotateBwdInterface(KernelInterface):
    """The gradients of a rotation after a norm. The call is that of the inverse rotation."""

    request = RotateCall

    @abstractmethod
    def forward(
        self,
        grads: tuple[Tensor, Tensor],
        inputs: tuple[Tensor, Tensor],
        weights: tuple[Tensor, Tensor],
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return new gradients of q, k and their weights. The pairs are as in `RotateFwdInterface`."""


@dataclass(frozen=True, kw_only=True)
class LongRowsCall(CallSpec):
    """LongRoPE's positions, of ``dtype``."""

    dtype: torch.dtype


class LongRowsFwdInterface(KernelInterface):
    """Each token's row in LongRoPE's tables, where the long table follows the short one."""

    request = LongRowsCall

    @abstractmethod
    def forward(self, positions: Tensor, table_rows: int, original_length: int) -> Tensor:
        """Return new int64 rows like the contiguous ``positions``, with -1 for one outside a table."""


@dataclass(frozen=True, kw_only=True)
class AlibiCall(CallSpec):
    """ALiBi's bias in ``dtype``, for positions of ``position_dtype``."""

    dtype: torch.dtype
    position_dtype: torch.dtype


class AlibiFwdInterface(KernelInterface):
    """Minus each head's slope times the distance between two positions."""

    request = AlibiCall

    @abstractmethod
    def forward(self, positions: Tensor, num_heads: int) -> Tensor:
        """Return a new ``(num_heads, tokens, tokens)`` tensor. ``positions`` is contiguous."""


@dataclass(frozen=True, kw_only=True)
class SinusoidalCall(CallSpec):
    """The params of `SinusoidalFwdOp`, for positions of ``position_dtype``."""

    dim: int
    base: float
    dtype: torch.dtype
    position_dtype: torch.dtype


class SinusoidalFwdInterface(KernelInterface):
    """The sine and the cosine of each position's angles, in adjacent columns."""

    request = SinusoidalCall

    @abstractmethod
    def forward(self, positions: Tensor) -> Tensor:
        """Return a new tensor with a row for each of the contiguous ``positions``."""
