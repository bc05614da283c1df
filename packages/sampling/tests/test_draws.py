"""That tokens follow their distribution, by Pearson's test, and that seeds behave as torch's do."""

import math

import pytest
import torch

from tileops import sampling

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])]


def draws_on(device):
    return 20_000 if device == "cpu" else 1_000_000


def seeded(device):
    return torch.Generator(device).manual_seed(0)


def fits(tokens, probs):
    """Whether no impossible token came, and a fit this poor comes more than once in 10,000 times."""
    counts, probs = tokens.cpu().bincount(minlength=len(probs)), probs.double() / probs.sum()
    expected = probs[probs > 0] * len(tokens)
    statistic = ((counts[probs > 0] - expected) ** 2 / expected).sum()
    chance = torch.special.gammaincc(statistic.new_tensor((len(expected) - 1) / 2), statistic / 2)
    return not counts[probs == 0].any() and chance > 1e-4


@pytest.mark.parametrize("device", DEVICES)
def test_logits_with_every_setting(device):
    logits = -torch.arange(24.0) / 8
    weights = (logits / 0.7).exp()
    for settings, count in (
        ({}, 24),
        ({"top_k": 10}, 10),
        ({"top_k": 10, "top_p": 0.8}, 7),  # Six have 79% of those ten.
        ({"top_p": 0.8}, 9),
        ({"top_p": 0.8, "min_p": 0.5}, 4),
    ):
        batch = logits.to(device).expand(draws_on(device), -1)
        tokens = sampling.sample_from_logits(batch, temperature=0.7, generator=seeded(device), **settings)
        assert fits(tokens, weights * (torch.arange(24) < count)), settings
        assert not fits(tokens, (logits / 0.4).exp() * (torch.arange(24) < count))


@pytest.mark.parametrize("device", DEVICES)
def test_probabilities_with_seeds_that_count_up(device):
    probs, seeds = torch.arange(24.0) % 5, torch.arange(draws_on(device), device=device)
    tokens = sampling.SamplingFromProbsFwdOp()(probs.to(device).expand(len(seeds), -1), seeds)
    assert fits(tokens, probs)
    assert fits(tokens[::2] * 24 + tokens[1::2], probs.outer(probs).flatten())


@pytest.mark.gpu
@pytest.mark.full
def test_a_long_tail_gets_its_share_of_a_whole_vocabulary():
    logits = torch.zeros(262144, dtype=torch.bfloat16, device="cuda")
    logits[77777] = 12
    tokens = sampling.sample_from_logits(logits.expand(100_000, -1), generator=seeded("cuda"))
    assert fits(
        torch.where(tokens == 77777, 256, tokens // 1024), torch.tensor([1024] * 256 + [math.exp(12)])
    )


@pytest.mark.parametrize("device", DEVICES)
def test_speculation_gives_the_targets_distribution_at_each_position(device):
    count, generator = draws_on(device), seeded(device)
    draft, target = torch.randn(2, 3, 24, generator=seeded("cpu")).softmax(-1)
    draft_probs, target_probs = (p.to(device).expand(count, -1, -1) for p in (draft[:2], target))
    proposed = sampling.sample_from_probs(draft_probs, generator=generator)
    tokens, accepted = sampling.chain_speculative_sampling(
        draft_probs, proposed, target_probs, generator=generator
    )
    for position in range(3):
        assert fits(tokens[accepted >= position, position], target[position])
        assert tokens[accepted < position, position].eq(-1).all()
    first, second = torch.minimum(draft, target).sum(-1)[:2]
    assert fits(accepted, torch.stack([1 - first, first * (1 - second), first * second]))


@pytest.mark.parametrize("device", DEVICES)
def test_a_temperature_of_zero_gives_the_first_largest_and_nan_a_token_in_range(device):
    nan, inf = math.nan, math.inf
    logits = torch.tensor(
        [[1, 7, 7, 2], [nan] * 4, [-inf] * 4, [nan, nan, 0, nan], [1, 2, 3, inf]], device=device
    )
    temperature = torch.tensor([0.0, 1, 1, 1, 1], device=device)
    for _ in range(8):
        assert sampling.sample_from_logits(logits, temperature=temperature, top_p=0.9).tolist() == [
            1,
            0,
            0,
            2,
            3,
        ]
        assert sampling.sample_from_probs(logits[1:]).tolist() == [0, 0, 0, 3]


@pytest.mark.parametrize("device", DEVICES)
def test_a_seed_gives_its_token_in_any_batch(device):
    logits = torch.randn(70, 16392, generator=seeded("cpu")).to(device)
    op, seeds = sampling.SamplingFromLogitsFwdOp(), torch.arange(70, device=device)
    whole = op(logits, seeds)
    for rows in (1, 20, 40):
        assert torch.equal(op(logits[:rows], seeds[:rows]), whole[:rows])
    torch.manual_seed(5)
    first, second = sampling.sample_from_logits(logits), sampling.sample_from_logits(logits)
    torch.manual_seed(5)
    assert torch.equal(sampling.sample_from_logits(logits), first)
    assert not torch.equal(first, second)


@pytest.mark.gpu
@pytest.mark.full
def test_each_replay_of_a_graph_draws_anew():
    logits, graph = torch.zeros(4, 16392, device="cuda"), torch.cuda.CUDAGraph()
    sampling.sample_from_logits(logits, top_p=0.9)
    with torch.cuda.graph(graph):
        tokens = sampling.sample_from_logits(logits, top_p=0.9)
    assert len({graph.replay() or tuple(tokens.tolist()) for _ in range(20)}) == 20


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "width"), [(200, 1000), (12, 16392)])
def test_a_draw_with_top_p_is_that_from_the_masked_logits(dtype, rows, width):
    """A small top-p on flat logits rejects many draws."""
    logits = torch.randn(rows, width, generator=seeded("cpu")).to("cuda", dtype)
    op, seeds = sampling.SamplingFromLogitsFwdOp(), torch.arange(rows, device="cuda")
    top_p = torch.linspace(0, 0.99, rows, device="cuda")
    tokens = op(logits, seeds, None, None, top_p)
    assert torch.equal(tokens, op(sampling.top_p_mask(logits, top_p), seeds))
    assert not torch.equal(tokens, op(logits, seeds))
