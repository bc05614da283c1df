"""The outcomes of a family's GPU tests, kept in the cache for the next benchmark run to report."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from tileops.testing.host import slug

FORMAT = 1


def record(family: str, card: str, digest: str, outcomes: Mapping[str, str]) -> None:
    """Add outcomes by test id. Those of earlier runs stay for as long as the digest does."""
    from filelock import FileLock

    from tileops.core.cache import write_atomically

    path = _path(family, card)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        merged = {**_outcomes(path, digest), **outcomes}
        write_atomically(path, json.dumps({"format": FORMAT, "digest": digest, "outcomes": merged}).encode())


def counts(family: str, card: str, digest: str) -> dict[str, int] | None:
    """How the GPU tests of exactly these kernel sources went, or None if none has run."""
    tally = Counter(_outcomes(_path(family, card), digest).values())
    return {outcome: tally[outcome] for outcome in ("passed", "failed", "skipped")} if tally else None


def _path(family: str, card: str) -> Path:
    from tileops.core.cache import cache_dir

    return cache_dir() / "gpu-tests" / f"{family}-{slug(card)}.json"


def _outcomes(path: Path, digest: str) -> dict[str, str]:
    try:
        stored = json.loads(path.read_bytes())
        return dict(stored["outcomes"]) if (stored["format"], stored["digest"]) == (FORMAT, digest) else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}  # an unreadable ledger vouches for nothing
