"""The stored winners of tuning: ``tuning/<card>/<kernel class>/<call>.json`` under `cache_dir`."""

import dataclasses
import hashlib
import json
import os
import re
import warnings
from functools import cache
from pathlib import Path
from typing import Any

from tileops.core.cache import cache_dir, write_atomically
from tileops.core.kernel import CallSpec, Kernel

FORMAT_VERSION = 1


def config_for(kernel_type: type[Kernel], call: CallSpec) -> Any:
    """Return the candidate that won for ``call``, or None."""
    if call.calibration is None:
        return None
    folder, winners = _shelf(kernel_type, call.calibration)
    if not winners or (name := _file_name(call)) not in winners:
        return None
    if winners[name] is None:
        winners[name] = _read(folder / name)
    # A record only points at a candidate, so none can build a config that the kernel no longer offers.
    return next((config for config in kernel_type.candidates(call) if repr(config) == winners[name]), None)


def store(kernel_type: type[Kernel], call: CallSpec, config: Any, time_us: float) -> None:
    """Make ``config`` the winner for ``call``, in this process and in those that start later."""
    folder, winners = _shelf(kernel_type, str(call.calibration))
    name = _file_name(call)
    winners[name] = repr(config)
    record = {"format_version": FORMAT_VERSION, "call": _facts(call), "config": repr(config), "us": time_us}
    try:
        write_atomically(folder / name, json.dumps(record, indent=1).encode())
    except OSError as error:
        message = f"cannot write to {folder} ({error.strerror}), so this tuning ends with the process"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


@cache
def _shelf(kernel_type: type[Kernel], card: str) -> tuple[Path, dict[str, str | None]]:
    """Return a folder and its files' winners, None until read. Listed once, so that a miss is free."""
    parts = card, f"{kernel_type.__module__}.{kernel_type.__qualname__}"
    folder = cache_dir().joinpath("tuning", *(re.sub(r"[^\w.]+", "-", part) for part in parts))
    try:
        return folder, dict.fromkeys(os.listdir(folder))
    except OSError:
        return folder, {}


def _facts(call: CallSpec) -> dict[str, str]:
    return {f.name: repr(getattr(call, f.name)) for f in dataclasses.fields(call) if f.name != "device"}


def _file_name(call: CallSpec) -> str:
    return hashlib.sha256(repr(_facts(call)).encode()).hexdigest()[:24] + ".json"


def _read(path: Path) -> str:
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] != FORMAT_VERSION:
            raise ValueError(f"format version {record['format_version']} is not {FORMAT_VERSION}")
        return str(record["config"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        message = f"{path} is damaged ({error!r}); using the default config until the op is tuned again"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return ""
