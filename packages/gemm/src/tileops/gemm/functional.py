"""The family as plain functions, with torch's names and arguments. The unquantized ones follow autocast."""

from itertools import chain
from math import prod
from typing import Any, Literal

import torch
from torch import Tensor

from tileops.core import shared_op
from tileops.core.tensors import autocast, needs_cast
from tileops.gemm.kernels.call_spec import MAX_TERMS
from tileops.gemm.ops.base import as_matrix, with_axes_of
from tileops.gemm.ops.bmm import BmmFwdOp
from tileops.gemm.ops.coded import (
    BmmFP8FwdOp,
    EpilogueGranularity,
    GemmFP8FwdOp,
    GemmINT8FwdOp,
    Granularity,
)
from tileops.gemm.ops.fused_gemv import Activation, FusedGemvFP8FwdOp, FusedGemvFwdOp, FusedGemvW4A16FwdOp
from tileops.gemm.ops.gemm import GemmFwdOp
from tileops.gemm.ops.grouped import (
    GateActivation,
    GroupedGatedLinearFP8FwdOp,
    GroupedGemmFP8FwdOp,
    GroupedGemmFwdOp,
    GroupedGemmMXFP4FwdOp,
    GroupedGemmW4A16FwdOp,
    GroupedGranularity,
    GroupedLinearFwdOp,
)
from tileops.gemm.ops.int4 import GemmW4A8FwdOp, GemmW4A16FwdOp, Layout, RepackInt4FwdOp
from tileops.gemm.ops.linear import LinearFwdOp
from tileops.gemm.ops.linear_sum import LinearSumFwdOp
from tileops.gemm.ops.logits import LinearCrossEntropyFwdOp, LinearLogProbsFwdOp, SummedCrossEntropy
from tileops.gemm.ops.lora import LoRALinearFwdOp
from tileops.gemm.ops.projections import GatedLinearFwdOp, QKVLinearFwdOp

__all__ = [
    "bmm",
    "fp8_bmm",
    "fp8_linear",
    "fused_gemv",
    "fused_gemv_fp8",
    "fused_gemv_int4",
    "gated_linear",
    "grouped_fp8_linear",
    "grouped_gated_fp8_linear",
    "grouped_int4_linear",
    "grouped_linear",
    "grouped_mm",
    "grouped_mxfp4_linear",
    "int4_linear",
    "int8_linear",
    "linear",
    "linear_cross_entropy",
    "linear_log_probs",
    "linear_sum",
    "lora_linear",
    "matmul",
    "mm",
    "qkv_linear",
    "repack_int4",
    "w4a8_linear",
]

