"""Models with recurrent layers, against transformers in float32. See also `test_architectures`."""

import copy
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    CompileConfig,
    DataCollatorWithFlattening,
    DynamicCache,
)
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from tileops.transformers import generate, patch, quantize_fp8, unpatch
from tileops.transformers.engine import loop, runner, scheduler
from tileops.transformers.parts import base, recurrent

IDS = torch.randint(512, (2, 21), generator=torch.Generator().manual_seed(0))
PADDED = (torch.arange(21) >= torch.tensor([[0], [5]])).long()
DOCUMENTS = [9, 2, 10]  # The second is shorter than the convolution.
ONE_OF_EACH_RULE = ["qwen3_5_text", "kimi_linear", "granitemoehybrid", "lfm2"]


def gradients_of(logits, model):
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(logits.device)
    parameters = dict(model.named_parameters())
    found = torch.autograd.grad((logits * weights).sum(), [*parameters.values()], materialize_grads=True)
    return {"logits": logits.detach(), **dict(zip(parameters, found, strict=True))}


def padded(model):
    mask = PADDED.to(model.device)
    logits = model.train()(IDS.to(model.device), attention_mask=mask, use_cache=False).logits
    return gradients_of(logits[mask == 1], model)


@torch.no_grad()
def in_pieces(model):
    ids, mask, cache = IDS.to(model.device), PADDED.to(model.device), DynamicCache(config=model.config)
    logits = [
        model.eval()(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
        for start, end in [(0, 7), (7, 19), (19, 20), (20, 21)]
    ]
    return {"logits": torch.cat(logits, 1)[mask == 1]}


def one_by_one(model):
    rows = IDS.to(model.device)[:, None]
    logits = [model(ids, use_cache=False).logits for row in rows for ids in row.split(DOCUMENTS, 1)]
    return gradients_of(torch.cat(logits, 1).view(*IDS.shape, -1), model)


def by_positions(model):
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None].to(model.device)
    return gradients_of(model(IDS.to(model.device), position_ids=positions).logits, model)


def by_offsets(model):
    documents = [{"input_ids": ids.tolist()} for row in IDS for ids in row.split(DOCUMENTS)]
    batch = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(documents)
    given = {name: one.to(model.device) if torch.is_tensor(one) else one for name, one in batch.items()}
    return gradients_of(model(**given, use_cache=False).logits.view(*IDS.shape, -1), model)


RUNS = [(padded, padded), (in_pieces, in_pieces), (by_positions, one_by_one), (by_offsets, one_by_one)]


def assert_close(found, expected):
    for name, truth in expected.items():
        assert (found[name] - truth).norm() <= 1e-3 * truth.norm(), name


def with_patched_twin(model):
    twin = copy.deepcopy(model)
    patch(twin)
    assert any(isinstance(module, recurrent.Recurrent) for module in twin.modules())
    return model, twin


def test_in_float32_a_patched_model_computes_what_it_did(tiny, hybrid):
    model, twin = with_patched_twin(tiny(hybrid, dtype=torch.float32))
    truths = {run: run(model) for run in (padded, in_pieces, one_by_one)}
    for run, unpatched in RUNS:
        assert_close(run(twin), truths[unpatched])
    options = {"attention_mask": PADDED, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(twin.generate(IDS, **options), model.generate(IDS, **options))


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.nightly),
        pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full]),
    ],
)
@pytest.mark.parametrize(("run", "unpatched"), RUNS, ids=[run.__name__ for run, _ in RUNS])
def test_in_bfloat16_it_is_as_near_to_float32_as_it_was(tiny, hybrid, device, run, unpatched):
    def make(dtype):
        model = tiny(hybrid, device, dtype)
        if hybrid == "nemotron_h":
            # As in the real model. With a D near 0, a group of two heads can all but cancel in one token,
            # and the norm then magnifies that token's rounding above all other errors.
            model.model.layers[0].mixer.D.data.fill_(1)
        return model

    model, twin = with_patched_twin(make(torch.bfloat16))
    ours, theirs = run(twin), unpatched(model)
    for name, truth in unpatched(make(torch.float32)).items():
        # The error of a few numbers, one for each head, varies too much to be held to twice another's.
        allowed = (2 if truth.numel() > 16 else 4) * (theirs[name] - truth).norm() + 2**-5 * truth.norm()
        assert (ours[name] - truth).norm() <= allowed, name


