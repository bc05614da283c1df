"""Rotary position embedding of queries and keys, of shape ``(..., tokens, heads, head size)``."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY
from typing import Any, ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.rope.kernels.call_spec import (
    Cached,
    LongRowsCall,
    LongRowsFwdInterface,
    NormRotateBwdInterface,
    RotateCall,
    RotateFwdInterface,
    RotateIntoCacheFwdInterface,
    RotateIntoStridedCacheFwdInterface,
)
from tileops.rope.kernels.long_rows import LongRowsKernel
from tileops.rope.kernels.norm_grad import NormGradKernel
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
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        slots = cached[0].slots if cached else None
        call = self._call(q, k, cos, positions, q_weight, slots, **options)
        rotated: tuple[Tensor, Tensor] = self.kernel_for("strided" if call.strided_cache else "rotate", call)(
            _as_heads(q), _as_heads(k), cos, sin, positions, q_weight, k_weight, *cached
        )
        return rotated

    def _call(
        self,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        positions: Tensor | None,
        q_weight: Tensor | None,
        slots: Tensor | None = None,
        **options: Any,
    ) -> RotateCall:
        return RotateCall(
            width=q.shape[-1],
            angles=cos.shape[1],
            interleaved=self.interleaved,
            inverse=self.inverse,
            dtype=q.dtype,
            table_dtype=cos.dtype,
            position_dtype=None if positions is None else positions.dtype,
            weight_dtype=None if q_weight is None else q_weight.dtype,
            slot_dtype=None if slots is None else slots.dtype,
            large=max(q.numel(), k.numel()) >= 2**29 * q.shape[-1],
            eps=self.eps,
            device=q.device,
            **options,
        )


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


class _MultimodalOp(_RotateOp):
    sections: tuple[int, ...]
    interleaved_sections: bool = False
    interleaved: bool = False

    def _rotate_sections(self, *inputs: Any) -> tuple[Tensor, Tensor]:
        return self._rotate(*inputs, sections=self.sections, interleaved_sections=self.interleaved_sections)


class MRoPEFwdOp(_MultimodalOp):
    """`RoPEFwdOp` with three positions a token, ``(3, ..., tokens)``: its time, height and width.

    Args:
        sections: How many of the ``R`` pairs go by each, a config's ``mrope_section``. They follow one
            another, as in Qwen2.5-VL.
        interleaved_sections: Have the axes take turns, as in Qwen3-VL. Pair ``i`` goes by axis ``i % 3``
            while ``i // 3`` is below that axis's section, and else by time.
    """

    strided_inputs = ("q", "k")

    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._rotate_sections(q, k, cos, sin, positions)


class MRoPEBwdOp(_MultimodalOp):
    """The gradients of `MRoPEFwdOp` for q and k."""

    strided_inputs = ("grad_rotated_q", "grad_rotated_k")
    inverse = True

    def forward(
        self, grad_rotated_q: Tensor, grad_rotated_k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._rotate_sections(grad_rotated_q, grad_rotated_k, cos, sin, positions)


class _LongOp(_RotateOp):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"rotate": RotateKernel, "long_rows": LongRowsKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {
        "rotate": RotateFwdInterface,
        "rows": LongRowsFwdInterface,
    }

    original_length: int
    interleaved: bool = False

    def _rotate_long(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if positions is None:
            table = int(q.shape[-3] > self.original_length)
            return self._rotate(q, k, dense(cos[table]), dense(sin[table]), None)
        call = LongRowsCall(dtype=positions.dtype, device=q.device)
        rows = self.kernel_for("rows", call)(positions, cos.shape[1], self.original_length)
        return self._rotate(q, k, cos.flatten(0, 1), sin.flatten(0, 1), rows)


class LongRoPEFwdOp(_LongOp):
    """`RoPEFwdOp` with the ``(2, P, R)`` tables of `longrope_tables`, a short and a long one.

    Args:
        original_length: If any position of a call is at least this, all its tokens take the long table. That
            is the rule of transformers' Phi-3.
    """

    strided_inputs = ("q", "k")

    def forward(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._rotate_long(q, k, cos, sin, positions)


class LongRoPEBwdOp(_LongOp):
    """The gradients of `LongRoPEFwdOp` for q and k."""

    strided_inputs = ("grad_rotated_q", "grad_rotated_k")
    inverse = True

    def forward(
        self,
        grad_rotated_q: Tensor,
        grad_rotated_k: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self._rotate_long(grad_rotated_q, grad_rotated_k, cos, sin, positions)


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


class FusedQKNormRoPEBwdOp(_RotateOp):
    """The gradients of `FusedQKNormRoPEFwdOp` for q, k and the two weights. It recomputes the norms."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"norm_grad": NormGradKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gradient": NormRotateBwdInterface}
    strided_inputs = ("grad_rotated_q", "grad_rotated_k", "q", "k")
    inverse = True

    eps: float = 1e-6
    interleaved: bool = False

    def forward(
        self,
        grad_rotated_q: Tensor,
        grad_rotated_k: Tensor,
        q: Tensor,
        k: Tensor,
        q_weight: Tensor,
        k_weight: Tensor,
        cos: Tensor,
        sin: Tensor,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        kernel = self.kernel_for("gradient", self._call(q, k, cos, positions, q_weight))
        grads, inputs = ((_as_heads(a), _as_heads(b)) for a, b in ((grad_rotated_q, grad_rotated_k), (q, k)))
        found: tuple[Tensor, ...] = kernel(grads, inputs, (q_weight, k_weight), cos, sin, positions)
        return found


class FusedRoPECacheWriteFwdOp(_RotateOp):
    """Return the rotated ``q`` of packed tokens, and write the rotated ``k`` and the ``v`` to a paged cache.

    With weights, each head of q and k is normalised first, as in `FusedQKNormRoPEFwdOp`. A token goes to slot
    ``page * page size + offset``, unless that is out of range, as -1 is. No two may have the same slot.

    Args:
        unit_offset: Whether the norms scale by ``1 + weight``, as in Gemma 3.
        normalize_v: Whether each head of v is normalised too, without a weight, as in Gemma 4.
    """

    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {
        "rotate": RotateIntoCacheFwdInterface,
        "strided": RotateIntoStridedCacheFwdInterface,
    }
    strided_inputs = ("q", "k", "v", "k_cache", "v_cache")

    eps: float = 1e-6
    interleaved: bool = False
    _: KW_ONLY
    unit_offset: bool = False
    normalize_v: bool = False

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
        caches = k_cache, v_cache
        in_place = k_cache.stride() == v_cache.stride() and k_cache.shape[:2].numel() < 2**31
        keys, values = map(_as_heads if in_place else dense, caches)
        if keys.stride() != values.stride():
            keys, values = dense(keys), dense(values)
        cached = Cached(_as_heads(v), keys, values, slot_mapping)
        options = {
            "unit_offset": self.unit_offset,
            "normalize_v": self.normalize_v,
            "strided_cache": not keys.is_contiguous(),
        }
        rotated, _ = self._rotate(q, k, cos, sin, positions, q_weight, k_weight, cached, **options)
        for cache, written in zip(caches, (keys, values), strict=True):
            if written is not cache:
                cache.copy_(written)
        return rotated
