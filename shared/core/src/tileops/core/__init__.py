"""The run time that every operator family shares."""

import tileops

if getattr(tileops, "__file__", None):
    raise ImportError(
        f"{tileops.__file__} belongs to another project that is also imported as `tileops`, such as the "
        "distribution `tileops` on PyPI, and it hides parts of this one; run `pip uninstall tileops`, "
        "and reinstall tileops-core with --force-reinstall --no-deps, as the two may share files"
    )

from tileops.core.buckets import per_bucket, token_bucket
from tileops.core.cache import cache_dir
from tileops.core.device import DeviceFacts, building_for, stated_facts
from tileops.core.errors import AmbiguousKernelError, OpNotAvailableError
from tileops.core.invariance import is_batch_invariant, set_batch_invariant
from tileops.core.kernel import CallSpec, Kernel, KernelInterface
from tileops.core.op import Op, shared_op
from tileops.core.program import Program, compile_count, program
from tileops.core.roofline import tensor_core_roof
from tileops.core.targets import BUILTIN, set_default_target

__all__ = [
    "BUILTIN",
    "AmbiguousKernelError",
    "CallSpec",
    "DeviceFacts",
    "Kernel",
    "KernelInterface",
    "Op",
    "OpNotAvailableError",
    "Program",
    "building_for",
    "cache_dir",
    "compile_count",
    "is_batch_invariant",
    "per_bucket",
    "program",
    "set_batch_invariant",
    "set_default_target",
    "shared_op",
    "stated_facts",
    "tensor_core_roof",
    "token_bucket",
]
