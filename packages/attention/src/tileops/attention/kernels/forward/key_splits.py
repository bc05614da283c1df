"""Prefill of too few tiles to fill the GPU, as when a few queries follow a long cached prefix.

The keys of each tile are split over several CTAs. To a prefill kernel, part ``j`` of head ``h`` is head
``h * splits + j`` of a wider output in scratch memory, with a normalizer in the place of each LSE. In
`merge_splits` a warp then takes one token and head: each lane weighs two parts, and all sum the columns.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.attention.kernels.call_spec import Inputs
from tileops.attention.kernels.common import fp8
from tileops.attention.kernels.common.arguments import VECTOR, ForwardArguments, batch_of
from tileops.attention.kernels.common.mma_attention import store_output
from tileops.attention.kernels.common.problem import ForwardProblem, make_forward_problem
from tileops.attention.kernels.common.scores import add_sink
from tileops.attention.kernels.common.sequences import SeqInfo, sequence_at, sequence_of_token
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.core import program
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Pointer, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import exp_flushed, infinity, upcast
from tileops.tiles.online_softmax import Normalizer
from tileops.tiles.reduce import MAX, SUM, warp_reduce
from tileops.tiles.warp import WARP_SIZE, lane_id

_MAX_SPLITS = 2 * WARP_SIZE
_MIN_KEYS = 768  # With fewer, the second launch costs about what splitting saves.
_MIN_SPLIT_KEYS = 128
_WARPS = 4
_PARTS_IN_FLIGHT = 8
_HALF_WARP = WARP_SIZE // 2


def count_splits(inputs: Inputs, tile_rows: int, sm_count: int, skip_up_to: int, pack: int) -> int:
    """Return into how many parts to split the keys of each tile, from what the host knows of the lengths.

    Args:
        skip_up_to: Sequences of at most this many queries get no tile.
        pack: The heads in a tile.
    """
    tiles, keys = estimate_work(inputs, tile_rows, skip_up_to, pack)
    if not 0 < 2 * tiles <= sm_count or keys < _MIN_KEYS:
        return 1
    return min(sm_count // tiles, keys // _MIN_SPLIT_KEYS, _MAX_SPLITS)


def estimate_work(inputs: Inputs, tile_rows: int, skip_up_to: int, pack: int) -> tuple[int, int]:
    """Return about how many tiles there are, and the most keys that one can see. See `count_splits`."""
    tokens, heads, _ = inputs.q.shape[-3:]
    heads //= pack
    tile_rows //= pack
    batch = batch_of(inputs)
    if inputs.k_offsets is None:
        tiles = heads * batch * ceil_div(tokens, tile_rows)
    else:  # Take the sequences that can be long enough for equally long. Others have at most twice the tiles.
        sequences = min(batch, tokens // (skip_up_to + 1))
        tiles = sequences and heads * sequences * ceil_div(tokens, sequences * tile_rows)
    keys = inputs.k.shape[-3] * (1 if inputs.table is None else inputs.table.shape[1])
    return tiles, min(keys, inputs.left + inputs.right + tile_rows)


def new_parts(out: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    """Allocate the partial outputs and their normalizers."""
    rows = (*out.shape[:-2], out.shape[-2] * splits)
    return out.new_empty(*rows, out.shape[-1]), out.new_empty(*rows, 2, dtype=torch.float32)


def prefill_func(
    arguments: Any, variant: AttentionVariant, kernel: Callable[[ForwardProblem, Any], None]
) -> Any:
    """Return a prefill kernel's ``T.prim_func``. If it splits keys, the splits follow its ``arguments``."""
    if not variant.split_keys:
        return prim_func(arguments, lambda args: kernel(make_forward_problem(variant, args.forward), args))

    class WithSplits(NamedTuple):
        own: arguments
        splits: Int32

    def body(args: WithSplits) -> None:
        forward: ForwardArguments = args.own.forward
        whole = make_forward_problem(variant, forward)
        like = replace(whole.q, heads=whole.q.heads * args.splits)
        out = whole.contiguous(whole.out.vectors, like, variant.value_dim)
        normalizers = whole.contiguous(vectors_at(forward.lse, 2, "float32"), like, VECTOR)
        kernel(replace(whole, out=out, lse=normalizers, key_splits=args.splits), args.own)

    return prim_func(WithSplits, body)


class MergeSplitsArguments(NamedTuple):
    """``rows`` are those of the LSE. The decode kernel has served sequences of up to ``skip_up_to``."""

    forward: ForwardArguments
    parts: Pointer
    normalizers: Pointer
    splits: Int32
    rows: Int32
    skip_up_to: Int32


