"""What the references accept as right."""

import math
from functools import partial

import pytest
import torch

from tileops.core import accuracy
from tileops.gemm import reference


def check_gelu_tanh_gradient(z, grad_y, grad_z):
    def half(value):
        return torch.full((1, 1), value, dtype=torch.float16)

    backward = partial(reference.linear_act_bwd, activation="gelu_tanh")
    accuracy.expect(backward, [half(grad_y), half(1.0), half(z)]).check(half(grad_z))


@pytest.mark.parametrize("grad_z", [-math.inf, math.nan])
def test_an_infinite_gradient_may_pass_where_tanh_saturates(grad_z):
    check_gelu_tanh_gradient(-6.0, math.inf, grad_z)


@pytest.mark.parametrize(
    ("z", "grad_y", "grad_z"),
    [(-6.0, math.inf, math.inf), (-6.0, math.inf, 0.0), (-6.0, 1.0, -1.0), (6.0, math.inf, -math.inf)],
)
def test_other_gradients_are_wrong_where_tanh_saturates(z, grad_y, grad_z):
    with pytest.raises(accuracy.AccuracyError):
        check_gelu_tanh_gradient(z, grad_y, grad_z)
