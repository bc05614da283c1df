"""Flags that several commands take."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from tempfile import TemporaryFile

import torch

from tileops.core.cache import NO_COMPILE, cache_dir
from tileops.core.device import DeviceFacts, facts_of, stated_facts

_MOST_SMS = 2**16


def count(text: str) -> int:
    """An argument's type: a whole number from 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def add_gpu(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", type=int, help="such as 80 or 90; by default this machine's GPU, or 90")
    parser.add_argument(
        "--sms", type=count, metavar="N", help="the GPU's SMs, if not the usual number for its architecture"
    )


def gpu_of(args: argparse.Namespace) -> DeviceFacts:
    if args.sms and args.sms > _MOST_SMS:
        raise ValueError(f"--sms must be at most {_MOST_SMS}, got {args.sms}")
    if args.arch is None and torch.cuda.is_available():
        facts = facts_of(torch.device("cuda"))
    else:
        facts = stated_facts(90 if args.arch is None else args.arch)
    return replace(facts, sm_count=args.sms or facts.sm_count)


def add_cache_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache-dir", metavar="DIR", help="in place of $TILEOPS_CACHE_DIR")


@contextmanager
def using_cache(folder: str | None) -> Iterator[None]:
    """Use that folder, if one is given, and compile even where run-time compiles are forbidden."""
    before = {name: os.environ.get(name) for name in ("TILEOPS_CACHE_DIR", NO_COMPILE)}
    os.environ.update({"TILEOPS_CACHE_DIR": folder or str(cache_dir()), NO_COMPILE: "0"})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def make_writable_cache() -> None:
    """Raise unless what a command builds can be kept. At run time that is only worth a warning."""
    try:
        (cache_dir() / "kernels").mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=cache_dir() / "kernels").close()
    except OSError as error:
        raise OSError(f"cannot write to {cache_dir()}: {error.strerror}") from None
