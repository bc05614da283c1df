"""What core raises besides `TypeError` and `ValueError`, which are for bad input."""


class OpNotAvailableError(RuntimeError):
    """The call is valid, but no kernel or target serves it."""


class AmbiguousKernelError(RuntimeError):
    """Several kernels can serve a call, and their precedence does not single one out."""


class BackendError(RuntimeError):
    """A backend registered something that it may not, or broke an op's contract."""


class AmbiguousTargetError(BackendError):
    """Several detectors claim a device."""


class UnknownTargetError(BackendError, ValueError):
    """No backend has registered a target of that name."""
