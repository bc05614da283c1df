"""Native sparse attention (NSA): over compressed keys, and over the blocks that those choose."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from tileops.attention.kernels.call_spec import (
    MAX_TOKENS,
    UNBOUNDED,
    Blocks,
    Inputs,
    NSABwdInterface,
    NSACall,
    NSAFwdInterface,
    NSATopKFwdInterface,
)
from tileops.attention.kernels.nsa.backward import NSABackwardKernel
from tileops.attention.kernels.nsa.forward import NSAForwardKernel
from tileops.attention.kernels.nsa.top_blocks import TopBlocksKernel
from tileops.attention.ops.base import as_heads
from tileops.core import Kernel, KernelInterface, Op, tensor_core_roof
from tileops.tiles.host import check_count

_MAX_STEP_KEYS = 64


class _NSAOp(Op):
    """The way from tensors to a kernel."""

    def roof_key(self) -> str:
        return tensor_core_roof(self.last_call.indices["T"])

    def _run(
        self,
        heads: tuple[Tensor, Tensor, Tensor],
        offsets: tuple[Tensor, Tensor],
        *more: Tensor | None,
        lists: tuple[Tensor, Tensor | None] | None = None,
    ) -> Any:
        """Call the kernel on q, k and v, the offsets of queries and keys, and ``more`` of its own."""
        q, k, v = map(as_heads, heads)
        if (tokens := max(q.shape[0], k.shape[0])) > MAX_TOKENS:
            raise ValueError(f"{self.spec.name} takes at most {MAX_TOKENS} tokens, got {tokens}")
        for tensor in q, k:
            check_count(f"an input of {self.spec.name}", "heads in all", tensor.shape[:-1].numel())
        params = self.params
        scale = params["sm_scale"] or q.shape[-1] ** -0.5
        right = 0 if params.get("is_causal", True) else UNBOUNDED
        inputs = Inputs(q, k, v, scale, 0.0, UNBOUNDED, right, q_offsets=offsets[0], k_offsets=offsets[1])
        blocks = Blocks(params["block_size"], *(lists or ()))
        call = NSACall(
            dtype=q.dtype,
            width=q.shape[-1],
            value_width=v.shape[-1],
            listed=lists is not None,
            step_keys=_MAX_STEP_KEYS if lists is None else math.gcd(blocks.size, _MAX_STEP_KEYS),
            top_k=params.get("top_k", 0),
            device=q.device,
        )
        return self.kernel_for("nsa", call)(inputs, blocks, *more)


class _ForwardOp(_NSAOp):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"nsa_forward": NSAForwardKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"nsa": NSAFwdInterface}

    block_size: int = 64
    sm_scale: float | None = None


class _BackwardOp(_NSAOp):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"nsa_backward": NSABackwardKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"nsa": NSABwdInterface}

    block_size: int = 64
    sm_scale: float | None = None


class NSACompressedVarlenFwdOp(_ForwardOp):
    """Attention of packed queries over one key and value for each finished block, and its log-sum-exp.

    A sequence's compressed keys go from ``cu_seqlens_cmp[i]`` to ``cu_seqlens_cmp[i + 1]``, and the query at
    position ``t`` sees the first ``(t + 1) // block_size`` of them. So one for an unfinished block may be
    there or not. Heads, padding and a query without keys are as in `GQAVarlenFwdOp`.

    Args:
        sm_scale: The factor of the scores. By default, one over the root of the head size.
    """

    strided_inputs = ("q", "k_cmp", "v_cmp")

    def forward(
        self, q: Tensor, k_cmp: Tensor, v_cmp: Tensor, cu_seqlens: Tensor, cu_seqlens_cmp: Tensor
    ) -> tuple[Tensor, Tensor]:
        results: tuple[Tensor, Tensor] = self._run((q, k_cmp, v_cmp), (cu_seqlens, cu_seqlens_cmp))
        return results


class NSACompressedVarlenBwdOp(_BackwardOp):
    """The gradients of `NSACompressedVarlenFwdOp`."""

    strided_inputs = ("q", "k_cmp", "v_cmp")

    def forward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k_cmp: Tensor,
        v_cmp: Tensor,
        out: Tensor,
        lse: Tensor,
        cu_seqlens: Tensor,
        cu_seqlens_cmp: Tensor,
        grad_lse: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        saved = grad_out, grad_lse, out, lse
        gradients: tuple[Tensor, ...] = self._run((q, k_cmp, v_cmp), (cu_seqlens, cu_seqlens_cmp), *saved)
        return gradients


class NSATopKVarlenFwdOp(_NSAOp):
    """For each token and KV head, the ``top_k`` blocks up to its own that matter most: ascending, then -1.

    The first block, the token's own and the one before that come first. The others rank by their probability
    in `NSACompressedVarlenFwdOp`, whose ``lse`` this takes, summed over the KV head's group. Of equal blocks
    the earliest win. Tokens past the last offset get only -1.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"nsa_top_blocks": TopBlocksKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"nsa": NSATopKFwdInterface}
    strided_inputs = ("q", "k_cmp")

    top_k: int = 16
    block_size: int = 64
    sm_scale: float | None = None

    def forward(
        self, q: Tensor, k_cmp: Tensor, lse: Tensor, cu_seqlens: Tensor, cu_seqlens_cmp: Tensor
    ) -> Tensor:
        k = as_heads(k_cmp)
        block_indices: Tensor = self._run((q, k, k), (cu_seqlens, cu_seqlens_cmp), lse)
        return block_indices


class NSAVarlenFwdOp(_ForwardOp):
    """Block-sparse self-attention over packed sequences, and its log-sum-exp.

    For each token and KV head, ``block_indices`` lists the blocks of its sequence that the token sees, in
    any order. A block that is listed twice counts once. Entries of -1, blocks past the sequence's end, and
    entries from any ``block_counts`` on are skipped. Heads, padding and a query without keys are as in
    `GQAVarlenFwdOp`.

    Args:
        block_size: A multiple of 16.
        sm_scale: The factor of the scores. By default, one over the root of the head size.
        is_causal: Whether a query sees no key after its own.
    """

    strided_inputs = ("q", "k", "v")

    is_causal: bool = True

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        block_indices: Tensor,
        cu_seqlens: Tensor,
        block_counts: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        lists = block_indices, block_counts
        results: tuple[Tensor, Tensor] = self._run((q, k, v), (cu_seqlens, cu_seqlens), lists=lists)
        return results


class NSAVarlenBwdOp(_BackwardOp):
    """The gradients of `NSAVarlenFwdOp`."""

    strided_inputs = ("q", "k", "v")

    is_causal: bool = True

    def forward(
        self,
        grad_out: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        block_indices: Tensor,
        cu_seqlens: Tensor,
        grad_lse: Tensor | None = None,
        block_counts: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        saved = grad_out, grad_lse, out, lse
        lists = block_indices, block_counts
        gradients: tuple[Tensor, ...] = self._run((q, k, v), (cu_seqlens, cu_seqlens), *saved, lists=lists)
        return gradients
