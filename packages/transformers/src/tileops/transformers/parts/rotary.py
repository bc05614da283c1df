"""Rotary embeddings, and the attention layers that use them as Llama's do.

Such a layer projects to Q, K and V, perhaps normalizes each head, rotates by halves, updates the cache, and
calls transformers' attention interface. Other layers keep their ``forward``, and reach our attention too.
"""

from contextlib import suppress
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tileops import gemm, rope
from tileops.transformers import attention, paged
from tileops.transformers.layers import first_halves
from tileops.transformers.parts import probe
from tileops.transformers.parts.base import Part, Replacement, arguments_of, form_of
from tileops.transformers.parts.linear import can_fuse
from tileops.transformers.parts.norm import Norm, as_fused, normalize
from tileops.transformers.support import FLOAT_DTYPES, has_hooks, original_forward, runs_as
from transformers import AttentionInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import LlamaAttention

_RECORDER = "tileops_recorder"
_FUNCTIONS = (*attention.NAMES, paged.NAME, _RECORDER)
# Later versions of transformers rename the argument, and hand the layer's keywords on to the cache.
CACHE = "cache" if "cache" in signature(LlamaAttention.forward).parameters else "past_key_values"


class Tables(tuple[Tensor, Tensor]):
    """``(cos, sin)``, known to repeat their first half. ``for_op`` is from `tables_for_op`, in float32."""

    for_op: tuple[Tensor, Tensor, Tensor] | None = None


def tables_for_op(cos: Tensor, sin: Tensor, batch: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tables as the op takes them, and each token's row in them."""
    return *first_halves(cos, sin), table_rows(cos, batch)


def table_rows(cos: Tensor, batch: int) -> Tensor:
    """Return each token's row in a table of ``(1 or batch, tokens, size)``, once that is flattened."""
    rows = torch.arange(cos.shape[0] * cos.shape[1], device=cos.device).view(cos.shape[:2])
    return rows.expand(batch, -1).contiguous()


class RotaryEmbedding(Replacement):
    def forward(self: Any, x: Tensor, position_ids: Tensor, *rest: Any, **named: Any) -> Any:
        if x.dtype not in FLOAT_DTYPES:
            return original_forward(self)(self, x, position_ids, *rest, **named)
        like = x.new_empty(0, dtype=torch.float32)
        cos, sin = original_forward(self)(self, like, position_ids, *rest, **named)
        if cos.dim() != 3 or has_hooks(self):  # A hook may write to the tables.
            return cos.to(x.dtype), sin.to(x.dtype)
        tables = Tables((cos.to(x.dtype), sin.to(x.dtype)))
        if x.dim() == 3 and cos.shape[0] in (1, x.shape[0]):
            tables.for_op = tables_for_op(cos, sin, x.shape[0])
        return tables


def _embedding_forms(module: Any) -> list[None]:
    return (
        [None] if arguments_of(module) in (("x", "position_ids"), ("x", "position_ids", "layer_type")) else []
    )


def _embedding_trial(module: Any, form: None) -> Any:
    x, found = probe.activations(2, width=8).bfloat16(), []
    # Multimodal models have three positions a token.
    positions = (probe.randn(3, 2, probe.TOKENS).abs() * 9).long()
    kinds = [(kind,) for kind in module.layer_types] if "layer_type" in arguments_of(module) else [()]
    for kind in kinds:
        for position_ids in (positions[0], positions):
            with suppress(RuntimeError, IndexError):
                tables = module(x, position_ids, *kind)
                if type(tables) is Tables:
                    halves = first_halves(*tables)
                    tables = tuple([half.repeat(1, 2).view_as(tables[0]) for half in halves])
                found.append(tables)
    if not any(len(tables) == 2 and tables[0].shape[:-1] == x.shape[:-1] for tables in found):
        raise ValueError("it has no row for each token")
    return found


class RotaryAttention(Replacement):
    """Its form is whether it takes tables that are narrower than a head, and rotates that part."""

    _is_gated = False

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Any = None,
        attention_mask: Any = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Any:
        x, tables = hidden_states, position_embeddings
        # Before the renaming, a keyword `cache` is meant for the attention function.
        cache = kwargs.pop("cache", past_key_values) if CACHE == "cache" else past_key_values
        if (function := attention_function(self, tables)) is None:
            return original_forward(self)(self, x, tables, attention_mask, cache, **kwargs)
        return _forward(self, function, x, tables, attention_mask, cache, kwargs)


class GatedRotaryAttention(RotaryAttention):
    """Each head of Q is followed by one whose sigmoid scales that head's output, as in Qwen3.5."""

    _is_gated = True


class PositionedRotaryAttention(Replacement):
    """`RotaryAttention` with the arguments of Qwen2.5-VL's, whose positions go on to attention."""

    _is_gated = False

    def forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        position_embeddings: Any = None,
        **kwargs: Any,
    ) -> Any:
        x, tables = hidden_states, position_embeddings
        cache = kwargs.pop("cache", past_key_values) if CACHE == "cache" else past_key_values
        if (function := attention_function(self, tables)) is None:
            return original_forward(self)(self, x, attention_mask, position_ids, cache, tables, **kwargs)
        return _forward(self, function, x, tables, attention_mask, cache, kwargs, position_ids=position_ids)


