"""Inputs and a check for the tests of sparse attention, which run on either device."""

import torch

from tileops.core import dispatch
from tileops.testing.memory import Watch


def normal(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def integers(device, values):
    return torch.as_tensor(values).to(device, torch.int32)


def watched(function, *inputs, **options):
    """Call it so that whatever a kernel leaves unwritten is NaN, and a write past an output shows."""
    if inputs[0].device.type == "cpu":
        return function(*inputs, **options)
    with dispatch.eager(), Watch() as watch:
        result = function(*inputs, **options)
    assert not list(watch.overruns())
    return result
