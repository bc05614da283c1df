"""The host side of the chunked kernels: their scratch memory, and their launches in order."""

import torch
from torch import Tensor

from tileops.core import Kernel
from tileops.linear_attention.kernels.call_spec import (
    ChunkBwdInterface,
    ChunkCall,
    ChunkFwdInterface,
    Gradients,
    Inputs,
)
from tileops.linear_attention.kernels.chunk.finish import FinishArguments, finish
from tileops.linear_attention.kernels.chunk.gates import GATE_KINDS
from tileops.linear_attention.kernels.chunk.gradients import GRAD_LOG_DECAY, GradientArguments, gradients
from tileops.linear_attention.kernels.chunk.prepare import PrepareArguments, prepare
from tileops.linear_attention.kernels.chunk.problem import (
    CHUNK,
    TILE_BYTES,
    ChunkVariant,
    GateArguments,
    Numbers,
    Problem,
    Sizes,
    count_slots,
)
from tileops.linear_attention.kernels.chunk.record import Record
from tileops.linear_attention.kernels.chunk.walk import WalkArguments, WalkTensors, stages_within, walk
from tileops.tiles import ceil_div
from tileops.tiles.arguments import flatten
from tileops.tiles.column_sum import column_sum
from tileops.tiles.host import check_count, dtype_name
from tileops.tiles.strided import Strided, vectorizable

_VECTOR = 8


class _ChunkKernel(Kernel):
    general = True
    replayable = True

    def __init__(self, variant: ChunkVariant, stages: int) -> None:
        self.variant = variant
        self.stages = stages

    @classmethod
    def variant_for(cls, call: ChunkCall) -> ChunkVariant:
        return ChunkVariant(
            dtype=dtype_name(call.dtype),
            panels=ceil_div(call.key_size, CHUNK),
            delta=call.delta,
            row_gate_dtype=None if call.row_gate_dtype is None else dtype_name(call.row_gate_dtype),
            hopper=call.arch == 90,
            pdl=call.arch >= 90,
        )

    @classmethod
    def stages_for(cls, call: ChunkCall) -> int:
        return stages_within(cls.variant_for(call), call.smem_budget)

    @classmethod
    def refusal(cls, call: ChunkCall) -> str | None:
        return None if cls.stages_for(call) else f"has too little shared memory for keys of {call.key_size}"

    def _prepare(self, inputs: Inputs, out: Tensor | None) -> Problem:
        """Describe the call and launch `prepare`, which also clears the padding of ``out``."""
        batch, tokens, heads, value_size = inputs.v.shape
        key_heads, key_size = inputs.k.shape[2:]
        packed = None if inputs.offsets is None else inputs.offsets.shape[0] - 1
        sequences = batch if packed is None else packed
        slots = count_slots(batch, tokens, packed) if tokens else 0
        check_count("a row of the batch", "tokens", tokens)
        ctas_a_head = slots * self.variant.panels + sequences * ceil_div(value_size, CHUNK) * 2
        check_count("a call", "CTAs", ctas_a_head * heads)
        g = vectorizable(inputs.g, 2) if inputs.g is not None and self.variant.by_row else inputs.g
        numbers = map(Numbers.of, (g, inputs.beta, inputs.rate, inputs.dt_bias, inputs.documents))
        kind = GATE_KINDS.index(inputs.gate)
        problem = Problem(
            sizes=Sizes(
                Numbers.of(inputs.offsets),
                sequences,
                tokens,
                slots,
                heads,
                heads // key_heads,
                key_size,
                value_size,
            ),
            gates=GateArguments(
                *numbers, kind, int(inputs.softplus), inputs.low, inputs.high, inputs.beta_scale
            ),
            q=Strided.of(vectorizable(inputs.q, _VECTOR)),
            k=Strided.of(vectorizable(inputs.k, _VECTOR)),
            skip=Numbers.of(inputs.skip),
            records=inputs.v.new_empty(slots, heads, Record(self.variant).nbytes, dtype=torch.uint8),
            l2norm=int(inputs.l2norm),
            scale=inputs.scale,
        )
        if slots:
            arguments = PrepareArguments(problem, Strided.of(out), int(out is not None))
            prepare(self.variant).on(inputs.v)(*flatten(arguments))
        return problem

    def _walk(
        self, inputs: Inputs, problem: Problem, forward: WalkTensors, reverse: WalkTensors | None
    ) -> None:
        sizes = problem.sizes
        if sizes.sequences:
            strides = (1, sizes.key_size) if inputs.v_first else (sizes.value_size, 1)
            arguments = WalkArguments(problem, *strides, forward, reverse or _walk_tensors())
            walk(self.variant, self.stages, reverse is not None).on(inputs.v)(*flatten(arguments))


