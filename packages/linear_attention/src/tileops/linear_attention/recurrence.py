"""The recurrence of linear attention and Mamba-2 in torch, token by token, and its gradients.

A head's state is decayed by ``exp(g)``, gains ``beta * k * (v - state.T @ k).T``, and is read by ``q``.
Without the delta rule it gains ``beta * k * v.T``. It is kept in float32 or wider. As on tensor cores, the
operands of each matmul are first rounded to the dtype of ``v``, and a decay that meets a matmul is part of
an operand.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

_SEGMENT = 64  # The backward pass keeps the states of this many tokens at a time.


class Tokens(NamedTuple):
    """Tensors of ``(batch, tokens, value heads, size)``, from `wide`. A scalar has a size of 1."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor

    def at(self, index: int | slice) -> "Tokens":
        """Return one token, or a run of them."""
        return Tokens(*(tensor[:, index] for tensor in self))


class _State(NamedTuple):
    """A state as the sum of ``rest`` and its latest write."""

    rest: Tensor
    key: Tensor
    write: Tensor

    @classmethod
    def of(cls, state: Tensor) -> "_State":
        return cls(state, torch.zeros_like(state[..., 0]), torch.zeros_like(state[..., 0, :]))

    def total(self, dtype: torch.dtype) -> Tensor:
        return self.rest + _outer(self.key, self.write, dtype)

    def decayed(self, g: Tensor, dtype: torch.dtype) -> Tensor:
        decay = g.exp()
        state = self.rest * decay[..., None] + _outer(self.key * decay, self.write, dtype)
        if decay.requires_grad:  # This adds 0, and has autograd round the state as `scan_backward` does.
            rounding = (_rounded(self.rest, dtype) - self.rest).detach().nan_to_num(0, 0, 0)
            state = state + (decay - decay.detach())[..., None] * rounding
        return state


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
        for at in range(start, end):
            token = tokens.at(at)
            _, current = _step(token, current, delta, dtype)
            outputs.append(_read(token.q, current.total(dtype), dtype)[:, None])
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
        for at in range(start, end):
            if (at - start) % _SEGMENT == 0:
                checkpoints.append((at, current))
            _, current = _step(tokens.at(at), current, delta, dtype)
        grad = grad_first[sequences]
        for begin, current in reversed(checkpoints):
            steps = []
            for at in range(begin, min(begin + _SEGMENT, end)):
                error, current = _step(tokens.at(at), current, delta, dtype)
                steps.append((at, error, current))
            for at, error, current in reversed(steps):
                token, into = tokens.at(at), grads.at(at)
                parts = _State(grad, token.q, grad_out[:, at])
                grad = parts.total(dtype)
                grad_write = _read(token.k, grad, dtype)
                into.q.copy_(_read(grad_out[:, at], current.total(dtype).mT, dtype))
                into.k.copy_(_read(current.write, grad.mT, dtype))
                into.v.copy_(token.beta * grad_write)
                into.beta.copy_(_read(grad_write, error[..., None], dtype))
                if delta:
                    into.k.sub_(_read(into.v, current.rest.mT, dtype))
                    grad = grad - _outer(token.k, into.v, dtype)
                grad_gate = (_rounded(grad, dtype) * _rounded(current.rest, dtype)).sum(-1)
                into.g.copy_(grad_gate.sum_to_size(into.g.shape))
                grad = parts.decayed(token.g, dtype)
                if delta:
                    grad = grad - _outer(token.k * token.g.exp(), into.v, dtype)
        grad_first[sequences] = grad
    return grads, grad_first


def _step(token: Tokens, state: _State, delta: bool, dtype: torch.dtype) -> tuple[Tensor, _State]:
    """Return what the token writes before ``beta``, and the new state."""
    decayed = state.decayed(token.g, dtype)
    error = token.v - _read(token.k, decayed, dtype) if delta else token.v
    return error, _State(decayed, token.k, token.beta * error)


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
