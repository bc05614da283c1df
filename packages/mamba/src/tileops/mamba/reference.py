"""Each op in plain torch: the `torch` target, and a peer of the benchmarks."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tileops.core.accuracy import accumulated
from tileops.linear_attention.pool import read_pool, write_pool
from tileops.linear_attention.recurrence import wide
from tileops.mamba.mamba2_reference import mamba2_bwd as mamba2_bwd
from tileops.mamba.mamba2_reference import mamba2_fwd as mamba2_fwd


def _silu_slope(x: Tensor) -> Tensor:
    return torch.sigmoid(x) * (1 + x * (1 - torch.sigmoid(x)))


# The causal convolution.


def _positions(x: Tensor, cu_seqlens: Tensor | None, seq_idx: Tensor | None) -> Tensor:
    """Return each token's position in its sequence, or -1 for padding. It broadcasts to ``x``."""
    tokens = torch.arange(x.shape[1], device=x.device)
    if cu_seqlens is not None:
        starts = cu_seqlens[torch.searchsorted(cu_seqlens.contiguous(), tokens, right=True) - 1]
        tokens = torch.where(tokens < cu_seqlens[-1], tokens - starts, -1)
    elif seq_idx is not None:
        starts = torch.where(seq_idx != seq_idx.roll(1, 1), tokens, 0).cummax(1).values
        tokens = torch.where(seq_idx < 0, -1, tokens - starts)
    return tokens[..., None]


def _taps(x: Tensor, positions: Tensor, width: int) -> list[Tensor]:
    """Return the input that each tap of the filter sees."""
    return [torch.where(positions >= lag, x.roll(lag, 1), 0) for lag in reversed(range(width))]


