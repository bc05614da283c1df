"""Whether a case has become slower than its stored row, beyond the noise."""

from tileops.bench.results import Row

# Runs of the same code on one model of GPU differ by some 3%, however steady each is within itself.
_BETWEEN_RUNS = 0.05


def regression(stored: Row, fresh: Row) -> str | None:
    """Return by how much ``fresh`` is slower, or None if that is within the noise.

    A warm or capped GPU slows the peers too, so the loss has to show against one of them as well: the
    fastest of the stored row's that has run again.
    """
    noise = _BETWEEN_RUNS + stored.ours.spread + fresh.ours.spread
    time = stored.time_of
    growth = time(fresh.ours) / time(stored.ours)
    text = f"from {time(stored.ours):.1f} to {time(fresh.ours):.1f} us, {growth - 1:+.0%}"
    if common := stored.peers.keys() & fresh.peers.keys():
        peer = min(common, key=lambda name: (time(stored.peers[name]), name))
        peer_growth = time(fresh.peers[peer]) / time(stored.peers[peer])
        text += f", and {peer} {peer_growth - 1:+.0%}"
        growth /= max(peer_growth, 1)
    return f"{fresh.op} {fresh.case} went {text}; the noise is {noise:.0%}" if growth > 1 + noise else None
