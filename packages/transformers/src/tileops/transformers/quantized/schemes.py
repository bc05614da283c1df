"""The formats of checkpoints: what their configs may say, and how a matrix is read from its tensors."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tileops import gemm
from tileops.tiles import ceil_div
from tileops.transformers.decoder.experts import Projection, Storage
from tileops.transformers.support import FLOAT_DTYPES, HALF_DTYPES
from transformers.quantizers.quantizers_utils import should_convert_module

Tensors = dict[str, Tensor]
"""The tensors of a matrix, by the last part of their names."""

FP8 = torch.float8_e4m3fn

_BLOCK = 128
_MX_BLOCK = 32
_GPTQ_V1_OFFSET = 0x11111111
_SUPPORTED = "FP8 weights and activations, 4-bit GPTQ, 4-bit AWQ (gemm) and MXFP4"


class Scheme(ABC):
    """A checkpoint's ``quantization_config``. The constructor refuses what the kernels cannot honour."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.settings = settings

    def skips(self, name: str) -> bool:
        """Return whether the config leaves the matrix of this name unquantized."""
        skipped = self.settings.get("modules_to_not_convert") or self.settings.get("ignored_layers")
        return not should_convert_module(name, skipped)

    @abstractmethod
    def layout(self, name: str, shape: tuple[int, ...]) -> Tensors:
        """Return meta tensors like those that store a weight of ``(..., outputs, inputs)``."""

    @abstractmethod
    def read(
        self, name: str, shape: tuple[int, ...], tensors: Tensors, dtype: torch.dtype
    ) -> tuple[Storage, Projection]:
        """Return the weight as the kernels take it, for a model in ``dtype``. The tensors may be on meta."""

    def _require(self, key: str, *allowed: Any, within: Mapping[str, Any] | None = None) -> None:
        """None among ``allowed`` stands for a key that is missing or empty."""
        value = (self.settings if within is None else within).get(key)
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed and not (None in allowed and value in ({}, [])):
            raise _unsupported(f"{self.settings['quant_method']} with {key}={value!r}")


class FineGrainedFP8(Scheme):
    """DeepSeek's and Qwen's FP8, with a scale for each block of 128 by 128, or one for the whole weight."""

    scale_name = "weight_scale_inv"
    input_scale_name = "activation_scale"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._require("activation_scheme", "dynamic", "static", None)
        self.is_static = str(settings.get("activation_scheme")).lower() == "static"
        self._require("fmt", "e4m3", "e4m3fn", "float8_e4m3fn", None)
        self._require("weight_block_size", [_BLOCK, _BLOCK], (_BLOCK, _BLOCK), None)
        self._require("weight_scale_semantics", None)  # GPTQModel's FP8 has reciprocals under the same name.

    def strategy(self, name: str) -> str:
        return "block" if self.settings.get("weight_block_size", True) else "tensor"

    def layout(self, name: str, shape: tuple[int, ...]) -> Tensors:
        *experts, outputs, inputs = shape
        blocks = ceil_div(outputs, _BLOCK), ceil_div(inputs, _BLOCK)
        scales = {"block": blocks, "channel": (outputs, 1), "tensor": (1, 1)}[self.strategy(name)]
        return {"weight": _meta(FP8, *shape), self.scale_name: _meta(torch.float32, *experts, *scales)}

    def read(
        self, name: str, shape: tuple[int, ...], tensors: Tensors, dtype: torch.dtype
    ) -> tuple[Storage, Projection]:
        strategy = self.strategy(name)
        if self.is_static:  # The kernels find a scale for each token.
            tensors = {field: one for field, one in tensors.items() if field != self.input_scale_name}
        scale = tensors.get(self.scale_name)
        if scale is not None:
            is_scalar = strategy == "tensor" and scale.numel() == 1
            tensors = tensors | {self.scale_name: scale.float().view(1, 1) if is_scalar else scale.float()}
        _check(name, tensors, self.layout(name, shape))
        weight, scale = tensors["weight"], tensors[self.scale_name]
        if strategy == "block":
            return "block", Projection(weight, scale)
        return "row", Projection(weight, scale.expand(*shape[:-1], 1).contiguous())


