"""What `patch` and `generate` compute alike: a linear layer, and the rotary tables."""

from typing import Any

from torch import Tensor, nn

from tileops import gemm
from tileops.transformers import loss
from tileops.transformers.support import HALF_DTYPES, computes_in_half


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None) -> Tensor:
    """A linear layer by the GEMM op; or by torch in float32, which the op does not take."""
    if computes_in_half(x.dtype, x.device):
        return gemm.linear(x, weight, bias, residual=residual)
    y = nn.functional.linear(x, weight, bias)
    return y if residual is None else y + residual


def run(op: Any, first: Tensor, *others: Tensor | None) -> Any:
    """Call an op that takes only 16 bits; or its reference, for a model in float32 on the CPU."""
    return (op if first.dtype in HALF_DTYPES else op.reference)(first, *others)


def first_halves(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Transformers' tables have each angle twice, and the ops' once."""
    pairs = cos.shape[-1] // 2
    return cos.flatten(0, 1)[:, :pairs].contiguous(), sin.flatten(0, 1)[:, :pairs].contiguous()


# Compatibility only: pickles of version 0.1.0 name the loss here.
causal_loss = loss.causal_loss
