"""The selective scan's gradients, on the schedule of `common`, from the last tile to the first.

A first launch stores the states before every tile. From those, a thread redoes a tile's states in registers,
and walks back over them. Sums over states go through shared memory, and sums over a warp's channels through
shuffles. Further launches add up the CTAs' partial sums in a fixed order, so the result is deterministic.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.core.common_programs import column_sum
from tileops.mamba.kernels.call_spec import ScanBwdInterface, ScanCall, ScanForm, ScanInputs
from tileops.mamba.kernels.scan import common
from tileops.mamba.kernels.scan.common import (
    CHECKPOINT_TOKENS,
    HELD,
    LOG2_E,
    PRECISE,
    Operands,
    Place,
    Scan,
    Tile,
)
from tileops.mamba.kernels.scan.forward import ForwardArguments, scan_fwd
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.activations import activate, backpropagate
from tileops.tiles.arguments import flatten, prim_func
from tileops.tiles.host import check_count
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.maths import FLUSHING_PRELUDE
from tileops.tiles.strided import Strided, View
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

# A column's sum is serial, so more rows than this are first folded into a few, side by side.
_MOST_ROWS = 4096
_FOLDED_ROWS = 64


class ScanBwdKernel(Kernel, ScanBwdInterface):
    """The kernel for any batch."""

    replayable = True

    def __init__(self, form: ScanForm, pdl: bool) -> None:
        self._checkpoint = scan_fwd(form._replace(skip=False, gated=False, grad_states=False), True, pdl)
        self._program = scan_bwd(form, pdl)
        self._sums = {dtype: column_sum(dtype, pdl) for dtype in ("float32", form.dtype)}
        self._form = form

    @classmethod
    def pdl_for(cls, call: ScanCall) -> bool:
        return call.arch >= 90

    def forward(
        self, grad_y: Tensor, grad_states: Tensor | None, inputs: ScanInputs
    ) -> tuple[Tensor | None, ...]:
        u = inputs.u
        operands = Operands.of(inputs)
        sequences = operands.batch.sequences
        warps = common.warps_of(self._form)
        grads: Any = [None if tensor is None else tensor.new_empty(tensor.shape) for tensor in inputs[:-1]]
        grads = ScanInputs._make([*grads, None])

        def scratch(*shape: int) -> Tensor:
            return u.new_empty(shape, dtype=torch.float32)

        def partials(rows: int, *shape: int) -> Tensor:
            return scratch(rows + _FOLDED_ROWS if rows > _MOST_ROWS else rows, *shape)

        # Each has a row for each sequence, each block of channels, or each warp of a sequence.
        of_A = partials(sequences, *inputs.A.shape)
        of_B, of_C = (
            partials(operands.blocks, u.shape[0] * u.shape[1], *inputs.B.shape[2:]) for _ in range(2)
        )
        of_D, of_bias = (partials(sequences * warps, u.shape[2]) for _ in range(2))
        for name, tensor in (("A", inputs.A), ("B", inputs.B)):
            check_count(f"the gradient of a selective scan: {name}", "elements", tensor.numel())
        if operands.ctas:
            tiles = u.shape[0] * u.shape[1] // CHECKPOINT_TOKENS + sequences
            checkpoints = Strided.of(
                scratch(tiles, operands.groups * operands.blocks * warps * WARP_SIZE * HELD)
            )
            self._checkpoint.on(u)(*flatten(ForwardArguments(operands, Strided.of(None), checkpoints)))
            results = grads.u, grads.delta, of_A, of_B, of_C, of_D, grads.z, of_bias, grads.initial_states
            tensors = _Gradients._make(map(Strided.of, (grad_y, grad_states, *results)))
            self._program.on(u)(*flatten(_Arguments(operands, checkpoints, tensors)))
        sums = (of_A, grads.A), (of_B, grads.B), (of_C, grads.C), (of_D, grads.D), (of_bias, grads.delta_bias)
        for rows, grad in sums:
            if grad is not None and grad.numel():
                self._add_up(rows, grad)
        return tuple(grads[:-1])

    def _add_up(self, partials: Tensor, grad: Tensor) -> None:
        """Past `_MOST_ROWS`, the last rows are spare. Whole groups are folded into them, after the rest."""
        width = grad.numel()
        if partials.shape[0] > _MOST_ROWS:
            groups = partials.shape[0] // _FOLDED_ROWS - 1
            folded = partials[partials.shape[0] - _FOLDED_ROWS :]
            self._sums["float32"].on(grad)(partials, folded, None, None, 1, groups, _FOLDED_ROWS * width)
            partials = partials[groups * _FOLDED_ROWS :]
        add_up = self._sums["float32" if grad.dtype == torch.float32 else self._form.dtype]
        add_up.on(grad)(partials, grad, partials, grad, 1, partials.shape[0], width)


class _Gradients(NamedTuple):
    """Those that come in, and then those of the inputs, or their partial sums."""

    y: Strided
    final_states: Strided
    u: Strided
    delta: Strided
    A: Strided
    B: Strided
    C: Strided
    D: Strided
    z: Strided
    delta_bias: Strided
    initial_states: Strided


class _Arguments(NamedTuple):
    operands: Operands
    checkpoints: Strided
    grads: _Gradients


@dataclass(frozen=True)
class _Shared:
    """By token: the gradient of what is read from the state, and `common.new_partials` of three sums.

    Those are what is read, and the gradients of a token's ``write`` and of the step in its decay.
    """

    grad_read: Buffer
    read: Buffer
    grad_write: Buffer
    grad_step: Buffer


@program(EXPLICIT_PASSES, by_address=True)
def scan_bwd(form: ScanForm, pdl: bool) -> Any:
    return prim_func(_Arguments, partial(_kernel, form, pdl))


@macro
def _kernel(form: ScanForm, pdl: bool, args: _Arguments) -> None:
    scan = Scan.of(form, CHECKPOINT_TOKENS, args.operands)
    grads = args.grads
    checkpoints = args.checkpoints.vectors("float32", 2, HELD)
    grad_y, grad_u, grad_delta, grad_z = [
        tensor.elements(form.dtype, 3) for tensor in (grads.y, grads.u, grads.delta, grads.z)
    ]
    grad_final, grad_initial, grad_A = [
        tensor.elements("float32", 3) for tensor in (grads.final_states, grads.initial_states, grads.A)
    ]
    grad_B, grad_C = [tensor.elements("float32", 4) for tensor in (grads.B, grads.C)]
    grad_D, grad_bias = [tensor.elements("float32", 2) for tensor in (grads.D, grads.delta_bias)]
    threads = scan.warps * WARP_SIZE
    with T.Kernel(args.operands.ctas, threads=threads, name="scan_bwd", prelude=FLUSHING_PRELUDE) as cta:
        shared = _Shared(
            T.alloc_shared((scan.tokens, WARP_SIZE), "float32", scope="shared"),
            *[common.new_partials(scan, "shared.dyn") for _ in range(3)],
        )
        history = T.alloc_local(((scan.tokens + 1) * HELD,), "float32")  # The states before each token.
        checkpoint, grad_rates = [T.alloc_local((HELD,), "float32") for _ in range(2)]
        inputs, steps, slopes, grad_reads, grad_gates = [
            T.alloc_local((scan.staged,), "float32") for _ in range(5)
        ]
        # The gradients of D and of the bias. Summed by tile first, they lose less to rounding.
        channel_sums, tile_sums = [T.alloc_local((2,), "float32") for _ in range(2)]

        # Prologue: load the last state's gradient, and fetch the last tile.
        if pdl:
            T.pdl_sync()  # Wait for the checkpoints.
        place = common.place_of(scan, cta)
        span = place.span
        tile = common.new_tile(scan, place, grad_y, *([scan.z] if form.gated else []))
        rates = common.load_rates(scan, place)
        grad_state = common.load_states(
            scan, place, grad_final if form.grad_states else None, (place.sequence,)
        )
        skip = pin(scan.D[(place.channel,)]) if form.skip else None
        T.clear(grad_rates)
        T.clear(channel_sums)
        if place.tiles > 0:
            _fetch(scan, place, tile, place.tiles - 1, checkpoints, checkpoint)

        for iteration in T.serial(place.tiles):
            # Stage this tile, and fetch the one before it.
            current = pin(place.tiles - 1 - iteration)
            first = pin(span.start + current * scan.tokens)
            common.stage(scan, place, tile)
            for i in T.unroll(scan.staged):
                inputs[i] = tile.fetched(0, i)
                steps[i] = tile.steps[scan.staged_token(i), lane_id() * 2]
                slopes[i] = PRECISE.sigmoid(tile.fetched(1, i) + tile.bias) if form.softplus else 1
                grad_reads[i] = tile.fetched(2, i)
                if form.gated:
                    grad_gates[i] = backpropagate("silu", tile.fetched(3, i), grad_reads[i], PRECISE)
                    grad_reads[i] *= activate("silu", tile.fetched(3, i), PRECISE)
                shared.grad_read[scan.staged_token(i), lane_id()] = grad_reads[i]
            for j in T.unroll(HELD):
                history[j] = checkpoint[j]
            _fetch(scan, place, tile, T.max(current - 1, 0), checkpoints, checkpoint)
            T.sync_threads()  # Wait for the warps that stage the other tokens.

            _redo_states(scan, tile, shared, rates, history)
            for back in T.unroll(scan.tokens):
                t = scan.tokens - 1 - back
                terms = _step_back(
                    scan, tile, shared, t, first + t < span.end, rates, history, grad_state, grad_rates
                )
                _store_projections(scan, place, terms, first + t, grad_B, grad_C)
            T.sync_threads()  # Wait for the warps that hold the other states.

            # Store the gradients of the tokens that this warp staged.
            T.clear(tile_sums)
            for i in T.unroll(scan.staged):
                token = scan.staged_token(i)
                index = span.row, first + token, place.channel
                grad_write = common.total(scan, shared.grad_write, token)
                grad_decay = common.total(scan, shared.grad_step, token) * (1 / LOG2_E)
                grad_raw = (grad_decay + grad_write * inputs[i]) * slopes[i]
                grad_input = grad_write * steps[i]
                if T.And(place.inside, index[1] < span.end):
                    common.store(grad_delta, index, grad_raw)
                    common.store(
                        grad_u, index, grad_input + skip * grad_reads[i] if form.skip else grad_input
                    )
                    if form.gated:
                        read = common.total(scan, shared.read, token)
                        common.store(
                            grad_z, index, grad_gates[i] * (read + skip * inputs[i] if form.skip else read)
                        )
                    tile_sums[0] += grad_reads[i] * inputs[i]
                    tile_sums[1] += grad_raw
            for at in T.unroll(2):
                channel_sums[at] += tile_sums[at]

        # Epilogue: store the first state's gradient, and the partial sums.
        if form.initial:
            common.store_states(scan, place, grad_state, grad_initial)
        common.store_states(scan, place, grad_rates, grad_A)
        if place.inside:
            for part, target in tuple(enumerate((grad_D, grad_bias))):
                common.store(
                    target, (place.sequence * scan.warps + warp_id(), place.channel), channel_sums[part]
                )


def _fetch(scan: Scan, place: Place, tile: Tile, index: Expr, checkpoints: View, checkpoint: Buffer) -> None:
    common.fetch(scan, place, tile, place.span.start + index * scan.tokens)
    checkpoints.load(place.checkpoint(scan, index), checkpoint)


@macro
def _redo_states(scan: Scan, tile: Tile, shared: _Shared, rates: Buffer, history: Buffer) -> None:
    """What it gives for tokens past the sequence's end is not used."""
    for t in T.unroll(scan.tokens):
        token = common.read_token(scan, tile, t)
        for j in T.unroll(HELD):
            history[(t + 1) * HELD + j] = (
                token.decay(rates, j) * history[t * HELD + j] + token.write * token.B[j]
            )
        if scan.form.gated:
            state = [history[(t + 1) * HELD + j] for j in tuple(range(HELD))]
            shared.read[t, warp_id(), lane_id()] = common.dot(scan, state, token.C)


