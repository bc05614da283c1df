"""The three classes that a family's kernels are written against."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, ClassVar

import torch


@dataclass(frozen=True, kw_only=True)
class CallSpec:
    """What a call is, for choosing and building its kernel. A family adds sizes, dtypes and params.

    An op states ``device``. The dispatcher fills in the other facts before a kernel sees the call.
    Stored tuning goes by the fields' order, so a new field comes last, and its default keeps the old meaning.

    Attributes:
        arch: Compute capability as one number, such as 90 for Hopper.
        sm_count: Streaming multiprocessors.
        smem_budget: Bytes of shared memory that one block may take.
        calibration: The name under which this GPU's tuning is stored; None for a stated GPU.
    """

    device: torch.device
    arch: int = 0
    sm_count: int = 0
    smem_budget: int = 0
    calibration: str | None = None

    @property
    def dynamic_fields(self) -> tuple[str, ...]:
        """The names of the fields that change from call to call, such as a token count.

        One plan serves all their values. Kernels that are `Kernel.by_bucket` see them rounded up.
        ``"a.b"`` names a part of a field that is a named tuple.
        """
        return ()


def with_sizes(call: CallSpec, fields: Sequence[str], sizes: Sequence[int]) -> CallSpec:
    """Return ``call`` with other values in some of its `CallSpec.dynamic_fields`."""
    changes: dict[str, Any] = {}
    for name, size in zip(fields, sizes, strict=True):
        field, _, part = name.partition(".")
        changes[field] = changes.get(field, getattr(call, field))._replace(**{part: size}) if part else size
    return replace(call, **changes) if changes else call


class KernelInterface(ABC):
    """One kernel call that an op makes.

    A subclass names its `CallSpec` in ``request`` and declares an abstract ``forward``, whose docstring
    is the contract of every implementation.
    """

    request: ClassVar[type[CallSpec]]


class Kernel(ABC):
    """One implementation of a `KernelInterface`, which a subclass inherits as well.

    Attributes:
        supported_archs: The architectures that it runs on; None for all from Ampere on.
        general: Whether it is the last resort, which loses to every other kernel.
        preferred_over: Keys of the kernels that it wins against, directly or through them.
        replayable: Whether ``forward`` does nothing but allocate and launch programs that take addresses,
            in a way that follows from its tensors' layouts. Core may then trace it into a plan.
        by_bucket: Whether the kernel that it gives for a `token_bucket` serves every count in that. If all
            kernels of an interface say so, they are selected and tuned once a bucket.
        tuning_name: The name under which its tuning is stored, if not ``<module>.<class>``. Set it when
            either is renamed. It is not inherited.
        config: Its tile sizes and the like, as a frozen dataclass; see `init_config`.
    """

    supported_archs: ClassVar[Collection[int] | None] = None
    general: ClassVar[bool] = False
    preferred_over: ClassVar[Collection[str]] = ()
    replayable: ClassVar[bool] = False
    by_bucket: ClassVar[bool] = False
    tuning_name: ClassVar[str | None] = None

    config: Any = None

    @classmethod
    def refusal(cls, call: Any) -> str | None:
        """Return why this kernel cannot serve ``call``, or None if it can."""
        return None

    @classmethod
    def candidates(cls, call: Any) -> Sequence[Any]:
        """Return the configs worth timing for ``call``, the default first. Empty if there is no choice."""
        return ()

    @classmethod
    def config_for(cls, call: Any) -> Any:
        """Return the config that serves ``call`` until it is tuned."""
        return next(iter(cls.candidates(call)), None)

    @classmethod
    def entry_for(cls, call: Any, config: Any = None) -> tuple[Hashable, Callable[[], "Kernel"]]:
        """Return the build identity of ``call`` and a function that constructs its kernel.

        Calls of equal identity on one device share a kernel, so it holds only what the constructor
        takes. ``config`` is one of `candidates`, or None for the default.

        By default the identity is the constructor's arguments. The one named ``config`` is the
        config. Any other, ``x``, is ``cls.x_for(call)`` if the class has that method, and else ``call.x``.
        """
        arguments = {
            name: config if name == "config" and config is not None else _argument(cls, name, call)
            for name in _constructor_parameters(cls)
        }
        return tuple(arguments.values()), partial(cls, **arguments)

    @property
    def default_config(self) -> Any:
        """The config of a kernel that was constructed without one."""
        return None

    def init_config(self, config: Any = None) -> None:
        """Set ``self.config`` to ``config``, or to `default_config`."""
        self.config = self.default_config if config is None else config

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run on the tensors that the interface describes."""

    def __call__(self, *args: Any) -> Any:
        return self.forward(*args)


@cache
def _constructor_parameters(cls: type) -> tuple[str, ...]:
    return tuple(inspect.signature(cls).parameters)


def _argument(cls: type[Kernel], name: str, call: CallSpec) -> Any:
    if derive := getattr(cls, f"{name}_for", None):
        return derive(call)
    if not hasattr(call, name):
        raise TypeError(
            f"{cls.__name__} takes {name}, which {type(call).__name__} does not have; "
            f"give the kernel a classmethod {name}_for(call), or write its entry_for"
        )
    return getattr(call, name)
