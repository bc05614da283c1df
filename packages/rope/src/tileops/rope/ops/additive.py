"""The position encodings that a model adds: ALiBi to its scores, and sinusoids to its embeddings."""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.rope.kernels.alibi import AlibiKernel
from tileops.rope.kernels.call_spec import (
    AlibiCall,
    AlibiFwdInterface,
    SinusoidalCall,
    SinusoidalFwdInterface,
)
from tileops.rope.kernels.sinusoidal import SinusoidalKernel
from tileops.tiles.host import check_count


class AlibiFwdOp(Op):
    """ALiBi's bias, ``-slope[h] * abs(positions[i] - positions[j])``, with no mask (Press et al., 2022).

    Args:
        num_heads: If it is a power of two, head ``h`` has the slope ``2 ** (-8 * (h + 1) / num_heads)``. Else
            the slopes are those for the power of two below, and then every other one for the power above.
        dtype: Of the bias.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"alibi": AlibiKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"alibi": AlibiFwdInterface}

    num_heads: int
    dtype: torch.dtype = torch.float32

    def forward(self, positions: Tensor) -> Tensor:
        check_count(self.spec.name, "heads times tokens", self.num_heads * positions.shape[0])
        call = AlibiCall(dtype=self.dtype, position_dtype=positions.dtype, device=positions.device)
        bias: Tensor = self.kernel_for("alibi", call)(positions, self.num_heads)
        return bias


class SinusoidalFwdOp(Op):
    """The position embedding of the original Transformer (Vaswani et al., 2017).

    Columns ``2 * i`` and ``2 * i + 1`` are the sine and the cosine of ``position / base ** (2 * i / dim)``.

    Args:
        dim: The width of a row, which is even.
        dtype: Of the table.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"sinusoidal": SinusoidalKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"sinusoidal": SinusoidalFwdInterface}

    dim: int
    base: float = 10000.0
    dtype: torch.dtype = torch.float32

    def forward(self, positions: Tensor) -> Tensor:
        call = SinusoidalCall(
            dim=self.dim,
            base=self.base,
            dtype=self.dtype,
            position_dtype=positions.dtype,
            device=positions.device,
        )
        table: Tensor = self.kernel_for("sinusoidal", call)(positions)
        return table
