"""``tileops cache``."""

import argparse
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tileops.cli import arguments
from tileops.core.cache import cache_dir, header_of

# Only files that are named as ours are ever removed, so a folder given by mistake loses nothing.
_KERNEL, _DIGEST = "kernels/*-sm[0-9]*-", "[0-9a-f]" * 24
_FILES = {
    "kernels": (
        f"{_KERNEL}{_DIGEST}.so",
        f"{_KERNEL}{_DIGEST}.lock",
        f"{_KERNEL}{_DIGEST}.so.*.partial",
        f"ir/*-{_DIGEST}-??????.json",  # The fingerprints that `tileops records` keeps of programs.
    ),
    "tuning": (f"tuning/*/*/{_DIGEST}.json", f"tuning/*/*/.{_DIGEST}.json.*.partial"),
}


@dataclass
class Contents:
    """What the cache holds: each architecture's programs and their sizes, and each GPU's winners."""

    kernels: dict[int, list[tuple[str, int]]] = field(default_factory=dict)
    damaged: list[Path] = field(default_factory=list)
    winners: Counter[str] = field(default_factory=Counter)


def main(argv: list[str]) -> int:
    """Show or clear the compiled kernels and the tuning."""
    parser = argparse.ArgumentParser(prog="tileops cache", description=main.__doc__)
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--list", action="store_true", help="name each kernel")
    action.add_argument("--clear", choices=(*_FILES, "all"), help="remove these")
    arguments.add_cache_dir(parser)
    args = parser.parse_args(argv)
    with arguments.using_cache(args.cache_dir):
        if args.cache_dir and not cache_dir().is_dir():
            raise ValueError(f"there is no folder {args.cache_dir}")
        for part in (part for part in _FILES if args.clear in (part, "all")):
            _clear(part)
        print(cache_dir())
        _show(contents(), args.list)
    return 0


def contents() -> Contents:
    found = Contents(winners=Counter(path.parts[-3] for path in cache_dir().glob(_FILES["tuning"][0])))
    for path in sorted(cache_dir().glob(_FILES["kernels"][0])):
        try:
            header = header_of(path)
            found.kernels.setdefault(header["arch"], []).append((header["program"], path.stat().st_size))
        except (OSError, ValueError):
            found.damaged.append(path)
    return found


def _show(found: Contents, each: bool) -> None:
    for arch, kernels in sorted(found.kernels.items()):
        print(f"  kernels for sm_{arch}: {len(kernels)}, {sum(size for _, size in kernels) / 2**20:.1f} MiB")
        for program, _ in kernels if each else ():
            print(f"    {program}")
    for gpu, count in sorted(found.winners.items()):
        print(f"  calls tuned on {gpu}: {count}")
    for path in found.damaged:
        print(f"  damaged or unreadable: {path.name}")
    if found == Contents():
        print("  empty")


def _clear(part: str) -> None:
    paths = [path for pattern in _FILES[part] for path in cache_dir().glob(pattern)]
    for path in paths:
        path.unlink(missing_ok=True)
    for folder in sorted(
        {up for path in paths for up in path.parents if cache_dir() in up.parents}, reverse=True
    ):
        with suppress(OSError):  # It holds other files too.
            folder.rmdir()
