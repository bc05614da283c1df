import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "head_dim": 64,
}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
OWN = {
    "llama": {
        "tie_word_embeddings": True,
        "rope_parameters": {**LLAMA3, "rope_theta": 5e5, "original_max_position_embeddings": 64},
    },
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {},
    "mistral": {"sliding_window": 20},
}
# Each token takes every expert but one, whose weight is slight, so a close call in the router changes little.
SPARSE = {"num_experts": 8, "num_experts_per_tok": 7, "moe_intermediate_size": 128, "norm_topk_prob": True}

# In the models with recurrent layers, each token takes every expert.
RECURRENT_FIRST = {"layer_types": ["linear_attention", "full_attention"]}
GDN = {
    **RECURRENT_FIRST,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 64),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EIGHT = {"num_experts_per_tok": 8, "moe_intermediate_size": 128}
SPARSE_GDN = {**GDN, **EIGHT, "num_experts": 8, "shared_expert_intermediate_size": 128}
MAMBA2 = {"mamba_n_heads": 16, "mamba_d_state": 64, "mamba_chunk_size": 16}
HYBRIDS = {
    "qwen3_5_text": GDN,
    "qwen3_5_moe_text": SPARSE_GDN,
    "qwen3_next": SPARSE_GDN,
    "kimi_linear": {
        **RECURRENT_FIRST,
        **EIGHT,
        **dict.fromkeys(("linear_head_dim", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 64),
        "linear_num_heads": 2,
        "num_key_value_heads": 4,
        "kv_lora_rank": 128,
        "num_local_experts": 8,
        "mlp_layer_types": ["dense", "sparse"],
    },
    "nemotron_h": {
        **EIGHT,
        "layers_block_type": ["mamba", "moe", "attention", "mlp"],
        "mamba_num_heads": 4,
        "n_groups": 2,
        "ssm_state_size": 64,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 128,
    },
    "granitemoehybrid": {
        **RECURRENT_FIRST,
        **MAMBA2,
        **dict.fromkeys(("intermediate_size", "shared_intermediate_size"), 128),
        "num_experts_per_tok": 8,
        "embedding_multiplier": 3.0,
        "logits_scaling": 2.0,
        "residual_multiplier": 0.75,
        "attention_multiplier": 0.0625,
    },
    "falcon_h1": {
        **MAMBA2,
        "mamba_d_ssm": 512,
        "mamba_n_groups": 2,
        "mlp_multipliers": [0.5, 1.5],
        "ssm_multipliers": [0.5, 1.5, 0.75, 1.25, 2.0],
        **dict.fromkeys(("lm_head_multiplier", "key_multiplier", "ssm_out_multiplier"), 0.5),
        **dict.fromkeys(("attention_in_multiplier", "ssm_in_multiplier"), 0.75),
        **dict.fromkeys(("embedding_multiplier", "attention_out_multiplier"), 1.5),
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {**EIGHT, "layer_types": ["conv", "full_attention"], "num_experts": 8, "num_dense_layers": 1},
}


@pytest.fixture(params=HYBRIDS)
def hybrid(request):
    return request.param


@pytest.fixture(params=OWN)
def kind(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])])
def device(request):
    return request.param


@pytest.fixture
def tiny():
    """Makes a random model whose weights are the same in every dtype, and none of them 0 or 1."""

    def make(kind="qwen3", device="cpu", dtype=torch.bfloat16, **changes):
        ids = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
        own = (OWN | HYBRIDS).get(kind, SPARSE if "moe" in kind else {})
        config = AutoConfig.for_model(kind, **SIZES | HEADS | ids | own | changes)
        if dtype == torch.float32:
            config._experts_implementation = "eager"
        model, generator = (
            AutoModelForCausalLM.from_config(config, dtype=dtype),
            torch.Generator().manual_seed(0),
        )
        for name, weight in model.named_parameters():
            values = torch.randn(weight.shape, generator=generator)
            if name.endswith("A_log"):  # A state is to last for many tokens.
                values = 16 * (values - 4)
            elif name.endswith(("conv1d.weight", "conv.conv.weight")):
                values = 8 * values
            weight.data.copy_((1 + values / 4 if "norm" in name else values / 16).bfloat16())
        return model.to(device).eval()

    return make


@pytest.fixture
def prompts():
    def make(*lengths):
        generator = torch.Generator().manual_seed(sum(lengths))
        return [torch.randint(512, (length,), generator=generator).tolist() for length in lengths]

    return make


# One model of each kind of experts. Each token takes them all, so that rounding cannot pick another.
ALL_EIGHT = {"num_local_experts": 8, "num_experts_per_tok": 8, "intermediate_size": 128}
MOE = {
    "qwen3_moe": {},
    "mixtral": ALL_EIGHT,
    "gpt_oss": ALL_EIGHT | {"sliding_window": 20},
    "llama4_text": ALL_EIGHT | {"intermediate_size_mlp": 512},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 8,
        "moe_intermediate_size": 128,
        "hidden_size_per_layer_input": 0,
        "global_head_dim": 64,
    },
    "nemotron_h": {
        "layers_block_type": ["attention", "moe"],
        "n_routed_experts": 8,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 128,
        "moe_shared_expert_intermediate_size": 128,
    },
}


@pytest.fixture(params=MOE)
def moe_kind(request):
    return request.param


@pytest.fixture
def sparse(tiny):
    def make(kind, *given, **changes):
        model = tiny(kind, *given, **MOE[kind] | changes)
        if kind == "gemma4_text":  # Its attention has no scale, and so would amplify each rounding.
            for layer in model.model.layers:
                layer.self_attn.q_norm.weight.data /= 8
        return model

    return make
