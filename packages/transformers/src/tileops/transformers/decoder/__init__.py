"""A model's forward pass over packed tokens and a paged cache. A dense layer in 16 bits takes eight ops."""

from typing import Any, NamedTuple

from torch import Tensor

from tileops import elementwise, gemm, moe, norm, quantization, rope
from tileops.attention import GQAPagedFwdOp
from tileops.core import shared_op
from tileops.transformers.fp8 import FP8Weights
from tileops.transformers.layers import linear
from tileops.transformers.support import HALF_DTYPES
from tileops.transformers.weights import FP8MLP, Decoder, DenseMLP, Layer, MoEMLP


class KVCache(NamedTuple):
    """``(layers, 2, pages, page size, KV heads, head size)`` of keys and values, and the rotary tables."""

    pages: Tensor
    cos: Tensor
    sin: Tensor


class Batch(NamedTuple):
    """Packed tokens, their positions and slots; and their sequences, as paged attention takes them."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    block_table: Tensor
    kv_lens: Tensor
    cu_seqlens_q: Tensor


class AttentionOutput(NamedTuple):
    """For each token, a layer's input and the result of its attention."""

    residual: Tensor
    heads: Tensor


class _HiddenStates(NamedTuple):
    """Hidden states. Where a GEMM's epilogue cannot add the residual, the next norm does."""

    x: Tensor
    residual: Tensor | None = None


def hidden_states(decoder: Decoder, cache: KVCache, batch: Batch) -> AttentionOutput:
    """Write the batch's keys and values to the cache. It stops after the last layer's attention."""
    x = _HiddenStates(decoder.embedding.index_select(0, batch.tokens))
    *earlier, last = zip(decoder.layers, cache.pages, strict=True)
    for layer, pages in earlier:
        attention = _attend(decoder, layer, x, cache._replace(pages=pages), batch)
        x = _output_projection_and_mlp(decoder, layer, attention)
    return _attend(decoder, last[0], x, cache._replace(pages=last[1]), batch)


def logits_of(decoder: Decoder, hidden: AttentionOutput) -> Tensor:
    """Return the logits of some rows of `hidden_states`."""
    x = _output_projection_and_mlp(decoder, decoder.layers[-1], hidden)
    normalized, _ = _add_norm(x, decoder.norm, decoder.eps)
    return linear(normalized, *decoder.head)


def _add_norm(hidden: _HiddenStates, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Add any pending residual, and return the norm of that sum, and the sum."""
    if hidden.residual is None:
        return norm.rms_norm(hidden.x, len(weight), weight, eps), hidden.x
    return norm.fused_add_rms_norm(hidden.x, hidden.residual, len(weight), weight, eps)


def _add_norm_fp8_linear(
    hidden: _HiddenStates, weight: Tensor, eps: float, layer: FP8Weights
) -> tuple[Tensor, Tensor]:
    """`_add_norm`, with the norm quantized and passed through an FP8 layer."""
    quantized, scale, residual = quantization.fused_add_rms_norm_quantize(
        hidden.x, weight, hidden.residual, eps=eps
    )
    return layer.linear(quantized, scale, hidden.x.dtype), hidden.x if residual is None else residual


def _qkv_projection(decoder: Decoder, layer: Layer, hidden: _HiddenStates) -> tuple[Any, Tensor]:
    if isinstance(layer.qkv, FP8Weights):
        qkv, x = _add_norm_fp8_linear(hidden, layer.norms[0], decoder.eps, layer.qkv)
        size = decoder.kv_heads * decoder.head_size
        return qkv.split_with_sizes([qkv.shape[1] - 2 * size, size, size], 1), x
    normalized, x = _add_norm(hidden, layer.norms[0], decoder.eps)
    if x.dtype in HALF_DTYPES and len({bias is None for _, bias in layer.qkv}) == 1:
        parts: list[Any] = [one[part] for part in (0, 1) for one in layer.qkv]
        return gemm.qkv_linear(normalized, *parts), x
    return [linear(normalized, *one) for one in layer.qkv], x


def _attend(
    decoder: Decoder, layer: Layer, hidden: _HiddenStates, cache: KVCache, batch: Batch
) -> AttentionOutput:
    projected, x = _qkv_projection(decoder, layer, hidden)
    q, k, v = (tensor.view(len(x), -1, decoder.head_size) for tensor in projected)
    keys, values = cache.pages
    rope_args = batch.slots, cache.cos, cache.sin, batch.positions
    q = rope.fused_rope_cache_write(q, k, v, keys, values, *rope_args, *layer.qk_norms, eps=decoder.eps)
    op = shared_op(GQAPagedFwdOp, True, layer.window_left, -1, layer.scale)
    attend = op if x.dtype in HALF_DTYPES else op.reference
    return AttentionOutput(
        x, attend(q, keys, values, batch.block_table, batch.kv_lens, batch.cu_seqlens_q).flatten(1)
    )


def _output_projection_and_mlp(decoder: Decoder, layer: Layer, attention: AttentionOutput) -> _HiddenStates:
    mlp = layer.mlp
    dtype = attention.heads.dtype
    if isinstance(layer.out, FP8Weights):
        hidden = _HiddenStates(
            layer.out.linear(*quantization.quantize(attention.heads), dtype), attention.residual
        )
    else:
        hidden = _HiddenStates(linear(attention.heads, *layer.out, attention.residual))
    if isinstance(mlp, FP8MLP):
        gate_up, x = _add_norm_fp8_linear(hidden, layer.norms[1], decoder.eps, mlp.gate_up)
        return _HiddenStates(mlp.down.linear(*quantization.silu_and_mul_quantize(gate_up), dtype), x)
    normalized, x = _add_norm(hidden, layer.norms[1], decoder.eps)
    if isinstance(mlp, MoEMLP):
        return _HiddenStates(_moe_mlp(mlp, normalized), x)
    return _HiddenStates(_dense_mlp(mlp, normalized, x))


def _dense_mlp(mlp: DenseMLP, x: Tensor, residual: Tensor) -> Tensor:
    if x.dtype in HALF_DTYPES and mlp.gate[1] is None and mlp.up[1] is None:
        activated = gemm.gated_linear(x, mlp.gate[0], mlp.up[0])
    else:
        activated = elementwise.swiglu(linear(x, *mlp.gate), linear(x, *mlp.up))
    return linear(activated, *mlp.down, residual)


def _moe_mlp(mlp: MoEMLP, x: Tensor) -> Tensor:
    op = shared_op(moe.FusedMoEFwdOp, mlp.top_k, renormalize=mlp.renormalize)
    y: Tensor = (op if x.dtype in HALF_DTYPES else op.reference)(
        x, linear(x, mlp.router, None), mlp.gate_up, mlp.down
    )
    return y
