"""The norms and the MLP of a dense Qwen3.5 layer. vLLM does not compile that model, so nothing fuses them.

The layer still calls its attention module, since that rotates by the three positions of an image's token.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from tileops.transformers.decoder import MLP, Hidden, Norm
from tileops.vllm import linear, shards, support, warmup

_LAYER = "vllm.models.qwen3_5.nvidia.model", "Qwen3_5DecoderLayer"  # Importing it would import FlashInfer.


class Forward(NamedTuple):
    """Stands in for the ``forward`` of ``layer``."""

    layer: Any
    first_norm: Norm
    block: MLP

    def __call__(
        self, hidden_states: Tensor, residual: Tensor | None, positions: Tensor, **_: Any
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.first_norm.of_sum(Hidden(hidden_states, residual))
        if self.layer.layer_type == "linear_attention":
            mixed = self.layer.linear_attn.forward_cuda(x)
        else:
            mixed = self.layer.self_attn(hidden_states=x, positions=positions)
        return self.block.apart(Hidden(mixed, residual))

    def calls(self) -> Iterator[warmup.Call]:
        yield _dry_run, self.first_norm, self.block


def adopt_all(model: nn.Module, config: Any) -> list[Forward]:
    """Take the layers of a loaded model whose MLPs are on our GEMMs."""
    layers: list[Any] = [] if support.decoder_refusal(config) else list(filter(_fits, model.modules()))
    for layer in layers:
        first, second = (
            Norm(norm.weight, norm.variance_epsilon, unit_offset=True)
            for norm in (layer.input_layernorm, layer.post_attention_layernorm)
        )
        gate_up, down = shards.merged(layer.mlp.gate_up_proj), shards.row_parallel(layer.mlp.down_proj)
        layer.forward = Forward(layer, first, MLP(second, gate_up, down, "silu"))
    return [layer.forward for layer in layers]


def _fits(layer: Any) -> bool:
    """Under tensor parallelism with FlashInfer, vLLM leaves each all-reduce to the next norm."""
    if (type(layer).__module__, type(layer).__name__) != _LAYER or not hasattr(layer.mlp, "gate_up_proj"):
        return False
    is_plain = linear.is_plain(layer.mlp.gate_up_proj) and linear.is_plain(layer.mlp.down_proj)
    return is_plain and not (layer.use_fused_allreduce_norm or layer.layer_scale)


def _dry_run(config: Any, first_norm: Norm, block: MLP) -> None:
    weight: Any = first_norm.weight
    for tokens in warmup.counts_up_to(config.scheduler_config.max_num_batched_tokens):
        x = weight.new_empty(tokens, len(weight))
        first_norm.of_sum(Hidden(x))
        first_norm.of_sum(Hidden(x, x))
        block.apart(Hidden(x, x))
