"""What a part is, and how a module is shown to be one."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from tileops.transformers.parts import probe
from tileops.transformers.support import original_class


class Replacement:
    """A mixin that goes in front of a module's own class. It adds no state to the module."""

    @staticmethod
    def kernel_condition(module: nn.Module) -> bool:
        """Keep transformers from binding a hub kernel over it, as ``train()`` and ``eval()`` would."""
        return False

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        if original_class(self) is type(self):  # A further subclass, such as FSDP's.
            return object.__reduce_ex__(self, protocol)
        return _blank, (*type(self).__bases__, self._form), self.__getstate__()


class Part(NamedTuple):
    """A kind of module that the ops can compute.

    Attributes:
        suffixes: What the classes of this kind are usually called. This decides only what is reported.
        forms: Given a module, each way in which the mixin might compute it: none, unless it has the
            attributes and the arguments. The mixin finds its form in ``self._form``.
        trial: Calls a module on random inputs that suit a form, and returns all that it did. It is None
            where the class is proof enough.
        otherwise: What the report says of a module that is left.
    """

    mixin: type[Replacement]
    suffixes: tuple[str, ...]
    forms: Callable[[Any], Iterable[Hashable]]
    trial: Callable[[Any, Any], Any] | None
    otherwise: str

    def class_for(self, module: nn.Module) -> type[nn.Module] | None:
        """Return the subclass that computes what the module's own ``forward`` does, if there is one."""
        for form in self.forms(module):
            candidate = subclass(self.mixin, original_class(module), form)
            if self.trial is None or probe.agree(module, candidate, self.trial, form):
                return candidate
        return None


_classes: dict[Hashable, type[nn.Module] | None] = {}


class CachedPart(Part):
    """A trial is slow at real sizes, so one speaks for all layers that differ only in their index."""

    def class_for(self, module: nn.Module) -> type[nn.Module] | None:
        if not list(self.forms(module)):
            return None
        layout: Any = tuple(
            (
                original_class(one),
                probe.scalars(one),
                probe.scalars(vars(one).get("config")),
                *((name, weight.shape) for name, weight in one.named_parameters(recurse=False)),
            )
            for one in module.modules()
        )
        key: Any = self.mixin, layout
        if key not in _classes:
            _classes[key] = Part.class_for(self, module)
        return _classes[key]


def subclass(mixin: Any, original: Any, form: Hashable) -> type[nn.Module]:
    """Return the class with a `Replacement` in front of a module's own, the same one each time."""
    return _subclass(mixin, original, form)


@cache
def _subclass(mixin: type[Replacement], original: type[nn.Module], form: Hashable) -> type[nn.Module]:
    # Transformers finds some modules by their class's name.
    return type(original.__name__, (mixin, original), {"original": original, "_form": form})


def _blank(mixin: type[Replacement], original: type[nn.Module], form: Hashable) -> nn.Module:
    """Pickles name this function, since they could not find a subclass by its name."""
    return object.__new__(subclass(mixin, original, form))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def form_of(kind: Any) -> Any:
    """Return a patched class's form. A compiled model would otherwise check each module's at each call."""
    return kind._form


def arguments_of(module: nn.Module) -> tuple[str, ...]:
    """Return the names of the arguments of a module's own ``forward``."""
    return _arguments(original_class(module).forward)


@cache
def _arguments(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]
