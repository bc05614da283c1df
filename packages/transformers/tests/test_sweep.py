"""Every causal LM of the installed transformers that can be made tiny, and other models, around `patch`.

In float32 any difference in what is computed shows, so there the attention ops' references take their place.
In bfloat16 the ops themselves check their arguments, and on a GPU the kernels are held to float32.
"""

import copy
import warnings

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tileops.attention import GQADenseLseFwdOp, GQAVarlenLseFwdOp
from tileops.transformers import attention, patch

# Each has something that the others lack. The rest run at the nightly tier.
EVERYDAY = ("deepseek_v3", "gemma2", "gemma3_text", "gpt2", "gpt_oss", "llama4_text", "mixtral", "phi3")
ON_A_GPU = (*EVERYDAY, "gemma4_text", "glm4_moe", "minimax_m2", "ministral3", "qwen2_moe")
SIZES = {
    512: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd embed_dim emb_dim word_embed_proj_dim embedding_size out_hidden_size",
    32: """intermediate_size ffn_dim ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size
        intermediate_size_mlp shared_intermediate_size decoder_ffn_dim encoder_ffn_dim kv_lora_rank d_ff dff
        q_lora_rank moe_shared_expert_intermediate_size expert_ffn_hidden_size global_head_dim""",
    16: """head_dim v_head_dim hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim
        mamba_chunk_size chunk_size state_size mamba_d_state ssm_state_size d_kv""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    6: "sliding_window attention_chunk_size index_topk",
    4: """num_attention_heads n_head n_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads""",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads",
    1: """n_group topk_group first_k_dense_replace pad_token_id bos_token_id eos_token_id
        decoder_start_token_id""",
    0: "num_kv_shared_layers",
}
# A model needs these, and some configs have None for them.
NEEDED = ("head_dim", "num_key_value_heads", "n_routed_experts", "num_experts_per_tok")
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
LAYER_COUNTS = (
    "num_hidden_layers",
    "num_layers",
    "n_layer",
    "n_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
)
EAGER_DIFFERS = ("moshi", "recurrent_gemma")
MOST_PARAMETERS = 20_000_000
IDS = torch.randint(3, 256, (2, 13), generator=torch.Generator().manual_seed(0))
PADDED = (torch.arange(13) >= torch.tensor([[0], [4]])).long()


def tiny_settings(config):
    """Return a config's sizes made small, with four layers that are of as many kinds as may be."""
    given = config.to_dict()
    tiny = {name: size for name, size in TINY.items() if type(given.get(name)) is int}
    tiny |= {name: TINY[name] for name in NEEDED if given.get(name, 0) is None}
    layers = next((given[name] for name in LAYER_COUNTS if type(given.get(name)) is int), None)
    tiny |= {name: 4 for name in LAYER_COUNTS if type(given.get(name)) is int}
    for name, value in given.items():
        if isinstance(value, list) and len(value) == layers and layers > 4:
            tiny[name] = [*value[:3], next((kind for kind in value if kind not in value[:3]), value[3])]
    if "qk_rope_head_dim" in tiny:
        tiny["num_key_value_heads"] = 4
        tiny.pop("head_dim", None)
    parts = {name: getattr(config, name) for name in config.sub_configs}
    return tiny | {
        name: {"model_type": part.model_type, **tiny_settings(part)}
        for name, part in parts.items()
        if isinstance(part, PreTrainedConfig)
    }


def tiny_model(kind, auto=AutoModelForCausalLM, **changes):
    config = AutoConfig.for_model(kind, **tiny_settings(AutoConfig.for_model(kind)) | changes)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        if auto.from_config(copy.deepcopy(config), **options).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = auto.from_config(config, **options).eval()
    for weight in model.parameters():  # Away from 0 and 1, and large enough for attention to tell keys apart.
        weight.data += torch.randn_like(weight) / 10
    return model


def gradients_of(loss, model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([one.flatten() for one in torch.autograd.grad(loss, weights, materialize_grads=True)])


def logits_and_gradients(model):
    ids = IDS.to(model.device)
    out = model(input_ids=ids, labels=ids, use_cache=False)
    return [out.logits, out.loss, gradients_of(out.loss, model)]


@torch.no_grad()
def padded_logits(model):
    ids, mask = IDS.to(model.device), PADDED.to(model.device)
    return [model(input_ids=ids, attention_mask=mask, use_cache=False).logits[mask == 1]]


@torch.no_grad()
def logits_after_a_cache(model):
    ids, mask = IDS.to(model.device), PADDED.to(model.device)
    cache = model(input_ids=ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True).past_key_values
    return [model(input_ids=ids[:, -1:], attention_mask=mask, past_key_values=cache).logits]


@torch.no_grad()
def packed_logits(model):
    """Some models let one document see another, unless they are patched or have FlashAttention."""
    positions = torch.arange(13).expand(2, -1) % 9
    logits, others = (
        model(input_ids=ids, position_ids=positions, use_cache=False).logits
        for ids in (IDS, torch.cat([IDS[:, :9] + 1, IDS[:, 9:]], 1))
    )
    assert torch.allclose(logits[:, 9:], others[:, 9:], atol=1e-4 if logits.dtype == torch.float32 else 0.1)
    return [logits]


def decoded_logits(model):
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "pad_token_id": 1}
    out = model.generate(
        IDS, attention_mask=PADDED, output_logits=True, return_dict_in_generate=True, **options
    )
    return list(out.logits)


def outcomes(model, runs):
    """Return the results of those runs that the model is able to make."""
    found = {}
    for run in runs:
        try:
            results = run(model)
        except Exception:
            continue
        if all(result.isfinite().all() for result in results):
            found[run] = results
    return found


def use_references(monkeypatch):
    def through(op):
        def call(*inputs, return_lse, dropout_p=0, **params):
            assert (return_lse, dropout_p) == (True, 0)
            return op(**params).reference(*inputs)

        return call

    monkeypatch.setattr(attention, "HALF_DTYPES", (torch.float32,))
    monkeypatch.setattr(attention, "computes_in_half", lambda dtype, device: True)
    monkeypatch.setattr(attention, "dense_attention", through(GQADenseLseFwdOp))
    monkeypatch.setattr(attention, "varlen_attention", through(GQAVarlenLseFwdOp))


def are_close(results, truths):
    return all(
        (one - truth).norm() <= 1e-3 * truth.norm() for one, truth in zip(results, truths, strict=True)
    )


def assert_patch_changes_nothing(model, expected, monkeypatch):
    half, with_sdpa = copy.deepcopy(model).bfloat16(), copy.deepcopy(model)
    in_half = outcomes(half, [run for run in expected if run is not packed_logits])
    with monkeypatch.context() as context:
        use_references(context)
        report = patch(model)
        for run, truths in expected.items():
            if not are_close(found := run(model), truths):
                # In a few models, transformers' eager attention differs from its default one.
                with_sdpa.set_attn_implementation("sdpa")
                assert are_close(found, run(with_sdpa)), run.__name__
                assert model.config.model_type in EAGER_DIFFERS
    patch(half)
    for run, theirs in in_half.items():
        for found, other in zip(run(half), theirs, strict=True):
            assert (found.shape, found.dtype) == (other.shape, other.dtype), run.__name__
            assert found.isfinite().all(), run.__name__
    return report


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=pytest.mark.full if kind in EVERYDAY else pytest.mark.nightly)
        for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    ],
)
def test_a_causal_lm_computes_what_it_did(kind, monkeypatch):
    warnings.simplefilter("ignore")
    try:
        model = tiny_model(kind)
    except Exception as error:
        assert kind not in EVERYDAY
        pytest.skip(f"it cannot be made tiny: {error!r:.100}")
    expected = outcomes(model, (logits_and_gradients, padded_logits, packed_logits, decoded_logits))
    if not expected:
        assert kind not in EVERYDAY
        pytest.skip("it does not run when it is tiny")
    assert assert_patch_changes_nothing(model, expected, monkeypatch).replaced


