"""Ministral 3: Mistral, with queries that grow with the logarithm of their position."""

from typing import Any

from torch import Tensor

from tileops.transformers.decoder import Decoder, PositionTables
from tileops.transformers.models import mistral
from transformers import Ministral3ForCausalLM, Mistral3ForConditionalGeneration

MODELS = (
    Ministral3ForCausalLM,
    Mistral3ForConditionalGeneration,
)


def decoder_of(model: Any) -> Decoder:
    decoder = mistral.decoder_of(model)
    rope = model.config.get_text_config().rope_parameters

    def tables(positions: Tensor) -> dict[str, PositionTables]:
        steps = positions // rope["original_max_position_embeddings"]
        scale = 1 + rope["llama_4_scaling_beta"] * steps.float().log1p()
        return {kind: one._replace(query_scale=scale) for kind, one in decoder.tables(positions).items()}

    return decoder._replace(tables=tables)
