"""MLA over a list of keys for each query, on Hopper.

To `split_kv` each query is a dense sequence of its own, whose keys are the entries of its list, and
`latent_wgmma` computes the tiles: a token's heads are the rows, so each gathered key serves 64 of them.
This file has what differs: the lookup of each key, the mask of the entries that name none, and the
dequantization of FlashMLA's rows of 656 bytes.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from tileops.attention.kernels.call_spec import Inputs, SparseAttentionCall, SparseAttentionFwdInterface
from tileops.attention.kernels.common.arguments import VECTOR, Strides, forward_arguments
from tileops.attention.kernels.common.mma_attention import QueryTile
from tileops.attention.kernels.common.problem import ForwardProblem, make_forward_problem
from tileops.attention.kernels.common.sequences import SeqInfo
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.attention.kernels.decode import latent_wgmma, split_kv
from tileops.attention.kernels.decode.latent_wgmma import VALUE_DIM, LatentConfig
from tileops.attention.kernels.decode.launcher import SplitLauncher
from tileops.attention.kernels.decode.split_kv import SplitArguments, SplitConfig
from tileops.core import Kernel, is_batch_invariant, program
from tileops.tiles import Buffer, Expr, T, macro, mma, pin
from tileops.tiles.arguments import Int32, Pointer, prim_func
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at
from tileops.tiles.maths import infinity
from tileops.tiles.tile import SwizzledTile
from tileops.tiles.warp import WARP_SIZE, ballot, lane_id

# The vectors of a quantized row: the latent in FP8, a float32 scale for each 128 of that, the rotary key.
_FP8_VECTORS = VALUE_DIM // 16
_ROPE_VECTORS = 8
_SCALED_VECTORS = 8
_PRELUDE = r"""
#include <cuda_fp8.h>
__device__ __forceinline__ unsigned dequantize(unsigned pair, float scale) {
  float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
  return pack_bfloat16(values.x * scale, values.y * scale);
}
"""


class ListArguments(NamedTuple):
    """``tokens`` is the length of the keys' token axis: of a sequence, or of a page."""

    indices: Pointer
    queries_each: Int32
    tokens: Int32


class ListedArguments(NamedTuple):
    split: SplitArguments
    lists: ListArguments


class ListedLatentsKernel(Kernel, SparseAttentionFwdInterface):
    """The schedule for prefill and decode alike."""

    supported_archs = (90,)
    replayable = True

    def __init__(self, variant: AttentionVariant, paged: bool, quantized: bool, sm_count: int) -> None:
        config = SplitConfig(_ListedConfig(paged=paged, quantized=quantized), ctas_per_sm=1)
        self._launcher = SplitLauncher(variant, config, sm_count, listed_latents(variant, config))

    @classmethod
    def variant_for(cls, call: SparseAttentionCall) -> AttentionVariant:
        return AttentionVariant(
            dtype=dtype_name(call.dtype),
            layout="dense",
            head_dim=call.width,
            value_dim=VALUE_DIM,
            latent=True,
            mask_dtype=None,
            mask_pairs=False,
            softcap=False,
            sinks_dtype=None if call.sinks_dtype is None else dtype_name(call.sinks_dtype),
            pdl=True,
            fp8_cache=False,
            batch_invariant=is_batch_invariant(),  # A tile has one token, so it is enough not to cut any.
        )

    def forward(self, inputs: Inputs, indices: Tensor) -> tuple[Tensor, Tensor]:
        batch, queries, heads, width = inputs.q.shape
        forward = forward_arguments(inputs)
        vectors = width // VECTOR
        has_keys = inputs.k.numel() > 0 and (inputs.table is None or inputs.table.numel() > 0)
        by_query = forward.inputs._replace(
            batch=batch * queries,
            q_tokens=1,
            q_strides=Strides(outer=heads * vectors, token=0, head=vectors),
            k_tokens=indices.shape[-1] if has_keys else 0,
        )
        lists = ListArguments(indices, queries, inputs.k.shape[1])
        self._launcher.launch(inputs.q, forward._replace(inputs=by_query), more=lists)
        return forward.out, forward.lse


@program(EXPLICIT_PASSES, by_address=True)
def listed_latents(variant: AttentionVariant, config: SplitConfig) -> Any:
    def body(args: ListedArguments) -> None:
        problem = make_forward_problem(variant, args.split.forward)
        pages = replace(problem.pages, size=(args.lists.tokens, *problem.pages.size[1:]))
        lists = args.lists._replace(indices=vectors_at(args.lists.indices, 1, "int32"))
        listed = _ListedProblem(**vars(replace(problem, pages=pages)), lists=lists)
        split_kv.kernel(listed, vectors_at(args.split.scratch, 4, "float32"), args.split, config)

    return prim_func(ListedArguments, body)


@dataclass(frozen=True, kw_only=True)
class _ListedProblem(ForwardProblem):
    lists: ListArguments


@dataclass(frozen=True)
class _ListedConfig(LatentConfig):
    paged: bool = False
    quantized: bool = False

    @property
    def prelude(self) -> str:
        return super().prelude + (_PRELUDE if self.quantized else "")

    def load_block(self, problem: ForwardProblem, k: SwizzledTile, tile: QueryTile, first_key: Expr) -> None:
        entries = _List.of(problem, self, tile)
        (_dequantize_block if self.quantized else _copy_block)(problem, k, entries, first_key)

    def mask_keys(self, problem: ForwardProblem, scores: Buffer, tile: QueryTile, first_key: Expr) -> None:
        _mask_block(scores, _List.of(problem, self, tile), first_key)


