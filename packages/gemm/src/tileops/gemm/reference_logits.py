"""The part of `reference` for the ops on a layer's logits. These hold all of them, in float32 or wider."""

import torch
from torch import Tensor
from torch.nn import functional

_Gradients = tuple[Tensor | None, Tensor | None]


def _scores(x: Tensor, weight: Tensor, softcap: float | None) -> Tensor:
    logits = functional.linear(x, weight).to(torch.promote_types(x.dtype, torch.float32))
    return logits if softcap is None else softcap * (logits / softcap).tanh()


def _targets(labels: Tensor, scores: Tensor, ignore_index: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return whether each token counts; its factor, which is NaN for a label out of range; and its class."""
    labels = labels.long()
    counts = labels != ignore_index
    inside = labels.clamp(0, scores.shape[-1] - 1)
    factor = torch.where(counts & (inside != labels), torch.nan, counts.to(scores.dtype))
    return counts, factor, inside[..., None]


def _through_layer(
    grad: Tensor, scores: Tensor, x: Tensor, weight: Tensor, softcap: float | None, needs: tuple[bool, bool]
) -> _Gradients:
    grad = (grad if softcap is None else grad * (1 - (scores / softcap) ** 2)).to(x.dtype)
    return (
        grad @ weight if needs[0] else None,
        grad.reshape(-1, len(weight)).T @ x.reshape(-1, x.shape[-1]) if needs[1] else None,
    )


def linear_cross_entropy_fwd(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int,
    softcap: float | None,
    label_smoothing: float,
    z_loss: float,
    chunk_size: int | None,
    needs_x: bool,
    needs_weight: bool,
) -> tuple[Tensor | None, ...]:
    scores = _scores(x, weight, softcap)
    counts, factor, chosen = _targets(labels, scores, ignore_index)
    log_probs, log_sum = scores.log_softmax(-1), scores.logsumexp(-1)
    losses = z_loss * log_sum**2 - (1 - label_smoothing) * log_probs.gather(-1, chosen).squeeze(-1)
    if label_smoothing:
        losses = losses - label_smoothing * log_probs.mean(-1)
    grad = log_probs.exp() * (1 + 2 * z_loss * log_sum[..., None]) - label_smoothing / len(weight)
    grad = grad.scatter(-1, chosen, grad.gather(-1, chosen) - (1 - label_smoothing)) * factor[..., None]
    gradients = _through_layer(grad, scores, x, weight, softcap, (needs_x, needs_weight))
    return torch.where(counts, factor * losses, 0).sum(), counts.sum().to(scores.dtype), *gradients


def linear_cross_entropy_bwd(grad_total: Tensor, grad: Tensor) -> None:
    grad.copy_(grad.to(grad_total.dtype) * grad_total)


def linear_log_probs_fwd(
    x: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int, softcap: float | None, temperature: float
) -> tuple[Tensor, Tensor]:
    log_probs = (_scores(x, weight, softcap) / temperature).log_softmax(-1)
    counts, factor, chosen = _targets(labels, log_probs, ignore_index)
    own = torch.where(counts, factor * log_probs.gather(-1, chosen).squeeze(-1), 0)
    return own, -(log_probs.exp() * log_probs).sum(-1)


def linear_log_probs_bwd(
    grad_log_probs: Tensor,
    grad_entropy: Tensor,
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int,
    softcap: float | None,
    temperature: float,
    needs_x: bool,
    needs_weight: bool,
) -> _Gradients:
    scores = _scores(x, weight, softcap)
    counts, factor, chosen = _targets(labels, scores, ignore_index)
    log_probs = (scores / temperature).log_softmax(-1)
    probs = log_probs.exp()
    own = torch.where(counts, factor * grad_log_probs, 0)[..., None]
    centred = log_probs - (probs * log_probs).sum(-1, keepdim=True)
    grad = (-probs * (own + grad_entropy[..., None] * centred)).scatter_add(-1, chosen, own)
    return _through_layer(grad / temperature, scores, x, weight, softcap, (needs_x, needs_weight))
