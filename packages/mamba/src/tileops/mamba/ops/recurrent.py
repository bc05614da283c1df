"""One token of a state-space layer, on a pool of states."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import ClassVar

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.linear_attention.kernels.decode.ssd import SSDForm
from tileops.linear_attention.ops.decode import dtype_if_passed
from tileops.mamba.kernels.call_spec import SSDStepCall, SSDStepFwdInterface
from tileops.mamba.kernels.ssd_step import SSDStepKernel
from tileops.tiles.host import dtype_name


class SSDRecurrentFwdOp(Op):
    """``state = exp(step * A) * state + step * outer(x, B)`` in place; ``y = (state @ C + D * x) * silu(z)``.

    ``step`` is ``dt + dt_bias``. Sequence ``i`` has ``state[slots[i]]``, or without ``slots``, ``state[i]``.
    No two may share a slot. One whose slot is outside the pool, such as -1, is padding: it gives zeros and
    writes nothing.

    Args:
        dt_softplus: Whether the step goes through a softplus.
        dt_min, dt_max: The limits to which it is then clamped.
        A_is_log: Whether the rate is ``-exp(A)``, so that a checkpoint's ``A_log`` can be passed as it is.
        per_channel: Whether ``dt``, ``D`` and ``dt_bias`` have a value for each channel, and ``A`` for each
            element of a state, as in Mamba-1. Otherwise each has one for a head.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"ssd_step": SSDStepKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"step": SSDStepFwdInterface}
    strided_inputs = ("A", "dt", "x", "B", "C", "state", "D", "z", "dt_bias")

    dt_softplus: bool = False
    _: KW_ONLY
    dt_min: float | None = None
    dt_max: float | None = None
    A_is_log: bool = False
    per_channel: bool = False

    def forward(
        self,
        A: Tensor,
        dt: Tensor,
        x: Tensor,
        B: Tensor,
        C: Tensor,
        state: Tensor,
        D: Tensor | None = None,
        z: Tensor | None = None,
        dt_bias: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> Tensor:
        if self.per_channel and A.numel() and A.stride(1) == 0 and A.stride(2) == 0:
            A = A[:, 0, 0]  # Mamba-2's, expanded. One exponential then serves a channel.
        form = SSDForm(
            dtype=dtype_name(x.dtype),
            state_dtype=dtype_name(state.dtype),
            rate_dtype=dtype_name(A.dtype),
            skip_dtype=dtype_if_passed(D),
            bias_dtype=dtype_if_passed(dt_bias),
            slot_dtype=dtype_if_passed(slots),
            gated=z is not None,
            softplus=self.dt_softplus,
            rate_is_log=self.A_is_log,
            rate_by_state=A.dim() == 3,
        )
        call = SSDStepCall(
            channels=x.shape[2],
            state_size=state.shape[3],
            form=form,
            dt_min=-torch.inf if self.dt_min is None else self.dt_min,
            dt_max=torch.inf if self.dt_max is None else self.dt_max,
            device=x.device,
        )
        y: Tensor = self.kernel_for("step", call)(A, dt, x, B, C, state, D, z, dt_bias, slots)
        return y
