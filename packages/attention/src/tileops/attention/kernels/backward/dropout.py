"""The backward kernel with dropout: the schedule of `backward_mma`."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tileops.attention.kernels.backward.backward_mma import BackwardMmaKernel, schedule
from tileops.attention.kernels.backward.base import (
    BackwardArguments,
    BackwardPass,
    Passes,
    make_backward_problem,
)
from tileops.attention.kernels.call_spec import AttentionCall, DropoutBwdInterface, Gradients, Inputs
from tileops.attention.kernels.common.dropout import DropoutArguments, dropout_arguments
from tileops.attention.kernels.common.variant import AttentionVariant
from tileops.core import Program, program
from tileops.tiles.arguments import prim_func
from tileops.tiles.language import EXPLICIT_PASSES


class _Arguments(NamedTuple):
    backward: BackwardArguments
    dropout: DropoutArguments


class BackwardDropoutKernel(Passes, DropoutBwdInterface):
    """The schedule that takes every dense call."""

    ctas_per_sm = BackwardMmaKernel.ctas_per_sm

    @classmethod
    def config_for(cls, call: AttentionCall) -> tuple[BackwardPass, ...]:
        return BackwardMmaKernel.config_for(call)

    @staticmethod
    def program(variant: AttentionVariant, config: BackwardPass) -> Program:
        return backward_dropout(variant, config)

    def forward(
        self,
        inputs: Inputs,
        seed: Tensor,
        p: float,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        out: Tensor,
        lse: Tensor,
    ) -> Gradients:
        launch = partial(self.launch_each, further=dropout_arguments(seed, p))
        return self.gradients(inputs, grad_out, grad_lse, out, lse, launch)


@program(EXPLICIT_PASSES, by_address=True)
def backward_dropout(variant: AttentionVariant, config: BackwardPass) -> Any:
    def body(args: _Arguments) -> None:
        problem = make_backward_problem(variant, config, args.backward)
        schedule(problem, args.backward.scheduler, config, args.dropout)

    return prim_func(_Arguments, body)
