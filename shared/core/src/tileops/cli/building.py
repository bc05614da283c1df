"""Finding the programs that calls need, and compiling them side by side in view of the user."""

import sys
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch

from tileops.core import BUILTIN, DeviceFacts, Op, Program, shared_op, toolchain
from tileops.core.cache import header_of, may_compile
from tileops.core.tensors import as_tuple, blanks
from tileops.manifest import Binding


def dry_run(cls: type[Op], binding: Binding, backward: bool = False) -> None:
    """Make the call on meta tensors; with ``backward``, once more with every gradient that it has."""
    op, inputs = shared_op(cls, **binding.params, target=BUILTIN), blanks(binding.inputs.values(), "meta")
    op(*inputs)
    if backward:
        leaves = [
            tensor.requires_grad_()
            for name, tensor in zip(binding.inputs, inputs, strict=True)
            if tensor is not None and tensor.is_floating_point() and name not in binding.mutated
        ]
        with torch.enable_grad():
            outputs = [y for y in as_tuple(op(*inputs)) if y is not None and y.requires_grad]
        # A loss may take all of the outputs, or leave some without a gradient.
        for used in [outputs, *([y] for y in outputs if len(outputs) > 1)]:
            given = [torch.empty_like(y) for y in used]
            torch.autograd.grad(used, leaves, given, retain_graph=True, allow_unused=True)


def build(programs: Collection[Program], facts: DeviceFacts, jobs: int) -> None:
    """Compile those that the cache lacks."""
    missing = [program for program in programs if not is_stored(program, facts)]
    if not missing:
        return
    if may_compile():
        if needed := toolchain.lack():
            raise RuntimeError(f"compiling needs {needed}")
        print(
            f"Compiling {len(missing)} for sm_{facts.arch}; each takes some seconds, once.", file=sys.stderr
        )
    start, threads = time.monotonic(), ThreadPoolExecutor(jobs)
    try:
        builds = [threads.submit(program.build, facts) for program in missing]
        for done, built in enumerate(as_completed(builds), 1):
            line = f"  [{done}/{len(builds)}] {built.result().stem} ({time.monotonic() - start:.0f} s)"
            print(line, file=sys.stderr)
    finally:
        threads.shutdown(cancel_futures=True)


def is_stored(program: Program, facts: DeviceFacts) -> bool:
    try:
        return bool(header_of(program.path(facts.arch)))
    except (OSError, ValueError):
        return False
