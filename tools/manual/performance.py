"""The performance page, and its charts."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from statistics import geometric_mean

from manual import charts
from manual.markdown import table
from tileops.bench.results import HOST_GROUP, Results, read_results
from workspace import Member

_OPENING = """# Performance

Every stored case is here, untuned, against the fastest of the peers that were timed with it.
Above 1x is faster. [Benchmarks](docs/testing.md#benchmarks) gives the method, and
[architectures](docs/architecture.md#gpus) says where the kernels have run.
[`tileops records`](docs/testing.md#records) says whether a row is still what the sources launch.

A share of the roofline can pass 100%. The bandwidth is that of a copy, which a kernel that only reads can
beat; and bytes are counted from shapes, so uneven routing in a layer of experts reads fewer than counted."""


def files(packages: Iterable[Member]) -> dict[str, str]:
    """Return the page and its charts, by their paths in the site."""
    made: dict[str, str] = {}
    overview: list[tuple[object, ...]] = []
    sections = []
    for package in packages:
        stored = [results for results in _stored(package) if results.rows]
        if not stored:
            overview.append((package.name, "Not measured", "", "", "", ""))
            continue
        sections.append(f"## {package.name}")
        for at, results in enumerate(stored):
            ratios = [row.ratio for row in results.rows]
            link = f"[{package.name}](#{package.name})"
            counts = len(ratios), sum(ratio < 1 for ratio in ratios)
            figures = f"{geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x"
            overview.append((link, results.card.removeprefix("NVIDIA "), *counts, *figures))
            stem = f"charts/{package.name}-{at}"
            made[f"{stem}-speed.svg"] = charts.speed_ups(results.rows)
            made[f"{stem}-roofline.svg"] = charts.roofline(results.rows)
            sections += _section(package, results, stem)
    head = "Family", "GPU", "Cases", "Slower", "Geometric mean", "Minimum"
    return made | {"performance.md": "\n\n".join([_OPENING, table(head, overview, 4), *sections]) + "\n"}


def _stored(package: Member) -> Iterator[Results]:
    for results in map(read_results, package.result_files()):
        yield replace(results, rows=tuple(row for row in results.rows if row.group != HOST_GROUP))


def _section(package: Member, results: Results, stem: str) -> Iterator[str]:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    yield f"{results.card}; {versions}. [The family's page]({package.folder}/README.md) names the peers."
    yield f"![Speed-up of each case of {package.name}]({stem}-speed.svg)"
    yield f"![Share of the roofline of each case of {package.name}]({stem}-roofline.svg)"
    losses = sorted((row for row in results.rows if row.ratio < 1), key=lambda row: row.ratio)
    if not losses:
        yield "No case is slower than a peer."
        return
    yield "The cases that are slower than a peer:"
    yield table(
        ("Op", "Case", "Peer", "Time, us", "Speed-up"),
        (
            (row.op, row.case, row.fastest_peer, f"{row.ours.device_us:.1f}", f"{row.ratio:.3f}x")
            for row in losses
        ),
        2,
    )
