"""A call as a program sees it: the launch arguments, made into buffers."""

from dataclasses import dataclass, replace
from typing import Self

from tileops.attention.kernels.common.arguments import (
    VECTOR,
    ForwardArguments,
    InputArguments,
    MaskArguments,
    Strides,
)
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.tiles import Buffer, Expr, T, ceil_div, pin
from tileops.tiles.language import vectors_at
from tileops.tiles.tile import SWIZZLE_ELEMENTS


@dataclass(frozen=True)
class HeadTensor:
    """A tensor of heads in global memory.

    Attributes:
        vectors: Its memory, with one row for each unit of ``strides``; as a rule four ``uint32``.
        dim: The 16-bit elements of a head.
        tokens, heads: The lengths of those axes.
        box_columns: The elements of a head that one TMA box takes.
    """

    vectors: Buffer
    strides: Strides
    dim: int
    tokens: Expr
    heads: Expr
    box_columns: int = SWIZZLE_ELEMENTS

    def index(self, outer: Expr, token: Expr, head: Expr) -> Expr:
        """Return the index of a head's first vector."""
        outer, token, head = (T.cast(index, "int64") for index in (outer, token, head))
        return pin(outer * self.strides.outer + token * self.strides.token + head * self.strides.head)


@dataclass(frozen=True)
class PageTable:
    """The block table of a paged cache, with a row for each sequence. ``size`` is a `fast_divisor`."""

    entries: Buffer
    stride: Expr
    size: tuple[Expr, Expr, Expr]


