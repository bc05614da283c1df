"""The decoding steps of a patched ``model.generate`` on a static cache, as a CUDA graph.

Transformers would compile them. A patched layer leaves a compiler nothing to fuse, and its guards and
wrappers keep the host busy for milliseconds at each step, while the GPU waits.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from tileops.transformers import attention
from tileops.transformers.engine.graphs import workspace_on
from tileops.transformers.parts.rotary import CACHE
from tileops.transformers.support import HALF_DTYPES, is_plain_tensor, is_unaltered
from transformers import PreTrainedModel, StaticCache, StaticLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

# Their forward passes never wait for the device, and keep no state on the host.
_MODELS = {
    f"transformers.models.{name.lower()}.modeling_{name.lower()}.{name}ForCausalLM"
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
}
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ARGUMENTS = {"input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep", "return_dict"}


def _can_capture(model: Any) -> bool:
    config, device = model.config, model.device
    return (
        f"{type(model).__module__}.{type(model).__qualname__}" in _MODELS
        and config._attn_implementation in attention.NAMES
        and config.rope_parameters["rope_type"] in _FIXED_ROPE_TYPES
        and not (model.training or config.output_hidden_states or config.output_attentions)
        and model.dtype in HALF_DTYPES
        and all(map(is_unaltered, model.modules()))
        and all(is_plain_tensor(weight) and weight.device == device for weight in model.parameters())
    )


def _is_a_step(cache: Any, inputs: dict[str, Any]) -> bool:
    """A layer with a window counts its tokens on the host."""
    return (
        type(cache) is StaticCache
        and not cache.offloading
        and all(type(layer) is StaticLayer and layer.is_initialized for layer in cache.layers)
        and {"input_ids", "return_dict"} <= inputs.keys() <= _ARGUMENTS
        and inputs["input_ids"].shape[1] == 1
        and inputs["return_dict"]
        and not torch.is_grad_enabled()
    )


class _Steps:
    """The model, for one call of ``generate``, during which no weight moves.

    The first step runs eagerly, and the second is captured.
    """

    def __init__(self, model: Any, compiled: Callable[..., Any]) -> None:
        self._model = model
        self._compiled = compiled
        self._cache: Any = None
        self._signature: Any = None
        self._key = object()
        self._inputs: list[Any] = []
        self._logits: Tensor | None = None

    def __call__(self, *given: Any, **named: Any) -> Any:
        inputs = {name: value for name, value in named.items() if value is not None}
        cache = inputs.pop(CACHE, None)
        if given or not _is_a_step(cache, inputs):
            return self._compiled(*given, **named)
        leaves, structure = tree_flatten(inputs)
        kinds = [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        # Beam search gives a cache new tensors.
        signature = kinds, structure, [(one.keys.data_ptr(), one.values.data_ptr()) for one in cache.layers]
        if cache is not self._cache or signature != self._signature:
            self._cache, self._signature, self._key, self._logits = cache, signature, object(), None
            self._inputs = [torch.empty_like(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        for kept, leaf in zip(self._inputs, leaves, strict=True):
            if isinstance(leaf, Tensor):
                kept.copy_(leaf)

        def step() -> None:
            logits = self._model(**tree_unflatten(self._inputs, structure), **{CACHE: cache}).logits
            self._logits = logits if self._logits is None else self._logits.copy_(logits)

        with workspace_on(inputs["input_ids"].device, waits=False) as workspace:
            workspace.run(self._key, step)
        logits: Any = self._logits
        return CausalLMOutputWithPast(logits=logits.clone(), **{CACHE: cache})


def _for_patched_models(get_compiled_call: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(get_compiled_call)
    def get_call(model: Any, compile_config: Any) -> Any:
        if compile_config is not None or model.device.type != "cuda" or not _can_capture(model):
            return get_compiled_call(model, compile_config)
        return _Steps(model, lambda *given, **named: get_compiled_call(model, None)(*given, **named))

    return get_call


# It has no extension point, and does as it did for a model that is not patched.
_base: Any = PreTrainedModel
_base.get_compiled_call = _for_patched_models(_base.get_compiled_call)
