"""Feed-forward blocks: an MLP, and a mixture of experts. Each has its norm, and adds the residual."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tileops import elementwise, moe
from tileops.core import shared_op
from tileops.transformers.decoder.experts import Experts
from tileops.transformers.decoder.linear import DenseWeights, Gated, Joined, Linear
from tileops.transformers.decoder.norm import Hidden, Norm
from tileops.transformers.layers import run


class MLP(NamedTuple):
    """A block.

    Attributes:
        gate_up: Two layers; or one, if the activation is ``relu2``, the squared ReLU.
        post_norm: Applies to its output, before the residual is added.
    """

    norm: Norm
    gate_up: Joined
    down: Linear
    activation: str
    post_norm: Norm | None = None

    def __call__(self, hidden: Hidden, layer_input: Tensor | None = None) -> Hidden:
        activated, residual = self._activated(hidden)
        if self.post_norm is None:
            return self.down.add_to(activated, residual)
        return Hidden(self.post_norm(self.down.add_to(activated, None).x), residual)

    def apart(self, hidden: Hidden) -> tuple[Tensor, Tensor]:
        """Return the output, without a ``post_norm``, and the residual that has not been added to it."""
        activated, residual = self._activated(hidden)
        return self.down.add_to(activated, None).x, residual

    def _activated(self, hidden: Hidden) -> tuple[Tensor | Gated, Tensor]:
        if self.activation == "clamped_silu":  # No GEMM has it as its epilogue.
            both, residual = self.gate_up.after_norm(self.norm, hidden)
            return run(shared_op(moe.MoEActivationFwdOp, self.activation), torch.cat(both, 1)), residual
        if self.activation != "relu2":
            return self.gate_up.gated(self.norm, hidden, self.activation)
        (up,), residual = self.gate_up.after_norm(self.norm, hidden)
        positive = elementwise.relu(up)
        return elementwise.mul(positive, positive), residual


class Router(NamedTuple):
    """Chooses each token's experts from the ``gate``. The rest is as in `tileops.moe.fused_top_k`."""

    gate: DenseWeights
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    renormalize: bool = True
    bias: Tensor | None = None
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._top_k(self.gate.in_dtype(x.dtype)(x))

    def among(self, x: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Route each token as if there were only the experts that its row of the int64 ``ids`` names."""
        weights, places = self._top_k(self.gate.in_dtype(x.dtype)(x).gather(1, ids))
        return weights, ids.gather(1, places.long()).int()

    def _top_k(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return moe.fused_top_k(
            logits,
            None if self.bias is None else self.bias.float(),
            top_k=self.top_k,
            scoring=self.scoring,
            renormalize=self.renormalize,
            scale=self.scale,
            groups=self.groups,
            top_groups=self.top_groups,
        )


class MoE(NamedTuple):
    """A block.

    Attributes:
        shared: An expert that every token takes.
        shared_gate: Gives one logit a token, whose sigmoid scales that expert's output.
        weight_input: Whether the router's weights scale the experts' inputs, and not their outputs.
    """

    norm: Norm
    router: Router
    experts: Experts
    shared: MLP | None = None
    shared_gate: Linear | None = None
    weight_input: bool = False

    def __call__(self, hidden: Hidden, layer_input: Tensor | None = None) -> Hidden:
        x, residual = self.norm.of_sum(hidden)
        if self.shared is not None and self.shared_gate is not None:
            output, _ = self.shared.apart(Hidden(residual))
            gated = elementwise.mul(output, elementwise.sigmoid(self.shared_gate(x)))
            residual = Hidden(gated, residual).summed()
        elif self.shared is not None:
            residual = self.shared(Hidden(residual)).summed()
        return Hidden(self.experts(x, *self.router(x), residual, self.weight_input))