class CompressedTensors(FineGrainedFP8):
    """LLM Compressor's FP8, with a scale for each channel, block or weight, chosen by group of layers."""

    scale_name = "weight_scale"
    input_scale_name = "input_scale"

    def __init__(self, settings: Mapping[str, Any]) -> None:
        Scheme.__init__(self, settings)
        formats = "float-quantized", "naive-quantized"
        self._require("format", *formats, "mixed-precision")
        for key in "kv_cache_scheme", "transform_config":
            self._require(key, None)
        self._require("format", "dense", None, within=settings.get("sparsity_config") or {})
        self.groups = list((settings.get("config_groups") or {}).values())
        if not self.groups or not all(isinstance(group, Mapping) for group in self.groups):
            raise _unsupported(f"compressed-tensors with config_groups={settings.get('config_groups')!r}")
        for group in self.groups:
            self._require("format", *formats, None, within=group)
            self._require("output_activations", None, within=group)
            weights, inputs = group.get("weights") or {}, group.get("input_activations")
            for arguments in weights, inputs or weights:
                self._require("type", "float", within=arguments)
                self._require("num_bits", 8, within=arguments)
                self._require("symmetric", True, None, within=arguments)
            self._require("strategy", "channel", "block", "tensor", within=weights)
            self._require("block_structure", [_BLOCK, _BLOCK], f"{_BLOCK}x{_BLOCK}", None, within=weights)
            if not inputs:
                raise _unsupported("compressed-tensors with FP8 weights and unquantized activations")
            self._require("dynamic", True, False, None, within=inputs)
        self.is_static = not all(group["input_activations"].get("dynamic") for group in self.groups)

    def skips(self, name: str) -> bool:
        return any(_matches(name, one) for one in self.settings.get("ignore") or ()) or not self._group(name)

    def strategy(self, name: str) -> str:
        return str((self._group(name) or self.groups[0])["weights"]["strategy"])

    def _group(self, name: str) -> Any:
        """A name goes before a regular expression, and that before a class."""
        targets = [(target, group) for group in self.groups for target in group.get("targets", ())]
        targets.sort(key=lambda pair: (pair[0] == "Linear", pair[0].startswith("re:"), pair[0]))
        return next((group for target, group in targets if _matches(name, target)), None)


class AWQ(Scheme):
    """AutoAWQ's 4 bits, in its ``gemm`` layout: a word has eight outputs."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._require("bits", 4, None)
        for key in "version", "format", "checkpoint_format":
            self._require(key, "gemm", None)
        if settings.get("backend") == "llm-awq":
            raise _unsupported("awq with backend='llm-awq'")
        self._check_gptqmodel_settings()

    def skips(self, name: str) -> bool:
        skipped = self.settings.get("modules_to_not_convert") or ()
        return any(part in name for part in skipped) or self._settings_of(name) is None

    def layout(self, name: str, shape: tuple[int, ...]) -> Tensors:
        outputs, inputs = shape
        size = (self._settings_of(name) or self.settings).get("group_size", 128)
        size = inputs if size == -1 else min(size, inputs)
        if size < 1 or inputs % size or inputs % 64 or outputs % 8:
            raise _unsupported(f"{name}, an int4 weight of {outputs} by {inputs} in groups of {size},")
        return {
            "qweight": _meta(torch.int32, inputs, outputs // 8),
            "scales": _meta(torch.float16, inputs // size, outputs),
            "qzeros": _meta(torch.int32, inputs // size, outputs // 8),
        }

    def read(
        self, name: str, shape: tuple[int, ...], tensors: Tensors, dtype: torch.dtype
    ) -> tuple[Storage, Projection]:
        _check(name, tensors, self.layout(name, shape))
        return "int4", _repack(tensors["qweight"], tensors["scales"], tensors["qzeros"], "awq", dtype)

    def _check_gptqmodel_settings(self) -> None:
        for settings in self.settings, *filter(None, (self.settings.get("dynamic") or {}).values()):
            self._require("bits", 4, None, within=settings)
            self._require("pack_dtype", "int32", None, within=settings)
            self._require("rotation", None, within=settings)
            self._require("adapter", None, within=settings)

    def _settings_of(self, name: str) -> Mapping[str, Any] | None:
        """The first pattern of GPTQModel's ``dynamic`` that matches overrides settings, or skips a layer."""
        for pattern, overrides in (self.settings.get("dynamic") or {}).items():
            if re.match(pattern.removeprefix("-:").removeprefix("+:"), name):
                return None if pattern.startswith("-:") else {**self.settings, **overrides}
        return self.settings


