"""`generate` on DeepSeek V4, with a layer of each kind, against one pass of transformers in float32."""

import inspect

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextExperts

from tileops.core import compile_count, stated_facts
from tileops.core.program import programs_for
from tileops.transformers import generate, patch, quantize_fp8
from tileops.transformers.decoder import sparse_attention
from tileops.transformers.decoder.compressed_attention import EntryIndexer
from tileops.transformers.decoder.experts import experts_of
from tileops.transformers.engine import batches, graphs, loop, runner, scheduler

CSA, HCA = "compressed_sparse_attention", "heavily_compressed_attention"
SIZES = {
    "num_hidden_layers": 3,
    "layer_types": [CSA, "sliding_attention", HCA],
    "mlp_layer_types": ["hash_moe", "moe", "hash_moe"],
    "compress_rates": {CSA: 4, HCA: 16},
    "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    "max_position_embeddings": 256,
    "head_dim": 512,
    "num_key_value_heads": 1,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 64,
    "sliding_window": 6,
    "index_n_heads": 32,
    "index_topk": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "intermediate_size": 128,
}
# With every expert and every entry chosen, rounding cannot pick another.
ALL_CHOSEN = {"num_experts_per_tok": 8, "index_topk": 64}

pytestmark = pytest.mark.skipif(
    "past_key_values" not in inspect.signature(v4.DeepseekV4Attention.forward).parameters,
    reason="this transformers has another compressor",
)


@pytest.fixture
def build(tiny):
    def make(device="cpu", dtype=torch.float32, **changes):
        model = tiny("deepseek_v4", "cpu", dtype, **SIZES | changes)
        generator = torch.Generator().manual_seed(0)
        for name, buffer in model.named_buffers():
            if name.endswith("tid2eid"):
                buffer.copy_(torch.rand(512, 8, generator=generator).argsort(1)[:, : buffer.shape[1]])
            elif name.endswith("e_score_correction_bias"):
                buffer.copy_(torch.linspace(-0.25, 0.25, 8).bfloat16())
        for name, weight in model.named_parameters():
            if ".mlp." in name and "_proj" in name:  # A fifth of the gates and ups are beyond the limit.
                weight.data *= 1 / 32 if "down_proj" in name else 8
            elif name.endswith(("sinks", "position_bias", "scale", "base")):
                weight.data *= 16
        return model.to(device)

    return make


@pytest.fixture
def in_pieces(monkeypatch):
    """Chunks and slices end within windows."""
    monkeypatch.setattr(scheduler, "PREFILL_CHUNK", 112)
    monkeypatch.setattr(sparse_attention, "_MOST_LOGITS", 2500)
    monkeypatch.setattr(sparse_attention, "_MOST_QUERIES", 64)


@pytest.fixture
def stale_memory(monkeypatch):
    """Whatever is read of a cache before it is written shows as NaN."""
    buffer = graphs.Workspace.buffer

    def filled(self, name, shape, dtype):
        tensor = buffer(self, name, shape, dtype)
        return tensor.fill_(torch.nan) if isinstance(name, tuple) and dtype.is_floating_point else tensor

    monkeypatch.setattr(graphs.Workspace, "buffer", filled)


@torch.no_grad()
def logprobs_along(model, given, results):
    passes = [
        model(torch.tensor([prompt + new], device=model.device)).logits[0, len(prompt) - 1 : -1]
        for prompt, new in zip(given, results, strict=True)
    ]
    return torch.cat(passes).float().log_softmax(-1).cpu()


def generated(model, given, **options):
    tokens, logprobs = generate(model, given, logprobs=True, **options)
    chosen, found = (torch.cat([*map(torch.tensor, lists)])[:, None] for lists in (tokens, logprobs))
    return tokens, chosen, found


def assert_exact(model, given, **options):
    tokens, chosen, logprobs = generated(model, given, **options)
    truth = logprobs_along(model, given, tokens)
    torch.testing.assert_close(logprobs, truth.gather(1, chosen), atol=1e-3, rtol=0)
    assert chosen.equal(truth.argmax(1, keepdim=True))


