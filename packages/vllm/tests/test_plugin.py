"""The entry point, the switch, and what stays vLLM's own."""

import subprocess
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest
import torch

from tileops.core import is_batch_invariant, set_batch_invariant, stated_facts
from tileops.vllm import plugin, register


def test_vllm_finds_it():
    assert entry_points(group="vllm.general_plugins")["tileops"].load() is register


def test_the_entry_point_imports_neither_torch_nor_vllm():
    script = "import sys, tileops.vllm; assert not {'torch', 'vllm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def untouchable(monkeypatch):
    """Makes it an error to import the part of vLLM that the plugin changes."""
    monkeypatch.setitem(sys.modules, "vllm.model_executor.model_loader.base_loader", None)
    monkeypatch.setattr(plugin, "version", lambda name: plugin.TESTED_VERSIONS[-1] + "+cu130")
    monkeypatch.delenv(plugin.SWITCH, raising=False)
    with pytest.raises(ImportError):
        register()


@pytest.mark.parametrize("value", ["0", "off", "False"])
def test_the_switch(value, untouchable, monkeypatch, log):
    monkeypatch.setenv("TILEOPS_VLLM", value)
    register()
    assert log == []


def test_a_misspelt_switch(untouchable, monkeypatch):
    monkeypatch.setenv("TILEOPS_VLLM", "of")
    with pytest.raises(ValueError, match="TILEOPS_VLLM must be 0 or 1, got 'of'"):
        register()


def test_an_untested_version(untouchable, monkeypatch, log):
    monkeypatch.setattr(plugin, "version", lambda name: "0.36.1rc1")
    register()
    assert log == ["tileops is off: it is tested with vLLM 0.36.0, and this is 0.36.1rc1."]


def test_registering_twice(vllm):
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    register()
    first = BaseModelLoader.load_model
    register()
    assert BaseModelLoader.load_model is first
    assert not hasattr(first.__wrapped__, "is_from_tileops")


def classes_of_ours(model):
    parts = [(one, getattr(one, "quant_method", None), getattr(one, "impl", None)) for one in model.modules()]
    return {
        type(one).__name__ for three in parts for one in three if type(one).__module__.startswith("tileops")
    }


def without_a_compiler(facts):
    raise RuntimeError("compiling a kernel needs nvcc")


@pytest.mark.parametrize(
    ("arch", "compiling", "reason"),
    [
        (80, None, "it needs a Hopper GPU (sm_90), and this is sm_80"),
        (90, without_a_compiler, "its kernels do not compile: compiling a kernel needs nvcc"),
    ],
    ids=["ampere", "no compiler"],
)
def test_stock_behaviour(arch, compiling, reason, tiny, engine, log, monkeypatch):
    monkeypatch.setattr("tileops.vllm.support.gpu", lambda: stated_facts(arch))
    with engine(tiny().folder, compiling) as llm:
        assert llm.apply_model(classes_of_ours) == [set()]
    assert log == [f"tileops is off: {reason}."]


@pytest.mark.parametrize(
    ("outer", "text", "is_stock"),
    [
        ("DeepseekV4ForCausalLM", None, True),
        ("PixtralForConditionalGeneration", ["MistralLarge4ForCausalLM"], True),
        ("PixtralForConditionalGeneration", ["MistralForCausalLM"], False),
        ("Qwen3_5ForConditionalGeneration", None, False),
        ("NemotronHForCausalLM", None, False),
        ("KimiLinearForCausalLM", None, False),
        ("KimiK3ForConditionalGeneration", ["KimiLinearForCausalLM"], True),
        ("UnknownForCausalLM", None, False),
    ],
)
def test_models_with_kernels_of_their_own(outer, text, is_stock, vllm):
    from tileops.vllm import support

    text_config = SimpleNamespace(architectures=text)
    model = SimpleNamespace(architectures=[outer], hf_text_config=text_config, registry=vllm.ModelRegistry)
    assert support._is_specialized(model) == is_stock


def test_alibi_keeps_its_backend(tiny, engine, prompts, complete, error, log):
    model = tiny("bloom", sizes={"vocab_size": 256, "hidden_size": 64, "n_layer": 2, "n_head": 2})
    with engine(model.folder) as llm:
        outputs = complete(llm, prompts(9), tokens=2)
    assert log == [
        "tileops runs 9 linear layers. No layer is fused: BloomForCausalLM has no fused layers. "
        "vLLM keeps 2 attention layers (it has ALiBi). TILEOPS_VLLM=0 turns it off."
    ]
    assert error(outputs, model) < 1e-4


def test_a_chosen_backend_stays(tiny, engine, log):
    with engine(tiny().folder, attention_backend="TRITON_ATTN") as llm:
        assert llm.apply_model(classes_of_ours) == [{"TileopsLinearMethod", "TileopsHeadMethod"}]
    assert "vLLM keeps 2 attention layers (another attention backend is chosen)" in log[0]


def test_vllms_batch_invariant_mode_is_ours_too(tiny, engine, prompts, complete, error, log, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    # It would replace torch's own GEMMs for the rest of this process.
    monkeypatch.setattr("vllm.model_executor.determinism.batch_invariant.init_batch_invariance", lambda: None)
    model = tiny()
    try:
        with engine(model.folder) as llm:
            assert is_batch_invariant()
            outputs = complete(llm, prompts(40, 1))
    finally:
        set_batch_invariant(False)
    assert "runs 2 fused decoder layers, 1 linear layer." in log[0]
    assert error(outputs, model) < 1e-4


def test_lora(tiny, engine, prompts, complete, error, log, tmp_path):
    import peft
    from vllm.lora.request import LoRARequest

    model = tiny()
    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=8, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny(), adapter)
    adapted.save_pretrained(tmp_path)
    with engine(model.folder, enable_lora=True, max_lora_rank=8) as llm:
        outputs = complete(llm, prompts(20), lora_request=LoRARequest("adapter", 1, str(tmp_path)))
    assert "runs 2 attention layers, 9 linear layers. No layer is fused: LoRA is on." in log[0]
    assert error(outputs, adapted) < 1e-4
    assert error(outputs, model) > 0.1


def test_new_weights_reach_fused_layers(tiny, engine, prompts, complete, error):
    before, after = tiny("qwen3_moe"), tiny("qwen3_moe", seed=1)
    with engine(before.folder) as llm:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(after.folder)})
        outputs = complete(llm, prompts(20))
    assert error(outputs, after) < 1e-4