def assert_as_near_to_float32_as_unpatched(model, runs, device):
    unpatched = model.to(device, torch.bfloat16)
    exact, patched = copy.deepcopy(unpatched).float(), copy.deepcopy(unpatched)
    assert patch(patched).replaced
    for run in runs:
        for ours, theirs, truth in zip(run(patched), run(unpatched), run(exact), strict=True):
            assert (ours - truth).norm() <= 2 * (theirs - truth).norm() + 2**-7 * truth.norm(), run.__name__


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("kind", ON_A_GPU)
def test_a_causal_lm_on_the_kernels(kind, monkeypatch):
    for name in "num_experts_per_tok", "top_k_experts":  # All of them, so that rounding cannot pick another.
        monkeypatch.setitem(TINY, name, TINY["num_experts"])
    runs = logits_and_gradients, padded_logits, logits_after_a_cache
    assert_as_near_to_float32_as_unpatched(tiny_model(kind), runs, "cuda")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def with_an_image(tokens, **inputs):
    ids = torch.tensor([[5, 6, *[300] * tokens, 7, 8]])
    return {"input_ids": ids, **inputs}


def qwen_image(patch_size):
    inputs = with_an_image(
        4, pixel_values=noise(16, 6 * patch_size**2), image_grid_thw=torch.tensor([[1, 4, 4]])
    )
    inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = torch.tensor(
        [0, 8]
    )  # The vision tower gets them too.
    return inputs | {"mm_token_type_ids": (inputs["input_ids"] == 300).int()}


