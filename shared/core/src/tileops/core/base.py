"""The part of an op that the way of a call works with. `Op` adds what users call."""

import threading
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, dataclass_transform

from tileops.core import catalog
from tileops.core.dispatch import KernelTable
from tileops.core.kernel import Kernel, KernelInterface
from tileops.manifest import OpSpec, TensorMeta


class LastCall(threading.local):
    """An op's latest call in this thread: its `CheckedCall`, its choices, and its inputs' shapes or None.

    A plan sets it at each launch, with the checked call that it was traced from and the present shapes.
    """

    def __init__(self) -> None:
        self.call: tuple[Any, Any, Any] = None, {}, None


# This tells editors and type checkers that the annotated attributes of a subclass are its params.
@dataclass_transform(eq_default=False)
class BaseOp:
    """A spec at some params. `Op` documents the attributes."""

    spec: ClassVar[OpSpec]
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {}
    interfaces: ClassVar[Mapping[str, type[KernelInterface]]] = {}
    strided_inputs: ClassVar[Collection[str]] = ()
    target: str | None

    _input_names: ClassVar[tuple[str, ...]]
    _param_names: ClassVar[tuple[str, ...]]
    _is_composition: ClassVar[bool]
    _tables: ClassVar[dict[str, KernelTable]]
    _operator: ClassVar[Any]
    _key: str = ""
    _last: LastCall
    _tune_requested = False

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        raise NotImplementedError

    def forward(self, *inputs: Any, **named: Any) -> Any:
        """Compute the outputs from inputs that have been checked. Call the op, never this."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward")

    def backward(self, wanted: Mapping[str, TensorMeta], /, *args: Any, **tensors: Any) -> Mapping[str, Any]:
        """Return the gradients of the ``wanted`` inputs by name, where the spec's ``backward`` has no ``op``.

        It gets ``grad_<output>`` and the saved tensors by name, and calls other ops. Autograd converts a
        gradient to its input's dtype, and sums it over the axes along which that input was broadcast.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define backward")

    @property
    def params(self) -> dict[str, Any]:
        """The spec's params, in its order."""
        return {name: getattr(self, name) for name in self._param_names}

    def reference(self, *inputs: Any) -> Any:
        """Compute the outputs with the family's plain torch code, in the dtype of ``inputs``, unchecked."""
        return catalog.reference_of(type(self))(*inputs, **self.params)

    def _padded(self, inputs: Any, named: dict[str, Any] | None = None) -> tuple[Any, ...]:
        """Return one item for each input of the spec, with None for those not given."""
        names = self._input_names
        if len(inputs) > len(names):
            raise TypeError(
                f"{self.spec.name} takes the inputs ({', '.join(names)}), got {len(inputs)} of them"
            )
        rest = names[len(inputs) :]
        if not named:
            return (*inputs, *(None,) * len(rest))
        for name in named:
            if name not in rest:
                fault = "got two values for" if name in names else "has no input"
                raise TypeError(f"{self.spec.name} {fault} {name}; it takes ({', '.join(names)})")
        return (*inputs, *[named.get(name) for name in rest])
