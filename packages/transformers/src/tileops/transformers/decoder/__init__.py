"""The fused decoder that `generate` runs, and the parts that an architecture builds it from."""

from tileops.transformers.decoder.attention import Attention
from tileops.transformers.decoder.batch import Batch, Cache, MixerInputs, PositionTables, Sequences, State
from tileops.transformers.decoder.experts import Experts
from tileops.transformers.decoder.feed_forward import MLP, MoE, Router
from tileops.transformers.decoder.latent_attention import LatentAttention
from tileops.transformers.decoder.linear import Linear, halves, join, scaled
from tileops.transformers.decoder.model import (
    FULL_ATTENTION,
    Block,
    Decoder,
    Embedding,
    Layer,
    Mixer,
    SideBySide,
)
from tileops.transformers.decoder.norm import Hidden, Norm
from tileops.transformers.decoder.recurrent import Gate, GatedNorm, Recurrent
from tileops.transformers.decoder.sparse_attention import Indexer, SparseLatentAttention

__all__ = [
    "FULL_ATTENTION",
    "MLP",
    "Attention",
    "Batch",
    "Block",
    "Cache",
    "Decoder",
    "Embedding",
    "Experts",
    "Gate",
    "GatedNorm",
    "Hidden",
    "Indexer",
    "LatentAttention",
    "Layer",
    "Linear",
    "Mixer",
    "MixerInputs",
    "MoE",
    "Norm",
    "PositionTables",
    "Recurrent",
    "Router",
    "Sequences",
    "SideBySide",
    "SparseLatentAttention",
    "State",
    "halves",
    "join",
    "scaled",
]
