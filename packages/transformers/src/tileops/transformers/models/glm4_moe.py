"""GLM-4.5: Llama's attention, with a part of each head rotated, and DeepSeek V3's experts."""

from typing import Any

from tileops.transformers.decoder import Decoder
from tileops.transformers.models import read
from tileops.transformers.models.deepseek_v3 import block
from transformers import Glm4MoeForCausalLM

MODELS = (Glm4MoeForCausalLM,)


def decoder_of(model: Any) -> Decoder:
    return read.decoder(model, lambda layer: read.layer(layer, read.attention(layer.self_attn), block))
