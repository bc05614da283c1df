"""The loss of a model that is called with ``skip_logits=True``."""

import copy
import pickle

import pytest
import torch

from tileops import gemm
from tileops.transformers import generate, patch, unpatch
from tileops.transformers.logits import LazyLogits

IDS = torch.randint(512, (2, 12), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(IDS % 4 == 0, -100)
MODELS = {
    "llama": {},
    "gemma2": {"final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},
    "cohere": {"logit_scale": 0.3},
    "qwen3_moe": {"output_router_logits": True, "num_experts_per_tok": 8},
}


@pytest.fixture
def fused(monkeypatch):
    calls, function = [], gemm.linear_cross_entropy
    monkeypatch.setattr(
        gemm, "linear_cross_entropy", lambda *given, **named: calls.append(1) or function(*given, **named)
    )
    return calls


def step(model, **named):
    out = model(IDS.to(model.device), labels=LABELS.to(model.device), **named)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return out, torch.cat([one.flatten() for one in torch.autograd.grad(out.loss, weights)]).float().cpu()


def assert_alike(found, expected):
    assert found[0].loss.item() == pytest.approx(expected[0].loss.item(), rel=3e-3)
    assert (found[1] - expected[1]).norm() <= 0.03 * expected[1].norm()


@pytest.mark.parametrize("kind", MODELS)
def test_loss_and_gradients_are_those_of_float32(tiny, kind, device, fused):
    model, truth = (
        tiny(kind, *where, num_hidden_layers=1, **MODELS[kind])
        for where in ([device], ["cpu", torch.float32])
    )
    patch(model)
    for named in {}, {"num_items_in_batch": torch.tensor(50), "shift_labels": LABELS.flip(1)}:
        found = step(model, skip_logits=True, **named)
        assert found[0].logits is None
        assert_alike(found, step(truth, **named))
    assert len(fused) == 2


def test_under_autocast_and_checkpointing(tiny, fused):
    model = tiny(dtype=torch.float32).train()
    expected = step(model)
    model.gradient_checkpointing_enable()
    patch(model)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    assert_alike(step(model, skip_logits=True), expected)
    assert fused


def test_a_peft_model_skips_them_too(tiny, fused):
    peft = pytest.importorskip("peft")
    model = tiny()
    patch(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"], task_type="CAUSAL_LM"))
    found, expected = step(model, skip_logits=True), step(model)
    assert_alike(found, expected)
    assert len(fused) == 1
    lazy = model.get_base_model().forward(IDS, labels=LABELS, skip_logits=True).logits
    assert len(fused) == 2
    assert lazy[:, 1:].equal(expected[0].logits[:, 1:])


@torch.no_grad()
def test_otherwise_the_logits_are_as_before(tiny, fused):
    model = tiny("gemma2", final_logit_softcapping=2.0)
    assert patch(model) == patch(model)
    expected = model(IDS, labels=IDS).logits
    assert model(IDS, skip_logits=True).logits.equal(expected)
    assert model(IDS, skip_logits=True, return_dict=False)[0].equal(expected)
    assert model(IDS, labels=IDS, skip_logits=False).logits.equal(expected)
    with model.lm_head.register_forward_hook(lambda *_: None):
        assert model(IDS, labels=IDS, skip_logits=True).logits.equal(expected)
    assert model.half()(IDS, labels=IDS, skip_logits=True).logits.shape == expected.shape
    assert not fused


def test_copies_skip_them_and_unpatch_leaves_no_hook(tiny):
    model = tiny()
    patch(model)
    for one in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        with torch.inference_mode():
            assert one(IDS, labels=IDS, skip_logits=True).logits is None
    assert len(generate(model, IDS, max_new_tokens=1)) == 2
    unpatch(model)
    assert not any(module._forward_hooks for module in (model, model.model))
    assert type(model.lm_head) is torch.nn.Linear


@pytest.mark.parametrize(
    "use",
    [
        lambda z: z * -2,
        lambda z: z.tanh().tanh(),
        lambda z: z / torch.tensor(2.0) + 1,
        lambda z: torch.cat([z, z]),
        lambda z: (z == z[0]) ^ (z != 1) ^ (z >= 0) ^ (z <= 1),
        lambda z: 2 / z,
        lambda z: (z.float() / 3).logsumexp(-1),
    ],
)
def test_any_other_use_computes_the_logits(use):
    x, weight = torch.randn(2, 8, 16).bfloat16()
    assert use(LazyLogits(x, weight)).equal(use(gemm.linear(x, weight)))


def test_logits_are_not_computed_from_a_later_weight():
    x, weight = torch.randn(2, 8, 16).bfloat16()
    logits = LazyLogits(x, weight)
    weight += 1
    with pytest.raises(RuntimeError, match="skip_logits"):
        logits.argmax(-1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_logits_have_gradients_as_where_they_were_skipped(mode):
    x, weight = torch.randn(2, 8, 16).bfloat16().requires_grad_()
    student = LazyLogits(x, weight)
    with mode():
        teacher, scaled = LazyLogits(x, weight), LazyLogits(x, weight) * 2
        student.argmax(-1)
    assert [one.sum().requires_grad for one in (student, teacher, scaled)] == [True, False, False]


def test_the_keyword_does_not_reach_the_head_of_another_model(tiny):
    model, other = tiny(), tiny()
    patch(model)
    patch(other)
    hidden = model.model(IDS, skip_logits=True).last_hidden_state
    assert type(other.lm_head(hidden)) is torch.Tensor
