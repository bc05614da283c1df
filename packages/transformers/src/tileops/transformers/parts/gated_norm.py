"""RMS norms with a gate, as end a recurrent layer."""

from typing import Any

from torch import Tensor

from tileops.transformers.decoder import recurrent
from tileops.transformers.parts import probe
from tileops.transformers.parts.base import Part, Replacement, arguments_of
from tileops.transformers.support import FLOAT_DTYPES, is_autocast_enabled, is_plain_tensor, original_forward


class GatedNorm(Replacement):
    """Its form is whether the gate precedes the norm."""

    def forward(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Any:
        x = hidden_states
        if gate is None or not is_served(self, x, gate):
            return original_forward(self)(self, x, gate)
        y = normalize(self, x, gate)
        if self.weight.dtype == x.dtype and not is_autocast_enabled(x.device):
            return y
        # Norms differ in the dtype that they return here, so the module is asked, with no rows.
        nothing = x.new_empty(0, x.shape[-1])
        return y.to(original_forward(self)(self, nothing, nothing).dtype)


def is_served(module: Any, x: Tensor, gate: Tensor) -> bool:
    return (
        x.dtype in FLOAT_DTYPES
        and (gate.shape, gate.dtype) == (x.shape, x.dtype)
        and module.weight.shape == x.shape[-1:]
        and is_plain_tensor(module.weight)
    )


def normalize(module: Any, x: Tensor, gate: Tensor) -> Tensor:
    """Return what a `GatedNorm` does, in the dtype of ``x``."""
    return recurrent.GatedNorm.of(module, module._form)(x, gate)


def _forms(module: Any) -> list[bool]:
    has_state = dict(module.named_parameters()).keys() == {"weight"} and "variance_epsilon" in vars(module)
    return [False, True] if has_state and arguments_of(module) == ("hidden_states", "gate") else []


def _trial(module: Any, form: bool) -> Any:
    results = []
    for batch in (), (2,):
        x = probe.activations(*batch, width=len(module.weight))
        gate = (3 * probe.randn(*x.shape, seed=2)).requires_grad_()
        results += [probe.with_gradient(module(x, gate), one) for one in (x, gate)]
    return results, module.bfloat16()(x.bfloat16(), gate.bfloat16()).dtype


GATED_NORM = Part(GatedNorm, ("NormGated",), _forms, _trial, "it is no RMS norm with a gate")
