"""From an architecture's adapter to fused layers over vLLM's weights.

The adapter reads transformers' model on the meta device, which gives a decoder without weights. Each of its
tensors has a name there, by which it is found among the modules that vLLM has built for the same layer.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tileops.transformers.decoder import Attention, Decoder, Experts, Layer
from tileops.transformers.decoder.linear import DenseWeights
from tileops.transformers.models import check_config, decoder_of
from tileops.vllm import linear, shards, support
from tileops.vllm.attention import TileopsAttention
from vllm.model_executor.layers.attention import Attention as AttentionLayer
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.models.utils import PPMissingLayer

ARCHITECTURES = (
    "Gemma2ForCausalLM",
    "Gemma3ForCausalLM",
    "Glm4MoeForCausalLM",
    "GptOssForCausalLM",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "MixtralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen2MoeForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
)
"""Those for which the tests show that vLLM calls its layers and lays out its weights as is assumed here."""

_FROM_TRANSFORMERS = ("TransformersForCausalLM", "TransformersMoEForCausalLM")
_MERGED = {("q_proj", "k_proj", "v_proj"): "qkv_proj", ("gate_proj", "up_proj"): "gate_up_proj"}


class Template(NamedTuple):
    """A decoder on the meta device, and the name of each of its tensors by its `id`."""

    architecture: str
    decoder: Decoder
    names: Mapping[int, str]


class Match(NamedTuple):
    """One of vLLM's layers that can be fused. Call ``bind`` once its weights are loaded."""

    module: nn.Module
    attention: TileopsAttention
    experts: list[Any]
    bind: Callable[[], Layer]


def template_of(config: Any, model_config: Any) -> Template:
    """Return what the adapter says of a model, or raise `ValueError` with why it cannot be fused."""
    if reason := support.decoder_refusal(config):
        raise ValueError(reason)
    own = copy.deepcopy(model_config.hf_config)
    name = (own.architectures or [type(own).__name__])[0]
    if name not in ARCHITECTURES:
        raise ValueError(f"{name} has no fused layers")
    kind = next((kind for kind in check_config(own).MODELS if kind.__name__ == name), None)
    if kind is None or type(own) is not kind.config_class or getattr(own, "llama_4_scaling", None):
        raise ValueError(f"the config is not that of transformers' {name}")
    vars(own).pop("quantization_config", None)
    with torch.device("meta"):
        model = kind._from_config(own, dtype=torch.bfloat16, attn_implementation="eager")
    with torch.device(config.device_config.device):
        model.model.rotary_emb = type(model.model.rotary_emb)(own)
    decoder = decoder_of(model)
    if decoder.max_length is not None and model_config.max_model_len > decoder.max_length:
        raise ValueError(f"the rotary embedding changes past {decoder.max_length} tokens")
    names = {id(tensor): key for key, tensor in chain(model.named_parameters(), model.named_buffers())}
    return Template(name, decoder, names)


def matches_of(model: Any, template: Template, config: Any) -> list[Match]:
    """Return this rank's layers, or raise `ValueError` with why one cannot be fused. It changes nothing."""
    if type(model).__name__ not in (template.architecture, *_FROM_TRANSFORMERS):
        raise ValueError(f"{type(model).__name__} has no fused layers")
    matches = [
        _Matcher(module, template.names).match(layer)
        for module, layer in zip(model.model.layers, template.decoder.layers, strict=True)
        if not isinstance(module, PPMissingLayer)
    ]
    if any(match.experts for match in matches) and (reason := support.experts_refusal(config)):
        raise ValueError(reason)
    return matches


