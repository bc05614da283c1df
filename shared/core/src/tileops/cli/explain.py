"""``tileops explain``."""

import argparse
import ast
from typing import Any

import torch

from tileops.core import BUILTIN, dispatch
from tileops.core.catalog import op_class
from tileops.core.device import facts_of, stated_facts
from tileops.core.tensors import blanks
from tileops.manifest import Binding, OpSpec, instantiate

_WORDS = {"true": True, "false": False, "none": None}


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
    parser.add_argument("--arch", type=int, help="such as 80 or 90; by default this machine's GPU, or 90")
    args = parser.parse_intermixed_args(argv)
    cls = op_class(args.op)
    binding = _binding(cls.spec, args.settings)
    if args.arch is None and torch.cuda.is_available():
        facts = facts_of(torch.device("cuda"))
    else:
        facts = stated_facts(90 if args.arch is None else args.arch)
    op = cls(**binding.params, target=BUILTIN)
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


def _binding(spec: OpSpec, settings: list[str]) -> Binding:
    kinds = {index.name: index.kind for index in spec.forall}
    param_names = [param.name for param in spec.params]
    optional = [tensor.name for tensor in spec.inputs if tensor.optional]
    dtype_names = [name for name, kind in kinds.items() if kind == "DType"]
    params: dict[str, Any] = {}
    indices: dict[str, Any] = {}
    some = []
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not (name and equals and text):
            raise ValueError(f"expected NAME=VALUE, got {setting!r}")
        value = _value(text)
        if name in param_names:
            params[name] = value
        elif name in kinds:
            indices[name] = (value,) if kinds[name] in ("Shape", "Seq") and type(value) is int else value
        elif name == "dtype" and dtype_names:
            indices[dtype_names[0]] = value
        elif name in optional:
            if not isinstance(value, bool):
                raise ValueError(f"{name} is an optional input, so it takes true or false, got {text!r}")
            some += [name] * value
        else:
            known = ", ".join([*kinds, *param_names, *optional])
            raise ValueError(f"{spec.name} has no {name!r}; it has {known}")
    # Dtypes that are not given come from the first case that agrees with those that are.
    cases = (case for case in spec.dtype_cases() if all(indices.get(k, v) == v for k, v in case.items()))
    indices = next(cases, {}) | indices
    needed = {name for t in spec.inputs if not t.optional or t.name in some for name in t.names}
    if missing := [name for name in kinds if name in needed - indices.keys()]:
        raise ValueError(f"{spec.name} needs a value for {', '.join(missing)}, as in {missing[0]}=64")
    return instantiate(spec, params, indices, some)


def _value(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if isinstance(dtype := vars(torch).get(text.removeprefix("torch.")), torch.dtype):
        return dtype
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
