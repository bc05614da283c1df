"""The work of a chunk that does not depend on the state, for all chunks at once. It writes the `Record`.

A CTA is one warpgroup, and takes a chunk of one key head. With one gate a head, ``Q K^T`` and ``K K^T`` are
common to the value heads of a group, so it computes them once for several of those. Several CTAs share an
SM, and hide each other's loads and serial steps.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tileops.core import program
from tileops.linear_attention.kernels.call_spec import L2_EPS
from tileops.linear_attention.kernels.chunk import gates, record, row_scores, solve
from tileops.linear_attention.kernels.chunk.gates import RowGates, exp2
from tileops.linear_attention.kernels.chunk.problem import (
    CHUNK,
    PRELUDE,
    THREADS,
    TILE_BYTES,
    Chunk,
    ChunkVariant,
    Problem,
    chunk_at,
    head_vectors,
    split,
)
from tileops.linear_attention.kernels.chunk.record import Record
from tileops.linear_attention.kernels.chunk.tiles import (
    Rows,
    Tiles,
    accumulator,
    assign,
    column_of,
    fragment,
    row_of,
    store_fragment,
    store_zeros,
    thread_in_group,
)
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import cuda
from tileops.tiles.ptxas import warp_index
from tileops.tiles.reduce import warp_prefix_sum
from tileops.tiles.strided import Strided, View
from tileops.tiles.warp import lane_id

_QUERY_QUERY, _KEY_KEY, _QUERY_KEY = range(3)  # The rows of each token's dot products with itself.


class PrepareArguments(NamedTuple):
    """In the forward pass, ``out`` gets zeros in the padding of a packed batch."""

    problem: Problem
    out: Strided
    is_forward: Int32


def ctas_a_group(variant: ChunkVariant, group: Expr) -> Expr:
    """Return how many CTAs share the value heads of one key head."""
    return ceil_div(group, _heads_a_cta(variant))


def _heads_a_cta(variant: ChunkVariant) -> int:
    return 1 if variant.by_row else 2 if variant.delta else 4


@dataclass(frozen=True)
class _Cta:
    """Shared memory holds the panels of Q and K, ``G`` or ``A``, the dot products, and each head's rows."""

    tiles: Tiles
    problem: Problem
    q: View
    k: View
    g: View | None
    records: Buffer
    chunk: Chunk
    key_head: Expr
    first_head: Expr
    heads: Expr

    @property
    def work(self) -> int:
        return _work(self.tiles.variant)

    def system(self, member: Expr) -> Expr:
        return self.work + member * solve.SYSTEM_BYTES

    def dots(self, which: int) -> int:
        return _dots(self.tiles.variant) + which * record.ROW_BYTES

    def rows(self, member: Expr) -> Expr:
        return self.dots(3) + member * Record(self.tiles.variant).rows_bytes

    def row_gates(self, panel: Expr) -> RowGates:
        assert self.g is not None
        return RowGates(self.problem.gates, self.problem.sizes, self.g, self.chunk, self.first_head, panel)

    def first_vector(self, member: Expr) -> Expr:
        head = self.first_head + member
        return Record(self.tiles.variant).first_vector(self.problem.sizes, self.chunk.slot, head)


def _work(variant: ChunkVariant) -> int:
    """With one gate a head, each head's ``A`` takes the place of Q and K."""
    return 2 * variant.panels * TILE_BYTES * variant.by_row


def _dots(variant: ChunkVariant) -> int:
    work_bytes = (
        gates.PANEL_BYTES if variant.by_row else _heads_a_cta(variant) * solve.SYSTEM_BYTES * variant.delta
    )
    return max(2 * variant.panels * TILE_BYTES, _work(variant) + work_bytes)


@program(EXPLICIT_PASSES, by_address=True)
def prepare(variant: ChunkVariant) -> Any:
    return prim_func(PrepareArguments, lambda arguments: _kernel(variant, arguments))


