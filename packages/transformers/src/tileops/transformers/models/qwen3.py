"""Qwen3: Qwen2 with a norm of each head of Q and K."""

from tileops.transformers.models.qwen2 import decoder_of
from transformers import Qwen3ForCausalLM

__all__ = ["MODELS", "decoder_of"]

MODELS = (Qwen3ForCausalLM,)
