"""The family's call specs and kernel interfaces."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

import torch

from tileops.core.kernel import CallSpec, KernelInterface
from tileops.gemm.kernels.common.cost_model import Sizes, row_cost


class Epilogue(NamedTuple):
    """What is applied to the float32 accumulator ``acc`` before it is rounded and stored.

    With ``f`` the activation, the result is ``f(acc + bias) + extra``, where ``extra`` is a residual. With
    ``derivative`` it is ``f'(acc + bias) * extra``, where ``extra`` is a gradient. ``bias`` and ``extra`` say
    whether the call passes those tensors. If it is ``gated``, the result is ``f(acc) * up``, where ``up`` is
    the accumulator of a second ``b``.
    """

    bias: bool = False
    activation: str | None = None
    extra: bool = False
    derivative: bool = False
    gated: bool = False


@dataclass(frozen=True, kw_only=True)
class GemmCall(CallSpec):
    """``batch`` GEMMs of an ``m`` by ``k`` and a ``k`` by ``n`` matrix.

    Attributes:
        further: The ``n`` of each further weight that ``a`` is multiplied by, as in a QKV projection.
        tf32: Whether float32 operands may be rounded to TF32.
        scale: A factor of the accumulator; see `ScaledGemmFwdInterface`.
    """

    m: int
    n: int
    k: int
    dtype: torch.dtype
    trans_a: bool
    trans_b: bool
    batch: int = 1
    epilogue: Epilogue = Epilogue()  # noqa: RUF009  (immutable)
    further: tuple[int, ...] = ()
    tf32: bool = False
    scale: float = 1.0

    @classmethod
    def of(
        cls,
        a: torch.Tensor,
        b: torch.Tensor,
        trans_a: bool,
        trans_b: bool,
        epilogue: Epilogue,
        tf32: bool = False,
    ) -> "GemmCall":
        """Return the call of two operands, as `GemmFwdInterface` has them."""
        a_shape = a.shape
        return cls(
            batch=a_shape[0] if len(a_shape) == 3 else 1,
            m=a_shape[-1 if trans_a else -2],
            n=b.shape[-2 if trans_b else -1],
            k=a_shape[-2 if trans_a else -1],
            dtype=a.dtype,
            trans_a=trans_a,
            trans_b=trans_b,
            epilogue=epilogue,
            tf32=tf32,
            device=a.device,
        )

    @property
    def dynamic_fields(self) -> tuple[str, ...]:
        """The tokens: K in a weight's gradient. The length of a stored row decides `alignment`."""
        if not self.trans_a:
            return ("m",)
        return () if self.trans_b else ("k",)

    @property
    def alignment(self) -> int:
        """The largest of 8, 4, 2 and 1 that divides the length of a stored row of both operands."""
        return gcd(8, self.m if self.trans_a else self.k, self.k if self.trans_b else self.n)

    @property
    def sizes(self) -> Sizes:
        """Those of one plain GEMM that is as much work."""
        n = (2 * self.n if self.epilogue.gated else self.n) + sum(self.further)
        pitches = self.m if self.trans_a else self.k, self.k if self.trans_b else self.n
        return Sizes(self.sm_count, self.batch, self.m, n, self.k, *map(row_cost, pitches))


class GemmFwdInterface(KernelInterface):
    """A GEMM, or a batch of them, accumulated in float32."""

    request = GemmCall

    @abstractmethod
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Return the result as a new contiguous ``(m, n)`` tensor. The operands are only read.

        All three are on ``call.device`` in ``call.dtype``, and either all or none have a leading
        ``batch`` axis. An operand starts on a 16-byte boundary and has a last stride of 1.
        It is contiguous, or its other strides are multiples of 8. Or it repeats one such matrix, by stride 0.

        Args:
            a: ``(m, k)``; with ``call.trans_a``, ``(k, m)``.
            b: ``(k, n)``; with ``call.trans_b``, ``(n, k)``.
        """


class FusedGemmFwdInterface(GemmFwdInterface):
    """A GEMM with ``call.epilogue`` applied before its one rounding."""

    @abstractmethod
    def forward(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None = None,
        extra: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return the result as a new contiguous tensor, from operands as `GemmFwdInterface` has them.

        Args:
            bias: ``(n,)``, contiguous, 16-byte aligned and only read.
            extra: As many elements as the result, in its order; contiguous, 16-byte aligned and only read.
        """


class JointGemmFwdInterface(FusedGemmFwdInterface):
    """GEMMs of one ``a`` with several contiguous matrices stored as ``(n, k)``, without a batch."""

    @abstractmethod
    def forward(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None = None,
        extra: torch.Tensor | None = None,
        further: Sequence[tuple[torch.Tensor, torch.Tensor | None]] = (),
    ) -> Any:
        """Return the result; or with ``further`` matrices, a tuple of one for each matrix.

        Args:
            extra: If the epilogue is gated, the second ``b``.
            further: None, or two more matrices with their biases.
        """