_MIXINS: dict[tuple[str, ...], tuple[type[Replacement], ...]] = {
    ("hidden_states", "position_embeddings", "attention_mask", CACHE, "kwargs"): (
        RotaryAttention,
        GatedRotaryAttention,
    ),
    (
        "hidden_states",
        "attention_mask",
        "position_ids",
        CACHE,
        "position_embeddings",
        "kwargs",
    ): (PositionedRotaryAttention,),
}


def attention_function(module: Any, tables: Any) -> Any:
    """Return the function that a patched layer attends with; or None, if its own ``forward`` must run."""
    if not (isinstance(tables, Tables) and (form_of(type(module)) or tables[0].shape[-1] == module.head_dim)):
        return None
    name = module.config._attn_implementation
    return ALL_ATTENTION_FUNCTIONS[name] if name in _FUNCTIONS else None


def _forward(module: Any, function: Any, x: Tensor, *rest: Any, **more: Any) -> Any:
    layers = module.q_proj, module.k_proj, module.v_proj
    if can_fuse(x, *layers) and len({one.bias is None for one in layers}) == 1:
        projected = gemm.qkv_linear(x, *[one.weight for one in layers], *[one.bias for one in layers])
    else:
        projected = tuple([layer(x) for layer in layers])
    heads = [tensor.unflatten(-1, (-1, module.head_dim)) for tensor in projected]
    out, weights = attend(module, function, heads, *rest, **more)
    return module.o_proj(out.flatten(2)), weights


def attend(
    module: Any,
    function: Any,
    heads: list[Tensor],
    tables: Tables,
    mask: Any,
    cache: Any,
    kwargs: dict[str, Any],
    **more: Any,
) -> Any:
    """Run a layer between its projections. The cache may get ``kwargs``, and ``function`` also ``more``."""
    q, k, v = heads
    if module._is_gated:
        q, gate = q.unflatten(-2, (-1, 2)).unbind(-2)
    for_op = tables.for_op
    if for_op is None or for_op[2].shape != q.shape[:2]:  # FSDP rebuilds the tuple when it casts.
        for_op = tables_for_op(tables[0], tables[1], q.shape[0])
    q, k, v = [tensor.transpose(1, 2) for tensor in (*_normalize_and_rotate(module, q, k, for_op), v)]
    if cache is not None:
        k, v = cache.update(k, v, module.layer_idx, **({"kwargs": kwargs} if CACHE == "cache" else {}))

    options = {
        "dropout": module.attention_dropout if module.training else 0.0,
        "scaling": module.scaling,
        "softcap": vars(module).get("attn_logit_softcapping"),
    }
    out, weights = function(module, q, k, v, mask, **options, **more, **kwargs)
    return out * gate.sigmoid() if module._is_gated else out, weights


