"""Real weights, fetched from the hub, all under the Apache 2.0 licence.

SmolLM2 is by Hugging Face, the BERT all-MiniLM-L6-v2 by Sentence Transformers, and Whisper by OpenAI.
"""

from unittest import mock

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from transformers import AutoFeatureExtractor, AutoModel, AutoModelForCausalLM, AutoTokenizer

from tileops import cli
from tileops.core import Op
from tileops.transformers import generate, patch

pytestmark = pytest.mark.full
QUESTIONS = [
    "What is the capital of France?",
    "Count from one to ten, in words.",
    "Write a Python function that adds two numbers.",
]


def fetched(name):
    try:
        return snapshot_download(
            name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*"
        )
    except OSError as error:
        pytest.skip(f"the model cannot be fetched from {constants.ENDPOINT}: {error}")


@pytest.fixture(scope="module")
def folder():
    return fetched("HuggingFaceTB/SmolLM2-135M-Instruct")


@torch.no_grad()
def assert_as_near_to_float32_as_unpatched(folder, device, states_of, norm="LayerNormFwdOp"):
    truth = states_of(AutoModel.from_pretrained(folder, dtype=torch.float32).to(device))
    model = AutoModel.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    unpatched = (states_of(model) - truth).norm()
    assert unpatched < 0.1 * truth.norm()
    patch(model)
    with mock.patch.object(Op, "__call__", autospec=True, side_effect=Op.__call__) as called:
        assert (states_of(model) - truth).norm() < 1.5 * unpatched
    assert {call.args[0].spec.name for call in called.call_args_list} >= {"GQADenseFwdOp", norm}


def test_smollm2_encodes_a_text_as_before(folder, device):
    ids = AutoTokenizer.from_pretrained(folder)(" ".join(QUESTIONS), return_tensors="pt").input_ids
    assert_as_near_to_float32_as_unpatched(
        folder, device, lambda model: model(ids.to(device)).last_hidden_state, "RMSNormFwdOp"
    )


def test_bert_encodes_a_padded_batch_as_before(device):
    folder = fetched("sentence-transformers/all-MiniLM-L6-v2")
    inputs = AutoTokenizer.from_pretrained(folder)(QUESTIONS, padding=True, return_tensors="pt").to(device)
    assert_as_near_to_float32_as_unpatched(
        folder, device, lambda model: model(**inputs).last_hidden_state[inputs.attention_mask.bool()]
    )


@pytest.mark.nightly
def test_whisper_decodes_as_before(device):
    folder = fetched("openai/whisper-tiny")
    sweep = torch.sin(3000 * torch.linspace(0, 3, 48_000) ** 2).numpy()
    features = AutoFeatureExtractor.from_pretrained(folder)(sweep, sampling_rate=16_000, return_tensors="pt")
    ids = AutoTokenizer.from_pretrained(folder)(QUESTIONS[:1], return_tensors="pt").input_ids
    audio, ids = features.input_features.to(device), ids.to(device)
    assert_as_near_to_float32_as_unpatched(
        folder, device, lambda model: model(audio.to(model.dtype), decoder_input_ids=ids).last_hidden_state
    )


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.float16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_the_greedy_text_is_the_unpatched_models(folder, device, dtype):
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    ).to(device)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)

    def text(tokens):
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    def own():
        return text(
            model.generate(**inputs, max_new_tokens=24, do_sample=False)[:, inputs.input_ids.shape[1] :]
        )

    expected = own()
    assert "Paris" in expected[0]
    assert text(generate(model, **inputs, max_new_tokens=24)) == expected
    patch(model)
    assert own() == expected


@pytest.mark.parametrize("flags", [[], ["--fp8"]], ids=str)
def test_the_command_answers(folder, capsys, flags):
    assert cli.main(["generate", folder, QUESTIONS[0], "--max-new-tokens", "12", *flags]) == 0
    assert capsys.readouterr().out.strip().startswith("The capital of France is Paris.")


def test_the_command_refuses_another_architecture_before_it_needs_weights(tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert cli.main(["generate", str(tmp_path), "Hello"]) == 2
    assert "model_type must be one of" in capsys.readouterr().err
    assert cli.main(["generate", str(tmp_path / "absent"), "Hello"]) == 2
    assert "no folder" in capsys.readouterr().err
