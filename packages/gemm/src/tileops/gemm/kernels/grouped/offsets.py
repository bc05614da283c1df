"""Reading the offsets of a grouped GEMM, which stay on the GPU and may hold anything."""

from tileops.tiles import Buffer, Expr, T, pin


def group_end(offsets: Buffer, group: Expr, groups: Expr, rows: Expr) -> Expr:
    """Return where a group ends, clamped to ``rows``.

    Group -1 ends at 0, and any group past the last ends at ``rows``.
    """
    stored = offsets[T.min(T.max(group, 0), groups - 1), 0]
    clamped = pin(T.min(T.max(stored, 0), rows))
    return pin(T.Select(group < 0, 0, T.Select(group < groups, clamped, rows)))
