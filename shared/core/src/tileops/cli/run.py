"""``tileops run``."""

import argparse
import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from tileops.cli import building
from tileops.core import BUILTIN, Op, accuracy, dispatch, roofline, timer
from tileops.core.catalog import op_class
from tileops.core.device import DeviceFacts, facts_of, stated_facts
from tileops.core.program import programs_for
from tileops.core.tensors import as_tuple, replicas
from tileops.core.toolchain import has_nvcc
from tileops.core.tuning import compile_threads
from tileops.manifest import Binding, Workload, instantiate, make_inputs

_SMALL = 128
"""The size to which a row's indices are cut for the CPU, if the spec allows."""


def main(argv: list[str]) -> int:
    """Check an op on its workload rows, and time it against its torch reference."""
    parser = argparse.ArgumentParser(prog="tileops run", description=main.__doc__)
    parser.add_argument("op", help="an op that `tileops list` shows")
    parser.add_argument(
        "-k", "--rows", action="append", metavar="TEXT", help="only rows whose id has TEXT; may be repeated"
    )
    args = parser.parse_args(argv)
    cls = op_class(args.op)
    rows = [row for row in cls.spec.workloads if any(text in row.id for text in args.rows or [""])]
    if not rows:
        ids = ", ".join(row.id for row in cls.spec.workloads) or "none"
        raise ValueError(f"no workload row of {args.op} matches; its rows are: {ids}")
    if torch.cuda.is_available():
        return _on_gpu(cls, rows, torch.device("cuda", torch.cuda.current_device()))
    return _without_gpu(cls, rows[0])


def _on_gpu(cls: type[Op], rows: Sequence[Workload], device: torch.device) -> int:
    _compile(cls, rows, facts_of(device))
    print(f"{cls.spec.name} on {torch.cuda.get_device_name(device)}, torch {torch.__version__}")
    width = max(len(row.id) for row in rows)
    print(f"{'row':<{width}}  {'kernel':<16} {'us':>9} {'torch us':>9} {'speed-up':>9} {'roofline':>9}")
    speedups = []
    for row in rows:
        op = cls(**row.params, target=BUILTIN)
        try:
            inputs = _checked_inputs(op, row.binding(), device)
        except accuracy.AccuracyError as error:
            print(f"{row.id:<{width}}  WRONG: {error}", flush=True)
            continue
        kernels = "+".join(dict.fromkeys(op.last_call.kernels))
        ours, peer = timer.compare({"tileops": op, "torch": op.reference}, inputs).values()
        share = roofline.roofline_share(*op.eval_roofline(), op.roof_key(), ours.median_us, device)
        speedups.append(peer.median_us / ours.median_us)
        figures = f"{ours.median_us:9.1f} {peer.median_us:9.1f} {speedups[-1]:8.2f}x {share:9.0%}"
        print(f"{row.id:<{width}}  {kernels:<16} {figures}", flush=True)
    summary = f"{len(speedups)} of {len(rows)} rows are right"
    if speedups:
        mean = statistics.geometric_mean(speedups)
        summary += f"; speed-up: geometric mean {mean:.2f}x, lowest {min(speedups):.2f}x"
    print(summary)
    return 0 if len(speedups) == len(rows) else 1


def _without_gpu(cls: type[Op], row: Workload) -> int:
    print("No GPU was found, so no kernel runs and nothing is timed.")
    op = cls(**row.params, target="torch")
    binding = _shrunk(row)
    outputs = as_tuple(op(*make_inputs(binding, "cpu").values()), len(binding.outputs))
    given = _described(binding.inputs.items()) or "no input"
    made = _described(zip(binding.outputs, outputs, strict=True)) or "no output"
    print(f"Ran {cls.spec.name} on the torch target (CPU): {given} -> {made}", flush=True)
    if not has_nvcc():
        print("nvcc was not found, so no kernel was built; `pip install 'tileops-core[nvcc]'` provides it.")
    elif not (cls.interfaces or cls.spec.composition):
        print("It has no kernel of its own to build.")
    else:
        kernels = _compile(cls, [row], stated_facts(90))
        print(f"Built {', '.join(kernels)} for Hopper (sm_90), for the row {row.id}. It was not run.")
    return 0


def _checked_inputs(op: Op, binding: Binding, device: torch.device) -> list[torch.Tensor | None]:
    """Return inputs for the call, once the op has given the right result on them."""
    inputs = list(make_inputs(binding, device).values())
    mutated = [at for at, name in enumerate(binding.inputs) if name in binding.mutated]
    expectation = accuracy.expect(op.reference, inputs, mutated)
    given = replicas(inputs) if mutated else inputs
    with accuracy.without_tf32():
        expectation.check(op(*given), given)
    return inputs


def _compile(cls: type[Op], rows: Sequence[Workload], facts: DeviceFacts) -> list[str]:
    """Build the rows' kernels side by side, and return their keys."""
    with programs_for(facts) as programs, dispatch.recording() as choices:
        for row in rows:
            building.dry_run(cls, row.binding())
    building.build(programs, facts, compile_threads())
    return list(dict.fromkeys(choice.key for choice in choices))


def _shrunk(row: Workload) -> Binding:
    """Return the row with each size cut down that the spec's rules let go."""
    indices = dict(row.indices)
    for name, value in row.indices.items():
        if type(value) is int:
            smaller: Any = min(value, _SMALL)
        elif isinstance(value, tuple) and any(i.name == name and i.kind == "Shape" for i in row.spec.forall):
            smaller = tuple(min(size, _SMALL) for size in value)
        else:
            continue
        with suppress(ValueError):
            instantiate(row.spec, row.params, indices | {name: smaller}, row.some)
            indices[name] = smaller
    return instantiate(row.spec, row.params, indices, row.some)


def _described(tensors: Any) -> str:
    shown = (f"{name} {list(t.shape)} {t.dtype}" for name, t in tensors if t is not None)
    return ", ".join(shown).replace("torch.", "")