@macro
def _kernel(variant: ChunkVariant, arguments: PrepareArguments) -> None:
    problem = arguments.problem
    sizes = problem.sizes
    q, k, out = [head_vectors(tensor) for tensor in (problem.q, problem.k, arguments.out)]
    gate_dtype = variant.row_gate_dtype
    g = None if gate_dtype is None else problem.gates.g.tensor.vectors(gate_dtype, 4, 2)
    records = vectors_at(problem.records, 4, "uint32")
    shares = ctas_a_group(variant, sizes.group)
    ctas_a_slot = T.truncdiv(sizes.heads, sizes.group) * shares
    smem_bytes = _dots(variant) + 3 * record.ROW_BYTES + _heads_a_cta(variant) * Record(variant).rows_bytes
    with T.Kernel(sizes.slots * ctas_a_slot, threads=THREADS, name="chunk_prepare", prelude=PRELUDE) as index:
        T.annotate_min_blocks_per_sm(2 if variant.by_row else 4)
        tiles = Tiles(variant, T.alloc_shared((smem_bytes,), "uint8"))
        slot, in_slot = split(index, ctas_a_slot)
        key_head, share = split(in_slot, shares)
        first_head = pin(key_head * sizes.group + share * _heads_a_cta(variant))
        heads = pin(T.min(sizes.group - share * _heads_a_cta(variant), _heads_a_cta(variant)))
        wait_for_previous(variant.pdl)
        chunk = chunk_at(sizes, slot)
        if chunk.length > 0:
            cta = _Cta(tiles, problem, q, k, g, records, chunk, key_head, first_head, heads)
            _prepare(cta, arguments.is_forward)
        else:
            for member in T.serial(heads * arguments.is_forward):
                store_zeros(out, chunk, first_head + member, sizes.value_size)


@macro
def _prepare(cta: _Cta, is_forward: Expr) -> None:
    tiles = cta.tiles
    variant = tiles.variant
    warp = warp_index()

    # Prologue: while Q and K load, a warp for each head finds its gates and betas.
    for panel in tuple(range(variant.panels)):
        for offset, tensor in ((panel * TILE_BYTES, cta.q), ((variant.panels + panel) * TILE_BYTES, cta.k)):
            tiles.copy_panel(offset, tensor, cta.chunk, cta.key_head, panel, cta.problem.sizes.key_size)
    T.ptx_commit_group()
    if variant.by_row:
        for panel in tuple(range(variant.panels)):
            cta.row_gates(panel).prefetch()
    if warp < cta.heads:
        _write_gates(cta, warp, is_forward)
    tiles.wait_for_copies(0)
    T.sync_threads()  # Wait for the other threads' copies and gates.

    products = _multiply(cta)
    T.sync_threads()  # Wait for all dot products, and until Q, K and G have been read.
    if warp < cta.heads:
        _write_scales(cta, warp)
    T.sync_threads()  # Wait for each head's scales.
    for member in T.unroll(cta.heads, unroll_factor=1):
        _store_record(cta, member, products)
    if variant.delta:
        T.sync_threads()  # Wait for all of A.
        for member in T.unroll(cta.heads, unroll_factor=1):
            _solve(cta, member, warp)


@macro
def _write_gates(cta: _Cta, member: Expr, is_forward: Expr) -> None:
    """The backward pass leaves a sequence's first gate to the walk; see `walk._first_decay`."""
    tiles = cta.tiles
    rows = [2 * lane_id() + i for i in (0, 1)]
    head = cta.first_head + member
    first, second = [
        gates.token_at(cta.problem.gates, tiles.variant.by_row, cta.chunk, row, head) for row in rows
    ]
    is_left = T.And(T.And(is_forward == 0, cta.chunk.is_first), lane_id() == 0)
    first_log = pin(T.Select(is_left, 0.0, first.decay.log2))
    total = warp_prefix_sum(first_log + second.decay.log2)
    before = pin(T.shfl_up(total, 1))
    logs = (T.Select(lane_id() == 0, 0.0, before) + first_log, total)
    for row, token, log in tuple(zip(rows, (first, second), logs, strict=True)):
        tiles.set_float(cta.rows(member) + record.BETA, row, token.beta)
        tiles.set_float(cta.rows(member) + record.LOG_DECAY, row, log)


