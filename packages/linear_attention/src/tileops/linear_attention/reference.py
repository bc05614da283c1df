"""Each op in plain torch: its gates and norms, and then the token-by-token `recurrence`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from tileops.core import accuracy
from tileops.linear_attention.pool import read_pool, write_pool
from tileops.linear_attention.recurrence import Tokens, scan, scan_backward, wide, without_padding

_L2_EPS = 1e-6


@dataclass
class _Layer:
    """The inputs and params of any op. Without ``g`` nothing decays; ``beta`` means the delta rule."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    beta: Tensor | None
    initial_state: Tensor | None = None
    cu_seqlens: Tensor | None = None
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    scale: float | None = None
    use_qk_l2norm_in_kernel: bool = False
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False
    state_v_first: bool = False
    use_gate_in_kernel: bool = False
    lower_bound: float | None = None
    output_final_state: bool = True

    def __post_init__(self) -> None:
        for name in ("q", "k", "g", "beta"):
            if (tensor := getattr(self, name)) is not None:
                setattr(self, name, without_padding(tensor, self.cu_seqlens))

    def forward(self) -> tuple[Tensor, Tensor | None]:
        state = self._laid_out(self.initial_state)
        o, state = scan(
            self._tokens(), state, self.cu_seqlens, delta=self.beta is not None, dtype=self.v.dtype
        )
        return (o * self._scale()).to(self.v.dtype), self._laid_out(
            state
        ) if self.output_final_state else None

    def backward(self, grad_o: Tensor, grad_final_state: Tensor | None) -> dict[str, Tensor | None]:
        """Return the gradient of each input, by its name."""
        tokens = self._tokens()
        grads, grad_state = scan_backward(
            tokens,
            self._laid_out(self.initial_state),
            self.cu_seqlens,
            wide(grad_o) * self._scale(),
            self._laid_out(grad_final_state),
            delta=self.beta is not None,
            dtype=self.v.dtype,
        )
        found = {
            "q": self._grad_of_key(self.q, grads.q),
            "k": self._grad_of_key(self.k, grads.k),
            "v": grads.v,
            "g": grads.g,
            "beta": grads.beta,
            "initial_state": self._laid_out(grad_state),
            "A_log": None,
            "dt_bias": None,
        }
        if self.use_beta_sigmoid_in_kernel:
            found["beta"] = grads.beta * tokens.beta * (1 - tokens.beta / (1 + self.allow_neg_eigval))
        if self.use_gate_in_kernel:
            x, rate = self._raw_gate()
            if self.lower_bound is None:
                grad_x = grads.g * -rate * x.sigmoid()
                grad_rate = grads.g * tokens.g
            else:
                grad_x = grads.g * tokens.g * rate * (-rate * x).sigmoid()
                grad_rate = grad_x * x
            found |= {"g": grad_x, "A_log": grad_rate.sum((0, 1, 3)), "dt_bias": grad_x.sum((0, 1))}
        results = {name: _like(grad, getattr(self, name)) for name, grad in found.items()}
        for name in ("A_log", "dt_bias"):
            # The tokens of a chunk share one 16-bit state, so its error does not average out in their sum.
            if (total := results[name]) is not None and len(total) == self.v.shape[2]:
                accuracy.no_finer_than(torch.bfloat16, total)
        return results

    def _scale(self) -> float:
        return self.k.shape[3] ** -0.5 if self.scale is None else self.scale

    def _laid_out(self, state: Tensor | None) -> Tensor | None:
        return state.mT.contiguous() if state is not None and self.state_v_first else state

    def _tokens(self) -> Tokens:
        v = wide(self.v)
        beta = v.new_ones(*v.shape[:3], 1) if self.beta is None else wide(self.beta)[..., None]
        if self.use_beta_sigmoid_in_kernel:
            beta = beta.sigmoid() * (1 + self.allow_neg_eigval)
        g, rate = self._raw_gate()
        if self.use_gate_in_kernel:
            g = -rate * softplus(g) if self.lower_bound is None else self.lower_bound * (rate * g).sigmoid()
        group = v.shape[2] // self.k.shape[2]
        q, k = ((wide(x) * self._norm_factor(x)).repeat_interleave(group, 2) for x in (self.q, self.k))
        return Tokens(q, k, v, g, beta)

    def _raw_gate(self) -> tuple[Tensor, Tensor | float]:
        """Return ``g + dt_bias`` with four axes, and ``exp(A_log)``."""
        g = wide(self.v.new_zeros(self.v.shape[:3]) if self.g is None else self.g)
        if g.ndim == 3:
            g = g[..., None]
        if self.dt_bias is not None:
            g = g + self.dt_bias.view(g.shape[2:])
        return g, 1.0 if self.A_log is None else wide(self.A_log).exp()[:, None]

    def _norm_factor(self, x: Tensor) -> Tensor | float:
        if not self.use_qk_l2norm_in_kernel:
            return 1.0
        return (wide(x).square().sum(-1, keepdim=True) + _L2_EPS).rsqrt()

    def _grad_of_key(self, x: Tensor, grad: Tensor) -> Tensor:
        """Return the gradient of ``q`` or ``k`` from that of its normalized copy for each value head."""
        grad = grad.unflatten(2, (x.shape[2], grad.shape[2] // x.shape[2])).sum(3)
        if not self.use_qk_l2norm_in_kernel:
            return grad
        factor = self._norm_factor(x)
        unit = wide(x) * factor
        return (grad - unit * (unit * grad).sum(-1, keepdim=True)) * factor


def _like(grad: Tensor | None, tensor: Tensor | None) -> Tensor | None:
    return None if grad is None or tensor is None else grad.reshape(tensor.shape).to(tensor.dtype)


def gdn_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **params: Any,
) -> tuple[Tensor, Tensor | None]:
    return _Layer(q, k, v, g, beta, initial_state, cu_seqlens, A_log, dt_bias, **params).forward()


def gdn_bwd(
    grad_o: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    grad_final_state: Tensor | None = None,
    **params: Any,
) -> tuple[Tensor | None, ...]:
    layer = _Layer(q, k, v, g, beta, initial_state, cu_seqlens, A_log, dt_bias, **params)
    return tuple(layer.backward(grad_o, grad_final_state).values())


# KDA differs only in the shape of its gate.
kda_fwd = gdn_fwd
kda_bwd = gdn_bwd


def gla_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    **params: Any,
) -> tuple[Tensor, Tensor | None]:
    return _Layer(q, k, v, g, None, initial_state, cu_seqlens, **params).forward()


