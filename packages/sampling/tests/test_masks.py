"""The masks against rules that are worked out here, token by token."""

import math

import pytest
import torch

from tileops import sampling

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])]
INF, NAN = math.inf, math.nan


def kept(masked):
    return (masked != -INF).cpu()


@pytest.mark.parametrize("device", DEVICES)
def test_each_row_keeps_what_its_own_settings_say(device):
    logits = (3 * torch.randn(40, 200, generator=torch.Generator().manual_seed(0))).bfloat16()
    top_k, share = torch.arange(40, dtype=torch.int32) * 6, torch.linspace(0.011, 0.989, 40)
    larger = logits[:, None, :] > logits[:, :, None]  # [row, token, other]
    probs = logits.double().softmax(-1)
    by_count = (larger.sum(-1) < top_k[:, None]) | (top_k[:, None] == 0)
    among = probs * by_count / (probs * by_count).sum(-1, keepdim=True)
    x, k, p = (t.to(device) for t in (logits, top_k, share))
    for masked, expected in (
        (sampling.top_k_mask(x, k), by_count),
        (sampling.top_p_mask(x, p), (larger * probs[:, None]).sum(-1) < share[:, None]),
        (sampling.min_p_mask(x, p), probs >= share[:, None] * probs.amax(-1, keepdim=True)),
        (sampling.top_k_top_p_mask(x, k, p), (larger * among[:, None]).sum(-1) < share[:, None]),
    ):
        assert torch.equal(masked.cpu(), logits.masked_fill(~expected, -INF))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [1, 20, 40, 70])  # One for each size of cluster.
def test_closely_packed_values_give_the_exact_set(rows, device):
    size = 16392
    ranks = torch.rand(rows, size, generator=torch.Generator().manual_seed(rows)).argsort()
    logits = (1 + ranks * 2.0**-23 * 127).to(device)  # All differ, within [1, 1.25).
    assert torch.equal(kept(sampling.top_k_mask(logits, 2048)), ranks >= size - 2048)
    assert torch.equal(
        kept(sampling.top_k_mask(-logits[:, :16385], 1)), ranks[:, :16385] == ranks[:, :16385].amin(1, True)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("rows", "size"), [(12, 16383), (12, 300001), (12, 151936), (140, 151936)])
def test_top_k_finds_its_tokens_wherever_they_lie(rows, size, dtype):
    logits = torch.randn(rows, size, generator=torch.Generator().manual_seed(0))
    logits[1], logits[2] = logits[1].sort().values, logits[2].sort(descending=True).values
    logits[3, : size // 2] = -INF
    logits[4, 3::4096] += 9  # All of one thread.
    logits[5] = logits[5].round()
    logits[:, -1] = 4
    top_k = torch.tensor([1, 32, 33, 50, 20, 64, 513, 1024, 1025, 257, 8192, 8193]).repeat(12)[:rows]
    logits, top_k = logits.to("cuda", dtype), top_k.cuda()
    lowest = logits.topk(8193).values.gather(1, top_k[:, None] - 1)
    masked = logits.masked_fill(logits < lowest, -INF)
    assert torch.equal(sampling.top_k_mask(logits, top_k), masked)
    draw, seeds = sampling.SamplingFromLogitsFwdOp(), torch.arange(rows, device="cuda")
    top_p = torch.full((rows,), 0.8, device="cuda")
    assert torch.equal(draw(logits, seeds, None, top_k, top_p), draw(masked, seeds, None, None, top_p))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("mask", "logits", "setting", "expected"),
    [
        (sampling.top_k_mask, [2, 1, 1, 1, 0], 2, "11110"),
        (sampling.top_k_mask, [0.0, -0.0, -1, 1, -INF], 2, "11010"),
        (sampling.top_k_mask, [NAN, 3, 2, 1, INF], 2, "11001"),
        (sampling.top_k_mask, [-INF, -INF, -6e4, 6e4, -INF], 4, "00110"),
        (sampling.top_k_mask, [1, 2, 3, 4, 5], 10**12, "11111"),
        (sampling.top_p_mask, [0, 0, 0, 0, -1], 0.1, "11110"),
        (sampling.top_p_mask, [1, 2, 3, 4, 5], 0.0, "00001"),
        (sampling.top_p_mask, [1, 2, -999, 4, 5], 1.0, "11111"),
        (sampling.top_p_mask, [INF, 2, INF, 4, 5], 0.9, "10100"),
        (sampling.top_p_mask, [-INF] * 5, 0.9, "00000"),
        (sampling.min_p_mask, [1, 5, 3, 4, 5], 1.0, "01001"),
        (sampling.min_p_mask, [INF, 2, 3, 4, 5], 0.0, "11111"),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_ties_and_extremes(mask, logits, setting, expected, dtype, device):
    found = kept(mask(torch.tensor(logits, dtype=dtype, device=device), setting))
    assert "".join(str(int(one)) for one in found) == expected


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"top_p": 1.5}, ValueError),
        ({"min_p": NAN}, ValueError),
        ({"temperature": -1}, ValueError),
        ({"top_k": 2.0}, TypeError),
        ({"top_k": torch.ones(3, dtype=torch.int32)}, ValueError),
    ],
    ids=str,
)
def test_a_bad_setting_is_named(settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        sampling.sample_from_logits(torch.zeros(2, 5), **settings)
