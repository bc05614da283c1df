"""The forward and backward passes of the nodes. Each runs from one plan, as few tokens are bound by the host.

A pass takes its own tensors, and then those of its layers in a row: the four of each `Projection`, and in a
backward pass also its ``low``.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops import elementwise, gemm, norm
from tileops.core import shared_op
from tileops.core.planned import Planned
from tileops.transformers.decoder import Norm
from tileops.transformers.training.projection import Gradients, Projection, input_gradient

TENSORS = 4
"""Of a projection."""

_swiglu = elementwise.SwiGLUFwdOp()
_through_swiglu = gemm.GateInPlaceBwdOp("silu")
_view = torch.ops.aten._unsafe_view  # Autograd is not to take a node's output for a view.


class Settings(NamedTuple):
    """All of a node but its tensors.

    Attributes:
        scales: Of each layer's adapter.
        norm: Without its weight.
        needs: In a backward pass, whether each argument of the node needs a gradient. There are three before
            the tensors of the layers.
    """

    scales: tuple[float, ...]
    norm: Any = None
    head_size: int = 0
    needs: tuple[bool, ...] = ()

    def layers(self, tensors: Sequence[Any], stride: int = TENSORS) -> list[Projection]:
        return [
            Projection._make([*tensors[stride * at : stride * at + TENSORS], scale])
            for at, scale in enumerate(self.scales)
        ]

    def gradients(self, at: int, tensors: Sequence[Any], grad: Tensor) -> Gradients:
        """Return those of one layer. In ``tensors``, each layer's are followed by its ``low``."""
        layer = self.layers(tensors, TENSORS + 1)[at]
        needs = self.needs[3 + TENSORS * at :][:TENSORS]
        return Gradients.of(layer, needs, tensors[(TENSORS + 1) * at + TENSORS], grad)


def _after_norm(
    settings: Settings, x: Tensor, weight: Tensor, layers: Sequence[Projection]
) -> tuple[list[Tensor], list[Tensor | None]]:
    normed = settings.norm._replace(weight=weight)(x)
    lows = [layer.to_rank(normed, layer.lora_a) for layer in layers]
    return [layer.forward(normed, low) for layer, low in zip(layers, lows, strict=True)], lows


def _through_norm(
    settings: Settings, x: Tensor, weight: Tensor, grad_residual: Tensor, layers: Sequence[Gradients]
) -> list[Any]:
    """Return a node's gradients, as far as those of these layers, whose input is the norm of ``x``."""
    scale: Norm = settings.norm._replace(weight=weight)
    normed = scale(x) if any(layer.need_the_input for layer in layers) else x
    of_layers = [grad for layer in layers for grad in layer.of_tensors(normed)]
    del normed
    grad_x = grad_weight = None
    needs_x, needs_weight = settings.needs[:2]
    if needs_x or needs_weight:
        options = {"unit_offset": scale.unit_offset, "needs_weight": needs_weight}
        op = shared_op(norm.RMSNormBwdOp, (len(weight),), scale.eps, **options)
        grad_x, grad_weight = op(input_gradient(layers), x, weight, grad_residual)
    return [grad_x, grad_weight, None, *of_layers]


@Planned
def to_heads(settings: Settings, x: Tensor, weight: Tensor, *tensors: Any) -> tuple[Any, ...]:
    """Return Q, K and V, and their lows."""
    outputs, lows = _after_norm(settings, x, weight, settings.layers(tensors))
    size = settings.head_size
    return *[_view(one, (*x.shape[:-1], one.shape[-1] // size, size)) for one in outputs], *lows


@Planned
def to_heads_backward(
    settings: Settings, grad_q: Any, grad_k: Any, grad_v: Any, grad_x: Any, x: Any, weight: Any, *tensors: Any
) -> tuple[Any, ...]:
    grads = enumerate((grad_q, grad_k, grad_v))
    layers = [settings.gradients(at, tensors, grad.flatten(-2)) for at, grad in grads]
    return tuple(_through_norm(settings, x, weight, grad_x, layers))


@Planned
def from_heads(settings: Settings, heads: Tensor, residual: Tensor, *tensors: Any) -> tuple[Any, ...]:
    """Return the layer's output plus ``residual``, and its low."""
    (layer,), x = settings.layers(tensors), heads.flatten(-2)
    low = layer.to_rank(x, layer.lora_a)
    return layer.forward(x, low, residual), low


@Planned
def from_heads_backward(settings: Settings, grad: Tensor, heads: Tensor, *tensors: Any) -> tuple[Any, ...]:
    """Return the gradients of the heads and of the layer's tensors."""
    layer = settings.gradients(0, tensors, grad)
    grad_heads = _view(input_gradient([layer]), heads.shape) if settings.needs[0] else None
    return grad_heads, *layer.of_tensors(heads.flatten(-2))


@Planned
def to_gate(settings: Settings, x: Tensor, weight: Tensor, *tensors: Any) -> tuple[Any, ...]:
    """Return the gate, the up projection, their product, and the lows of all three layers."""
    *firsts, down = settings.layers(tensors)
    (gate, up), lows = _after_norm(settings, x, weight, firsts)
    activated = _swiglu(gate, up)
    return gate, up, activated, *lows, down.to_rank(activated, down.lora_a)


@Planned
def from_gate(settings: Settings, activated: Tensor, low: Any, x: Tensor, *tensors: Any) -> tuple[Any, ...]:
    """Return the last layer's output plus ``x``."""
    return (settings.layers(tensors)[-1].forward(activated, low, x),)


@Planned
def feed_forward_backward(
    settings: Settings, grad: Tensor, x: Tensor, weight: Tensor, gate: Tensor, up: Tensor, *tensors: Any
) -> tuple[Any, ...]:
    """It overwrites ``gate`` and ``up`` with their gradients."""
    down = settings.gradients(2, tensors, grad)
    activated = input_gradient([down])  # Its gradient, which the next op replaces with its value.
    _through_swiglu(activated, gate, up)
    of_down = down.of_tensors(activated)
    del activated
    layers = [settings.gradients(0, tensors, gate), settings.gradients(1, tensors, up)]
    return *_through_norm(settings, x, weight, grad, layers), *of_down
