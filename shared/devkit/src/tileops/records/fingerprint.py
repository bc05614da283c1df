"""The fingerprint of a GPU test or benchmark, and whether the run on record still has it."""

from collections.abc import Iterable, Mapping
from typing import Any

import pytest
import torch

from tileops.bench.results import Results
from tileops.core import DeviceFacts
from tileops.manifest import families
from tileops.records import sources
from tileops.records.launches import REFUSED, call_fingerprint
from tileops.testing.project import Project, record_id


def fingerprint(item: pytest.Item, project: Project, calls: Iterable[str], facts: DeviceFacts) -> str:
    """Return the digests of what the calls launch, of the test, and of the code that no dry run sees."""
    launches = sources.digest_of(*((text, call_fingerprint(text, facts)) for text in sorted(calls)))
    cases = item.callspec.params if hasattr(item, "callspec") else {}
    test = sources.digest_of(
        sources.definition_digest(item.path, getattr(item, "originalname", item.name)), _stated(cases)
    )
    around = sources.digest_of(
        item.get_closest_marker("smoke") and sources.call_path_digest(),
        project.module not in families().values() and sources.package_digest(project.module),
    )
    return f"{launches}-{test[:8]}-{around[:8]}"


def staleness(item: pytest.Item, project: Project, results: Results) -> str | None:
    """Return why ``results`` do not show that the item passes as it is today, or None if they do."""
    run = results.runs.get(record_id(item, project))
    if run is None or results.facts is None:
        return "it has no run on record"
    facts = DeviceFacts(*results.facts)
    for text in run.calls:
        if (found := call_fingerprint(text, facts)).startswith(REFUSED):
            return found
    now = fingerprint(item, project, run.calls, facts)
    reasons = "what it launches has changed", "the test has changed", "the call path has changed"
    for reason, old, new in zip(reasons, run.fingerprint.split("-"), now.split("-"), strict=False):
        if old != new:
            return reason
    return None if run.outcome == "passed" else run.outcome


def _stated(value: Any) -> Any:
    """Return as much of a case as reads the same in every process."""
    if isinstance(value, Mapping):
        return sorted((str(name), _stated(item)) for name, item in value.items())
    if isinstance(value, tuple | list):
        return [_stated(item) for item in value]
    if isinstance(value, str | int | float | torch.dtype | None):
        return value
    return getattr(value, "_definition", None)
