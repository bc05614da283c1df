"""DeepSeek V4's scores and clamped SwiGLU, against autograd through every expert run on every token."""

import math

import pytest
import torch
from torch.nn.functional import silu, softplus

from tileops import moe
from tileops.core import accuracy

EXPERTS, HIDDEN, INNER = 6, 72, 40
ROUTING = {"top_k": 3, "scoring": "sqrtsoftplus", "scale": 1.5}
BIAS = torch.linspace(-0.5, 0.5, EXPERTS)

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def dense_layer(x, logits, gate_up, down):
    scores = softplus(logits).sqrt()
    biased = scores + BIAS.to(x.device)
    weights = scores * (biased >= biased.topk(3).values[:, -1:])
    weights = 1.5 * weights / weights.sum(1, keepdim=True)
    gate, up = (x @ gate_up.mT).chunk(2, 2)
    outputs = (silu(gate.clamp(max=10)) * up.clamp(-10, 10)) @ down.mT
    return (weights.T[..., None] * outputs).sum(0).to(x.dtype)


def fused_layer(x, logits, gate_up, down):
    return moe.fused_moe(x, logits, gate_up, down, BIAS.to(x.device), activation="clamped_silu", **ROUTING)


def inputs_of(tokens, device):
    """A fifth of the gates and ups are beyond 10. They are whole numbers, so none is rounded across that."""
    torch.manual_seed(0)
    x = torch.randint(-2, 3, (tokens, HIDDEN)).bfloat16()
    gate_up = torch.randint(-1, 2, (EXPERTS, 2 * INNER, HIDDEN)).bfloat16()
    down = (torch.randn(EXPERTS, HIDDEN, INNER) / 64).bfloat16()
    return [one.to(device) for one in (x, 3 * torch.randn(tokens, EXPERTS), gate_up, down)]


@pytest.mark.parametrize("tokens", [2, 37])
def test_a_layer(device, tokens):
    inputs = inputs_of(tokens, device)
    accuracy.expect(dense_layer, inputs).check(fused_layer(*inputs))


def test_its_gradients(device):
    def gradients_of(layer):
        def gradients(grad, *inputs):
            leaves = [tensor.clone().requires_grad_() for tensor in inputs]
            with torch.enable_grad():
                return torch.autograd.grad(layer(*leaves), leaves, grad)

        return gradients

    inputs = inputs_of(37, device)
    inputs.insert(0, torch.randn(37, HIDDEN).to(inputs[0]))
    accuracy.expect(gradients_of(dense_layer), inputs).check(gradients_of(fused_layer)(*inputs))


def test_extreme_logits_have_finite_weights_and_gradients(device):
    logits = torch.tensor([[400, -200, 100, -math.inf, 25, -30]], device=device, requires_grad=True)
    weights, ids = moe.fused_top_k(logits, torch.zeros(EXPERTS, device=device), renormalize=False, **ROUTING)
    weights.sum().backward()
    assert ids.tolist() == [[0, 2, 4]]
    assert weights[0].tolist() == pytest.approx([30, 15, 7.5])
    assert logits.grad[0].tolist() == pytest.approx([1.5 / 40, 0, 1.5 / 20, 0, 1.5 / 10, 0])
