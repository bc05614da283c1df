"""What a call of linear attention is to the kernels that can serve it."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tileops.core import CallSpec, KernelInterface

L2_EPS = 1e-6
"""What the L2 norm of a query or a key adds to the sum of squares."""


class DecodeForm(NamedTuple):
    """What a decode step is compiled for. The dtype of an input that is not passed is None.

    Attributes:
        gate: Whether ``g`` is the decay's logarithm as it is, or goes through a softplus or a sigmoid.
        gate_by_key: Whether ``g`` and ``dt_bias`` have a value for each key, as in KDA.
    """

    dtype: str
    gate_dtype: str
    beta_dtype: str
    slot_dtype: str | None
    rate_dtype: str | None
    bias_dtype: str | None
    gate: Literal["given", "softplus", "sigmoid"]
    gate_by_key: bool
    l2norm: bool
    beta_sigmoid: bool


@dataclass(frozen=True, kw_only=True)
class DecodeCall(CallSpec):
    """One token of the gated delta rule. ``beta_scale`` and ``lower_bound`` multiply the two sigmoids.

    ``is_small`` says that there are too few states for the step to be bound by bandwidth.
    """

    key_size: int
    value_size: int
    v_first: bool
    form: DecodeForm
    scale: float
    beta_scale: float
    lower_bound: float
    is_small: bool = False


class DecodeFwdInterface(KernelInterface):
    """One token of each sequence, on a pool of float32 states."""

    request = DecodeCall

    @abstractmethod
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        state: Tensor,
        slots: Tensor | None,
        A_log: Tensor | None,
        dt_bias: Tensor | None,
    ) -> Tensor:
        """Update ``state`` in place, and return a new tensor like ``v``.

        The tensors up to ``state`` have any strides. A sequence whose slot is outside the pool gives zeros.
        """


Gate = Literal["given", "softplus", "sigmoid", "step"]
"""How the logarithm of the decay follows from ``x = g + dt_bias``.

- ``given``: ``g`` is that logarithm.
- ``softplus``: ``-exp(rate) * softplus(x)``.
- ``sigmoid``: ``low * sigmoid(exp(rate) * x)``.
- ``step``: ``rate * step``, where Mamba's step is ``x`` or its softplus, clamped to ``[low, high]``. The step
  is also the weight of the token's write.
"""


class Inputs(NamedTuple):
    """The tensors and numbers of a call.

    Attributes:
        q, k, v: ``(batch, tokens, heads, size)``, with any strides.
        g: ``(batch, tokens, value heads)``, with a last axis of the key's size if each row of the state has
            its own decay. None for no decay.
        beta: The strength of the delta rule. None for plain writes.
        offsets: The bounds of packed sequences.
        skip: For each head, how much of ``v`` is added to the output.
        documents: ``(batch, tokens)``. The state is forgotten where this changes.
        softplus: Whether Mamba's step goes through a softplus.
        beta_scale: If not 0, ``beta`` stands for this times its sigmoid.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None = None
    beta: Tensor | None = None
    initial_state: Tensor | None = None
    offsets: Tensor | None = None
    rate: Tensor | None = None
    dt_bias: Tensor | None = None
    skip: Tensor | None = None
    documents: Tensor | None = None
    gate: Gate = "given"
    low: float = 0.0
    high: float = 0.0
    softplus: bool = False
    scale: float = 1.0
    l2norm: bool = False
    beta_scale: float = 0.0
    v_first: bool = False


class Gradients(NamedTuple):
    """The gradient of each tensor of `Inputs` that was given."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    beta: Tensor | None
    initial_state: Tensor | None
    rate: Tensor | None
    dt_bias: Tensor | None
    skip: Tensor | None


@dataclass(frozen=True, kw_only=True)
class ChunkCall(CallSpec):
    """Whole sequences of any kind of linear attention, or of Mamba-2.

    Attributes:
        delta: Whether a write follows the delta rule.
        row_gate_dtype: The dtype of ``g`` if each row of the state has its own decay, and else None.
    """

    dtype: torch.dtype
    key_size: int
    delta: bool
    row_gate_dtype: torch.dtype | None


class ChunkFwdInterface(KernelInterface):
    request = ChunkCall

    @abstractmethod
    def forward(self, inputs: Inputs, output_final_state: bool) -> tuple[Tensor, Tensor | None]:
        """Return the outputs, and the last states if they are asked for. Tokens in no sequence give zeros."""


class ChunkBwdInterface(KernelInterface):
    request = ChunkCall

    @abstractmethod
    def forward(self, inputs: Inputs, grad_o: Tensor, grad_final_state: Tensor | None) -> Gradients:
        """Return the gradients, with the same bits at each call."""
