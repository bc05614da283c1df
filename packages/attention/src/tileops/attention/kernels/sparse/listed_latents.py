"""MLA over a list of keys for each query, on Hopper.

To `split_kv` each query is a dense sequence of its own, whose keys are the entries of its list, and
`latent_wgmma` computes the tiles: a token's heads are the rows, so each gathered key serves 64 of them.
This file has what differs: the lookup of each key, the mask of the entries that name none, and the
dequantization of FlashMLA's rows of 656 bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tileops.attention.kernels.call_spec import Inputs, SparseAttentionCall, SparseAttentionFwdInterface
from tileops.attention.kernels.common.arguments import VECTOR, Strides, forward_arguments
from tileops.attention.kernels.common.mma_attention import QueryTile
from tileops.attention.kernels.common.problem import make_forward_problem
from tileops.attention.kernels.common.sequences import SeqInfo
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.attention.kernels.decode import latent_rows, latent_wgmma
from tileops.attention.kernels.decode.latent_wgmma import VALUE_DIM, LatentConfig
from tileops.attention.kernels.decode.launcher import SplitLauncher
from tileops.attention.kernels.decode.split_kv import SplitArguments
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
        config = LatentConfig()
        self._launcher = SplitLauncher(variant, config, sm_count, listed_latents(variant, paged, quantized))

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
def listed_latents(variant: AttentionVariant, paged: bool, quantized: bool) -> Any:
    def body(args: ListedArguments) -> None:
        problem = make_forward_problem(variant, args.split.forward)
        pages = replace(problem.pages, size=(args.lists.tokens, *problem.pages.size[1:]))
        lists = args.lists._replace(indices=vectors_at(args.lists.indices, 1, "int32"))
        keys = _ListedKeys(replace(problem, pages=pages), lists, paged, quantized)
        latent_wgmma.kernel(keys, args.split, LatentConfig(), _PRELUDE if quantized else "")

    return prim_func(ListedArguments, body)


@dataclass(frozen=True)
class _ListedKeys(latent_rows.LatentKeys):
    """A tile's keys are the entries of its query's list, which are positions in the query's sequence."""

    lists: ListArguments
    paged: bool
    quantized: bool

    @property
    def upcasts(self) -> bool:
        return self.quantized

    def find(self, tile: QueryTile, numbers: list[Expr]) -> list[tuple[Expr, Expr]]:
        keys = self._sequence(tile)
        entries = [self._entry(tile, keys, number) for number in numbers]
        starts = [keys.index_in(self.problem.k, pin(T.Select(has, at, 0)), 0) for at, has in entries]
        pairs = zip(starts, entries, strict=True)
        return [(pin(T.Select(has, start, T.int64(0))), has) for start, (_, has) in pairs]

    def key_mask(self, tile: QueryTile, first_key: Expr) -> Callable[[Buffer], None]:
        """Each lane looks at two of the block's 64 entries."""
        keys = self._sequence(tile)
        numbers = [first_key + first + lane_id() for first in (0, WARP_SIZE)]
        return partial(_mask_block, [ballot(self._entry(tile, keys, number)[1]) for number in numbers])

    def copy_row(self, k: SwizzledTile, row: Expr, start: Expr, has_key: Expr) -> None:
        if not self.quantized:
            super().copy_row(k, row, start, has_key)
            return
        copy = partial(latent_rows.copy_vector, k, row, self.problem.k, start, has_key)
        for vector in latent_rows.own_vectors(_FP8_VECTORS):
            copy(vector, latent_rows.place_of_fp8(vector))
        own = T.get_thread_binding() % _ROPE_VECTORS
        copy(_FP8_VECTORS, _place_of_scales())
        copy(_FP8_VECTORS + 1 + own, VALUE_DIM // VECTOR + own)

    def upcast_row(self, k: SwizzledTile, row: Expr) -> None:
        """A thread's four vectors are under the four scales, in order."""
        scales = latent_rows.read_vector(k, row, _place_of_scales())
        for j, vector in enumerate(latent_rows.own_vectors(_FP8_VECTORS)):
            latent_rows.upcast_vector(k, row, vector, partial(_dequantize, scales[j]))

    def _sequence(self, tile: QueryTile) -> SeqInfo:
        sequence = pin(T.truncdiv(tile.queries.index, self.lists.queries_each))
        if self.paged:
            return SeqInfo(sequence, 0, pin(self.problem.k_offsets[sequence, 0]), self.problem.pages)
        return SeqInfo(sequence, 0, self.lists.tokens)

    def _entry(self, tile: QueryTile, keys: SeqInfo, number: Expr) -> tuple[Expr, Expr]:
        """Return the position that an entry has, and whether there is such an entry and such a key."""
        length = tile.keys.length
        first = T.cast(tile.queries.index, "int64") * T.cast(length, "int64")
        position = pin(self.lists.indices[first + T.cast(T.min(number, length - 1), "int64"), 0])
        return position, pin(T.And(number < length, T.And(position >= 0, position < keys.length)))


def _place_of_scales() -> Expr:
    """Each thread copies the row's scales for itself, to the spare place beside its first FP8 vector."""
    return latent_rows.place_of_fp8(latent_rows.own_vectors(_FP8_VECTORS)[0]) ^ 1


def _dequantize(scale_bits: Expr, word: Expr, half: int) -> Expr:
    return T.call_pure_extern("uint32", "dequantize", word >> 16 * half, T.reinterpret(scale_bits, "float32"))


@macro
def _mask_block(has_keys: list[Expr], scores: Buffer) -> None:
    """Hide the entries that name no key."""
    if has_keys[0] & has_keys[1] != T.uint32(2**32 - 1):
        own = [pin(bits >> T.cast(lane_id() % 4 * 2, "uint32")) for bits in has_keys]
        for r in tuple(range(int(scores.shape[0]))):
            bit = own[mma.column_of(r) // WARP_SIZE] & T.uint32(1 << mma.column_of(r) % WARP_SIZE)
            scores[r] = T.Select(bit != 0, scores[r], -infinity())
