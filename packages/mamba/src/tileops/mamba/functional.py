"""The family as plain functions, with the names and arguments of causal-conv1d and mamba_ssm.

Those put channels before tokens, and the ops put them last. So a result is a transposed view, and an input
is read where it lies if it is one too.
"""

import math

import torch
from torch import Tensor

from tileops.core import shared_op
from tileops.mamba.ops.conv import CausalConv1dFwdOp, CausalConv1dUpdateFwdOp
from tileops.mamba.ops.mamba2 import Mamba2FwdOp
from tileops.mamba.ops.recurrent import SSDRecurrentFwdOp
from tileops.mamba.ops.scan import SelectiveScanFwdOp

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "mamba_chunk_scan_combined",
    "selective_scan_fn",
    "selective_state_update",
]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`CausalConv1dFwdOp` of ``x``, which is ``[batch, channels, tokens]``.

    States are ``[batch, channels, W - 1]`` and have gradients. ``initial_states`` costs a copy of ``x``,
    which `causal_conv1d_update` does not.
    """
    owner = "causal_conv1d_fn"
    _check_rank(owner, "x", x, 3)
    _check_rank(owner, "weight", weight, 2)
    if (seq_idx is not None or cu_seqlens is not None) and (
        initial_states is not None or return_final_states
    ):
        raise ValueError(
            f"{owner}: initial_states and return_final_states do not go with seq_idx or cu_seqlens; "
            "causal_conv1d_update keeps the states of packed sequences"
        )
    kept = weight.shape[1] - 1
    for name, states in (("initial_states", initial_states), ("final_states_out", final_states_out)):
        if states is not None and (states.shape != (*x.shape[:2], kept) or states.dtype != x.dtype):
            raise ValueError(
                f"{owner}: {name} must be {x.dtype} of shape {(*x.shape[:2], kept)}, "
                f"got {states.dtype} of shape {tuple(states.shape)}"
            )
    tokens = x.mT if initial_states is None else torch.cat([initial_states.mT, x.mT], 1)
    y: Tensor = shared_op(CausalConv1dFwdOp, _activation(activation))(
        tokens, weight, bias, cu_seqlens, seq_idx
    )
    y = y.mT if initial_states is None else y[:, kept:].mT
    if not return_final_states:
        return y
    last = tokens[:, -kept:]
    final_states = torch.nn.functional.pad(last, (0, 0, kept - last.shape[1], 0)).mT
    return y, final_states if final_states_out is None else final_states_out.copy_(final_states)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
) -> Tensor:
    """`CausalConv1dUpdateFwdOp` of ``x``, which is ``[batch, channels]`` or ``[batch, channels, tokens]``."""
    if cache_seqlens is not None:
        raise NotImplementedError("causal_conv1d_update: cache_seqlens, a circular state, is not supported")
    _check_rank("causal_conv1d_update", "x", x, 2, 3)
    op = shared_op(CausalConv1dUpdateFwdOp, _activation(activation))
    tokens = x.unsqueeze(1) if x.dim() == 2 else x.mT
    y: Tensor = op(tokens, weight, conv_state, bias, conv_state_indices, cu_seqlens, has_initial_state)
    return y.squeeze(1) if x.dim() == 2 else y.mT


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int | None = None,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """`Mamba2FwdOp`. ``chunk_size`` cannot change the result, and is ignored.

    ``cu_seqlens`` keeps sequences apart even without ``seq_idx``, and each has one of ``initial_states``.
    After ``y`` come the final states, one for each row of the batch, and the varlen states, one for each
    sequence, if they are asked for.
    """
    owner = "mamba_chunk_scan_combined"
    if z is not None or (isinstance(D, Tensor) and D.dim() == 2):
        raise NotImplementedError(f"{owner}: z, and a D for each channel, are not supported")
    if return_varlen_states and cu_seqlens is None:
        raise ValueError(f"{owner}: return_varlen_states needs cu_seqlens")
    low, high = map(float, dt_limit)
    wanted = return_final_states or return_varlen_states
    op = shared_op(Mamba2FwdOp, dt_softplus, low, None if high == math.inf else high, wanted)
    first = None if initial_states is None else initial_states.float()
    y, states = op(x, dt, A, B, C, dt_bias, first, D, cu_seqlens, seq_idx)
    results = [y]
    if return_final_states:
        results.append(states if cu_seqlens is None else states[-1:])
    if return_varlen_states:
        results.append(states)
    return tuple(results) if wanted else results[0]


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """`SSDRecurrentFwdOp`, with a value of ``dt``, ``A``, ``D`` and ``dt_bias`` for each channel.

    Mamba-2 expands those from a head's, which costs nothing. Mamba-1 has no heads or groups.
    """
    _check_rank("selective_state_update", "state", state, 3, 4)
    y: Tensor = shared_op(SSDRecurrentFwdOp, dt_softplus, per_channel=True)(
        _with_axis(A, 0, 3),
        _with_axis(dt, 1, 3),
        _with_axis(x, 1, 3),
        _with_axis(B, 1, 3),
        _with_axis(C, 1, 3),
        _with_axis(state, 1, 4),
        _with_axis(D, 0, 2),
        _with_axis(z, 1, 3),
        _with_axis(dt_bias, 0, 2),
        state_batch_indices,
    )
    return y.squeeze(1) if state.dim() == 3 else y


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_states: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`SelectiveScanFwdOp` of ``[batch, channels, tokens]``.

    ``B`` and ``C`` are ``[batch, groups, N, tokens]``, and one group needs no axis. One that is the same for
    all tokens is refused, as is a complex ``A``.
    """
    owner = "selective_scan_fn"
    for name, tensor in (("u", u), ("delta", delta), ("z", u if z is None else z)):
        _check_rank(owner, name, tensor, 3)
    for name, tensor in (("B", B), ("C", C)):
        _check_rank(owner, name, tensor, 3, 4)
    B, C = ((t.unsqueeze(1) if t.dim() == 3 else t).permute(0, 3, 1, 2) for t in (B, C))
    y, last_state = shared_op(SelectiveScanFwdOp, delta_softplus)(
        u.mT, delta.mT, A, B, C, D, None if z is None else z.mT, delta_bias, initial_states, cu_seqlens
    )
    return (y.mT, last_state) if return_last_state else y.mT


def _activation(name: str | None) -> str | None:
    return "silu" if name == "swish" else name


def _check_rank(owner: str, name: str, tensor: Tensor, *ranks: int) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{owner}: {name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dim() not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ValueError(f"{owner}: {name} must have {wanted} axes, got shape {tuple(tensor.shape)}")


def _with_axis(tensor: Tensor | None, axis: int, rank: int) -> Tensor | None:
    """Insert ``axis`` if the tensor is one short of ``rank``. Anything else is left for the op to check."""
    return tensor.unsqueeze(axis) if isinstance(tensor, Tensor) and tensor.dim() == rank - 1 else tensor