def gla_bwd(
    grad_o: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    grad_final_state: Tensor | None = None,
    **params: Any,
) -> tuple[Tensor | None, ...]:
    grads = _Layer(q, k, v, g, None, initial_state, cu_seqlens, **params).backward(grad_o, grad_final_state)
    return tuple(grads[name] for name in ("q", "k", "v", "g", "initial_state"))


def delta_net_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    **params: Any,
) -> tuple[Tensor, Tensor | None]:
    return _Layer(q, k, v, None, beta, initial_state, cu_seqlens, **params).forward()


def delta_net_bwd(
    grad_o: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    grad_final_state: Tensor | None = None,
    **params: Any,
) -> tuple[Tensor | None, ...]:
    grads = _Layer(q, k, v, None, beta, initial_state, cu_seqlens, **params).backward(
        grad_o, grad_final_state
    )
    return tuple(grads[name] for name in ("q", "k", "v", "beta", "initial_state"))


def gdn_decode_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    slots: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **params: Any,
) -> Tensor:
    states, active = read_pool(state, slots, len(v))
    q, k, values, g, beta = (wide(tensor)[:, None] for tensor in (q, k, v, g, beta))
    o, updated = gdn_fwd(q, k, values, g, beta, states, None, A_log, dt_bias, **params)
    assert updated is not None
    write_pool(state, slots, active, updated)
    return torch.where(active[:, None, None], o[:, 0], 0).to(v.dtype)


kda_decode_fwd = gdn_decode_fwd
