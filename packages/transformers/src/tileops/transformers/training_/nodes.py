"""A decoder layer's projections, norms and MLP under autograd, as three nodes with gradients of their own.

They keep the input of each norm, and the gate and up projections. The backward pass recomputes the norms and
the gate's product, and every sum of gradients is made in the epilogue of a GEMM or of a norm. Inside a node
the ops are called without autograd, which is what a step of few tokens spends its time on.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tileops import elementwise, gemm, norm, reduction
from tileops.core import shared_op
from tileops.transformers.decoder import Norm

_linear = gemm.LinearFwdOp()
_over_tokens = gemm.GemmFwdOp(trans_a=True, trans_b=False)
_swiglu = elementwise.SwiGLUFwdOp()
_through_swiglu = elementwise.SwiGLUBwdOp()
_TENSORS = 4  # Of a projection.


class Projection(NamedTuple):
    """A linear layer, and any LoRA adapter. Its ``low`` is the input times ``lora_a`` and the scale."""

    weight: Tensor
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    scale: float = 1.0

    def to_rank(self, x: Tensor, matrix: Tensor | None) -> Tensor | None:
        return None if matrix is None else shared_op(gemm.ScaledLinearFwdOp, self.scale)(x, matrix)

    def forward(self, x: Tensor, low: Tensor | None, residual: Tensor | None = None) -> Tensor:
        if low is not None:
            residual = _linear(low, self.lora_b, None, residual)
        y: Tensor = _linear(x, self.weight, self.bias, residual)
        return y


class _Backward(NamedTuple):
    """The gradients of a projection, from that of its output. ``needs`` is of its tensors."""

    layer: Projection
    needs: Sequence[bool]
    low: Tensor | None
    grad: Tensor
    grad_low: Tensor | None

    @staticmethod
    def of(layer: Projection, needs: Sequence[bool], low: Tensor | None, grad: Tensor) -> "_Backward":
        grad_low = None if layer.lora_b is None else layer.to_rank(grad, layer.lora_b.T)
        return _Backward(layer, needs, low, grad, grad_low)

    def of_input(self, total: Tensor | None = None) -> Tensor:
        """Return that of the input, plus ``total``."""
        if self.layer.lora_a is not None:
            total = _linear(self.grad_low, self.layer.lora_a.T, None, total)
        grad: Tensor = _linear(self.grad, self.layer.weight.T, None, total)
        return grad

    def of_tensors(self, x: Tensor) -> list[Tensor | None]:
        weight, bias, lora_a, lora_b = self.needs
        return [
            _over_tokens(self.grad, x) if weight else None,
            reduction.sum(self.grad, 0) if bias else None,
            _over_tokens(self.grad_low, x) if lora_a else None,
            _over_tokens(self.grad, self.low) if lora_b else None,
        ]


def after_norm(scale: Norm, x: Tensor, layers: Sequence[Projection]) -> tuple[Tensor, ...]:
    """Return each layer's output for the norm of the rows ``x``, and then ``x``, to be the residual."""
    outputs: tuple[Tensor, ...] = _AfterNorm.apply(x, scale.weight, scale, layers, *_tensors(layers))
    return outputs


def add_to(layer: Projection, x: Tensor, residual: Tensor) -> Tensor:
    """Return the layer's output plus ``residual``."""
    y: Tensor = _AddTo.apply(x, residual, None, [layer], *_tensors([layer]))
    return y


def feed_forward(scale: Norm, x: Tensor, layers: Sequence[Projection]) -> Tensor:
    """Return ``x`` plus the SwiGLU MLP of its norm. The layers are gate, up and down."""
    rest: list[Callable[[], Tensor]] = []
    y: Tensor = _Deferred.apply(
        _FeedForward.apply(x, scale.weight, (scale, rest), layers, *_tensors(layers)), rest
    )
    return y


def _tensors(layers: Sequence[Projection]) -> list[Any]:
    return [tensor for layer in layers for tensor in layer[:_TENSORS]]


def _save(ctx: Any, layers: Sequence[Projection], lows: Sequence[Any], *own: Any) -> None:
    ctx.scales = [layer.scale for layer in layers]
    ctx.save_for_backward(
        *[one for layer, low in zip(layers, lows, strict=True) for one in (*layer[:_TENSORS], low)], *own
    )


