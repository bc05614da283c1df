"""The decode loop on tiny models, against one pass of transformers in float32 over what it wrote."""

import pytest
import torch

from tileops.transformers import generate, patch
from tileops.transformers.engine import scheduler


def logits_along(truth, prompt, new):
    return truth(torch.tensor([prompt + new], device=truth.device)).logits[0, len(prompt) - 1 : -1].cpu()


def assert_greedy(truth, given, results):
    """Rounding may decide between two tokens that are nearly level, and no others."""
    for prompt, new in zip(given, results, strict=True):
        logits = logits_along(truth, prompt, new)
        assert (logits.amax(-1) - logits[range(len(new)), new]).max() < 0.1


def test_unequal_prompts_across_pages_and_chunks(tiny, prompts, kind, device, monkeypatch):
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 128)
    given = prompts(1, 124, 3, 150, 40)
    results = generate(tiny(kind, device), given, max_new_tokens=9)
    assert list(map(len, results)) == [9] * 5
    assert_greedy(tiny(kind, device, torch.float32), given, results)


def test_biases_and_a_patched_model(tiny, prompts):
    given, options = prompts(5, 9), {"attention_bias": True, "mlp_bias": True}
    model = tiny("llama", **options)
    patch(model)
    assert_greedy(
        tiny("llama", dtype=torch.float32, **options), given, generate(model, given, max_new_tokens=5)
    )


def test_padding_is_left_out_on_either_side(tiny, prompts):
    model, (long, short) = tiny(), prompts(6, 4)
    expected = generate(model, [long, short, short], max_new_tokens=3)
    ids = torch.tensor([long, [9, 9, *short], [*short, 9, 9]])
    mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
    assert generate(model, ids, mask, max_new_tokens=3) == expected


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


def test_each_sequence_stops_by_itself_and_is_streamed(tiny, prompts, device):
    model, given, streamer = tiny("qwen3", device), prompts(1, 124, 3, 150, 40), Recorder()
    whole = generate(model, given, max_new_tokens=9)
    stops = [new[at] for at, new in enumerate(whole)]
    expected = [new[: 1 + min(new.index(stop) for stop in stops if stop in new)] for new in whole]
    model.generation_config.eos_token_id = stops
    assert generate(model, given, max_new_tokens=9, streamer=streamer) == expected
    steps = [[new[min(at, len(new) - 1)] for new in expected] for at in range(max(map(len, expected)))]
    assert streamer.calls == [[[0] * (150 - len(prompt)) + prompt for prompt in given], *steps, "end"]
    for count in (0, 1, 2, 3):
        assert generate(model, given, max_new_tokens=count, stop_tokens=()) == [new[:count] for new in whole]


def test_sampling_follows_its_seed_and_its_filter(tiny, prompts, device):
    model, given = tiny("qwen3", device), prompts(8) * 5

    def sampled(seed):
        return generate(
            model, given, max_new_tokens=20, top_k=4, generator=torch.Generator().manual_seed(seed)
        )

    results, truth = sampled(1), tiny("qwen3", device, torch.float32)
    assert results == sampled(1) != sampled(2)
    assert len(set(map(tuple, results))) == 5
    logits = torch.cat([logits_along(truth, given[0], new) for new in results])
    chosen = logits.gather(1, torch.tensor(results).view(-1, 1))
    assert (chosen > logits.topk(4).values[:, -1:] - 0.1).all()
    assert 10 < (chosen[:, 0] == logits.amax(1)).sum() < 70


def test_each_step_draws_anew(tiny, prompts, device):
    new = generate(tiny("qwen3", device), prompts(8) * 5, max_new_tokens=20, temperature=1e6)
    assert min(len(set(one)) for one in new) > 14


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"input_ids": [1, 2]}, TypeError),
        ({"input_ids": "text"}, TypeError),
        ({"input_ids": torch.ones(1, 2)}, TypeError),
        ({"input_ids": [[1], []]}, ValueError),
        ({"input_ids": [[512]]}, ValueError),
        ({"attention_mask": torch.ones(1, 3)}, ValueError),
        ({"attention_mask": 3}, ValueError),
        ({"generator": 3}, TypeError),
        ({"max_new_tokens": -1}, ValueError),
        ({"top_p": 2}, ValueError),
        ({"top_k": 0.5}, TypeError),
        ({"stop_tokens": "."}, TypeError),
        ({"temperature": [1, 2]}, ValueError),
        ({"temperature": float("nan")}, ValueError),
        ({"max_new_tokens": [None]}, TypeError),
        ({"repetition_penalty": 0}, ValueError),
        ({"presence_penalty": float("inf")}, ValueError),
        ({"generation_config": {}}, TypeError),
        ({"logprobs": 5}, TypeError),
        ({"max_batch": 0}, ValueError),
    ],
    ids=str,
)
def test_bad_input_is_named(tiny, changes, error):
    with pytest.raises(error, match=next(iter(changes))):
        generate(tiny(), **{"input_ids": [[1, 2]], **changes})


def test_what_the_loop_would_compute_differently_is_refused(tiny):
    model = tiny()
    model(torch.tensor([[1]]), output_hidden_states=True)
    assert generate(model, [[1]], max_new_tokens=1)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, inputs, output: -output)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj"):
        generate(model, [[1]])
    model = tiny()
    model.model.layers[1].mlp.act_fn = torch.nn.ReLU()
    with pytest.raises(ValueError, match=r"SiLU in model\.layers\.1"):
        generate(model, [[1]])
    model.__class__ = type("Other", (type(model),), {"forward": lambda self: None})
    with pytest.raises(ValueError, match="got a Other"):
        generate(model, [[1]])
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(ValueError, match="up to 16 tokens"):
        generate(tiny(rope_parameters=rope, max_position_embeddings=16), [[1]], max_new_tokens=17)


def test_a_wrapped_forward_or_a_layer_out_of_place_is_refused(tiny):
    model = tiny("qwen2")
    forward, expected = model.forward, generate(model, [[1]], max_new_tokens=2)
    model.forward = torch.compile(forward)
    assert generate(model, [[1]], max_new_tokens=2) == expected
    model.forward = lambda *arguments, **named: forward(*arguments, **named)
    with pytest.raises(ValueError, match="own forward"):
        generate(model, [[1]])
    del model.forward
    model.model.layers = model.model.layers[1:]
    with pytest.raises(ValueError, match=r"full_attention.* in model\.layers\.0"):
        generate(model, [[1]])


def test_dynamic_rope_forgets_an_earlier_long_input(tiny, prompts):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model, given = tiny(rope_parameters=rope, max_position_embeddings=128), prompts(90)
    expected = generate(model, given, max_new_tokens=3, logprobs=True)
    model(torch.tensor(prompts(600)))
    assert generate(model, given, max_new_tokens=3, logprobs=True) == expected


def test_nothing_is_set_aside_for_tokens_that_never_come(tiny):
    model = tiny()
    (first,) = generate(model, [[1]], max_new_tokens=1)
    assert generate(model, [[1]], max_new_tokens=10**12, stop_tokens=first) == [first]
