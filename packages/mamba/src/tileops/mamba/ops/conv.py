"""The depthwise causal convolution: on whole sequences, its gradients, and continued from a pool of states."""

from typing import Literal

from tileops.core import Op


class CausalConv1dFwdOp(Op):
    """``y[t] = activation(bias + sum(weight[:, j] * x[t - W + 1 + j]))``, with zeros before each sequence."""

    activation: Literal["silu"] | None = None


class CausalConv1dBwdOp(Op):
    """The gradients of `CausalConv1dFwdOp`."""

    activation: Literal["silu"] | None = None


class CausalConv1dUpdateFwdOp(Op):
    """`CausalConv1dFwdOp` on the next tokens of sequences, whose last ones are kept in ``conv_state``."""

    activation: Literal["silu"] | None = None
