"""What the attention ops share: their params, and the way from tensors of any layout to a kernel's call."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import torch
from torch import Tensor

from tileops.attention.kernels.backward.backward_fused import BackwardFusedKernel
from tileops.attention.kernels.backward.backward_mma import BackwardMmaKernel
from tileops.attention.kernels.backward.backward_wgmma import BackwardWgmmaKernel
from tileops.attention.kernels.call_spec import (
    MAX_TOKENS,
    UNBOUNDED,
    AttentionBwdInterface,
    AttentionCall,
    AttentionFwdInterface,
    Inputs,
    max_decode_queries,
)
from tileops.attention.kernels.common.arguments import VECTOR, batch_of, strides_of
from tileops.attention.kernels.common.tma_copy import MAX_TOKEN_OFFSET
from tileops.attention.kernels.decode.launcher import SplitKVKernel
from tileops.attention.kernels.forward.forward_mma import ForwardMmaKernel
from tileops.attention.kernels.forward.forward_wgmma import ForwardWgmmaKernel
from tileops.core import Kernel, KernelInterface, Op, tensor_core_roof
from tileops.tiles.host import VECTOR_BYTES, check_count

_SHORT_QUERIES = 128
_NARROW_BAND = 2048
# With so few queries and keys, in one wave of decode tiles, prefill takes twice as long.
_TINY_QUERIES = 16
_TINY_KEYS = 512
_TINY_ROWS = 32 * 132
# A small decode step has a tile for each sequence and KV head. Beyond these limits `split_kv` is the faster.
_SMALL_DECODE_TILES = 32
_SMALL_TILE_ELEMENTS = 2**21  # Of keys and values.
_SMALL_DECODE_ELEMENTS = 2**24


def as_heads(tensor: Tensor) -> Tensor:
    """Return the tensor if a kernel can read its heads where they lie, and else a copy."""
    if tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0:
        return tensor
    *strides, last = tensor.stride()
    axes = zip(tensor.shape, strides, strict=False)
    whole_vectors = all(size <= 1 or (stride and stride % VECTOR == 0) for size, stride in axes)
    if last == 1 and whole_vectors and tensor.data_ptr() % VECTOR_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def as_pairs(cache: Tensor, dtype: torch.dtype) -> Tensor:
    """Return an FP8 cache as 16-bit elements of two values each, copied only if its layout needs it."""
    *strides, last = cache.stride()
    if last == 1 and not any(n % 2 for n in (*strides, cache.data_ptr())):
        with suppress(RuntimeError):  # Its storage may itself start at an odd address.
            return cache.view(dtype)
    return cache.new_empty(cache.shape).copy_(cache).view(dtype)


class AttentionOp(Op):
    """Attention in which each KV head serves an equal, consecutive group of query heads.

    The last query lines up with the last key. A query that sees no key gives zeros and a log-sum-exp of -inf.

    Args:
        is_causal: Whether a query sees no key after its own.
        window_size_left, window_size_right: How many keys before and after its own it sees; -1 for all.
        sm_scale: The factor of the scores. By default, one over the root of the head size.
        softcap: If given, a score ``s`` becomes ``softcap * tanh(s / softcap)``, before any bias.
    """

    is_causal: bool = False
    window_size_left: int = -1
    window_size_right: int = -1
    sm_scale: float | None = None
    softcap: float | None = None

    def roof_key(self) -> str:
        return tensor_core_roof(self.last_call.indices["T"])

    def _prepare(
        self,
        layout: str,
        q: Tensor,
        k: Tensor,
        v: Tensor | int,
        mask: Tensor | None = None,
        *,
        deterministic: bool = True,
        **others: Any,
    ) -> tuple[AttentionCall, Inputs]:
        """Return the call and its inputs. In MLA ``v`` is a number: how much of a key is its value."""
        q = as_heads(q)
        k = as_heads(k)
        left, right = self.window_size_left, 0 if self.is_causal else self.window_size_right
        inputs = Inputs(
            q=q,
            k=k,
            v=k[..., :v] if isinstance(v, int) else as_heads(v),
            scale=self.sm_scale or q.shape[-1] ** -0.5,
            cap=self.softcap or 0.0,
            left=left if 0 <= left < UNBOUNDED else UNBOUNDED,
            right=right if 0 <= right < UNBOUNDED else UNBOUNDED,
            mask=None if mask is None else _full_mask(mask, q),
            **others,
        )
        queries, heads, width = q.shape[-3:]
        keys, kv_heads, _ = k.shape[-3:]
        if max(queries, keys) > MAX_TOKENS:
            raise ValueError(f"{self.spec.name} takes at most {MAX_TOKENS} tokens, got {max(queries, keys)}")
        for tensor in (q,) if layout == "paged" else (q, k):
            check_count(f"an input of {self.spec.name}", "heads in all", tensor.shape[:-1].numel())
        group = heads // kv_heads
        batch = batch_of(inputs)
        latent = isinstance(v, int)
        if inputs.table is not None:
            keys *= inputs.table.shape[1]
        keys_each = keys // batch if layout == "packed" else keys
        has_window = min(inputs.left, inputs.right) < UNBOUNDED
        decode_rows = _decode_rows(layout, queries, keys, batch, heads, group, latent)
        call = AttentionCall(
            layout=layout,
            dtype=q.dtype,
            width=width,
            value_width=inputs.value_width,
            latent=latent,
            group=group,
            mask_dtype=None if mask is None else mask.dtype,
            mask_pairs=inputs.mask is not None and _has_pairs(inputs.mask),
            capped=self.softcap is not None,
            sinks_dtype=None if inputs.sinks is None else inputs.sinks.dtype,
            decode_rows=decode_rows,
            narrow_band=has_window and min(inputs.left + inputs.right, keys_each) <= _NARROW_BAND,
            empty=not (q.numel() and k.numel() and keys),
            page_rows=_page_rows(inputs) if layout == "paged" else 0,
            fp8_cache=inputs.cache_scales is not None,
            small_decode=layout == "paged" and not latent and _is_small_decode(inputs, keys),
            short_queries=layout == "dense" and not decode_rows and queries <= _SHORT_QUERIES,
            many_latent_rows=latent and queries // batch * group > 16,
            padded=inputs.out is not None and inputs.q_offsets is not None,
            deterministic=deterministic,
            device=q.device,
        )
        return call, inputs


def _decode_rows(
    layout: str, queries: int, keys: int, batch: int, heads: int, group: int, latent: bool
) -> int:
    """Return `AttentionCall.decode_rows`. MLA has no prefill kernel, so it always counts as decode."""
    if layout == "dense":
        is_decode = queries <= max_decode_queries(batch * queries, batch, heads, group)
        is_tiny = queries <= _TINY_QUERIES and keys <= _TINY_KEYS and batch * queries * heads <= _TINY_ROWS
        return _tile_rows(queries * group) if is_decode or is_tiny else 0
    if queries <= batch:  # The host knows no lengths, so decode is a batch of at most a token a sequence.
        return _tile_rows(group)
    return _tile_rows(queries // batch * group) if latent else 0


def _is_small_decode(inputs: Inputs, max_keys: int) -> bool:
    """Return `AttentionCall.small_decode` of a paged call, whose table has room for ``max_keys``."""
    tokens, _, width = inputs.q.shape
    batch = batch_of(inputs)
    tiles = batch * inputs.k.shape[2]
    if tokens > batch or tiles > _SMALL_DECODE_TILES:
        return False
    elements = min(max_keys, inputs.left + 1) * (width + inputs.value_width)
    return elements <= _SMALL_TILE_ELEMENTS and elements * tiles <= _SMALL_DECODE_ELEMENTS


def _tile_rows(rows: int) -> int:
    return 16 if rows <= 16 else 32


def _full_mask(mask: Tensor, q: Tensor) -> Tensor:
    """Return the mask with all four axes, and contiguous keys. A copy leaves out what is only broadcast."""
    if mask.stride(3) != 1 and mask.shape[3] > 1:
        distinct = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride()[:3])]
        mask = distinct.contiguous()
    return mask.expand(q.shape[0], q.shape[2], q.shape[1], -1)


def _has_pairs(mask: Tensor) -> bool:
    strides = [stride for size, stride in zip(mask.shape[:3], mask.stride(), strict=False) if size > 1]
    return not any(n % 2 for n in (*strides, mask.shape[3], mask.data_ptr() // mask.element_size()))


def _page_rows(inputs: Inputs) -> int:
    """Return `AttentionCall.page_rows`. TMA addresses all pages along one axis of tokens."""
    if not inputs.k.numel():  # It may have strides of 0.
        return 0
    pages, page_size = inputs.k.shape[:2]
    k = strides_of(inputs.k)
    v = strides_of(inputs.v)
    pitch = k.outer // k.token
    is_even = pages == 1 or (pitch > 0 and k.outer == pitch * k.token and v.outer == pitch * v.token)
    if not is_even or pages * pitch + page_size >= min(MAX_TOKEN_OFFSET, MAX_TOKENS * pages):
        return 0
    return min(page_size & -page_size, 128)


class ForwardOp(AttentionOp):
    """An op that is one call of the forward kernels."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "forward_wgmma": ForwardWgmmaKernel,
        "split_kv": SplitKVKernel,
        "forward_mma": ForwardMmaKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"attention": AttentionFwdInterface}

    def _attend(self, *given: Any, **named: Any) -> tuple[Tensor, Tensor]:
        call, inputs = self._prepare(*given, **named)
        out, lse = self.kernel_for("attention", call)(inputs)
        if inputs.out is not None and out is not inputs.out:  # A backend's kernel may return a new one.
            inputs.out.copy_(out)
        return out, lse


