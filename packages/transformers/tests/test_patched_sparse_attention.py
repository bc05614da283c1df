"""`patch` with an indexer, held to transformers in float32.

In 16 bits a close call of the indexer may choose another key, which says nothing of attention. So the float32
model attends to the patched one's lists there, and a test of its own holds those to transformers'.
"""

import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache, cache_utils

from tileops.core import building_for, dispatch, stated_facts
from tileops.transformers import patch, quantize_fp8, unpatch
from tileops.transformers.decoder import sparse_attention

TOP_K = 12
SIZES = {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "index_n_heads": 32,
    "index_topk": TOP_K,
    "mlp_layer_types": ["dense", "dense"],
}
KINDS = {"deepseek_v32": {}, "glm_moe_dsa": {"indexer_types": ["full", "shared"]}}
IDS = torch.randint(512, (2, 36), generator=torch.Generator().manual_seed(1))
REAL = torch.arange(36) >= torch.tensor([[0], [9]])
REAL[0, 14:17] = False
LAYERS = [f"model.layers.{index}.self_attn" for index in range(2)]

pytestmark = pytest.mark.skipif(
    not hasattr(cache_utils, "DynamicIndexedLayer"), reason="this transformers has another indexer"
)


@pytest.fixture
def build(tiny):
    return lambda kind, *given, **changes: tiny(kind, *given, **SIZES | KINDS[kind] | changes)


@pytest.fixture
def models(build, device, monkeypatch):
    """Makes a patched model, and a check of any run of it."""
    monkeypatch.setattr(sparse_attention, "_MOST_LOGITS", 600)
    monkeypatch.setattr(sparse_attention, "_MOST_QUERIES", 32)
    monkeypatch.setenv("TILEOPS_CHECK_CONTENTS", "1")

    def make(kind, dtype=torch.float32 if device == "cpu" else torch.bfloat16):
        model, exact = build(kind, device, dtype), build(kind, "cpu", torch.float32)
        unpatched = copy.deepcopy(model)
        assert patch(model).replaced.keys() >= {*LAYERS, f"{LAYERS[0]}.indexer"}
        if dtype != torch.float32:
            hand_lists_on(model, exact)
            hand_lists_on(model, unpatched)

        def check(run):
            results, truths = run(model), run(exact)
            theirs = truths if dtype == torch.float32 else run(unpatched)
            for found, other, truth in zip(results, theirs, truths, strict=True):
                bound = 1e-4 if dtype == torch.float32 else 2 * error(other, truth) + 2**-7
                assert error(found, truth) <= bound

        return model, check

    return make


def hand_lists_on(source, target):
    """Have one model's indexers return what another's did, call for call."""
    lists = []
    for ours, theirs in zip(source.model.layers, target.model.layers, strict=True):
        if ours.self_attn.indexer is not None:
            ours.self_attn.indexer.register_forward_hook(lambda *given: lists.append(given[2]))
            theirs.self_attn.indexer.register_forward_hook(lambda *_: lists.pop(0).to(target.device))


def error(found, truth):
    return ((found.float().cpu() - truth).norm() / truth.norm()).item()


def training_step(model):
    ids, real = IDS.to(model.device), REAL.to(model.device)
    logits = model.train()(ids, real, use_cache=False).logits[real]
    weights = [weight for name, weight in model.named_parameters() if "indexer" not in name]
    return [logits, *torch.autograd.grad(logits.float().logsumexp(1).mean(), weights)]


@torch.no_grad()
def in_pieces(model, cache, ends=(20, 34, 35, 36), start=0):
    ids, real, results = IDS.to(model.device), REAL.to(model.device), []
    for end in ends:
        logits = model.eval()(ids[:, start:end], real[:, :end], past_key_values=cache).logits
        results.append(logits[real[:, start:end]])
        start = end
    return results


def dynamic(model):
    return DynamicCache(config=model.config)


def static(model):
    return StaticCache(config=model.config, max_cache_len=40)


@pytest.mark.parametrize("kind", KINDS)
def test_training_with_padding(models, kind):
    _, check = models(kind)
    check(training_step)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("new_cache", [dynamic, static])
def test_prefill_and_decoding_cache_only_latents(models, kind, new_cache):
    model, check = models(kind)
    caches = {}
    check(lambda one: in_pieces(one, caches.setdefault(one, new_cache(one))))
    assert {layer.keys.shape[1::2] for layer in caches[model].layers} == {(1, 576)}


def test_in_bfloat16(models):
    _, check = models("glm_moe_dsa", torch.bfloat16)
    check(lambda model: training_step(model) + in_pieces(model, dynamic(model)))


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_in_fp8_the_indexer_chooses_nearly_as_in_float32(build, device, kind):
    """Chance would have under half of the keys in common."""
    model, exact = build(kind, device), build(kind, "cpu", torch.float32)
    patch(model)
    lists = []
    for one in model, exact:
        one.model.layers[0].self_attn.indexer.register_forward_hook(lambda *given: lists.append(given[2]))
        one(IDS.to(one.device))
    ours, theirs = (one[:, 2 * TOP_K :].cpu() for one in lists)
    assert (ours[..., None] == theirs[..., None, :]).any(3).float().mean() > 0.9


