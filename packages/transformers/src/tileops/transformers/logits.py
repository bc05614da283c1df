"""A model that is called with ``skip_logits=True`` gets its loss without holding all logits.

The model's own ``forward`` still runs. A hook of its base model notes the keyword, since a wrapper may call
that ``forward`` without the model's hooks. The head then gives the loss `LazyLogits`.
"""

import dataclasses
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tileops import gemm
from tileops.transformers import hooks
from tileops.transformers.support import is_autocast_enabled, is_plain_tensor, is_unaltered

HEAD = "_tileops_head"
"""The attribute that marks the last linear layer of a model with the hooks, and its base model alike."""
_call = threading.local()
# A chunk of logits is freed before the backward pass allocates the gradients, so it may be large.
_CHUNK_BYTES = 1280 * 2**20
_CHUNK_STEP = 512


class LazyLogits:
    """Stands for ``x @ weight.T``, and follows a scale and a softcap. Any other use computes the tensor."""

    def __init__(self, x: Tensor, weight: Tensor) -> None:
        self._x, self._weight, self._version = x, weight, _version_of(weight)
        self._steps: tuple[Callable[[Tensor], Tensor], ...] = ()
        self._scale = 1.0
        self._after_tanh: float | None = None
        self._tensor: Tensor | None = None
        self._with_gradients = torch.is_grad_enabled()
        self.has_loss = False

    def loss(self, labels: Tensor, classes: int, ignore_index: int, reduction: Any) -> Tensor | None:
        """Return the cross-entropy, or None if that takes the tensor."""
        softcap = self._after_tanh
        if self._tensor is not None or classes != len(self._weight):
            return None
        scale = self._scale * (softcap or 1)
        x = self._x if math.isclose(scale, 1) else self._x * scale
        self.has_loss = True
        return gemm.linear_cross_entropy(
            x.flatten(0, -2),
            self._weight,
            labels.to(x.device),
            ignore_index=ignore_index,
            reduction=reduction,
            softcap=softcap,
            chunk_size=max(_CHUNK_BYTES // (2 * classes) // _CHUNK_STEP, 1) * _CHUNK_STEP,
        )

    def tensor(self) -> Tensor:
        if self._tensor is None:
            # FSDP frees the weight after the pass.
            if _version_of(self._weight) != self._version or not self._weight.untyped_storage().size():
                raise RuntimeError("the logits were skipped with skip_logits, and the head has since changed")
            # As where they were skipped, and not as where they are first used.
            with torch.inference_mode(False), torch.set_grad_enabled(self._with_gradients):
                logits = gemm.linear(self._x, self._weight)
                for step in self._steps:
                    logits = step(logits)
            self._tensor = logits
        return self._tensor

    def _then(self, step: Callable[[Tensor], Tensor], factor: Any = 1) -> Any:
        if self._tensor is not None or type(factor) not in (int, float) or not factor > 0:
            return step(self.tensor())
        result = LazyLogits(self._x, self._weight)
        vars(result).update(vars(self), _steps=(*self._steps, step))
        result._with_gradients &= torch.is_grad_enabled()
        if self._after_tanh is None:
            result._scale *= factor
        else:
            result._after_tanh = self._after_tanh * factor
        return result

    def __mul__(self, other: Any) -> Any:
        return self._then(lambda logits: logits * other, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        is_number = type(other) in (int, float) and other != 0
        return self._then(lambda logits: logits / other, 1 / other if is_number else None)

    def float(self) -> Any:
        return self._then(Tensor.float)

    def tanh(self) -> Any:
        result = self._then(torch.tanh, 1 if self._after_tanh is None else None)
        if isinstance(result, LazyLogits):
            result._after_tanh = 1.0
        return result

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, given: Any = (), named: Any = None) -> Any:
        if function is torch.tanh and not named:
            return given[0].tanh()
        given, named = tree_map_only(cls, cls.tensor, (given, named or {}))
        return function(*given, **named)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)


def _of_the_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *given: getattr(self.tensor(), name)(*given)


_ARITHMETIC = "neg", "abs", "pow", "rpow", "add", "radd", "sub", "rsub", "rtruediv", "matmul"
for _name in "getitem", "setitem", "len", "eq", "ne", "lt", "le", "gt", "ge", *_ARITHMETIC:
    setattr(LazyLogits, f"__{_name}__", _of_the_tensor(f"__{_name}__"))


def _version_of(weight: Tensor) -> int | None:
    return None if weight.is_inference() else weight._version


def skipped(head: Any, x: Tensor) -> LazyLogits | None:
    """Return what a head gives in place of logits, if they are not wanted and the fused loss can serve."""
    if torch.compiler.is_compiling() or vars(_call).pop("skipped_head", None) is not vars(head)[HEAD]:
        return None
    weight = head.weight
    is_plain = head.bias is None and is_unaltered(head) and is_plain_tensor(x) and is_plain_tensor(weight)
    dtypes = {x.dtype, weight.dtype}
    if is_autocast_enabled(x.device) and torch.float64 not in dtypes:
        dtypes = {torch.get_autocast_dtype(x.device.type)}
    if not is_plain or dtypes != {torch.bfloat16} or torch._C._are_functorch_transforms_active():
        return None
    return LazyLogits(x.bfloat16(), weight.bfloat16())


def add_hooks(model: Any) -> None:
    vars(model.get_output_embeddings())[HEAD] = vars(model.base_model).setdefault(HEAD, object())
    for module, hook in (model.base_model, _note_keyword), (model, _drop_logits):
        if hook not in module._forward_hooks.values():
            module.register_forward_hook(hook, with_kwargs=True, prepend=True)


def remove_hooks(module: nn.Module) -> None:
    vars(module).pop(HEAD, None)
    hooks.remove(module, _note_keyword, _drop_logits)


def _note_keyword(base: nn.Module, given: Any, named: dict[str, Any], output: Any) -> None:
    if not torch.compiler.is_compiling():
        # In older pickles only the head has the mark, which is True.
        _call.skipped_head = vars(base).get(HEAD, True) if named.get("skip_logits") else None


def _drop_logits(model: nn.Module, given: Any, named: dict[str, Any], output: Any) -> Any:
    """Without a loss, as where `Trainer` keeps the labels to itself, the caller needs the logits."""
    if not named.get("skip_logits"):
        return None

    def result(value: Any) -> Any:
        if not isinstance(value, LazyLogits):
            return value
        return None if value.has_loss else value.tensor()

    if isinstance(output, tuple):
        return tuple(map(result, output))
    if isinstance(getattr(output, "logits", None), LazyLogits):
        return dataclasses.replace(output, logits=result(output.logits))
    return None