class TrainableOp(AttentionOp):
    """Attention that has gradients.

    Args:
        deterministic: Whether equal inputs must give gradients of equal bits. If not, the backward pass may
            take five GEMMs in place of seven, and add up the gradient of the queries in any order.
    """

    _: KW_ONLY
    deterministic: bool = True


class BackwardOp(TrainableOp):
    """An op that is one call of the backward kernels."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "backward_fused": BackwardFusedKernel,
        "backward_wgmma": BackwardWgmmaKernel,
        "backward_mma": BackwardMmaKernel,
    }
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"attention": AttentionBwdInterface}

    def _differentiate(self, saved: tuple[Any, ...], *given: Any, **named: Any) -> tuple[Tensor | None, ...]:
        call, inputs = self._prepare(*given, deterministic=self.deterministic, **named)
        gradients: tuple[Tensor | None, ...] = self.kernel_for("attention", call)(inputs, *saved)
        return gradients


class OutputOp(AttentionOp):
    """An op that calls ``stage``, which keeps the log-sum-exp for a backward pass, and returns its output."""

    stage: ClassVar[type[AttentionOp]]

    def __post_init__(self) -> None:
        self._stage = self.stage(**self.params, target=self.target)

    def _output(self, *inputs: Tensor | None) -> Tensor:
        out: Tensor = self._stage(*inputs)[0]
        return out
