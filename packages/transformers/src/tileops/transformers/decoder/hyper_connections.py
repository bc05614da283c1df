"""Manifold-constrained hyper-connections (mHC): hidden states of ``(tokens, streams, size)``."""

from typing import NamedTuple

from torch import Tensor, nn

from tileops.sequence_modeling import mhc_pre

# The counts that the kernels take.
STREAMS = range(2, 5)
SINKHORN_ITERS = range(1, 65)


class HyperConnection(NamedTuple):
    """The arguments of `tileops.sequence_modeling.mhc_pre`.

    The one after a model's last layer mixes nothing back. It has one scale, and a row for each stream.
    """

    weight: Tensor
    scale: Tensor
    base: Tensor
    sinkhorn_iters: int
    eps: float
    norm_eps: float

    def __call__(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the ``post`` and ``mix`` of `mhc_post`, and the input of a mixer or block."""
        return mhc_pre(
            streams,
            self.weight,
            self.scale.to(self.weight.dtype),
            self.base.to(self.weight.dtype),
            sinkhorn_iters=self.sinkhorn_iters,
            eps=self.eps,
            norm_eps=self.norm_eps,
        )

    def expand(self, x: Tensor) -> Tensor:
        """Return the streams before the first layer, which are all alike."""
        return x[:, None].repeat(1, self.weight.shape[1] // x.shape[1], 1)

    def collapse(self, streams: Tensor) -> Tensor:
        """Return the weighted sum of the streams after the last layer. The op gets zeros for the rest."""
        count = streams.shape[1]
        missing = count + count**2
        whole = self._replace(
            weight=nn.functional.pad(self.weight, (0, 0, 0, missing)),
            scale=self.scale.repeat(3),
            base=nn.functional.pad(self.base, (0, missing)),
        )
        return whole(streams)[2]