def _convolve(taps: list[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    total = wide(taps[0]) * weight[:, 0]
    for at, tap in enumerate(taps[1:], 1):
        total = total + wide(tap) * weight[:, at]
    return total if bias is None else total + bias


def causal_conv1d_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    *,
    activation: str | None,
) -> Tensor:
    positions = _positions(x, cu_seqlens, seq_idx)
    y = _convolve(_taps(wide(x), positions, weight.shape[1]), weight, bias)
    return torch.where(positions >= 0, functional.silu(y) if activation else y, 0).to(x.dtype)


def causal_conv1d_bwd(
    grad_y: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    *,
    activation: str | None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    width = weight.shape[1]
    positions = _positions(x, cu_seqlens, seq_idx)
    taps = _taps(x, positions, width)
    grad = wide(grad_y) * _silu_slope(_convolve(taps, weight, bias)) if activation else wide(grad_y)
    grad = torch.where(positions >= 0, grad, 0)
    # The same filter, on the gradients of the tokens that follow.
    later = [torch.where(positions >= lag, grad, 0).roll(-lag, 1) for lag in reversed(range(width))]
    grad_weight = torch.stack([(grad * tap).sum((0, 1)) for tap in taps], 1)
    grad_bias = None if bias is None else grad.sum((0, 1)).to(bias.dtype)
    return _convolve(later, weight, None).to(x.dtype), grad_weight.to(weight.dtype), grad_bias


def causal_conv1d_update_fwd(
    x: Tensor,
    weight: Tensor,
    conv_state: Tensor,
    bias: Tensor | None = None,
    slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    *,
    activation: str | None,
) -> Tensor:
    batch, length, channels = x.shape
    kept = conv_state.shape[2]
    offsets = torch.arange(batch + 1, device=x.device) * length if cu_seqlens is None else cu_seqlens.long()
    count = len(offsets) - 1
    states, active = read_pool(conv_state, slots, count)
    if has_initial_state is not None:
        states = torch.where(has_initial_state[:, None, None], states, 0)

    # Lay the sequences end to end, each after the tokens of its state.
    tokens = torch.arange(batch * length, device=x.device)
    sequence = (torch.searchsorted(offsets.contiguous(), tokens, right=True) - 1).clamp(max=count - 1)
    places = tokens + (sequence + 1) * kept
    of_states = torch.arange(count * kept, device=x.device).view(count, kept)
    history = x.new_empty((batch * length + count * kept, channels))
    history[offsets[:-1, None] + of_states] = states.mT
    history[places] = x.flatten(0, 1)

    y = _convolve([history[places - lag] for lag in reversed(range(weight.shape[1]))], weight, bias)
    write_pool(conv_state, slots, active, history[offsets[1:, None] + of_states].mT)
    is_real = active[sequence] & (tokens < offsets[-1])
    y = torch.where(is_real[:, None], functional.silu(y) if activation else y, 0)
    return y.view(x.shape).to(x.dtype)


# One token of a state-space layer.


def _time_step(dt: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    dt = wide(dt) if bias is None else wide(dt) + bias
    return functional.softplus(dt) if softplus else dt


def ssd_recurrent_fwd(
    A: Tensor,
    dt: Tensor,
    x: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    slots: Tensor | None = None,
    *,
    dt_softplus: bool,
    dt_min: float | None,
    dt_max: float | None,
    A_is_log: bool,
    per_channel: bool,
) -> Tensor:
    dt = _time_step(dt, dt_bias, dt_softplus)
    if dt_min is not None or dt_max is not None:
        dt = dt.clamp(dt_min, dt_max)
    A = -wide(A).exp() if A_is_log else wide(A)
    if not per_channel:
        A, dt, D = A[:, None, None], dt[..., None], None if D is None else D[:, None]
    B, C = (wide(t).repeat_interleave(x.shape[1] // t.shape[1], 1)[:, :, None] for t in (B, C))
    states, active = read_pool(state, slots, len(x))
    states = torch.exp(dt[..., None] * A) * states + (dt * x)[..., None] * B
    write_pool(state, slots, active, states)
    y = (states * C).sum(-1)
    y = y if D is None else y + wide(D) * x
    y = y if z is None else y * functional.silu(wide(z))
    return torch.where(active[:, None, None], y, 0).to(x.dtype)


# The selective scan.


def _spans(u: Tensor, cu_seqlens: Tensor | None) -> list[tuple[slice, range]]:
    """Return the rows of the states, and the tokens, of each run of sequences that are scanned together."""
    if cu_seqlens is None:
        return [(slice(None), range(u.shape[1]))]
    return [(slice(at, at + 1), range(*ends)) for at, ends in enumerate(pairwise(cu_seqlens.tolist()))]


def _by_channel(projection: Tensor, channels: int) -> Tensor:
    """Return one token's B or C, repeated for the channels of each group."""
    return wide(projection).repeat_interleave(channels // projection.shape[1], 1)


def _scan_step(state: Tensor, dt: Tensor, u: Tensor, A: Tensor, B: Tensor) -> Tensor:
    return torch.exp(dt[..., None] * A) * state + (dt * u)[..., None] * _by_channel(B, len(A))


def _first_states(u: Tensor, A: Tensor, initial_states: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    count = len(u) if cu_seqlens is None else len(cu_seqlens) - 1
    return A.new_zeros((count, *A.shape)) if initial_states is None else initial_states


def selective_scan_fwd(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    *,
    delta_softplus: bool,
) -> tuple[Tensor, Tensor]:
    dt = _time_step(accumulated(delta), delta_bias, delta_softplus)
    x = accumulated(u)
    first = _first_states(u, A, initial_states, cu_seqlens)
    outputs, final_states = [x[:, :0]], []
    for rows, tokens in _spans(u, cu_seqlens):
        state = first[rows]
        for t in tokens:
            state = _scan_step(state, dt[:, t], x[:, t], A, B[:, t])
            outputs.append((state * _by_channel(C[:, t], len(A))).sum(-1)[:, None])
        final_states.append(state)
    y = torch.cat(outputs, 1)
    y = y if D is None else y + D * x
    y = y if z is None else y * functional.silu(wide(z))
    return y.to(u.dtype), torch.cat(final_states)


def selective_scan_bwd(
    grad_y: Tensor,
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    grad_final_states: Tensor | None = None,
    *,
    delta_softplus: bool,
) -> tuple[Tensor | None, ...]:
    dt = _time_step(accumulated(delta), delta_bias, delta_softplus)
    x = accumulated(u)
    groups = B.shape[2], len(A) // B.shape[2]
    grad = accumulated(grad_y) if z is None else grad_y * functional.silu(accumulated(z))
    first = _first_states(u, A, initial_states, cu_seqlens)
    y, grad_x, grad_dt = (torch.empty_like(x) for _ in range(3))
    grad_B, grad_C = (x.new_empty(B.shape) for _ in range(2))
    grad_A = x.new_zeros(A.shape)
    grad_first = torch.empty_like(first)
    for rows, tokens in _spans(u, cu_seqlens):
        states = [first[rows]]
        for t in tokens:
            states.append(_scan_step(states[-1], dt[:, t], x[:, t], A, B[:, t]))
        grad_state = torch.zeros_like(states[0]) if grad_final_states is None else grad_final_states[rows]
        for t in reversed(tokens):
            state = states.pop()
            y[:, t] = (state * _by_channel(C[:, t], len(A))).sum(-1)
            grad_state = grad_state + grad[:, t, :, None] * _by_channel(C[:, t], len(A))
            grad_C[:, t] = (grad[:, t, :, None] * state).unflatten(1, groups).sum(2)
            grad_B[:, t] = (grad_state * (dt[:, t] * x[:, t])[..., None]).unflatten(1, groups).sum(2)
            grad_write = (grad_state * _by_channel(B[:, t], len(A))).sum(-1)
            grad_state = grad_state * torch.exp(dt[:, t, :, None] * A)
            grad_exponent = grad_state * states[-1]
            grad_A += (grad_exponent * dt[:, t, :, None]).sum(0)
            grad_dt[:, t] = (grad_exponent * A).sum(-1) + grad_write * x[:, t]
            grad_x[:, t] = grad_write * dt[:, t]
        grad_first[rows] = grad_state
    if delta_softplus:
        grad_dt = grad_dt * torch.sigmoid(_time_step(delta, delta_bias, False))
    if D is not None:
        y, grad_x = y + D * x, grad_x + D * grad
    return (
        grad_x.to(u.dtype),
        grad_dt.to(u.dtype),
        grad_A,
        grad_B.to(u.dtype),
        grad_C.to(u.dtype),
        None if D is None else (grad * x).sum((0, 1)),
        None if z is None else (grad_y * y * _silu_slope(wide(z))).to(u.dtype),
        None if delta_bias is None else grad_dt.sum((0, 1)),
        None if initial_states is None else grad_first,
    )
