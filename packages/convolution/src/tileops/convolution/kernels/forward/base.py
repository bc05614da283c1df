"""What the implicit GEMMs share. M is a group's channels, N the pixels, and K the taps by channels."""

from abc import abstractmethod
from typing import NamedTuple

from torch import Tensor

from tileops.convolution.kernels.call_spec import ConvCall, ConvFwdInterface, Fused, Padding
from tileops.convolution.kernels.common.epilogue import ConvVariant, TargetArguments
from tileops.convolution.kernels.common.kernel import ConvKernel
from tileops.convolution.kernels.common.pack import pack_image, pack_weight, vector_of
from tileops.tiles.arguments import Int32, Pointer
from tileops.tiles.maths import Divisor
from tileops.tiles.strided import Strided


class Operands(NamedTuple):
    """The packed tensors. A group has ``vectors`` of the source's channels, and ``rows`` of the target's."""

    source: Pointer
    weight: Strided
    groups: Divisor
    vectors: Divisor
    rows: Int32
    target: TargetArguments


class ImplicitGemmKernel(ConvKernel, ConvFwdInterface):
    """A kernel that reads packed operands."""

    @classmethod
    def variant_for(cls, call: ConvCall) -> ConvVariant:
        return ConvVariant.of(call, call.target_channels)

    def forward(self, source: Tensor, weight: Tensor, target: Tensor, padding: Padding, fused: Fused) -> None:
        packed = pack_weight(weight, self.groups, self.variant.windows[0].transposed)
        operands = Operands(
            source=pack_image(source, self.groups),
            weight=Strided.of(packed),
            groups=Divisor.of(self.groups),
            vectors=Divisor.of(packed.shape[3] // vector_of(source.dtype)),
            rows=packed.shape[1],
            target=TargetArguments.of(self.variant, target, fused),
        )
        self.launch(operands, source, target, padding)

    @abstractmethod
    def launch(self, operands: Operands, source: Tensor, target: Tensor, padding: Padding) -> None:
        """Run the GEMM. ``source`` and ``target`` give the sizes."""