@pytest.mark.usefixtures("in_pieces", "stale_memory")
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "compress_rates": {CSA: 8, HCA: 128},
            "sliding_window": 128,
            "hc_mult": 2,
            "scoring_func": "sigmoid",
        },
    ],
    ids=["short windows", "long windows"],
)
def test_in_float32_generate_computes_what_the_model_does(build, prompts, changes, monkeypatch):
    """The cache grows, a prompt joins others that decode, and it takes over the state of one that is done."""
    monkeypatch.setenv("TILEOPS_CHECK_CONTENTS", "1")
    monkeypatch.setattr(loop, "_page_pool", lambda *given: loop.PagePool(128, 1, 64))
    given = prompts(1, 122, 3, 150, 30)
    assert_exact(build(**changes), given, max_new_tokens=[18, 9, 9, 6, 6], max_batch=3)


def test_a_sequence_that_gives_way_is_computed_again(build, prompts, monkeypatch):
    monkeypatch.setattr(loop, "_page_pool", lambda *given: loop.PagePool(128, 3, 3))
    starts, admit = [], runner.Sampler.admit
    monkeypatch.setattr(
        runner.Sampler, "admit", lambda self, one: starts.append(one.tokens[:]) or admit(self, one)
    )
    assert_exact(build(), prompts(123, 126), max_new_tokens=[9, 8])
    assert any(starts)


@pytest.mark.usefixtures("in_pieces", "stale_memory")
def test_in_bfloat16_it_is_as_near_to_float32_as_the_model(build, prompts, device):
    model, exact = (build(device, dtype, **ALL_CHOSEN) for dtype in (torch.bfloat16, torch.float32))
    given = prompts(1, 124, 3, 60)
    tokens, chosen, logprobs = generated(model, given, max_new_tokens=9)
    truth = logprobs_along(exact, given, tokens)
    errors = logprobs_along(model, given, tokens) - truth
    assert (logprobs - truth.gather(1, chosen)).norm() <= 2 * errors.gather(1, chosen).norm() + 0.02
    assert (truth.amax(1, keepdim=True) - truth.gather(1, chosen)).max() <= 2 * errors.abs().max()


@pytest.mark.usefixtures("in_pieces")
@torch.no_grad()
def test_in_fp8_the_indexer_chooses_nearly_as_in_float32(build, prompts, device, monkeypatch):
    """Chance would have a quarter of the entries in common."""
    model, exact = build(device, torch.bfloat16, num_experts_per_tok=8), build(num_experts_per_tok=8)
    ours, theirs, call = [], [], EntryIndexer.__call__

    def recorded(*given):
        chosen = call(*given)
        if not chosen.is_meta:  # On a GPU, a dry run comes first.
            ours.extend(chosen[given[-1].batch.slots >= 0].tolist())
        return chosen

    monkeypatch.setattr(EntryIndexer, "__call__", recorded)
    monkeypatch.setattr(graphs.Workspace, "run", lambda self, key, step: step())
    (prompt,) = prompts(126)
    (new,) = generate(model, [prompt], max_new_tokens=8)
    exact.model.layers[0].self_attn.compressor.indexer.register_forward_hook(
        lambda *given: theirs.extend(given[2][0].tolist())
    )
    exact(torch.tensor([prompt + new[:-1]]))
    assert list(map(set, ours[:35])) == list(map(set, theirs[:35]))
    common = [len(set(found) & set(wanted)) / 8 for found, wanted in zip(ours, theirs, strict=True)]
    for part in common[35:112], common[112:126], common[126:]:  # Two chunks, and decoding.
        assert sum(part) / len(part) > 0.85


def test_a_model_generates_in_the_dtypes_that_transformers_loads(build, prompts, tmp_path):
    model, given = build(dtype=torch.bfloat16, **ALL_CHOSEN), prompts(20)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert loaded.model.hc_head.hc_fn.dtype == loaded.model.layers[0].self_attn.sinks.dtype == torch.float32
    found, expected = (generated(one, given, max_new_tokens=1)[2] for one in (loaded, model))
    assert found.item() == pytest.approx(expected.item(), abs=0.1)


