"""The walk through a sequence's chunks, with the state in registers.

A CTA takes 64 value columns of one head, which need nothing from the others. Its consumer warpgroup holds the
state transposed, so that the state and all that follows from it are A operands: no result goes through shared
memory, and its warps do not wait for each other. A producer warpgroup copies the next chunks into a pipeline
by ``cp.async``, and stores the tile that the consumer has left in place of the values.

For the backward pass, half of the CTAs walk forward and keep each chunk's first state and its ``E``. The
others walk back with the state's gradient, and keep that and ``Z``, the gradient of ``beta R``.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tileops.core import program
from tileops.linear_attention.kernels.chunk import gates, record
from tileops.linear_attention.kernels.chunk.problem import (
    CHUNK,
    PRELUDE,
    THREADS,
    TILE_BYTES,
    ChunkVariant,
    Problem,
    Sequence,
    Sizes,
    head_vectors,
    sequence_at,
    split,
)
from tileops.linear_attention.kernels.chunk.record import Record
from tileops.linear_attention.kernels.chunk.tiles import (
    Tiles,
    accumulator,
    assign,
    column_of,
    fragment,
    row_of,
    store_fragment,
)
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin, round_up
from tileops.tiles.arguments import Int32, Pointer, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.ptxas import warp_index
from tileops.tiles.strided import Strided, View
from tileops.tiles.tile import SwizzledTile

Pass = Literal["outputs", "states", "reverse"]
_MAX_STAGES = 3
_RESIDENT_PANELS = 2  # Of a wider state, only one panel at a time has the registers for its 16-bit copy.
_BARRIER = 1


class WalkTensors(NamedTuple):
    """What one direction reads and writes.

    Attributes:
        values, results: V, and O or ``E``; in reverse, the gradient of O, and ``Z``.
        states: For the backward pass, a 16-bit state for each slot; see `state_vector`.
    """

    values: Strided
    results: Strided
    first_state: Pointer
    has_first_state: Int32
    last_state: Pointer
    has_last_state: Int32
    states: Pointer


class WalkArguments(NamedTuple):
    """The strides are those within a head's float32 state."""

    problem: Problem
    key_stride: Int32
    value_stride: Int32
    forward: WalkTensors
    reverse: WalkTensors


