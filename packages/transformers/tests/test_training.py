"""A patched layer under autograd, where it calls none of its norms and projections."""

import copy
import threading
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from tileops.core import Op, Program, plan, stated_facts
from tileops.core.memo import Memo
from tileops.core.planned import Planned
from tileops.core.program import programs_for
from tileops.transformers import building, patch
from tileops.transformers.training.projection import Gradients, Projection

IDS = torch.randint(512, (2, 24), generator=torch.Generator().manual_seed(0))


def gradients(model, **options):
    ids = IDS.to(model.device)
    model.zero_grad()
    model.train()(ids, labels=ids, use_cache=False, **options).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config, **options)


def only(*words):
    def freeze(model):
        for name, weight in model.named_parameters():
            weight.requires_grad = any(word in name for word in words)
        return model

    return freeze


@pytest.fixture
def calls(monkeypatch):
    counts, call = Counter(), Op.__call__

    def counting(op, *inputs, **named):
        counts[op.spec.name] += not inputs[0].is_meta  # A first step on a GPU has a dry run.
        return call(op, *inputs, **named)

    monkeypatch.setattr(Op, "__call__", counting)
    monkeypatch.setattr(Planned, "__call__", lambda planned, *given: planned._function(*given))
    return counts


@pytest.mark.parametrize(
    ("kind", "changes", "prepare"),
    [
        ("qwen3", {}, None),
        ("llama", {"attention_bias": True, "mlp_bias": True}, None),
        ("qwen3_moe", {}, None),
        ("qwen3", {}, lambda model: with_lora(model, autocast_adapter_dtype=False)),
        ("qwen2", {}, only("norm")),
        ("qwen2", {}, only("1.mlp.up_proj", "1.self_attn.k_proj.bias")),
    ],
    ids=["full", "biases", "experts", "lora", "norms", "two tensors"],
)
def test_each_gradient_is_as_near_to_float32_as_it_was(tiny, kind, changes, prepare, device):
    model = (prepare or (lambda model: model))(tiny(kind, device, **changes))
    exact, patched = copy.deepcopy(model).float(), copy.deepcopy(model)
    patch(patched)
    ours, theirs, truth = map(gradients, (patched, model, exact))
    errors = torch.tensor(
        [[(one[name] - true).norm() / true.norm() for name, true in truth.items()] for one in (ours, theirs)]
    )
    assert (errors[0] <= 1.5 * errors[1]).all()
    assert errors[0].mean() <= 1.1 * errors[1].mean()


def test_float32_adapters_under_autocast(tiny, device, calls):
    model = with_lora(tiny("qwen3", device))
    truth = gradients(copy.deepcopy(model).float())
    patch(model)
    calls.clear()
    with torch.autocast(device, torch.bfloat16):
        found = gradients(model)
    assert calls["GateInPlaceBwdOp"] == 2
    assert not calls["LoRALinearFwdOp"]
    for name, true in truth.items():
        assert found[name].dtype == torch.float32
        assert (found[name] - true).norm() < 2**-4 * true.norm()


def test_checkpointing_changes_no_bit_and_skips_the_last_gemm(tiny, device, calls):
    model = tiny("qwen3", device, num_hidden_layers=1, attention_dropout=0.25)
    patch(model)
    calls.clear()
    torch.manual_seed(0)
    plain = gradients(model)
    linears = calls.pop("LinearFwdOp")
    model.gradient_checkpointing_enable()
    torch.manual_seed(0)
    assert all(map(torch.equal, plain.values(), gradients(model).values()))
    assert calls["LinearFwdOp"] - linears == 6
    assert calls["GQADenseDropoutBwdOp"] == 2


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_second_backward_pass_gives_the_same_gradients(tiny, device, checkpointing):
    model = tiny("qwen3", device, num_hidden_layers=1).train()
    patch(model)
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    loss, weights = model(IDS.to(device), labels=IDS.to(device)).loss, list(model.parameters())
    first, second = (torch.autograd.grad(loss, weights, retain_graph=retain) for retain in (True, False))
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("has_adapters", [False, True])
def test_later_steps_run_from_plans_with_the_same_bits(tiny, has_adapters, monkeypatch):
    monkeypatch.setattr(plan, "_history", Memo())  # Each plan of an earlier test would delay the next one.
    model = tiny("qwen3", "cuda")
    model = with_lora(model, autocast_adapter_dtype=False) if has_adapters else model
    patch(model)
    first, *_ = [gradients(model) for _ in range(4)]
    for name in "forward", "to_rank":
        monkeypatch.setattr(Projection, name, None)
    monkeypatch.setattr(Gradients, "of", None)
    assert all(map(torch.equal, first.values(), gradients(model).values()))


