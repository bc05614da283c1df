"""A linear layer with any LoRA adapter, and its gradients, as calls of ops outside autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tileops import gemm, reduction
from tileops.core import is_batch_invariant, shared_op
from tileops.core.device import building, facts_of
from tileops.gemm.kernels.call_spec import MAX_TERMS

_linear = gemm.LinearFwdOp()
_over_tokens = gemm.GemmFwdOp(trans_a=True, trans_b=False)

Term = tuple[Tensor, Tensor]
"""An input and a weight."""


class Projection(NamedTuple):
    """The layer's tensors. Its ``low`` is the input times ``lora_a`` and the scale."""

    weight: Tensor
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    scale: float = 1.0

    def to_rank(self, x: Tensor, matrix: Tensor | None) -> Tensor | None:
        return None if matrix is None else shared_op(gemm.ScaledLinearFwdOp, self.scale)(x, matrix)

    def forward(self, x: Tensor, low: Tensor | None, residual: Tensor | None = None) -> Tensor:
        adapter = [] if low is None or self.lora_b is None else [(low, self.lora_b)]
        return _sum_of(adapter, [(x, self.weight)], self.bias, residual)


class Gradients(NamedTuple):
    """Those of a projection, from that of its output. ``needs`` is of its four tensors."""

    layer: Projection
    needs: Sequence[bool]
    low: Any
    grad: Tensor
    grad_low: Any

    @staticmethod
    def of(layer: Projection, needs: Sequence[bool], low: Tensor | None, grad: Tensor) -> "Gradients":
        grad_low = None if layer.lora_b is None else layer.to_rank(grad, layer.lora_b.T)
        return Gradients(layer, needs, low, grad, grad_low)

    @property
    def need_the_input(self) -> bool:
        return self.needs[0] or self.needs[2]

    def of_tensors(self, x: Tensor) -> list[Tensor | None]:
        weight, bias, lora_a, lora_b = self.needs
        grad, rows = self.grad.flatten(0, -2), x.flatten(0, -2)
        return [
            _over_tokens(grad, rows) if weight else None,
            reduction.sum(grad, 0) if bias else None,
            _over_tokens(self.grad_low.flatten(0, -2), rows) if lora_a else None,
            _over_tokens(grad, self.low.flatten(0, -2)) if lora_b else None,
        ]


def input_gradient(layers: Sequence[Gradients]) -> Tensor:
    """Return that of the input which the layers share."""
    adapters = [(one.grad_low, one.layer.lora_a.T) for one in layers if one.layer.lora_a is not None]
    return _sum_of(adapters, [(one.grad, one.layer.weight.T) for one in layers], None, None)


def _sum_of(adapters: list[Term], layers: list[Term], bias: Tensor | None, total: Tensor | None) -> Tensor:
    """Add the terms to ``total``, in as few GEMMs as the GPU allows."""
    terms = adapters + layers
    if not _can_fuse(terms):
        launches = [[term] for term in terms]
    else:
        launches = [layers + adapters] if len(terms) <= MAX_TERMS else [adapters, layers]
    result: Any = total
    for launch in launches:
        own_bias = bias if launch is launches[-1] else None
        if len(launch) == 1:
            result = _linear(*launch[0], own_bias, result)
        else:
            result = gemm.linear_sum(*launch, bias=own_bias, residual=result)
    summed: Tensor = result
    return summed


def _can_fuse(terms: list[Term]) -> bool:
    """Under batch invariance a layer has to round as it does without gradients."""
    device = terms[0][0].device
    has_facts = device.type == "cuda" or (device.type == "meta" and building() is not None)
    is_aligned = all(size % 8 == 0 for _, weight in terms for size in weight.shape)
    return is_aligned and not is_batch_invariant() and not (has_facts and facts_of(device).arch != 90)
