"""What each call of the family is to the kernels that can serve it.

A tensor of heads is ``(batch, tokens, heads, size)`` in the dense layout and ``(tokens, heads, size)`` in the
others, where a paged cache is ``(pages, page size, heads, size)``. Each head is dense and starts on a 16-byte
boundary, and no axis of more than one element has a stride of 0.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tileops.core import CallSpec, KernelInterface

UNBOUNDED = 2**30
"""The side of a window that has no limit."""
MAX_TOKENS = 2**29
MAX_NARROW_HEAD = 256
"""The widest head whose accumulator fits one warp's registers. Several warps split a wider one."""
_DECODE_ROWS = 64
_MANY_SEQUENCE_HEADS = 128  # About one for each SM.


def max_decode_queries(tokens: int, batch: int, heads: int, group: int) -> int:
    """Return the most queries of a sequence that counts as decode, in a batch of ``tokens`` in all.

    Prefill has a tile for each query head, however few its queries. Decode packs a KV head's queries into
    tiles of 16 or 32 rows, which each take longer. So prefill has less work from some 16 queries on, if
    there are the sequences to fill the GPU, and decode has less up to 8.
    """
    if group >= 16:
        return 8
    most = _DECODE_ROWS // max(group, 1)
    return 16 if most > 16 and tokens > 16 * batch and batch * heads >= _MANY_SEQUENCE_HEADS else most


class Inputs(NamedTuple):
    """The tensors of one attention, and the numbers that are not compiled in.

    Attributes:
        cap: The softcap, or 0 for none.
        left, right: How many keys before and after its own a query sees. The last query's own is the last.
        mask: ``(batch, heads, queries, keys)``, with a stride of 1 on the last axis and any on the others.
        q_offsets: Where each sequence's queries start, and the last one ends. None for one each.
        k_offsets: The same for packed keys; for paged ones, how many each sequence has.
        table: The block table of a paged cache.
        cache_scales: The scales of keys and of values, if the cache is FP8. Each element of ``k`` and ``v``
            is then a pair of FP8 values. In MLA there is one scale for both.
        out: The contiguous tensor to write the output to, if it is not to be a new one.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    cap: float
    left: int
    right: int
    mask: Tensor | None = None
    sinks: Tensor | None = None
    q_offsets: Tensor | None = None
    k_offsets: Tensor | None = None
    table: Tensor | None = None
    cache_scales: Tensor | None = None
    out: Tensor | None = None

    @property
    def value_width(self) -> int:
        return self.v.shape[-1] * (1 if self.cache_scales is None else 2)


@dataclass(frozen=True, kw_only=True)
class AttentionCall(CallSpec):
    """Attention of some layout and head size, at any lengths.

    Attributes:
        layout: ``dense``, ``packed`` or ``paged``.
        width, value_width: The head size of queries and keys, and that of values.
        latent: Whether each value is the first ``value_width`` elements of its key.
        group: Query heads for each KV head.
        mask_pairs: Whether the mask's elements can be read two at a time.
        capped: Whether there is a softcap.
        decode_rows: 0 for prefill, where sequences have many queries. In decode, reading the keys is most of
            the work, and this is the rows of a tile: 16 if a KV head serves at most that many, or 32.
        narrow_band: Whether a causal mask or a window leaves each query at most a few thousand keys.
        empty: Whether there are no queries or no keys at all.
        page_rows: The largest power of two, up to 128, that divides the page size. 0 unless the stride of
            pages is a multiple of that of tokens, the same for keys and values.
        fp8_cache: Whether the cache is FP8.
        small_decode: Whether this is paged decode of so few tokens and keys that latency decides its time.
        short_queries: Whether this is dense prefill of at most 128 queries a sequence.
        many_latent_rows: Whether in MLA the mean sequence has more than 16 queries times heads.
        padded: Whether a paged batch may have tokens past its last offset, as a packed one always may.
        deterministic: Whether equal inputs must give gradients of equal bits.
    """

    layout: str
    dtype: torch.dtype
    width: int
    value_width: int
    latent: bool
    group: int
    mask_dtype: torch.dtype | None
    mask_pairs: bool
    capped: bool
    sinks_dtype: torch.dtype | None
    decode_rows: int
    narrow_band: bool
    empty: bool
    page_rows: int
    fp8_cache: bool = False
    small_decode: bool = False
    short_queries: bool = False
    many_latent_rows: bool = False
    padded: bool = False
    deterministic: bool = True

    @property
    def coded(self) -> bool:
        """The older name of ``fp8_cache``."""
        return self.fp8_cache


class AttentionFwdInterface(KernelInterface):
    """Softmax attention, with scores and accumulators in float32."""

    request = AttentionCall

    @abstractmethod
    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the contiguous output and log-sum-exp. A query that sees nothing gets 0 and -inf.

        Both are new, unless the output is ``inputs.out``.
        """


Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None]