class GPTQ(AWQ):
    """GPTQModel's and AutoGPTQ's 4 bits, v1 and v2, also with ``desc_act`` and ``dynamic``.

    A word has eight inputs, and ``g_idx`` has each input's group.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        Scheme.__init__(self, settings)
        self._require("bits", 4)
        self._require("is_marlin_format", False, None)
        for key in "format", "checkpoint_format":
            self._require(key, "gptq", "gptq_v2", None)
        formats = {str(settings[key]).lower() for key in ("format", "checkpoint_format") if settings.get(key)}
        if len(formats) > 1:
            raise _unsupported("gptq whose format and checkpoint_format differ")
        self.is_v2 = formats == {"gptq_v2"}
        self._check_gptqmodel_settings()

    def skips(self, name: str) -> bool:
        chosen = [one for group in self.settings.get("modules_in_block_to_quantize") or () for one in group]
        return super().skips(name) or bool(chosen and not name.endswith(tuple(chosen)))

    def layout(self, name: str, shape: tuple[int, ...]) -> Tensors:
        outputs, inputs = shape
        tensors = super().layout(name, shape) | {"qweight": _meta(torch.int32, inputs // 8, outputs)}
        if (self._settings_of(name) or self.settings).get("desc_act"):
            tensors["g_idx"] = _meta(torch.int32, inputs)
        return tensors

    def read(
        self, name: str, shape: tuple[int, ...], tensors: Tensors, dtype: torch.dtype
    ) -> tuple[Storage, Projection]:
        layout = self.layout(name, shape)
        groups = tensors.get("g_idx")
        if groups is not None:
            tensors = tensors | {"g_idx": groups.int()}
        _check(name, tensors, layout if groups is None else {"g_idx": _meta(torch.int32, shape[1])} | layout)
        qweight, scales, qzeros = tensors["qweight"], tensors["scales"], tensors["qzeros"]
        order = layout.get("g_idx") if qweight.is_meta else _order_of(name, groups, len(scales))
        if order is not None:
            qweight = _reorder_inputs(qweight, order)
        if self.is_v2:  # The op adds this to each word again, so any borrow comes back.
            qzeros = qzeros - _GPTQ_V1_OFFSET
        return "int4", _repack(qweight, scales, qzeros, "gptq", dtype)._replace(order=order)


class MXFP4(Scheme):
    """gpt-oss's experts: two e2m1 values a byte, and a power of two for each 32 inputs."""

    def skips(self, name: str) -> bool:
        return ".experts." not in name or super().skips(name)

    def layout(self, name: str, shape: tuple[int, ...]) -> Tensors:
        *leading, inputs = shape
        if len(leading) != 2 or inputs % _MX_BLOCK:
            raise _unsupported(f"{name}, an MXFP4 weight of {shape},")
        scales = *leading, inputs // _MX_BLOCK
        return {"blocks": _meta(torch.uint8, *scales, _MX_BLOCK // 2), "scales": _meta(torch.uint8, *scales)}

    def read(
        self, name: str, shape: tuple[int, ...], tensors: Tensors, dtype: torch.dtype
    ) -> tuple[Storage, Projection]:
        _check(name, tensors, self.layout(name, shape))
        return "mxfp4", Projection(tensors["blocks"], tensors["scales"])


_SCHEMES: dict[Any, type[Scheme]] = {
    "fp8": FineGrainedFP8,
    "compressed-tensors": CompressedTensors,
    "awq": AWQ,
    "gptq": GPTQ,
    "mxfp4": MXFP4,
}


def scheme_of(settings: Mapping[str, Any]) -> Scheme:
    """Return the scheme of a ``quantization_config``, or raise `ValueError` with what is not supported."""
    method = settings.get("quant_method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    if method not in _SCHEMES:
        raise _unsupported(f"quant_method={getattr(method, 'value', method)!r}")
    return _SCHEMES[method](settings)


def _unsupported(what: str) -> ValueError:
    return ValueError(f"{what} is not supported; tileops reads {_SUPPORTED}")


def _meta(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _matches(name: str, target: str) -> bool:
    if target.startswith("re:"):
        return re.match(target.removeprefix("re:"), name) is not None
    return target in (name, "Linear")


def _check(name: str, tensors: Tensors, layout: Tensors) -> None:
    if tensors.keys() != layout.keys():
        raise ValueError(f"{name} must be stored as {sorted(layout)} by its config, got {sorted(tensors)}")
    for field, wanted in layout.items():
        found = tensors[field]
        is_alike = found.dtype == wanted.dtype or {found.dtype, wanted.dtype} <= set(FLOAT_DTYPES)
        if found.shape != wanted.shape or not is_alike:
            raise ValueError(
                f"the {field} of {name} must be {tuple(wanted.shape)} in {wanted.dtype} by its config, "
                f"got {tuple(found.shape)} in {found.dtype}"
            )


def _repack(qweight: Tensor, scales: Tensor, qzeros: Tensor, layout: Any, dtype: torch.dtype) -> Projection:
    scales = scales if scales.dtype in HALF_DTYPES else scales.half()
    half = dtype if dtype in HALF_DTYPES else scales.dtype
    packed, factors = gemm.repack_int4(qweight, scales, qzeros, layout=layout, dtype=half)
    return Projection(packed, factors.to(dtype))


def _order_of(name: str, groups: Tensor | None, count: int) -> Tensor | None:
    """Return the inputs sorted by their groups, or None if they already are."""
    if groups is None:
        return None
    in_order = torch.arange(len(groups), device=groups.device) // (len(groups) // count)
    if bool((groups == in_order).all()):
        return None
    ordered, order = groups.sort(stable=True)
    if not bool((ordered == in_order).all()):
        raise ValueError(f"the g_idx of {name} must give each of {count} groups equally many inputs")
    return order.int()


def _reorder_inputs(qweight: Tensor, order: Tensor) -> Tensor:
    """Return GPTQ's words, with input ``order[j]`` in place ``j``."""
    words = qweight.new_zeros(qweight.shape)
    for position, inputs in enumerate(order.view(-1, 8).T):
        values = qweight[inputs // 8] >> (inputs % 8 * 4)[:, None] & 15
        words |= values << 4 * position
    return words