def _normalize_and_rotate(module: Any, q: Tensor, k: Tensor, tables: Any) -> tuple[Tensor, Tensor]:
    own = module._modules
    if "q_norm" not in own:
        return rope.apply_rope(q, k, *tables)
    first: Any = as_fused(own["q_norm"], q.dtype)
    second: Any = as_fused(own["k_norm"], k.dtype)
    if first and second and first.eps == second.eps and not (first.unit_offset or second.unit_offset):
        return rope.fused_qk_norm_rope(q, k, first.weight, second.weight, *tables, eps=first.eps)
    return rope.apply_rope(_normalize_heads(own["q_norm"], q), _normalize_heads(own["k_norm"], k), *tables)


def _normalize_heads(norm: Any, heads: Tensor) -> Any:
    """Under autocast the module's own result would be float32, only for attention to round it again."""
    return normalize(norm, heads) if runs_as(norm, Norm) else norm(heads).to(heads.dtype)


def _attention_forms(module: Any) -> list[bool]:
    has_layers = module._modules.keys() >= {"q_proj", "k_proj", "v_proj", "o_proj"}
    return [True, False] if has_layers else []


def _record(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *, log: list[Any], **kwargs: Any) -> Any:
    """Note what a layer asks of attention. The window is left out, as our attention has it from the mask."""
    stated = {name: value for name, value in kwargs.items() if value is not None and name != "sliding_window"}
    log.append((q, k, v, mask, sorted(stated.items())))
    return (q + (k + v).mean(1, keepdim=True)).transpose(1, 2), "weights"


def _attention_trial(module: Any, is_partial: bool) -> Any:
    log: list[Any] = []

    def update(k: Tensor, v: Tensor, *rest: Any, **named: Any) -> tuple[Tensor, Tensor]:
        log.append((k, v, rest, sorted(named)))
        return 2 * k, 3 * v

    module.config._attn_implementation = {"": _RECORDER}
    x = probe.activations(2, width=module.q_proj.in_features)
    # Some layers scale their queries by the position, from a large one on.
    positions = 16 ** torch.arange(probe.TOKENS)[None]
    for pairs in (module.head_dim // 4, module.head_dim // 2) if is_partial else (module.head_dim // 2,):
        angles = probe.randn(2, probe.TOKENS, pairs, seed=1).repeat(1, 1, 2)
        given = {
            "position_embeddings": Tables((angles.cos(), angles.sin())),
            "attention_mask": "mask",
            CACHE: SimpleNamespace(update=update),
        }
        out, weights = module(x, **given, position_ids=positions, log=log)
        log.append((probe.with_gradient(out, x), weights))
    return log


class _AttentionPart(Part):
    """A part whose mixins are those that take the module's arguments, in their order."""

    def takes(self, module: nn.Module) -> bool:
        """Return whether a module has the arguments and the layers of a `RotaryAttention`."""
        return RotaryAttention in _MIXINS.get(arguments_of(module), ()) and any(self.forms(module))

    def class_for(self, module: nn.Module) -> type[nn.Module] | None:
        parts = (self._replace(mixin=mixin) for mixin in _MIXINS.get(arguments_of(module), ()))
        return next(filter(None, (Part.class_for(part, module) for part in parts)), None)


AttentionInterface.register(_RECORDER, _record)

EMBEDDING = Part(
    RotaryEmbedding,
    ("RotaryEmbedding",),
    _embedding_forms,
    _embedding_trial,
    "its tables are not those of a rotation by halves",
)
ATTENTION = _AttentionPart(
    RotaryAttention,
    ("Attention",),
    _attention_forms,
    _attention_trial,
    "its steps around attention itself are not Llama's",
)
