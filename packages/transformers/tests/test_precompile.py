"""``tileops precompile --model``."""

import os
import random
import subprocess
import sys

import pytest
import torch

from tileops.cli import main
from tileops.core import Program, stated_facts
from tileops.core.device import facts_of
from tileops.core.program import programs_for
from tileops.transformers import generate, patch, precompile, quantize_fp8
from tileops.transformers.engine import loop, warmup
from tileops.transformers.engine.graphs import Workspace
from tileops.transformers.engine.sampler import Sampler
from tileops.transformers.models import decoder_of

WIDE = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 32, "vocab_size": 32000}
SERVE = """
import sys, torch
from transformers import AutoModelForCausalLM
from tileops.core import compile_count, toolchain
from tileops.records import capture
from tileops.transformers import generate

capture.report_to_the_test()
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16).cuda()
for lengths in [1], [700, 3], [9000, 40, 130]:
    assert len(generate(model, [[7] * n for n in lengths], max_new_tokens=5, top_k=9)[-1]) == 5
assert not (toolchain.has_nvcc() or compile_count() or "tilelang" in sys.modules)
"""


MLA = {
    "num_key_value_heads": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "max_position_embeddings": 2**16,
}


@pytest.mark.parametrize(
    ("kind", "fp8"),
    [
        *[("qwen2", False), ("qwen3", True), ("qwen3_moe", False), ("deepseek_v3", False)],
        ("deepseek_v32", False),
        pytest.param("glm_moe_dsa", True, marks=pytest.mark.nightly),
        *[pytest.param(kind, False, marks=pytest.mark.nightly) for kind in ("qwen3_5_text", "falcon_h1")],
    ],
)
def test_no_call_of_generate_needs_another_kernel(tiny, tmp_path, kind, fp8):
    model = tiny(kind, "meta", **WIDE, **MLA if kind.startswith(("deepseek", "glm")) else {})
    model.config.save_pretrained(tmp_path)
    with programs_for(stated_facts(90)) as ahead:
        precompile.dry_run(str(tmp_path), max_batch=24, dtype=None, fp8=fp8)
    rng = random.Random(0)
    with programs_for(stated_facts(90)) as needed:
        if fp8:
            quantize_fp8(model)
        for _ in range(20):
            longest = rng.choice([1, 9, 300, 3000, 20000])
            prompts = [[0] * rng.randint(1, longest) for _ in range(rng.choice([1, 2, rng.randint(1, 24)]))]
            generate(
                model,
                prompts,
                max_new_tokens=[rng.choice([2, 4, 30000]) for _ in prompts],
                stop_tokens=[0],  # A dry run's tokens are all 0.
                logprobs=rng.random() < 0.5,
                presence_penalty=rng.choice([0, 1]),
                max_batch=rng.choice([3, 256]),
            )
    assert len(needed) >= 12
    assert set(needed) <= set(ahead)


@pytest.mark.parametrize("lengths", [range(1, 65), range(513, 1025, 13)], ids=str)
@pytest.mark.parametrize("kind", ["qwen3", pytest.param("deepseek_v32", marks=pytest.mark.nightly)])
def test_one_prompt_builds_what_its_whole_bucket_needs(tiny, kind, lengths, monkeypatch):
    model, built = tiny(kind, "meta", **WIDE, **{} if kind == "qwen3" else MLA), set()
    decoder = decoder_of(model)
    layout = loop.layout_for(decoder, 9, 1)
    sampler = Sampler.create(Workspace(model.device), decoder, layout, logprobs=False, penalties=False)
    monkeypatch.setattr(warmup, "_built", {})
    monkeypatch.setattr(Program, "build", lambda program, facts: built.add(program))
    warmup.DryRun(decoder, layout, sampler).build(stated_facts(90), lengths[3], 1)
    with programs_for(stated_facts(90)) as needed:
        for length in lengths:
            generate(model, [[0] * length], max_new_tokens=8 * length, stop_tokens=[0])
    assert len(needed) >= 6
    assert set(needed) <= built


