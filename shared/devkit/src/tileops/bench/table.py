"""Result files as Markdown, and the ``tileops table`` command that keeps such tables current in docs."""

import argparse
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean

from tileops.bench.results import HOST_GROUP, Results, Row, read_results, summarise

_OPENING = re.compile(r"^<!-- tileops table (.+?) -->\r?$", re.MULTILINE)
_CLOSING = "<!-- end of table -->"
_FENCE = re.compile(r"^```", re.MULTILINE)
_PEERS_NAMED = 3


def render_table(
    results: Results, *, op: str | None = None, summary: bool = False, model: bool = False, host: bool = False
) -> str:
    """Markdown for a result file: a line a case, or with ``summary`` a line for each op and group.

    With ``model`` the cases are a whole model's, and each of their peers has a line. With ``host`` they
    are those that compare host time, which no other table has.
    """
    rows = [row for row in results.rows if op in (None, row.op) and host == (row.group == HOST_GROUP)]
    if not rows:
        known = ", ".join(sorted({row.op for row in results.rows})) or "none"
        raise ValueError(f"the results have no rows of {op or 'any op'} (ops: {known})")
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    tests = ", ".join(f"{count} {outcome}" for outcome, count in (results.gpu_tests or {}).items())
    table = (summary_lines if summary else _model_lines if model else _host_lines if host else case_lines)(
        rows
    )
    return "\n".join([*table, "", f"{results.card}; {versions}. GPU tests: {tests or 'none on record'}."])


def case_lines(rows: Sequence[Row]) -> list[str]:
    cells = (
        (
            row.op,
            row.case,
            " + ".join(row.kernels),
            row.fastest_peer,
            f"{row.ours.device_us:.1f}",
            f"{row.peers[row.fastest_peer].device_us:.1f}",
            f"{row.ratio:.2f}x",
            f"{row.roofline_share:.0%}",
            f"{row.ours.host_us:.1f}",
            f"{row.peers[row.fastest_peer].host_us:.1f}",
        )
        for row in rows
    )
    numbers = ("Time, us", "Peer, us", "Speed-up", "Roofline", "Host, us", "Peer host, us")
    return _markdown(("Op", "Case", "Kernel", "Fastest peer"), numbers, cells)


def _model_lines(rows: Sequence[Row]) -> list[str]:
    cells = (
        (
            *(row.case, name, "" if at else row.remark),
            *(f"{row.ours.device_us / 1000:.2f}", f"{peer.device_us / 1000:.2f}"),
            *(f"{peer.device_us / row.ours.device_us:.2f}x", f"{row.roofline_share:.0%}"),
        )
        for row in rows
        for at, (name, peer) in enumerate(row.peers.items())
    )
    return _markdown(("Case", "Peer", "Remark"), ("Time, ms", "Peer, ms", "Speed-up", "Roofline"), cells)


def headline_lines(results: Results, cases: Sequence[str]) -> list[str]:
    """A line for each of these cases of a whole model, against its fastest peer."""
    rows = {row.case: row for row in results.rows}
    if missing := [case for case in cases if case not in rows]:
        raise ValueError(f"the results have no case {missing[0]!r}")
    cells = (
        (
            *(row.case, row.fastest_peer, f"{row.ours.device_us / 1000:.2f}"),
            *(f"{row.peers[row.fastest_peer].device_us / 1000:.2f}", f"{row.ratio:.2f}x"),
        )
        for row in map(rows.__getitem__, cases)
    )
    return _markdown(("Case", "Fastest peer"), ("Time, ms", "Peer, ms", "Speed-up"), cells)


def _host_lines(rows: Sequence[Row]) -> list[str]:
    cells = (
        (
            row.case,
            row.fastest_peer,
            f"{row.ours.host_us:.1f}",
            f"{row.peers[row.fastest_peer].host_us:.1f}",
            f"{1 / row.ratio:.2f}x",
        )
        for row in rows
    )
    return _markdown(("Case", "Peer"), ("Host, us", "Peer host, us", "Of the peer's time"), cells)


def overview_lines(all_results: Sequence[Results]) -> list[str]:
    """A line for each family: its most frequent fastest peers, and the speed-up against the fastest."""
    cells = []
    for results in all_results:
        rows = [row for row in results.rows if row.group != HOST_GROUP]
        if not rows:
            raise ValueError(f"the results of {results.family} have no rows")
        peers = Counter(row.fastest_peer for row in rows).most_common(_PEERS_NAMED)
        if others := len(rows) - sum(count for _, count in peers):
            peers.append(("others", others))
        ratios = [row.ratio for row in rows]
        figures = str(len(rows)), f"{geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x"
        cells.append((results.family, ", ".join(f"{name} ({count})" for name, count in peers), *figures))
    return _markdown(("Family", "Fastest peer (cases)"), ("Cases", "Geometric mean", "Minimum"), cells)


