"""The recurrence of linear attention and Mamba-2 in torch, token by token, and its gradients.

A head's state is decayed by ``exp(g)``, gains ``beta * k * (v - state.T @ k).T``, and is read by ``q``.
Without the delta rule it gains ``beta * k * v.T``. It is kept in float32 or wider. As on tensor cores, the
operands of each matmul are first rounded to the dtype of ``v``, and a decay that meets a matmul is part of
an operand.

Only what the next token needs is computed a token at a time. All else is computed for a segment at once.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

_SEGMENT = 64  # The states of this many tokens are kept at a time.


class Tokens(NamedTuple):
    """Tensors of ``(batch, tokens, value heads, size)``, from `wide`. A scalar has a size of 1."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor

    def at(self, segment: slice) -> "Tokens":
        """Return a run of tokens."""
        return Tokens(*(tensor[:, segment] for tensor in self))


class _State(NamedTuple):
    """A state as the sum of ``rest`` and its latest write; or that of each token of a segment."""

    rest: Tensor
    key: Tensor
    write: Tensor

    @classmethod
    def of(cls, state: Tensor) -> "_State":
        return cls(state, torch.zeros_like(state[..., 0]), torch.zeros_like(state[..., 0, :]))

    def total(self, dtype: torch.dtype) -> Tensor:
        return self.rest + _outer(self.key, self.write, dtype)

    def last(self) -> "_State":
        """Return a segment's last state, as a copy, so that the others can be freed."""
        return _State(*(tensor[:, -1].clone() for tensor in self))


def wide(tensor: Tensor) -> Tensor:
    """Return the tensor in float32, unless it is wider."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def without_padding(tensor: Tensor, offsets: Tensor | None) -> Tensor:
    """Return a tensor of ``(batch, tokens, ...)`` with zeros for the tokens after the last sequence."""
    if offsets is None:
        return tensor
    end = int(offsets[-1])
    return torch.cat([tensor[:, :end], torch.zeros_like(tensor[:, end:])], 1)


def scan(
    tokens: Tokens, state: Tensor | None, offsets: Tensor | None, *, delta: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the outputs, and the last states as ``(sequences, heads, K, V)``."""
    first = _or_zeros(state, tokens, offsets)
    outputs, last = [], []
    end = 0
    for sequences, start, end in _spans(tokens, offsets):
        current = _State.of(first[sequences])
        for segment in _segments(start, end):
            _, states = _walk(tokens.at(segment), current, delta, dtype)
            outputs.append(_read(tokens.q[:, segment], states.total(dtype), dtype))
            current = states.last()
        last.append(current.total(dtype))
    return torch.cat([*outputs, torch.zeros_like(tokens.v[:, end:])], 1), torch.cat([*last, first[:0]])


def scan_backward(
    tokens: Tokens,
    state: Tensor | None,
    offsets: Tensor | None,
    grad_out: Tensor,
    grad_state: Tensor | None,
    *,
    delta: bool,
    dtype: torch.dtype,
) -> tuple[Tokens, Tensor]:
    """Return the gradients of `scan` for its tokens and its first states."""
    first = _or_zeros(state, tokens, offsets)
    grad_first = _or_zeros(grad_state, tokens, offsets).clone()
    grads = Tokens(*(tokens.v.new_zeros(tensor.shape) for tensor in tokens))
    for sequences, start, end in _spans(tokens, offsets):
        current = _State.of(first[sequences])
        checkpoints = []
        for segment in _segments(start, end):
            checkpoints.append((segment, current))
            current = _walk(tokens.at(segment), current, delta, dtype)[1].last()
        grad = grad_first[sequences]
        for segment, current in reversed(checkpoints):
            own, grad = _walk_back(tokens.at(segment), current, grad_out[:, segment], grad, delta, dtype)
            for into, values in zip(grads.at(segment), own, strict=True):
                into.copy_(values.sum_to_size(into.shape))
        grad_first[sequences] = grad
    return grads, grad_first


