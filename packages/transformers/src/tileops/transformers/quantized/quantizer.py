"""The quantizer that transformers calls around its own loading, and when it saves.

Transformers loads what is not quantized, and sets memory aside on the right device for the rest. That is
then read a module at a time, so nothing depends on how a release of transformers converts weights.
"""

import copy
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from tileops.transformers.decoder.experts import form_of
from tileops.transformers.quantized import checkpoint, saving
from tileops.transformers.quantized.checkpoint import Matrices, Matrix
from tileops.transformers.quantized.modules import linear_of
from tileops.transformers.quantized.schemes import FineGrainedFP8, Tensors, scheme_of
from tileops.transformers.quantized.targets import check_sizes, is_experts, is_read_directly, is_router
from tileops.transformers.support import HALF_DTYPES, supports_fp8_and_grouped_gemm
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

METHOD = "tileops"

_RESERVED = "reserved_for_quantized"
_HIDDEN = "_hidden_parameters"


class Settings(QuantizationConfigMixin):
    """A checkpoint's ``quantization_config``, under a method's name that only `load_quantized` gives."""

    def __init__(self, stored: Mapping[str, Any], key_mapping: dict[str, str] | None = None) -> None:
        self.quant_method: Any = METHOD
        self.stored = dict(stored)
        self.key_mapping = key_mapping


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Transformers takes the checkpoint for an unquantized one, and so casts all that it loads itself."""

    def __init__(self, quantization_config: Settings, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.scheme = scheme_of(quantization_config.stored)
        self.refusal: str | None = None
        """Why the model cannot be saved."""
        self._key_mapping = quantization_config.key_mapping
        self._matrices: dict[str, Matrices] = {}
        self._dtype = torch.bfloat16

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self, *arguments: Any) -> bool:
        return True  # A refusal comes with its reason from `get_state_dict_and_metadata`.

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        self._dtype = dtype
        return dtype

    def validate_environment(self, *arguments: Any, device_map: Any = None, **_: Any) -> None:
        places = set(device_map.values()) if isinstance(device_map, Mapping) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("quantized layers cannot be offloaded to the CPU or to disk")
        if not all(supports_fp8_and_grouped_gemm(torch.device(place)) for place in places):
            raise ValueError("quantized layers need a Hopper GPU, or the CPU")

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files = kwargs.get("checkpoint_files") or [""]
        if not all(str(file).endswith(".safetensors") for file in files):
            raise ValueError("a quantized checkpoint must be in safetensors files")
        self._matrices = checkpoint.stored_matrices(model, files, self._key_mapping)
        if not self._matrices:
            raise ValueError("the config says that the checkpoint is quantized, but none of its layers is")
        for name, matrices in self._matrices.items():
            size = sum(one.nbytes for matrix in matrices.values() for one in matrix.tensors.values())
            module = model.get_submodule(name)
            self.dry_run(model, name, matrices)
            hide_parameters(module)
            module.register_buffer(_RESERVED, torch.empty(size, dtype=torch.uint8), persistent=False)
        # Transformers is not to report the tensors that it leaves to this class, under either name.
        stored = (matrix.name for matrices in self._matrices.values() for matrix in matrices.values())
        names = {re.sub(r"\b\d+\b", "0", name) for name in (*stored, *self._matrices)}
        patterns = {re.escape(name.partition(".")[2] or name).replace(r"\.0", r"\.\d+") for name in names}
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *(rf"{one}[._]" for one in patterns)}

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        devices = {name: model.get_submodule(name)._buffers.pop(_RESERVED).device for name in self._matrices}
        with ExitStack() as stack:
            files: dict[str, Any] = {}

            def fetch(device: torch.device, matrix: Matrix) -> Tensors:
                for file in {file for file, _ in matrix.places.values()} - files.keys():
                    files[file] = stack.enter_context(safe_open(file, "pt"))
                return {
                    field: files[file].get_tensor(key).to(device, copy=True)
                    for field, (file, key) in matrix.places.items()
                }

            for name, matrices in self._matrices.items():
                show_parameters(model.get_submodule(name))
                self._install(model, name, matrices, partial(fetch, devices[name]))
        self._matrices = {}
        self.attach(model)

    def dry_run(self, model: Any, name: str, matrices: Matrices) -> nn.Module | None:
        """Return a module's replacement on meta, or raise what reading it would. None if it stays."""
        module, dtype = model.get_submodule(name), self._dtype
        if _needs_floats(model, name):
            checkpoint.read_linear(module, matrices[""], self.scheme, _on_meta, dtype)
            return None
        quantized = checkpoint.read_module(module, matrices, self.scheme, _on_meta, dtype)
        width = form_of(module).sizes(module)[1] if is_experts(module) else module.in_features
        if dtype in HALF_DTYPES:
            check_sizes(name, quantized, width, dtype)
        else:  # The references that compute in float32 check nothing.
            check_sizes(name, copy.deepcopy(quantized).half(), width, torch.float16)
        return quantized

    def attach(self, model: Any) -> None:
        """Mark a model whose modules have been replaced as quantized, with the config that it is to save."""
        model.config.quantization_config = dict(self.scheme.settings)
        inner = Quantizer(Settings(self.scheme.settings))
        inner.refusal = "only the whole model can be saved, as the config names its layers"
        models: list[Any] = [one for one in model.modules() if isinstance(one, PreTrainedModel)]
        for one in models:
            one.hf_quantizer = self if one is model else inner
            one.config._is_quantized = True
        model.is_quantized = True
        model.quantization_method = METHOD

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, Any]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapters are saved.
            return None, {}
        if self.refusal:
            raise ValueError(self.refusal)
        return saving.state_dict_of(model, self.scheme), {}

    @torch.no_grad()
    def _install(self, model: Any, name: str, matrices: Matrices, fetch: Callable[[Matrix], Tensors]) -> None:
        module, dtype = model.get_submodule(name), self._dtype
        if _needs_floats(model, name):
            storage, projection = checkpoint.read_linear(module, matrices[""], self.scheme, fetch, dtype)
            module.weight = nn.Parameter(linear_of(storage, projection).matrix(dtype).to(module.weight.dtype))
            if getattr(module, "bias", None) is not None and projection.bias is not None:
                module.bias = nn.Parameter(projection.bias)
            self.refusal = f"the model cannot be saved, as {name} has been dequantized"
            return
        if "down_proj" in matrices and isinstance(self.scheme, FineGrainedFP8):
            self.refusal = "the model cannot be saved, as its FP8 experts were stored stacked"
        model.set_submodule(name, checkpoint.read_module(module, matrices, self.scheme, fetch, dtype))


def hide_parameters(module: nn.Module) -> None:
    """Keep a module's parameters on meta: nothing loads or moves them, and initializers still find them."""
    vars(module)[_HIDDEN] = dict(module._parameters)
    vars(module).update(module._parameters)
    module._parameters.clear()


def show_parameters(module: nn.Module) -> None:
    module._parameters.update(vars(module).pop(_HIDDEN))
    for name in module._parameters:
        del vars(module)[name]


def _on_meta(matrix: Matrix) -> Tensors:
    return matrix.tensors


def _needs_floats(model: Any, name: str) -> bool:
    """Return whether a quantized weight is to be dequantized: a router's, or one that the model reads."""
    module = model.get_submodule(name)
    parent, _, child = name.rpartition(".")
    tied = model.all_tied_weights_keys
    if is_experts(module):
        return False
    if f"{name}.weight" in (*tied, *tied.values()):
        raise ValueError(f"{name} is quantized, which a tied weight cannot be")
    if is_router(model.get_submodule(parent), child) and "weight" in module._parameters:
        return True
    if not isinstance(module, nn.Linear):
        raise ValueError(f"{name} is quantized, which a {type(module).__name__} cannot be")
    return type(module) is not nn.Linear or is_read_directly(model, name)
