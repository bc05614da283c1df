"""The two charts of one result file, as SVG."""

from collections.abc import Sequence
from io import StringIO

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from tileops.bench.results import Row

_AHEAD, _BEHIND, _PEER = "#0072b2", "#d55e00", "#999999"


def speed_ups(rows: Sequence[Row]) -> str:
    """A line for each op, with a mark for each of its cases."""
    ops = list(dict.fromkeys(row.op for row in rows))
    axes = _axes(height=1.2 + 0.22 * len(ops))
    for label, colour, marker, some in (
        ("faster than every peer", _AHEAD, "o", [row for row in rows if row.ratio >= 1]),
        ("slower than a peer", _BEHIND, "X", [row for row in rows if row.ratio < 1]),
    ):
        places = [row.ratio for row in some], [ops.index(row.op) for row in some]
        axes.scatter(*places, s=30, color=colour, marker=marker, alpha=0.75, linewidths=0, label=label)
    least, most = min(0.85, *(row.ratio for row in rows)), max(1.5, *(row.ratio for row in rows))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(least / 1.08, most * 1.08), ylim=(len(ops) - 0.4, -0.6))
    axes.set_yticks(range(len(ops)), ops)
    axes.xaxis.set_major_locator(LogLocator(2, subs=(1, 1.5) if most / least > 4 else (1, 1.25, 1.5, 1.75)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Speed over the fastest peer")
    return _svg(axes)


def roofline(rows: Sequence[Row]) -> str:
    """How close each case and its fastest peer come to the roofline, by the size of the case."""
    axes = _axes(height=3.4)
    least = [row.roofline_share * row.ours.device_us for row in rows]
    ours, peers = [row.roofline_share for row in rows], [row.roofline_share / row.ratio for row in rows]
    axes.vlines(least, peers, ours, color=_PEER, linewidth=0.5, alpha=0.5)
    axes.scatter(least, peers, s=22, facecolors="none", edgecolors=_PEER, label="fastest peer")
    axes.scatter(least, ours, s=18, color=_AHEAD, alpha=0.8, linewidths=0, label="tileops")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", ylim=(0, 1.05 * max(1, *ours, *peers)))
    axes.xaxis.set_major_locator(LogLocator(subs=(1,) if max(least) > 100 * min(least) else (1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda us, _: _time(us)))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Least time that the GPU's bandwidth and FLOP/s allow", ylabel="Share of the roofline")
    return _svg(axes)


def _time(us: float) -> str:
    return f"{us / 1000:g} ms" if us >= 1000 else f"{us:g} us" if us >= 1 else f"{us * 1000:g} ns"


def _axes(height: float) -> Axes:
    axes = Figure(figsize=(8, height), layout="constrained").add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")
    axes.set_axisbelow(True)
    axes.tick_params(labelsize=9)
    return axes


def _svg(axes: Axes) -> str:
    axes.xaxis.set_minor_formatter(NullFormatter())
    figure, text = axes.get_figure(root=True), StringIO()
    assert figure is not None
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    with rc_context({"svg.hashsalt": "tileops"}):  # The same results give the same file.
        figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()
