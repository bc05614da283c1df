"""The penalties, against a loop over each sequence's tokens."""

from collections import Counter

import pytest
import torch

from tileops.sampling import apply_penalties

VOCABULARY = 1031
PROMPTS = [[3, 3, 1030], [], [7, 0]]
GENERATED = [[3, 5, 5, 5], [1030, 1024], []]


def state_on(device):
    counts = torch.zeros(len(PROMPTS), VOCABULARY, dtype=torch.int32)
    in_prompt = torch.zeros(len(PROMPTS), VOCABULARY, dtype=torch.bool)
    for row, (prompt, generated) in enumerate(zip(PROMPTS, GENERATED, strict=True)):
        in_prompt[row, prompt] = True
        for token in generated:
            counts[row, token] += 1
    return counts.to(device), in_prompt.to(device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rows", [None, [2, 0, -1, 0, 3, 1]], ids=["in-order", "picked"])
def test_each_token_gets_its_penalties(device, rows):
    picked = rows or range(len(PROMPTS))
    logits = torch.randn(len(picked), VOCABULARY).bfloat16()
    logits[:, 3] = -2
    logits[:, 5] = 2
    repetition = [1.25 + 0.25 * at for at in range(len(picked))]
    expected = logits.tolist()
    for values, row, factor in zip(expected, picked, repetition, strict=True):
        if 0 <= row < len(PROMPTS):
            for token in {*PROMPTS[row], *GENERATED[row]}:
                values[token] *= factor if values[token] < 0 else 1 / factor
            for token, count in Counter(GENERATED[row]).items():
                values[token] -= 0.5 * count - 0.125
    actual = apply_penalties(
        logits.to(device),
        *state_on(device),
        rows and torch.tensor(rows, device=device),
        repetition_penalty=torch.tensor(repetition, device=device),
        presence_penalty=-0.125,
        frequency_penalty=0.5,
    )
    torch.testing.assert_close(actual.cpu(), torch.tensor(expected))


@pytest.mark.parametrize("setting", [{"repetition_penalty": 0}, {"presence_penalty": float("nan")}], ids=str)
def test_a_penalty_out_of_range_is_refused(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        apply_penalties(torch.zeros(len(PROMPTS), VOCABULARY), *state_on("cpu"), **setting)
