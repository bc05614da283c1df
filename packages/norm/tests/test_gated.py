"""The gated RMS norm against torch's `rms_norm` and autograd."""

from typing import ClassVar

import pytest
import torch
from torch.nn import functional

from tileops import norm
from tileops.core import accuracy
from tileops.testing import TestBase

BF16 = {"T": torch.bfloat16, "W": torch.bfloat16}
GATE_FIRST = {**BF16, "norm_before_gate": False}
# Qwen3.5, Kimi Linear, Nemotron-H, Granite, Falcon-H1 with its norm first, and the widest odd row.
FORMS = [
    {**BF16, "L": (9, 4), "N": 128},
    {**BF16, "L": (9, 4), "N": 128, "activation": "sigmoid"},
    {**GATE_FIRST, "L": (2, 5), "N": 1536, "group_size": 512},
    {**GATE_FIRST, "L": (5,), "N": 3072},
    {**BF16, "L": (37,), "N": 192, "group_size": 96},
    {**GATE_FIRST, "L": (3,), "N": 8191},
]


def gated(x, z, weight, *, eps=1e-6, activation="silu", norm_before_gate=True, group_size=None):
    gate = getattr(functional, activation)(z.float())
    groups = (x.float() if norm_before_gate else x * gate).split(group_size or x.shape[-1], -1)
    y = torch.cat([functional.rms_norm(group, group.shape[-1:], eps=eps) for group in groups], -1) * weight
    return (y * gate if norm_before_gate else y).to(x.dtype)


class TestForward(TestBase):
    op = norm.GatedRMSNormFwdOp
    PARAMS: ClassVar = FORMS

    def ref_program(self, *inputs, **params):
        return gated(*inputs, **params)


class TestGradients(TestBase):
    """The last cases have more rows than one iteration of the persistent CTAs takes."""

    op = norm.GatedRMSNormBwdOp
    PARAMS: ClassVar = [*FORMS, {**FORMS[0], "L": (211, 32)}, {**FORMS[2], "L": (1100,)}]

    def ref_program(self, grad_y, *inputs, **params):
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in inputs]
            return torch.autograd.grad(gated(*leaves, **params), leaves, grad_y)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_functions_take_slices_of_a_fused_projection(device):
    def ours(x, z, weight):
        by_head = norm.rms_norm_gated(x.unflatten(1, (4, 128)), z.unflatten(1, (4, 128)), weight[:128])
        return by_head.flatten(1), norm.rmsnorm_fn(x, weight, None, z, 1e-5, 256, norm_before_gate=False)

    def theirs(x, z, weight):
        by_head = gated(x, z, weight[:128].repeat(4), group_size=128)
        return by_head, gated(x, z, weight, eps=1e-5, group_size=256, norm_before_gate=False)

    generator = torch.Generator(device).manual_seed(0)
    projected = torch.randn(8, 1032, generator=generator, dtype=torch.bfloat16, device=device)
    inputs = [projected[1:, :512], projected[1:, 520:], projected[0, :512]]
    accuracy.expect(theirs, inputs).check(ours(*inputs))
