import gc
import importlib.util
import logging
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

# vLLM is to report nothing, and to find its own address without asking the network.
os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ENVIRON = dict(os.environ)
NO_VLLM = "no vLLM; `nox -s vllm` installs it"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "head_dim": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"sliding_window": 20}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 256}
RECURRENT_FIRST = {"layer_types": ["linear_attention", "full_attention"]}
GDN = RECURRENT_FIRST | {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
OWN = {
    "llama": {
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {**LLAMA3, "rope_theta": 5e5, "original_max_position_embeddings": 64},
    },
    "mistral": WINDOW,
    "gemma2": WINDOW | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gemma3_text": WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "glm4_moe": EXPERTS | {"n_routed_experts": 4, "routed_scaling_factor": 2.5, "use_qk_norm": True},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "kv_lora_rank": 256,
        **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 64),
    },
    "qwen3_5_text": GDN | {"mamba_ssm_dtype": "float32"},
    "qwen3_next": GDN | EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 64},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "mlp"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
    },
    "granitemoehybrid": MAMBA2 | RECURRENT_FIRST | {"num_local_experts": 0, "head_dim": 32},
    "falcon_h1": MAMBA2 | {"mamba_d_ssm": 256, "ssm_multipliers": [0.5, 1.5, 0.75, 1.25, 2.0]},
    "lfm2": {"layer_types": ["conv", "full_attention"], "head_dim": 32, "conv_dim": 128, "block_dim": 128},
    # Without MLA, whose kernels for this model need a GPU.
    "kimi_linear": {
        "layer_types": ["linear_attention"] * 2,
        "mlp_layer_types": ["dense"] * 2,
        "first_k_dense_replace": 2,
        "linear_attn_config": {
            "kda_layers": [1, 2],
            "full_attn_layers": [],
            "num_heads": 2,
            "head_dim": 32,
            "short_conv_kernel_size": 4,
        },
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "block_size": 16,
    "kv_cache_memory_bytes": 2**21,
    "disable_log_stats": False,
    "kernel_config": {"enable_jit_warmup": False},
}


def pytest_terminal_summary(terminalreporter):
    if count := sum(NO_VLLM in str(one.longrepr) for one in terminalreporter.stats.get("skipped", ())):
        terminalreporter.write_line(f"tileops: skipped {count} tests: {NO_VLLM}", yellow=True)


@pytest.fixture(scope="session")
def environ():
    """The variables for a vLLM in another process, which is to know nothing of `cpu_engine`."""
    if importlib.util.find_spec("vllm") is None:
        pytest.skip(NO_VLLM)
    return ENVIRON


@pytest.fixture(scope="session")
def vllm(environ, tmp_path_factory):
    os.environ["VLLM_CACHE_ROOT"] = str(tmp_path_factory.mktemp("vllm"))
    spec = importlib.util.spec_from_file_location("cpu_engine", Path(__file__).with_name("cpu_engine.py"))
    spec.loader.exec_module(importlib.util.module_from_spec(spec))
    return importlib.import_module("vllm")


@pytest.fixture
def log():
    """The lines that the plugin has logged."""
    lines = []

    def note(record):  # As a filter, since vLLM removes the handlers when it sets up its logging.
        lines.append(record.getMessage())
        return True

    logging.getLogger("vllm.tileops").addFilter(note)
    yield lines
    logging.getLogger("vllm.tileops").removeFilter(note)


@pytest.fixture
def tiny(tmp_path_factory):
    """Makes a random model in float32, with no weight of 0 or 1. It is saved in its ``folder``."""
    import transformers
    from transformers import AutoModelForCausalLM
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    def make(kind="qwen3", seed=0, sizes=SIZES, **changes):
        ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
        # Not by AutoConfig, with which vLLM registers classes of its own.
        config = getattr(transformers, CONFIG_MAPPING_NAMES[kind])(
            **sizes | ids | OWN.get(kind, {}) | changes
        )
        config._experts_implementation = "eager"
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        generator = torch.Generator().manual_seed(seed)
        for name, weight in model.state_dict().items():
            values = torch.randn(weight.shape, generator=generator)
            values = 1 + values / 4 if "norm" in name else values / 16
            values *= min(16 / config.hidden_size**0.5, 1) if weight.dim() == 2 else 1
            # A recurrent layer's result is to depend on its state, and that on tokens long past.
            values = 8 * values if weight.dim() == 3 and "conv" in name else values
            weight.copy_((16 * values - 4 if "A_log" in name else values).bfloat16())
        model.folder = tmp_path_factory.mktemp(kind)
        model.save_pretrained(model.folder)
        return model

    return make


@pytest.fixture
def engine(vllm, monkeypatch):
    """Starts an engine for a ``with`` block. Unless ``compiling`` is given, it skips the dry runs."""
    from vllm.distributed import cleanup_dist_env_and_memory

    from tileops.vllm import warmup

    compile_for = warmup.compile_for
    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # vLLM's many calls take most of a tiny model's start.

    @contextmanager
    def start(folder, compiling=None, **settings):
        monkeypatch.setattr(warmup, "building_together", compiling)
        monkeypatch.setattr(warmup, "compile_for", compile_for if compiling else lambda config, calls: None)
        llm = None
        try:
            llm = vllm.LLM(str(folder), **ENGINE | settings)
            yield llm
        finally:
            if llm is not None:
                llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()
            torch.compiler.reset()

    return start


@pytest.fixture
def prompts():
    def make(*lengths):
        generator = torch.Generator().manual_seed(sum(lengths))
        return [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]

    return make


@pytest.fixture
def complete(vllm):
    """Returns the requests' outputs, greedy and with the log-probabilities of the four likeliest tokens."""

    def run(llm, prompts, tokens=4, **options):
        settings = vllm.SamplingParams(temperature=0, max_tokens=tokens, logprobs=4, detokenize=False)
        return llm.generate(
            [{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False, **options
        )

    return run


@pytest.fixture
def differences():
    """Returns the outputs' log-probabilities less a model's. With ``of``, that model's take their place."""

    @torch.no_grad()
    def logprobs(model, output):
        ids = torch.tensor([[*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]]])
        logits = model(ids, use_cache=False).logits[0, len(output.prompt_token_ids) - 1 :]
        return logits.float().log_softmax(-1)

    def measure(outputs, model, of=None):
        found = []
        for output in outputs:
            truth = logprobs(model, output)
            other = None if of is None else logprobs(of, output)
            for at, likeliest in enumerate(output.outputs[0].logprobs):
                for token, entry in likeliest.items():
                    found.append((entry.logprob if of is None else other[at, token]) - truth[at, token])
        return torch.stack(found)

    return measure


@pytest.fixture
def error(differences):
    return lambda *given, **named: differences(*given, **named).abs().max().item()


class Allocations(TorchDispatchMode):
    """Notes the most elements of any new tensor."""

    most = 0

    def __torch_dispatch__(self, function, types, given=(), named=None):
        result = function(*given, **named or {})
        if isinstance(result, torch.Tensor) and not (function.is_view or function._schema.is_mutable):
            self.most = max(self.most, result.numel())
        return result


@pytest.fixture
def allocations():
    return Allocations


@pytest.fixture
def smollm(environ):
    """A model with real weights, in float32."""
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM

    try:
        folder = snapshot_download(SMOLLM, allow_patterns=["config.json", "tokenizer*", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{SMOLLM} cannot be fetched: {error}")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.folder = folder
    return model