_mm = GemmFwdOp(trans_b=False)
_bmm = BmmFwdOp()
_qkv = QKVLinearFwdOp()


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """``torch.mm``. A transposed operand, such as ``weight.T``, is not copied."""
    return _call(_mm, input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """``torch.bmm``. A transposed or expanded operand is not copied."""
    return _call(_bmm, input, mat2)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """``torch.matmul``: `mm` or `bmm`, with a vector taken for a matrix and the leading axes broadcast."""
    for name, operand in (("input", input), ("other", other)):
        if not isinstance(operand, Tensor):
            raise TypeError(f"matmul: {name} must be a tensor, got {type(operand).__name__}")
        if operand.dim() == 0:
            raise ValueError(f"matmul: {name} must have at least one axis, got none")
    if other.dim() == 1:
        return matmul(input, other[None].mT).squeeze(-1)
    if other.dim() == 2:
        return with_axes_of(input, mm(as_matrix(input), other))
    if input.dim() == 1:
        return matmul(input[None], other).squeeze(-2)
    try:
        batch = torch.broadcast_shapes(input.shape[:-2], other.shape[:-2])
    except RuntimeError:
        shapes = f"{tuple(input.shape)} and {tuple(other.shape)}"
        raise ValueError(f"matmul: the leading axes must broadcast, got {shapes}") from None
    a, b = (one.expand(*batch, -1, -1).reshape(prod(batch), *one.shape[-2:]) for one in (input, other))
    return bmm(a, b).view(*batch, input.shape[-2], other.shape[-1])


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """``activation(torch.nn.functional.linear(input, weight, bias)) + residual``; see `LinearFwdOp`."""
    op = shared_op(LinearFwdOp, activation)
    if residual is not None and needs_cast(residual) and _is_like_output(residual, input, weight):
        # The epilogue adds only in the GEMM's dtype, and a residual stream in float32 is to stay in that.
        return residual + _call(op, input, weight, bias)
    return _call(op, input, weight, bias, residual)


def lora_linear(
    input: Tensor,
    weight: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
) -> Tensor:
    """`linear` with the weight ``weight + scale * lora_b @ lora_a``; see `LoRALinearFwdOp`."""
    return _call(shared_op(LoRALinearFwdOp, scale), input, weight, lora_a, lora_b, bias)


def gated_linear(
    input: Tensor, gate_weight: Tensor, up_weight: Tensor, *, activation: str = "silu"
) -> Tensor:
    """``activation(linear(input, gate_weight)) * linear(input, up_weight)``; see `GatedLinearFwdOp`."""
    return _call(shared_op(GatedLinearFwdOp, activation), input, gate_weight, up_weight)


def qkv_linear(
    input: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`linear` with each of three weights; see `QKVLinearFwdOp`."""
    q, k, v = _call(_qkv, input, q_weight, k_weight, v_weight, q_bias, k_bias, v_bias)
    return q, k, v


def linear_sum(
    *terms: tuple[Tensor, Tensor], bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """The sum of two to four `linear` layers, without gradients or autocast; see `LinearSumFwdOp`."""
    if not 2 <= len(terms) <= MAX_TERMS:
        raise ValueError(f"linear_sum: there must be 2 to {MAX_TERMS} terms, got {len(terms)}")
    operands = [tensor for x, weight in terms for tensor in (x, weight)]
    y: Tensor = shared_op(LinearSumFwdOp)(*operands, bias=bias, residual=residual)
    return y


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum"] = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    num_items_in_batch: int | Tensor | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """The float32 cross-entropy of ``linear(input, weight)``; see `LinearCrossEntropyFwdOp`.

    A mean is over the tokens that count, or over ``num_items_in_batch``, as gradient accumulation needs.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f"linear_cross_entropy: reduction must be 'mean' or 'sum', got {reduction!r}")
    if reduction == "sum" and num_items_in_batch is not None:
        raise ValueError("linear_cross_entropy: num_items_in_batch needs reduction='mean', got 'sum'")
    inputs = autocast(input, weight)
    needs = [torch.is_grad_enabled() and isinstance(one, Tensor) and one.requires_grad for one in inputs]
    op = shared_op(
        LinearCrossEntropyFwdOp,
        ignore_index=ignore_index,
        softcap=softcap,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        chunk_size=chunk_size,
        needs_x=needs[0],
        needs_weight=needs[1],
    )
    total: Tensor
    total, count = SummedCrossEntropy.apply(op, *inputs, target)
    if reduction == "sum":
        return total
    # Where no token counts, the mean is NaN and its gradients are 0, as in torch.
    if num_items_in_batch is None:
        return torch.where(count > 0, total / count.clamp(min=1), torch.nan)
    return total / num_items_in_batch


def linear_log_probs(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's log-probability of ``target``, and its entropy; see `LinearLogProbsFwdOp`."""
    op = shared_op(LinearLogProbsFwdOp, ignore_index=ignore_index, softcap=softcap, temperature=temperature)
    log_probs, entropy = _call(op, input, weight, target)
    return log_probs, entropy


def grouped_mm(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor) -> Tensor:
    """``torch.nn.functional.grouped_mm`` of a matrix and a batch. A transposed ``mat_b`` is not copied."""
    flipped = isinstance(mat_b, Tensor) and mat_b.dim() == 3 and mat_b.stride(2) != 1
    return _call(shared_op(GroupedGemmFwdOp, flipped), mat_a, mat_b.mT if flipped else mat_b, offs)


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    per: Granularity = "row",
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`linear` on FP8 (e4m3) operands; see `GemmFP8FwdOp`."""
    y: Tensor = shared_op(GemmFP8FwdOp, per, dtype)(x, weight, x_scale, weight_scale, bias)
    return y


def fp8_bmm(
    input: Tensor,
    mat2: Tensor,
    input_scale: Tensor,
    mat2_scale: Tensor,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`bmm` on FP8 (e4m3) operands; see `BmmFP8FwdOp`. ``mat2`` is copied unless it is transposed."""
    weight = mat2.mT if isinstance(mat2, Tensor) and mat2.dim() == 3 else mat2
    y: Tensor = shared_op(BmmFP8FwdOp, dtype)(input, weight, input_scale, mat2_scale)
    return y


def int8_linear(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    per: EpilogueGranularity = "row",
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`linear` on int8 operands; see `GemmINT8FwdOp`."""
    y: Tensor = shared_op(GemmINT8FwdOp, per, dtype)(x, weight, x_scale, weight_scale, bias)
    return y


def repack_int4(
    qweight: Tensor, scales: Tensor, qzeros: Tensor, *, layout: Layout, dtype: torch.dtype = torch.float16
) -> tuple[Tensor, Tensor]:
    """Return ``packed`` and ``factors`` for `int4_linear`; see `RepackInt4FwdOp`."""
    results: tuple[Tensor, Tensor] = shared_op(RepackInt4FwdOp, layout, dtype)(qweight, scales, qzeros)
    return results


def int4_linear(x: Tensor, packed: Tensor, factors: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` with a weight from `repack_int4`; see `GemmW4A16FwdOp`."""
    y: Tensor = shared_op(GemmW4A16FwdOp)(x, packed, factors, bias)
    return y


def w4a8_linear(
    x: Tensor,
    packed: Tensor,
    factors: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    """`int4_linear` on FP8 (e4m3) tokens, with a scale for each token and output; see `GemmW4A8FwdOp`."""
    y: Tensor = shared_op(GemmW4A8FwdOp)(x, packed, factors, x_scale, weight_scale, bias)
    return y


def grouped_linear(x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` with a weight and a bias for each group of rows. A transposed ``weight`` is not copied."""
    flipped = isinstance(weight, Tensor) and weight.dim() == 3 and weight.stride(2) != 1
    return _call(
        shared_op(GroupedLinearFwdOp, not flipped), x, weight.mT if flipped else weight, offsets, bias
    )


def grouped_fp8_linear(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
    per: GroupedGranularity = "block",
) -> Tensor:
    """`fp8_linear` with a weight for each group of rows; see `GroupedGemmFP8FwdOp`."""
    y: Tensor = shared_op(GroupedGemmFP8FwdOp, dtype, per=per)(
        x, weight, offsets, x_scale, weight_scale, bias
    )
    return y


def grouped_gated_fp8_linear(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    *,
    activation: GateActivation = "silu",
) -> tuple[Tensor, Tensor]:
    """`grouped_fp8_linear`, its gate, and the result in FP8; see `GroupedGatedLinearFP8FwdOp`."""
    op = shared_op(GroupedGatedLinearFP8FwdOp, activation)
    results: tuple[Tensor, Tensor] = op(x, weight, offsets, x_scale, weight_scale)
    return results


def grouped_int4_linear(
    x: Tensor, packed: Tensor, offsets: Tensor, factors: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`int4_linear` with a weight for each group of rows; see `GroupedGemmW4A16FwdOp`."""
    y: Tensor = shared_op(GroupedGemmW4A16FwdOp)(x, packed, offsets, factors, bias)
    return y


def grouped_mxfp4_linear(
    x: Tensor, blocks: Tensor, offsets: Tensor, scales: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`grouped_linear` with weights in MXFP4; see `GroupedGemmMXFP4FwdOp`."""
    y: Tensor = shared_op(GroupedGemmMXFP4FwdOp)(x, blocks, offsets, scales, bias)
    return y


def fused_gemv(
    x: Tensor,
    layer: tuple[Tensor, Tensor | None],
    *further: tuple[Tensor, Tensor | None],
    norm_weight: Tensor | None = None,
    x_residual: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation | None = None,
    eps: float = 1e-6,
    unit_offset: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """One token through up to three layers, each a weight and a bias; see `FusedGemvFwdOp`."""
    op = shared_op(FusedGemvFwdOp, activation, eps, unit_offset)
    results: tuple[Tensor, Tensor | None] = op(x, *layer, norm_weight, x_residual, residual, *chain(*further))
    return results


def fused_gemv_fp8(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    per: Literal["row", "block"] = "row",
    norm_weight: Tensor | None = None,
    x_residual: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation | None = None,
    eps: float = 1e-6,
    unit_offset: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`fused_gemv` with one FP8 weight; see `FusedGemvFP8FwdOp`."""
    op = shared_op(FusedGemvFP8FwdOp, activation, eps, unit_offset, per)
    results: tuple[Tensor, Tensor | None] = op(
        x, weight, weight_scale, bias, norm_weight, x_residual, residual
    )
    return results


def fused_gemv_int4(
    x: Tensor,
    layer: tuple[Tensor, Tensor, Tensor | None],
    *further: tuple[Tensor, Tensor, Tensor | None],
    norm_weight: Tensor | None = None,
    x_residual: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation | None = None,
    eps: float = 1e-6,
    unit_offset: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`fused_gemv`, where a layer is ``packed``, ``factors`` and a bias; see `FusedGemvW4A16FwdOp`."""
    op = shared_op(FusedGemvW4A16FwdOp, activation, eps, unit_offset)
    results: tuple[Tensor, Tensor | None] = op(x, *layer, norm_weight, x_residual, residual, *chain(*further))
    return results


def _call(op: Any, *inputs: Tensor | None) -> Tensor:
    result: Tensor = op(*autocast(*inputs))
    return result


def _is_like_output(residual: Tensor, input: object, weight: object) -> bool:
    """If it is not, the op says what is wrong."""
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
        return False
    return residual.device == input.device and residual.shape == (*input.shape[:-1], *weight.shape[:1])
