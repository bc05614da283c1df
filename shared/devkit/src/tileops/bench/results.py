"""The result file of one family on one GPU: its benchmark rows, and each run of a GPU test or benchmark."""

import hashlib
import json
import math
import os
import tempfile
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, astuple, dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from filelock import FileLock

FORMAT = 2
HOST_GROUP = "host time"
"""The group of rows that compare time on the host, where all others compare time on the GPU."""
_OUTCOMES = ("passed", "failed", "skipped")


@dataclass(frozen=True)
class Measured:
    """One implementation on one case. Times are microseconds a call; ``spread`` is a share of the median."""

    device_us: float
    spread: float
    host_us: float


@dataclass(frozen=True)
class Row:
    """One case: the op, and the peers that were timed with it.

    Attributes:
        remark: Any further figures.
        run: The id of the benchmark that measured it. Format 1 does not say.
    """

    op: str
    case: str
    group: str
    kernels: tuple[str, ...]
    ours: Measured
    peers: Mapping[str, Measured]
    roofline_share: float
    remark: str = ""
    run: str = ""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.op, self.group, self.case

    def time_of(self, measured: Measured) -> float:
        """Return the time that this row compares."""
        return measured.host_us if self.group == HOST_GROUP else measured.device_us

    @property
    def fastest_peer(self) -> str:
        return min(self.peers, key=lambda name: self.time_of(self.peers[name]))

    @property
    def ratio(self) -> float:
        """The op's speed over the fastest peer's: above 1 is a win."""
        return self.time_of(self.peers[self.fastest_peer]) / self.time_of(self.ours)

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in asdict(self).items() if value != "" or name == "group"}
        fields["kernels"] = list(self.kernels)
        return {**fields, "fastest_peer": self.fastest_peer, "ratio": round(self.ratio, 4)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Row":
        given = {"remark": "", "run": "", **data}
        row = cls(
            **{name: _typed(given, name, str) for name in ("op", "case", "group", "remark", "run")},
            kernels=tuple(_items(given, "kernels", str)),
            ours=_measured(_typed(given, "ours", dict)),
            peers={name: _measured(peer) for name, peer in _entries(given, "peers", dict).items()},
            roofline_share=_number(given, "roofline_share"),
        )
        if not row.peers or not all(row.time_of(one) > 0 for one in (row.ours, *row.peers.values())):
            raise ValueError(f"{row.op} {row.case} needs a peer, and times above zero")
        return row


@dataclass(frozen=True)
class Run:
    """How a GPU test or benchmark went, the calls of ops that it made, and the fingerprint of those."""

    outcome: str
    fingerprint: str
    calls: tuple[str, ...]


@dataclass(frozen=True)
class Results:
    """All that is on record of a family on one GPU.

    Attributes:
        kernel_digest: Changes with the kernels that have run. In format 2 it follows from ``runs``.
        gpu_tests: How many tests had each outcome, or None if none has run. It follows from ``runs`` too.
        runs: By the id of the test or benchmark. Format 1 has none.
        facts: The GPU's architecture, SMs and shared memory, as `DeviceFacts` takes them.
    """

    family: str
    card: str
    versions: Mapping[str, str]
    kernel_digest: str
    gpu_tests: Mapping[str, int] | None
    rows: tuple[Row, ...]
    runs: Mapping[str, Run] = field(default_factory=dict)
    facts: tuple[int, ...] | None = None


def summarise(rows: Iterable[Row]) -> dict[tuple[str, str], tuple[int, float, Row]]:
    """For each op and group: the number of rows, the geometric mean of their ratios, and the worst row."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.op, row.group), []).append(row)
    return {
        key: (len(group), geometric_mean(row.ratio for row in group), min(group, key=lambda row: row.ratio))
        for key, group in groups.items()
    }


def read_results(path: str | Path) -> Results:
    """Read a result file. Raises ValueError, naming the file, if it is not one that this version can read."""
    try:
        data = json.loads(Path(path).read_bytes())
        if (found := data["format"]) in (1, FORMAT):
            return _from_json(data)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a tileops result file: {problem}") from None
    raise ValueError(f"{path} has format {found!r}, and this tileops-devkit reads formats 1 and {FORMAT}")


def write_results(path: Path, results: Results) -> None:
    """Merge ``results`` into the file. A run replaces its earlier one, with the rows that it measured."""
    with _lock(path):
        old = read_results(path) if path.exists() else replace(results, rows=(), runs={})
        if results.rows and old.versions.get("torch") != results.versions.get("torch"):
            old = _without(old, {row.run for row in old.rows})  # Their peers were those of another torch.
        fresh = {row.key: row for row in results.rows}
        kept = {row.key: row for row in old.rows if row.run not in results.runs or row.key in fresh}
        # The versions stand under the tables, so tests alone do not change those of stored rows.
        versions = old.versions if old.rows and not results.rows else results.versions
        rows = tuple((kept | fresh).values())
        _write(path, replace(results, versions=versions, rows=rows, runs={**old.runs, **results.runs}))


def forget_runs(path: Path, names: Collection[str]) -> None:
    """Remove the runs of these ids from the file, with their rows."""
    if names:
        with _lock(path):
            _write(path, _without(read_results(path), names))


def _without(results: Results, names: Collection[str]) -> Results:
    runs = {name: run for name, run in results.runs.items() if name not in names}
    return replace(results, runs=runs, rows=tuple(row for row in results.rows if row.run not in names))


def _lock(path: Path) -> FileLock:
    name = hashlib.sha256(bytes(path.resolve())).hexdigest()[:16]
    return FileLock(Path(tempfile.gettempdir(), f"tileops-results-{os.getuid()}-{name}.lock"))


def _write(path: Path, results: Results) -> None:
    """A line for each row and run, for diffs."""
    from tileops.core.cache import write_atomically

    head = {name: getattr(results, name) for name in ("family", "card", "facts", "versions")}
    rows = ",\n".join(f"  {json.dumps(row.to_json())}" for row in results.rows)
    runs = ",\n".join(
        f"  {json.dumps(name)}: {json.dumps(astuple(run))}" for name, run in sorted(results.runs.items())
    )
    opening = json.dumps({"format": FORMAT, **head}).removesuffix("}")
    write_atomically(path, f'{opening},\n "rows": [\n{rows}\n ],\n "runs": {{\n{runs}\n }}\n}}\n'.encode())


def _from_json(data: Mapping[str, Any]) -> Results:
    head = _typed(data, "family", str), _typed(data, "card", str), _entries(data, "versions", str)
    rows = tuple(map(Row.from_json, _items(data, "rows", dict)))
    if data["format"] == 1:
        tests = None if data["gpu_tests"] is None else _entries(data, "gpu_tests", int)
        return Results(*head, _typed(data, "kernel_digest", str), tests, rows)
    runs = {name: _run(run) for name, run in _entries(data, "runs", list).items()}
    facts = None if data["facts"] is None else tuple(_items(data, "facts", int))
    if facts is not None and (len(facts) != 3 or min(facts) < 1):
        raise ValueError("facts must be an architecture, a count of SMs and bytes of shared memory")
    tally = Counter(run.outcome for name, run in runs.items() if not _is_benchmark(name))
    digest = hashlib.sha256(repr(sorted(run.fingerprint for run in runs.values())).encode()).hexdigest()[:16]
    return Results(
        *head, digest, {one: tally[one] for one in _OUTCOMES} if tally else None, rows, runs, facts
    )


def _is_benchmark(run_id: str) -> bool:
    return Path(run_id.partition("::")[0]).name.startswith("bench_")


def _run(values: list[Any]) -> Run:
    given = dict(zip(("outcome", "fingerprint", "calls"), values, strict=False))
    if given["outcome"] not in _OUTCOMES:
        raise ValueError(f"outcome must be one of {', '.join(_OUTCOMES)}, got {given['outcome']!r:.40}")
    return Run(given["outcome"], _typed(given, "fingerprint", str), tuple(_items(given, "calls", str)))


def _measured(data: Mapping[str, Any]) -> Measured:
    return Measured(*(_number(data, name) for name in ("device_us", "spread", "host_us")))


def _number(data: Mapping[str, Any], name: str) -> float:
    if type(data[name]) not in (int, float) or not math.isfinite(data[name]):
        raise ValueError(f"{name} must be a number, got {json.dumps(data[name]):.40}")
    return float(data[name])


def _typed(data: Mapping[str, Any], name: str, kind: type) -> Any:
    if not isinstance(data[name], kind):
        raise ValueError(f"{name} must be a {kind.__name__}, got {json.dumps(data[name]):.40}")
    return data[name]


def _items(data: Mapping[str, Any], name: str, kind: type) -> list[Any]:
    each = f"each of {name}"
    return [_typed({each: item}, each, kind) for item in _typed(data, name, list)]


def _entries(data: Mapping[str, Any], name: str, kind: type) -> dict[str, Any]:
    return {key: _typed(data[name], key, kind) for key in _typed(data, name, dict)}
