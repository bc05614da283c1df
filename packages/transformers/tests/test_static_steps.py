"""A patched ``model.generate`` with a static cache, whose steps are a CUDA graph."""

import pytest
import torch
from transformers import CompileConfig, StaticCache
from transformers.masking_utils import causal_mask_function, sdpa_mask

from tileops.transformers import masks, patch, static_steps, unpatch

IDS = torch.randint(1, 512, (2, 9), generator=torch.Generator().manual_seed(0))
OPTIONS = {"max_new_tokens": 8, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}


def logits_of(model, pads, **options):
    mask = torch.arange(9) >= torch.tensor([[0], [pads]])
    inputs = {"input_ids": IDS.to(model.device), "attention_mask": mask.long().to(model.device)}
    return torch.stack(model.generate(**inputs, cache_implementation="static", **OPTIONS, **options).logits)


def as_on_a_gpu(model):
    """Transformers compiles nothing on the CPU."""
    model._valid_auto_compile_criteria = lambda inputs, config: not config.disable_compile
    model.get_compiled_call = lambda config: static_steps._Steps(model, compiled=None)


@pytest.mark.parametrize("pads", [0, 4])
def test_the_steps_give_the_bits_of_eager_ones_and_follow_the_weights(tiny, kind, device, pads):
    windows = {"mistral": {"sliding_window": None}, "qwen2": {"use_sliding_window": False}}
    model, passes = tiny(kind, device, **windows.get(kind, {})), []
    patch(model)
    assert static_steps._can_capture(model)
    if device == "cpu":
        as_on_a_gpu(model)
    for _ in range(2):
        assert torch.equal(logits_of(model, pads), logits_of(model, pads, disable_compile=True))
        model.model.norm.weight.data = 2 * model.model.norm.weight.data
    assert "_compiled_call" not in vars(model)

    forward = type(model.model).forward
    with pytest.MonkeyPatch.context() as context:
        context.setattr(type(model.model), "forward", lambda *a, **k: passes.append(1) or forward(*a, **k))
        logits_of(model, pads)
    assert len(passes) == (8 if device == "cpu" else 3)  # The prefill, an eager step, and the capture.


def add_hook(model):
    model.model.layers[1].mlp.register_forward_hook(lambda *_: None)


def subclass(model):
    model.__class__ = type(type(model).__name__, (type(model),), {})


def scale_rope_by_length(model):
    model.config.rope_parameters["rope_type"] = "dynamic"


@pytest.mark.parametrize("change", [add_hook, subclass, scale_rope_by_length, unpatch, torch.nn.Module.train])
def test_a_model_that_may_need_the_host_is_left_to_the_compiler(tiny, change):
    model = tiny("qwen3")
    patch(model)
    assert static_steps._can_capture(model)
    change(model)
    assert not static_steps._can_capture(model)


@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "tokens", "options"),
    [("mistral", 1, {}), ("qwen3", 2, {}), ("qwen3", 1, {"output_hidden_states": True})],
)
def test_so_is_a_window_a_chunk_or_a_call_for_more_outputs(tiny, kind, tokens, options):
    model = tiny(kind)
    patch(model)
    cache = StaticCache(model.config, max_cache_len=64)
    model(IDS, **{static_steps.CACHE: cache})
    steps = static_steps._Steps(model, lambda **_: "compiled")
    assert (
        steps(input_ids=IDS[:, :tokens], return_dict=True, **{static_steps.CACHE: cache}, **options)
        == "compiled"
    )


@pytest.mark.gpu
def test_a_compile_config_is_followed(tiny):
    model, graphs = tiny("qwen3", "cuda"), []
    patch(model)
    config = CompileConfig(backend=lambda graph, inputs: graphs.append(graph) or graph, mode=None)
    logits_of(model, 4, compile_config=config)
    assert graphs


@pytest.mark.parametrize("padded", [None, 6, 12, 15])
@pytest.mark.parametrize("offset", [0, 2])
def test_the_mask_of_a_step_is_that_of_transformers(padded, offset):
    padding = (
        None if padded is None else torch.rand(3, padded, generator=torch.Generator().manual_seed(0)) > 0.3
    )
    sizes = {
        "batch_size": 3,
        "q_length": 1,
        "kv_length": 10,
        "q_offset": torch.tensor(5),
        "kv_offset": offset,
    }
    call = {"mask_function": causal_mask_function, "attention_mask": padding, "allow_is_causal_skip": False}
    assert torch.equal(masks.causal_or_dense(**sizes, **call), sdpa_mask(**sizes, **call))
