"""The last step of the backward pass, which is elementwise but for sums over heads and over a chunk.

A CTA takes a chunk of one value head. It turns ``Z`` into the gradient of V in place, and one warp finds
those of the gate and of beta. The CTAs of a group share the tokens of its queries and keys, whose gradients
they sum over the group and take back through the L2 norm. Padding gets zeros.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tileops.core import program
from tileops.linear_attention.kernels.call_spec import L2_EPS
from tileops.linear_attention.kernels.chunk import gates
from tileops.linear_attention.kernels.chunk.gradients import GRAD_BETA, GRAD_LOG_DECAY, GRAD_SKIP, token_term
from tileops.linear_attention.kernels.chunk.problem import (
    CHUNK,
    PRELUDE,
    THREADS,
    Chunk,
    ChunkVariant,
    Numbers,
    Problem,
    chunk_at,
    head_vectors,
    split,
)
from tileops.linear_attention.kernels.chunk.record import ROW_BYTES
from tileops.linear_attention.kernels.chunk.tiles import Tiles, assign, store_zeros, thread_in_group
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Pointer, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.ptxas import warp_index
from tileops.tiles.reduce import SUM, warp_prefix_sum, warp_reduce
from tileops.tiles.strided import Strided, View
from tileops.tiles.warp import lane_id


class FinishArguments(NamedTuple):
    """The results of `gradients`, and the op's.

    Attributes:
        head_grad_q, head_grad_k: For each value head. In groups of one, ``grad_q`` and ``grad_k``.
        grad_g: Absent under gates by row, as are the partial sums after it, which have a row for each slot.
    """

    problem: Problem
    grad_o: Strided
    head_grad_q: Strided
    head_grad_k: Strided
    token_terms: Pointer
    grad_q: Strided
    grad_k: Strided
    grad_v: Strided
    grad_beta: Numbers
    grad_g: Numbers
    rate_terms: Numbers
    bias_terms: Numbers
    skip_terms: Numbers


@dataclass(frozen=True)
class _Cta:
    """Shared memory holds the betas."""

    tiles: Tiles
    arguments: FinishArguments
    chunk: Chunk
    head: Expr


@program(EXPLICIT_PASSES, by_address=True)
def finish(variant: ChunkVariant) -> Any:
    return prim_func(FinishArguments, lambda arguments: _kernel(variant, arguments))


@macro
def _kernel(variant: ChunkVariant, arguments: FinishArguments) -> None:
    problem = arguments.problem
    sizes = problem.sizes
    grad_o, grad_v = [head_vectors(tensor) for tensor in (arguments.grad_o, arguments.grad_v)]
    queries = [head_vectors(tensor) for tensor in (problem.q, arguments.head_grad_q, arguments.grad_q)]
    keys = [head_vectors(tensor) for tensor in (problem.k, arguments.head_grad_k, arguments.grad_k)]
    token_terms = vectors_at(arguments.token_terms, 1, "float32")
    has_beta = variant.delta or not variant.by_row
    with T.Kernel(sizes.slots * sizes.heads, threads=THREADS, name="chunk_finish", prelude=PRELUDE) as index:
        T.annotate_min_blocks_per_sm(8)
        tiles = Tiles(variant, T.alloc_shared((ROW_BYTES,), "uint8"))
        slot, head = split(index, sizes.heads)
        wait_for_previous(variant.pdl)
        cta = _Cta(tiles, arguments, chunk_at(sizes, slot), head)
        if has_beta and warp_index() == 0:
            _finish_gates(cta, token_terms)
        if T.Or(T.Or(sizes.group > 1, problem.l2norm != 0), cta.chunk.length == 0):
            _finish_keys(cta, *queries)
            _finish_keys(cta, *keys)
        T.sync_threads()  # Wait for the betas.
        if cta.chunk.length == 0:
            store_zeros(grad_v, cta.chunk, head, sizes.value_size)
        elif has_beta:
            _finish_values(cta, grad_o, grad_v)


@macro
def _finish_gates(cta: _Cta, token_terms: Buffer) -> None:
    """A lane takes two tokens, from the last one on, so that the running sum is a prefix sum."""
    arguments = cta.arguments
    problem = arguments.problem
    variant = cta.tiles.variant
    chunk = cta.chunk
    term = partial(_token_term, cta, token_terms)
    rows = [CHUNK - 1 - 2 * lane_id() - i for i in (0, 1)]
    panels = range(0 if variant.by_row else variant.panels)
    terms = [pin(sum([term(GRAD_LOG_DECAY + panel, row) for panel in panels], T.float32(0))) for row in rows]
    total = warp_prefix_sum(terms[0] + terms[1])
    before = pin(T.shfl_up(total, 1))
    grad_logs = (T.Select(lane_id() == 0, 0.0, before) + terms[0], total)
    totals = T.alloc_local((3,), "float32")
    assign(totals, lambda _: T.float32(0))
    for row, grad_log in tuple(zip(rows, grad_logs, strict=True)):
        token = gates.token_at(problem.gates, variant.by_row, chunk, row, cta.head)
        cta.tiles.set_float(0, row, token.beta)
        grad_beta = term(GRAD_BETA, row)
        grad_g = pin(grad_log * token.decay.slope + grad_beta * token.decay.step_slope)
        at = (chunk.batch, chunk.start + row, cta.head)
        arguments.grad_beta.store(at, grad_beta * token.beta_slope, row < chunk.rows)
        arguments.grad_g.store(at, grad_g, row < chunk.rows)
        totals[0] += grad_log * token.decay.rate_slope
        totals[1] += grad_g
        totals[2] += term(GRAD_SKIP, row)
    for which, target in tuple(enumerate((arguments.rate_terms, arguments.bias_terms, arguments.skip_terms))):
        target.store((chunk.slot, cta.head), warp_reduce(totals[which], SUM), lane_id() == 0)


def _token_term(cta: _Cta, token_terms: Buffer, row: Expr, token: Expr) -> Expr:
    at = token_term(cta.tiles.variant, cta.arguments.problem.sizes, cta.chunk.slot, cta.head, row, token)
    return pin(T.if_then_else(cta.chunk.length > 0, token_terms[at, 0], 0.0))


@macro
def _load(tensor: View, index: tuple[Expr, ...], wanted: Expr) -> Buffer:
    words = T.alloc_local((4,), "uint32")
    assign(words, lambda _: T.uint32(0))
    if wanted:
        tensor.load(index, words)
    return words


@macro
def _finish_keys(cta: _Cta, given: View, head_grads: View, grad: View) -> None:
    tiles = cta.tiles
    problem = cta.arguments.problem
    sizes = problem.sizes
    chunk = cta.chunk
    lanes = min(8 << (tiles.variant.panels - 1), 32)  # Of a token.
    at_once = THREADS // lanes
    key_head, member = split(cta.head, sizes.group)
    vector = thread_in_group() % lanes
    for step in T.unroll(ceil_div(T.max(CHUNK // at_once - member, 0), sizes.group), unroll_factor=1):
        row = pin((member + step * sizes.group) * at_once + thread_in_group() // lanes)
        in_head = 8 * vector < sizes.key_size
        valid = pin(T.And(row < chunk.length, in_head))
        at = (chunk.batch, chunk.start + row, key_head, vector)
        words = _load(given, at, T.And(valid, problem.l2norm != 0))
        total = T.alloc_local((8,), "float32")
        assign(total, lambda _: T.float32(0))
        for other in T.unroll(sizes.group, unroll_factor=4):
            part = _load(head_grads, (*at[:2], key_head * sizes.group + other, vector), valid)
            for r in T.unroll(8):
                total[r] += tiles.element(part, r)

        # The norm takes away the part along the vector itself. Without a norm, that vector reads as zeros.
        values = [tiles.element(words, r) for r in range(8)]
        square = warp_reduce(sum([value * value for value in values]), SUM, lanes)
        along = warp_reduce(sum([values[r] * total[r] for r in range(8)]), SUM, lanes)
        share = pin(T.Select(problem.l2norm != 0, along / (square + L2_EPS), 0.0))
        for r in T.unroll(8):
            total[r] -= share * tiles.element(words, r)
        tiles.pack(words, total.__getitem__)
        if T.And(row < chunk.rows, in_head):
            grad.store(at, words)


@macro
def _finish_values(cta: _Cta, grad_o: View, grad_v: View) -> None:
    problem = cta.arguments.problem
    skip = problem.skip.load((cta.head,))
    for panel in T.unroll(ceil_div(problem.sizes.value_size, CHUNK), unroll_factor=1):
        _finish_panel(cta, grad_o, grad_v, skip, 8 * panel + thread_in_group() % 8)


@macro
def _finish_panel(cta: _Cta, grad_o: View, grad_v: View, skip: Expr, vector: Expr) -> None:
    tiles = cta.tiles
    problem = cta.arguments.problem
    rows = [16 * i + thread_in_group() // 8 for i in range(4)]
    indices = [(cta.chunk.batch, cta.chunk.start + row, cta.head, vector) for row in rows]
    valid = [T.And(row < cta.chunk.length, 8 * vector < problem.sizes.value_size) for row in rows]
    z = [_load(grad_v, indices[i], valid[i]) for i in range(4)]
    skipped = [_load(grad_o, indices[i], T.And(valid[i], problem.skip.present)) for i in range(4)]
    for row, index, wanted, words, grads in tuple(zip(rows, indices, valid, z, skipped, strict=True)):
        _combine(tiles, words, pin(tiles.float_at(0, row)), grads, skip)
        if wanted:
            grad_v.store(index, words)


def _combine(tiles: Tiles, z: Buffer, beta: Expr, grad_o: Buffer, skip: Expr) -> None:
    tiles.pack(z, lambda r: beta * tiles.element(z, r) + skip * tiles.element(grad_o, r))
