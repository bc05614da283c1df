"""Mamba-1's selective scan, and its gradients."""

from tileops.core import Op


class SelectiveScanFwdOp(Op):
    """For each token, ``state = exp(delta * A) * state + delta * u * B`` and ``y = (state @ C + D * u) * silu(z)``."""

    delta_softplus: bool = False


class SelectiveScanBwdOp(Op):
    """The gradients of `SelectiveScanFwdOp`."""

    delta_softplus: bool = False
