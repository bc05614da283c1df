"""The family as plain functions. Tensors have the layouts that transformers' models give them."""

from torch import Tensor

from tileops.core import shared_op
from tileops.sequence_modeling.ops.engram import (
    EngramDecodeFwdOp,
    EngramGateConvFwdOp,
    EngramGateConvUpdateFwdOp,
)
from tileops.sequence_modeling.ops.mhc import MHCPostFwdOp, MHCPreFwdOp

__all__ = ["engram_decode", "engram_gate_conv", "mhc_post", "mhc_pre"]


def mhc_pre(
    streams: Tensor,
    weight: Tensor,
    scale: Tensor,
    base: Tensor,
    *,
    sinkhorn_iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """`MHCPreFwdOp`: return ``post``, ``mix`` and the layer's input, for ``streams`` of ``[..., N, C]``."""
    op = shared_op(MHCPreFwdOp, sinkhorn_iters, eps, norm_eps)
    outputs: tuple[Tensor, Tensor, Tensor] = op(streams, weight, scale, base)
    return outputs


def mhc_post(layer_output: Tensor, streams: Tensor, post: Tensor, mix: Tensor) -> Tensor:
    """`MHCPostFwdOp`: return the streams after the layer."""
    new_streams: Tensor = shared_op(MHCPostFwdOp)(layer_output, streams, post, mix)
    return new_streams


def engram_gate_conv(
    streams: Tensor,
    key: Tensor,
    value: Tensor,
    query_norm: Tensor,
    key_norm: Tensor,
    conv_norm: Tensor,
    conv_weight: Tensor,
    conv_state: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilation: int = 3,
    eps: float = 1e-6,
    signed_sqrt: bool = True,
    unit_offset: bool = True,
) -> Tensor:
    """`EngramGateConvFwdOp`, or with a ``conv_state``, `EngramGateConvUpdateFwdOp`, which has no gradients.

    The streams share one axis with their channels. ``streams``, ``key`` and the result are ``[B, S, N * C]``,
    ``value`` is ``[B, S, C]``, the norms' weights are ``[N * C]``, ``conv_weight`` is ``[N * C, 1, W]``, and
    ``conv_state`` is ``[B, N * C, (W - 1) * dilation]``.
    """
    split = _Splitter("engram_gate_conv", streams, _axis("engram_gate_conv", "value", value, 3, 2))
    inputs = [split("streams", streams, 3, 2), split("key", key, 3, 2), value]
    inputs += split.weights(query_norm, key_norm, conv_norm, conv_weight)
    if conv_state is not None:
        inputs.append(split("conv_state", conv_state, 3, 1))
    op_type = EngramGateConvFwdOp if conv_state is None else EngramGateConvUpdateFwdOp
    y: Tensor = shared_op(op_type, dilation, eps, signed_sqrt, unit_offset)(*inputs, mask)
    return y.flatten(2)


def engram_decode(
    streams: Tensor,
    embeddings: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    query_norm: Tensor,
    key_norm: Tensor,
    conv_norm: Tensor,
    conv_weight: Tensor,
    conv_state: Tensor,
    mask: Tensor | None = None,
    *,
    dilation: int = 3,
    eps: float = 1e-6,
    signed_sqrt: bool = True,
    unit_offset: bool = True,
) -> Tensor:
    """`EngramDecodeFwdOp`, in the layouts of `engram_gate_conv`.

    ``embeddings`` is ``[B, S, E]``, ``key_weight`` is ``[N * C, E]`` and ``value_weight`` is ``[C, E]``.
    """
    split = _Splitter("engram_decode", streams, _axis("engram_decode", "value_weight", value_weight, 2, 0))
    inputs = [split("streams", streams, 3, 2), embeddings, key_weight, value_weight]
    inputs += split.weights(query_norm, key_norm, conv_norm, conv_weight)
    op = shared_op(EngramDecodeFwdOp, dilation, eps, signed_sqrt, unit_offset)
    y: Tensor = op(*inputs, split("conv_state", conv_state, 3, 1), mask)
    return y.flatten(2)


def _axis(owner: str, name: str, tensor: Tensor, rank: int, axis: int) -> int:
    """Return the size of an axis, of a tensor that must have ``rank`` of them."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{owner}: {name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dim() != rank:
        raise ValueError(f"{owner}: {name} must have rank {rank}, got shape {tuple(tensor.shape)}")
    return tensor.shape[axis]


class _Splitter:
    """Views an axis of ``N * C`` as two, for an Engram op."""

    def __init__(self, owner: str, streams: Tensor, channels: int) -> None:
        self._owner = owner
        self._width = _axis(owner, "streams", streams, 3, 2)
        if channels == 0 or self._width % channels:
            raise ValueError(
                f"{owner}: the last axis of streams must be a multiple of the value's {channels} channels, "
                f"got {self._width}"
            )
        self._sizes = self._width // channels, channels

    def __call__(self, name: str, tensor: Tensor, rank: int, axis: int) -> Tensor:
        if _axis(self._owner, name, tensor, rank, axis) != self._width:
            raise ValueError(
                f"{self._owner}: axis {axis} of {name} must have the streams' {self._width} channels, "
                f"got shape {tuple(tensor.shape)}"
            )
        split: Tensor = tensor.unflatten(axis, self._sizes)
        return split

    def weights(self, query: Tensor, key: Tensor, conv: Tensor, conv_weight: Tensor) -> list[Tensor]:
        if _axis(self._owner, "conv_weight", conv_weight, 3, 1) != 1:
            raise ValueError(
                f"{self._owner}: conv_weight must be depthwise, [N * C, 1, W], got {tuple(conv_weight.shape)}"
            )
        return [
            self("query_norm", query, 1, 0),
            self("key_norm", key, 1, 0),
            self("conv_norm", conv, 1, 0),
            self("conv_weight", conv_weight, 3, 0).squeeze(2),
        ]
