"""The base classes of the ops that run the chunked kernels, Mamba-2's included."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op, tensor_core_roof
from tileops.linear_attention.kernels.call_spec import (
    ChunkBwdInterface,
    ChunkCall,
    ChunkFwdInterface,
    Gradients,
    Inputs,
)
from tileops.linear_attention.kernels.chunk.launch import ChunkBackwardKernel, ChunkForwardKernel


class ChunkOp(Op):
    def roof_key(self) -> str:
        return tensor_core_roof(self.last_call.indices["T"])

    def _kernel(self, inputs: Inputs) -> Kernel:
        call = ChunkCall(
            dtype=inputs.k.dtype,
            key_size=inputs.k.shape[3],
            delta=inputs.beta is not None,
            row_gate_dtype=inputs.g.dtype if inputs.g is not None and inputs.g.dim() == 4 else None,
            device=inputs.k.device,
        )
        return self.kernel_for("chunk", call)


class ChunkForwardOp(ChunkOp):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"chunk_forward": ChunkForwardKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"chunk": ChunkFwdInterface}

    def _scan(self, inputs: Inputs, output_final_state: bool) -> tuple[Tensor, Tensor | None]:
        outputs: tuple[Tensor, Tensor | None] = self._kernel(inputs)(inputs, output_final_state)
        return outputs


class ChunkBackwardOp(ChunkOp):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"chunk_backward": ChunkBackwardKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"chunk": ChunkBwdInterface}

    def _differentiate(self, inputs: Inputs, grad_o: Tensor, grad_final_state: Tensor | None) -> Gradients:
        grads: Gradients = self._kernel(inputs)(inputs, grad_o, grad_final_state)
        return grads
