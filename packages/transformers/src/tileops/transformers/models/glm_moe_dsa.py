"""GLM-5: DeepSeek V3.2's layers, of which some may reuse the keys that an earlier one has chosen."""

from typing import Any

from tileops.transformers.decoder import Decoder
from tileops.transformers.models import deepseek_v32, read
from transformers import GlmMoeDsaForCausalLM

MODELS = (GlmMoeDsaForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    first = model.model.layers[0].self_attn
    if first.indexer is None:
        raise read.UnsupportedError(first, "an indexer")
    return deepseek_v32.decoder_of(model, interleaved_indexer=True)