class _Matcher:
    """Finds the parts of one layer. Each method returns a function that makes its part after loading."""

    def __init__(self, module: nn.Module, names: Mapping[int, str]) -> None:
        self._module = module
        self._names = names
        self._modules = dict(module.named_modules(remove_duplicate=False))
        self._tensors = dict(chain(module.named_parameters(remove_duplicate=False), module.named_buffers()))
        self._attention = self._only(AttentionLayer)
        self._experts: list[Any] = []
        self._unused = set(module.parameters()) - set(self._attention.parameters())

    def match(self, layer: Layer) -> Match:
        if not isinstance(self._attention, TileopsAttention):
            raise ValueError("its attention is vLLM's")
        bind = self._part(layer)
        if unused := [name for name, tensor in self._module.named_parameters() if tensor in self._unused]:
            raise ValueError(f"the adapter has no use for {unused[0]}")
        return Match(self._module, self._attention, self._experts, bind)

    def _part(self, part: Any) -> Callable[[], Any]:
        if isinstance(part, Tensor):
            return self._tensor(part)
        if not isinstance(part, tuple):
            return lambda: part
        if hasattr(part, "after_norm"):
            return self._merged(part)
        if isinstance(part, Experts):
            return self._routed(part)
        if isinstance(part, DenseWeights) and self._layer_name(part.weight).endswith("_proj"):
            layer = self._linear(self._layer_name(part.weight))
            if not isinstance(layer, RowParallelLinear):
                raise ValueError(f"{layer.prefix} is not parallel over its inputs")
            return partial(shards.row_parallel, layer)
        if isinstance(part, Attention):
            part = part._replace(kv_heads=self._attention.num_kv_heads)
        fields = [self._part(field) for field in part]
        make = getattr(type(part), "_make", tuple)
        return lambda: make(field() for field in fields)

    def _tensor(self, blank: Tensor) -> Callable[[], Tensor]:
        name = self._names[id(blank)]
        key = _nearest(name, self._tensors, least=2 if name.endswith((".weight", ".bias")) else 1)
        if self._tensors[key].element_size() < 2 or not self._tensors[key].is_floating_point():
            raise ValueError(f"{key} is quantized")
        self._unused.discard(self._tensors[key])
        owner, _, attribute = key.rpartition(".")
        return partial(getattr, self._modules[owner], attribute)

    def _merged(self, joined: Any) -> Callable[[], Any]:
        weights = [leaf for leaf in tree_leaves(joined) if isinstance(leaf, Tensor)]
        names = list(dict.fromkeys(map(self._layer_name, weights)))
        parts = tuple(name.rpartition(".")[2] for name in names)
        if parts not in _MERGED:
            raise ValueError(f"vLLM has no layer for {' and '.join(parts)}")
        return partial(shards.merged, self._linear(f"{names[0].rpartition('.')[0]}.{_MERGED[parts]}"))

    def _routed(self, blank: Experts) -> Callable[[], Any]:
        layer = self._only(RoutedExperts)
        if reason := shards.experts_refusal(layer):
            raise ValueError(reason)
        self._experts.append(layer)
        self._unused -= set(layer.parameters())
        return partial(shards.experts, layer, blank.activation)

    def _linear(self, name: str) -> Any:
        layer: Any = self._modules[_nearest(name, self._modules, least=1)]
        if not linear.is_plain(layer):
            method = type(getattr(layer, "quant_method", layer)).__name__
            raise ValueError(f"its {name.rpartition('.')[2]} is vLLM's, with {method}")
        self._unused -= set(layer.parameters())
        return layer

    def _layer_name(self, blank: Tensor) -> str:
        return self._names[id(blank)].rpartition(".")[0]

    def _only(self, kind: Any) -> Any:
        found = {module for module in self._modules.values() if isinstance(module, kind)}
        if len(found) != 1:
            raise ValueError(f"a layer has {len(found)} modules of {kind.__name__}")
        return found.pop()


def _nearest(name: str, named: Mapping[str, Any], least: int) -> str:
    """Return the key that ends in the most parts of ``name``. vLLM renames some of the outer modules."""

    def shared(key: str) -> int:
        pairs = zip(reversed(key.split(".")), reversed(name.split(".")), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    most = max(map(shared, named))
    keys = [key for key in named if shared(key) == most]
    if most < least or len({id(named[key]) for key in keys}) > 1:
        raise ValueError(f"vLLM's model has no one counterpart of {name}")
    return keys[0]
