"""DeepSeek V3.2: V3, with attention to the keys that an indexer chooses."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tileops.transformers.decoder import Decoder, Indexer, Layer, SparseLatentAttention
from tileops.transformers.decoder.linear import DenseWeights
from tileops.transformers.decoder.sparse_attention import SIZES, LayerNorm
from tileops.transformers.models import read
from tileops.transformers.models.deepseek_v3 import block, latent_attention
from transformers import DeepseekV32ForCausalLM

MODELS = (DeepseekV32ForCausalLM,)


def decoder_of(model: Any, *, interleaved_indexer: bool = False) -> Decoder:
    check_sizes(model.config, SIZES)
    dtype = model.get_input_embeddings().weight.dtype

    def layer_of(layer: Any) -> Layer:
        module = layer.self_attn
        indexer = None if module.indexer is None else _indexer(module.indexer, interleaved_indexer, dtype)
        mixer = SparseLatentAttention(latent_attention(module, interleaved=True), indexer)
        return read.layer(layer, mixer, block)

    return read.decoder(model, layer_of)


def check_sizes(config: Any, allowed: Mapping[str, Sequence[int]]) -> None:
    for name, sizes in allowed.items():
        if (size := getattr(config, name)) not in sizes:
            raise ValueError(f"generate needs a config whose {name} is in {list(sizes)}, got {size}")


def index_top_k(indexer: Any) -> int:
    if indexer.index_topk < 1:
        raise read.UnsupportedError(indexer, "an index_topk of at least 1")
    return int(indexer.index_topk)


def _indexer(module: Any, interleaved: bool, dtype: torch.dtype) -> Indexer:
    weights = read.linear(module.weights_proj)
    if not isinstance(weights, DenseWeights):
        raise read.UnsupportedError(module.weights_proj, "weights that are not quantized")
    k_norm = LayerNorm(module.k_norm.weight, module.k_norm.bias, module.k_norm.eps)
    q, k = read.linear(module.wq_b), read.linear(module.wk)
    return Indexer(q, k, k_norm, weights, index_top_k(module), interleaved, dtype)
