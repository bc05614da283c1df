"""One token of Mamba-2 or Mamba-1, on the decode schedule of `tileops.linear_attention`."""

from collections.abc import Sequence

from torch import Tensor

from tileops.core import Kernel
from tileops.linear_attention.kernels.decode.ssd import SSDArguments, SSDForm, SSDTensors, ssd_decode
from tileops.linear_attention.kernels.decode.state import VECTOR, StateLayout, layouts, updating
from tileops.mamba.kernels.call_spec import SSDStepCall, SSDStepFwdInterface
from tileops.tiles.arguments import flatten
from tileops.tiles.strided import Strided, vectorizable


class SSDStepKernel(Kernel, SSDStepFwdInterface):
    """The kernel for any head size."""

    replayable = True

    def __init__(self, form: SSDForm, config: StateLayout, pdl: bool, dt_min: float, dt_max: float) -> None:
        self.init_config(config)
        self._program = ssd_decode(form, config, pdl)
        self._limits = dt_min, dt_max

    @classmethod
    def candidates(cls, call: SSDStepCall) -> Sequence[StateLayout]:
        return layouts(call.state_size, call.channels, v_first=True)

    @classmethod
    def pdl_for(cls, call: SSDStepCall) -> bool:
        return call.arch >= 90

    def forward(
        self,
        A: Tensor,
        dt: Tensor,
        x: Tensor,
        B: Tensor,
        C: Tensor,
        state: Tensor,
        D: Tensor | None,
        z: Tensor | None,
        dt_bias: Tensor | None,
        slots: Tensor | None,
    ) -> Tensor:
        y = x.new_empty(x.shape)
        if not x.numel():
            return y
        A = A if A.dim() == 1 else vectorizable(A, VECTOR)
        B, C = vectorizable(B, VECTOR), vectorizable(C, VECTOR)
        tensors = SSDTensors(*map(Strided.of, (A, dt, x, B, C, D, z, dt_bias, y)))
        with updating(self.config, state, slots, x.shape[0]) as pool:
            self._program.on(x)(
                *flatten(SSDArguments(pool, tensors, x.shape[1] // B.shape[1], *self._limits))
            )
        return y
