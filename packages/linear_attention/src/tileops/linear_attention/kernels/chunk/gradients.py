"""The gradients of a chunk's queries, keys and gates, from what the two walks have kept.

A CTA is one warpgroup, and takes one key panel of a chunk and a value head. It streams the value panels
through two stages, for five GEMMs. Its results are transposed, with 16 of the key's columns to a warp, so
that the pairs of tokens within the chunk then need no other warp. `row_scores` tells how they are grouped
under gates by row.

A gate's gradient sums the pairs that lie on either side of its token. That is a running sum, to which each
pair adds at its later token what it takes away at its earlier one. Both use the same rounded operands, so
that they cancel to the precision of float32.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tileops.core import program
from tileops.linear_attention.kernels.chunk import gates, record
from tileops.linear_attention.kernels.chunk.gates import PITCH, RowGates, exp2
from tileops.linear_attention.kernels.chunk.given_states import GivenStates, RoundingCorrection
from tileops.linear_attention.kernels.chunk.problem import (
    CHUNK,
    PRELUDE,
    THREADS,
    TILE_BYTES,
    Chunk,
    ChunkVariant,
    Problem,
    Sizes,
    chunk_at,
    head_vectors,
    split,
)
from tileops.linear_attention.kernels.chunk.record import Record
from tileops.linear_attention.kernels.chunk.row_scores import LEVELS, parted_at, pivot_of, toward_pivot
from tileops.linear_attention.kernels.chunk.tiles import (
    Tiles,
    accumulator,
    assign,
    column_of,
    fragment,
    row_of,
    thread_in_group,
    warp_in_group,
)
from tileops.linear_attention.kernels.chunk.walk import state_vector
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, mma, pin
from tileops.tiles.arguments import Pointer, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.ptxas import once_if
from tileops.tiles.reduce import SUM, warp_reduce
from tileops.tiles.strided import Strided, View
from tileops.tiles.warp import lane_id

# Shared memory: two stages of five tiles, the panels of Q and K, and the record's rows.
_GRAD_O, _ERRORS, _Z, _STATE, _GRAD_STATE, _STAGE_BYTES = range(0, 6 * TILE_BYTES, TILE_BYTES)
_Q = 2 * _STAGE_BYTES
_K = _Q + TILE_BYTES
_ROWS = _K + TILE_BYTES
_SMEM_BYTES = _ROWS + record.DECAY
# After the mainloop, in place of the stages: the transposed gradients of P and A, their diagonals, and G.
_PAIRS = (0, TILE_BYTES)
_DIAGONALS = (2 * TILE_BYTES, 2 * TILE_BYTES + record.ROW_BYTES)
_GATES = 3 * TILE_BYTES

GRAD_SKIP, GRAD_BETA, GRAD_LOG_DECAY = range(3)
"""The rows of `GradientArguments.token_terms`. The last is the first of one for each key panel."""


class GradientArguments(NamedTuple):
    """The tensors of the program, beside the results of the walks.

    Attributes:
        grad_q, grad_k: For each value head, and as if the norms were constant.
        token_terms: For each slot and head, rows of a float for each token; see `token_term`.
        grad_g, bias_terms, rate_terms: With gates by row, that gradient, and the others' partial sums.
    """

    problem: Problem
    grad_o: Strided
    errors: Strided
    z: Strided
    states: Pointer
    grad_states: Pointer
    given_states: GivenStates
    grad_q: Strided
    grad_k: Strided
    token_terms: Pointer
    grad_g: Strided
    bias_terms: Pointer
    rate_terms: Pointer


def token_term(variant: ChunkVariant, sizes: Sizes, slot: Expr, head: Expr, row: Expr, token: Expr) -> Expr:
    """Return the index of an element of `GradientArguments.token_terms`."""
    return (
        T.cast(slot * sizes.heads + head, "int64") * (GRAD_LOG_DECAY + variant.panels) + row
    ) * CHUNK + token


class _Tensors:
    def __init__(self, variant: ChunkVariant, arguments: GradientArguments) -> None:
        problem = arguments.problem
        self.inputs = [head_vectors(tensor) for tensor in (problem.q, problem.k)]
        self.streamed = [head_vectors(tensor) for tensor in (arguments.grad_o, arguments.errors, arguments.z)]
        self.results = [head_vectors(tensor) for tensor in (arguments.grad_q, arguments.grad_k)]
        self.states = [
            vectors_at(address, 4, "uint32") for address in (arguments.states, arguments.grad_states)
        ]
        self.records = vectors_at(problem.records, 4, "uint32")
        self.token_terms = vectors_at(arguments.token_terms, 1, "float32")
        if variant.row_gate_dtype is not None:
            self.g: View = problem.gates.g.tensor.vectors(variant.row_gate_dtype, 4, 2)
            self.grad_g = arguments.grad_g.vectors(variant.row_gate_dtype, 4, 2)
            self.bias_terms = vectors_at(arguments.bias_terms, 1, "float32")
            self.rate_terms = vectors_at(arguments.rate_terms, 1, "float32")


@dataclass(frozen=True)
class _Cta:
    tiles: Tiles
    problem: Problem
    tensors: _Tensors
    chunk: Chunk
    head: Expr
    panel: Expr

    @property
    def row_gates(self) -> RowGates:
        return RowGates(
            self.problem.gates, self.problem.sizes, self.tensors.g, self.chunk, self.head, self.panel
        )

    def gate(self, token: Expr, register: Expr) -> Expr:
        """Return a token's ``G`` by row, in the column of the key that a register holds."""
        return self.tiles.float_at(_GATES, token * PITCH + row_of(register))

    @macro
    def store_term(self, row: Expr, token: Expr, value: Expr) -> None:
        at = token_term(self.tiles.variant, self.problem.sizes, self.chunk.slot, self.head, row, token)
        self.tensors.token_terms[at, 0] = value


