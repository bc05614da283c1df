"""The family in plain torch. The formats are defined by arithmetic in float32, whatever the inputs' dtype."""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

_GROUP = 128


def _split(x: Tensor, per: str) -> Tensor:
    """Return ``x`` with each row or group on the last axis, or each block on the axes -3 and -1."""
    if per in ("row", "tensor"):
        return x[..., None, :]
    if per == "group":
        return torch.unflatten(x, -1, (x.shape[-1] // _GROUP, _GROUP))
    x = pad(x, (0, -x.shape[-1] % _GROUP, 0, -x.shape[-2] % _GROUP))
    height, width = x.shape[-2:]
    x = torch.unflatten(x, -1, (width // _GROUP, _GROUP))
    return torch.unflatten(x, -3, (height // _GROUP, _GROUP))


def _merge(parts: Tensor, per: str, like: Tensor) -> Tensor:
    """The inverse of `_split`."""
    rows = parts.flatten(-2)
    if per != "block":
        return rows
    return rows.flatten(-3, -2)[..., : like.shape[-2], : like.shape[-1]].contiguous()


def _broadcast(scale: Tensor, per: str) -> Tensor:
    """Return the scales with the axes of `_split`."""
    if per == "tensor":
        return scale
    return scale[..., None, :, None] if per == "block" else scale[..., None]


def _amax(parts: Tensor, per: str) -> Tensor:
    if per == "tensor":
        return parts.abs().amax() if parts.numel() else parts.sum()
    return parts.abs().amax((-3, -1) if per == "block" else -1)


def quantize_fwd(
    x: Tensor,
    fixed_scale: Tensor | None = None,
    *,
    per: str = "row",
    dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[Tensor, Tensor]:
    parts = _split(x.float(), per)
    qmax = 127 if dtype == torch.int8 else 448
    if fixed_scale is not None:
        scale = fixed_scale.to(torch.float32, copy=True)
    else:
        scale = _amax(parts, per).clamp(min=2.0**-100) * (1 / qmax)
    scaled = parts / _broadcast(scale, per)
    scaled = scaled.round().clamp(-128, 127).nan_to_num() if dtype == torch.int8 else scaled.clamp(-448, 448)
    return _merge(scaled, per, x).to(dtype), scale


def dequantize_fwd(q: Tensor, scale: Tensor, *, per: str, dtype: torch.dtype) -> Tensor:
    return _merge(_split(q.float(), per) * _broadcast(scale.float(), per), per, q).to(dtype)


def fused_add_rms_norm_quantize_fwd(
    x: Tensor, weight: Tensor, residual: Tensor | None = None, *, per: str, eps: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    summed = None if residual is None else x + residual
    values = (x if summed is None else summed).float()
    normed = values * (values.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()
    return *quantize_fwd(normed, per=per), summed


def silu_and_mul_quantize_fwd(x: Tensor, *, per: str) -> tuple[Tensor, Tensor]:
    gate, up = x.float().chunk(2, -1)
    return quantize_fwd(silu(gate) * up, per=per)


def smooth_quant_fwd(x: Tensor, smooth: Tensor) -> tuple[Tensor, Tensor]:
    return quantize_fwd(x.float() / smooth.float(), dtype=torch.int8)


def _shifts(layout: str, device: torch.device) -> Tensor:
    """Return the bit of each of a word's eight values. AWQ keeps the even ones in the low half."""
    index = torch.arange(8, dtype=torch.int32, device=device)
    positions: Tensor = index if layout == "gptq" else index // 2 + index % 2 * 4
    return positions * 4


def _pack(q: Tensor, layout: str) -> Tensor:
    eights = q.int().unflatten(1, (q.shape[1] // 8, 8))
    shifted: Tensor = eights << _shifts(layout, q.device)
    return shifted.sum(-1, dtype=torch.int32)


def _unpack(words: Tensor, layout: str) -> Tensor:
    return (words[..., None] >> _shifts(layout, words.device) & 15).flatten(1)


def quantize_int4_fwd(
    weight: Tensor, *, layout: str, group_size: int, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    groups = weight.float().unflatten(1, (weight.shape[1] // group_size, group_size))
    zero_offset = int(layout == "gptq")
    high = groups.amax(2).clamp(min=0)
    low = (-groups.amin(2)).clamp(min=0)
    if zero_offset:  # Not all readers of GPTQ agree on a zero point of 0.
        low = torch.maximum(low, high * (1 / 14))
    scales = ((high + low) * (1 / 15)).clamp(min=2.0**-20).to(scale_dtype)
    zeros = (low / scales.float()).nan_to_num().round().clamp(zero_offset, 15)
    q = ((groups / scales.float()[..., None]).round() + zeros[..., None]).clamp(0, 15)
    q = torch.where(scales.isfinite()[..., None], q, 0).flatten(1)
    qweight = _pack(q, layout).T if layout == "gptq" else _pack(q.T, layout)
    return qweight.contiguous(), scales.T.contiguous(), _pack(zeros.T - zero_offset, layout).contiguous()


def dequantize_int4_fwd(
    qweight: Tensor, scales: Tensor, qzeros: Tensor, g_idx: Tensor | None = None, *, layout: str
) -> Tensor:
    q = _unpack(qweight.T, layout).T if layout == "gptq" else _unpack(qweight, layout)
    if g_idx is None:
        g_idx = torch.arange(len(q), device=q.device) // max(len(q) // len(scales), 1)
    groups = g_idx.clamp(0, len(scales) - 1)
    zeros = _unpack(qzeros + 0x11111111 if layout == "gptq" else qzeros, layout)
    return ((q - zeros[groups]).to(scales.dtype) * scales[groups]).T.contiguous()
