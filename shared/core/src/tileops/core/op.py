"""`Op`: what stands between a spec and the kernels."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tileops.core import boundary, call, catalog, constructor, dispatch, memo, plan, targets
from tileops.core.base import BaseOp, LastCall
from tileops.core.codegen import MISS
from tileops.core.device import DeviceFacts
from tileops.core.dispatch import Choice, KernelTable
from tileops.core.invariance import is_batch_invariant
from tileops.core.kernel import CallSpec, Kernel
from tileops.core.symbolic import tracing
from tileops.manifest import Binding, TensorMeta, bind, check_params


@dataclass(frozen=True)
class CallRecord:
    """A call that an op has made, and what served it."""

    binding: Binding
    target: str
    choices: tuple[Choice, ...]

    @property
    def indices(self) -> Mapping[str, Any]:
        """The value of each index of the spec."""
        return self.binding.indices

    @property
    def kernels(self) -> tuple[str, ...]:
        """The keys of the kernels, those of sub-ops included. Empty if a target served the call."""
        return tuple(choice.key for choice in self.choices)


class Op(BaseOp):
    """An operator. A subclass says how a call reaches a kernel, and its spec says the rest.

    The spec is the one of the class's name in the enclosing family, unless the class sets ``spec``.
    Ops of one class with equal params and target are equal.

    ``__init__`` follows from the spec. Annotate the params as a dataclass's fields, and editors know it too.
    One that is written out assigns each param to the attribute of its name, and then calls this class's.

    Attributes:
        kernel_types: The kernels that can serve the op, by key.
        interfaces: The interface of each kernel call that it makes, by the name that `kernel_for` takes.
        strided_inputs: Inputs that `forward` gets as they are. Each other one arrives contiguous and
            aligned to 16 bytes.
    """

    _: KW_ONLY
    target: str | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "spec" not in vars(cls) and (spec := catalog.spec_beside(cls)):
            cls.spec = spec
        if not hasattr(cls, "spec"):
            return  # A base class of several ops.
        name = cls.spec.name
        cls._input_names = tuple(declared.name for declared in cls.spec.inputs)
        cls._is_composition = bool(cls.spec.composition)
        cls._param_names = tuple(declared.name for declared in cls.spec.params)
        if unknown := sorted(set(cls.strided_inputs) - set(cls._input_names)):
            raise TypeError(f"{name}: strided_inputs names {', '.join(unknown)}, which the spec does not")
        if cls.spec.composition and cls.interfaces:
            raise TypeError(f"{name} is a composition, so it calls ops and has no interfaces of its own")
        if cls.__init__ is Op.__init__ or ("spec" in vars(cls) and hasattr(cls.__init__, "is_derived")):
            cls.__init__ = constructor.derive(cls, cls.spec, Op.__init__)  # type: ignore[method-assign]
        cls._tables = {
            key: KernelTable(name, key, interface, cls.kernel_types)
            for key, interface in cls.interfaces.items()
        }
        cls._operator = boundary.define(cls)

    def __init__(self, *, target: str | None = None) -> None:
        if not hasattr(self, "spec"):
            raise TypeError(
                f"{type(self).__name__} has no spec: add one of that name to the family's spec.yaml, "
                "or set the class attribute `spec`"
            )
        for name in self._param_names:
            if not hasattr(self, name):
                raise TypeError(f"{self.spec.name}: __init__ must set self.{name} before super().__init__()")
        given = tuple([getattr(self, name) for name in self._param_names])
        if is_dynamo_compiling():
            given = _constant(given)
        key, values = _identify(type(self), given, target)
        for at, name in enumerate(self._param_names):
            setattr(self, name, values[at])
        self.target = target
        if not is_dynamo_compiling():
            self._last = LastCall()
        self._key = key

    def __post_init__(self) -> None:
        """What a derived ``__init__`` calls last. A composition constructs its stages here."""

    def __call__(self, *inputs: torch.Tensor | None, **named: torch.Tensor | None) -> Any:
        """Check the inputs against the spec and compute the outputs: None, a tensor, or a tuple."""
        if named:
            inputs = self._padded(inputs, named)
        if is_dynamo_compiling():
            # A graph holds a composition's stages, which may depend on batch invariance. Dynamo guards on
            # what it reads here, and a space after the key's JSON keeps the graphs apart in torch's caches.
            key = self._key + " " if self._is_composition and is_batch_invariant() else self._key
            return self._operator(*self._padded(inputs), key)
        for group in plan.groups.get(self._key, ()):  # `plan.run`, without the time of a call to it.
            outputs = group.run(self, inputs)
            if outputs is not MISS:
                return outputs
        if boundary.is_needed(inputs):
            return boundary.through_operator(self, self._padded(inputs))
        return call.run_unplanned(self, inputs)

    def kernel_for(self, interface: str, call: CallSpec) -> Kernel:
        """Return the kernel that serves ``call``, built once for all ops of the process."""
        try:
            table = self._tables[interface]
        except KeyError:
            known = ", ".join(map(repr, self.interfaces))
            raise ValueError(
                f"{self.spec.name}: interface must be one of {known}, got {interface!r}"
            ) from None
        choice = table.find(call)
        if tracing.get() is None:
            self._last.call[1][choice] = None
            dispatch.note(choice)
        return choice.kernel

    @property
    def last_call(self) -> CallRecord:
        """The latest call of this op in this thread. Calls from a compiled graph do not count."""
        checked, choices, shapes = self._last.call
        if checked is None:
            raise RuntimeError(f"{self.spec.name} has no last call: this thread has not called it yet")
        binding = checked.binding
        if shapes is not None:  # A plan ran it, which was traced at other sizes.
            sizes = iter(shapes)
            inputs = {
                name: m and TensorMeta(tuple(next(sizes)), m.dtype) for name, m in binding.inputs.items()
            }
            binding = bind(self.spec, self.params, inputs)
        return CallRecord(binding, checked.target, tuple(choices))

    def roof_key(self) -> str:
        """Return the unit whose peak prices the last call's FLOPs; see `tensor_core_roof`."""
        return "fp32"

    def eval_roofline(self) -> tuple[int, int]:
        """Return the FLOPs of the last call, and the bytes that it had to move."""
        binding = self.last_call.binding
        return binding.flops(), binding.bytes()

    def build(self, *inputs: torch.Tensor | None, arch: int | DeviceFacts = 90) -> list[Choice]:
        """Compile the kernels that the call takes on the stated GPU, and return their choices.

        It needs nvcc and no GPU, and reads only the inputs' metadata, so they may be meta tensors.
        """
        return dispatch.dry_run(self, inputs, arch, compile=True)

    def request_tune(self) -> None:
        """Tune the kernels of the next call that runs them outside a CUDA graph or a compiled one."""
        if not self.spec.composition:
            self._tune_requested = True
        memo.forget()  # The plan of a composition would not call its stages.
        for held in vars(self).values():
            group = (
                held.values()
                if isinstance(held, dict)
                else held
                if isinstance(held, list | tuple)
                else [held]
            )
            for stage in group:
                if isinstance(stage, Op):
                    stage.request_tune()

    def _infer_output_shapes(self, *inputs: Any, **named: Any) -> dict[str, tuple[int, ...] | None]:
        """Return each output's shape, for inputs that are tensors or `TensorMeta`."""
        given: dict[str, TensorMeta | None] = dict(
            zip(self._input_names, self._padded(inputs, named), strict=True)
        )
        outputs = bind(self.spec, self.params, given).outputs
        return {name: None if meta is None else tuple(meta.shape) for name, meta in outputs.items()}

    def __setattr__(self, name: str, value: Any) -> None:
        if self._key and (name == "target" or name in self._param_names):
            raise AttributeError(f"{self.spec.name}: {name} is frozen; construct another op")
        object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        shown = self.params if self.target is None else {**self.params, "target": self.target}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_key", "_last")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Op.__init__(self, target=self.target)


