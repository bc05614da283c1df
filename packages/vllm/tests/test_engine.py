"""vLLM's engine with the plugin, against transformers in float32."""

import pytest
import torch

EXACT = 1e-4
FUSED = (
    "gemma2",
    "gemma3_text",
    "glm4_moe",
    "gpt_oss",
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
)


@pytest.fixture(params=["fused", "unfused"])
def form(request, vllm, monkeypatch):
    """What the log says of two layers, when they are fused and when only their parts are ours."""
    if request.param == "fused":
        return "runs 2 fused decoder layers, 1 linear layer."
    monkeypatch.setattr("tileops.vllm.binding.ARCHITECTURES", ())
    return "runs 2 attention layers, 9 linear layers."


@pytest.fixture
def steps(vllm, monkeypatch):
    """For each call of attention, the queries and the keys of each sequence."""
    from tileops.vllm.attention import Settings

    seen, attend = [], Settings.attend

    def noting(self, query, pages, step, output):
        seen.append(list(zip(step.query_start_loc.diff().tolist(), step.seq_lens.tolist(), strict=True)))
        attend(self, query, pages, step, output)

    monkeypatch.setattr(Settings, "attend", noting)
    return seen


def counter(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


def test_every_fused_architecture_is_tested(vllm):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as names

    from tileops.vllm.binding import ARCHITECTURES

    assert tuple(names[kind] for kind in FUSED) == ARCHITECTURES


@pytest.mark.parametrize("kind", FUSED)
def test_fused_layers(kind, tiny, engine, prompts, complete, error, log):
    model = tiny(kind)
    with engine(model.folder) as llm:
        outputs = complete(llm, prompts(70, 1, 9))
    assert log == ["tileops runs 2 fused decoder layers, 1 linear layer. TILEOPS_VLLM=0 turns it off."]
    assert error(outputs, model) < EXACT


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma2", {}),
        ("phi3", {"sliding_window": 20, "head_dim": 32}),
        ("gpt2", {"sizes": {"vocab_size": 256, "n_embd": 64, "n_layer": 2, "n_head": 2}}),
    ],
)
def test_other_models(kind, changes, tiny, engine, prompts, complete, error, log, monkeypatch):
    monkeypatch.setattr("tileops.vllm.binding.ARCHITECTURES", ())
    model = tiny(kind, **changes)
    with engine(model.folder) as llm:
        outputs = complete(llm, prompts(70, 1, 9))
    assert "runs 2 attention layers, 9 linear layers. No layer is fused" in log[0]
    assert error(outputs, model) < EXACT


def test_chunked_prefill_and_prefix_caching(form, tiny, engine, prompts, complete, error, log, steps):
    model = tiny()
    short, long, tail = prompts(3, 90, 7)
    with engine(model.folder) as llm:
        first = complete(llm, [short, long])
        second = complete(llm, [long[:70] + tail])
    assert form in log[0]
    assert any({queries == 1 for queries, keys in step if keys > queries} == {True, False} for step in steps)
    assert second[0].num_cached_tokens == 64
    assert error(first + second, model) < EXACT


def test_preemption(form, tiny, engine, prompts, complete, error):
    model = tiny()
    with engine(model.folder, num_gpu_blocks_override=6, max_model_len=64) as llm:
        outputs = complete(llm, prompts(30, 29), tokens=12)
        assert counter(llm, "num_preemptions") > 0
    assert error(outputs, model) < EXACT


def test_speculative_decoding(form, tiny, engine, prompts, complete, error, steps):
    """The drafter is the model itself, less accurate, so that some drafts are accepted and some are not."""
    model, drafter = tiny(), tiny()
    drafter.model.layers[1].mlp.down_proj.weight.data *= 0.5
    drafter.save_pretrained(drafter.folder)
    drafts = {"method": "draft_model", "model": str(drafter.folder), "num_speculative_tokens": 3}
    with engine(model.folder, speculative_config=drafts) as llm:
        outputs = complete(llm, prompts(40, 5), tokens=10)
        accepted = counter(llm, "spec_decode_num_accepted_tokens")
        assert 0 < accepted < counter(llm, "spec_decode_num_draft_tokens")
    assert any([queries for queries, _ in step] == [4, 4] for step in steps)
    assert error(outputs, model) < EXACT


