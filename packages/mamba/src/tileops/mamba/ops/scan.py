"""Mamba-1's selective scan, and its gradients."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.linear_attention.ops.decode import dtype_if_passed
from tileops.mamba.kernels.call_spec import ScanBwdInterface, ScanCall, ScanForm, ScanFwdInterface, ScanInputs
from tileops.mamba.kernels.scan.backward import ScanBwdKernel
from tileops.mamba.kernels.scan.forward import ScanKernel
from tileops.tiles.host import dtype_name


class _ScanOp(Op):
    delta_softplus: bool = False

    def _kernel(self, inputs: ScanInputs, grad_states: Tensor | None = None) -> Kernel:
        form = ScanForm(
            dtype=dtype_name(inputs.u.dtype),
            state_size=inputs.A.shape[1],
            softplus=self.delta_softplus,
            skip=inputs.D is not None,
            gated=inputs.z is not None,
            bias=inputs.delta_bias is not None,
            initial=inputs.initial_states is not None,
            offset_dtype=dtype_if_passed(inputs.cu_seqlens),
            grad_states=grad_states is not None,
        )
        return self.kernel_for("scan", ScanCall(form=form, device=inputs.u.device))


class SelectiveScanFwdOp(_ScanOp):
    """Mamba-1: ``state = exp(step * A) * state + step * u * B``, and ``y = (state @ C + D * u) * silu(z)``.

    ``u`` is ``(batch, tokens, channels)``, and ``step`` is ``delta + delta_bias``. Each group of ``B`` and
    ``C`` serves an equal, consecutive run of channels. With ``cu_seqlens`` the batch is one row, in which
    sequence ``i`` goes from ``cu_seqlens[i]`` to ``cu_seqlens[i + 1]``, and the last ends with the row. The
    second output is each sequence's last state.

    Args:
        delta_softplus: Whether the step goes through a softplus.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"scan": ScanKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"scan": ScanFwdInterface}
    strided_inputs = ("u", "delta", "B", "C", "z")

    def forward(
        self,
        u: Tensor,
        delta: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        z: Tensor | None = None,
        delta_bias: Tensor | None = None,
        initial_states: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        inputs = ScanInputs(u, delta, A, B, C, D, z, delta_bias, initial_states, cu_seqlens)
        outputs: tuple[Tensor, Tensor] = self._kernel(inputs)(inputs)
        return outputs


class SelectiveScanBwdOp(_ScanOp):
    """The gradients of `SelectiveScanFwdOp`, which saves only its inputs for them."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"scan_bwd": ScanBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"scan": ScanBwdInterface}
    strided_inputs = ("grad_y", "u", "delta", "B", "C", "z")

    def forward(
        self,
        grad_y: Tensor,
        u: Tensor,
        delta: Tensor,
        A: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor | None = None,
        z: Tensor | None = None,
        delta_bias: Tensor | None = None,
        initial_states: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        grad_final_states: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        inputs = ScanInputs(u, delta, A, B, C, D, z, delta_bias, initial_states, cu_seqlens)
        grads: tuple[Tensor | None, ...] = self._kernel(inputs, grad_final_states)(
            grad_y, grad_final_states, inputs
        )
        return grads
