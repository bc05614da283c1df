"""Dropout: its random bits, and where its seed comes from."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tileops.elementwise import dropout
from tileops.tiles import philox

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # The known answers that Random123 publishes.
        ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_the_generator_is_philox(counter, key, expected):
    seed = torch.tensor(key[0]) + (torch.tensor(key[1]) << 32)
    assert list(map(int, philox.words_in_torch(list(torch.tensor(counter)), seed))) == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("p", [0.1, 0.5, 1.0])
def test_it_drops_that_share_independently_and_scales_the_rest(p, device):
    torch.manual_seed(0)
    y = dropout(torch.ones(2**18 + 3, device=device), p)
    dropped = (y == 0).float()
    assert dropped.mean().item() == pytest.approx(p, abs=0.004)
    for distance in 1, 2, 8:
        assert (dropped * dropped.roll(distance)).mean().item() == pytest.approx(p * p, abs=0.004)
    assert p == 1 or y[y != 0].unique().tolist() == pytest.approx([1 / (1 - p)])


@pytest.mark.parametrize("device", DEVICES)
def test_it_follows_torchs_generator_also_under_checkpointing(device):
    def run(call):
        torch.manual_seed(3)
        x = torch.ones(4096, device=device, requires_grad=True)
        y = call(lambda x: dropout(x, 0.5).square(), x)
        return y, *torch.autograd.grad(y.sum(), x), dropout(x, 0.5).square()

    y, grad, following = run(lambda function, x: function(x))
    assert torch.equal(grad, 2 * y)
    assert not torch.equal(y, following)
    torch.testing.assert_close(
        run(lambda *given: checkpoint(*given, use_reentrant=False)), (y, grad, following)
    )


@pytest.mark.gpu
def test_each_replay_of_a_graph_drops_other_elements():
    x, graph = torch.ones(4096, device="cuda"), torch.cuda.CUDAGraph()
    dropout(x)
    with torch.cuda.graph(graph):
        y = dropout(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert 0.4 < (y != first).float().mean() < 0.6


def test_torchs_other_arguments():
    x = torch.ones(256)
    assert dropout(x, 0.5, training=False) is x
    assert dropout(x, 0.5, inplace=True) is x
    assert x.unique().tolist() == [0, 2]
    with pytest.raises(ValueError, match=r"p must be from 0 to 1, got 1\.5"):
        dropout(x, 1.5, training=False)
