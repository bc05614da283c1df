"""The index arithmetic that the pointwise kernel is launched with."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tileops.tiles.broadcast import RANK, arrange
from tileops.tiles.maths import fast_divisor


@settings(derandomize=True, max_examples=500)
@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_a_fast_divisor_divides_every_32_bit_index(divisor, index):
    _, factor, shift = fast_divisor(divisor)
    assert factor < 2**32
    for near in {index, index // divisor * divisor, max(index // divisor * divisor - 1, 0)}:
        assert ((near * factor >> 32) + near) >> shift == near // divisor


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 8]), max_size=6))
def test_sizes_and_strides_lead_to_the_broadcast_elements(data, shape):
    def operand():
        own = [data.draw(st.sampled_from([1, n, n])) for n in shape[data.draw(st.integers(0, len(shape))) :]]
        order = data.draw(st.permutations(range(len(own))))
        stored = torch.arange(math.prod(own), dtype=torch.int32).view([own[axis] for axis in order])
        return stored.permute([order.index(axis) for axis in range(len(own))])

    operands = [operand(), operand()]
    (pattern, (count, *rest)), handed = arrange(tuple(shape), torch.int32, operands)
    sizes, strides = rest[: 3 * (RANK - 1) : 3], rest[3 * (RANK - 1) :]
    for at, tensor in enumerate(handed):
        position, offset = torch.arange(count), 0
        for axis in range(pattern.rank - 1):
            offset, position = (
                offset + position % sizes[axis] * strides[at * RANK + axis],
                position // sizes[axis],
            )
        offset = offset + position * strides[at * RANK + pattern.rank - 1]
        found = tensor.as_strided((tensor.numel(),), (1,))[offset]
        assert torch.equal(found, operands[at].expand(shape).flatten())
