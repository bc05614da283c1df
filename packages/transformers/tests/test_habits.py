"""What people do with a model works after `patch` as it did before."""

import pickle
from types import MethodType

import pytest
import torch
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

from tileops.core import building_for, dispatch, stated_facts
from tileops.transformers import generate, patch, unpatch

IDS = torch.randint(512, (3, 48), generator=torch.Generator().manual_seed(1))
DOCUMENTS = IDS[0].split([20, 28])


def error(found, truth):
    return ((found.float() - truth).norm() / truth.norm()).item()


def gradients(model, loss):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([one.flatten() for one in torch.autograd.grad(loss, weights)]).float()


def patched(model):
    patch(model)
    return model


def packed(device, *, offsets):
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    batch = collate([{"input_ids": one.tolist()} for one in DOCUMENTS])
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in batch.items()}


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("offsets", [True, False])
@pytest.mark.parametrize("kind", ["qwen3", "mistral"])
def test_packed_documents_stay_apart(tiny, kind, device, offsets, use_cache):
    truth = tiny(kind, device, torch.float32)
    alone = [truth(one[None].to(device), labels=one[None].to(device)) for one in DOCUMENTS]
    logits = torch.cat([out.logits for out in alone], 1)
    expected = gradients(truth, (19 * alone[0].loss + 27 * alone[1].loss) / 46)
    for model, tolerance in ((tiny(kind, device), 0.05), (truth, 1e-3)):
        with dispatch.recording() as choices:
            out = patched(model)(**packed(device, offsets=offsets), use_cache=use_cache)
        assert error(out.logits, logits) < tolerance
        assert error(gradients(model, out.loss), expected) < tolerance
        is_on_varlen = "GQAVarlenLseFwdOp" in {choice.op for choice in choices}
        assert is_on_varlen == (device == "cuda" and model is not truth)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("rows", "pads"), [(1, 0), (1, 2), (2, 0)])
@torch.no_grad()
def test_offsets_may_end_early_or_come_with_padding_or_rows(tiny, dtype, rows, pads):
    ids, positions = IDS[:rows, :12], torch.arange(12)[None] % 6
    expected = tiny(dtype=torch.float32)(ids[:, 6:10]).logits
    mask = (torch.arange(12) < 12 - pads)[None] if pads else None
    out = patched(tiny(dtype=dtype))(ids, mask, positions, cu_seq_lens_q=torch.tensor([0, 6, 10]))
    assert error(out.logits[:, 6:10], expected) < 0.05


@torch.no_grad()
def test_beside_a_mask_positions_mark_no_documents(tiny):
    model, inputs = tiny(), (IDS, torch.ones_like(IDS), torch.arange(48)[None] % 6)
    expected = model(*inputs).logits.float()
    assert error(patched(model)(*inputs).logits, expected) < 0.05