class AttentionBwdInterface(KernelInterface):
    """The gradients of dense or packed attention."""

    request = AttentionCall

    @abstractmethod
    def forward(
        self, inputs: Inputs, grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor
    ) -> Gradients:
        """Return new, contiguous gradients of q, k, v and any sinks. All four arguments are contiguous."""


class DropoutFwdInterface(KernelInterface):
    """Dense attention that drops each probability with the chance ``p``, as the reference does for a seed."""

    request = AttentionCall

    @abstractmethod
    def forward(self, inputs: Inputs, seed: Tensor, p: float) -> tuple[Tensor, Tensor]:
        """As `AttentionFwdInterface`. The log-sum-exp is that of all keys."""


class DropoutBwdInterface(KernelInterface):
    """Its gradients."""

    request = AttentionCall

    @abstractmethod
    def forward(
        self,
        inputs: Inputs,
        seed: Tensor,
        p: float,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        out: Tensor,
        lse: Tensor,
    ) -> Gradients:
        """As `AttentionBwdInterface`."""


@dataclass(frozen=True, kw_only=True)
class CacheWriteCall(CallSpec):
    """Keys and values of 16 bits, for slots that are numbered in ``slot_dtype``.

    Attributes:
        quantize_from: Their dtype, if the cache is FP8.
        one_scale: Whether such a cache has a single scale, for both.
    """

    slot_dtype: torch.dtype
    quantize_from: torch.dtype | None = None
    one_scale: bool = False

    @property
    def coded_from(self) -> torch.dtype | None:
        """The older name of ``quantize_from``."""
        return self.quantize_from


