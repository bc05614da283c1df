"""Finding a model's architecture, and checking that the model is nothing more than that."""

import sys
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tileops.transformers.attention import MOST_HEAD_SIZE, takes_head_size
from tileops.transformers.decoder import Attention, Decoder
from tileops.transformers.models import read
from tileops.transformers.quantized import QuantizedModule
from tileops.transformers.support import HALF_DTYPES, has_hooks, has_own_forward, is_unaltered, original_class
from transformers import PreTrainedModel

GROUP = "tileops.architectures"
_GENERIC = {nn.Linear, nn.Embedding, nn.ModuleList, nn.Conv1d, nn.Identity}
_RATES = ("A_log", "dt_bias", "D")
_ACTIVATIONS = ("transformers.activations", "torch.nn.modules.activation")


@cache
def architectures() -> dict[str, str]:
    """Return the name of each architecture's module, by the ``model_type`` of the text model."""
    own = {path.stem for path in Path(__file__).parent.glob("*.py")} - {"__init__", "read", "registry"}
    others = {entry.name: entry.module for entry in entry_points(group=GROUP)}
    return {name: f"{__package__}.{name}" for name in sorted(own)} | others


def check_config(config: Any) -> Any:
    """Return the architecture for a config, and raise `ValueError` if there is none."""
    model_type = config.get_text_config().model_type
    if model_type not in architectures():
        raise ValueError(f"model_type must be one of {', '.join(architectures())}, got {model_type!r}")
    return import_module(architectures()[model_type])


@torch.no_grad()  # A backward hook is then no obstacle.
def decoder_of(model: Any) -> Decoder:
    """Return the fused decoder over a model's own weights, if that computes what the model would."""
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers PreTrainedModel, got {type(model).__name__}")
    architecture = check_config(model.config)
    is_known = any(type(model).forward is kind.forward for kind in architecture.MODELS)
    if not (is_known and getattr(model.config, "is_causal", True)):
        names = " or ".join(kind.__name__ for kind in architecture.MODELS)
        raise ValueError(f"generate needs a causal {names}, got a {type(model).__name__}")
    try:
        sources = {kind.__module__ for kind in architecture.MODELS}
        _check_modules(model, sources, (*_RATES, *getattr(architecture, "IN_FLOAT32", ())))
        decoder: Decoder = architecture.decoder_of(model)
    except read.UnsupportedError as error:
        name = next(name for name, module in model.named_modules() if module is error.module)
        raise ValueError(f"generate needs {error} in {name or 'the model itself'}") from None
    mixers = [getattr(layer.mixer, "second", layer.mixer) for layer in decoder.layers]
    if decoder.chunk is not None and any(layer.mixer.states for layer in decoder.layers):
        raise ValueError("generate does not take chunked attention and recurrent layers in one model")
    for size in {mixer.head_size for mixer in mixers if isinstance(mixer, Attention)}:
        if not takes_head_size(size):
            raise ValueError(f"the head size must be a multiple of 8 up to {MOST_HEAD_SIZE}, got {size}")
    return decoder


def _check_modules(model: Any, sources: set[str], in_float32: tuple[str, ...]) -> None:
    """The decoder calls no module, so each must be of the architecture's own classes, without hooks."""
    text = read.text_model(model)
    like = text.get_input_embeddings().weight
    if like.dtype not in HALF_DTYPES and (like.dtype, like.device.type) != (torch.float32, "cpu"):
        raise ValueError(f"generate needs a model in bfloat16 or float16 on {like.device}, got {like.dtype}")
    unseen = "(it calls no module: merge any adapters, or use model.generate)"
    for outer in (model, *[child for child in model.children() if text in child.children()]):
        # The wrappers of accelerate's mixed precision and of torch.compile compute the same.
        is_same = "_original_forward" in vars(outer) or hasattr(outer.forward, "_torchdynamo_orig_callable")
        if has_hooks(outer) or (has_own_forward(outer) and not is_same):
            raise read.UnsupportedError(outer, f"the class's own forward and no hooks {unseen}")
    # The model masks a layer by its place in the list, and the decoder by the layer's own settings.
    kinds = list(getattr(text.config, "layer_types", None) or ())
    for layer, kind in zip(text.layers, kinds, strict=False):
        index = getattr(layer._modules.get("self_attn"), "layer_idx", None)
        if index is not None and index < len(kinds) and kinds[index] != kind:
            raise read.UnsupportedError(layer, f"{kind}, as the config's layer_types has it,")
    modules = [text, model.get_output_embeddings()]
    # An indexer has torch's layer norm, and transformers may keep the weights of its heads in float32.
    index_norms, head_weights = set(), set()
    for module in modules:
        if "weights_proj" in module._modules:
            index_norms.add(module._modules.get("k_norm"))
            head_weights.add(module.weights_proj)
        kind = original_class(module)
        is_quantized = isinstance(module, QuantizedModule)
        is_own = (
            kind in _GENERIC or kind.__module__ in (*sources, *_ACTIVATIONS) or _is_imported(kind, sources)
        )
        if module in index_norms:
            is_own = kind is nn.LayerNorm
        if not ((is_own or is_quantized) and is_unaltered(module)):
            raise read.UnsupportedError(module, f"transformers' own module and no hooks {unseen}")
        if not is_quantized:
            _check_weights(
                module, like, in_float32, is_scorer="top_k" in vars(module) or module in head_weights
            )
        modules += [child for child in module._modules.values() if child is not None]


def _is_imported(kind: type[nn.Module], sources: set[str]) -> bool:
    """Return whether the architecture takes this class from another one of transformers."""
    is_named = any(getattr(sys.modules[source], kind.__name__, None) is kind for source in sources)
    return is_named and kind.__module__.startswith("transformers.models.")


def _check_weights(module: nn.Module, like: Tensor, in_float32: tuple[str, ...], *, is_scorer: bool) -> None:
    """Norms, the layers that score experts or keys, and the parameters of these names may be in float32."""
    for name, weight in module._parameters.items():
        if weight is None:
            continue
        if type(weight) is not nn.Parameter or weight.device != like.device:
            raise read.UnsupportedError(module, f"plain weights on {like.device}")
        if weight.dtype != like.dtype:
            is_norm_or_scorer = name == "weight" and (weight.dim() == 1 or is_scorer)
            if not ((is_norm_or_scorer or name in in_float32) and weight.dtype == torch.float32):
                raise read.UnsupportedError(module, f"weights in {like.dtype}")
