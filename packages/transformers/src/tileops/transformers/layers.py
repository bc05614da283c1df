"""What a patched model's modules do. Each class goes in front of transformers' own, and adds no state."""

from typing import Any

import torch
from torch import Tensor, nn

from tileops import elementwise, gemm, moe, norm, reduction, rope
from tileops.transformers.attention import computes_in_half
from tileops.transformers.support import (
    HALF_DTYPES,
    WITH_QK_NORM,
    is_plain,
    is_silu,
    original_class,
    supports_fp8_and_grouped_gemm,
    window_of,
)
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import eager_attention_forward


def _can_fuse(x: Tensor, *layers: Any) -> bool:
    """The fused GEMMs have no gradients, and do not call the layers."""
    return (
        not torch.is_grad_enabled()
        and computes_in_half(x.dtype, x.device)
        and all(is_plain(layer, nn.Linear) and _is_plain_tensor(layer.weight) for layer in layers)
    )


def _is_plain_tensor(weight: Tensor) -> bool:
    """A weight that is quantized in place, or sharded, is of a subclass."""
    return type(weight) in (Tensor, nn.Parameter)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None = None) -> Tensor:
    """A linear layer by the GEMM op; or by torch in float32, which the op does not take."""
    if computes_in_half(x.dtype, x.device):
        return gemm.linear(x, weight, bias, residual=residual)
    y = nn.functional.linear(x, weight, bias)
    return y if residual is None else y + residual


def tables(rotary: Any, like: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the model's own cosines and sines in float32, with a row for each of ``positions``."""
    both = original_class(rotary).forward(rotary, like.new_empty(0, dtype=torch.float32), positions)
    cos, sin = (table.flatten(0, 1)[:, : table.shape[-1] // 2].contiguous() for table in both)
    return cos, sin


class Linear:
    def forward(self: Any, input: Tensor) -> Tensor:
        # A row-parallel bias is to be added once, which torch's own rule sees to.
        if _is_plain_tensor(self.weight) or (self.bias is None and hasattr(self.weight, "device_mesh")):
            return linear(input, self.weight, self.bias)
        return nn.functional.linear(input, self.weight, self.bias)


class RMSNorm:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        weight = self.weight if self.weight.dtype == hidden_states.dtype else self.weight.float()
        return norm.rms_norm(hidden_states, hidden_states.shape[-1], weight, self.variance_epsilon)


class RotaryEmbedding:
    def forward(self: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the tables, and each token's row in them."""
        rows = torch.arange(position_ids.numel(), device=x.device).view(position_ids.shape)
        return *tables(self, x, position_ids), rows.expand(x.shape[0], -1).contiguous()


class MLP:
    def forward(self: Any, x: Tensor) -> Any:
        gate, up = self.gate_proj, self.up_proj
        if not is_silu(self.act_fn):
            return self.down_proj(self.act_fn(gate(x)) * up(x))
        if _can_fuse(x, gate, up) and gate.bias is None and up.bias is None:
            return self.down_proj(gemm.gated_linear(x, gate.weight, up.weight))
        return self.down_proj(elementwise.swiglu(gate(x), up(x)))


class Experts:
    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        x, matrices = hidden_states, (self.gate_up_proj, self.down_proj)
        plain = all(_is_plain_tensor(one) and one.dtype == x.dtype for one in matrices) and is_silu(
            self.act_fn
        )
        fits = not any(size % 8 for size in self.down_proj.shape[1:]) and top_k_index.shape[1] <= 32
        if torch.is_grad_enabled() or not (
            x.dtype in HALF_DTYPES and plain and fits and supports_fp8_and_grouped_gemm(x.device)
        ):
            return original_class(self).forward(self, x, top_k_index, top_k_weights)
        return moe.fused_moe_experts(x, top_k_weights.float(), top_k_index.int(), *matrices)


class Attention:
    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor, Tensor],
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        cache: Any = None,  # Its name in later versions of transformers.
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        layers = self.q_proj, self.k_proj, self.v_proj
        if _can_fuse(hidden_states, *layers) and len({one.bias is None for one in layers}) == 1:
            projected = gemm.qkv_linear(
                hidden_states, *[one.weight for one in layers], *[one.bias for one in layers]
            )
        else:
            projected = tuple([layer(hidden_states) for layer in layers])
        q, k, v = [tensor.unflatten(-1, (-1, self.head_dim)) for tensor in projected]
        if self.config.model_type in WITH_QK_NORM:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = [tensor.transpose(1, 2) for tensor in (*rope.apply_rope(q, k, *position_embeddings), v)]
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx, kwargs=kwargs)
        elif past_key_values is not None:
            k, v = past_key_values.update(k, v, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, eager_attention_forward
        )
        options = {"scaling": self.scaling, "sliding_window": window_of(self), **kwargs}
        dropout = self.attention_dropout if self.training else 0.0
        out, weights = attend(self, q, k, v, attention_mask, dropout=dropout, **options)
        return self.o_proj(out.flatten(2)), weights


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Transformers' loss of a causal model, without its float32 copies of the logits."""
    if hasattr(logits, "device_mesh"):  # Torch's loss_parallel keeps the vocabulary in shards.
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    loss = reduction.cross_entropy(
        logits.reshape(-1, vocab_size),
        shift_labels.reshape(-1).to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
        dtype=torch.float32,
    )
    if num_items_in_batch is None:
        return loss
    return loss / (
        num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
    )