def test_in_fp8_it_is_as_near_to_float32_as_the_quantized_model(build, prompts):
    model, given = build(dtype=torch.bfloat16, **ALL_CHOSEN), prompts(20)
    quantize_fp8(model)
    attention = model.model.layers[0].self_attn
    assert (attention.o_a_proj.weight.itemsize, attention.o_b_proj.weight.itemsize) == (2, 1)
    tokens, chosen, logprobs = generated(model, given, max_new_tokens=8)
    truth = logprobs_along(build(**ALL_CHOSEN), given, tokens).gather(1, chosen)
    errors = logprobs_along(model, given, tokens).gather(1, chosen) - truth
    assert (logprobs - truth).norm() <= 2 * errors.norm() + 0.02


def test_patch_takes_the_experts_and_those_of_glm_5_3(build):
    model = build()
    config = AutoConfig.for_model(
        "glm5_next_text", hidden_size=256, n_routed_experts=8, moe_intermediate_size=128
    )
    config._experts_implementation = "eager"
    of_v4, of_glm = model.model.layers[1].mlp.experts, Glm5NextTextExperts(config)
    of_glm.load_state_dict(of_v4.state_dict())
    x, (weights, ids) = torch.randn(24, 256), torch.rand(24, 8).topk(3)
    for module in of_v4, of_glm:
        torch.testing.assert_close(experts_of(module)(x, weights, ids.int()), module(x, ids, weights))
    assert "model.layers.1.mlp.experts" in patch(model).replaced


def test_the_dry_run_finds_every_kernel_of_deepseek_v4_flash(monkeypatch):
    """How many windows end in a batch depends on its sequences, of which the dry run has one."""
    kinds = {name: SIZES[name] for name in ("num_hidden_layers", "layer_types", "mlp_layer_types")}
    with torch.device("meta"):
        config = AutoConfig.for_model("deepseek_v4", eos_token_id=None, **kinds)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    dry_runs, make = [], loop.DryRun
    monkeypatch.setattr(loop, "DryRun", lambda *given: dry_runs.append(make(*given)) or dry_runs[-1])
    with programs_for(stated_facts(90)) as needed:
        for lengths in (1000,), (1,) * 15 + (1000,), (250,) * 4:
            generate(model, [[0] * length for length in lengths], max_new_tokens=2)
    with programs_for(stated_facts(90)) as found:
        dry_runs[1].prefills([(1024,)])
        dry_runs[1].decodes(set(map(batches.padded_rows, range(1, 17))))
    assert needed
    assert set(needed) <= set(found)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head_dim": 256}, r"head_dim is in \[512\], got 256"),
        ({"index_n_heads": 12}, "index_n_heads is in"),
        ({"index_topk": 0}, "index_topk of at least 1"),
        ({"hc_mult": 5}, "hc_mult is in"),
        ({"compress_rates": {CSA: 16, HCA: 16}}, r"rate in \[1, 2, 4, 8\], and not 16, in .*indexer"),
        ({"compress_rates": {CSA: 4, HCA: 24}}, "and not 24, in model.layers.2.self_attn.compressor"),
        ({"swiglu_limit": 7.0}, "swiglu_limit of 10"),
        ({"scoring_func": "relu"}, "scoring_func in"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_what_the_kernels_do_not_take_is_refused_by_name(changes, message):
    with torch.device("meta"):
        config = AutoConfig.for_model("deepseek_v4", **SIZES | changes)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=message):
        generate(model, [[1]])


@pytest.mark.gpu
@pytest.mark.full
def test_graphs_decode_as_eager_steps_do_and_new_lengths_compile_nothing(build, prompts, monkeypatch):
    model, given = build("cuda", torch.bfloat16, num_experts_per_tok=8), prompts(122, 3, 1)
    expected = generate(model, given, max_new_tokens=20, logprobs=True)
    compiled = compile_count()
    for lengths in (65,), (50, 51), (100, 1, 9):
        generate(model, prompts(*lengths), max_new_tokens=4, logprobs=True)
    assert compile_count() == compiled
    monkeypatch.setattr(graphs.Workspace, "run", lambda self, key, step: step())
    assert generate(model, given, max_new_tokens=20, logprobs=True) == expected
