"""A layer's experts as the MoE ops take them, and reading them from a module."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from tileops import moe
from tileops.core import shared_op
from tileops.transformers.parts import probe
from tileops.transformers.parts.base import arguments_of
from tileops.transformers.quantized import QuantizedModule
from tileops.transformers.support import (
    HALF_DTYPES,
    activation_of,
    is_plain_tensor,
    is_unaltered,
    original_class,
)

MOST_EXPERTS = 1024
MOST_CHOSEN = 32

Storage = Literal["plain", "transposed", "row", "block", "int4", "mxfp4"]
"""Unquantized, as ``(outputs, inputs)`` or the other way round; FP8 with a scale a row or a block; 4 bits."""


class Projection(NamedTuple):
    """A weight, or one for each expert. In int4, ``scale`` has `gemm.repack_int4`'s factors."""

    weight: Tensor
    scale: Tensor | None = None
    bias: Tensor | None = None
    order: Tensor | None = None


class Experts(NamedTuple):
    """The activation says how the rows of ``gate_up`` are laid out; see `moe.FusedMoEExpertsFwdOp`."""

    gate_up: Projection
    down: Projection
    activation: str = "silu"
    storage: Storage = "plain"

    def __call__(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        residual: Tensor | None = None,
        weight_input: bool = False,
    ) -> Tensor:
        """Return ``residual`` plus the experts of each token. ``weights`` scales their outputs or inputs."""
        op, tensors = self.op_and_weights(weight_input)
        apply = op if x.dtype in HALF_DTYPES else op.reference
        orders = (self.gate_up.order, self.down.order) if self.storage == "int4" else ()
        y: Tensor = apply(x, weights, ids, *tensors, residual, *orders)
        return y

    def op_and_weights(self, weight_input: bool = False) -> tuple[Any, tuple[Tensor | None, ...]]:
        """Return the op, and its inputs between ``ids`` and ``residual``."""
        params: dict[str, Any] = {"activation": self.activation, "weights_on_input": weight_input}
        kind: Any = moe.FusedMoEExpertsFwdOp
        if self.storage == "int4":
            kind = moe.FusedMoEExpertsInt4FwdOp
        elif self.storage == "mxfp4":
            kind = moe.FusedMoEExpertsMXFP4FwdOp
        elif self.storage == "transposed":
            params["transposed"] = True
        elif self.storage == "row":
            params["per"] = "row"
        first, second = self.gate_up, self.down
        tensors = first.weight, second.weight, first.scale, second.scale, first.bias, second.bias
        return shared_op(kind, **params), tensors