@dataclass(frozen=True)
class _List:
    """A query's ``length`` entries, from ``indices[first]`` on, which are positions among ``keys``."""

    indices: Buffer
    first: Expr
    length: Expr
    keys: SeqInfo

    @staticmethod
    def of(problem: ForwardProblem, config: _ListedConfig, tile: QueryTile) -> "_List":
        assert isinstance(problem, _ListedProblem)
        lists = problem.lists
        sequence = pin(T.truncdiv(tile.queries.index, lists.queries_each))
        keys = SeqInfo(sequence, 0, lists.tokens)
        if config.paged:
            keys = SeqInfo(sequence, 0, pin(problem.k_offsets[sequence, 0]), problem.pages)
        first = T.cast(tile.queries.index, "int64") * T.cast(tile.keys.length, "int64")
        return _List(lists.indices, first, tile.keys.length, keys)

    def entry(self, number: Expr) -> tuple[Expr, Expr]:
        """Return the position that an entry has, and whether there is such an entry and such a key."""
        position = pin(self.indices[self.first + T.cast(T.min(number, self.length - 1), "int64"), 0])
        return position, pin(T.And(number < self.length, T.And(position >= 0, position < self.keys.length)))

    def find(self, problem: ForwardProblem, numbers: list[Expr]) -> list[tuple[Expr, Expr]]:
        """Return the first vector of each entry's key, and whether it has one. The lookups overlap."""
        entries = [self.entry(number) for number in numbers]
        starts = [self.keys.index_in(problem.k, pin(T.Select(has, at, 0)), 0) for at, has in entries]
        pairs = zip(starts, entries, strict=True)
        return [(pin(T.Select(has, start, T.int64(0))), has) for start, (_, has) in pairs]


def _copy_block(problem: ForwardProblem, k: SwizzledTile, entries: _List, first_key: Expr) -> None:
    """Start to copy a block of K, with zeros for the entries that name no key."""
    rows = latent_wgmma.own_rows(k.rows)
    for row, (start, has_key) in zip(
        rows, entries.find(problem, [first_key + row for row in rows]), strict=True
    ):
        latent_wgmma.load_row(k, row, problem.k, start, has_key)
    T.evaluate(T.ptx_commit_group())


@macro
def _dequantize_block(problem: ForwardProblem, k: SwizzledTile, entries: _List, first_key: Expr) -> None:
    """`_copy_block` from quantized rows, whose latents are complete on return. Four threads take a row."""
    thread = T.get_thread_binding()
    own = thread % 4
    rows = [first + thread // 4 for first in range(0, k.rows, WARP_SIZE)]
    found = entries.find(problem, [first_key + row for row in rows])
    smem_vectors = T.view(k.smem, (k.smem.shape[0] // 16, 4), "uint32")
    panels = _FP8_VECTORS // 4
    loaded = T.alloc_local((len(rows), panels + 1, 4), "uint32")  # The last vector has the scales.
    values = T.alloc_local((4,), "uint32")

    # Issue all loads before the first use. An entry without a key reads the cache's first, and drops that.
    for j, (start, has_key) in tuple(enumerate(found)):
        for panel in tuple(range(panels + 1)):
            source = pin(start + T.cast(4 * panel + (own if panel < panels else 0), "int64"))
            for i in T.vectorized(4):
                loaded[j, panel, i] = problem.k.vectors[source, i]
        for first in tuple(range(0, _ROPE_VECTORS, 4)):
            byte = k.byte(rows[j], VALUE_DIM // VECTOR + first + own, thread // 4 % 8)
            rope = start + T.cast(_FP8_VECTORS + 1 + first + own, "int64")
            latent_wgmma.copy_vector(k.smem, byte, problem.k, rope, has_key)
    T.ptx_commit_group()

    # A vector of FP8 becomes two of 16 bits.
    for j, (_, has_key) in tuple(enumerate(found)):
        for panel in T.unroll(panels):
            bits = T.Select(has_key, loaded[j, panels, 4 * panel // _SCALED_VECTORS], T.uint32(0))
            scale = pin(T.reinterpret(bits, "float32"))
            for half in (0, 1):
                for i in (0, 1, 2, 3):
                    word = T.Select(has_key, loaded[j, panel, 2 * half + i // 2], T.uint32(0))
                    values[i] = T.call_pure_extern("uint32", "dequantize", word >> 16 * (i % 2), scale)
                target = pin(k.byte(rows[j], 8 * panel + 2 * own + half, thread // 4 % 8) // 16)
                for i in T.vectorized(4):
                    smem_vectors[target, i] = values[i]
    T.fence_proxy_async()  # Or TileLang adds one before P V, for both warpgroups.


@macro
def _mask_block(scores: Buffer, entries: _List, first_key: Expr) -> None:
    """Hide the entries that name no key. Each lane looks at two of the block's 64."""
    has_keys = [ballot(entries.entry(first_key + first + lane_id())[1]) for first in (0, WARP_SIZE)]
    if has_keys[0] & has_keys[1] != T.uint32(2**32 - 1):
        own = [pin(bits >> T.cast(lane_id() % 4 * 2, "uint32")) for bits in has_keys]
        for r in tuple(range(int(scores.shape[0]))):
            bit = own[mma.column_of(r) // WARP_SIZE] & T.uint32(1 << mma.column_of(r) % WARP_SIZE)
            scores[r] = T.Select(bit != 0, scores[r], -infinity())
