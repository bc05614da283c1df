"""DeepSeek V4: attention over compressed entries, hyper-connections, and experts chosen by score or token."""

from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from tileops.sequence_modeling import mhc_post
from tileops.transformers.decoder import MLP, Decoder, Experts, Hidden, Layer, PositionTables, Router
from tileops.transformers.decoder.compressed_attention import HEAD_SIZE, CompressedAttention, EntryIndexer
from tileops.transformers.decoder.compressor import Compressor
from tileops.transformers.decoder.hyper_connections import SINKHORN_ITERS, STREAMS, HyperConnection
from tileops.transformers.decoder.sparse_attention import SIZES
from tileops.transformers.models import read
from tileops.transformers.models.deepseek_v32 import check_sizes, index_top_k
from tileops.transformers.parts.base import arguments_of
from transformers import DeepseekV4ForCausalLM
from transformers.activations import SqrtSoftplusActivation

MODELS = (DeepseekV4ForCausalLM,)
IN_FLOAT32 = ("fn", "scale", "base", "hc_fn", "hc_scale", "hc_base", "sinks", "position_bias")

_SWIGLU_LIMIT = 10
_SIZES = {name: sizes for name, sizes in SIZES.items() if name != "kv_lora_rank"} | {
    "head_dim": (HEAD_SIZE,),
    "hc_mult": STREAMS,
    "hc_sinkhorn_iters": SINKHORN_ITERS,
}
# A page of 128 tokens has whole windows, and for an indexer a multiple of 16 of them.
_RATES = (1, 2, 4, 8, 16, 32, 64, 128)
_INDEXED_RATES = (1, 2, 4, 8)
_SCORINGS: dict[type, Literal["sigmoid", "sqrtsoftplus"]] = {
    SqrtSoftplusActivation: "sqrtsoftplus",
    nn.Sigmoid: "sigmoid",
}


class ConnectedMoE(NamedTuple):
    """A block whose ``layer_input`` has the tokens. The norm of its shared expert is that of all.

    Attributes:
        experts_by_token: For hash routing, each token's experts. The router then gives only their weights.
    """

    connection: HyperConnection
    router: Router
    experts_by_token: Tensor | None
    experts: Experts
    shared: MLP

    def __call__(self, hidden: Hidden, layer_input: Any) -> Hidden:
        post, mix, x = self.connection(hidden.x)
        shared, _ = self.shared.apart(Hidden(x))
        x = self.shared.norm(x)
        if self.experts_by_token is None:
            weights, ids = self.router(x)
        else:
            weights, ids = self.router.among(x, self.experts_by_token[layer_input[:, 0]].long())
        return Hidden(mhc_post(self.experts(x, weights, ids, shared), hidden.x, post, mix))


def decoder_of(model: Any) -> Decoder:
    check_sizes(model.config, _SIZES)
    text = read.text_model(model)
    decoder = read.decoder(model, partial(_layer, dtype=text.embed_tokens.weight.dtype))
    head = text.hc_head
    iters = model.config.hc_sinkhorn_iters
    return decoder._replace(
        tables=partial(_tables, text.rotary_emb),
        layer_inputs=partial(_tokens, len(decoder.layers)),
        connection=HyperConnection(
            head.hc_fn, head.hc_scale, head.hc_base, iters, head.eps, head.input_norm.eps
        ),
    )


def _tables(rotary: Any, positions: Tensor) -> dict[str, PositionTables]:
    """Unlike other models' tables, these have each angle once."""
    return {
        kind: PositionTables(
            *[table[0].contiguous() for table in read.rotary_tables(rotary, positions, kind)]
        )
        for kind in rotary.rope_type
    }


def _tokens(layers: int, tokens: Tensor, embeddings: Tensor) -> Tensor:
    return tokens[:, None, None].expand(-1, layers, 1)


def _layer(module: Any, dtype: torch.dtype) -> Layer:
    attention = module.self_attn
    if "past_key_values" not in arguments_of(attention):  # Its compressors changed with that argument's name.
        raise read.UnsupportedError(attention, "the attention of transformers 5.17")
    return Layer(
        read.norm(module.input_layernorm),
        _attention(attention, dtype),
        read.linear(attention.o_b_proj),
        (_moe(module),),
        kind=attention.rope_layer_type,
        connection=_connection(module.attn_hc),
    )


def _connection(module: Any) -> HyperConnection:
    return HyperConnection(
        module.fn, module.scale, module.base, module.hc_sinkhorn_iters, module.hc_eps, module.input_norm.eps
    )


def _attention(module: Any, dtype: torch.dtype) -> CompressedAttention:
    if module.sliding_window < 1:
        raise read.UnsupportedError(module, "a sliding_window of at least 1")
    indexer = getattr(module.compressor, "indexer", None)
    return CompressedAttention(
        q_down=read.linear(module.q_a_proj),
        q_norm=read.norm(module.q_a_norm),
        q_up=read.linear(module.q_b_proj),
        head_norm=read.norm(module.q_b_norm),
        kv=read.linear(module.kv_proj),
        kv_norm=read.norm(module.kv_norm),
        sinks=module.sinks,
        scale=module.scaling,
        window=module.sliding_window,
        grouped_out=read.linear(module.o_a_proj),
        groups=module.config.o_groups,
        compressor=None if module.compressor is None else _compressor(module.compressor, _RATES),
        indexer=None if indexer is None else _indexer(indexer, dtype),
    )


def _compressor(module: Any, rates: tuple[int, ...]) -> Compressor:
    bias = module.position_bias
    if len(bias) not in rates:
        raise read.UnsupportedError(module, f"a compression rate in {list(rates)}, and not {len(bias)},")
    kv, gate = read.linear(module.kv_proj), read.linear(module.gate_proj)
    return Compressor(kv, gate, bias, read.norm(module.kv_norm), overlap=bias.shape[1] > module.head_dim)


def _indexer(module: Any, dtype: torch.dtype) -> EntryIndexer:
    weights = read.linear(module.scorer.weights_proj)
    compressor = _compressor(module, _INDEXED_RATES)
    return EntryIndexer(read.linear(module.q_b_proj), compressor, weights, index_top_k(module), dtype)


def _moe(layer: Any) -> ConnectedMoE:
    gate, shared_experts = layer.mlp.gate, layer.mlp.shared_experts
    shared = read.mlp(shared_experts, read.norm(layer.post_attention_layernorm))
    if (shared.activation, shared_experts.limit) != ("silu", _SWIGLU_LIMIT):
        raise read.UnsupportedError(shared_experts, f"a SiLU and a swiglu_limit of {_SWIGLU_LIMIT}")
    if type(gate.score_fn) not in _SCORINGS:
        raise read.UnsupportedError(gate, f"a scoring_func in {list(_SCORINGS.values())}")
    router = read.router(
        gate,
        scoring=_SCORINGS[type(gate.score_fn)],
        bias=gate._buffers.get("e_score_correction_bias"),
        scale=float(gate.routed_scaling_factor),
    )
    return ConnectedMoE(
        _connection(layer.ffn_hc),
        router,
        gate._buffers.get("tid2eid"),
        read.experts(layer.mlp.experts),
        shared._replace(activation="clamped_silu"),
    )
