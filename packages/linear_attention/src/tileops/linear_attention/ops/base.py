"""The base classes of the ops that run the chunked kernels, Mamba-2's included."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op, tensor_core_roof
from tileops.linear_attention.kernels.chunk.call_spec import (
    ChunkBwdInterface,
    ChunkCall,
    ChunkFwdInterface,
    Gradients,
    Inputs,
)


class ChunkOp(Op):
    def roof_key(self) -> str:
        return tensor_core_roof(self.last_call.indices["T"])


class ChunkForwardOp(ChunkOp):
    def _scan(self, inputs: Inputs, output_final_state: bool) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError


class ChunkBackwardOp(ChunkOp):
    def _differentiate(self, inputs: Inputs, grad_o: Tensor, grad_final_state: Tensor | None) -> Gradients:
        raise NotImplementedError
