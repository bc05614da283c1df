"""Gemma 4: wider heads in the global layers, shared caches, an embedding for each layer, and experts."""

from typing import Any, NamedTuple

from torch import Tensor

from tileops import elementwise, moe
from tileops.transformers.decoder import MLP, Block, Decoder, Embedding, Experts, Hidden, Layer, Linear, Norm
from tileops.transformers.models import read
from tileops.transformers.models.gemma2 import layer_with_four_norms
from tileops.transformers.support import activation_of
from transformers import Gemma4ForCausalLM, Gemma4ForConditionalGeneration

MODELS = (
    Gemma4ForCausalLM,
    Gemma4ForConditionalGeneration,
)


class LayerInputs(NamedTuple):
    """Each layer's own embedding of a token, mixed with a projection of the main one."""

    embedding: Embedding
    projection: Linear
    projection_scale: float
    norm: Norm
    size: int
    scale: float

    def __call__(self, tokens: Tensor, x: Tensor) -> Tensor:
        projected = elementwise.mul(self.projection(x), self.projection_scale).view(len(x), -1, self.size)
        summed = elementwise.add(self.norm(projected), self.embedding(tokens).view(projected.shape))
        return elementwise.mul(summed, self.scale)


class LayerInputBlock(NamedTuple):
    gate: Linear
    projection: Linear
    norm: Norm

    def __call__(self, hidden: Hidden, layer_input: Any) -> Hidden:
        x = hidden.summed()
        gated = elementwise.mul(elementwise.gelu(self.gate(x), "tanh"), layer_input)
        return Hidden(self.norm(self.projection(gated)), x)


class MLPBesideExperts(NamedTuple):
    """Both read the residual stream, between norms of their own. ``mlp.post_norm`` is that of their sum."""

    mlp: MLP
    after_mlp: Norm
    router_norm: Norm
    router_scale: float
    router: Linear
    top_k: int
    expert_scales: Tensor
    before_experts: Norm
    experts: Experts
    after_experts: Norm

    def __call__(self, hidden: Hidden, layer_input: Tensor | None) -> Hidden:
        dense, residual = self.mlp.apart(hidden)
        logits = self.router(elementwise.mul(self.router_norm(residual), self.router_scale))
        weights, ids = moe.fused_top_k(logits, top_k=self.top_k)
        scales = self.expert_scales.index_select(0, ids.flatten()).view(ids.shape).float()
        sparse = self.experts(self.before_experts(residual), elementwise.mul(weights, scales), ids)
        post_norm: Any = self.mlp.post_norm
        return Hidden(
            post_norm.of_sum(Hidden(self.after_mlp(dense), self.after_experts(sparse)))[0], residual
        )


class Scale(NamedTuple):
    factor: Tensor

    def __call__(self, hidden: Hidden, layer_input: Tensor | None) -> Hidden:
        return Hidden(elementwise.mul(hidden.summed(), self.factor.to(hidden.x.dtype)))


def decoder_of(model: Any) -> Decoder:
    text = read.text_model(model)
    decoder = read.decoder(model, _layer)._replace(softcap=text.config.final_logit_softcapping)
    if not text.hidden_size_per_layer_input:
        return decoder
    if text.embed_tokens_per_layer.num_embeddings < text.embed_tokens.num_embeddings:
        raise read.UnsupportedError(text.embed_tokens_per_layer, "a row for each token")
    layer_inputs = LayerInputs(
        read.embedding(text.embed_tokens_per_layer),
        read.linear(text.per_layer_model_projection),
        text.per_layer_model_projection_scale,
        read.norm(text.per_layer_projection_norm),
        text.hidden_size_per_layer_input,
        text.per_layer_input_scale,
    )
    return decoder._replace(layer_inputs=layer_inputs)


def _layer(module: Any) -> Layer:
    attention = module.self_attn
    normalize_v = not attention.is_kv_shared_layer
    mixer = read.attention(attention, window=attention.sliding_window, normalize_v=normalize_v)
    layer = layer_with_four_norms(module, mixer, unit_offset=False)
    blocks: list[Block] = (
        [_with_experts(module, *layer.blocks)] if module.enable_moe_block else [*layer.blocks]
    )
    if module.hidden_size_per_layer_input:
        if activation_of(module.act_fn) != "gelu_tanh":
            raise read.UnsupportedError(module, "a plain tanh GELU")
        gate, projection = map(read.linear, (module.per_layer_input_gate, module.per_layer_projection))
        blocks.append(LayerInputBlock(gate, projection, read.norm(module.post_per_layer_input_norm)))
    return layer._replace(blocks=(*blocks, Scale(module.layer_scalar)), kind=attention.layer_type)


def _with_experts(layer: Any, mlp: Any) -> MLPBesideExperts:
    router = layer.router
    return MLPBesideExperts(
        mlp=mlp,
        after_mlp=read.norm(layer.post_feedforward_layernorm_1),
        router_norm=Norm(router.scale, read.norm(router.norm).eps),
        router_scale=router.scalar_root_size,
        router=read.linear(router.proj),
        top_k=router.config.top_k_experts,
        expert_scales=router.per_expert_scale,
        before_experts=read.norm(layer.pre_feedforward_layernorm_2),
        experts=read.experts(layer.experts),
        after_experts=read.norm(layer.post_feedforward_layernorm_2),
    )
