"""Attention over a paged cache, and copies into and out of one."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tileops.attention.kernels.cache.cache_gather import CacheGatherKernel
from tileops.attention.kernels.cache.cache_write import CacheWriteKernel
from tileops.attention.kernels.call_spec import (
    CacheGatherCall,
    CacheGatherFwdInterface,
    CacheWriteCall,
    CacheWriteFwdInterface,
    FP8CacheWriteFwdInterface,
)
from tileops.attention.kernels.decode.cluster import ClusterDecodeKernel
from tileops.attention.kernels.decode.launcher import LatentWgmmaKernel, SplitKVKernel
from tileops.attention.kernels.forward.invariant import InvariantKernel
from tileops.attention.ops.base import ForwardOp, OutputOp, as_heads, as_pairs
from tileops.core import Kernel, KernelInterface, Op
from tileops.tiles.host import check_count

_STRIDED = ("q", "k_cache", "v_cache")


class GQAPagedLseFwdOp(ForwardOp):
    """`GQAPagedFwdOp`, and the log-sum-exp of each query's scores as ``(tokens, heads)``."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "cluster_decode": ClusterDecodeKernel,
        **ForwardOp.kernel_types,
    }
    strided_inputs = _STRIDED

    def forward(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        cache_seqlens: Tensor,
        cu_seqlens_q: Tensor,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        paging = {"q_offsets": cu_seqlens_q, "k_offsets": cache_seqlens, "table": block_table}
        return self._attend("paged", q, k_cache, v_cache, sinks=sinks, **paging)


class GQAPagedFwdOp(OutputOp):
    """`GQAVarlenFwdOp` with the keys and values in caches of ``(pages, page size, KV heads, head size)``.

    Sequence ``i`` has ``cache_seqlens[i]`` of them, those of its new tokens included, on the pages that row
    ``i`` of ``block_table`` begins with. Nothing else in the table or the caches is read.
    """

    stage = GQAPagedLseFwdOp
    strided_inputs = _STRIDED

    def forward(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        cache_seqlens: Tensor,
        cu_seqlens_q: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return self._output(q, k_cache, v_cache, block_table, cache_seqlens, cu_seqlens_q, sinks)


class GQAPagedFP8FwdOp(ForwardOp):
    """`GQAPagedLseFwdOp` on FP8 (e4m3) caches. ``cache_scales`` has the scales of keys and of values."""

    strided_inputs = _STRIDED

    def forward(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        cache_seqlens: Tensor,
        cu_seqlens_q: Tensor,
        cache_scales: Tensor,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        paging = {"q_offsets": cu_seqlens_q, "k_offsets": cache_seqlens, "table": block_table}
        pairs = (as_pairs(cache, q.dtype) for cache in (k_cache, v_cache))
        return self._attend("paged", q, *pairs, sinks=sinks, cache_scales=cache_scales, **paging)


class GQAPagedOutFwdOp(ForwardOp):
    """`GQAPagedLseFwdOp`, or with ``cache_scales`` `GQAPagedFP8FwdOp`, that writes its output to ``out``.

    It returns the log-sum-exp. The batch may be padded: tokens past the last offset get zeros, and -inf.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = GQAPagedLseFwdOp.kernel_types
    strided_inputs = _STRIDED

    def forward(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        cache_seqlens: Tensor,
        cu_seqlens_q: Tensor,
        out: Tensor,
        cache_scales: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        paging = {"q_offsets": cu_seqlens_q, "k_offsets": cache_seqlens, "table": block_table}
        caches = (one if cache_scales is None else as_pairs(one, q.dtype) for one in (k_cache, v_cache))
        return self._attend("paged", q, *caches, sinks=sinks, cache_scales=cache_scales, out=out, **paging)[1]


class _LatentOp(ForwardOp):
    """The params and the kernels of MLA."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "latent_wgmma": LatentWgmmaKernel,
        "split_kv": SplitKVKernel,
        "forward_invariant": InvariantKernel,
    }
    strided_inputs = ("q", "kv_cache")

    def __init__(
        self, sm_scale: float | None = None, latent_size: int = 512, *, target: str | None = None
    ) -> None:
        self.is_causal = True
        self.sm_scale = sm_scale
        self.latent_size = latent_size
        super().__init__(target=target)


class MLAPagedFwdOp(_LatentOp):
    """DeepSeek's latent attention: causal, with one key a token for all heads, whose start is its value.

    The cache is ``(pages, page size, key size)``; the rest is as in `GQAPagedFwdOp`. Without
    ``cu_seqlens_q``, each sequence has one query.

    Args:
        sm_scale: The factor of the scores. By default one over the root of the key size, unlike DeepSeek's.
        latent_size: The size of a value.
    """

    def forward(
        self,
        q: Tensor,
        kv_cache: Tensor,
        block_table: Tensor,
        cache_seqlens: Tensor,
        cu_seqlens_q: Tensor | None = None,
    ) -> Tensor:
        paging = {"q_offsets": cu_seqlens_q, "k_offsets": cache_seqlens, "table": block_table}
        return self._attend("paged", q, kv_cache.unsqueeze(2), self.latent_size, **paging)[0]


class MLAPagedOutFwdOp(_LatentOp):
    """`MLAPagedFwdOp` that writes its output to ``out``, and returns the log-sum-exp as ``(tokens, heads)``.

    With ``cache_scale`` the cache is FP8 (e4m3), and stands for its values times that. The batch may be
    padded: tokens past the last offset get zeros, and -inf.
    """

    def forward(
        self,
        q: Tensor,
        kv_cache: Tensor,
        block_table: Tensor,
        cache_seqlens: Tensor,
        out: Tensor,
        cu_seqlens_q: Tensor | None = None,
        cache_scale: Tensor | None = None,
    ) -> Tensor:
        paging = {"q_offsets": cu_seqlens_q, "k_offsets": cache_seqlens, "table": block_table}
        keys = kv_cache.unsqueeze(2)
        stored = (keys, self.latent_size)
        if cache_scale is not None:
            stored = (as_pairs(keys, q.dtype), self.latent_size // 2)
        return self._attend("paged", q, *stored, cache_scales=cache_scale, out=out, **paging)[1]


class PagedKVCacheWriteFwdOp(Op):
    """Copy each token's ``k`` and ``v`` to slot ``page * page size + offset`` of the caches.

    A token whose slot they do not have, such as -1, is skipped. No two tokens may have the same slot.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"cache_write": CacheWriteKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"write": CacheWriteFwdInterface}
    strided_inputs = ("k", "v", "k_cache", "v_cache")

    def forward(self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slot_mapping: Tensor) -> None:
        self._write(k, v, (k_cache, v_cache), slot_mapping)

    def _write(
        self, k: Tensor, v: Tensor, caches: tuple[Tensor, Tensor], slots: Tensor, *scales: Tensor
    ) -> None:
        check_count(f"the cache of {self.spec.name}", "slots", caches[0].shape[:2].numel())
        quantize_from = k.dtype if scales else None
        call = CacheWriteCall(slot_dtype=slots.dtype, quantize_from=quantize_from, device=k.device)
        written = [as_heads(cache) for cache in caches]
        self.kernel_for("write", call)(as_heads(k), as_heads(v), *written, slots, *scales)
        for cache, copy in zip(caches, written, strict=True):
            if copy is not cache:
                cache.copy_(copy)


class PagedKVCacheWriteFP8FwdOp(PagedKVCacheWriteFwdOp):
    """`PagedKVCacheWriteFwdOp` that quantizes ``k`` and ``v`` to FP8 (e4m3), divided by ``cache_scales``."""

    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"write": FP8CacheWriteFwdInterface}

    def forward(  # type: ignore[override]
        self,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slot_mapping: Tensor,
        cache_scales: Tensor,
    ) -> None:
        self._write(k, v, (k_cache, v_cache), slot_mapping, cache_scales)


class MLAKVCacheWriteFwdOp(Op):
    """Copy each token's ``latent``, and after it its ``k_rope``, to its slot in the cache of `MLAPagedFwdOp`.

    Slots are as in `PagedKVCacheWriteFwdOp`.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"cache_write": CacheWriteKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"write": CacheWriteFwdInterface}
    strided_inputs = ("latent", "k_rope", "kv_cache")

    def forward(self, latent: Tensor, k_rope: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
        self._write(latent, k_rope, kv_cache, slot_mapping)

    def _write(self, latent: Tensor, k_rope: Tensor, kv_cache: Tensor, slots: Tensor, *scale: Tensor) -> None:
        check_count(f"the cache of {self.spec.name}", "slots", kv_cache.shape[:2].numel())
        call = CacheWriteCall(
            slot_dtype=slots.dtype,
            quantize_from=latent.dtype if scale else None,
            one_scale=bool(scale),
            device=latent.device,
        )
        written = as_heads(kv_cache)
        # To the kernel, the two parts are the key and the value of a single head.
        parts = [as_heads(part).unsqueeze(1) for part in (latent, k_rope)]
        caches = written[:, :, None, : latent.shape[1]], written[:, :, None, latent.shape[1] :]
        self.kernel_for("write", call)(*parts, *caches, slots, *scale)
        if written is not kv_cache:
            kv_cache.copy_(written)


class MLAKVCacheWriteFP8FwdOp(MLAKVCacheWriteFwdOp):
    """`MLAKVCacheWriteFwdOp` that quantizes both parts to FP8 (e4m3), divided by ``cache_scale``."""

    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"write": FP8CacheWriteFwdInterface}

    def forward(  # type: ignore[override]
        self, latent: Tensor, k_rope: Tensor, kv_cache: Tensor, slot_mapping: Tensor, cache_scale: Tensor
    ) -> None:
        self._write(latent, k_rope, kv_cache, slot_mapping, cache_scale)


class PagedKVCacheGatherFwdOp(Op):
    """Copy sequences from a cache of ``(pages, page size, [heads,] size)`` into ``out``, end to end.

    Sequence ``i`` goes to rows ``cu_seqlens[i]`` to ``cu_seqlens[i + 1]``, from the pages that row ``i`` of
    ``block_table`` begins with. Rows from the last offset on become zeros.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"cache_gather": CacheGatherKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"gather": CacheGatherFwdInterface}
    strided_inputs = ("cache",)

    def forward(self, cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, out: Tensor) -> None:
        check_count(f"the output of {self.spec.name}", "tokens", out.shape[0])
        check_count(f"a token of {self.spec.name}", "elements", out.shape[1:].numel())
        heads = as_heads(cache if cache.dim() == 4 else cache.unsqueeze(2))
        self.kernel_for("gather", CacheGatherCall(device=out.device))(heads, block_table, cu_seqlens, out)