def _saved(ctx: Any) -> tuple[list[Callable[[Tensor], _Backward]], tuple[Tensor, ...]]:
    """Return what `_save` kept. Each node has four arguments before the tensors of its layers."""
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad[4:]
    layers: list[Callable[[Tensor], _Backward]] = []
    for at, scale in enumerate(ctx.scales):
        weight, bias, lora_a, lora_b, low = saved[(_TENSORS + 1) * at : (_TENSORS + 1) * (at + 1)]
        own = needs[_TENSORS * at : _TENSORS * (at + 1)]
        layers.append(partial(_Backward.of, Projection(weight, bias, lora_a, lora_b, scale), own, low))
    return layers, saved[(_TENSORS + 1) * len(layers) :]


def _through_norm(
    ctx: Any, layers: Sequence[_Backward], x: Tensor, weight: Tensor, grad_residual: Tensor
) -> list[Any]:
    """Return a node's gradients, as far as those of these layers, whose input is the norm of ``x``."""
    scale = ctx.norm._replace(weight=weight)
    normed = scale(x) if any(layer.needs[0] or layer.needs[2] for layer in layers) else x
    of_layers = [grad for layer in layers for grad in layer.of_tensors(normed)]
    del normed
    grad_x = grad_weight = total = None
    needs_x, needs_weight = ctx.needs_input_grad[:2]
    if needs_x or needs_weight:
        for layer in layers:
            total = layer.of_input(total)
        op = shared_op(
            norm.RMSNormBwdOp,
            (len(weight),),
            scale.eps,
            unit_offset=scale.unit_offset,
            needs_weight=needs_weight,
        )
        grad_x, grad_weight = op(total, x, weight, grad_residual)
    return [grad_x, grad_weight, None, None, *of_layers]


class _AfterNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, scale: Norm, layers: Sequence[Projection], *_: Any
    ) -> Any:
        normed = scale(x)
        lows = [layer.to_rank(normed, layer.lora_a) for layer in layers]
        ctx.norm = scale._replace(weight=None)
        _save(ctx, layers, lows, x, weight)
        return *[layer.forward(normed, low) for layer, low in zip(layers, lows, strict=True)], x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        layers, (x, weight) = _saved(ctx)
        backwards = [layer(grad) for layer, grad in zip(layers, grads, strict=False)]
        return tuple(_through_norm(ctx, backwards, x, weight, grads[-1]))


class _AddTo(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor, _: None, layers: Sequence[Projection], *__: Any
    ) -> Any:
        (layer,) = layers
        low = layer.to_rank(x, layer.lora_a)
        _save(ctx, layers, [low], x)
        return layer.forward(x, low, residual)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (saved,), (x,) = _saved(ctx)
        layer = saved(grad)
        return layer.of_input() if ctx.needs_input_grad[0] else None, grad, None, None, *layer.of_tensors(x)


class _FeedForward(torch.autograd.Function):
    """Its output stands for the MLP's, which it leaves to `_Deferred`.

    Under checkpointing torch stops a recomputation once all is saved, and so skips the last GEMM.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, others: Any, layers: Sequence[Projection], *_: Any
    ) -> Any:
        scale, rest = others
        normed = scale(x)
        lows = [layer.to_rank(normed, layer.lora_a) for layer in layers[:2]]
        gate, up = [layer.forward(normed, low) for layer, low in zip(layers, lows, strict=False)]
        del normed
        down, activated = layers[2], _swiglu(gate, up)
        low = down.to_rank(activated, down.lora_a)
        rest.append(partial(down.forward, activated, low, x))
        ctx.norm = scale._replace(weight=None)
        _save(ctx, layers, [*lows, low], x, weight, gate, up)
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (*firsts, last), (x, weight, gate, up) = _saved(ctx)
        down = last(grad)
        of_down = down.of_tensors(_swiglu(gate, up) if down.needs[0] or down.needs[2] else gate)
        grads = _through_swiglu(down.of_input(), gate, up)
        del gate, up
        backwards = [layer(grad) for layer, grad in zip(firsts, grads, strict=True)]
        return *_through_norm(ctx, backwards, x, weight, grad), *of_down


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, rest: list[Callable[[], Tensor]]) -> Any:
        return rest.pop()()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None