@torch.no_grad()
def test_a_quantized_up_projection_is_absorbed(build, device):
    """Every key is listed, so that no close call counts. Only the module's own way quantizes the latents."""
    model, exact = (
        build("deepseek_v32", device, index_topk=64),
        build("deepseek_v32", "cpu", torch.float32, index_topk=64),
    )
    quantize_fp8(model)
    truth, theirs = exact(IDS).logits, model(IDS.to(device)).logits
    patch(model)
    out = model(IDS.to(device))
    assert out.past_key_values.layers[0].keys.shape[3] == 576
    assert error(out.logits, truth) <= 1.25 * error(theirs, truth)


@pytest.mark.parametrize(
    "packing",
    [{"position_ids": torch.arange(36)[None] % 20}, {"cu_seq_lens_q": torch.tensor([0, 20, 36])}],
    ids=lambda packing: next(iter(packing)),
)
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@torch.no_grad()
def test_documents_stay_apart(build, packing, implementation):
    model = build("glm_moe_dsa", "cpu", torch.float32)
    model.set_attn_implementation(implementation)
    truth = torch.cat([model(ids).logits for ids in IDS[:1].split(20, 1)], 1)
    assert ("'sdpa'" in patch(model).left[f"{LAYERS[0]}: calls"]) == (implementation == "eager")
    assert error(model(IDS[:1], **packing).logits, truth) < 1e-4


@pytest.mark.parametrize(("hooked", "new_cache"), [(0, dynamic), (1, static)])
def test_a_hook_on_the_up_projection_is_called_even_if_the_cache_has_latents(models, hooked, new_cache):
    """One layer then runs its own ``forward``, and hands its lists to the other, or takes that one's."""

    def run(model):
        cache = new_cache(model)
        before = in_pieces(model, cache, [20])
        layer = model.model.layers[hooked].self_attn.kv_b_proj
        calls = []
        with layer.register_forward_hook(lambda *_: calls.append(None)):
            during = in_pieces(model, cache, [34], 20)
        assert calls
        return before + during + in_pieces(model, cache, [35], 34)

    _, check = models("glm_moe_dsa")
    check(run)


def test_beam_search_and_unpatch(build):
    model = build("deepseek_v32", "cpu", torch.float32)
    options = {"attention_mask": REAL.long(), "max_new_tokens": 4, "num_beams": 2, "pad_token_id": 0}
    expected = model.generate(IDS, **options)
    classes = [type(module) for module in model.modules()]
    patch(model)
    assert torch.equal(model.generate(IDS, **options), expected)
    unpatch(model)
    assert [type(module) for module in model.modules()] == classes


def test_a_layer_that_computes_something_else_is_left(build):
    model = build("deepseek_v32", "meta")
    module = model.model.layers[0].self_attn

    class OtherV32Attention(type(module)):
        def expand_kv(self, kv_nope, k_rot):
            return super().expand_kv(kv_nope, k_rot / 2)

    module.__class__ = OtherV32Attention
    module.indexer.softmax_scale *= -1
    report = patch(model)
    assert "no sparse attention" in report.left[LAYERS[0]]
    assert "no indexer" in report.left[f"{LAYERS[0]}.indexer"]
    assert report.replaced.keys() >= {LAYERS[1], f"{LAYERS[1]}.indexer"}


def test_sizes_that_the_kernels_do_not_take_are_left(build):
    report = patch(build("deepseek_v32", "meta", kv_lora_rank=128, index_n_heads=12))
    assert all("sizes" in report.left[name] for name in (LAYERS[0], f"{LAYERS[0]}.indexer"))


@pytest.mark.parametrize(("kind", "fp8"), [("deepseek_v32", False), ("glm_moe_dsa", True)])
def test_the_kernels_take_every_call(build, kind, fp8):
    model = build(kind, "meta")
    ids = IDS.to("meta")

    def ops_of(step):
        with dispatch.recording() as choices:
            step()
        return {choice.op for choice in choices}

    with building_for(stated_facts(90), compile=False):
        if fp8:
            quantize_fp8(model)
        patch(model)
        forward = {"FP8LightningIndexerFwdOp", "TopKSelectFwdOp", "DSADenseFwdOp", "BmmFwdOp"}
        assert ops_of(lambda: model(ids).logits.sum().backward()) >= {*forward, "DSADenseBwdOp"}
        with torch.no_grad():
            cache = dynamic(model)
            for piece in ids.split([35, 1], 1):
                assert ops_of(lambda piece=piece: model(piece, past_key_values=cache)) >= forward
