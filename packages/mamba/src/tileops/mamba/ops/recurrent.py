"""One token of a state-space layer, on a pool of states."""

from dataclasses import KW_ONLY

from tileops.core import Op


class SSDRecurrentFwdOp(Op):
    """``state = exp(dt * A) * state + dt * outer(x, B)`` in place, and ``y = (state @ C + D * x) * silu(z)``."""

    dt_softplus: bool = False
    _: KW_ONLY
    dt_min: float | None = None
    dt_max: float | None = None
    A_is_log: bool = False
    per_channel: bool = False