def _new_state(inputs: Inputs, sizes: Sizes) -> Tensor:
    shape = (sizes.value_size, sizes.key_size) if inputs.v_first else (sizes.key_size, sizes.value_size)
    return inputs.v.new_empty(sizes.sequences, sizes.heads, *shape, dtype=torch.float32)


def _walk_tensors(
    values: Tensor | None = None,
    results: Tensor | None = None,
    first_state: Tensor | None = None,
    last_state: Tensor | None = None,
    states: Tensor | None = None,
) -> WalkTensors:
    ends = (first_state, int(first_state is not None), last_state, int(last_state is not None))
    return WalkTensors(Strided.of(values), Strided.of(results), *ends, states)


class ChunkForwardKernel(_ChunkKernel, ChunkFwdInterface):
    """`prepare` and `walk`."""

    def forward(self, inputs: Inputs, output_final_state: bool) -> tuple[Tensor, Tensor | None]:
        v = vectorizable(inputs.v, _VECTOR)
        out = v.new_empty(v.shape)
        problem = self._prepare(inputs, out)
        final_state = _new_state(inputs, problem.sizes) if output_final_state else None
        self._walk(inputs, problem, _walk_tensors(v, out, inputs.initial_state, final_state), None)
        return out, final_state


class ChunkBackwardKernel(_ChunkKernel, ChunkBwdInterface):
    """`prepare`, `walk` in both directions, `gradients`, `finish`, and the sums for the gates' parameters."""

    def forward(self, inputs: Inputs, grad_o: Tensor, grad_final_state: Tensor | None) -> Gradients:
        variant = self.variant
        v = vectorizable(inputs.v, _VECTOR)
        grad_o = vectorizable(grad_o, _VECTOR)
        problem = self._prepare(inputs, None)
        sizes = problem.sizes
        names = [name for name in Gradients._fields if getattr(inputs, name) is not None]
        given = {name: getattr(inputs, name) for name in names}
        new = {name: tensor.new_empty(tensor.shape) for name, tensor in given.items()}
        grads = Gradients(*map(new.get, Gradients._fields))  # type: ignore[arg-type]

        # The states of all chunks and their gradients. Z waits where the gradient of V will be.
        state_bytes = ceil_div(sizes.value_size, CHUNK) * variant.panels * TILE_BYTES
        states, grad_states = (
            v.new_empty(sizes.slots, sizes.heads, state_bytes, dtype=torch.uint8) for _ in range(2)
        )
        errors = v.new_empty(v.shape) if variant.delta else v
        forward = _walk_tensors(v, errors, inputs.initial_state, None, states)
        reverse = _walk_tensors(grad_o, grads.v, grad_final_state, grads.initial_state, grad_states)
        self._walk(inputs, problem, forward, reverse)

        terms = {
            name: self._new_terms(name, given[name], sizes)
            for name in ("rate", "dt_bias", "skip")
            if name in given
        }
        if sizes.slots:
            head_grads = [grads.q, grads.k]
            if sizes.group > 1:
                head_grads = [v.new_empty(*v.shape[:3], sizes.key_size) for _ in range(2)]
            token_terms = v.new_empty(
                sizes.slots, sizes.heads, GRAD_LOG_DECAY + variant.panels, CHUNK, dtype=torch.float32
            )
            gate_results = [grads.g, *map(terms.get, ("rate", "dt_bias", "skip"))]
            by_row, by_head = (gate_results, [None] * 4) if variant.by_row else ([None] * 4, gate_results)
            within_chunks = GradientArguments(
                problem,
                *map(Strided.of, (grad_o, errors, grads.v)),
                states,
                grad_states,
                *map(Strided.of, head_grads),
                token_terms=token_terms,
                grad_g=Strided.of(by_row[0]),
                rate_terms=by_row[1],
                bias_terms=by_row[2],
            )
            gradients(variant).on(v)(*flatten(within_chunks))
            last = FinishArguments(
                problem,
                *map(Strided.of, (grad_o, *head_grads)),
                token_terms,
                *map(Strided.of, (grads.q, grads.k, grads.v)),
                *map(Numbers.of, (grads.beta, *by_head)),
            )
            finish(variant).on(v)(*flatten(last))
        for name, partial_sums in terms.items():
            program = column_sum(dtype_name(new[name].dtype), variant.pdl)
            program.on(v)(partial_sums, new[name], None, None, 1, *partial_sums.shape)
        return grads

    def _new_terms(self, name: str, parameter: Tensor, sizes: Sizes) -> Tensor:
        """Return rows of partial sums for a parameter. Under gates by row, each warp has its own."""
        rows = sizes.slots
        if self.variant.by_row:
            rows *= 4 * (self.variant.panels if name == "rate" else 1)
        return parameter.new_empty(rows, parameter.shape[0], dtype=torch.float32)
