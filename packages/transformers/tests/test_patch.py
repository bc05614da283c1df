"""A patched model against the same one in float32. It may be off as much as transformers is in bfloat16."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache, StaticCache

from tileops.core import building_for, dispatch, stated_facts
from tileops.transformers import patch, unpatch


def batch(device, padding=None):
    ids = torch.randint(512, (3, 48), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(48) < torch.tensor([48, 31, 7] if padding else [48] * 3)[:, None]
    mask = mask.flip(1) if padding == "left" else mask
    return ids.to(device), mask.long().to(device)


def step(model, ids, mask, **options):
    """Return the logits of the real tokens, the loss and the gradients."""
    labels = ids.masked_fill((mask == 0) | (mask.cumsum(1) == 1), -100)
    out = model(ids, attention_mask=mask, labels=labels, use_cache=False, **options)
    return [out.logits[mask == 1], out.loss, *torch.autograd.grad(out.loss, list(model.parameters()))]


def assert_as_close(ours, theirs, truths):
    for at, (one, other, truth) in enumerate(zip(ours, theirs, truths, strict=True)):
        assert one.dtype == other.dtype
        assert (one - truth).norm() <= 1.5 * (other - truth).norm() + 2**-9 * truth.norm(), at


def three_ways(tiny, kind, device, run, **changes):
    truths, theirs = (run(tiny(kind, device, dtype, **changes)) for dtype in (torch.float32, torch.bfloat16))
    model = tiny(kind, device, **changes)
    patch(model)
    assert_as_close(run(model), theirs, truths)


@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_logits_and_gradients(tiny, kind, device, padding):
    three_ways(tiny, kind, device, lambda model: step(model.train(), *batch(device, padding)))


def test_biases_checkpointing_and_a_count_of_items(tiny):
    def run(model):
        model.gradient_checkpointing_enable()
        return step(model.train(), *batch("cpu"), num_items_in_batch=torch.tensor(1000))

    three_ways(tiny, "llama", "cpu", run, attention_bias=True, mlp_bias=True)


def test_packed_sequences_do_not_see_each_other(tiny, device):
    ids, positions = batch(device)[0], torch.arange(48, device=device)[None] % 20
    three_ways(
        tiny, "qwen3", device, lambda model: [model(ids, position_ids=positions, use_cache=False).logits]
    )


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("static", [False, True])
def test_a_cache_takes_chunks_and_single_tokens(tiny, kind, device, static, padding):
    ids, mask = batch(device, padding)

    @torch.no_grad()
    def run(model):
        cache = StaticCache(model.config, max_cache_len=64) if static else DynamicCache(config=model.config)
        spans = [(0, 16), (16, 46), (46, 47), (47, 48)]
        parts = [
            model(ids[:, a:b], attention_mask=mask[:, :b], past_key_values=cache).logits for a, b in spans
        ]
        return [torch.cat(parts, 1)[mask == 1]]

    three_ways(tiny, kind, device, run)


@pytest.mark.parametrize("cache", [None, "static"])
def test_the_models_own_generate_picks_likely_tokens(tiny, device, cache):
    (ids, mask), model = batch(device, "left"), tiny("qwen3", device)
    patch(model)
    out = model.generate(
        ids, attention_mask=mask, max_new_tokens=6, pad_token_id=0, cache_implementation=cache
    )
    mask = torch.nn.functional.pad(mask, (0, 6), value=1)
    logits = tiny("qwen3", device, torch.float32)(out, attention_mask=mask).logits[:, 47:-1]
    assert (logits.amax(-1) - logits.gather(-1, out[:, 48:, None])[..., 0]).max() < 0.1


def test_a_mask_that_generate_has_made_for_a_static_cache_is_handed_on(tiny):
    (ids, mask), model = batch("cpu", "left"), tiny("mistral", dtype=torch.float32)
    options = {"max_new_tokens": 3, "pad_token_id": 0, "cache_implementation": "static"}
    expected = model.generate(ids, attention_mask=mask, **options)
    patch(model)
    assert torch.equal(model.generate(ids, attention_mask=mask, **options), expected)


def test_float32_weights_with_and_without_autocast(tiny, device):
    model, inputs = tiny("qwen3", device, torch.float32), batch(device, "right")
    mixed = torch.autocast(device, torch.bfloat16)(step)
    truths, theirs = step(model, *inputs), mixed(model, *inputs)
    assert "float32" in str(patch(model))
    assert_as_close(mixed(model, *inputs), theirs, truths)
    torch.testing.assert_close(step(model, *inputs), truths, atol=1e-4, rtol=1e-3)


def test_compile_takes_the_whole_model(tiny, device):
    def run(model):
        torch.compiler.reset()
        if model.config._attn_implementation == "tileops":
            model.compile(fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
        with torch.no_grad():
            logits = model(batch(device)[0], use_cache=False).logits
        return [logits, *step(model, *batch(device, "right"))]

    three_ways(tiny, "qwen3", device, run)


@pytest.mark.parametrize(
    ("training", "ops"),
    [
        (False, {"QKVLinear", "GatedLinear", "Linear", "RMSNorm", "RoPE", "GQADenseLse"}),
        (True, {"SwiGLU", "Linear", "RMSNorm", "RoPE", "GQADenseLse"}),
    ],
)
def test_the_kernels_do_the_work(tiny, kind, training, ops):
    model = tiny(kind, "meta")
    patch(model)
    with (
        building_for(stated_facts(90), compile=False),
        dispatch.recording() as choices,
        torch.set_grad_enabled(training),
    ):
        model(torch.empty(2, 9, dtype=torch.int64, device="meta"))
    if kind == "qwen3":
        ops = ops - {"RoPE"} | {"FusedQKNormRoPE"}
    assert {choice.op.removesuffix("FwdOp") for choice in choices} == ops


def test_nothing_that_is_saved_changes_and_all_can_be_undone(tiny, kind, tmp_path):
    model, ids = tiny(kind), batch("cpu")[0]

    def state():
        model.save_pretrained(tmp_path)
        addresses = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
        return addresses, {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    before, classes, out = state(), list(map(type, model.modules())), model(ids, labels=ids)
    report = patch(model)
    assert patch(model) == report
    assert (report.replaced["model.layers.1.mlp.down_proj"], report.left) == ("Linear", {})
    assert "15 Linear" in str(report)
    assert state() == before
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(ids).logits, model(ids).logits)
    unpatch(model)
    assert list(map(type, model.modules())) == classes
    assert model.config._attn_implementation == "sdpa"
    again = model(ids, labels=ids)
    assert torch.equal(again.logits, out.logits)
    assert torch.equal(again.loss, out.loss)


def test_adapters_and_hooks_are_not_fused_away(tiny):
    class Adapted(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    @torch.no_grad()
    def run(model):
        first, second = model.model.layers
        first.self_attn.v_proj.__class__ = Adapted
        second.mlp.up_proj.register_forward_hook(lambda module, inputs, output: -output)
        return model(batch("cpu")[0], output_hidden_states=True).hidden_states

    three_ways(tiny, "qwen3", "cpu", run)


def test_nor_are_other_changes_to_a_layer(tiny):
    @torch.no_grad()
    def run(model):
        first, second = model.model.layers
        first.self_attn.is_causal, first.self_attn.k_proj.bias, first.mlp.gate_proj.bias = False, None, None
        second.mlp.act_fn = torch.nn.Tanh()
        return [model(batch("cpu")[0]).logits]

    three_ways(tiny, "llama", "cpu", run, attention_bias=True, mlp_bias=True)


def altered(model):
    attention = model.model.layers[1].self_attn
    attention.forward = attention.forward
    return model


@pytest.mark.parametrize(
    ("make", "name", "reason"),
    [
        (lambda tiny: tiny(hidden_act="relu"), "model.layers.0.mlp", "SiLU or a GELU"),
        (lambda tiny: tiny(head_dim=12), "model.layers.0.self_attn: heads", "head size of 12"),
        (lambda tiny: tiny(dtype=torch.float64), "all", "float64"),
        (lambda tiny: altered(tiny()), "model.layers.1.self_attn", "wrapped or altered"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_ops_cannot_compute_is_left_and_reported(tiny, make, name, reason):
    model = make(tiny)

    def logits():
        torch.manual_seed(0)
        return step(model, *batch("cpu", "left"))[0]

    expected = logits()
    assert reason in patch(model).left[name]
    assert (logits() - expected).norm() <= 0.02 * expected.norm()


@pytest.mark.parametrize("function", [patch, unpatch])
@pytest.mark.parametrize("model", ["gpt2", torch.nn.Linear(1, 1)], ids=str)
def test_only_a_model_of_transformers_is_taken(function, model):
    with pytest.raises(TypeError, match="must be a transformers PreTrainedModel"):
        function(model)