@macro
def _step_back(
    scan: Scan,
    tile: Tile,
    shared: _Shared,
    t: Expr,
    exists: Expr,
    rates: Buffer,
    history: Buffer,
    grad_state: Buffer,
    grad_rates: Buffer,
) -> Buffer:
    """Take the state's gradient back over a token. Return this channel's terms for ``B`` and ``C``."""
    terms = T.alloc_local((2 * HELD,), "float32")
    after, exponents = [T.alloc_local((HELD,), "float32") for _ in range(2)]
    token = common.read_token(scan, tile, t)
    grad_read = pin(shared.grad_read[t, lane_id()])
    for j in T.unroll(HELD):
        after[j] = grad_state[j] + grad_read * token.C[j]
        terms[j] = after[j] * token.write
        terms[HELD + j] = grad_read * history[(t + 1) * HELD + j]
        grad_state[j] = T.Select(exists, after[j] * token.decay(rates, j), grad_state[j])
        exponents[j] = grad_state[j] * history[t * HELD + j]
        grad_rates[j] = T.Select(exists, grad_rates[j] + exponents[j] * token.step, grad_rates[j])
    for target, values, weights in (
        (shared.grad_write, after, token.B),
        (shared.grad_step, exponents, rates),
    ):
        target[t, warp_id(), lane_id()] = common.dot(scan, [values[j] for j in tuple(range(HELD))], weights)
    return terms


