"""What the two prefill schedules share on the host."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from tileops.attention.kernels.call_spec import AttentionCall, AttentionFwdInterface, Inputs
from tileops.attention.kernels.common.arguments import ForwardArguments, forward_arguments
from tileops.attention.kernels.common.scheduler import SchedulerArguments, scheduler_arguments
from tileops.attention.kernels.common.variant import AttentionKernel, AttentionVariant
from tileops.attention.kernels.decode.launcher import SplitLauncher, split_config
from tileops.attention.kernels.decode.split_kv import SplitConfig
from tileops.core import Program
from tileops.tiles.arguments import flatten

_DECODE_ROWS = 64  # The most queries times query heads, for one KV head, of a sequence that counts as decode.


class PrefillKernel(AttentionKernel, AttentionFwdInterface):
    """A schedule that takes a tile of one head's queries over all their keys. Its config has ``tile_rows``.

    A paged batch may mix prefill with decode. The decode kernel is launched first, for its short sequences.
    """

    ctas_per_sm = 1

    def __init__(
        self, variant: AttentionVariant, config: Any, sm_count: int, decode_config: SplitConfig | None
    ) -> None:
        super().__init__(variant, config, sm_count)
        self.kernel = self.program(variant, config)
        self.decode = None if decode_config is None else SplitLauncher(variant, decode_config, sm_count)

    @classmethod
    def decode_config_for(cls, call: AttentionCall) -> SplitConfig | None:
        return split_config(call, 16 if call.group <= 16 else 32) if call.layout == "paged" else None

    @staticmethod
    @abstractmethod
    def program(variant: AttentionVariant, config: Any) -> Program:
        """Return the schedule's program."""

    @abstractmethod
    def arguments(self, forward: ForwardArguments, scheduler: SchedulerArguments) -> tuple[Any, ...]:
        """Return that program's launch arguments."""

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        forward = forward_arguments(inputs)
        decode_queries = 0
        if self.decode is not None:
            decode_queries = max(_DECODE_ROWS // forward.inputs.group, 1)
            self.decode.launch(inputs, forward, decode_queries)
        max_ctas = self.sm_count * self.ctas_per_sm
        scheduler = scheduler_arguments(inputs, inputs.q, self.config.tile_rows, max_ctas, decode_queries)
        self.kernel.on(inputs.q)(*flatten(self.arguments(forward, scheduler)))
        return forward.out, forward.lse
