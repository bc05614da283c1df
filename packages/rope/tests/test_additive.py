"""ALiBi against BLOOM's slopes, and the sinusoidal embedding against Python's own sines."""

import math

import pytest
import torch

from tileops import rope

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("heads", [1, 3, 8, 12, 112])
def test_alibi_has_the_slopes_of_bloom(heads, device):
    bloom = pytest.importorskip("transformers.models.bloom.modeling_bloom")
    slopes = bloom.build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    positions = [5, 0, 1, 2, 2**33, 2**33 + 1]
    distances = torch.tensor([[abs(query - key) for key in positions] for query in positions])
    bias = rope.alibi_bias(torch.tensor(positions, device=device), heads)
    # BLOOM raises a ratio in float32 to powers up to the number of heads.
    expected = -slopes[:, None, None] * distances
    torch.testing.assert_close(bias.cpu(), expected, rtol=(heads + 2) * 2**-24, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dim", "base"), [(2, 10000.0), (70, 10000.0), (6, 3.3)])
def test_sinusoidal_stays_exact_at_far_positions(dim, base, device):
    positions = [0, 1, -3, 511, 100000, 2**24 + 1]
    expected = [
        [
            wave(position / base ** (column / dim))
            for column in range(0, dim, 2)
            for wave in (math.sin, math.cos)
        ]
        for position in positions
    ]
    table = rope.sinusoidal_embedding(torch.tensor(positions, device=device).view(2, 3), dim, base)
    torch.testing.assert_close(table.cpu(), torch.tensor(expected).view(2, 3, dim), rtol=0, atol=2**-24)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda positions: rope.alibi_bias(positions, 0), "num_heads"),
        (lambda positions: rope.alibi_bias(positions.float(), 4), "positions"),
        (lambda positions: rope.sinusoidal_embedding(positions, 7), "dim"),
        (lambda positions: rope.sinusoidal_embedding(positions, 8, 1.0), "base"),
        (lambda positions: rope.sinusoidal_embedding(positions, 8, dtype=torch.int32), "dtype"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.arange(4))
