"""The forward kernel with dropout: the schedule of `forward_mma`, with no split of the keys."""

from typing import Any, NamedTuple

from torch import Tensor

from tileops.attention.kernels.call_spec import AttentionCall, DropoutFwdInterface, Inputs
from tileops.attention.kernels.common.arguments import ForwardArguments, forward_arguments
from tileops.attention.kernels.common.dropout import DropoutArguments, dropout_arguments
from tileops.attention.kernels.common.mma_attention import MmaConfig
from tileops.attention.kernels.common.problem import make_forward_problem
from tileops.attention.kernels.common.scheduler import SchedulerArguments, scheduler_arguments
from tileops.attention.kernels.common.variant import AttentionKernel, AttentionVariant
from tileops.attention.kernels.forward.forward_mma import ForwardMmaKernel, schedule
from tileops.core import program
from tileops.tiles.arguments import flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES


class _Arguments(NamedTuple):
    forward: ForwardArguments
    scheduler: SchedulerArguments
    dropout: DropoutArguments


class ForwardDropoutKernel(AttentionKernel, DropoutFwdInterface):
    """The schedule that takes every dense call."""

    def __init__(self, variant: AttentionVariant, config: MmaConfig, sm_count: int) -> None:
        super().__init__(variant, config, sm_count)
        self.kernel = forward_dropout(variant, config)

    @classmethod
    def config_for(cls, call: AttentionCall) -> MmaConfig:
        return ForwardMmaKernel.config_for(call)

    def forward(self, inputs: Inputs, seed: Tensor, p: float) -> tuple[Tensor, Tensor]:
        forward = forward_arguments(inputs)
        max_ctas = self.sm_count * ForwardMmaKernel.ctas_per_sm
        scheduler = scheduler_arguments(inputs, inputs.q, self.config.tile_rows, max_ctas)
        self.kernel.on(inputs.q)(*flatten(_Arguments(forward, scheduler, dropout_arguments(seed, p))))
        return forward.out, forward.lse


@program(EXPLICIT_PASSES, by_address=True)
def forward_dropout(variant: AttentionVariant, config: MmaConfig) -> Any:
    def body(args: _Arguments) -> None:
        schedule(make_forward_problem(variant, args.forward), args.scheduler, config, args.dropout)

    return prim_func(_Arguments, body)
