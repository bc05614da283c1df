"""Gated MLPs: ``down(activation(gate(x)) * up(x))``, with gate and up as two layers or as one."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tileops import elementwise, gemm
from tileops.transformers.decoder.linear import Gated
from tileops.transformers.parts import probe
from tileops.transformers.parts.base import Part, Replacement, arguments_of
from tileops.transformers.parts.linear import can_fuse
from tileops.transformers.support import FLOAT_DTYPES, activation_of, original_forward

_ACTIVATION_NAMES = ("act_fn", "activation_fn")


class GatedMLP(Replacement):
    """Its form is the name of its activation module."""

    def forward(self: Any, *given: Tensor, **named: Tensor) -> Any:
        (x,) = *given, *named.values()
        activation = activation_of(self._modules[self._form])
        if activation is None or x.dtype not in FLOAT_DTYPES:
            return original_forward(self)(self, x)
        if "gate_up_proj" in self._modules:
            return self.down_proj(Gated(self.gate_up_proj(x), activation).computed())
        gate, up = self.gate_proj, self.up_proj
        if can_fuse(x, gate, up) and gate.bias is None and up.bias is None:
            return self.down_proj(gemm.gated_linear(x, gate.weight, up.weight, activation=activation))
        if activation == "silu":
            return self.down_proj(elementwise.swiglu(gate(x), up(x)))
        return self.down_proj(self._modules[self._form](gate(x)) * up(x))


def _forms(module: Any) -> Iterator[str]:
    children = module._modules.keys()
    is_gated = children >= {"gate_proj", "up_proj"} or "gate_up_proj" in children
    if is_gated and "down_proj" in children and len(arguments_of(module)) == 1:
        yield from (
            name for name in _ACTIVATION_NAMES if name in children and activation_of(module._modules[name])
        )


def _trial(module: Any, form: str) -> Any:
    first = module.gate_up_proj if "gate_up_proj" in module._modules else module.gate_proj
    x = probe.activations(2, width=first.in_features)
    return probe.with_gradient(module(x), x)


MLP = Part(GatedMLP, ("MLP",), _forms, _trial, "it is no MLP gated by a SiLU or a GELU alone")
