"""The host side of the chunked kernels: their scratch memory, and their launches in order."""

import torch
from torch import Tensor

from tileops.core import Kernel
from tileops.core.common_programs import column_sum
from tileops.linear_attention.kernels.call_spec import (
    ChunkBwdInterface,
    ChunkCall,
    ChunkFwdInterface,
    Gradients,
    Inputs,
)
from tileops.linear_attention.kernels.chunk.finish import FinishArguments, finish
from tileops.linear_attention.kernels.chunk.gates import GATE_KINDS
from tileops.linear_attention.kernels.chunk.given_states import GivenStates
from tileops.linear_attention.kernels.chunk.gradients import GRAD_LOG_DECAY, GradientArguments, gradients
from tileops.linear_attention.kernels.chunk.prepare import PrepareArguments, prepare
from tileops.linear_attention.kernels.chunk.problem import (
    CHUNK,
    THREADS,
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
from tileops.tiles.host import check_count, dtype_name
from tileops.tiles.strided import Strided, vectorizable
from tileops.tiles.warp import WARP_SIZE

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
                g=Numbers.of(g),
                beta=Numbers.of(inputs.beta),
                rate=Numbers.of(inputs.rate),
                bias=Numbers.of(inputs.dt_bias),
                documents=Numbers.of(inputs.documents),
                kind=GATE_KINDS.index(inputs.gate),
                softplus=int(inputs.softplus),
                low=inputs.low,
                high=inputs.high,
                beta_scale=inputs.beta_scale,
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
            key_stride, value_stride = (1, sizes.key_size) if inputs.v_first else (sizes.value_size, 1)
            arguments = WalkArguments(problem, key_stride, value_stride, forward, reverse or _walk_tensors())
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
        given = [getattr(inputs, name) for name in Gradients._fields]
        grads = Gradients._make(
            None if tensor is None else tensor.new_empty(tensor.shape) for tensor in given
        )

        # The states of all chunks and their gradients. Z waits where the gradient of V will be.
        state_bytes = ceil_div(sizes.value_size, CHUNK) * variant.panels * TILE_BYTES
        states = v.new_empty(sizes.slots, sizes.heads, state_bytes, dtype=torch.uint8)
        grad_states = states.new_empty(states.shape)
        errors = v.new_empty(v.shape) if variant.delta else v
        forward = _walk_tensors(v, errors, inputs.initial_state, None, states)
        reverse = _walk_tensors(grad_o, grads.v, grad_final_state, grads.initial_state, grad_states)
        self._walk(inputs, problem, forward, reverse)

        # Under gates by row each warp of `gradients` has partial sums, and else each CTA of `finish`.
        rows = sizes.slots * (THREADS // WARP_SIZE if variant.by_row else 1)
        rate_terms = _new_terms(inputs.rate, rows * (variant.panels if variant.by_row else 1))
        bias_terms = _new_terms(inputs.dt_bias, rows)
        skip_terms = _new_terms(inputs.skip, rows)
        if sizes.slots:
            head_grad_q = v.new_empty(*v.shape[:3], sizes.key_size) if sizes.group > 1 else grads.q
            head_grad_k = v.new_empty(*v.shape[:3], sizes.key_size) if sizes.group > 1 else grads.k
            term_rows = GRAD_LOG_DECAY + variant.panels
            token_terms = v.new_empty(sizes.slots, sizes.heads, term_rows, CHUNK, dtype=torch.float32)
            within_chunks = GradientArguments(
                problem=problem,
                grad_o=Strided.of(grad_o),
                errors=Strided.of(errors),
                z=Strided.of(grads.v),
                states=states,
                grad_states=grad_states,
                given_states=GivenStates.of(inputs.initial_state, grad_final_state, inputs.v_first),
                grad_q=Strided.of(head_grad_q),
                grad_k=Strided.of(head_grad_k),
                token_terms=token_terms,
                grad_g=Strided.of(grads.g),
                bias_terms=bias_terms,
                rate_terms=rate_terms,
            )
            gradients(variant).on(v)(*flatten(within_chunks))
            last = FinishArguments(
                problem=problem,
                grad_o=Strided.of(grad_o),
                head_grad_q=Strided.of(head_grad_q),
                head_grad_k=Strided.of(head_grad_k),
                token_terms=token_terms,
                grad_q=Strided.of(grads.q),
                grad_k=Strided.of(grads.k),
                grad_v=Strided.of(grads.v),
                grad_beta=Numbers.of(grads.beta),
                grad_g=Numbers.of(None if variant.by_row else grads.g),
                rate_terms=Numbers.of(None if variant.by_row else rate_terms),
                bias_terms=Numbers.of(None if variant.by_row else bias_terms),
                skip_terms=Numbers.of(skip_terms),
            )
            finish(variant).on(v)(*flatten(last))
        for terms, total in ((rate_terms, grads.rate), (bias_terms, grads.dt_bias), (skip_terms, grads.skip)):
            if terms is not None and total is not None:
                column_sum(dtype_name(total.dtype), variant.pdl).on(v)(
                    terms, total, None, None, 1, *terms.shape
                )
        return grads


def _new_terms(parameter: Tensor | None, rows: int) -> Tensor | None:
    """Return rows of partial sums for the gradient of a parameter."""
    return None if parameter is None else parameter.new_empty(rows, parameter.shape[0], dtype=torch.float32)
