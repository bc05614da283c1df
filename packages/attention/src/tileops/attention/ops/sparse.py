"""DeepSeek's sparse attention (DSA): an indexer scores the keys, and each query attends to its best."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from tileops.attention.kernels.cache.indexer_write import IndexerWriteKernel
from tileops.attention.kernels.call_spec import (
    UNBOUNDED,
    CacheWriteCall,
    IndexerCacheWriteFwdInterface,
    IndexerCall,
    IndexerFwdInterface,
    Inputs,
    KVCompressCall,
    KVCompressFwdInterface,
    PagedIndexerCall,
    PagedIndexerFwdInterface,
    SparseAttentionBwdInterface,
    SparseAttentionCall,
    SparseAttentionFwdInterface,
    TopKSelectCall,
    TopKSelectFwdInterface,
)
from tileops.attention.kernels.decode.latent_wgmma import VALUE_DIM
from tileops.attention.kernels.sparse.compress import KVCompressKernel
from tileops.attention.kernels.sparse.indexer import IndexerKernel
from tileops.attention.kernels.sparse.listed_backward import ListedBackwardKernel
from tileops.attention.kernels.sparse.listed_latents import ListedLatentsKernel
from tileops.attention.kernels.sparse.paged_indexer import PagedIndexerKernel
from tileops.attention.kernels.sparse.top_k import TopKSelectKernel
from tileops.attention.ops.base import as_heads, as_pairs
from tileops.core import Kernel, KernelInterface, Op, tensor_core_roof
from tileops.tiles.host import check_count


class FP8LightningIndexerFwdOp(Op):
    """Score key ``n`` for query ``s`` as the sum over heads of ``weights[s, h] * relu(q[s, h] . k[n])``.

    Each key head has an equal, consecutive group of query heads, and scores of its own. Those are multiplied
    by any ``index_k_scale``; fold a scale of the queries into ``weights``. Keys before ``starts[s]``, and
    from ``ends[s]`` on, get -inf.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"indexer_wgmma": IndexerKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"indexer": IndexerFwdInterface}
    strided_inputs = ("index_k",)

    def roof_key(self) -> str:
        return tensor_core_roof(torch.float8_e4m3fn)

    def forward(
        self,
        index_q: Tensor,
        index_k: Tensor,
        weights: Tensor,
        starts: Tensor,
        ends: Tensor,
        index_k_scale: Tensor | None = None,
    ) -> Tensor:
        check_count(f"an input of {self.spec.name}", "heads in all", weights.numel())
        k = as_heads(as_pairs(index_k, torch.float16))
        call = IndexerCall(group=index_q.shape[2] // k.shape[2], device=k.device)
        logits: Tensor = self.kernel_for("indexer", call)(index_q, k, weights, starts, ends, index_k_scale)
        return logits


class FP8LightningIndexerPagedFwdOp(Op):
    """`FP8LightningIndexerFwdOp` for packed queries, on the cache of `IndexerKCacheWriteFwdOp`.

    Sequences are as in `MLAPagedFwdOp`, on pages of a multiple of 16 slots. A query has a logit for each
    position that the table has room for. It is -inf from the query's entry of ``ends`` on, which under a
    causal mask is its own position plus one, and from its sequence's length on. The batch may be padded:
    tokens past the last offset get only -inf.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"paged_indexer_wgmma": PagedIndexerKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"indexer": PagedIndexerFwdInterface}
    strided_inputs = ("k_cache", "k_scale_cache")

    def roof_key(self) -> str:
        return tensor_core_roof(torch.float8_e4m3fn)

    def forward(
        self,
        index_q: Tensor,
        k_cache: Tensor,
        k_scale_cache: Tensor,
        weights: Tensor,
        block_table: Tensor,
        cache_seqlens: Tensor,
        ends: Tensor,
        cu_seqlens_q: Tensor | None = None,
    ) -> Tensor:
        check_count(f"an input of {self.spec.name}", "heads in all", weights.numel())
        k = as_heads(as_pairs(k_cache.unsqueeze(2), torch.float16))
        call = PagedIndexerCall(
            group=index_q.shape[1],
            page_rows=math.gcd(k.shape[1], 64),
            decode=index_q.shape[0] <= block_table.shape[0],
            device=k.device,
        )
        places = block_table, cache_seqlens, ends, cu_seqlens_q
        logits: Tensor = self.kernel_for("indexer", call)(index_q, k, k_scale_cache, weights, *places)
        return logits


class IndexerKCacheWriteFwdOp(Op):
    """Quantize each token's ``index_k`` to FP8 (e4m3), and write it and its scale to the token's slot.

    The scale is the key's largest magnitude over 448. Slots are as in `PagedKVCacheWriteFwdOp`.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"indexer_write": IndexerWriteKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"write": IndexerCacheWriteFwdInterface}
    strided_inputs = ("index_k", "k_cache", "k_scale_cache")

    def forward(self, index_k: Tensor, k_cache: Tensor, k_scale_cache: Tensor, slot_mapping: Tensor) -> None:
        check_count(f"the cache of {self.spec.name}", "slots", k_scale_cache.numel())
        check_count(f"an input of {self.spec.name}", "tokens", index_k.shape[0])
        call = CacheWriteCall(
            slot_dtype=slot_mapping.dtype, quantize_from=index_k.dtype, device=index_k.device
        )
        written = as_heads(k_cache)
        self.kernel_for("write", call)(as_heads(index_k), written, k_scale_cache, slot_mapping)
        if written is not k_cache:
            k_cache.copy_(written)


class TopKSelectFwdOp(Op):
    """The positions of the ``top_k`` largest logits from ``starts`` up to ``ends``, ascending.

    A shorter range gives all its positions, then -1. Of equal logits the earliest win. NaN is largest.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"top_k_select": TopKSelectKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"select": TopKSelectFwdInterface}

    top_k: int

    def forward(self, logits: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        check_count(f"the logits of {self.spec.name}", "rows", starts.numel() * logits.shape[3])
        kernel = self.kernel_for("select", TopKSelectCall(device=logits.device))
        indices: Tensor = kernel(logits, starts, ends, self.top_k)
        return indices


class _SparseOp(Op):
    """The params and the kernel of attention over listed keys."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"listed_latents": ListedLatentsKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"attention": SparseAttentionFwdInterface}

    sm_scale: float | None = None

    def roof_key(self) -> str:
        return tensor_core_roof(self.last_call.indices["T"])

    def _attend(
        self, q: Tensor, keys: Tensor, indices: Tensor, sinks: Tensor | None, **paging: Any
    ) -> tuple[Tensor, Tensor]:
        kernel, inputs = self._prepare(q, keys, sinks, **paging)
        results: tuple[Tensor, Tensor] = kernel(inputs, indices)
        return results

    def _prepare(self, q: Tensor, keys: Tensor, sinks: Tensor | None, **paging: Any) -> tuple[Any, Inputs]:
        """Return the call's kernel and its inputs."""
        check_count(f"an input of {self.spec.name}", "heads in all", q.shape[:-1].numel())
        quantized = keys.dtype == torch.uint8
        k = as_heads(as_pairs(keys, q.dtype) if quantized else keys)
        call = SparseAttentionCall(
            dtype=q.dtype,
            width=q.shape[-1],
            paged=bool(paging),
            quantized=quantized,
            sinks_dtype=None if sinks is None else sinks.dtype,
            device=q.device,
        )
        scale = self.sm_scale or q.shape[-1] ** -0.5
        inputs = Inputs(q, k, q[..., :VALUE_DIM], scale, 0.0, UNBOUNDED, UNBOUNDED, sinks=sinks, **paging)
        return self.kernel_for("attention", call), inputs


class DSADenseFwdOp(_SparseOp):
    """Latent attention of each query over the keys that its list of ``indices`` names, and its log-sum-exp.

    All heads share the keys, whose first 512 elements are the values. An entry of -1, or of the number of
    keys, is skipped, and one that is listed twice counts twice. There is no other mask. ``sinks`` are as in
    `GQADenseFwdOp`. A query without keys gives zeros.

    Args:
        sm_scale: The factor of the scores. By default one over the root of the key size, unlike DeepSeek's.
    """

    strided_inputs = ("kv",)

    def forward(
        self, q: Tensor, kv: Tensor, indices: Tensor, sinks: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._attend(q, kv, indices, sinks)


class DSADenseBwdOp(_SparseOp):
    """The gradients of `DSADenseFwdOp` for q, kv and any sinks.

    That of ``kv`` is summed by float64 atomics, in no fixed order. So an element that lies almost exactly
    between two values of its dtype, or whose terms cancel, may differ in its last bits from run to run.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"listed_backward": ListedBackwardKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"attention": SparseAttentionBwdInterface}
    strided_inputs = ("kv",)

    def forward(
        self,
        grad_out: Tensor,
        q: Tensor,
        kv: Tensor,
        out: Tensor,
        lse: Tensor,
        indices: Tensor,
        grad_lse: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        kernel, inputs = self._prepare(q, kv, sinks)
        gradients: tuple[Tensor | None, ...] = kernel(inputs, indices, grad_out, grad_lse, out, lse)
        return gradients


class DSAPagedFwdOp(_SparseOp):
    """`DSADenseFwdOp` on the cache of `MLAPagedFwdOp`. Entries are positions in a sequence, and not slots.

    Those from ``cache_seqlens`` on are skipped too. A cache of uint8 has FlashMLA's rows of 656 bytes: 512
    FP8 (e4m3) values, a float32 scale for each 128 of them, and 64 bfloat16 values.
    """

    strided_inputs = ("kv_cache",)

    def forward(
        self,
        q: Tensor,
        kv_cache: Tensor,
        block_table: Tensor,
        cache_seqlens: Tensor,
        indices: Tensor,
        sinks: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        return self._attend(
            q, kv_cache.unsqueeze(2), indices, sinks, table=block_table, k_offsets=cache_seqlens
        )


class KVCompressFwdOp(Op):
    """Pool each whole window of tokens into one entry, as DeepSeek V4 does before its norm and RoPE.

    ``position_bias`` has a row for each token of a window. In each channel, an entry is the sum of its
    window's ``kv``, weighted by the softmax of ``gate + position_bias`` over the window.

    Args:
        overlap: Whether a token has twice the channels, of which the first half goes into the next window's
            entry, and the second half into its own window's. One softmax spans both.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"kv_compress": KVCompressKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"compress": KVCompressFwdInterface}
    strided_inputs = ("kv", "gate")

    overlap: bool = False

    def forward(self, kv: Tensor, gate: Tensor, position_bias: Tensor) -> Tensor:
        check_count(f"an input of {self.spec.name}", "tokens", kv.shape[:2].numel())
        call = KVCompressCall(
            dtype=kv.dtype,
            bias_dtype=position_bias.dtype,
            ratio=position_bias.shape[0],
            overlap=self.overlap,
            device=kv.device,
        )
        entries: Tensor = self.kernel_for("compress", call)(kv, gate, position_bias)
        return entries