def test_hooks_on_the_tables_and_on_one_norm_take_effect(tiny):
    def hook(module, inputs, output):
        output[1].zero_()

    model = tiny(dtype=torch.float32)
    model.model.rotary_emb.register_forward_hook(hook)
    model.model.layers[0].self_attn.q_norm.register_forward_hook(lambda module, inputs, output: -output)
    expected = model(IDS).logits
    patch(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert error(model(IDS).logits, expected) < 0.05


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
@pytest.mark.parametrize("kind", ["qwen3", "qwen3_moe", "qwen3_5_text", "granitemoehybrid"])
def test_every_backward_hook_runs(tiny, kind, register):
    """Tensor parallelism sums the gradients of the heads' norms in one."""
    model, ran = tiny(kind).train(), []
    patch(model)
    for name, module in model.named_modules():
        if not module._modules:
            getattr(module, register)(lambda *_, name=name: ran.append(name))

    def hooks_of_a_step():
        ran.clear()
        model(IDS, labels=IDS, skip_logits=True).loss.backward()
        return set(ran)

    patched = hooks_of_a_step()
    unpatch(model)
    assert patched == hooks_of_a_step()
    assert "lm_head" in patched
    assert len(generate(model.eval(), IDS[:1, :8], max_new_tokens=2)[0]) == 2


def test_the_loss_has_a_functional_gradient(tiny):
    model = tiny(dtype=torch.float32)

    def loss(weight):
        return torch.func.functional_call(model, {"lm_head.weight": weight}, IDS, {"labels": IDS}).loss

    expected = torch.func.grad(loss)(model.lm_head.weight)
    patch(model)
    assert error(torch.func.grad(loss)(model.lm_head.weight), expected) < 1e-4


def test_offsets_take_the_varlen_kernels(tiny):
    model = patched(tiny("gemma3_text", "meta"))
    with building_for(stated_facts(90), compile=False), dispatch.recording() as choices:
        model(**packed("meta", offsets=True))
    assert {choice.op for choice in choices if "GQA" in choice.op} == {"GQAVarlenLseFwdOp"}


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_recomputes_the_same_documents(tiny, reentrant):
    found = []
    for checkpointing in (False, True):
        model = patched(tiny()).train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(**packed("cpu", offsets=False)).loss.backward()
        found.append(model.model.layers[0].self_attn.k_proj.weight.grad)
    assert torch.equal(*found)


def test_a_finite_mask_over_whole_rows_gives_eagers_gradients(tiny, device):
    ids = IDS.to(device)
    seen = torch.ones(48, 48, device=device).tril().bool() & (torch.arange(48, device=device) >= 40)

    def run(model):
        mask = torch.where(seen, 0, torch.finfo(model.dtype).min).to(model.dtype).expand(3, 1, -1, -1)
        return gradients(model, model(ids, attention_mask=mask, labels=ids).loss)

    truth = tiny("qwen3", device, torch.float32)
    truth.set_attn_implementation("eager")
    assert error(run(patched(tiny("qwen3", device))), run(truth)) < 0.05


@pytest.mark.parametrize("retain", [False, True])
def test_the_logits_may_be_overwritten_before_the_backward_pass(tiny, device, retain):
    model, ids = patched(tiny("qwen3", device)), IDS.to(device)
    expected = gradients(model, model(ids, labels=ids).loss)
    out = model(ids, labels=ids)
    (out.logits.data if retain else out.logits).div_(0.7)
    if retain:
        out.loss.backward(retain_graph=True)
    assert error(gradients(model, out.loss), expected) < 1e-3


def test_logits_that_are_not_overwritten_are_not_copied(tiny, device):
    out = patched(tiny("qwen3", device))(IDS.to(device), labels=IDS.to(device))
    address = torch._C._data_address(out.logits)
    out.loss.backward()
    assert out.logits.data_ptr() == address


@torch.no_grad()
def test_the_rotary_embedding_and_a_layer_may_be_called_directly(tiny):
    model, positions = tiny(), torch.arange(48)[None]
    x = model.model.embed_tokens(IDS)

    def run():
        cos, sin = model.model.rotary_emb(x[:1, :1], positions)
        tables = (cos, sin), (cos, sin.flip(-1)), model.model.rotary_emb(x[0], position_ids=positions)
        layers = [model.model.layers[0](x, position_embeddings=one) for one in tables]
        return cos, sin, *layers, model.model.norm(hidden_states=x), model.model.layers[0].mlp(x=x)

    expected = run()
    patch(model)
    found = run()
    assert all(map(torch.equal, found[:2], expected[:2]))
    assert max(error(one, other.float()) for one, other in zip(found, expected, strict=True)) < 0.02


def test_attention_weights_are_returned_and_the_model_saves(tiny, tmp_path):
    model = tiny()
    model.set_attn_implementation("eager")
    expected = model(IDS, output_attentions=True).attentions
    assert error(patched(model)(IDS, output_attentions=True).attentions[1], expected[1].float()) < 0.05
    unpatch(model)
    model.config.output_attentions = True
    assert "output_attentions" in patch(model).left["attention"]
    assert error(model(IDS).attentions[1], expected[1].float()) < 0.05
    model.save_pretrained(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="eager"
    ).config.output_attentions


def test_a_peft_model_is_patched_inside(tiny):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    adapters = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny(), adapters)
    out = model(IDS, labels=IDS)
    expected = gradients(model, out.loss)
    inner = "base_model.model.model.layers.0"
    assert {f"{inner}.self_attn", f"{inner}.mlp", f"{inner}.mlp.up_proj.base_layer"} <= patch(
        model
    ).replaced.keys()
    assert error(gradients(model, model(IDS, labels=IDS).loss), expected) < 0.05
    with torch.no_grad():
        assert error(model(IDS).logits, out.logits.float()) < 0.05
    unpatch(model)
    assert torch.equal(model(IDS).logits, out.logits)


