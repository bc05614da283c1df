"""Loading a model: vLLM builds it and reads its weights, and what the ops can run is handed to them."""

import hashlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import distributions
from itertools import chain
from typing import Any

import torch
from torch import nn

from tileops import gemm
from tileops.core import set_batch_invariant
from tileops.vllm import attention, binding, fused, linear, mla, qwen3_5, recurrent, shards, support, warmup
from tileops.vllm.plugin import SWITCH, logger
from vllm import envs
from vllm.distributed.parallel_state import is_global_first_rank
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.models.interfaces import supports_multimodal

_CACHE_FACTOR = "TILEOPS_VLLM_LAYERS"
_RECURRENT_PARTS = recurrent.TileopsRecurrent, recurrent.TileopsNorm


def load(stock: Callable[..., Any], loader: Any, config: Any, model_config: Any, prefix: str) -> Any:
    """Stand in for ``BaseModelLoader.load_model``, which is ``stock``."""
    if reason := support.engine_refusal(config, model_config) or _compiler_refusal(config):
        if is_global_first_rank():
            logger.warning("tileops is off: %s.", reason.rstrip("."))
        return stock(loader, config, model_config, prefix)
    if envs.VLLM_BATCH_INVARIANT:
        set_batch_invariant(True)
    loading = _Loading(config, model_config)
    create = loader.create_model
    with _replaced(loader, "create_model", lambda **arguments: loading.create(create, arguments)):
        model = stock(loader, config, model_config, prefix)
    loading.finish(model)
    return model


