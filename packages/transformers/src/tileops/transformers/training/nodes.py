"""The nodes of autograd, around the `passes`.

They keep the input of each norm, and the gate and up projections. The backward pass recomputes the norms and
the gate's product, and every sum of gradients is made in a GEMM or in a norm.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from tileops.transformers.decoder import Norm
from tileops.transformers.training import passes
from tileops.transformers.training.passes import TENSORS, Settings
from tileops.transformers.training.projection import Projection


def to_heads(scale: Norm, x: Tensor, layers: Sequence[Projection], head_size: int) -> tuple[Tensor, ...]:
    """Return the heads of Q, K and V for the norm of ``x``, and then ``x``, to be the residual."""
    settings = _settings(layers, scale, head_size)
    outputs: tuple[Tensor, ...] = _ToHeads.apply(x, scale.weight, settings, *_tensors(layers))
    return outputs


def from_heads(layer: Projection, heads: Tensor, residual: Tensor) -> Tensor:
    """Return the layer's output plus ``residual``."""
    y: Tensor = _FromHeads.apply(heads, residual, Settings((layer.scale,)), *layer[:TENSORS])
    return y


def feed_forward(scale: Norm, x: Tensor, layers: Sequence[Projection]) -> Tensor:
    """Return ``x`` plus the SwiGLU MLP of its norm. The layers are gate, up and down."""
    rest: list[Callable[[], tuple[Tensor]]] = []
    stand_in = _FeedForward.apply(x, scale.weight, (_settings(layers, scale), rest), *_tensors(layers))
    y: Tensor = _Deferred.apply(stand_in, rest)
    return y


def _settings(layers: Sequence[Projection], scale: Norm, head_size: int = 0) -> Settings:
    return Settings(tuple([layer.scale for layer in layers]), Norm(None, *scale[1:]), head_size)


def _tensors(layers: Sequence[Projection]) -> list[Any]:
    return [tensor for layer in layers for tensor in layer[:TENSORS]]


def _save(
    ctx: Any, settings: Settings, own: Sequence[Any], tensors: Sequence[Any], lows: Sequence[Any]
) -> None:
    ctx.settings = Settings(*settings[:-1], ctx.needs_input_grad)
    saved = list(own)
    for at, low in enumerate(lows):
        saved += *tensors[TENSORS * at : TENSORS * (at + 1)], low
    ctx.save_for_backward(*saved)


class _ToHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, settings: Settings, *tensors: Any) -> Any:
        q, k, v, *lows = passes.to_heads(settings, x, weight, *tensors)
        _save(ctx, settings, (x, weight), tensors, lows)
        return q, k, v, x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return passes.to_heads_backward(ctx.settings, *grads, *ctx.saved_tensors)


class _FromHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, residual: Tensor, settings: Settings, *tensors: Any) -> Any:
        y, low = passes.from_heads(settings, heads, residual, *tensors)
        _save(ctx, settings, (heads,), tensors, (low,))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad_heads, *of_layer = passes.from_heads_backward(ctx.settings, grad, *ctx.saved_tensors)
        return grad_heads, grad, None, *of_layer


class _FeedForward(torch.autograd.Function):
    """Its output stands for the MLP's, which it leaves to `_Deferred`.

    Under checkpointing torch stops a recomputation once all is saved, and so skips the last GEMM.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, others: Any, *tensors: Any) -> Any:
        settings, rest = others
        gate, up, activated, *lows = passes.to_gate(settings, x, weight, *tensors)
        rest.append(partial(passes.from_gate, settings, activated, lows[-1], x, *tensors))
        _save(ctx, settings, (x, weight, gate, up), tensors, lows)
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, gate, up, *tensors = ctx.saved_tensors
        if torch._C._autograd._get_current_graph_task_keep_graph():  # The pass overwrites them.
            gate, up = gate.clone(), up.clone()
        return passes.feed_forward_backward(ctx.settings, grad, x, weight, gate, up, *tensors)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, rest: list[Callable[[], tuple[Tensor]]]) -> Any:
        return rest.pop()()[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None
