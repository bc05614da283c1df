"""Loading a quantized checkpoint, and building such a model from its config alone."""

import copy
import os
from typing import Any

import torch

from tileops.transformers.quantized import checkpoint
from tileops.transformers.quantized.quantizer import Quantizer, Settings, hide_parameters
from tileops.transformers.quantized.schemes import FP8, scheme_of
from tileops.transformers.support import FLOAT_DTYPES
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

_HUB_ARGUMENTS = (
    "cache_dir",
    "code_revision",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
_REFUSED_ARGUMENTS = ("quantization_config", "gguf_file", "tp_plan", "device_mesh", "distributed_config")


def load_quantized(name: str | os.PathLike[str], auto_class: Any = None, **kwargs: Any) -> Any:
    """Load a checkpoint in FP8, GPTQ, AWQ or MXFP4, as a model whose quantized layers run on the ops.

    Args:
        name: A name on the Hugging Face hub, or a folder.
        auto_class: The class whose ``from_pretrained`` is called. By default it is ``AutoModelForCausalLM``,
            or ``AutoModelForImageTextToText`` for a model that only has such a class.
        **kwargs: Those of ``from_pretrained``, such as ``device_map``. The ``dtype`` is bfloat16 by default,
            or float16 if the checkpoint's is.

    Raises:
        ValueError: The checkpoint is not quantized, or in a way that the kernels do not support. No weight
            has been read by then.
    """
    for argument in _REFUSED_ARGUMENTS:
        if kwargs.pop(argument, None) is not None:
            raise ValueError(f"load_quantized does not take {argument}")
    dtype = kwargs.pop("dtype", kwargs.pop("torch_dtype", None))
    hub = {key: kwargs.pop(key) for key in _HUB_ARGUMENTS if key in kwargs}
    config = kwargs.pop("config", None)
    if config is None or isinstance(config, (str, os.PathLike)):
        config, kwargs = AutoConfig.from_pretrained(
            config or name, return_unused_kwargs=True, **hub, **kwargs
        )
    config, stored = _without_settings(config)
    scheme_of(stored)
    if dtype in (None, "auto"):
        dtype = half_dtype_of(config)
    if (getattr(torch, dtype, None) if isinstance(dtype, str) else dtype) not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be bfloat16, float16 or, on the CPU, float32, got {dtype}")
    settings = Settings(stored, kwargs.get("key_mapping"))
    return (auto_class or auto_class_of(config)).from_pretrained(
        name, config=config, dtype=dtype, quantization_config=settings, **hub, **kwargs
    )


def auto_class_of(config: Any) -> Any:
    """Return the class that loads a model to generate text. Some, as Mistral 3, have no causal one."""
    causal: Any = AutoModelForCausalLM
    multimodal: Any = AutoModelForImageTextToText
    is_causal = type(config) in causal._model_mapping or causal.__name__ in getattr(config, "auto_map", ())
    return multimodal if not is_causal and type(config) in multimodal._model_mapping else causal


def half_dtype_of(config: Any) -> torch.dtype:
    """Return the 16-bit dtype in which such a model runs by default."""
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16


def is_quantized(config: Any) -> bool:
    return bool(_holders_of_settings(config))


@torch.no_grad()
def from_config(config: Any, dtype: torch.dtype, device: torch.device | str = "meta") -> Any:
    """Return the causal model that `load_quantized` would, with random weights unless it is on meta."""
    config, stored = _without_settings(config)
    quantizer = Quantizer(Settings(stored))
    quantizer.update_dtype(dtype)
    with torch.device("meta"):
        model: Any = auto_class_of(config).from_config(config, dtype=dtype)
    quantized: dict[str, Any] = {
        name: quantizer.dry_run(model, name, matrices)
        for name, matrices in checkpoint.configured_matrices(model, quantizer.scheme).items()
    }
    quantized = {name: module for name, module in quantized.items() if module is not None}
    if torch.device(device).type != "meta":
        for name, module in quantized.items():
            hide_parameters(model.get_submodule(name))
            _randomize(module.to_empty(device=device))
        model.to_empty(device=device).initialize_weights()
        model.tie_weights()
    for name, module in quantized.items():
        model.set_submodule(name, module)
    quantizer.attach(model)
    return model.eval()


def _holders_of_settings(config: Any) -> list[Any]:
    configs = config, config.get_text_config(decoder=True)
    return [one for one in configs if getattr(one, "quantization_config", None)]


def _without_settings(config: Any) -> tuple[Any, dict[str, Any]]:
    """Return a copy of a config, for which transformers picks no quantizer of its own, and what it said."""
    config = copy.deepcopy(config)
    if not (holders := _holders_of_settings(config)):
        raise ValueError("the checkpoint is not quantized: its config has no quantization_config")
    stored = dict(holders[0].quantization_config)
    for holder in holders:
        vars(holder).pop("quantization_config", None)
    return config, stored


def _randomize(module: Any) -> None:
    """Give a quantized module weights with a spread of about 0.02, as transformers initializes them."""
    for name, buffer in module.named_buffers():
        if name.endswith("bias"):
            buffer.zero_()
        elif name.endswith("order"):
            buffer.copy_(torch.rand(buffer.shape, device=buffer.device).argsort())
        elif not name.endswith("scale"):
            bits = buffer.view(torch.uint8).random_(256)
            if buffer.dtype == FP8:
                bits &= 0b10111111  # Below 2, and so never NaN.
        elif module.storage == "int4":
            buffer.copy_(buffer.new_tensor([0.02 / 4, 8]))
        else:
            buffer.fill_(127 - 7 if module.storage == "mxfp4" else 0.04)
