"""The depthwise causal convolution: on whole sequences, with gradients, or from a pool of states."""

from collections.abc import Mapping
from typing import ClassVar, Literal

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.linear_attention.ops.decode import dtype_if_passed
from tileops.mamba.kernels.call_spec import (
    ConvBwdInterface,
    ConvCall,
    ConvForm,
    ConvFwdInterface,
    ConvInputs,
    ConvState,
)
from tileops.mamba.kernels.conv.backward import ConvBwdKernel
from tileops.mamba.kernels.conv.forward import ConvKernel
from tileops.tiles.host import dtype_name


class _ConvOp(Op):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"conv": ConvKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"conv": ConvFwdInterface}

    activation: Literal["silu"] | None = None

    def _kernel(self, inputs: ConvInputs) -> Kernel:
        x = inputs.x
        pool = inputs.conv_state
        state = None
        if pool is not None:
            state = ConvState(
                length=pool.shape[2],
                channels_last=bool(pool.stride(1) == 1 and pool.shape[1] > 1),
                slot_dtype=dtype_if_passed(inputs.slots),
                optional=inputs.has_initial_state is not None,
            )
        form = ConvForm(
            dtype=dtype_name(x.dtype),
            param_dtype=dtype_name(inputs.weight.dtype),
            taps=inputs.weight.shape[1],
            bias=inputs.bias is not None,
            silu=self.activation is not None,
            offset_dtype=dtype_if_passed(inputs.cu_seqlens),
            document_dtype=dtype_if_passed(inputs.seq_idx),
            state=state,
        )
        one_token = bool(pool is not None and inputs.cu_seqlens is None and x.shape[1] == 1)
        return self.kernel_for(
            "conv", ConvCall(channels=x.shape[2], form=form, one_token=one_token, device=x.device)
        )


class CausalConv1dFwdOp(_ConvOp):
    """``y[t] = activation(bias + sum(weight[:, j] * x[t - W + 1 + j]))``, with zeros before each sequence.

    ``x`` is ``(batch, tokens, channels)``. With ``cu_seqlens`` the batch is one row, in which sequence ``i``
    goes from ``cu_seqlens[i]`` to ``cu_seqlens[i + 1]``. With ``seq_idx`` a sequence starts wherever that
    changes. Tokens after the last sequence, or with a negative ``seq_idx``, are padding and give zeros.
    """

    strided_inputs = ("x",)

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        seq_idx: Tensor | None = None,
    ) -> Tensor:
        inputs = ConvInputs(x, weight, bias, cu_seqlens, seq_idx)
        y: Tensor = self._kernel(inputs)(inputs)
        return y


class CausalConv1dBwdOp(_ConvOp):
    """The gradients of `CausalConv1dFwdOp`."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"conv_bwd": ConvBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"conv": ConvBwdInterface}
    strided_inputs = ("grad_y", "x")

    def forward(
        self,
        grad_y: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        seq_idx: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs = ConvInputs(x, weight, bias, cu_seqlens, seq_idx)
        grads: tuple[Tensor, Tensor, Tensor | None] = self._kernel(inputs)(grad_y, inputs)
        return grads


class CausalConv1dUpdateFwdOp(_ConvOp):
    """`CausalConv1dFwdOp` on the next tokens of sequences, whose last ones are kept in ``conv_state``.

    It serves decode and prefill alike. Sequence ``i`` has ``conv_state[slots[i]]``, or without ``slots``,
    ``conv_state[i]``; no two may share a slot. One whose slot is outside the pool, such as -1, is padding: it
    gives zeros and writes nothing. Where ``has_initial_state`` is false, the slot is taken to hold zeros.
    """

    strided_inputs = ("x", "conv_state")

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        conv_state: Tensor,
        bias: Tensor | None = None,
        slots: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        has_initial_state: Tensor | None = None,
    ) -> Tensor:
        inputs = ConvInputs(x, weight, bias, cu_seqlens, None, conv_state, slots, has_initial_state)
        y: Tensor = self._kernel(inputs)(inputs)
        return y
