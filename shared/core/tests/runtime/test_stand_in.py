"""A stand-in's views are torch's: in the traced call, and at all other sizes that pass the guards."""

import random
from contextlib import suppress

import pytest
import torch

from tileops.core.codegen import MISS, Writer, define, listed, size_name
from tileops.core.stand_in import StandIn
from tileops.core.symbolic import Trace, Untraceable, tracing

VIEWS = [
    lambda t: t.transpose(0, -1),
    lambda t: t.mT,
    lambda t: t.permute(*range(1, t.dim()), 0),
    lambda t: t[1:],
    lambda t: t[..., :2],
    lambda t: t[..., -3:-1],
    lambda t: t[:, : t.shape[0]],
    lambda t: t[-1],
    lambda t: t[:, 1],
    lambda t: t[None],
    lambda t: t.unsqueeze(-1),
    lambda t: t.unsqueeze(1),
    lambda t: t.expand(2, *t.shape),
    lambda t: t[:1].expand(3, *[-1] * (t.dim() - 1)),
    lambda t: t.view(-1, t.shape[-1]),
    lambda t: t.view(t.shape[0], -1),
    lambda t: t.view(*t.shape[:-1], 2, -1),
    lambda t: t.view(1, -1, 1),
    lambda t: t.view(torch.int16),
    lambda t: t.view(torch.int64),
]


def drawn(draw):
    whole = torch.empty([draw.choice([1, 2, 3, 4, 6]) for _ in range(3)])
    return draw.choice([whole, whole, whole.transpose(0, 1), whole[..., :2], whole[:, ::2]])


def viewed(tensor, steps):
    for step in steps:
        tensor = step(tensor)
    return tensor


def layout(shape, strides, offset, contiguous):
    return (
        tuple(shape),
        [step for size, step in zip(shape, strides, strict=True) if size > 1],
        offset,
        contiguous,
    )


def traced(tensor, steps):
    """Return the function from a tensor to the layout of its view."""
    trace = Trace()
    token = tracing.set(trace)
    try:
        view = viewed(StandIn.of(tensor, 0), steps)
        contiguous = view.is_contiguous()
    finally:
        tracing.reset(token)
    assert not trace.static
    writer = Writer(trace, tensor.device)
    writer.write_guards()
    parts = [listed(map(writer.atom, part)) for part in (view.shape, view.strides)]
    result = f"return {', '.join(parts)}, {writer.atom(view.offset)}, {contiguous}"
    sizes = f"{listed(size_name(0, axis) for axis in range(3))} = x0.shape"
    return define("\n    ".join(["def run(x0):", sizes, *writer.lines, result]), writer.names)


def torchs(tensor, steps):
    try:
        view = viewed(tensor, steps)
    except (RuntimeError, IndexError):
        return None
    return layout(view.shape, view.stride(), view.data_ptr() - tensor.data_ptr(), view.is_contiguous())


def test_views_agree_with_torch():
    draw, compared = random.Random(0), 0
    for _ in range(1500):
        tensor, steps = drawn(draw), draw.choices(VIEWS, k=draw.randint(1, 3))
        try:
            run = traced(tensor, steps)
        except (Untraceable, RuntimeError, IndexError, ZeroDivisionError, StopIteration):
            continue
        assert run(tensor) is not MISS
        for other in (tensor, *(drawn(draw) for _ in range(8))):
            if (expected := torchs(other, steps)) is None:
                with suppress(ZeroDivisionError):
                    assert run(other) is MISS
            elif (found := run(other)) is not MISS and 0 not in found[0]:
                compared += 1
                assert layout(*found) == expected, (other.shape, other.stride(), steps)
    assert compared > 3000


@pytest.mark.parametrize(
    "use", [torch.sum, lambda t: t.clone(), lambda t: t[::2], lambda t: t.mT.reshape(-1)]
)
def test_anything_else_ends_the_trace(use):
    with pytest.raises(Untraceable):
        traced(torch.empty(2, 3, 4), [use])
