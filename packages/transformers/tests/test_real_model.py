"""Real weights, fetched from the hub, all under the Apache 2.0 licence.

SmolLM2 is by Hugging Face, the BERT all-MiniLM-L6-v2 by Sentence Transformers, and Whisper by OpenAI.
The text for training is Python's language reference, as the standard library has it.
"""

from pydoc_data.topics import topics
from unittest import mock

import peft
import pytest
import torch
from huggingface_hub import constants, snapshot_download
from transformers import (
    AutoFeatureExtractor,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
)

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
    assert {call.args[0].spec.name for call in called.call_args_list} >= {"GQADenseLseFwdOp", norm}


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


def rows_of_text(folder, tokens):
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder)("\n".join(topics.values())).input_ids)
    return ids[: len(ids) // tokens * tokens].view(-1, tokens)


@pytest.mark.nightly
def test_gradients_are_as_near_to_float32_as_unpatched(folder, device):
    ids = rows_of_text(folder, 64)[:2].to(device)

    def gradients(dtype, prepare=lambda model: None):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device).train()
        prepare(model)
        model(ids, labels=ids, **{"skip_logits": True} if prepare is patch else {}).loss.backward()
        return torch.cat([weight.grad.float().flatten() for weight in model.parameters()])

    truth = gradients(torch.float32)
    assert (gradients(torch.bfloat16, patch) - truth).norm() <= (gradients(torch.bfloat16) - truth).norm()


def fine_tuned(model, rows, folder, *, lora, patched, steps, rate=1e-3, seed=0):
    """Return the loss on a tenth of the rows, after `Trainer` has had the others."""
    torch.manual_seed(seed)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    if patched:
        patch(model)

    def collate(batch):
        ids = torch.stack(batch)
        return {"input_ids": ids, "labels": ids} | ({"skip_logits": True} if patched else {})

    settings = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=rate,
        bf16=True,
        use_cpu=model.device.type == "cpu",
        seed=seed,
        save_strategy="no",
        remove_unused_columns=False,
        label_names=["labels"],
        prediction_loss_only=True,
        disable_tqdm=True,
    )
    trainer = Trainer(model, settings, collate, [row for at, row in enumerate(rows) if at % 10])
    trainer.train()
    return trainer.evaluate(list(rows[::10]))["eval_loss"]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])
def test_trainer_takes_the_same_steps(folder, tiny, tmp_path, lora):
    rows = rows_of_text(folder, 32)[:20] % 512
    first, unpatched, patched = (
        fine_tuned(tiny(dtype=torch.float32), rows, tmp_path, lora=lora, patched=patched, steps=steps)
        for patched, steps in ((False, 1), (False, 5), (True, 5))
    )
    assert abs(patched - unpatched) < 0.05 * (first - unpatched)


@pytest.mark.gpu
@pytest.mark.nightly
@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])
def test_fine_tuning_ends_within_the_spread_of_seeds(folder, tmp_path, lora):
    rows = rows_of_text(folder, 128)

    def loss(steps=200, **settings):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).cuda()
        return fine_tuned(
            model, rows, tmp_path, lora=lora, steps=steps, rate=1e-3 if lora else 1e-4, **settings
        )

    unpatched = [loss(patched=False, seed=seed) for seed in range(3)]
    assert max(unpatched) < 0.9 * loss(1, patched=False)
    assert abs(loss(patched=True) - unpatched[0]) <= max(unpatched) - min(unpatched)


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