class _Loading:
    """One model on its way in."""

    def __init__(self, config: Any, model_config: Any) -> None:
        self._config = config
        self._model_config = model_config
        self._reasons: dict[nn.Module, str] = {}
        self._matches: list[binding.Match] = []
        self._template: binding.Template | None = None
        self._unfused_because = ""
        try:
            self._template = binding.template_of(config, model_config)
        except ValueError as error:
            self._unfused_because = str(error)

    def create(self, create: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Build the model, and decide what is ours before vLLM arranges weights for its own kernels."""
        linear_refusal = support.linear_refusal(self._config, self._model_config)
        with ExitStack() as stack:
            stack.enter_context(_replaced(Attention, "__init__", self._attention_constructor()))
            stack.enter_context(_replaced(MLAAttention, "__init__", self._mla_constructor()))
            # MLA reads one quantized weight by itself, in the forms that vLLM's own kernels give it.
            if not (linear_refusal or self._model_config.use_mla):
                stack.enter_context(linear.kernels_first())
            model = create(**arguments)
        self._reasons |= recurrent.adopt_all(
            model, support.recurrent_refusal(self._config, self._model_config)
        )
        unbounded = _of_unbounded_inputs(model)
        for layer in linear.layers_of(model):
            if reason := linear_refusal or unbounded.get(layer):
                self._reasons[layer] = reason
            else:
                linear.adopt(layer)
        if self._template is not None:
            try:
                self._matches = binding.matches_of(model, self._template, self._config)
            except ValueError as error:
                self._unfused_because = str(error)
        for match in self._matches:
            for experts in match.experts:
                shards.keep_as_loaded(experts)
        return model

    def finish(self, model: nn.Module) -> None:
        """Fuse the layers, compile all that does not depend on the cache, and say what is ours."""
        if self._template is not None and self._matches:
            length = self._model_config.max_model_len
            fused.install(model, self._matches, self._template.decoder, self._config, length)
        bypassed = {module for match in self._matches for module in match.module.modules()}
        forwards = qwen3_5.adopt_all(model, self._config)
        bypassed |= {module for forward in forwards for module in forward.layer.mlp.modules()}
        bypassed |= recurrent.convolutions_of(model)
        linears = [layer for layer in linear.layers_of(model) if layer not in bypassed]
        ours = [layer for layer in linears if linear.kernel_of(layer) is not None]
        summary = self._summary(set(model.modules()) - bypassed, set(linears), len(forwards))
        if is_global_first_rank():
            logger.info("%s", summary)
        _key_compile_cache(summary)
        calls = chain(
            *(match.attention.fused.calls() for match in self._matches),
            *(forward.calls() for forward in forwards),
            *(linear.calls(layer, self._model_config.dtype) for layer in ours),
            *(part.calls() for part in model.modules() if isinstance(part, _RECURRENT_PARTS)),
        )
        warmup.compile_for(self._config, calls)

    def _attention_constructor(self) -> Callable[..., None]:
        """vLLM's choice of a backend does not see all that a layer asks for, such as ALiBi. This does."""
        construct = Attention.__init__
        refusal = support.attention_refusal(self._config, self._model_config)

        def __init__(layer: Any, *given: Any, **named: Any) -> None:
            construct(layer, *given, **named)
            arguments = _arguments(construct, layer, *given, **named)
            if reason := refusal or attention.refusal(layer, arguments, self._config):
                self._reasons[layer] = reason
            else:
                attention.adopt(layer, arguments)

        return __init__

    def _mla_constructor(self) -> Callable[..., None]:
        construct = MLAAttention.__init__
        refusal = support.attention_refusal(self._config, self._model_config)

        def __init__(layer: Any, *given: Any, **named: Any) -> None:
            arguments = _arguments(construct, layer, *given, **named)
            if reason := refusal or mla.refusal(layer, arguments, self._config):
                self._reasons[layer] = reason
            else:
                named["attn_backend"] = mla.TileopsMLABackend
            construct(layer, *given, **named)

        return __init__

    def _summary(self, unfused: set[Any], linears: set[Any], mlps: int) -> str:
        ours = Counter(dict.fromkeys(("fused decoder", "attention", "MLA", "recurrent", "MLP", "linear"), 0))
        ours["fused decoder"] = len(self._matches)
        ours["MLP"] = mlps
        theirs: Counter[tuple[str, str]] = Counter()
        for layer in unfused:
            if isinstance(layer, attention.TileopsAttention):
                ours["attention"] += 1
            elif isinstance(getattr(layer, "impl", None), mla.TileopsMLAImpl):
                ours["MLA"] += 1
            elif isinstance(layer, recurrent.TileopsRecurrent):
                ours["recurrent"] += 1
            elif isinstance(layer, MambaBase):
                theirs["recurrent", self._reasons.get(layer, f"no backend for {type(layer).__name__}")] += 1
            elif isinstance(layer, AttentionLayerBase):
                kind = "attention" if isinstance(layer, Attention) else type(layer).__name__
                theirs[kind, self._reasons.get(layer, "no backend for it")] += 1
            elif isinstance(layer, RoutedExperts):
                theirs["MoE", "ours need a fused layer"] += 1
            elif layer in linears and linear.kernel_of(layer) is not None:
                ours["linear"] += 1
            elif layer in linears:
                method = type(getattr(layer, "scheme", None) or layer.quant_method).__name__
                theirs["linear", self._reasons.get(layer, f"no kernel for this form of {method}")] += 1
            elif layer in self._reasons:
                theirs["norm", self._reasons[layer]] += 1
        runs = ", ".join(_layers(count, kind) for kind, count in ours.items() if count) or "no layer"
        sentences = [f"tileops runs {runs}."]
        if not self._matches:
            sentences.append(f"No layer is fused: {self._unfused_because}.")
        if kept := [f"{_layers(count, kind)} ({why})" for (kind, why), count in sorted(theirs.items())]:
            sentences.append(f"vLLM keeps {', '.join(kept)}.")
        return " ".join([*sentences, f"{SWITCH}=0 turns it off."])


def _arguments(function: Callable[..., Any], *given: Any, **named: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*given, **named)
    bound.apply_defaults()
    return bound.arguments


def _layers(count: int, kind: str) -> str:
    return f"{count} {kind} layer{'s' if count != 1 else ''}"


def _of_unbounded_inputs(model: Any) -> dict[nn.Module, str]:
    """Return the modules that may see more rows than a step has tokens, and so would compile later."""
    reasons = {}
    if supports_multimodal(model):
        others = set(model.modules()) - set(model.get_language_model().modules())
        reasons = dict.fromkeys(others, "outside the language model")
    for module in model.modules():
        if isinstance(module, MLAAttention):
            reasons[module.kv_b_proj] = "part of MLA"
    return reasons


def _compiler_refusal(config: Any) -> str | None:
    """Build one small kernel, so that a missing compiler shows while the model is still vLLM's own."""

    def trial(config: Any) -> None:
        x = warmup.blank(torch.bfloat16, 1, 256)
        gemm.linear(x, warmup.blank(x.dtype, 256, 256))

    try:
        warmup.compile_for(config, [(trial,)])
    except RuntimeError as error:
        return f"its kernels do not compile: {error}"
    return None


def _key_compile_cache(summary: str) -> None:
    """vLLM's compile cache is keyed on its own variables, and not on plugins. Make this one of those."""
    ours = sorted((one.name, one.version) for one in distributions() if one.name.startswith("tileops-"))
    earlier = envs.environment_variables.get(_CACHE_FACTOR, str)()  # That of a draft model's target.
    digest = hashlib.sha256(repr((earlier, summary, ours)).encode()).hexdigest()
    envs.environment_variables[_CACHE_FACTOR] = lambda: digest


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
