"""The residual stream, and its RMS norms."""

from typing import NamedTuple

from torch import Tensor

from tileops import elementwise, norm


class Hidden(NamedTuple):
    """The hidden states are ``x + residual``. Where a GEMM's epilogue cannot add them, the next norm does."""

    x: Tensor
    residual: Tensor | None = None

    def summed(self) -> Tensor:
        return self.x if self.residual is None else elementwise.add(self.x, self.residual)


class Norm(NamedTuple):
    """An RMS norm of the last axis. With a unit offset it scales by ``1 + weight``."""

    weight: Tensor | None
    eps: float
    unit_offset: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return norm.rms_norm(x, x.shape[-1], self.weight, self.eps, unit_offset=self.unit_offset)

    def of_sum(self, hidden: Hidden) -> tuple[Tensor, Tensor]:
        """Return the norm of the hidden states, and those."""
        if hidden.residual is None:
            return self(hidden.x), hidden.x
        return norm.fused_add_rms_norm(
            hidden.x, hidden.residual, hidden.x.shape[-1], self.weight, self.eps, unit_offset=self.unit_offset
        )