@dataclass(frozen=True)
class _Sums:
    """Transposed fragments of Q and K, their gradients, and each token's term in the gates' running sum."""

    q: Buffer
    k: Buffer
    grad_q: Buffer
    grad_k: Buffer
    terms: Buffer


@program(EXPLICIT_PASSES, by_address=True)
def gradients(variant: ChunkVariant) -> Any:
    return prim_func(GradientArguments, lambda arguments: _kernel(variant, arguments))


@macro
def _kernel(variant: ChunkVariant, arguments: GradientArguments) -> None:
    sizes = arguments.problem.sizes
    tensors = _Tensors(variant, arguments)
    ctas = sizes.slots * sizes.heads * variant.panels
    with T.Kernel(ctas, threads=THREADS, name="chunk_gradients", prelude=PRELUDE) as index:
        T.annotate_min_blocks_per_sm(2)
        tiles = Tiles(variant, T.alloc_shared((_SMEM_BYTES,), "uint8"))
        slot, head = split(index // variant.panels, sizes.heads)
        wait_for_previous(variant.pdl)
        cta = _Cta(
            tiles, arguments.problem, tensors, chunk_at(sizes, slot), head, pin(index % variant.panels)
        )
        for _ in once_if(cta.chunk.length > 0):
            _differentiate(cta, arguments.given_states)
        if variant.by_row:
            _store_row_gates(cta)


@macro
def _differentiate(cta: _Cta, given_states: GivenStates) -> None:
    tiles = cta.tiles
    variant = tiles.variant
    sizes = cta.problem.sizes
    layout = Record(variant)
    has_beta = variant.delta or not variant.by_row
    grad_pairs = [accumulator() for _ in range(1 + has_beta)]
    grad_q, grad_k, grad_reads = [accumulator() for _ in range(3)]
    accumulators = (*grad_pairs, grad_q, grad_k, *[grad_reads] * variant.delta)
    overlaps = T.alloc_local((2,), "float32")  # Of the state and its gradient, in this thread's two rows.

    # Prologue.
    key_head = pin(T.truncdiv(cta.head, sizes.group))
    for offset, tensor in tuple(zip((_Q, _K), cta.tensors.inputs, strict=True)):
        tiles.copy_panel(offset, tensor, cta.chunk, key_head, cta.panel, sizes.key_size)
    rows = layout.first_vector(sizes, cta.chunk.slot, cta.head) + layout.rows // 16
    tiles.copy_stored(_ROWS, cta.tensors.records, rows, record.DECAY)
    _copy_values(cta, 0, has_beta)
    if variant.by_row:
        cta.row_gates.prefetch()
    for acc in (*accumulators, overlaps):
        assign(acc, lambda _: T.float32(0))

    # Mainloop, over the value panels.
    value_panels = pin(ceil_div(sizes.value_size, CHUNK))
    for step in T.unroll(value_panels, unroll_factor=1):
        _copy_values(cta, step + 1, has_beta)
        tiles.wait_for_copies(1)
        T.sync_threads()  # Wait for the other threads' copies.
        stage = pin((step & 1) * _STAGE_BYTES)
        errors = tiles.load(stage + _ERRORS)
        state = tiles.load_transposed(stage + _STATE, stored=True)
        grad_state = tiles.load_transposed(stage + _GRAD_STATE, stored=True)
        for r in T.unroll(32):
            overlaps[r // 2 % 2] += tiles.element(state, r) * tiles.element(grad_state, r)
        for acc, offset in tuple(zip(grad_pairs, (_GRAD_O, _Z), strict=False)):
            tiles.gemm(acc, errors, tiles.tile(stage + offset), True)
        tiles.gemm(grad_q, state, tiles.tile(stage + _GRAD_O), True)
        tiles.gemm(grad_k, grad_state, tiles.tile(stage + _ERRORS), True)
        if variant.delta:
            tiles.gemm(grad_reads, state, tiles.tile(stage + _Z), True)
        tiles.wait(0, *accumulators)
        if variant.by_row and variant.delta:
            correction = RoundingCorrection(given_states, tiles, sizes, cta.chunk, cta.head, cta.panel)
            correction.add_to(overlaps, step, stage + _STATE, stage + _GRAD_STATE)
        T.sync_threads()  # Wait until all warps have left the stage.

    # The pairs of tokens within the chunk, and those that meet through the state.
    for which in tuple(range(1 + has_beta)):
        _share_pairs(cta, which, grad_pairs[which])
    if variant.by_row:
        cta.row_gates.accumulate(tiles, _GATES)
    else:
        T.sync_threads()  # Wait for the other warps' pairs.
    sums = _Sums(tiles.load_transposed(_Q), tiles.load_transposed(_K), grad_q, grad_k, accumulator())
    _add_through_state(cta, sums, grad_reads, overlaps)
    _add_diagonal(cta, sums)
    for later in tuple(range(4)):
        for earlier in tuple(range(later + (not variant.by_row))):
            _add_pairs(cta, sums, later, earlier, None)
    if variant.by_row:
        for level in T.unroll(LEVELS, unroll_factor=1):
            for block in tuple(range(4)):
                _add_pairs(cta, sums, block, block, level)

    # Epilogue.
    tiles.store_transposed(_Q, grad_q)
    tiles.store_transposed(_K, grad_k)
    T.sync_warp()  # Wait until the other lanes have read G.
    for r in T.unroll(32):
        tiles.set_float(_GATES, column_of(r) * PITCH + row_of(r), sums.terms[r])
    T.sync_threads()  # Wait for the other warps' columns.
    for offset, tensor in tuple(zip((_Q, _K), cta.tensors.results, strict=True)):
        tiles.store_panel(offset, tensor, cta.chunk, cta.head, cta.panel, sizes.key_size)
    if has_beta and T.And(cta.panel == 0, thread_in_group() < 2 * CHUNK):
        diagonals = tiles.float_at(_DIAGONALS[0], thread_in_group())
        cta.store_term(GRAD_SKIP + thread_in_group() // CHUNK, thread_in_group() % CHUNK, diagonals)
    if not variant.by_row:
        _store_head_gate(cta)


@macro
def _copy_values(cta: _Cta, step: Expr, has_beta: bool) -> None:
    tiles = cta.tiles
    sizes = cta.problem.sizes
    if step * CHUNK < sizes.value_size:
        stage = pin(step % 2 * _STAGE_BYTES)
        for offset, tensor in tuple(zip((_GRAD_O, _ERRORS, _Z), cta.tensors.streamed, strict=True))[
            : 2 + has_beta
        ]:
            tiles.copy_panel(stage + offset, tensor, cta.chunk, cta.head, step, sizes.value_size)
        first_vector = state_vector(tiles.variant, sizes, cta.chunk.slot, cta.head, step)
        for offset, scratch in tuple(zip((_STATE, _GRAD_STATE), cta.tensors.states, strict=True)):
            tiles.copy_stored(
                stage + offset, scratch, first_vector + cta.panel * (TILE_BYTES // 16), TILE_BYTES
            )
        T.ptx_commit_group()
    else:
        T.ptx_commit_group()  # Keep the count of groups.


@macro
def _share_pairs(cta: _Cta, which: int, acc: Buffer) -> None:
    """From ``E dO^T`` or ``E Z^T``, write its diagonal and the gradient of each pair's dot product."""
    tiles = cta.tiles
    diagonal = T.alloc_local((2,), "float32")
    assign(diagonal, lambda _: T.float32(0))
    for r in T.unroll(32):
        diagonal[r // 2 % 2] = T.Select(row_of(r) == column_of(r), acc[r], diagonal[r // 2 % 2])
    if lane_id() // 8 == lane_id() % 4:
        for half in (0, 1):
            tiles.set_float(_DIAGONALS[which], row_of(2 * half), diagonal[half])
    if which == 0 or tiles.variant.delta:
        words = _scale_pairs(tiles, which, acc)
        target = tiles.view("uint32", 4)
        for word in T.unroll(16):
            byte = tiles.tile(_PAIRS[which]).byte(row_of(2 * word), word // 2, lane_id() // 4)
            target[byte >> 4, lane_id() % 4] = words[word]


def _scale_pairs(tiles: Tiles, which: int, acc: Buffer) -> Buffer:
    norms = tiles.columns(_ROWS + (record.KEY_NORM if which else record.QUERY_NORM))
    betas = tiles.columns(_ROWS + record.BETA)
    logs = tiles.columns(_ROWS + record.LOG_DECAY)
    own_norms, own_betas, own_logs = (
        tiles.rows(_ROWS + row) for row in (record.KEY_NORM, record.BETA, record.LOG_DECAY)
    )

    def scaled(r: Expr) -> Expr:
        value = acc[r] * (own_norms[r] * own_betas[r]) * (-norms[r] * betas[r] if which else norms[r])
        return value if tiles.variant.by_row else value * exp2(logs[r] - own_logs[r])

    assign(acc, scaled)  # Inside the mask, each would get a branch.
    words = fragment()
    tiles.pack(words, lambda r: T.Select(row_of(r) < column_of(r), acc[r], 0.0))
    return words


@macro
def _add_through_state(cta: _Cta, sums: _Sums, grad_reads: Buffer, overlaps: Buffer) -> None:
    """Scale what the mainloop has found, and start the gates' terms."""
    tiles = cta.tiles
    by_row = tiles.variant.by_row
    betas, queries, reads, writes = [
        tiles.columns(_ROWS + row) for row in (record.BETA, record.QUERY, record.READ, record.WRITE)
    ]
    last = [
        pin(cta.gate(CHUNK - 1, 2 * half) if by_row else tiles.float_at(_ROWS + record.LOG_DECAY, CHUNK - 1))
        for half in (0, 1)
    ]
    totals = T.alloc_local((2,), "float32")  # What every gate of the chunk gets.
    for half in (0, 1):
        totals[half] = overlaps[half] * exp2(last[half])
    for r in T.unroll(32):
        log = pin(cta.gate(column_of(r), r)) if by_row else None
        so_far = pin(exp2(log)) if by_row else 1
        to_come = exp2(T.Select(r // 2 % 2 == 0, last[0], last[1]) - log) if by_row else 1
        sums.grad_q[r] *= queries[r] * so_far
        sums.grad_k[r] *= writes[r] * betas[r] * to_come
        # No gate of the chunk comes after the last token's write.
        written = pin(
            T.Select(column_of(r) < cta.chunk.length - 1, tiles.element(sums.k, r) * sums.grad_k[r], 0.0)
        )
        totals[r // 2 % 2] += written
        sums.terms[r] = tiles.element(sums.q, r) * sums.grad_q[r] - written
        if tiles.variant.delta:
            grad_reads[r] *= -reads[r] * betas[r] * so_far
            sums.grad_k[r] += grad_reads[r]
            sums.terms[r] += tiles.element(sums.k, r) * grad_reads[r]
    for half in (0, 1):
        total = warp_reduce(totals[half], SUM, 4)
        sums.terms[29 + 2 * half] += T.Select(lane_id() % 4 == 3, total, 0.0)


def _add_diagonal(cta: _Cta, sums: _Sums) -> None:
    """Add what a token reads of its own write, which no gate affects."""
    tiles = cta.tiles
    factors = tiles.columns(_DIAGONALS[0])
    for row in (record.QUERY_NORM, record.KEY_NORM, record.BETA):
        more = tiles.columns(_ROWS + row).values
        assign(factors.values, lambda i, more=more: factors.values[i] * more[i])
    assign(sums.grad_q, lambda r: sums.grad_q[r] + factors[r] * tiles.element(sums.k, r))
    assign(sums.grad_k, lambda r: sums.grad_k[r] + factors[r] * tiles.element(sums.q, r))


@dataclass(frozen=True)
class _Block:
    """16 tokens: the factors that decay them to a pivot, and their queries and keys after that."""

    first: int
    factors: Buffer
    q: Buffer
    k: Buffer


def _block(cta: _Cta, sums: _Sums, block: int, exponent: Callable[[Expr, Expr], Expr]) -> _Block:
    tiles = cta.tiles
    first = 8 * block
    factors = T.alloc_local((8,), "float32")
    decayed = [T.alloc_local((4,), "uint32") for _ in range(2)]
    assign(
        factors, lambda r: exp2(exponent(column_of(first + r), r)) if tiles.variant.by_row else T.float32(1)
    )
    for target, source in zip(decayed, (sums.q, sums.k), strict=True):
        if tiles.variant.by_row:
            tiles.pack_scaled(target, source, factors, first)
        else:
            assign(target, lambda word, source=source: source[first // 2 + word])
    return _Block(first, factors, *decayed)


def _add_pairs(cta: _Cta, sums: _Sums, later: int, earlier: int, level: Expr | None) -> None:
    """Add the pairs of two blocks of 16 tokens; or those of one block that are parted at a ``level``."""
    tiles = cta.tiles
    if level is None:
        pivot = 16 * earlier + 15
        after = _block(cta, sums, later, lambda token, r: cta.gate(token, r) - cta.gate(pivot, r))
        before = _block(cta, sums, earlier, lambda token, r: cta.gate(pivot, r) - cta.gate(token, r))
    else:

        def exponent(token: Expr, r: Expr) -> Expr:
            return (cta.gate(token, r) - cta.gate(pivot_of(token, level), r)) * toward_pivot(token, level)

        after = before = _block(cta, sums, later, exponent)

    def product(a: list[tuple[Buffer, int]], transposed: bool) -> Buffer:
        acc = T.alloc_local((8,), "float32")
        assign(acc, lambda _: T.float32(0))
        for words, which in a:
            steps = (later, earlier) if transposed else (earlier, later)
            pairs = tiles.block(tiles.tile(_PAIRS[which]), *steps, transposed)
            if level is not None:
                assign(pairs, lambda word, pairs=pairs: pairs[word] & _level_mask(word, level))
            mma.m16n16k16(tiles.variant.dtype, acc, 0, words, 0, pairs)
        return acc

    _add_part(tiles, sums.grad_q, sums.terms, after, after.q, product([(before.k, 0)], False), 1)
    if tiles.variant.delta:
        _add_part(tiles, sums.grad_k, sums.terms, after, after.k, product([(before.k, 1)], False), 1)
    readers = [(after.q, 0), (after.k, 1)][: 1 + tiles.variant.delta]
    _add_part(tiles, sums.grad_k, sums.terms, before, before.k, product(readers, True), -1)


def _level_mask(word: Expr, level: Expr) -> Expr:
    """Return the bits of a B operand's word that belong to pairs of a level."""
    one = word // 2 * 8 + lane_id() // 4
    other = word % 2 * 8 + lane_id() % 4 * 2
    low, high = (
        T.Select(parted_at(one, other + i, level), T.uint32(0xFFFF << 16 * i), T.uint32(0)) for i in (0, 1)
    )
    return low | high


@macro
def _add_part(
    tiles: Tiles, grad: Buffer, terms: Buffer, block: _Block, operand: Buffer, part: Buffer, sign: int
) -> None:
    for r in T.unroll(8):
        grad[block.first + r] += block.factors[r] * part[r]
        terms[block.first + r] += sign * tiles.element(operand, r) * part[r]


@macro
def _store_head_gate(cta: _Cta) -> None:
    """Sum each token's terms over the panel. Lanes start at different columns, against bank conflicts."""
    token = thread_in_group() // 2
    total = T.alloc_local((1,), "float32")
    total[0] = 0
    for i in T.unroll(32):
        total[0] += cta.tiles.float_at(_GATES, token * PITCH + lane_id() % 2 * 32 + (lane_id() + i) % 32)
    both = warp_reduce(total[0], SUM, 2)
    if lane_id() % 2 == 0:
        cta.store_term(GRAD_LOG_DECAY + cta.panel, token, both)


@macro
def _store_row_gates(cta: _Cta) -> None:
    """Take the running sums, and go back through the gates' activation. Padding gets zeros."""
    tiles = cta.tiles
    sizes = cta.problem.sizes
    arguments = cta.problem.gates
    rows = cta.row_gates
    given = rows.load()
    grads = accumulator()
    pair = T.alloc_local((2,), cta.tensors.g.vectors.dtype)
    totals = T.alloc_local((3,), "float32")  # For the bias of two columns, and for the rate.
    assign(totals, lambda _: T.float32(0))
    assign(grads, lambda _: T.float32(0))
    if cta.chunk.length > 0:
        for i in T.unroll(16):
            tiles.load_floats(grads, 2 * i, 2, _GATES, rows.row(i) * (PITCH // 2) + lane_id())
    gates.scan_tokens(tiles, _GATES, grads, reverse=True)
    rate = gates.rate_of(arguments, cta.head)
    for i in T.unroll(16):
        for half in (0, 1):
            decay = gates.activate(arguments, pin(given[2 * i + half]), rate, rows.is_valid(i))
            pair[half] = T.cast(grads[2 * i + half] * decay.slope, pair.dtype)
            totals[half] += grads[2 * i + half] * decay.slope
            totals[2] += grads[2 * i + half] * decay.rate_slope
        if T.And(rows.row(i) < cta.chunk.rows, rows.column < sizes.key_size):
            cta.tensors.grad_g.store(rows.index(i), pair)
    part = T.cast(cta.chunk.slot, "int64") * 4 + warp_in_group()
    for half in (0, 1):
        if T.And(arguments.bias.present, rows.column < sizes.key_size):
            cta.tensors.bias_terms[
                (part * sizes.heads + cta.head) * sizes.key_size + rows.column + half, 0
            ] = totals[half]
    total = warp_reduce(totals[2], SUM)
    if T.And(arguments.rate.present, lane_id() == 0):
        cta.tensors.rate_terms[(part * tiles.variant.panels + cta.panel) * sizes.heads + cta.head, 0] = total
