"""Rotary position embedding of queries and keys, of shape ``(..., tokens, heads, head size)``."""

from collections.abc import Mapping
from contextlib import suppress
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.rope.kernels.call_spec import Cached, RotateCall, RotateFwdInterface, RotateIntoCacheFwdInterface
from tileops.rope.kernels.rotate import RotateKernel
from tileops.tiles.host import VECTOR_BYTES, dense


def _as_heads(tensor: Tensor) -> Tensor:
    """Return the tensor if its heads are contiguous and aligned, in whatever order, and else a copy."""
    if not tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0:
        with suppress(RuntimeError):  # Its leading axes may not be viewable as one.
            heads = tensor.view(-1, *tensor.shape[-3:])
            strides = [heads.stride(axis) for axis in range(3) if heads.shape[axis] > 1]
            misaligned = any(stride * tensor.element_size() % VECTOR_BYTES for stride in strides)
            if heads.stride(3) == 1 and not misaligned:
                return tensor
    return dense(tensor)


class _RotateOp(Op):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"rotate": RotateKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"rotate": RotateFwdInterface}
    inverse = False
    # Each op annotates those of these that are its params, in its own order.
    eps = 0.0
    interleaved = False

    def _rotate(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        *cached: Cached,
    ) -> tuple[Tensor, Tensor]:
        call = RotateCall(
            width=q.shape[-1],
            angles=cos.shape[1],
            interleaved=self.interleaved,
            inverse=self.inverse,
            dtype=q.dtype,
            table_dtype=cos.dtype,
            position_dtype=None if positions is None else positions.dtype,
            weight_dtype=None if q_weight is None else q_weight.dtype,
            slot_dtype=cached[0].slots.dtype if cached else None,
            large=max(q.numel(), k.numel()) >= 2**29 * q.shape[-1],
            eps=self.eps,
            device=q.device,
        )
        rotated: tuple[Tensor, Tensor] = self.kernel_for("rotate", call)(
            _as_heads(q), _as_heads(k), cos, sin, positions, q_weight, k_weight, *cached
        )
        return rotated


class RoPEFwdOp(_RotateOp):
    """Rotate the first ``2 * R`` elements of each head, by the row of the ``(P, R)`` tables for its token.

    Without ``positions``, a token's row is its index in its sequence. A position outside the tables
    gives NaN.

    Args:
        interleaved: Pair adjacent elements, as GPT-J does. Else ``i`` pairs with ``i + R``, as in Llama.
    """

    strided_inputs = ("q", "k")

    interleaved: bool = False

    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._rotate(q, k, cos, sin, positions)


class RoPEBwdOp(_RotateOp):
    """The gradients of `RoPEFwdOp` for q and k: the opposite rotation."""

    strided_inputs = ("grad_rotated_q", "grad_rotated_k")
    inverse = True

    interleaved: bool = False

    def forward(
        self,
        grad_rotated_q: Tensor,
        grad_rotated_k: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self._rotate(grad_rotated_q, grad_rotated_k, cos, sin, positions)


class FusedQKNormRoPEFwdOp(_RotateOp):
    """`RoPEFwdOp` after an RMS norm of each head, as in Qwen3, with no rounding between the two."""

    strided_inputs = ("q", "k")

    eps: float = 1e-6
    interleaved: bool = False

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self._rotate(q, k, cos, sin, positions, q_weight, k_weight)


class FusedRoPECacheWriteFwdOp(_RotateOp):
    """Return the rotated ``q`` of packed tokens, and write the rotated ``k`` and the ``v`` to a paged cache.

    With weights, each head of q and k is normalised first, as in `FusedQKNormRoPEFwdOp`. A token goes to slot
    ``page * page size + offset``, unless that is out of range, as -1 is. No two may have the same slot.
    """

    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"rotate": RotateIntoCacheFwdInterface}
    strided_inputs = ("q", "k", "v")

    eps: float = 1e-6
    interleaved: bool = False

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slot_mapping: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
    ) -> Tensor:
        cached = Cached(_as_heads(v), k_cache, v_cache, slot_mapping)
        return self._rotate(q, k, cos, sin, positions, q_weight, k_weight, cached)[0]