def _walk(tokens: Tokens, state: _State, delta: bool, dtype: torch.dtype) -> tuple[Tensor, _State]:
    """Return what each token of a segment writes before ``beta``, and the state after it."""
    decays = tokens.g.exp()[..., None]
    earlier_keys = torch.cat([state.key[:, None], tokens.k[:, :-1]], 1)[..., None]
    columns = decays, _rounded(earlier_keys * decays, dtype), _rounded(tokens.k, dtype)[..., None]
    rows = tokens.v[..., None, :], tokens.beta[..., None]
    rest, write = state.rest, state.write[..., None, :]
    rests, errors = [], []
    for decay, earlier_key, key, v, beta in _by_token(*columns, *rows):
        decayed = torch.addcmul(rest * decay, earlier_key, _rounded(write, dtype))
        if decay.requires_grad:  # This adds 0, and has autograd round the state as `scan_backward` does.
            rounding = (_rounded(rest, dtype) - rest).detach().nan_to_num(0, 0, 0)
            decayed = decayed + (decay - decay.detach()) * rounding
        rest = decayed
        error = v - (key * _rounded(rest, dtype)).sum(-2, keepdim=True) if delta else v
        write = beta * error
        rests.append(rest)
        errors.append(error)
    stacked = torch.stack(errors, 1)[..., 0, :]
    return stacked, _State(torch.stack(rests, 1), tokens.k, tokens.beta * stacked)


def _walk_back(
    tokens: Tokens, state: _State, grad_out: Tensor, grad: Tensor, delta: bool, dtype: torch.dtype
) -> tuple[Tokens, Tensor]:
    """Return the gradients of a segment and of its first ``state``, given that of its last."""
    decays = tokens.g.exp()
    keys = (tokens.q * decays, tokens.k * decays, tokens.q, tokens.k)
    columns = decays[..., None], *(_rounded(key, dtype)[..., None] for key in keys)
    rows = _rounded(grad_out, dtype)[..., None, :], tokens.beta[..., None]
    later = []
    for decay, decayed_q, decayed_k, q, k, out, beta in reversed(_by_token(*columns, *rows)):
        later.append(grad)
        grad = torch.addcmul(grad * decay, decayed_q, out)
        if delta:
            grad_v = beta * (k * _rounded(torch.addcmul(later[-1], q, out), dtype)).sum(-2, keepdim=True)
            grad = torch.addcmul(grad, decayed_k, _rounded(grad_v, dtype), value=-1)

    errors, states = _walk(tokens, state, delta, dtype)
    grad_states = _State(torch.stack(later[::-1], 1), tokens.q, grad_out).total(dtype)
    grad_writes = _read(tokens.k, grad_states, dtype)
    grad_q = _read(grad_out, states.total(dtype).mT, dtype)
    grad_k = _read(states.write, grad_states.mT, dtype)
    grad_v = tokens.beta * grad_writes
    if delta:
        grad_k -= _read(grad_v, states.rest.mT, dtype)
        grad_states -= _outer(tokens.k, grad_v, dtype)
    grad_g = (_rounded(grad_states, dtype) * _rounded(states.rest, dtype)).sum(-1)
    return Tokens(grad_q, grad_k, grad_v, grad_g, _read(grad_writes, errors[..., None], dtype)), grad


def _by_token(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(tensor.unbind(1) for tensor in tensors), strict=True))


def _segments(start: int, end: int) -> list[slice]:
    return [slice(at, min(at + _SEGMENT, end)) for at in range(start, end, _SEGMENT)]


def _rounded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).to(tensor.dtype)


def _read(vector: Tensor, state: Tensor, dtype: torch.dtype) -> Tensor:
    return (_rounded(vector, dtype)[..., None] * _rounded(state, dtype)).sum(-2)


def _outer(column: Tensor, row: Tensor, dtype: torch.dtype) -> Tensor:
    return _rounded(column, dtype)[..., None] * _rounded(row, dtype)[..., None, :]


def _spans(tokens: Tokens, offsets: Tensor | None) -> list[tuple[slice, int, int]]:
    """Return the states that advance together, each with its first token and the one after its last."""
    if offsets is None:
        return [(slice(None), 0, tokens.v.shape[1])]
    return [(slice(at, at + 1), *span) for at, span in enumerate(pairwise(offsets.tolist()))]


def _or_zeros(state: Tensor | None, tokens: Tokens, offsets: Tensor | None) -> Tensor:
    if state is not None:
        return state
    batch, _, heads, value_size = tokens.v.shape
    return tokens.v.new_zeros(
        batch if offsets is None else len(offsets) - 1, heads, tokens.k.shape[3], value_size
    )
