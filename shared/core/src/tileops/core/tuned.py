"""The stored winners of tuning: ``tuning/<gpu>/<kernel>/<call>.json`` under `cache_dir`.

A record is matched by the values in its call and its config, in their order. So the fields and classes of
either can be renamed, and with `Kernel.tuning_name` the kernel too.
"""

import dataclasses
import hashlib
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tileops.core.cache import cache_dir, write_atomically
from tileops.core.kernel import CallSpec, Kernel, with_sizes

FORMAT_VERSION = 1

_NAMES = re.compile(r"\w+=|\w+(?=\(\w+=)")
Values = tuple[str, ...]


def config_for(kernel_type: type[Kernel], call: CallSpec) -> Any:
    """Return the candidate that won for ``call``, or None."""
    if call.calibration is None or not (winners := _winners(kernel_type, call.calibration)):
        return None
    if (winner := next((winners[key] for key in _keys(call) if key in winners), None)) is None:
        return None
    # A record only points at a candidate, so none can build a config that the kernel no longer offers.
    return next(
        (config for config in kernel_type.candidates(call) if _values([repr(config)]) == winner), None
    )


def sizes(kernel_type: type[Kernel], call: CallSpec, fields: Sequence[str]) -> Iterator[tuple[int, ...]]:
    """Yield the values of ``fields`` at which a call that is otherwise like this one has been tuned."""
    if call.calibration is None or not fields or not (winners := _winners(kernel_type, call.calibration)):
        return
    markers = [2**70 + at for at in range(len(fields))]
    for key in _keys(with_sizes(call, fields, markers)):
        pattern = re.escape("\n".join(key))
        for marker in markers:
            pattern = pattern.replace(str(marker), rf"(?P<_{marker}>\d+)")
        for values in list(winners):
            if found := re.fullmatch(pattern, "\n".join(values)):
                yield tuple(int(found[f"_{marker}"]) for marker in markers)


def store(kernel_type: type[Kernel], call: CallSpec, config: Any, time_us: float) -> None:
    """Make ``config`` the winner for ``call``, in this process and in those that start later."""
    gpu, facts = str(call.calibration), _facts(call)
    _winners(kernel_type, gpu)[_values(facts.values())] = _values([repr(config)])
    folder = _folder(kernel_type, gpu)
    record = {"format_version": FORMAT_VERSION, "call": facts, "config": repr(config), "us": time_us}
    name = hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
    try:
        write_atomically(folder / f"{name}.json", json.dumps(record, indent=1).encode())
    except OSError as error:
        message = f"cannot write to {folder} ({error.strerror}), so this tuning ends with the process"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _folder(kernel_type: type[Kernel], gpu: str) -> Path:
    name = vars(kernel_type).get("tuning_name") or f"{kernel_type.__module__}.{kernel_type.__qualname__}"
    return cache_dir().joinpath("tuning", *(re.sub(r"[^\w.]+", "-", part) for part in (gpu, name)))


@cache
def _winners(kernel_type: type[Kernel], gpu: str) -> dict[Values, Values]:
    """Return the config of each tuned call. Of two records for one call, the later holds."""
    winners = {}
    for path in sorted(_folder(kernel_type, gpu).glob("*.json"), key=_written_at):
        try:
            record = json.loads(path.read_bytes())
            if record["format_version"] != FORMAT_VERSION:
                raise ValueError(f"format version {record['format_version']} is not {FORMAT_VERSION}")
            winners[_values(record["call"].values())] = _values([record["config"]])
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            message = f"{path} is damaged ({error!r}); using the default config until the op is tuned again"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return winners


def _written_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:  # Reading it will say why.
        return 0


def _facts(call: CallSpec) -> dict[str, str]:
    return {f.name: repr(getattr(call, f.name)) for f in dataclasses.fields(call) if f.name != "device"}


def _keys(call: CallSpec) -> Iterator[Values]:
    """Yield a call's values, then without each last field that is at its default: a record may predate it."""
    values = _values(_facts(call).values())
    yield values
    for field in reversed(dataclasses.fields(call)):
        if getattr(call, field.name) != field.default:
            return
        values = values[:-1]
        yield values


def _values(reprs: Iterable[str]) -> Values:
    return tuple(_NAMES.sub("", text) for text in reprs)
