"""The functions of FlashAttention-2's ``flash_attn``, with its arguments and results.

They differ from those of `flash_attn_3` in their arguments' order, in taking any head size, and in the
log-sum-exp of a query that sees no key, which is +inf here. What is refused and ignored is as there.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from tileops.attention import flash_attn_3
from tileops.attention._flash import heads_first, params_of, refuse
from tileops.attention.functional import dense_attention
from tileops.attention.kernels.common.arguments import VECTOR

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`dense_attention`. With ``return_attn_probs``, also the log-sum-exp and an empty mask of dropout."""
    refuse("flash_attn_func", alibi_slopes=alibi_slopes)
    if dropout_p and return_attn_probs:
        raise ValueError("flash_attn_func: return_attn_probs is not supported with dropout_p")
    params = params_of(**_options(q, softmax_scale, causal, window_size, softcap))
    out, lse = dense_attention(*_padded(q, k, v), return_lse=True, dropout_p=dropout_p, **params)
    return _results((out, heads_first(lse)) if return_attn_probs else out, v)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`varlen_attention`; or with a ``block_table``, `paged_attention`, which has no gradients."""
    refuse("flash_attn_varlen_func", dropout_p=dropout_p, alibi_slopes=alibi_slopes)
    options = _options(q, softmax_scale, causal, window_size, softcap)
    if block_table is None:
        inputs = *_padded(q, k, v), cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        found = flash_attn_3.flash_attn_varlen_func(*inputs, return_attn_probs=return_attn_probs, **options)
    else:
        options |= {
            "cache_seqlens": cu_seqlens_k.diff(),
            "page_table": block_table,
            "cu_seqlens_q": cu_seqlens_q,
        }
        found = flash_attn_3.flash_attn_with_kvcache(q, k, v, return_softmax_lse=return_attn_probs, **options)
    return _results(found, v)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append any ``k`` and ``v`` to the ``cache_seqlens`` tokens of each sequence, and attend to them all."""
    refuse("flash_attn_with_kvcache", alibi_slopes=alibi_slopes)
    found = flash_attn_3.flash_attn_with_kvcache(
        *(q, k_cache, v_cache, k, v),
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        page_table=block_table,
        return_softmax_lse=return_softmax_lse,
        **_options(q, softmax_scale, causal, window_size, softcap),
    )
    return _results(found, v_cache)[:2] if return_softmax_lse else found


def _options(
    q: Tensor, softmax_scale: float | None, causal: bool, window_size: Sequence[int], softcap: float
) -> dict[str, Any]:
    """The default scale is that of the head size before padding."""
    if softmax_scale is None and _shortfall(q):
        softmax_scale = q.shape[-1] ** -0.5
    return {"softmax_scale": softmax_scale, "causal": causal, "window_size": window_size, "softcap": softcap}


def _shortfall(heads: object) -> int:
    """Return by how much a head is short of whole vectors. What is no tensor is left for the op to refuse."""
    return -heads.shape[-1] % VECTOR if isinstance(heads, Tensor) and heads.dim() else 0


def _padded(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """K gets the padding of Q, so that the op still sees a size that differs."""
    of_keys, of_values = _shortfall(q), _shortfall(v)
    if not (of_keys or of_values):
        return q, k, v
    return pad(q, (0, of_keys)), pad(k, (0, of_keys)), pad(v, (0, of_values))


def _results(found: Any, v: Tensor) -> Any:
    """Return FlashAttention-3's output, or its output and log-sum-exp, as FlashAttention-2 does."""
    out = found if isinstance(found, Tensor) else found[0]
    if _shortfall(v):
        out = out[..., : v.shape[-1]]
    if isinstance(found, Tensor):
        return out
    return out, found[1].masked_fill(found[1] == -math.inf, math.inf), out.new_empty(0)