@macro
def _multiply(cta: _Cta) -> list[Buffer]:
    """Return ``P``, and ``A`` for the delta rule, but for the norms and a head's single gate."""
    tiles = cta.tiles
    variant = tiles.variant
    products = [accumulator() for _ in range(1 + variant.delta)]
    dots = T.alloc_local((3 * 8,), "float32")
    for acc in (*products, dots):
        assign(acc, lambda _: T.float32(0))
    for panel in T.unroll(variant.panels, unroll_factor=1):
        key_tile = pin((variant.panels + panel) * TILE_BYTES)
        if variant.by_row:
            cta.row_gates(panel).accumulate(tiles, cta.work)
        queries = tiles.load(panel * TILE_BYTES)
        keys = tiles.load(key_tile)
        row_scores.add_gram(tiles, dots, _QUERY_QUERY, queries, queries)
        row_scores.add_gram(tiles, dots, _KEY_KEY, keys, keys)
        if variant.by_row:
            row_scores.add_gram(tiles, dots, _QUERY_KEY, queries, keys)
            if thread_in_group() < CHUNK:
                last = tiles.float_at(cta.work, (CHUNK - 1) * gates.PITCH + thread_in_group())
                tiles.set_float(cta.rows(0) + record.DECAY, panel * CHUNK + thread_in_group(), exp2(last))
            first_vector = pin(cta.first_vector(0) + panel * (TILE_BYTES // 16))
            row_scores.add_panel(
                tiles, cta.work, queries, keys, key_tile, products, cta.records, first_vector
            )
        else:
            for acc, later in tuple(zip(products, (queries, keys), strict=False)):
                tiles.gemm(acc, later, tiles.tile(key_tile), True)
            tiles.wait(0, *products)
    for which in (_QUERY_QUERY, _KEY_KEY, _QUERY_KEY):
        for r in T.unroll(8):
            if row_of(r) % 16 == column_of(r):
                tiles.set_float(cta.dots(which), row_of(r), dots[8 * which + r])
    return products


@macro
def _write_scales(cta: _Cta, member: Expr) -> None:
    tiles = cta.tiles
    rows = cta.rows(member)
    last = pin(tiles.float_at(rows + record.LOG_DECAY, CHUNK - 1))
    for row in (lane_id(), lane_id() + 32):
        query_norm, key_norm = [
            pin(T.Select(cta.problem.l2norm != 0, cuda("rsqrtf", square + L2_EPS), 1.0))
            for square in (tiles.float_at(cta.dots(which), row) for which in (_QUERY_QUERY, _KEY_KEY))
        ]
        log = pin(tiles.float_at(rows + record.LOG_DECAY, row))
        tiles.set_float(rows + record.QUERY_NORM, row, query_norm * cta.problem.scale)
        tiles.set_float(rows + record.KEY_NORM, row, key_norm)
        tiles.set_float(rows + record.QUERY, row, query_norm * cta.problem.scale * exp2(log))
        tiles.set_float(rows + record.READ, row, key_norm * exp2(log))
        tiles.set_float(
            rows + record.WRITE, row, T.Select(row < cta.chunk.length, key_norm * exp2(last - log), 0.0)
        )
        if not tiles.variant.by_row:
            tiles.set_float(rows + record.DECAY, row, exp2(last))


@macro
def _store_record(cta: _Cta, member: Expr, products: list[Buffer]) -> None:
    tiles = cta.tiles
    variant = tiles.variant
    layout = Record(variant)
    rows = pin(cta.rows(member))
    first_vector = cta.first_vector(member)
    words = fragment()
    vectors = tiles.view("uint32", 4)
    for first in tuple(range(0, layout.rows_bytes // 16, THREADS)):
        vector = first + thread_in_group()
        if vector < layout.rows_bytes // 16:
            for word in T.vectorized(4):
                cta.records[first_vector + layout.rows // 16 + vector, word] = vectors[
                    (rows >> 4) + vector, word
                ]

    # The mask, the key's norm, and the decay if the products lack it.
    weights = accumulator()
    key_norms = tiles.columns(rows + record.KEY_NORM)
    if variant.by_row:
        assign(weights, lambda r: key_norms[r])
        own = tiles.rows(cta.dots(_QUERY_KEY))
        assign(products[0], lambda r: T.Select(row_of(r) == column_of(r), own[r], products[0][r]))
    else:
        logs = tiles.columns(rows + record.LOG_DECAY)
        later_logs = tiles.rows(rows + record.LOG_DECAY)
        assign(weights, lambda r: key_norms[r] * exp2(later_logs[r] - logs[r]))

    query_norms = tiles.rows(rows + record.QUERY_NORM)
    tiles.pack(words, lambda r: _entry(query_norms, products[0][r] * weights[r], r, 0))
    store_fragment(cta.records, first_vector + layout.scores // 16, words)
    if variant.delta:
        later_norms = tiles.rows(rows + record.KEY_NORM)
        assign(weights, lambda r: _entry(later_norms, products[1][r] * weights[r], r, 1))
        system = pin(cta.system(member))
        for r in T.unroll(32):
            tiles.set_float(system, column_of(r) * solve.PITCH + row_of(r), weights[r])


def _solve(cta: _Cta, member: Expr, warp: Expr) -> None:
    """Earlier blocks are more work, so the warps take them in one order and then in the other."""
    block = pin((warp + cta.chunk.slot + cta.key_head) % 4 ^ 3 * member)
    target = cta.first_vector(member) + Record(cta.tiles.variant).solved // 16
    solve.solve(
        cta.tiles, pin(cta.system(member)), pin(cta.rows(member)) + record.BETA, block, cta.records, target
    )


def _entry(norms: Rows, value: Expr, register: Expr, gap: int) -> Expr:
    """Return ``value`` times its row's norm if it is at least ``gap`` below the diagonal, and else 0."""
    return T.Select(column_of(register) + gap <= row_of(register), value * norms[register], 0.0)
