"""Split-K on large tiles: the reduce-scatter of a cluster's accumulators through distributed shared memory.

A cluster has one tile, so after the mainloop each CTA writes its accumulator over the pipeline's stages. It
then adds up its own share of the tile's tokens, in the order of the ranks, and takes that share for a tile.
"""

from dataclasses import replace
from functools import reduce
from operator import add

from tileops.gemm.kernels.swap_ab.arguments import SwapABArgs
from tileops.gemm.kernels.swap_ab.scheduler import WorkTile
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.ptxas import once_if
from tileops.tiles.reduce import cluster_gather

_CONSUMER_THREADS = 256
_CONSUMERS_BARRIER = 3  # After the CTA's, and that of each warpgroup.
_FRAGMENT_TOKENS = 16
_VECTOR_TOKENS = 8  # What four registers of each thread hold.
_VECTORS_IN_FLIGHT = 4


def _share_tokens(args: SwapABArgs, block_m: Expr) -> Expr:
    return ceil_div(block_m, _FRAGMENT_TOKENS * args.config.splits) * _FRAGMENT_TOKENS


def share_of(args: SwapABArgs, tile: WorkTile, rank: Expr) -> WorkTile:
    """Return the part of a tile that the CTA of ``rank`` stores. Its count of tokens may be 0 or less."""
    most = pin(_share_tokens(args, args.block_m))
    return replace(
        tile,
        first_token=pin(tile.first_token + rank * most),
        tokens=pin(T.min(tile.tokens - rank * most, most)),
    )


@macro
def reduce_scatter(args: SwapABArgs, smem: Buffer, tile: WorkTile, share: WorkTile, acc: Buffer) -> Buffer:
    """Return the accumulator of this CTA's ``share``. This passes two cluster barriers."""
    splits = args.config.splits
    share_vectors = _share_tokens(args, args.config.block_ms[-1]) // _VECTOR_TOKENS
    floats = T.view(smem, (smem.shape[0] // 4,), "float32")
    terms = T.alloc_local((_VECTORS_IN_FLIGHT, splits, 4), "float32")
    total = T.alloc_local((4 * share_vectors,), "float32")
    thread = T.get_thread_binding()

    # Wait until the other warpgroup has read the last stage.
    T.call_extern("void", "__barrier_sync_count", _CONSUMERS_BARRIER, _CONSUMER_THREADS)
    for vector in T.unroll(acc.shape[0] // 4):
        if vector * _VECTOR_TOKENS < tile.tokens:
            for v in T.vectorized(4):
                floats[(vector * _CONSUMER_THREADS + thread) * 4 + v] = acc[vector * 4 + v]
    T.cluster_sync()  # Wait for the accumulators of all CTAs.

    # Several vectors are read before the first is used. Past the share's end, its last one is read again.
    for r in T.unroll(4 * share_vectors):
        total[r] = 0  # Else ptxas keeps these registers through the mainloop.
    first_vector = pin((share.first_token - tile.first_token) // _VECTOR_TOKENS)
    last = pin((share.tokens - 1) // _VECTOR_TOKENS)
    for start in tuple(range(0, share_vectors, _VECTORS_IN_FLIGHT)):
        steps = tuple(range(min(_VECTORS_IN_FLIGHT, share_vectors - start)))
        for _ in once_if(start <= last):
            for step in steps:
                at = pin(((first_vector + T.min(start + step, last)) * _CONSUMER_THREADS + thread) * 4)
                cluster_gather(lambda cta: terms[step, cta, 0], floats, at, splits, 4)  # noqa: B023
            for step in steps:
                for v in T.unroll(4):
                    total[(start + step) * 4 + v] = reduce(
                        add, [terms[step, cta, v] for cta in range(splits)]
                    )
    T.cluster_sync()  # Wait for the CTAs that read this one's shared memory, which must outlive them.
    return total
