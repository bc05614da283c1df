"""RMS and layer norms over the last axis."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileops import norm
from tileops.transformers import decoder
from tileops.transformers.parts import probe
from tileops.transformers.parts.base import Part, Replacement, arguments_of, form_of, subclass
from tileops.transformers.support import (
    FLOAT_DTYPES,
    HALF_DTYPES,
    is_autocast_enabled,
    is_plain_tensor,
    original_forward,
    runs_as,
)


class NormForm(NamedTuple):
    """How a norm is computed.

    Attributes:
        eps_name: The attribute that holds the epsilon.
        unit_offset: It scales by ``1 + weight``.
        keeps_dtype: Outside autocast the result has the input's dtype, whatever the module's own would have.
    """

    eps_name: str
    centered: bool = False
    unit_offset: bool = False
    keeps_dtype: bool = False


class Norm(Replacement):
    def forward(self: Any, *given: Tensor, **named: Tensor) -> Any:
        (x,) = *given, *named.values()
        weight = getattr(self, "weight", None)
        if x.dtype not in FLOAT_DTYPES or (weight is not None and weight.shape != x.shape[-1:]):
            return original_forward(self)(self, x)
        is_mixed = weight is not None and weight.dtype != x.dtype
        if is_autocast_enabled(x.device):
            may_differ = is_mixed or x.dtype in HALF_DTYPES
        else:
            may_differ = is_mixed and not form_of(type(self)).keeps_dtype
        if may_differ:
            # Norms differ in the dtype that they return here, so the module is asked, with no rows.
            dtype = original_forward(self)(self, x.new_empty(0, x.shape[-1])).dtype
            return normalize(self, x).to(dtype)
        return normalize(self, x)


def keeping_dtype(kind: Any) -> Any:
    """Return a `Norm`'s class with ``keeps_dtype``, and any other class as it is."""
    if vars(kind).get("original") is None or not issubclass(kind, Norm):
        return kind
    return subclass(Norm, kind.original, form_of(kind)._replace(keeps_dtype=True))


def normalize(module: Any, x: Tensor) -> Tensor:
    """Return what a `Norm` does, in the dtype of ``x``."""
    form: NormForm = form_of(type(module))
    eps = getattr(module, form.eps_name)
    weight = _usable(getattr(module, "weight", None), x)
    if form.centered:
        bias = getattr(module, "bias", None)
        bias = bias if bias is None or weight is None else bias.to(weight.dtype)
        return norm.layer_norm(x, x.shape[-1], weight, bias, eps)
    return norm.rms_norm(x, x.shape[-1], weight, eps, unit_offset=form.unit_offset)


def as_fused(module: Any, dtype: torch.dtype) -> decoder.Norm | None:
    """Return a module as an RMS norm that another op may include, if it is one and has this dtype."""
    if not runs_as(module, Norm):
        return None
    form: NormForm = form_of(type(module))
    weight = module._parameters.get("weight")
    if form.centered or weight is None or weight.dtype != dtype or not is_plain_tensor(weight):
        return None
    return decoder.Norm(weight, getattr(module, form.eps_name), form.unit_offset)


def _usable(weight: Tensor | None, x: Tensor) -> Tensor | None:
    return weight if weight is None or weight.dtype == x.dtype else weight.float()


def _forms(module: Any) -> Iterator[NormForm]:
    weights = dict(module.named_parameters())
    if weights.keys() <= {"weight", "bias"} and not module._modules and len(arguments_of(module)) == 1:
        for name in [name for name in vars(module) if "eps" in name]:
            if "bias" not in weights:
                yield NormForm(name)
                yield NormForm(name, unit_offset=True)
            yield NormForm(name, centered=True)


def _trial(module: Any, form: NormForm) -> Any:
    weight = getattr(module, "weight", None)
    (width,) = getattr(module, "normalized_shape", (16,)) if weight is None else weight.shape
    # A norm of images may go by the rank of its input.
    inputs = [probe.activations(*batch, width=width) for batch in ((), (2,), (2, 3))]
    results = [probe.with_gradient(module(x), x) for x in inputs]
    return results, module.bfloat16()(inputs[0].bfloat16()).dtype


NORM = Part(Norm, ("Norm",), _forms, _trial, "it is no RMS or layer norm of the last axis alone")