class ScaledGemmFwdInterface(JointGemmFwdInterface):
    """The same, with the accumulator multiplied by ``call.scale`` before the epilogue."""


MAX_TERMS = 4


@dataclass(frozen=True, kw_only=True)
class GemmSumCall(GemmCall):
    """The sum of ``terms`` GEMMs, of which ``k`` is the total. ``n`` and each K are multiples of 8."""

    terms: int


class GemmSumFwdInterface(KernelInterface):
    """A sum of GEMMs, with ``call.epilogue`` applied before its one rounding."""

    request = GemmSumCall

    @abstractmethod
    def forward(
        self,
        operands: Sequence[tuple[torch.Tensor, torch.Tensor]],
        bias: torch.Tensor | None,
        extra: torch.Tensor | None,
    ) -> torch.Tensor:
        """As `FusedGemmFwdInterface`, with a contiguous ``a`` and a ``b`` for each term, and no batch."""


@dataclass(frozen=True, kw_only=True)
class GateCall(CallSpec):
    """A gate and an up projection, with rows of ``width`` values."""

    width: int
    activation: str
    dtype: torch.dtype
    in_place: bool = False


class GateBwdInterface(KernelInterface):
    """The gradients of ``activation(gate) * up``."""

    request = GateCall

    @abstractmethod
    def forward(
        self, grad_y: torch.Tensor, gate: torch.Tensor, up: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return both gradients. The inputs have one shape, and are contiguous and 16-byte aligned.

        With ``call.in_place`` they overwrite ``gate`` and ``up``, and the product overwrites ``grad_y``.
        """


GROUP = 128
"""The side of a block of 8-bit values that share a scale, and the length of such a group in a row."""


@dataclass(frozen=True, kw_only=True)
class QuantizedGemmCall(CallSpec):
    """A quantized or grouped GEMM: ``m`` tokens of ``k`` values, times a weight with ``n`` outputs.

    Attributes:
        dtype: Of the result.
        operands: The dtype of the tokens and the weight.
        per: The granularity of an 8-bit weight's scales: ``tensor``, ``row``, ``group`` or ``block``. Or
            ``mxfp4``, for a weight in that format.
        groups: How many groups of tokens there are, each with a weight of its own; 0 if it is not grouped.
        group_size: For a repacked int4 weight, how many inputs share a scale; else 0.
    """

    m: int
    n: int
    k: int
    dtype: torch.dtype
    operands: torch.dtype
    per: str | None = None
    groups: int = 0
    group_size: int = 0
    trans_b: bool = True
    bias: bool = False

    @property
    def dynamic_fields(self) -> tuple[str, ...]:
        return ("m",)


class QuantizedGemmFwdInterface(KernelInterface):
    """A GEMM whose operands may be quantized, and whose tokens may be grouped."""

    request = QuantizedGemmCall

    @abstractmethod
    def forward(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        offsets: torch.Tensor | None,
        x_scale: torch.Tensor | None,
        weight_scale: torch.Tensor | None,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return a new tensor, with ``n`` in place of the last axis of ``x``.

        The inputs are as the specs have them: contiguous, 16-byte aligned and only read. Rows past the last
        offset are zeros.
        """


class BmmFP8FwdInterface(KernelInterface):
    """A batch of any number of FP8 GEMMs, each as the call describes it, with a scale for each operand."""

    request = QuantizedGemmCall

    @abstractmethod
    def forward(
        self, x: torch.Tensor, weight: torch.Tensor, x_scale: torch.Tensor, weight_scale: torch.Tensor
    ) -> torch.Tensor:
        """Return a new ``(batch, m, n)`` tensor, from inputs as `QuantizedGemmFwdInterface` has them."""


class GemmW4A8FwdInterface(KernelInterface):
    """FP8 tokens times a repacked int4 weight. ``call.operands`` is the dtype that both are upcast to."""

    request = QuantizedGemmCall

    @abstractmethod
    def forward(
        self,
        x: torch.Tensor,
        packed: torch.Tensor,
        factors: torch.Tensor,
        x_scale: torch.Tensor,
        weight_scale: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return a new tensor, from inputs as `QuantizedGemmFwdInterface` has them."""


@dataclass(frozen=True, kw_only=True)
class GatedFP8Call(QuantizedGemmCall):
    """A grouped GEMM on FP8 blocks, whose ``n`` outputs are a gate and then an up projection."""

    activation: str


class GatedFP8FwdInterface(KernelInterface):
    """A grouped FP8 GEMM, its gated activation, and the quantization of that in groups of `GROUP`."""

    request = GatedFP8Call

    @abstractmethod
    def forward(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        offsets: torch.Tensor,
        x_scale: torch.Tensor,
        weight_scale: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the FP8 values and their scales, from inputs as `QuantizedGemmFwdInterface` has them."""


class GroupedWeightBwdInterface(KernelInterface):
    """``a.T @ b`` over each group's rows, of ``a`` as ``(k, m)`` and ``b`` as ``(k, n)``."""

    request = GemmCall

    @abstractmethod
    def forward(self, a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """Return a new ``(batch, m, n)`` tensor. The inputs are contiguous, 16-byte aligned and only read."""


@dataclass(frozen=True, kw_only=True)
class RepackCall(CallSpec):
    """A weight in a checkpoint's ``layout``, whose scales go from ``stored`` to ``dtype``."""

    layout: str
    stored: torch.dtype
    dtype: torch.dtype


class RepackFwdInterface(KernelInterface):
    """From a checkpoint's int4 weight to the layout that the W4A16 GEMM reads."""

    request = RepackCall

    @abstractmethod
    def forward(
        self, qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the packed values, and each scale with its zero point. The inputs are contiguous."""


# Names of release 0.1.0, which backends may import.
CodedCall = QuantizedGemmCall
CodedGemmFwdInterface = QuantizedGemmFwdInterface


class FusedGemvVariant(NamedTuple):
    """What a fused GEMV computes. The flags say which optional inputs it has.

    Attributes:
        format: ``"half"``, ``"int4"``, or FP8 with a scale for each ``"row"`` or ``"block"``.
        weights: How many matrices are given, whose rows count as one matrix's.
        group_size: The inputs that share an int4 scale; 0 in other formats.
        activation: That of a gate, which is the first half of the rows; None without one.
    """

    format: str
    dtype: str
    k: int
    weights: int
    group_size: int
    bias: bool
    norm: bool
    unit_offset: bool
    x_residual: bool
    activation: str | None
    residual: bool

    @property
    def gated(self) -> bool:
        return self.activation is not None

    @property
    def operand_dtype(self) -> str:
        """The dtype of the MMAs' operands."""
        return "float16" if self.format in ("row", "block") else self.dtype


class GemvWeight(NamedTuple):
    """A layer of ``rows`` outputs. For int4, ``values`` and ``scales`` are ``packed`` and ``factors``."""

    values: torch.Tensor
    scales: torch.Tensor | None
    bias: torch.Tensor | None
    rows: int


@dataclass(frozen=True, kw_only=True)
class FusedGemvCall(CallSpec):
    """One token, by weights of any number of rows."""

    variant: FusedGemvVariant


class FusedGemvFwdInterface(KernelInterface):
    """A linear layer of one token, after an optional RMS norm and before an optional gate and residual."""

    request = FusedGemvCall

    @abstractmethod
    def forward(
        self,
        x: torch.Tensor,
        matrices: Sequence[GemvWeight],
        norm_weight: torch.Tensor | None,
        x_residual: torch.Tensor | None,
        residual: torch.Tensor | None,
        eps: float,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the output, and ``x + x_residual`` or None. All tensors are contiguous."""


@dataclass(frozen=True, kw_only=True)
class LogitsCall(CallSpec):
    """Any number of tokens, through a layer from ``hidden`` to ``classes``. The rest are the ops' params."""

    classes: int
    hidden: int
    dtype: torch.dtype
    label_dtype: torch.dtype
    ignore_index: int
    softcap: float | None
    temperature: float = 1.0
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    chunk_size: int | None = None
    needs_x: bool = False
    needs_weight: bool = False


class LinearLossFwdInterface(KernelInterface):
    """The summed cross-entropy of a linear layer's logits. Inputs are contiguous, aligned and only read."""

    request = LogitsCall

    @abstractmethod
    def forward(
        self, x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor | None, ...]:
        """Return the sum, how many tokens count, and its gradients or None. There may be no tokens."""


class LogProbsFwdInterface(KernelInterface):
    """Statistics of each token's logits, from inputs as `LinearLossFwdInterface` has them."""

    request = LogitsCall

    @abstractmethod
    def forward(
        self, x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the log-probability of its label, and its entropy."""


class LogProbsBwdInterface(KernelInterface):
    """The gradients of those."""

    request = LogitsCall

    @abstractmethod
    def forward(
        self,
        grad_log_probs: torch.Tensor,
        grad_entropy: torch.Tensor,
        x: torch.Tensor,
        weight: torch.Tensor,
        labels: torch.Tensor,
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Return those of ``x`` and ``weight``, or None. There may be no tokens."""


@dataclass(frozen=True, kw_only=True)
class RescaleCall(CallSpec):
    """A gradient with rows of ``width`` values."""

    width: int
    dtype: torch.dtype


class RescaleBwdInterface(KernelInterface):
    """A gradient times a scalar."""

    request = RescaleCall

    @abstractmethod
    def forward(self, factor: torch.Tensor, grad: torch.Tensor) -> None:
        """Multiply ``grad``, which is contiguous, aligned and not empty, in place."""