@program(EXPLICIT_PASSES, by_address=True)
def merge_splits(variant: AttentionVariant) -> Any:
    def body(args: MergeSplitsArguments) -> None:
        parts = vectors_at(args.parts, VECTOR, variant.dtype)
        normalizers = vectors_at(args.normalizers, 2, "float32")
        _kernel(make_forward_problem(variant, args.forward), parts, normalizers, args)

    return prim_func(MergeSplitsArguments, body)


@macro
def _kernel(problem: ForwardProblem, parts: Buffer, normalizers: Buffer, args: MergeSplitsArguments) -> None:
    ctas = ceil_div(args.rows, _WARPS)
    with T.Kernel(ctas, threads=_WARPS * WARP_SIZE, name="merge_splits", prelude=fp8.prelude()) as cta_index:
        row = pin(cta_index * _WARPS + T.get_thread_binding() // WARP_SIZE)
        token = pin(T.truncdiv(row, problem.q.heads))
        wait_for_previous(problem.variant.pdl)
        if row < args.rows:
            if problem.variant.layout == "dense":
                _merge_row(problem, parts, normalizers, args.splits, row, token, False)
            else:
                index = sequence_of_token(problem.q_offsets, problem.batch, token)
                is_padding = pin(index >= problem.batch)
                queries, _ = sequence_at(problem, pin(T.min(index, problem.batch - 1)))
                if T.Or(is_padding, queries.length > args.skip_up_to):
                    _merge_row(problem, parts, normalizers, args.splits, row, token, is_padding)


@macro
def _merge_row(
    problem: ForwardProblem,
    parts: Buffer,
    normalizers: Buffer,
    splits: Expr,
    row: Expr,
    token: Expr,
    is_padding: Expr,
) -> None:
    """Have a warp merge the parts of one row of the output. Padding has none, and so gets zeros."""
    row_vectors = problem.variant.value_dim // VECTOR
    head = pin(row - token * problem.q.heads)
    count = pin(T.Select(is_padding, 0, splits))
    first_part = pin(row * splits)
    loaded = T.alloc_local((_PARTS_IN_FLIGHT, VECTOR), problem.variant.dtype)
    values = T.alloc_local((VECTOR,), "float32")

    # Each lane finds the weights of two neighbouring parts. Those past the last have 0.
    own = [_load_normalizer(normalizers, first_part, 2 * lane_id() + i, count) for i in (0, 1)]
    joint_max = warp_reduce(MAX.combine(own[0].max, own[1].max), MAX)
    shares = [
        pin(part.sum * T.Select(part.max == joint_max, T.float32(1), exp_flushed(part.max - joint_max)))
        for part in own
    ]
    joint_sum = warp_reduce(shares[0] + shares[1], SUM)
    normalizer, keys_weight = add_sink(problem, Normalizer(joint_max, joint_sum), head, count > 0)
    weights = [pin(T.Select(joint_sum == 0, T.float32(0), one / joint_sum * keys_weight)) for one in shares]

    # Each lane sums one vector at a time, and each half of the warp every other group of parts.
    # Past the last vector or part it loads that again.
    own_part = lane_id() // _HALF_WARP * _PARTS_IN_FLIGHT
    for first_vector in tuple(range(0, row_vectors, _HALF_WARP)):
        vector = pin(T.min(first_vector + lane_id() % _HALF_WARP, row_vectors - 1))
        for i in T.unroll(VECTOR):
            values[i] = 0
        for iteration in T.unroll(ceil_div(count, 2 * _PARTS_IN_FLIGHT), unroll_factor=1):
            first = pin(iteration * 2 * _PARTS_IN_FLIGHT + own_part)
            for j in T.unroll(_PARTS_IN_FLIGHT):
                at = pin((first_part + T.min(first + j, count - 1)) * row_vectors + vector)
                for i in T.vectorized(VECTOR):
                    loaded[j, i] = parts[at, i]
            for j in tuple(range(_PARTS_IN_FLIGHT)):
                factor = pin(T.shfl_sync(weights[j % 2], (first + j) // 2))
                for i in T.unroll(VECTOR):
                    values[i] += T.Select(factor == 0, T.float32(0), upcast(loaded[j, i]) * factor)
        for i in T.unroll(VECTOR):
            values[i] += T.shfl_xor(values[i], _HALF_WARP)
        if lane_id() < T.min(row_vectors - first_vector, _HALF_WARP):
            store_output(problem, SeqInfo(0, 0, 0), (token, head), vector, values, normalizer)


def _load_normalizer(normalizers: Buffer, first: Expr, part: Expr, count: Expr) -> Normalizer:
    fields = zip((0, 1), (-infinity(), T.float32(0)), strict=True)
    return Normalizer(
        *[pin(T.if_then_else(part < count, normalizers[first + part, i], no)) for i, no in fields]
    )