@macro
def _store_projections(
    scan: Scan, place: Place, terms: Buffer, token: Expr, grad_B: View, grad_C: View
) -> None:
    """Sum the eight terms over the warp's channels, and store them as this CTA's partial sums.

    In each of three rounds a lane hands half of its terms to its partner, and takes the partner's other half.
    Four neighbouring lanes then share each term: that is 9 shuffles, and not 40.
    """
    lane = lane_id()
    for i in T.unroll(2 * HELD):
        terms[i] = T.Select(place.inside, terms[i], T.float32(0))
    for half in (4, 2, 1):
        is_upper = lane & (4 * half) != 0
        for i in T.unroll(half):
            handed = pin(T.Select(is_upper, terms[i], terms[half + i]))
            terms[i] = T.Select(is_upper, terms[half + i], terms[i]) + T.shfl_xor(handed, 4 * half)
    for distance in (2, 1):
        terms[0] += T.shfl_xor(terms[0], distance)
    state = scan.state(lane // 4 % HELD)
    index = place.block, place.span.row * scan.sequences.length + token, place.group, state
    if T.And(T.And(lane % 4 == 0, token < place.span.end), scan.has_state(state)):
        if lane < WARP_SIZE // 2:
            common.store(grad_B, index, terms[0])
        else:
            common.store(grad_C, index, terms[0])