def shared_op(op_type: type[Op], *params: Any, **named: Any) -> Op:
    """Return ``op_type(*params, **named)``, constructed only once. This is for a family's plain functions."""
    if is_dynamo_compiling():
        return op_type(*params, **named)
    try:
        return _shared(op_type, *params, **named)  # type: ignore[arg-type]
    except TypeError:
        pass  # A param cannot be hashed, or else the constructor names the one that is at fault.
    if any(type(value) is list for value in params):
        return shared_op(op_type, *[tuple(one) if type(one) is list else one for one in params], **named)
    return op_type(*params, **named)


@lru_cache(maxsize=1024, typed=True)
def _shared(op_type: type[Op], *params: Any, **named: Any) -> Op:
    return op_type(*params, **named)


def _constant(value: Any) -> Any:
    """Have Dynamo guard on the numbers in ``value``, which it may be tracing as symbols."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, (tuple, list)):
        return tuple([_constant(item) for item in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _identify(cls: type[Op], given: tuple[Any, ...], target: str | None) -> tuple[str, tuple[Any, ...]]:
    """Check an op's params and target, and return its key and the params in their normal form."""
    params = check_params(cls.spec, dict(zip(cls._param_names, given, strict=True)))
    targets.check_known(target)
    return boundary.key_of(cls, params, target), tuple(params[name] for name in cls._param_names)


# torch.compiler.assume_constant_result, without its import of Dynamo, which takes seconds. It lets a
# compiled function construct an op.
_identify._dynamo_marked_constant = True  # type: ignore[attr-defined]