def stages_within(variant: ChunkVariant, smem_budget: int) -> int:
    return min(smem_budget // _stage_bytes(variant), _MAX_STAGES)


def _stage_bytes(variant: ChunkVariant) -> int:
    """A stage holds a record's tiles with Q and K, then the values, then the record's rows."""
    layout = Record(variant)
    return round_up(layout.tiles_end + TILE_BYTES + layout.rows_bytes, 1024)


def state_vector(variant: ChunkVariant, sizes: Sizes, slot: Expr, head: Expr, value_panel: Expr) -> Expr:
    """Return where the tiles of a chunk's state start: one for each key panel, with a row for each value."""
    index = T.cast(slot * sizes.heads + head, "int64") * ceil_div(sizes.value_size, CHUNK) + value_panel
    return pin(index * (variant.panels * TILE_BYTES // 16))


@dataclass(frozen=True)
class _Direction:
    kind: Pass
    arguments: WalkTensors
    values: View
    results: View
    first_state: Buffer
    last_state: Buffer
    states: Buffer


def _direction(kind: Pass, tensors: WalkTensors) -> _Direction:
    values, results = map(head_vectors, (tensors.values, tensors.results))
    first, last = (vectors_at(state, 1, "float32") for state in (tensors.first_state, tensors.last_state))
    return _Direction(kind, tensors, values, results, first, last, vectors_at(tensors.states, 4, "uint32"))


@dataclass(frozen=True)
class _Cta:
    tiles: Tiles
    stages: int
    problem: Problem
    state_strides: tuple[Expr, Expr]
    q: View
    k: View
    records: Buffer
    sequence: Sequence
    head: Expr
    key_head: Expr
    value_panel: Expr

    def stage(self, step: Expr) -> "_Stage":
        start = T.truncmod(step, self.stages) * _stage_bytes(self.tiles.variant)
        return _Stage(self.tiles, Record(self.tiles.variant), pin(start))

    def chunk_index(self, direction: _Direction, step: Expr) -> Expr:
        return self.sequence.chunks - 1 - step if direction.kind == "reverse" else step


@dataclass(frozen=True)
class _Stage:
    tiles: Tiles
    layout: Record
    start: Expr

    def at(self, offset: int) -> Expr:
        return self.start + offset

    def tile(self, offset: int, panel: int = 0) -> SwizzledTile:
        """Queries and keys are stored tiles only if they come from the record."""
        return self.tiles.tile(self.at(offset + panel * TILE_BYTES), stored=offset < self.layout.rows)

    @property
    def values(self) -> Expr:
        return self.at(self.layout.tiles_end)

    def row(self, offset: int) -> Expr:
        return self.at(self.layout.tiles_end + TILE_BYTES + offset)


@program(EXPLICIT_PASSES, by_address=True)
def walk(variant: ChunkVariant, stages: int, backward: bool) -> Any:
    return prim_func(WalkArguments, lambda arguments: _kernel(variant, stages, backward, arguments))


@macro
def _kernel(variant: ChunkVariant, stages: int, backward: bool, arguments: WalkArguments) -> None:
    problem = arguments.problem
    sizes = problem.sizes
    q, k = [head_vectors(tensor) for tensor in (problem.q, problem.k)]
    records = vectors_at(problem.records, 4, "uint32")
    forward = _direction("states" if backward else "outputs", arguments.forward)
    reverse = _direction("reverse", arguments.reverse)
    value_panels = ceil_div(sizes.value_size, CHUNK)
    ctas = sizes.sequences * sizes.heads * value_panels * (1 + backward)
    with T.Kernel(ctas, threads=2 * THREADS, name="chunk_walk", prelude=PRELUDE) as cta_index:
        tiles = Tiles(variant, T.alloc_shared((stages * _stage_bytes(variant),), "uint8"))
        rest, value_panel = split(cta_index >> int(backward), value_panels)
        index, head = split(rest, sizes.heads)
        wait_for_previous(variant.pdl)
        strides = (arguments.key_stride, arguments.value_stride)
        sequence = sequence_at(sizes, index)
        key_head = pin(T.truncdiv(head, sizes.group))
        cta = _Cta(tiles, stages, problem, strides, q, k, records, sequence, head, key_head, value_panel)
        if not backward:
            _run(cta, forward)
        elif cta_index % 2 == 0:
            _run(cta, reverse)
        else:
            _run(cta, forward)


@macro
def _run(cta: _Cta, direction: _Direction) -> None:
    if warp_index() >= THREADS // 32:
        _produce(cta, direction)
    else:
        _consume(cta, direction)


@macro
def _sync_warpgroups() -> None:
    T.sync_threads(_BARRIER, 2 * THREADS)


@macro
def _produce(cta: _Cta, direction: _Direction) -> None:
    tiles = cta.tiles
    chunks = pin(cta.sequence.chunks)
    for step in T.unroll(cta.stages - 1, unroll_factor=1):
        _copy_chunk(cta, direction, step)
    for step in T.unroll(chunks + 1, unroll_factor=1):
        tiles.wait_for_copies(max(cta.stages - 2, 0))
        # Hand this step's stage to the consumer, and wait until it has left the previous one.
        _sync_warpgroups()
        if (direction.kind != "states" or tiles.variant.delta) and step > 0:
            chunk = cta.sequence.chunk(cta.chunk_index(direction, step - 1))
            size = cta.problem.sizes.value_size
            tiles.store_panel(
                cta.stage(step - 1).values, direction.results, chunk, cta.head, cta.value_panel, size
            )
        _copy_chunk(cta, direction, step + cta.stages - 1)
        if cta.stages == 1:
            tiles.wait_for_copies(0)
            _sync_warpgroups()  # The only stage has just been filled.


@macro
def _copy_chunk(cta: _Cta, direction: _Direction, step: Expr) -> None:
    if step < cta.sequence.chunks:
        _start_copies(cta, direction, step)
        T.ptx_commit_group()
    else:
        T.ptx_commit_group()  # Keep the count of groups.


def _start_copies(cta: _Cta, direction: _Direction, step: Expr) -> None:
    tiles = cta.tiles
    variant = tiles.variant
    sizes = cta.problem.sizes
    stage = cta.stage(step)
    layout = stage.layout
    chunk = cta.sequence.chunk(cta.chunk_index(direction, step))
    first_vector = layout.first_vector(sizes, chunk.slot, cta.head)
    for offset in range(0, layout.tiles_end, TILE_BYTES):
        is_query = layout.queries <= offset < layout.write_keys
        if direction.kind == "states" and (is_query or offset == layout.scores):
            continue
        if offset < layout.rows:
            tiles.copy_stored(stage.at(offset), cta.records, first_vector + offset // 16, TILE_BYTES)
        else:
            panel = (offset - layout.queries) // TILE_BYTES % variant.panels
            tiles.copy_panel(
                stage.at(offset), cta.q if is_query else cta.k, chunk, cta.key_head, panel, sizes.key_size
            )
    tiles.copy_panel(stage.values, direction.values, chunk, cta.head, cta.value_panel, sizes.value_size)
    tiles.copy_stored(stage.row(0), cta.records, first_vector + layout.rows // 16, layout.rows_bytes)


@macro
def _consume(cta: _Cta, direction: _Direction) -> None:
    variant = cta.tiles.variant
    state = [accumulator() for _ in range(variant.panels)]
    skip = cta.problem.skip.load((cta.head,))

    # Prologue: the first state.
    for acc in state:
        assign(acc, lambda _: T.float32(0))
    if direction.arguments.has_first_state != 0:
        _move_state(cta, state, direction.first_state, store=False)
        if direction.kind == "states":
            _first_decay(cta, state)

    # Mainloop.
    for step in T.unroll(pin(cta.sequence.chunks), unroll_factor=1):
        _wait_for_stage(cta)
        if direction.kind == "reverse":
            _step_back(cta, direction, step, state)
        else:
            _step_forward(cta, direction, step, state, skip)
    _wait_for_stage(cta)  # There is none, but this hands over the last results.

    # Epilogue: the last state.
    if direction.arguments.has_last_state != 0:
        if direction.kind == "reverse":
            _first_decay(cta, state)
        _move_state(cta, state, direction.last_state, store=True)


def _first_decay(cta: _Cta, state: list[Buffer]) -> None:
    """Apply a head's first gate to the initial state, or to its gradient.

    That gate scales every term of the gradient, and in the GEMMs' operands it would underflow float16.
    """
    if not cta.tiles.variant.by_row:
        token = gates.token_at(cta.problem.gates, False, cta.sequence.chunk(0), T.int32(0), cta.head)
        decay = pin(gates.exp2(token.decay.log2))
        for acc in state:
            assign(acc, lambda r, acc=acc: acc[r] * decay)


@macro
def _wait_for_stage(cta: _Cta) -> None:
    for _ in tuple(range(2 if cta.stages == 1 else 1)):
        _sync_warpgroups()


@macro
def _move_state(cta: _Cta, state: list[Buffer], tensor: Buffer, store: bool) -> None:
    sizes = cta.problem.sizes
    key_stride, value_stride = cta.state_strides
    start = T.cast(cta.sequence.index * sizes.heads + cta.head, "int64") * (sizes.key_size * sizes.value_size)
    for half in (0, 1):
        value = cta.value_panel * CHUNK + row_of(2 * half)
        first = pin(start + (value * value_stride + column_of(0) * key_stride))
        keys = pin(T.Select(value < sizes.value_size, sizes.key_size, 0))
        for panel, acc in tuple(enumerate(state)):
            for block in T.unroll(8):
                key = panel * CHUNK + 8 * block
                for i in (0, 1):
                    at = first + pin((key + i) * key_stride)
                    if store and key < keys:
                        tensor[at, 0] = acc[4 * block + 2 * half + i]
                    if not store:
                        acc[4 * block + 2 * half + i] = T.if_then_else(key < keys, tensor[at, 0], 0.0)


def _read_and_decay(
    cta: _Cta, direction: _Direction, step: Expr, state: list[Buffer], reads: list[tuple[Buffer, int]]
) -> None:
    """Start the state times each ``(accumulator, tiles)`` of ``reads``. Keep it if need be, and decay it.

    The decay comes before the GEMMs, since ptxas waits for those if it changes an accumulator amid them.
    """
    tiles = cta.tiles
    variant = tiles.variant
    stage = cta.stage(step)
    panels = list(range(variant.panels))
    for together in [panels] if variant.panels <= _RESIDENT_PANELS else [[panel] for panel in panels]:
        rounded = {panel: fragment() for panel in together}
        for panel, words in rounded.items():
            tiles.pack(words, state[panel].__getitem__)
            _decay(tiles, stage, state[panel], panel)
        for acc, offset in reads:
            for panel, words in rounded.items():
                tiles.gemm(acc, words, stage.tile(offset, panel), True, panel > 0)
        if direction.kind != "outputs":
            slot = cta.sequence.first_slot + cta.chunk_index(direction, step)
            first_vector = state_vector(variant, cta.problem.sizes, slot, cta.head, cta.value_panel)
            for panel, words in rounded.items():
                store_fragment(direction.states, first_vector + panel * (TILE_BYTES // 16), words)
        if reads and variant.panels > _RESIDENT_PANELS:
            tiles.wait(0, *(acc for acc, _ in reads))


def _decay(tiles: Tiles, stage: _Stage, acc: Buffer, panel: int) -> None:
    if tiles.variant.by_row:
        _scale(tiles, acc, stage.row(record.DECAY + panel * record.ROW_BYTES))
    else:
        decay = pin(tiles.float_at(stage.row(record.DECAY), 0))
        assign(acc, lambda r: acc[r] * decay)


def _scale(tiles: Tiles, acc: Buffer, row: Expr) -> None:
    factors = tiles.columns(row)
    assign(acc, lambda r: acc[r] * factors[r])


def _add_to_state(tiles: Tiles, stage: _Stage, state: list[Buffer], words: Buffer, offset: int) -> None:
    for panel, acc in enumerate(state):
        tiles.gemm(acc, words, stage.tile(offset, panel), False)


def _step_forward(cta: _Cta, direction: _Direction, step: Expr, state: list[Buffer], skip: Expr) -> None:
    tiles = cta.tiles
    variant = tiles.variant
    stage = cta.stage(step)
    layout = stage.layout
    has_outputs = direction.kind == "outputs"
    errors = accumulator()
    outputs = accumulator()
    reads = [(errors, layout.read_keys)] * variant.delta + [(outputs, layout.queries)] * has_outputs
    _read_and_decay(cta, direction, step, state, reads)
    values = tiles.load_transposed(stage.values)
    betas = tiles.columns(stage.row(record.BETA))

    # E: what each token writes, before beta.
    if variant.delta:
        factors = tiles.columns(stage.row(record.READ))
        tiles.wait(variant.panels * has_outputs, errors)
        assign(errors, lambda r: tiles.element(values, r) - errors[r] * factors[r])
        residuals = fragment()
        tiles.pack(residuals, lambda r: errors[r] * betas[r])
        tiles.gemm(errors, residuals, stage.tile(layout.solved), False)
        tiles.wait(0, errors)
        if not has_outputs:
            tiles.store_transposed(stage.values, errors)
        assign(errors, lambda r: errors[r] * betas[r])
    else:
        assign(errors, lambda r: tiles.element(values, r) * betas[r])

    # The outputs, and the writes to the state.
    if has_outputs:
        tiles.wait(0, outputs)
        _scale(tiles, outputs, stage.row(record.QUERY))
        if not (variant.delta or variant.by_row):
            assign(outputs, lambda r: outputs[r] + skip * tiles.element(values, r))
        writes = fragment()
        tiles.pack(writes, errors.__getitem__)
        tiles.gemm(outputs, writes, stage.tile(layout.scores), True)
    factors = tiles.columns(stage.row(record.WRITE))
    decayed = fragment()
    tiles.pack(decayed, lambda r: errors[r] * factors[r])
    _add_to_state(tiles, stage, state, decayed, layout.write_keys)
    if has_outputs:
        tiles.wait(variant.panels, outputs)
        tiles.store_transposed(stage.values, outputs)
    tiles.wait(0, *state)


@macro
def _add_rounding_error(
    tiles: Tiles, stage: _Stage, state: list[Buffer], grad_outputs: Buffer, is_returned: Expr
) -> None:
    """If the state's gradient is returned, in float32, add what rounding takes from the decayed ``dO``."""
    if is_returned != 0:
        factors = tiles.columns(stage.row(record.QUERY))
        words = fragment()
        tiles.pack(words, lambda r: tiles.element(grad_outputs, r) * factors[r])
        tiles.pack(words, lambda r: tiles.element(grad_outputs, r) * factors[r] - tiles.element(words, r))
        _add_to_state(tiles, stage, state, words, stage.layout.queries)
        tiles.wait(0, *state)


def _step_back(cta: _Cta, direction: _Direction, step: Expr, state: list[Buffer]) -> None:
    tiles = cta.tiles
    variant = tiles.variant
    stage = cta.stage(step)
    layout = stage.layout
    grad_writes = accumulator()
    _read_and_decay(cta, direction, step, state, [(grad_writes, layout.write_keys)])
    grad_outputs = tiles.load_transposed(stage.values)

    # The gradient of beta E, and what the outputs add to that of the state.
    tiles.wait(0, grad_writes)
    _add_rounding_error(tiles, stage, state, grad_outputs, direction.arguments.has_last_state)
    _scale(tiles, grad_writes, stage.row(record.WRITE))
    tiles.gemm(grad_writes, grad_outputs, stage.tile(layout.scores), False)
    factors = tiles.columns(stage.row(record.QUERY))
    decayed = fragment()
    tiles.pack(decayed, lambda r: tiles.element(grad_outputs, r) * factors[r])
    _add_to_state(tiles, stage, state, decayed, layout.queries)
    tiles.wait(variant.panels, grad_writes)

    # Z, and what the delta rule's reads add to the gradient of the state.
    if variant.delta:
        betas = tiles.columns(stage.row(record.BETA))
        grad_errors = fragment()
        tiles.pack(grad_errors, lambda r: grad_writes[r] * betas[r])
        tiles.gemm(grad_writes, grad_errors, stage.tile(layout.solved), True)
        read_factors = tiles.columns(stage.row(record.READ))
        tiles.wait(0, grad_writes, *state)
        grad_reads = fragment()
        tiles.pack(grad_reads, lambda r: -grad_writes[r] * betas[r] * read_factors[r])
        _add_to_state(tiles, stage, state, grad_reads, layout.read_keys)
    tiles.store_transposed(stage.values, grad_writes)
    tiles.wait(0, *state)