@dataclass(frozen=True)
class Problem:
    """What both passes read; see `InputArguments`. The mask's ``data`` is a buffer here, or None."""

    variant: AttentionVariant
    q: HeadTensor
    k: HeadTensor
    v: HeadTensor
    mask: MaskArguments
    q_offsets: Buffer
    k_offsets: Buffer
    has_q_offsets: Expr
    batch: Expr
    group: Expr
    window_left: Expr
    window_right: Expr
    scale: Expr
    softcap: Expr

    @property
    def softmax_scale(self) -> Expr | None:
        """What the softmax still has to multiply a score by, after `scores.apply_softcap_and_mask`."""
        if self.variant.has_bias:
            return None
        return self.softcap if self.variant.softcap else self.scale

    @property
    def query_heads(self) -> Expr:
        """The heads for which there are tiles of queries."""
        return self.q.heads

    @property
    def key_heads(self) -> Expr:
        """The heads for which there are tiles of keys."""
        return self.k.heads

    def contiguous(self, vectors: Buffer, like: HeadTensor, dim: int) -> HeadTensor:
        """Return a contiguous tensor with the tokens and heads of ``like``, and heads of ``dim``."""
        head = T.int64(dim // VECTOR)
        token = head * T.cast(like.heads, "int64")
        outer = token * T.cast(like.tokens, "int64") if self.variant.layout == "dense" else T.int64(0)
        return HeadTensor(vectors, Strides(outer, token, head), dim, like.tokens, like.heads)


@dataclass(frozen=True)
class ForwardProblem(Problem):
    """What a forward kernel reads and writes; see `ForwardArguments`. A row of ``lse`` is one float.

    With ``key_splits``, each head of Q has that many in ``out``, and a row of ``lse`` is a `Normalizer`.
    With ``log_pack``, a tile has ``1 << log_pack`` neighbouring heads of Q, and as many times fewer tokens.
    """

    pages: PageTable
    sinks: Buffer
    cache_scales: Buffer
    out: HeadTensor
    lse: HeadTensor
    key_splits: Expr = None
    log_pack: Expr = None

    @property
    def query_heads(self) -> Expr:
        return self.over_pack(self.out.heads)

    def over_pack(self, count: Expr) -> Expr:
        """Return a count divided by the heads in a tile."""
        return count if self.log_pack is None else count >> self.log_pack

    def first_head(self, scheduled: Expr) -> Expr:
        """Return the first head of the output in a tile of one of the `query_heads`."""
        if self.log_pack is None:
            return scheduled
        split = 0 if self.key_splits is None else T.truncmod(scheduled, self.key_splits)
        return pin(((scheduled - split) << self.log_pack) + split)

    def place_in_pack(self, warp: Expr) -> Expr:
        """Return which of a tile's heads the 16 rows of a warp belong to."""
        return 0 if self.log_pack is None else warp & ((1 << self.log_pack) - 1)

    def q_head(self, head: Expr) -> Expr:
        """Return the head of Q that a head of the output belongs to."""
        return head if self.key_splits is None else pin(T.truncdiv(head, self.key_splits))

    def share_of_blocks(self, head: Expr, first: Expr, blocks: Expr) -> tuple[Expr, Expr]:
        """Return the first and the number of those of a tile's KV blocks that a head of the output takes."""
        if self.key_splits is None:
            return first, blocks
        each = pin(ceil_div(blocks, self.key_splits))
        before = pin(T.truncmod(head, self.key_splits) * each)
        return pin(first + before), pin(T.max(T.min(blocks - before, each), 0))

    def with_k_scale(self) -> Self:
        """Return the problem with the scale of an FP8 cache's keys folded into that of the scores."""
        if not self.variant.fp8_cache:
            return self
        return replace(self, scale=pin(self.scale * self.cache_scales[0, 0]))

    def times_v_scale(self, factor: Expr) -> Expr:
        """Return a factor of the output, times the scale of an FP8 cache's values."""
        if not self.variant.fp8_cache:
            return factor
        return factor * self.cache_scales[0 if self.variant.latent else 1, 0]


def head_vectors(address: Expr) -> Buffer:
    """Return the ``vectors`` of a tensor of heads."""
    return vectors_at(address, 4, "uint32")


def make_problem(variant: AttentionVariant, args: InputArguments) -> Problem:
    heads = args.kv_heads * args.group
    k_dim = variant.stored_dim(variant.head_dim)
    v_dim = variant.stored_dim(variant.value_dim)
    mask = None
    if variant.mask_dtype is not None:
        mask = vectors_at(args.mask.data, 2 if variant.mask_pairs else 1, variant.mask_dtype)
    return Problem(
        variant=variant,
        q=HeadTensor(head_vectors(args.q), args.q_strides, variant.head_dim, args.q_tokens, heads),
        k=HeadTensor(head_vectors(args.k), args.k_strides, k_dim, args.k_tokens, args.kv_heads),
        v=HeadTensor(head_vectors(args.v), args.v_strides, v_dim, args.k_tokens, args.kv_heads),
        mask=args.mask._replace(data=mask),
        q_offsets=vectors_at(args.q_offsets, 1, "int32"),
        k_offsets=vectors_at(args.k_offsets, 1, "int32"),
        has_q_offsets=args.has_q_offsets,
        batch=args.batch,
        group=args.group,
        window_left=args.window_left,
        window_right=args.window_right,
        scale=args.scale,
        softcap=args.softcap,
    )


def make_forward_problem(variant: AttentionVariant, args: ForwardArguments) -> ForwardProblem:
    problem = make_problem(variant, args.inputs)
    page_size = args.inputs.k_tokens, args.pages.size_multiplier, args.pages.size_shift
    return ForwardProblem(
        **vars(problem),
        pages=PageTable(vectors_at(args.pages.table, 1, "int32"), args.pages.table_stride, page_size),
        sinks=vectors_at(args.sinks, 1, variant.sinks_dtype) if variant.sinks_dtype else None,
        cache_scales=vectors_at(args.cache_scales, 1, "float32") if variant.fp8_cache else None,
        out=problem.contiguous(head_vectors(args.out), problem.q, variant.value_dim),
        lse=problem.contiguous(vectors_at(args.lse, 1, "float32"), problem.q, VECTOR),
    )