@pytest.mark.gpu
def test_a_long_sequence_has_the_same_bits_if_torch_is_asked_for_them(tiny, monkeypatch):
    model, ids = tiny("qwen3", "cuda", num_hidden_layers=1).train(), IDS.cuda().repeat(1, 90)
    patch(model)

    def step():
        loss = model(ids, labels=ids, use_cache=False).loss
        return torch.autograd.grad(loss, model.model.layers[0].self_attn.q_proj.weight)[0].float()

    any_order = step()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert torch.equal(step(), step())
    assert (step() - any_order).norm() < 2**-6 * any_order.norm()


def test_a_layer_keeps_no_norms_output_nor_the_gates_product(tiny):
    """In hidden sizes a token: 2 for the inputs of the norms, 4.5 for attention, and 4 for the MLP."""
    kept = []
    for layers in 1, 2:
        model, storages = tiny("qwen3", num_hidden_layers=layers), {}
        patch(model)

        def pack(tensor, storages=storages):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            logits = model.train()(IDS, use_cache=False).logits
        assert logits.requires_grad
        kept.append(sum(storages.values()) - sum(weight.nbytes for weight in model.model.layers.parameters()))
    assert (kept[1] - kept[0]) / (IDS.numel() * 256 * 2) < 10.6


@pytest.mark.parametrize("name", ["input_layernorm", "self_attn.q_norm", "self_attn.v_proj", "mlp.act_fn"])
def test_a_module_with_a_hook_is_called(tiny, name):
    model, seen = tiny("qwen3"), []
    patch(model)
    model.model.layers[0].get_submodule(name).register_full_backward_hook(lambda *call: seen.append(call))
    assert all(grad.any() for grad in gradients(model).values())
    assert len(seen) == 1


def test_float32_biases_under_autocast(tiny):
    model = tiny("qwen2")
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data = weight.data.float()
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    expected = gradients(model)
    patch(model)
    for name, found in gradients(model).items():
        assert (found - expected[name]).norm() <= 0.05 * expected[name].norm() + 1e-4, name


def with_reentrant_lora(model):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return with_lora(model, autocast_adapter_dtype=False)


@pytest.mark.parametrize(
    ("kind", "prepare"), [("qwen3", only("")), ("qwen3_moe", only("")), ("qwen3", with_reentrant_lora)]
)
def test_a_dry_run_asks_for_the_kernels_of_a_step_and_leaves_no_trace(tiny, kind, prepare, monkeypatch):
    model, asked, saved = tiny(kind), set(), []
    prepare(model)
    model.train()
    patch(model)
    model.model.layers[0].register_forward_hook(lambda *_: pytest.fail("a user's hook has seen the dry run"))

    @contextmanager
    def noting(facts, progress):
        with programs_for(facts) as programs:
            yield
        asked.update(repr(program).partition("(")[0] for program in programs)

    monkeypatch.setattr(building, "building_together", noting)
    named = {"labels": IDS, "attention_mask": torch.ones_like(IDS), "skip_logits": True}
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        building.build_step(model, (IDS,), named, stated_facts(90), None)
    assert not saved
    assert asked >= {"backward_wgmma", "norm_grad", "row_norm_bwd", "logit_rows"}
    assert all(weight.grad is None for weight in model.parameters())


def test_a_dry_run_without_a_compiler_raises_nothing(tiny, monkeypatch, tmp_path):
    monkeypatch.setenv("TILEOPS_NO_COMPILE", "1")
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path))
    model = tiny(num_hidden_layers=1).train()
    patch(model)
    building.build_step(model, (IDS,), {}, stated_facts(90), None)
    assert not list(tmp_path.rglob("*.so"))


@pytest.mark.gpu
@pytest.mark.full
def test_a_first_step_builds_nothing_that_its_dry_run_has_not(tiny, monkeypatch):
    model, built, build = tiny("qwen3", "cuda", head_dim=40), {False: set(), True: set()}, Program.build
    patch(model)

    def noting(program, facts):
        name = threading.current_thread().name
        built[name.startswith("ThreadPool")].add(program)
        return build(program, facts)

    monkeypatch.setattr(Program, "build", noting)
    gradients(model, skip_logits=True)
    assert built[False]
    assert built[False] <= built[True]