def summary_lines(rows: Sequence[Row]) -> list[str]:
    cells = (
        (op, group, worst.case, str(count), f"{mean:.2f}x", f"{worst.ratio:.2f}x")
        for (op, group), (count, mean, worst) in summarise(rows).items()
    )
    return _markdown(("Op", "Group", "Worst case"), ("Cases", "Geometric mean", "Minimum"), cells)


def _markdown(words: Sequence[str], numbers: Sequence[str], cells: Iterable[Sequence[str]]) -> list[str]:
    """A table that also lines up as plain text: columns of words to the left, of numbers to the right."""
    table = [[cell.replace("|", r"\|") for cell in line] for line in ((*words, *numbers), *cells)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * (width - 1) + "-:"[i >= len(words)] for i, width in enumerate(widths)])
    formats = [f"{'<>'[i >= len(words)]}{width}" for i, width in enumerate(widths)]
    return [f"| {' | '.join(map(format, line, formats))} |" for line in table]


def refreshed(doc: Path) -> str:
    """The text of ``doc`` with each marked table rendered anew from the result file that its marker names."""
    text = doc.read_text(encoding="utf-8")
    markers = [m for m in _OPENING.finditer(text) if len(_FENCE.findall(text, 0, m.start())) % 2 == 0]
    if not markers:
        raise ValueError(f"{doc} has no line <!-- tileops table RESULT_FILE -->")
    limit = len(text)
    for marker in reversed(markers):
        end = text.find(_CLOSING, marker.end(), limit)
        if end < 0:
            raise ValueError(f"{doc}: no {_CLOSING} after {marker[0]}")
        options = _parser().parse_args(shlex.split(marker[1]))
        table = _rendered(doc.parent, options)
        text = f"{text[: marker.end()]}\n{table}\n{text[end:]}"
        limit = marker.start()
    return text


def _rendered(folder: Path, options: argparse.Namespace) -> str:
    if options.overview is not None:
        all_results = [read_results(folder / file) for file in (options.file, *options.overview)]
        gpus = " and ".join(dict.fromkeys(results.card for results in all_results))
        return "\n".join([*overview_lines(all_results), "", f"{gpus}."])
    if options.headline:
        results = read_results(folder / options.file)
        return "\n".join([*headline_lines(results, options.headline), "", f"{results.card}."])
    kind = {name: getattr(options, name) for name in ("summary", "model", "host")}
    return render_table(read_results(folder / options.file), op=options.op, **kind)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tileops table", description="Show benchmark results as Markdown.")
    parser.add_argument("file", type=Path, help="a result file; with --refresh or --check, a Markdown file")
    parser.add_argument("--op", help="only this op's rows")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--summary", action="store_true", help="geometric mean and minimum of each op and group"
    )
    mode.add_argument("--model", action="store_true", help="a line for each peer, in milliseconds")
    mode.add_argument(
        "--headline", nargs="+", metavar="CASE", help="these cases of a model, each against its fastest peer"
    )
    mode.add_argument("--host", action="store_true", help="the cases that compare host time")
    mode.add_argument(
        "--overview", nargs="*", type=Path, metavar="FILE", help="a line for this file, and for each of these"
    )
    mode.add_argument("--refresh", action="store_true", help="rewrite the file's marked tables")
    mode.add_argument("--check", action="store_true", help="fail if --refresh would change the file")
    return parser


def main(argv: Sequence[str]) -> int:
    """Show benchmark results as Markdown, or refresh them in a doc."""
    parser = _parser()
    options = parser.parse_args(argv)
    if options.op and (options.refresh or options.check):
        parser.error("--op belongs in the table's marker")
    try:
        if options.refresh:
            from tileops.core.cache import write_atomically

            write_atomically(options.file, refreshed(options.file).encode())
        elif not options.check:
            print(_rendered(Path(), options))
        elif refreshed(options.file) != options.file.read_text(encoding="utf-8"):
            print(f"{options.file} is out of date: tileops table --refresh {options.file}", file=sys.stderr)
            return 1
    except (OSError, ValueError) as error:
        print(f"tileops table: {error}", file=sys.stderr)
        return 2
    return 0
