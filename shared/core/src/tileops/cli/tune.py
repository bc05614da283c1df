"""``tileops tune``."""

import argparse
from collections.abc import Iterator

import torch

from tileops.cli import arguments
from tileops.cli.calls import by_op, scratch_must_fit
from tileops.core import BUILTIN, Op, cache_dir, tuned
from tileops.manifest import Binding, make_inputs


def main(argv: list[str]) -> int:
    """Time the configs of some calls' kernels on this machine's GPU, and store the fastest that is right."""
    parser = argparse.ArgumentParser(
        prog="tileops tune",
        description=main.__doc__,
        epilog="example: tileops tune GemmFwdOp M=16..64:16 N=4096 K=4096 dtype=bfloat16 --cache-dir kernels",
    )
    parser.add_argument("calls", nargs="+", metavar="OP [NAME=VALUE]", help="as for `tileops precompile`")
    arguments.add_cache_dir(parser)
    args = parser.parse_intermixed_args(argv)
    wanted = [(cls, binding) for cls, calls in by_op(args.calls) for binding in calls]
    device = _device()
    with arguments.using_cache(args.cache_dir):
        arguments.make_writable_cache()
        for cls, binding in wanted:
            sizes = " ".join(f"{name}={value}" for name, value in binding.indices.items())
            print(f"{cls.spec.name} {sizes.replace('torch.', '')}", flush=True)
            for line in _tune(cls, binding, device):
                print(f"  {line}", flush=True)
        print(f"The winners and their kernels are in {cache_dir()}.")
    return 0


def _device() -> torch.device:
    if not torch.cuda.is_available():
        raise RuntimeError("tuning times kernels, so it needs a GPU; see `tileops doctor`")
    return torch.device("cuda", torch.cuda.current_device())


def _tune(cls: type[Op], binding: Binding, device: torch.device) -> Iterator[str]:
    op = cls(**binding.params, target=BUILTIN)
    op.request_tune()
    with scratch_must_fit(binding):
        op(*make_inputs(binding, device).values())
    for choice in op.last_call.choices:
        configs = choice.kernel_type.candidates(choice.call)
        winner = tuned.config_for(choice.kernel_type, choice.call)
        if len(configs) < 2:
            yield f"{choice.key}: nothing to choose"
        elif winner is None:
            raise RuntimeError(f"no config of {choice.key} could be checked and found right")
        else:
            yield f"{choice.key}: {'the default' if winner == configs[0] else winner}, of {len(configs)}"
