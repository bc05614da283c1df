"""What the backward schedules share: their passes, their launch arguments, and the host side.

A pass keeps a tile of one side resident, queries or keys, and streams blocks of the other side past it. It
recomputes P, and accumulates the gradients of its resident rows in registers. So there are no atomics, and
equal inputs give equal bits. Only `backward_fused` gives that up, to do without the pass for Q.

Each side has two tensors, which the code indexes by `QK` and `OV`::

                 QK    OV    GEMM of the pair    Gradient of the resident one, for rows of queries; of keys
    queries      Q     dO    QK: S = Q K^T       dQ += dS K      dK += dS^T Q
    keys         K     V     OV: dP = dO V^T                     dV += P^T dO
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops.attention.kernels.backward.preprocess import row_stats, sink_gradient
from tileops.attention.kernels.call_spec import AttentionBwdInterface, AttentionCall, Gradients, Inputs
from tileops.attention.kernels.common.arguments import VECTOR, InputArguments, input_arguments
from tileops.attention.kernels.common.padding import fill_padding
from tileops.attention.kernels.common.problem import HeadTensor, Problem, head_vectors, make_problem
from tileops.attention.kernels.common.scheduler import SchedulerArguments, scheduler_arguments
from tileops.attention.kernels.common.variant import AttentionKernel, AttentionVariant
from tileops.core import Program
from tileops.tiles import Expr, T, round_up
from tileops.tiles.arguments import Pointer, flatten
from tileops.tiles.language import vectors_at
from tileops.tiles.tile import SWIZZLE_ELEMENTS, tile_bytes

QK = 0
OV = 1
_MAX_GRADIENT_COLUMNS = 256  # For which a thread has the registers.


@dataclass(frozen=True)
class BackwardPass:
    """One launch.

    Attributes:
        grads: Whose gradients it computes: ``q``, ``k``, ``v`` or ``kv``.
        tile_rows, block_columns: The resident rows of a CTA, and the streamed ones of an iteration.
        stages: How many streamed blocks shared memory holds.
    """

    grads: str
    tile_rows: int
    block_columns: int
    stages: int = 2

    @property
    def rows_are_keys(self) -> bool:
        return self.grads != "q"

    @property
    def accumulators(self) -> tuple[int, ...]:
        """Which of `QK` and `OV` it computes the resident tensor's gradient of."""
        return tuple(OV if name == "v" else QK for name in self.grads)

    @property
    def needs_ds(self) -> bool:
        """Whether it needs the gradient of the scores. For dV alone it does not, nor V."""
        return QK in self.accumulators

    def resident_bytes(self, variant: AttentionVariant) -> int:
        ov_bytes = tile_bytes(self.tile_rows, variant.value_dim) if self.needs_ds else 0
        return tile_bytes(self.tile_rows, variant.head_dim) + ov_bytes

    def stage_bytes(self, variant: AttentionVariant) -> int:
        return sum(tile_bytes(self.block_columns, dim) for dim in (variant.head_dim, variant.value_dim))


def passes_of(call: AttentionCall) -> tuple[str, ...]:
    """Return the ``grads`` of each pass. Large heads take one for dK and another for dV."""
    columns = round_up(call.width, SWIZZLE_ELEMENTS) + round_up(call.value_width, SWIZZLE_ELEMENTS)
    return ("kv", "q") if columns <= _MAX_GRADIENT_COLUMNS else ("k", "v", "q")


class BackwardArguments(NamedTuple):
    """The launch arguments of a pass of any schedule. ``stats`` is the result of `row_stats`."""

    inputs: InputArguments
    scheduler: SchedulerArguments
    grad_out: Pointer
    stats: Pointer
    grad_q: Pointer
    grad_k: Pointer
    grad_v: Pointer


@dataclass(frozen=True)
class BackwardProblem(Problem):
    """What a pass reads and writes. The lists are indexed by `QK` and `OV`.

    Attributes:
        grads: Those of the resident tensors.
        splits: Into how many parts `group_splits` has cut each KV head's group. ``group`` is then one part.
    """

    resident: list[HeadTensor]
    streamed: list[HeadTensor]
    grads: list[HeadTensor]
    stats: HeadTensor
    splits: Expr

    @property
    def key_heads(self) -> Expr:
        return self.k.heads * self.splits