@pytest.mark.parametrize(
    "drafts", [None, {"method": "ngram", "num_speculative_tokens": 3}], ids=["plain", "ngram"]
)
def test_latent_attention(drafts, tiny, engine, prompts, complete, error, log):
    model = tiny("deepseek_v3")
    every_token = list(range(256))  # So that the n-gram drafter always finds one.
    speculative = drafts and drafts | {"prompt_lookup_min": 1, "prompt_lookup_max": 1}
    settings = {"speculative_config": speculative, "max_model_len": 512, "max_num_batched_tokens": 128}
    with engine(model.folder, **settings) as llm:
        outputs = complete(llm, [*prompts(1, 9), every_token])
        assert not drafts or counter(llm, "spec_decode_num_draft_tokens") > 0
    assert "runs 2 MLA layers" in log[0]
    assert error(outputs, model) < EXACT


@pytest.mark.parametrize("kind", ["qwen3", "llama"])
def test_eagle3_gets_the_hidden_states(kind, tiny, engine, prompts, complete, error, log):
    model, drafter = tiny(kind, num_hidden_layers=4), tiny("llama", num_hidden_layers=1)
    layers = [1, 2, 3]
    drafter.config.update({"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 256})
    drafter.config.eagle_aux_hidden_state_layer_ids = layers
    drafter.config.save_pretrained(drafter.folder)
    drafts = {"method": "eagle3", "model": str(drafter.folder), "num_speculative_tokens": 2}
    seen, (prompt,) = [], prompts(20)
    with engine(
        model.folder, speculative_config=drafts | {"draft_load_config": {"load_format": "dummy"}}
    ) as llm:
        llm.apply_model(lambda served: served.register_forward_hook(lambda *given: seen.append(given[-1][1])))
        outputs = complete(llm, [prompt])
    assert "4 fused decoder layers" in log[0]
    assert "runs 1 attention layer" in log[1]
    expected = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(seen[0], [expected[layer][0] for layer in layers], atol=EXACT, rtol=0)
    assert error(outputs, model) < EXACT


def test_real_weights(smollm, engine, complete, error, log):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smollm.folder)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    with engine(smollm.folder, kv_cache_memory_bytes=2**24, max_num_seqs=1) as llm:
        outputs = complete(llm, [prompt], tokens=7)
    assert "30 fused decoder layers" in log[0]
    assert "Paris" in tokenizer.decode(outputs[0].outputs[0].token_ids)
    assert error(outputs, smollm) < 10 * EXACT


def test_bfloat16(form, tiny, engine, prompts, complete, error):
    model = tiny()
    with engine(model.folder, dtype="bfloat16") as llm:
        outputs = complete(llm, prompts(70, 1, 9))
    assert error(outputs, model) < 2 * error(outputs, model, of=tiny().bfloat16())


@pytest.mark.parametrize("kind", ["qwen3", "llama", "gpt_oss", "glm4_moe", "qwen2_moe"])
def test_tensor_parallelism(kind, tiny, engine, prompts, complete, error):
    """Each rank is a process. With one KV head, they both have it."""
    model = tiny(kind, num_key_value_heads=1 if kind == "qwen3" else 2)
    with engine(model.folder, tensor_parallel_size=2) as llm:
        outputs = complete(llm, prompts(40, 3))
        assert llm.collective_rpc("count_fused_layers") == [2, 2]
    assert error(outputs, model) < EXACT


@pytest.mark.parametrize("kind", ["qwen3", "llama"])
def test_pipeline_parallelism(kind, tiny, engine, prompts, complete, error):
    model = tiny(kind, num_hidden_layers=4)
    with engine(model.folder, pipeline_parallel_size=2) as llm:
        outputs = complete(llm, prompts(40, 3))
        assert llm.collective_rpc("count_fused_layers") == [2, 2]
    assert error(outputs, model) < EXACT
