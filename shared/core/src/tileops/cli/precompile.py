"""``tileops precompile``."""

import argparse
import re
import sys
from collections.abc import Callable
from importlib.metadata import entry_points

import torch

from tileops.cli import arguments, building
from tileops.cli.calls import by_op, scratch_must_fit
from tileops.core import cache_dir
from tileops.core.program import programs_for
from tileops.core.tuning import compile_threads
from tileops.manifest.published import remedy

_MOST_PROMPTS = 2**14
"""Each batch size up to ``--max-batch`` is tried, so the time and memory grow with its square."""
_MODELS = "tileops.models"
"""The entry-point group of the function that makes, on meta tensors, each call that a model can lead to."""
_EXAMPLES = """examples:
  tileops precompile GemmFwdOp M=1..8192 N=4096 K=4096 dtype=bfloat16 --cache-dir kernels
  tileops precompile --model Qwen/Qwen3-8B --max-batch 32 --arch 90 --cache-dir kernels"""


def main(argv: list[str]) -> int:
    """Compile every kernel that some calls or a model can need. It needs nvcc and no GPU."""
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if not (args.calls or args.model):
        parser.error("name an op, or give --model")
    if not args.model and (args.max_batch or args.dtype or args.fp8):
        parser.error("--max-batch, --dtype and --fp8 go with --model; an op takes dtype=")
    if args.train and (not args.model or args.max_batch or args.fp8):
        parser.error("--train goes with --model, and not with --max-batch or --fp8")
    if args.max_batch and args.max_batch > _MOST_PROMPTS:
        raise ValueError(f"--max-batch must be at most {_MOST_PROMPTS}, got {args.max_batch}")
    facts, wanted = arguments.gpu_of(args), by_op(args.calls)
    if args.backward and not any(cls.spec.backward or cls.spec.composition for cls, _ in wanted):
        parser.error("--backward needs an op that has gradients")
    with arguments.using_cache(args.cache_dir):
        with programs_for(facts) as programs:
            for model in args.model:
                print(f"Finding the kernels of {model}.", file=sys.stderr)
                dtype = getattr(torch, args.dtype) if args.dtype else None
                steps = {"train": args.train} if args.train else {}
                _model_dry_run()(model, max_batch=args.max_batch or 64, dtype=dtype, fp8=args.fp8, **steps)
            for cls, calls in wanted:
                if len(calls) > 1:
                    print(f"Finding the kernels of {len(calls)} calls of {cls.spec.name}.", file=sys.stderr)
                for binding in calls:
                    backward = args.backward and bool(cls.spec.backward or cls.spec.composition)
                    with scratch_must_fit(binding):
                        building.dry_run(cls, binding, backward)
        gpu = f"sm_{facts.arch} with {facts.sm_count} SMs"
        missing = [program for program in programs if not building.is_stored(program, facts)]
        if args.check:
            print(
                *missing,
                f"Kernels for {gpu}: {len(programs)}, {len(missing)} missing from {cache_dir()}",
                sep="\n",
            )
            return 1 if missing else 0
        if missing:
            arguments.make_writable_cache()
        building.build(missing, facts, args.jobs or compile_threads())
        if not all(building.is_stored(program, facts) for program in missing):
            raise OSError(f"not every kernel could be written to {cache_dir()}")
        print(f"Kernels for {gpu}: {len(programs)}, {len(missing)} new, in {cache_dir()}")
    return 0


def _model_dry_run() -> Callable[..., None]:
    for entry in entry_points(group=_MODELS):
        dry_run: Callable[..., None] = entry.load()
        return dry_run
    raise LookupError(f"nothing installed serves --model; {remedy('generate')}")


def _step(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,8})x([1-9]\d{0,8})", text)):
        raise argparse.ArgumentTypeError(f"must be a batch size and a length, such as 4x2048, got {text}")
    return int(match[1]), int(match[2])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tileops precompile",
        description=main.__doc__,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "calls",
        nargs="*",
        metavar="OP [NAME=VALUE]",
        help="as for `tileops explain`, with ranges such as M=1..8192 or M=64..8192:64; "
        "an op by itself stands for its workload rows",
    )
    parser.add_argument("--backward", action="store_true", help="the ops' gradients too")
    parser.add_argument(
        "--check", action="store_true", help="compile nothing, and fail if a kernel is missing"
    )
    parser.add_argument(
        "-j", "--jobs", type=arguments.count, metavar="N", help="(default: one a core, up to 16)"
    )
    arguments.add_gpu(parser)
    arguments.add_cache_dir(parser)
    model = parser.add_argument_group("what `generate` needs for a model, at every length")
    model.add_argument(
        "--model",
        action="append",
        default=[],
        help="a name on the Hugging Face hub, a folder or a config.json",
    )
    model.add_argument("--max-batch", type=arguments.count, metavar="N", help="prompts at once (default: 64)")
    model.add_argument("--dtype", choices=("bfloat16", "float16"), help="(default: as `tileops generate`)")
    model.add_argument("--fp8", action="store_true", help="after `quantize_fp8`")
    model.add_argument(
        "--train",
        action="append",
        type=_step,
        metavar="BATCHxTOKENS",
        help="instead, what a training step of that size needs after `patch`; may be repeated",
    )
    return parser