def make_backward_problem(
    variant: AttentionVariant, config: BackwardPass, args: BackwardArguments, splits: Expr = 1
) -> BackwardProblem:
    problem = make_problem(variant, args.inputs)
    grad_out = problem.contiguous(head_vectors(args.grad_out), problem.q, variant.value_dim)
    stats = problem.contiguous(vectors_at(args.stats, 4, "float32"), problem.q, VECTOR)
    if config.rows_are_keys:
        resident = [problem.k, problem.v] if config.needs_ds else [problem.k]
        streamed = [problem.q, grad_out]
        problem = replace(problem, group=T.truncdiv(problem.group, splits))
        k, v = (replace(tensor, heads=tensor.heads * splits) for tensor in (problem.k, problem.v))
        grads = [(args.grad_k, k), (args.grad_v, v)]
    else:
        resident = [problem.q, grad_out]
        streamed = [problem.k, problem.v]
        grads = [(args.grad_q, problem.q)]
    return BackwardProblem(
        **vars(problem),
        resident=resident,
        streamed=streamed,
        grads=[problem.contiguous(head_vectors(address), like, like.dim) for address, like in grads],
        stats=replace(stats, box_columns=VECTOR),
        splits=splits,
    )


def clear_padding(problem: BackwardProblem, config: BackwardPass, thread: Expr, threads: Expr) -> None:
    """Give the padding of a packed batch zeros in this pass's gradients; see `fill_padding`."""
    for which in config.accumulators:
        fill_padding(problem, problem.grads[which], 0, thread, threads, config.rows_are_keys)


class Passes(AttentionKernel):
    """A schedule whose config is a tuple of passes."""

    ctas_per_sm = 1

    def __init__(self, variant: AttentionVariant, config: tuple[BackwardPass, ...], sm_count: int) -> None:
        super().__init__(variant, config, sm_count)
        self._row_stats = row_stats(variant.dtype, variant.value_dim, variant.has_bias, variant.pdl)
        self._passes = [(one, self.program(_variant_of_pass(variant, one), one)) for one in config]

    @staticmethod
    @abstractmethod
    def program(variant: AttentionVariant, config: BackwardPass) -> Program:
        """Return the program of a pass."""

    def gradients(
        self,
        inputs: Inputs,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        out: Tensor,
        lse: Tensor,
        launch: Callable[[Inputs, BackwardArguments], None],
    ) -> Gradients:
        """Return those of Q, K, V and any sinks. ``launch`` writes the first three."""
        q = inputs.q
        rows = lse.numel()
        grad_q, grad_k, grad_v = (tensor.new_empty(tensor.shape) for tensor in (q, inputs.k, inputs.v))
        stats = q.new_empty(rows, 4, dtype=torch.float32)
        if rows:
            self._row_stats.on(q)(stats, grad_out, grad_lse, out, lse, rows, int(grad_lse is not None))
        unscheduled = SchedulerArguments(ctas=0, paired=0, skip_up_to=0)
        args = BackwardArguments(
            input_arguments(inputs), unscheduled, grad_out, stats, grad_q, grad_k, grad_v
        )
        launch(inputs, args)
        grad_sinks = None
        if inputs.sinks is not None:
            grad_sinks = torch.empty_like(inputs.sinks)
            if heads := len(inputs.sinks):
                kernel = sink_gradient(str(self.variant.sinks_dtype))
                kernel.on(q)(grad_sinks, inputs.sinks, stats, rows // heads, heads)
        return grad_q, grad_k, grad_v, grad_sinks

    def launch_each(self, inputs: Inputs, args: BackwardArguments, further: tuple[Any, ...] = ()) -> None:
        """Launch the passes. ``args`` has all but the scheduler's, and ``further`` arguments follow."""
        for one, kernel in self._passes:
            resident = inputs.k if one.rows_are_keys else inputs.q
            if resident.numel():
                max_ctas = self.sm_count * self.ctas_per_sm
                scheduler = scheduler_arguments(inputs, resident, one.tile_rows, max_ctas)
                kernel.on(inputs.q)(*flatten((args._replace(scheduler=scheduler), *further)))


class BackwardKernel(Passes, AttentionBwdInterface):
    """A schedule without dropout."""

    def forward(
        self, inputs: Inputs, grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, lse: Tensor
    ) -> Gradients:
        return self.gradients(inputs, grad_out, grad_lse, out, lse, self.launch_passes)

    def launch_passes(self, inputs: Inputs, args: BackwardArguments) -> None:
        """Write the gradients of Q, K and V."""
        self.launch_each(inputs, args)


def _variant_of_pass(variant: AttentionVariant, one: BackwardPass) -> AttentionVariant:
    """The LSE already includes any sinks, and a transposed mask cannot be read in pairs."""
    return variant._replace(sinks_dtype=None, mask_pairs=variant.mask_pairs and not one.rows_are_keys)
