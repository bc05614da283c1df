"""Settings by prompt, penalties, and generation configs."""

import warnings

import pytest
import torch
from transformers import GenerationConfig

from tileops.transformers import generate


@pytest.fixture
def model(tiny):
    return tiny("llama", dtype=torch.float32)


def theirs(model, prompt, **options):
    return model.generate(torch.tensor([prompt]), pad_token_id=0, **options)[0, len(prompt) :].tolist()


def seeded(model, given, **options):
    return generate(model, given, generator=torch.Generator().manual_seed(0), **options)


def test_each_prompt_has_its_own_settings(model, prompts):
    given = prompts(5, 9, 7, 4)
    each = {
        "max_new_tokens": [6, 0, 9, 12],
        "temperature": [None, 1, 0.5, 0],
        "top_k": [0, 3, 40, 0],
        "top_p": [1, 1, 0.9, 1],
        "min_p": [0, 0, 0.01, 0],
        "repetition_penalty": [1, 1, 1, 3],
        "presence_penalty": [0, 0, 1, 0],
        "stop_tokens": [generate(model, given[:1], max_new_tokens=1)[0], [], [], []],
    }
    together = seeded(model, given, **each)
    assert list(map(len, together)) == [1, 0, 9, 12]
    for at in 2, 3:
        assert seeded(model, given, **{name: values[at] for name, values in each.items()})[at] == together[at]


def test_the_repetition_penalty_is_that_of_transformers(model, prompts):
    given, options = prompts(200, 9), {"max_new_tokens": 12, "repetition_penalty": 1.5}
    expected = [theirs(model, prompt, **options) for prompt in given]
    assert generate(model, given, **options) == expected != generate(model, given, max_new_tokens=12)


def test_a_presence_penalty_spares_the_prompt(model, prompts):
    given = [list(range(512))]
    (plain,), (new,) = (generate(model, given, max_new_tokens=30, presence_penalty=p) for p in (0, 99))
    assert new[0] == plain[0]
    assert len(set(plain)) < len(set(new)) == 30


def test_logprobs_are_those_before_any_setting(model, prompts):
    (prompt,) = prompts(9)
    options = {"max_new_tokens": 8, "temperature": 3, "top_k": 9, "repetition_penalty": 2, "logprobs": True}
    (new,), (logprobs,) = seeded(model, [prompt], **options)
    truth = model(torch.tensor([prompt + new])).logits[0, 8:-1].log_softmax(-1)[range(8), new]
    assert logprobs == pytest.approx(truth.tolist(), abs=1e-4)


def test_a_generation_config_gives_what_is_not_passed(model, prompts):
    given = prompts(5, 9)
    model.generation_config.repetition_penalty = 1.5
    greedy = GenerationConfig(max_length=12)
    assert generate(model, given, generation_config=greedy) == [
        theirs(model, prompt, generation_config=greedy) for prompt in given
    ]
    config = GenerationConfig(do_sample=True, temperature=4.0, top_p=0.9, max_new_tokens=9)
    same = {"temperature": 4.0, "top_p": 0.9, "max_new_tokens": 9, "repetition_penalty": 1.5}
    assert seeded(model, given, generation_config=config) == seeded(model, given, **same, top_k=50)
    assert seeded(model, given, generation_config=config, top_k=0) == seeded(model, given, **same)
    with pytest.raises(ValueError, match="num_beams"):
        generate(model, given, generation_config=GenerationConfig(num_beams=2))


def test_settings_of_the_model_that_are_not_applied_get_one_warning(model):
    expected = generate(model, [[1]], max_new_tokens=4)
    model.generation_config.update(do_sample=True, temperature=0.6, top_p=0.9)
    with warnings.catch_warnings(record=True, action="always") as caught:
        generate(model, [[1]], max_new_tokens=4, temperature=0)
        generate(model, [[1]], max_new_tokens=4, generation_config=model.generation_config)
        assert not caught
        model.generation_config.update(no_repeat_ngram_size=2)
        for _ in range(2):
            assert generate(model, [[1]], max_new_tokens=4) == expected
    (warning,) = caught
    assert "no_repeat_ngram_size, temperature, top_k, top_p of" in str(warning.message)
    assert warning.filename == __file__