def test_a_dry_run_has_no_more_layers_than_the_model(tiny, tmp_path):
    """Each of Gemma 4's layers takes its own part of a tensor."""
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "vocab_size_per_layer_input": 512}
    tiny("gemma4_text", "meta", **kinds, max_position_embeddings=64).config.save_pretrained(tmp_path)
    with programs_for(stated_facts(90)) as programs:
        precompile.dry_run(str(tmp_path), max_batch=1, dtype=None, fp8=False)
    assert len(programs) >= 12


def test_the_command_takes_a_config_file_or_says_what_is_wrong(tiny, tmp_path, capsys):
    tiny().config.save_pretrained(tmp_path)
    flags = ["precompile", "--check", "--max-batch=1", f"--cache-dir={tmp_path}/kernels", "--model"]
    assert main([*flags, f"{tmp_path}/config.json"]) == 1
    assert "forward_wgmma(" in capsys.readouterr().out
    assert main([*flags, "absent.json"]) == 2
    assert "no folder or file" in capsys.readouterr().err
    (tmp_path / "bad.json").write_text('{"model_type": "llama", "hidden_size": "x"}')
    assert main([*flags, f"{tmp_path}/bad.json"]) == 2
    assert "hidden_size" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["qwen3_moe", pytest.param("qwen3_5_text", marks=pytest.mark.nightly)])
def test_a_training_step_has_the_kernels_of_its_gradients(tiny, tmp_path, capsys, kind):
    tiny(kind, "meta").config.save_pretrained(tmp_path)
    flags = ["precompile", "--check", f"--cache-dir={tmp_path}/kernels", f"--model={tmp_path}"]
    assert main([*flags, "--train=2x24"]) == 1
    missing = capsys.readouterr().out
    assert all(name in missing for name in ("backward", "rescale"))
    for wrong in ["--train=2"], ["--train=0x8"], ["--train=2x8", "--fp8"]:
        with pytest.raises(SystemExit):
            main([*flags, *wrong])
        assert "--train" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_text"])
def test_no_training_step_needs_another_kernel(tiny, tmp_path, kind, monkeypatch):
    model, ids = tiny(kind, "cuda").train(), torch.randint(512, (2, 24), device="cuda")
    model.config.save_pretrained(tmp_path)
    with programs_for(facts_of(model.device)) as ahead:
        precompile.dry_run(str(tmp_path), max_batch=1, dtype=None, fp8=False, train=[(2, 24)])
    patch(model)
    needed, on = set(), Program.on
    monkeypatch.setattr(Program, "on", lambda self, tensor: needed.add(self) or on(self, tensor))
    positions = torch.arange(24, device="cuda")[None]
    for named in (
        {"skip_logits": True},
        {"attention_mask": (positions < 20).expand(2, -1)},
        {"position_ids": positions % 9},
    ):
        model(ids, labels=ids, use_cache=False, **named).loss.backward()
    assert len(needed) >= 12
    assert needed <= set(ahead)


@pytest.mark.gpu
@pytest.mark.full
def test_a_folder_made_without_a_gpu_serves_without_nvcc(tiny, tmp_path):
    tiny().save_pretrained(tmp_path / "model")
    gpu, folder = torch.cuda.get_device_properties(), tmp_path / "kernels"
    flags = f"--max-batch=3 --arch={gpu.major}{gpu.minor} --sms={gpu.multi_processor_count}".split()

    def python(*arguments, **variables):
        variables = {**os.environ, "TILEOPS_CACHE_DIR": str(folder), **variables}
        subprocess.run([sys.executable, *arguments], env=variables, check=True)

    python("-m", "tileops.cli", "precompile", "--model", tmp_path / "model", *flags, CUDA_VISIBLE_DEVICES="")
    before = sorted(folder.rglob("*"))
    python("-c", SERVE, tmp_path / "model", CUDA_HOME=str(tmp_path), TILEOPS_NO_COMPILE="1")
    assert sorted(folder.rglob("*")) == before
