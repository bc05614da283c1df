"""Each kind of experts, against the same model in float32."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from tileops.core import dispatch
from tileops.transformers import generate, patch, unpatch
from tileops.transformers.decoder.experts import Experts, experts_of

IDS = torch.randint(512, (3, 40), generator=torch.Generator().manual_seed(0))


def experts_in(model):
    return next((name, module) for name, module in model.named_modules() if name.endswith(".experts"))


def ops_of(model, ids=IDS):
    with torch.no_grad(), dispatch.recording() as choices:
        logits = model(ids.to(model.device), use_cache=False).logits
    return logits, {choice.op for choice in choices}


def test_in_float32_experts_compute_what_their_module_does(sparse, moe_kind):
    _, module = experts_in(sparse(moe_kind, dtype=torch.float32))
    x, residual = torch.randn(2, 24, 256) * 4
    weights, ids = torch.rand(24, 8).topk(3)
    scales_inputs = moe_kind == "llama4_text"
    if scales_inputs:
        scores = torch.zeros(24, 8).scatter(1, ids, weights)
        expected = module(scores.T[..., None] * x).view(8, 24, 256).sum(0)
    else:
        expected = module(x, ids, weights)
    found = experts_of(module)(x, weights, ids.int(), residual, scales_inputs)
    assert (found - residual - expected).norm() <= 1e-5 * expected.norm()
    on_meta = experts_of(module.to("meta", torch.bfloat16))
    assert on_meta(x.to("meta", torch.bfloat16), weights.to("meta"), ids.int().to("meta")).shape == x.shape


def test_a_patched_model_has_its_logits_and_gradients(sparse, moe_kind, device, monkeypatch):
    model, truth = sparse(moe_kind, device), sparse(moe_kind, dtype=torch.float32)
    name, module = experts_in(model)
    expected, theirs = ops_of(truth)[0], ops_of(model)[0].cpu()
    report = patch(model)
    assert (name.removesuffix(".experts") if moe_kind == "llama4_text" else name) in report.replaced
    assert name not in report.left
    with monkeypatch.context() as context:
        calls, kind = [], type(experts_of(module))
        call = kind.__call__
        context.setattr(kind, "__call__", lambda *given, **named: calls.append(1) or call(*given, **named))
        ours, ops = ops_of(model)
    assert calls
    assert (ours.cpu() - expected).norm() <= 1.5 * (theirs - expected).norm()
    assert ("MoECombineFwdOp" in ops) == (device == "cuda")
    found, wanted = (
        torch.autograd.grad(one(ids, labels=ids, use_cache=False).loss, experts_in(one)[1].down_proj)[0].cpu()
        for one, ids in ((model, IDS.to(device)), (truth, IDS))
    )
    assert (found - wanted).norm() <= 0.05 * wanted.norm()
    unpatch(model)
    assert [type(one) for one in model.modules()] == [type(one) for one in truth.modules()]
    assert ops_of(model)[0].cpu().equal(theirs)


def test_a_block_and_its_router_have_their_gradients(sparse, moe_kind, device, monkeypatch):
    def gradients(model):
        name, module = experts_in(model)
        block = model.get_submodule(name.removesuffix(".experts"))
        x, grad = torch.randn(2, 2, 12, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
        x = x.to(module.down_proj).requires_grad_()
        if moe_kind == "gemma4_text":  # Its decoder layer holds the router and the experts.
            _, weights, ids = block.router(x.flatten(0, 1))
            y = module(x.flatten(0, 1), ids, weights)
        else:
            y = tree_leaves(block(x))[0]
        y.backward(grad.to(y).view_as(y))
        return {"x": x.grad.cpu()} | {
            key: one.grad.cpu() for key, one in block.named_parameters() if one.grad is not None
        }

    truth, theirs = gradients(sparse(moe_kind, dtype=torch.float32)), gradients(sparse(moe_kind))
    model = sparse(moe_kind, device)
    patch(model)
    calls, call = [], Experts.__call__
    monkeypatch.setattr(Experts, "__call__", lambda *given, **named: calls.append(1) or call(*given, **named))
    ours = gradients(model)
    assert bool(calls) == (moe_kind != "gpt_oss")  # Its experts have biases.
    assert ours.keys() == truth.keys()
    assert any(key.startswith(("gate.", "router.")) for key in ours)
    for key, wanted in truth.items():
        assert (ours[key] - wanted).norm() <= 1.5 * (theirs[key] - wanted).norm(), key


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_the_interface_is_set_for_the_patched_model_alone(tiny, implementation):
    model = tiny("qwen3_moe")
    model.set_experts_implementation(implementation)
    other = AutoModelForCausalLM.from_config(model.config).eval()
    other.set_attn_implementation("sdpa")
    x, (weights, ids) = torch.randn(24, 256).bfloat16(), torch.rand(24, 8).bfloat16().topk(3)
    with torch.no_grad():
        before = experts_in(other)[1](x, ids, weights)
        assert patch(model) == patch(model)
        assert model.config._experts_implementation == f"tileops|{implementation}"
        assert experts_in(other)[1](x, ids, weights).equal(before)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert ops_of(twin)[0].equal(ops_of(model)[0])
    with torch.no_grad():
        assert len(model(IDS, output_router_logits=True).router_logits) == 2
    unpatch(model)
    assert model.config._experts_implementation == implementation


def test_experts_that_version_0_1_0_patched_and_pickled_run(tiny):
    model = tiny("qwen3_moe")
    expected = ops_of(model)[0]
    experts_in(model)[1].__class__ = pickle.loads(b"ctileops.transformers.patching\nQwen3MoeExperts\n.")
    for _ in "as loaded", "patched again":
        assert 0 < (ops_of(model)[0] - expected).norm() <= 0.05 * expected.norm()
        patch(model)
    unpatch(model)
    assert ops_of(model)[0].equal(expected)


def with_limit(module):
    module.limit = 5.0


def with_tanh(module):
    module.act_fn = nn.Tanh()


def with_a_scale(module):
    module.scale = nn.Parameter(torch.ones(8))


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("gpt_oss", with_limit, "clamped"),
        ("mixtral", with_tanh, "Tanh"),
        ("nemotron_h", with_tanh, "squared ReLU"),
        ("mixtral", with_a_scale, "MixtralExperts must"),
    ],
)
def test_other_experts_are_named_and_left(sparse, kind, change, message):
    model = sparse(kind)
    name, module = experts_in(model)
    change(module)
    with pytest.raises(ValueError, match=message):
        experts_of(module)
    assert name in patch(model).left


@pytest.mark.parametrize("changes", [{}, {"mlp_only_layers": [1], "norm_topk_prob": False}], ids=str)
def test_generate_picks_the_likeliest_tokens(tiny, device, changes):
    new = torch.tensor(generate(tiny("qwen3_moe", device, **changes), IDS, max_new_tokens=6))
    truth = tiny("qwen3_moe", device, torch.float32, **changes)
    logits = truth(torch.cat([IDS, new], 1).to(device)).logits[:, 39:-1].cpu()
    assert (logits.amax(-1) - logits.gather(-1, new[..., None])[..., 0]).max() < 0.1


def test_in_float32_generate_routes_as_the_model_does(tiny):
    model = tiny("qwen3_moe", dtype=torch.float32, num_experts_per_tok=2)
    expected = model.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=6)[:, 40:]
    assert generate(model, IDS, max_new_tokens=6) == expected.tolist()


@torch.no_grad()
def test_experts_of_an_odd_size_stay_as_they_are(tiny):
    model = tiny("qwen3_moe", moe_intermediate_size=20)
    model.set_experts_implementation("eager")
    expected = model(IDS).logits
    patch(model)
    assert (model(IDS).logits - expected).norm() <= 0.05 * expected.norm()
    with pytest.raises(ValueError, match="multiples of 8"):
        experts_of(experts_in(model)[1])