@pytest.mark.nightly
def test_the_layers_are_replaced_at_their_real_sizes(hybrid):
    layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]} if "lfm2" in hybrid else {}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(hybrid, **layers))
    patch(model)
    assert any(isinstance(module, recurrent.Recurrent) for module in model.modules())


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (
            "bamba",
            {"mamba_n_heads": 8, "mamba_d_state": 64, "mamba_chunk_size": 16, "attn_layer_indices": [1]},
        ),
        ("mamba2", {"num_heads": 8, "state_size": 64, "n_groups": 2, "chunk_size": 16}),
    ],
    ids=["bamba", "mamba2"],
)
def test_other_models_with_such_layers_compute_what_they_did(tiny, kind, changes):
    model, twin = with_patched_twin(tiny(kind, dtype=torch.float32, **changes))
    assert_close(padded(twin), padded(model))
    if kind == "bamba":  # The other hands its layers no keywords.
        assert_close(by_offsets(twin), one_by_one(model))
    options = {"attention_mask": PADDED, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(twin.generate(IDS, **options), model.generate(IDS, **options))


def test_each_part_of_qwen3_5_is_replaced(tiny):
    report = patch(tiny("qwen3_5_text", "meta"))
    assert not report.left
    assert {"model.layers.0.linear_attn.norm", "model.layers.1.self_attn"} <= report.replaced.keys()


@pytest.mark.parametrize("kind", ONE_OF_EACH_RULE[::2])
@torch.no_grad()
def test_a_packed_row_goes_on_from_its_last_document(tiny, kind):
    model = tiny(kind, dtype=torch.float32)
    expected = model(IDS[:, -10:], use_cache=True).past_key_values.layers[0]
    patch(model)
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None]
    found = model(IDS, position_ids=positions, use_cache=True).past_key_values.layers[0]
    torch.testing.assert_close(found.recurrent_states[0], expected.recurrent_states[0], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(found.conv_states[0], expected.conv_states[0])


def test_documents_stay_apart_where_a_layer_is_left_to_transformers(tiny):
    model, twin = with_patched_twin(tiny("kimi_linear", dtype=torch.float32))
    calls = []
    twin.model.layers[0].self_attn.forget_gate.register_forward_hook(lambda *call: calls.append(call))
    assert_close(by_positions(twin), one_by_one(model))
    assert calls


def test_checkpointing_autocast_and_a_pickle(tiny):
    model, twin = with_patched_twin(tiny("granitemoehybrid", dtype=torch.float32))
    expected, twin = one_by_one(model), pickle.loads(pickle.dumps(twin)).train()
    twin.gradient_checkpointing_enable()
    assert_close(by_positions(twin), expected)
    with torch.autocast("cpu", torch.bfloat16):
        found = by_positions(twin)
    for name, truth in expected.items():
        assert (found[name] - truth).norm() <= 0.1 * truth.norm(), name
    unpatch(twin)
    assert not twin.model._forward_pre_hooks


@pytest.mark.nightly
def test_a_compiled_model_is_one_graph(tiny):
    _, twin = with_patched_twin(tiny("qwen3_5_text"))
    expected = by_offsets(twin)
    twin.model.compile(backend="aot_eager", fullgraph=True)
    for name, found in by_offsets(twin).items():
        assert (found - expected[name]).norm() <= 0.02 * expected[name].norm(), name


@pytest.mark.nightly
@pytest.mark.parametrize("kind", ["qwen3_5_text", "granitemoehybrid", "lfm2"])
def test_beam_search_and_a_compiled_static_cache_give_what_they_did(tiny, kind):
    model, twin = with_patched_twin(tiny(kind, dtype=torch.float32))
    options = {"attention_mask": PADDED, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(
        twin.generate(IDS, num_beams=2, **options), model.generate(IDS, num_beams=2, **options)
    )
    config = CompileConfig(backend="aot_eager", mode=None)
    config._compile_all_devices = True
    tokens = twin.generate(IDS, cache_implementation="static", compile_config=config, **options)
    assert torch.equal(tokens, model.generate(IDS, **options))


class Negated(qwen.Qwen3_5GatedDeltaNet):
    def forward(self, hidden_states, cache=None, attention_mask=None, **kwargs):
        return super().forward(-hidden_states, cache, attention_mask, **kwargs)


class Forgetful(qwen.Qwen3_5GatedDeltaNet):
    def forward(self, hidden_states, cache=None, attention_mask=None, **kwargs):
        return super().forward(hidden_states, None, attention_mask, **kwargs)


@pytest.mark.parametrize("kind", [Negated, Forgetful])
def test_a_near_miss_is_left(tiny, kind):
    model = tiny("qwen3_5_text", "meta")
    model.model.layers[0].linear_attn.__class__ = kind
    assert "model.layers.0.linear_attn" not in patch(model).replaced


def test_a_layer_is_replaced_where_transformers_would_call_another_library(tiny, monkeypatch):
    def for_a_gpu(*inputs):
        raise RuntimeError("this needs CUDA tensors")

    monkeypatch.setitem(sys.modules, "library", SimpleNamespace(convolve=for_a_gpu))
    own = recurrent._in_torch(qwen.Qwen3_5GatedDeltaNet.forward).__globals__["causal_conv1d_fn"]
    own = type(own)(own.__code__, vars(qwen), None, own.__defaults__)
    wrap = use_kernel_func_from_hub_with_fallback("convolve", "library")
    monkeypatch.setattr(qwen, "causal_conv1d_fn", wrap(own))
    monkeypatch.setattr(recurrent, "_in_torch", recurrent._in_torch.__wrapped__)
    monkeypatch.setattr(base, "_classes", {})
    model = tiny("qwen3_5_text")
    with pytest.raises(RuntimeError, match="needs CUDA"):
        model(IDS)
    assert "model.layers.0.linear_attn" in patch(model).replaced


def test_sizes_that_the_ops_lack_are_left_or_refused(tiny):
    model = tiny("qwen3_5_text", linear_key_head_dim=12)
    assert "model.layers.0.linear_attn" in patch(model).left
    with pytest.raises(ValueError, match=r"multiples of 8.* in model\.layers\.0\.linear_attn"):
        generate(model, [[1]])


@pytest.mark.parametrize("kind", ONE_OF_EACH_RULE)
def test_a_preempted_sequence_starts_again_from_no_state(tiny, prompts, kind, device, monkeypatch):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    model, given, starts = tiny(kind, device, dtype), prompts(120, 125, 5), []
    page_pool, admit = loop.PagePool, runner.Sampler.admit
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 64)
    monkeypatch.setattr(loop, "PagePool", lambda size, capacity, limit: page_pool(size, 1, 3))
    monkeypatch.setattr(loop.DryRun, "build", lambda *arguments: None)  # It has runners of its own.
    monkeypatch.setattr(
        runner.Sampler, "admit", lambda self, one: starts.append(one.tokens[:]) or admit(self, one)
    )
    tokens, logprobs = generate(model, given, max_new_tokens=[12, 10, 3], logprobs=True, max_batch=2)
    assert any(starts)
    exact = tiny(kind, device, torch.float32).requires_grad_(False)
    for prompt, new, found in zip(given, tokens, logprobs, strict=True):
        logits = exact(torch.tensor([prompt + new], device=device)).logits[0, len(prompt) - 1 : -1]
        truth = logits.log_softmax(-1)[range(len(new)), new]
        assert found == pytest.approx(truth.tolist(), abs=1e-3 if device == "cpu" else 0.1)


def test_fewer_sequences_run_at_once_if_their_states_do_not_fit(tiny, prompts, monkeypatch):
    model, given, rows = tiny("qwen3_5_text", dtype=torch.float32), prompts(3, 4, 5, 6), set()
    expected, admit = generate(model, given, max_new_tokens=3), runner.Sampler.admit
    monkeypatch.setattr(loop, "free_memory", lambda workspace: 2**19)  # Half of it holds three slots.
    monkeypatch.setattr(loop, "_CACHE_SHARE", 100)
    monkeypatch.setattr(runner.Sampler, "admit", lambda self, one: rows.add(one.row) or admit(self, one))
    assert generate(model, given, max_new_tokens=3) == expected
    assert rows == {0, 1}


@pytest.mark.parametrize("kind", ["qwen3_5_text", "granitemoehybrid"])
@torch.no_grad()
def test_a_model_in_fp8_generates_what_its_forward_gives(tiny, kind, device):
    model = tiny(kind, device)
    quantize_fp8(model)
    (tokens,), (found,) = generate(model, IDS[:1], max_new_tokens=4, logprobs=True)
    patch(model)
    logits = model(torch.tensor([IDS[0].tolist() + tokens], device=device)).logits[0, -5:-1].float()
    assert found == pytest.approx(logits.log_softmax(-1)[range(4), tokens].tolist(), abs=0.25)