def qwen_changes(kind, **vision):
    parts = tiny_settings(AutoConfig.for_model(kind))
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    parts["text_config"] |= {"rope_parameters": rope}
    parts["vision_config"] |= vision
    return parts | {"image_token_id": 300}


OTHERS = {
    "bert": lambda: ({}, {"input_ids": IDS, "attention_mask": PADDED}),
    "vit": lambda: ({"image_size": 32}, {"pixel_values": noise(2, 3, 32, 32)}),
    "t5": lambda: ({}, {"input_ids": IDS, "attention_mask": PADDED, "decoder_input_ids": IDS[:, :5]}),
    "whisper": lambda: (
        {"max_source_positions": 10},
        {"input_features": noise(2, 80, 20), "decoder_input_ids": IDS},
    ),
    "qwen2_5_vl": lambda: (qwen_changes("qwen2_5_vl", fullatt_block_indexes=[1]), qwen_image(14)),
    "qwen3_vl": lambda: (qwen_changes("qwen3_vl", deepstack_visual_indexes=[1]), qwen_image(16)),
    "mistral3": lambda: (
        {"image_token_index": 300},
        with_an_image(4, pixel_values=noise(1, 3, 64, 64), image_sizes=torch.tensor([[64, 64]])),
    ),
}


def other_model_and_run(kind):
    changes, inputs = OTHERS[kind]()

    def states_and_gradients(model):
        given = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        states = model(**{name: x.to(model.device) for name, x in given.items()}).last_hidden_state
        loss = (states * noise(*states.shape).to(model.device)).sum()
        return [states, gradients_of(loss, model)]

    return tiny_model(kind, AutoModel, **changes), states_and_gradients


@pytest.mark.full
@pytest.mark.parametrize("kind", OTHERS)
def test_an_encoder_or_a_multimodal_model_computes_what_it_did(kind, monkeypatch):
    model, run = other_model_and_run(kind)
    replaced = set(assert_patch_changes_nothing(model, {run: run(model)}, monkeypatch).replaced.values())
    assert {"Linear", "attention"} <= replaced
    assert any("Norm" in kind for kind in replaced)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("kind", OTHERS)
def test_an_encoder_or_a_multimodal_model_on_the_kernels(kind):
    model, run = other_model_and_run(kind)
    assert_as_near_to_float32_as_unpatched(model, [run], "cuda")
