"""The selective scan, on the schedule of `common`. The backward pass runs it too, for its checkpoints."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.mamba.kernels.call_spec import ScanCall, ScanForm, ScanFwdInterface, ScanInputs
from tileops.mamba.kernels.scan import common
from tileops.mamba.kernels.scan.common import CHECKPOINT_TOKENS, HELD, Operands, Scan
from tileops.tiles import T, macro, pin
from tileops.tiles.activations import activate
from tileops.tiles.arguments import flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES, wait_for_previous
from tileops.tiles.maths import FLUSHING_PRELUDE, flushing_maths_for
from tileops.tiles.strided import Strided
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

_TOKENS = 32
_WARPS_PER_SM = 16


class ScanKernel(Kernel, ScanFwdInterface):
    """The kernel for any batch."""

    replayable = True

    def __init__(self, form: ScanForm, pdl: bool) -> None:
        self._program = scan_fwd(form, False, pdl)

    @classmethod
    def pdl_for(cls, call: ScanCall) -> bool:
        return call.arch >= 90

    def forward(self, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
        u = inputs.u
        operands = Operands.of(inputs)
        y = u.new_empty(u.shape)
        states = u.new_empty((operands.batch.sequences, *inputs.A.shape), dtype=torch.float32)
        self._program.on(u)(*flatten(ForwardArguments(operands, Strided.of(y), Strided.of(states))))
        return y, states


class ForwardArguments(NamedTuple):
    """``states`` are the last ones, or the checkpoints."""

    operands: Operands
    y: Strided
    states: Strided


@program(EXPLICIT_PASSES, by_address=True)
def scan_fwd(form: ScanForm, checkpoints: bool, pdl: bool) -> Any:
    """With ``checkpoints``, it stores the states before each tile, and nothing else."""
    return prim_func(ForwardArguments, partial(_kernel, form, checkpoints, pdl))


@macro
def _kernel(form: ScanForm, checkpoints: bool, pdl: bool, args: ForwardArguments) -> None:
    scan = Scan.of(form, CHECKPOINT_TOKENS if checkpoints else _TOKENS, args.operands)
    y = args.y.elements(form.dtype, 3)
    states = args.states.vectors("float32", 2, HELD) if checkpoints else args.states.elements("float32", 3)
    threads = scan.warps * WARP_SIZE
    with T.Kernel(args.operands.ctas, threads=threads, name="scan_fwd", prelude=FLUSHING_PRELUDE) as cta:
        T.annotate_min_blocks_per_sm(_WARPS_PER_SM // scan.warps)
        partials = common.new_partials(scan)
        inputs, gates = [T.alloc_local((scan.staged,), "float32") for _ in range(2)]

        # Prologue: load the state, and fetch the first tile.
        wait_for_previous(pdl)
        place = common.place_of(scan, cta)
        span = place.span
        tile = common.new_tile(scan, place, *([scan.z] if form.gated else []))
        rates = common.load_rates(scan, place)
        state = common.load_states(
            scan, place, scan.initial_states if form.initial else None, (place.sequence,)
        )
        skip = pin(scan.D[(place.channel,)]) if form.skip else None
        if place.tiles > 0:
            common.fetch(scan, place, tile, span.start)

        for iteration in T.serial(place.tiles):
            # Stage this tile, and fetch the next.
            first = pin(span.start + iteration * scan.tokens)
            common.stage(scan, place, tile)
            for i in T.unroll(scan.staged):
                inputs[i] = tile.fetched(0, i)
                if form.gated:
                    gates[i] = activate("silu", tile.fetched(2, i), flushing_maths_for(form.dtype))
            common.fetch(scan, place, tile, first + scan.tokens)
            if checkpoints:
                states.store(place.checkpoint(scan, iteration), state)
            T.sync_threads()  # Wait for the warps that stage the other tokens.

            # Walk its tokens.
            for t in T.unroll(scan.tokens):
                token = common.read_token(scan, tile, t)
                for j in T.unroll(HELD):
                    updated = token.decay(rates, j) * state[j] + token.write * token.B[j]
                    state[j] = T.Select(first + t < span.end, updated, state[j])
                if not checkpoints:
                    held = [state[j] for j in tuple(range(HELD))]
                    partials[t, warp_id(), lane_id()] = common.dot(scan, held, token.C)
            T.sync_threads()  # Wait for the warps that hold the other states.

            # Store the outputs of the tokens that this warp staged.
            if not checkpoints:
                for i in T.unroll(scan.staged):
                    read = common.total(scan, partials, scan.staged_token(i))
                    result = read + skip * inputs[i] if form.skip else read
                    index = span.row, first + scan.staged_token(i), place.channel
                    if T.And(place.inside, index[1] < span.end):
                        common.store(y, index, result * gates[i] if form.gated else result)

        if not checkpoints:
            common.store_states(scan, place, state, states)
