"""What the plugin needs of the GPU and of the engine's settings. Each check returns its reason, or None."""

from typing import Any

import torch

from tileops.core import DeviceFacts
from tileops.core.device import facts_of
from vllm import envs
from vllm.platforms import current_platform

ARCH = 90
DTYPES: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16)

_DRAFTERS = ("draft_model", "eagle", "eagle3", "mtp")
_BACKENDS = ("gdn_prefill_backend", "kda_prefill_backend", "decode_backend")
_ONLY_RECURRENT = "KimiLinearForCausalLM"  # Its MLA and its GEMMs are its own.
_PLAIN_MODELS = ("vllm.models.nemotron_h", "vllm.models.qwen3_5")


def gpu() -> DeviceFacts | None:
    """Return the facts of this worker's GPU, if it is NVIDIA's."""
    return facts_of(torch.device("cuda")) if current_platform.is_cuda() else None


def first_reason(reasons: dict[str, Any]) -> str | None:
    """Return the first key whose value is true."""
    return next((reason for reason, holds in reasons.items() if holds), None)


def engine_refusal(config: Any, model_config: Any) -> str | None:
    """Return why no part of the model can run on tileops."""
    facts = gpu()
    if facts is None or facts.arch != ARCH:
        found = current_platform.device_name if facts is None else f"sm_{facts.arch}"
        return f"it needs a Hopper GPU (sm_{ARCH}), and this is {found}"
    offload = config.offload_config
    speculative = config.speculative_config
    is_drafter = speculative is not None and model_config is not config.model_config
    return first_reason(
        {
            f"it needs bfloat16 or float16, got {model_config.dtype}": model_config.dtype not in DTYPES,
            "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "vLLM's monokernel is on": config.kernel_config.monokernel,
            "vLLM has kernels of its own for this model": _is_specialized(model_config),
            "the drafter is of an untested kind": is_drafter and speculative.method not in _DRAFTERS,
        }
    )


def _is_specialized(model_config: Any) -> bool:
    """The models under ``vllm.models`` reach into their backends and weights, but for the plain ones."""
    names = {
        *model_config.architectures,
        *(getattr(model_config.hf_text_config, "architectures", None) or ()),
    }
    names.discard(_ONLY_RECURRENT)
    modules = [getattr(model_config.registry.models.get(name), "module_name", "") for name in names]
    return any(one.startswith("vllm.models.") and one not in _PLAIN_MODELS for one in modules)


def _splits_context(parallel: Any) -> bool:
    return bool(parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1)


def attention_refusal(config: Any, model_config: Any) -> str | None:
    """Return why no layer can have our attention backend."""
    attention = config.attention_config
    speculative = config.speculative_config
    return first_reason(
        {
            "another attention backend is chosen": attention.backend or attention.backend_per_kind,
            "attention is not causal": attention.use_non_causal or model_config.is_diffusion,
            "attention within images is bidirectional": model_config.is_mm_prefix_lm,
            "the window spares a prefix": model_config.rswa_window is not None,
            "KV sharing's fast prefill is on": config.cache_config.kv_sharing_fast_prefill,
            "context parallelism is on": _splits_context(config.parallel_config),
            "adaptive verification is on": speculative and speculative.enable_adaptive_verification,
        }
    )


def recurrent_refusal(config: Any, model_config: Any) -> str | None:
    """Return why no recurrent layer can run on our kernels."""
    extras = config.additional_config if isinstance(config.additional_config, dict) else {}
    mamba = config.mamba_config
    needs_checkpoints = (
        config.cache_config.enable_prefix_caching and not config.scheduler_config.enable_chunked_prefill
    )
    is_chosen = mamba.backend.name != "TRITON" or any(extras.get(key, "auto") != "auto" for key in _BACKENDS)
    return first_reason(
        {
            "speculative decoding rolls states back": config.speculative_config is not None,
            "the model does not generate": model_config.runner_type == "pooling",
            "prefix caching is on without chunked prefill": needs_checkpoints,
            "ReplaySSM is on": config.cache_config.use_replayssm,
            "another recurrent backend is chosen": is_chosen,
            "states are rounded stochastically": mamba.enable_stochastic_rounding,
            "a decode must give the bits of a prefill": envs.VLLM_BATCH_INVARIANT,
            "context parallelism is on": _splits_context(config.parallel_config),
        }
    )


def linear_refusal(config: Any, model_config: Any) -> str | None:
    """Return why no linear layer can run on our GEMMs."""
    return first_reason(
        {
            "another linear backend is chosen": config.kernel_config.linear_backend != "auto",
            "vLLM has GEMMs of its own for this model": _ONLY_RECURRENT in model_config.architectures,
        }
    )


def decoder_refusal(config: Any) -> str | None:
    """Return why no layer can be fused. LoRA and microbatching live in the modules that it bypasses."""
    return first_reason(
        {
            "LoRA is on": config.lora_config is not None,
            "microbatching is on": config.parallel_config.use_ubatching,
        }
    )


def experts_refusal(config: Any) -> str | None:
    """Return why no layer with experts can be fused."""
    parallel = config.parallel_config
    is_spread = parallel.enable_expert_parallel or parallel.data_parallel_size > 1
    return first_reason(
        {
            "another MoE backend is chosen": config.kernel_config.moe_backend != "auto",
            "expert or data parallelism is on": is_spread or parallel.enable_eplb,
            "the routed experts are to be returned": config.aux_output_config.enabled,
        }
    )
