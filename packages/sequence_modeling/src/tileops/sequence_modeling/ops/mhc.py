"""Manifold-constrained hyper-connections (mHC): the step before a layer, the step after it, and gradients."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from tileops.core import Kernel, KernelInterface, Op
from tileops.sequence_modeling.kernels.call_spec import (
    MHCPostBwdInterface,
    MHCPostFwdInterface,
    MHCPostInputs,
    MHCPreBwdInterface,
    MHCPreCall,
    MHCPreFwdInterface,
    MHCPreInputs,
    StreamsCall,
)
from tileops.sequence_modeling.kernels.common import describe
from tileops.sequence_modeling.kernels.mhc.post import MHCPostBwdKernel, MHCPostKernel
from tileops.sequence_modeling.kernels.mhc.pre import MHCPreKernel
from tileops.sequence_modeling.kernels.mhc.pre_backward import MHCPreBwdKernel
from tileops.tiles.host import dtype_name


class _PreOp(Op):
    sinkhorn_iters: int = 20
    eps: float = 1e-6
    norm_eps: float = 1e-6

    def _kernel(self, inputs: MHCPreInputs) -> Kernel:
        call = MHCPreCall(
            streams=describe(self.spec.name, inputs.streams),
            param_dtype=dtype_name(inputs.weight.dtype),
            sinkhorn_iters=self.sinkhorn_iters,
            eps=self.eps,
            norm_eps=self.norm_eps,
            device=inputs.streams.device,
        )
        return self.kernel_for("mhc_pre", call)


class MHCPreFwdOp(_PreOp):
    """From a token's ``n`` streams: the input of a layer, and the coefficients that `MHCPostFwdOp` takes.

    The streams are RMS-normalised as one vector, and ``weight`` projects that to ``n``, ``n`` and ``n * n``
    logits. Each part has one ``scale``, and each logit one ``base``. The first part gives
    ``pre = sigmoid + eps``, and the layer's input is ``sum(pre[i] * streams[i])``. The second gives
    ``post = 2 * sigmoid``. The third gives ``mix``: a softmax along its rows, plus ``eps``, with its columns
    and then its rows normalised in turn, the columns last.

    Args:
        sinkhorn_iters: How often the columns are normalised.
        eps: What is added to ``pre``, to the softmax, and to each sum that ``mix`` is divided by.
        norm_eps: What the RMS norm adds to the mean square.
    """

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"mhc_pre": MHCPreKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"mhc_pre": MHCPreFwdInterface}

    def forward(
        self, streams: Tensor, weight: Tensor, scale: Tensor, base: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        inputs = MHCPreInputs(streams, weight, scale, base)
        outputs: tuple[Tensor, Tensor, Tensor] = self._kernel(inputs)(inputs)
        return outputs


class MHCPreBwdOp(_PreOp):
    """The gradients of `MHCPreFwdOp`, from its inputs alone."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"mhc_pre_bwd": MHCPreBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"mhc_pre": MHCPreBwdInterface}

    def forward(
        self,
        grad_post: Tensor,
        grad_mix: Tensor,
        grad_layer_input: Tensor,
        streams: Tensor,
        weight: Tensor,
        scale: Tensor,
        base: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        inputs = MHCPreInputs(streams, weight, scale, base)
        kernel = self._kernel(inputs)
        grads: tuple[Tensor, Tensor, Tensor, Tensor] = kernel(grad_post, grad_mix, grad_layer_input, inputs)
        return grads


class _PostOp(Op):
    def _kernel(self, streams: Tensor) -> Kernel:
        call = StreamsCall(streams=describe(self.spec.name, streams), device=streams.device)
        return self.kernel_for("mhc_post", call)


class MHCPostFwdOp(_PostOp):
    """``new_streams[j] = post[j] * layer_output + sum(mix[i, j] * streams[i])``, computed in float32."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"mhc_post": MHCPostKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"mhc_post": MHCPostFwdInterface}

    def forward(self, layer_output: Tensor, streams: Tensor, post: Tensor, mix: Tensor) -> Tensor:
        new_streams: Tensor = self._kernel(streams)(MHCPostInputs(layer_output, streams, post, mix))
        return new_streams


class MHCPostBwdOp(_PostOp):
    """The gradients of `MHCPostFwdOp`."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {"mhc_post_bwd": MHCPostBwdKernel}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {"mhc_post": MHCPostBwdInterface}

    def forward(
        self, grad_new_streams: Tensor, layer_output: Tensor, streams: Tensor, post: Tensor, mix: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        inputs = MHCPostInputs(layer_output, streams, post, mix)
        grads: tuple[Tensor, Tensor, Tensor, Tensor] = self._kernel(streams)(grad_new_streams, inputs)
        return grads