class Form(NamedTuple):
    """What an unquantized experts module has been shown to compute."""

    activation: str = "silu"
    storage: Storage = "plain"

    @property
    def first(self) -> str:
        """The name of the first weight."""
        return "up_proj" if self.activation == "relu2" else "gate_up_proj"

    def read(self, module: Any) -> Experts:
        gate_up, down = (
            Projection(getattr(module, name), bias=getattr(module, f"{name}_bias", None))
            for name in (self.first, "down_proj")
        )
        return Experts(gate_up, down, self.activation, self.storage)

    def sizes(self, module: Any) -> tuple[int, int, int]:
        """Return the count of experts, the hidden size and the intermediate size."""
        count, rows, columns = module.down_proj.shape
        return (count, columns, rows) if self.storage == "transposed" else (count, rows, columns)

    def shapes(self, count: int, hidden: int, inner: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of each parameter that such a module may have."""
        rows = inner if self.activation == "relu2" else 2 * inner
        step = -1 if self.storage == "transposed" else 1
        return {
            self.first: (count, *(rows, hidden)[::step]),
            "down_proj": (count, *(hidden, inner)[::step]),
            f"{self.first}_bias": (count, rows),
            "down_proj_bias": (count, hidden),
        }


_forms: dict[Any, Form | None] = {}


def experts_of(module: nn.Module) -> Experts:
    """Return the experts of a module, on its own tensors.

    Raises:
        ValueError: The ops do not compute what the module does.
    """
    if isinstance(module, QuantizedModule):
        experts: Experts = module.weights()
        return experts
    form = form_of(module)
    count, hidden, inner = form.sizes(module)
    if count > MOST_EXPERTS or hidden % 8 or inner % 8:
        raise ValueError(
            f"{type(module).__name__} must have at most {MOST_EXPERTS} experts, with sizes that are "
            f"multiples of 8, got {count} of {hidden} by {inner}"
        )
    if not all(map(is_plain_tensor, module.parameters(recurse=False))):
        raise ValueError(f"the weights of {type(module).__name__} must be plain tensors, and not sharded")
    return form.read(module)


def form_of(module: Any) -> Form:
    """Return what an unquantized module computes, as shown by a trial against its own ``forward``."""
    name = type(module).__name__
    shapes = {key: tuple(one.shape) for key, one in module._parameters.items() if one is not None}
    if len(shapes.get("down_proj", ())) != 3 or module._buffers or module._modules.keys() - {"act_fn"}:
        raise ValueError(f"{name} must have its experts' weights stacked, and nothing else")
    act_fn = module._modules.get("act_fn")
    if act_fn is None:
        is_silu = vars(module).get("act_fn") is nn.functional.silu
        activation: str | None = "silu" if is_silu else "clamped_swiglu"
    elif "up_proj" in shapes:
        activation = "relu2" if is_unaltered(act_fn) else None
    else:
        activation = activation_of(act_fn)
    if activation is None:
        raise ValueError(
            f"the activation of {name} must be a plain SiLU or GELU, got {type(act_fn).__name__}"
        )
    settings = map(probe.scalars, (module, act_fn, vars(module).get("config")))
    key = original_class(module), type(act_fn), activation, *shapes.items(), *settings
    if key not in _forms:
        candidates = [Form(activation, "plain"), Form(activation, "transposed"), Form("clamped_silu")]
        _forms[key] = next((form for form in candidates if _holds(module, form, shapes)), None)
    if (form := _forms[key]) is None:
        raise ValueError(
            f"{name} must compute a SwiGLU, GeGLU or squared ReLU MLP, or the clamped one of gpt-oss "
            "or DeepSeek V4, and does not"
        )
    return form


def takes_sorted_rows(module: nn.Module) -> bool:
    """Llama 4's experts take no ids, but an equal number of rows for each expert."""
    return len(arguments_of(module)) == 1


def _holds(module: Any, form: Form, shapes: dict[str, tuple[int, ...]]) -> bool:
    fits = form.first in shapes and shapes.items() <= form.shapes(*form.sizes(module)).items()
    trial = form, len(module.down_proj), tuple(shapes), takes_sorted_rows(module)
    return fits and probe.agree(module, nn.Module, _trial, trial)


def _trial(module: Any, settings: tuple[Form, int, tuple[str, ...], bool]) -> Any:
    """A bare `nn.Module` stands for the ops."""
    form, count, names, is_sorted = settings
    hidden, inner = 16, 24
    shapes = form.shapes(count, hidden, inner)
    for seed, name in enumerate(names, 1):
        setattr(module, name, nn.Parameter(probe.randn(*shapes[name], seed=seed)))
    if "num_experts" in vars(module):  # Under expert parallelism it has counted only this rank's.
        module.num_experts = count
    x = probe.activations(width=hidden).detach()
    weights, ids = probe.randn(probe.TOKENS, count).topk(min(count, 2))
    if is_sorted:
        module.hidden_size = hidden
        x = x.repeat(count, 1)
        ids = torch.arange(count).repeat_interleave(probe.TOKENS)[:, None]
        weights = torch.ones_like(ids, dtype=x.dtype)
    if type(module) is nn.Module:
        return form.read(module)(x, weights, ids.int())
    if hasattr(module, "config"):
        module.config._experts_implementation_internal = "eager"
    return module(x) if is_sorted else module(x, ids, weights)
