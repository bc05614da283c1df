"""How a backend joins: as a target that serves whole ops, or with one more kernel for an interface.

A distribution names a module or a function in the entry-point group ``tileops.backends``. Importing the
module, or calling the function, makes the registrations.
"""

from tileops.backend.builders import register_kernel_builder
from tileops.core.errors import AmbiguousTargetError, BackendError, OpNotAvailableError, UnknownTargetError
from tileops.core.targets import BUILTIN, register_detector, register_kernel_type, set_default_target

__all__ = [
    "BUILTIN",
    "AmbiguousTargetError",
    "BackendError",
    "OpNotAvailableError",
    "UnknownTargetError",
    "register_detector",
    "register_kernel_builder",
    "register_kernel_type",
    "set_default_target",
]