class CacheWriteFwdInterface(KernelInterface):
    """Copying each token's keys and values to its slot of a paged cache."""

    request = CacheWriteCall

    @abstractmethod
    def forward(self, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
        """Write both caches, and skip a token whose slot they do not have."""


class FP8CacheWriteFwdInterface(CacheWriteFwdInterface):
    """The same into FP8 caches."""

    @abstractmethod
    def forward(
        self,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
        scales: Tensor | None = None,
    ) -> None:
        """Write the FP8 values nearest to ``k / scales[0]`` and ``v / scales[-1]``."""


@dataclass(frozen=True, kw_only=True)
class CacheGatherCall(CallSpec):
    """A paged cache of 16-bit elements."""


class CacheGatherFwdInterface(KernelInterface):
    """Copying sequences out of a paged cache, end to end."""

    request = CacheGatherCall

    @abstractmethod
    def forward(self, cache: Tensor, table: Tensor, offsets: Tensor, out: Tensor) -> None:
        """Write all of the contiguous ``out``, with zeros from the last offset on."""


@dataclass(frozen=True, kw_only=True)
class MergeCall(CallSpec):
    """Outputs whose heads have ``width`` elements."""

    dtype: torch.dtype
    width: int


class MergeFwdInterface(KernelInterface):
    """Attention over two sets of keys together, from that over each."""

    request = MergeCall

    @abstractmethod
    def forward(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
        """Return a new output and log-sum-exp. All tensors are contiguous."""


@dataclass(frozen=True, kw_only=True)
class IndexerCall(CallSpec):
    """FP8 heads of 128, with ``group`` query heads for each key head."""

    group: int


class IndexerFwdInterface(KernelInterface):
    """The scores of the lightning indexer."""

    request = IndexerCall

    @abstractmethod
    def forward(
        self, q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, k_scale: Tensor | None
    ) -> Tensor:
        """Return new scores. Only ``k`` may have strides, and its elements are pairs of FP8 values."""


@dataclass(frozen=True, kw_only=True)
class PagedIndexerCall(CallSpec):
    """FP8 heads of 128, with ``group`` query heads for the one key head.

    Attributes:
        page_rows: The largest power of two, up to 64, that divides the page size.
        decode: Whether there are no more queries than sequences.
    """

    group: int
    page_rows: int
    decode: bool


class PagedIndexerFwdInterface(KernelInterface):
    """The scores of the lightning indexer, over a paged cache."""

    request = PagedIndexerCall

    @abstractmethod
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        k_scale: Tensor,
        weights: Tensor,
        table: Tensor,
        lengths: Tensor,
        ends: Tensor,
        q_offsets: Tensor | None,
    ) -> Tensor:
        """Return new scores. Only the caches may have strides. The elements of ``k`` are FP8 pairs."""


class IndexerCacheWriteFwdInterface(KernelInterface):
    """Quantizing each token's key into its slot of the indexer's cache."""

    request = CacheWriteCall

    @abstractmethod
    def forward(self, k: Tensor, k_cache: Tensor, k_scale: Tensor, slots: Tensor) -> None:
        """Write both caches, and skip a token whose slot they do not have. ``k_scale`` has any strides."""


@dataclass(frozen=True, kw_only=True)
class TopKSelectCall(CallSpec):
    """Logits of float32."""


class TopKSelectFwdInterface(KernelInterface):
    """The positions of the largest logits in each row's range."""

    request = TopKSelectCall

    @abstractmethod
    def forward(self, logits: Tensor, starts: Tensor, ends: Tensor, top_k: int) -> Tensor:
        """Return new positions, as `TopKSelectFwdOp` describes them. All tensors are contiguous."""


@dataclass(frozen=True, kw_only=True)
class SparseAttentionCall(CallSpec):
    """Latent attention over listed keys of ``width`` elements, whose first 512 are the value.

    Attributes:
        quantized: Whether the cache has rows of 656 bytes, which it shows as elements of ``dtype``.
    """

    dtype: torch.dtype
    width: int
    paged: bool
    quantized: bool
    sinks_dtype: torch.dtype | None


class SparseAttentionFwdInterface(KernelInterface):
    """Softmax attention of each query over a list of its sequence's keys."""

    request = SparseAttentionCall

    @abstractmethod
    def forward(self, inputs: Inputs, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return a new output and log-sum-exp. Q is dense and contiguous, and V only gives a value's size."""


class SparseAttentionBwdInterface(KernelInterface):
    """The gradients of that, for keys that are not paged."""

    request = SparseAttentionCall

    @abstractmethod
    def forward(
        self,
        inputs: Inputs,
        indices: Tensor,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        out: Tensor,
        lse: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return new, contiguous gradients of q, the keys and any sinks. Only the keys may have strides."""


@dataclass(frozen=True, kw_only=True)
class KVCompressCall(CallSpec):
    """Windows of ``ratio`` tokens. With ``overlap`` an entry pools the window before its own too."""

    dtype: torch.dtype
    bias_dtype: torch.dtype
    ratio: int
    overlap: bool


class KVCompressFwdInterface(KernelInterface):
    """The softmax-weighted sum over each window, channel by channel."""

    request = KVCompressCall

    @abstractmethod
    def forward(self, kv: Tensor, gate: Tensor, bias: Tensor) -> Tensor:
        """Return new entries. ``kv`` and ``gate`` may have any strides."""


class Blocks(NamedTuple):
    """NSA's blocks of ``size`` tokens. With lists, those of each token and KV head, and any counts."""

    size: int
    indices: Tensor | None = None
    counts: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class NSACall(CallSpec):
    """A step of native sparse attention, on packed sequences.

    Attributes:
        listed: Whether queries see listed blocks of keys, and not one compressed key for each finished block.
        step_keys: The largest power of two, up to 64, that divides the size of a listed block; or else 64.
        top_k: How many blocks to choose, if that is the step.
    """

    dtype: torch.dtype
    width: int
    value_width: int
    listed: bool
    step_keys: int
    top_k: int


class NSAFwdInterface(KernelInterface):
    """Attention over listed blocks or compressed keys."""

    request = NSACall

    @abstractmethod
    def forward(self, inputs: Inputs, blocks: Blocks) -> tuple[Tensor, Tensor]:
        """Return a new output and log-sum-exp. With lists, ``inputs.right`` is 0 for a causal mask."""


class NSABwdInterface(KernelInterface):
    """The gradients of that."""

    request = NSACall

    @abstractmethod
    def forward(
        self,
        inputs: Inputs,
        blocks: Blocks,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        out: Tensor,
        lse: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return new, contiguous gradients of q, k and v. The last four arguments are contiguous."""


class NSATopKFwdInterface(KernelInterface):
    """The blocks whose compressed keys have the most probability."""

    request = NSACall

    @abstractmethod
    def forward(self, inputs: Inputs, blocks: Blocks, lse: Tensor) -> Tensor:
        """Return new lists, as `NSATopKVarlenFwdOp` describes them. V is not read."""


# Compatibility only: the older name, which released backends import.
CodedCacheWriteFwdInterface = FP8CacheWriteFwdInterface