def test_a_compiled_model_is_patched_inside(tiny):
    assert "_orig_mod.lm_head" in patch(torch.compile(tiny(), backend="eager")).replaced


@pytest.mark.full
def test_layers_may_be_compiled_one_by_one(tiny):
    model = patched(tiny("mistral"))
    calls = [{"input_ids": IDS, "attention_mask": IDS > 99}, packed("cpu", offsets=False)]
    expected = [model(**call, use_cache=False).logits for call in calls]
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="eager")
    for call, logits in zip(calls, expected, strict=True):
        assert torch.equal(model(**call, use_cache=False).logits, logits)


def test_an_exported_model_takes_any_length(tiny):
    model, ids = patched(tiny(num_hidden_layers=1)), torch.arange(48).view(2, 24)
    shapes = {"input_ids": {1: torch.export.Dim("tokens", max=4096)}, "use_cache": None}
    exported = torch.export.export(model, (ids,), {"use_cache": False}, dynamic_shapes=shapes).module()
    found, expected = (one(ids[:, :9], use_cache=False).logits.float() for one in (exported, model))
    assert (found - expected).norm() < 2**-6 * expected.norm()


def test_a_hub_kernel_is_no_obstacle(tiny):
    """The `kernels` package binds one like this, to each module whose ``kernel_condition`` holds."""
    model = tiny()
    expected = generate(model, IDS[:1], max_new_tokens=2)
    for module in (model.model.norm, model.model.layers[0].mlp.act_fn):
        vars(module).update(forward=MethodType(type(module).forward, module), _kernel_repo="a repository")
    assert generate(model, IDS[:1], max_new_tokens=2) == expected
    assert not patch(model).left
    assert "forward" not in vars(model.model.norm)
    assert not type(model.model.norm).kernel_condition(model.model.norm)


def test_with_another_sdpa_in_force_that_one_is_called(tiny, monkeypatch):
    """So torch's ``context_parallel`` gets to exchange the keys between its ranks."""
    model, calls, sdpa = patched(tiny()), [], torch.nn.functional.scaled_dot_product_attention

    def sharded(*inputs, **options):
        calls.append((options["attn_mask"], options["is_causal"]))
        return sdpa(*inputs, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sharded)
    model(IDS)
    assert calls == [(None, True)] * 2


def test_generate_works_after_checkpointing_was_enabled(tiny):
    model = tiny()
    expected = generate(model, IDS[:1], max_new_tokens=2)
    model.gradient_checkpointing_enable()
    assert generate(model, IDS[:1], max_new_tokens=2) == expected


@pytest.mark.parametrize(
    "name", ["", "model", "model.rotary_emb", "model.embed_tokens", "model.norm", "lm_head"]
)
def test_generate_skips_no_hook(tiny, name):
    model = tiny()
    model.get_submodule(name).register_forward_hook(lambda module, inputs, output: None)
    with pytest.raises(ValueError, match="hooks"):
        generate(model, IDS[:1], max_new_tokens=1)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_a_model_that_was_pickled_by_class_name_loads(tiny, kind):
    """Version 0.1.0 named the class of a patched module as an attribute of `patching`."""
    model = patched(tiny(kind, "meta", **({"mlp_only_layers": [0]} if "moe" in kind else {})))
    for module in model.modules():
        if hasattr(module, "original") and not hasattr(module, "self_attn"):  # It patched no whole layer.
            stored = f"ctileops.transformers.patching\n{type(module).__name__}\n.".encode()
            assert pickle.loads(stored) is type(module)
    assert pickle.loads(b"ctileops.transformers.layers\ncausal_loss\n.") is model.loss_function
