"""``tileops explain``."""

import argparse

from tileops.cli.arguments import add_gpu, gpu_of
from tileops.cli.calls import one_call, scratch_must_fit
from tileops.core import BUILTIN, dispatch
from tileops.core.catalog import op_class
from tileops.core.tensors import blanks


def main(argv: list[str]) -> int:
    """Say which kernel serves a call, and why each other one does not. It needs no GPU or compiler."""
    parser = argparse.ArgumentParser(
        prog="tileops explain",
        description=main.__doc__,
        epilog="example: tileops explain GemmFwdOp M=16 N=4096 K=7168 dtype=bfloat16 trans_b=false",
    )
    parser.add_argument("op", help="an op that `tileops list` shows")
    parser.add_argument(
        "settings", nargs="*", metavar="NAME=VALUE", help="an index, a param, dtype=, or OPTIONAL_INPUT=true"
    )
    add_gpu(parser)
    args = parser.parse_intermixed_args(argv)
    cls = op_class(args.op)
    binding = one_call(cls.spec, args.settings)
    facts = gpu_of(args)
    op = cls(**binding.params, target=BUILTIN)
    with scratch_must_fit(binding):
        choices = dispatch.explain(op, *blanks(binding.inputs.values(), "meta"), arch=facts)

    shown = ", ".join(f"{name}={value}" for name, value in {**binding.indices, **binding.params}.items())
    print(f"{args.op} with {shown.replace('torch.', '')}")
    print(
        f"on sm_{facts.arch}, {facts.sm_count} SMs, {facts.smem_budget // 1024} KiB of shared memory a block"
    )
    if not choices:
        print("\nThis call takes no kernel.")
    for choice in choices:
        width = max(map(len, (choice.key, *choice.reasons)))
        config = "" if choice.kernel.config is None else f", {choice.kernel.config}"
        print(f"\n{choice.op}, interface {choice.interface!r}")
        print(f"  {choice.key:<{width}}  chosen: {choice.kernel_type.__name__}{config}")
        for key, reason in sorted(choice.reasons.items()):
            print(f"  {key:<{width}}  {reason}")
    return 0
