"""The backend for DeepSeek's latent attention. Decode and the cache write are ours, and prefill is vLLM's."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from tileops import attention
from tileops.vllm import support, warmup
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLAAttention,
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf, max_decode_query_len
from vllm.v1.attention.backends.registry import register_backend

NAME = "TILEOPS_MLA"
_MOST_LATENT_SIZE = 512
_MOST_ROPE_SIZE = 64


@dataclass
class DecodeMetadata:
    """The decoding sequences of a step. The tensors are views of the model runner's persistent buffers."""

    block_table: Tensor
    seq_lens: Tensor
    query_start_loc: Tensor


def _decode(q: Tensor, cache: Tensor, step: DecodeMetadata, scale: float, latent_size: int) -> Tensor:
    out = q.new_empty(*q.shape[:2], latent_size)  # With it, the op takes the padding of a CUDA graph.
    places = step.block_table, step.seq_lens, step.query_start_loc
    attention.mla_paged_attention(q, cache, *places, sm_scale=scale, latent_size=latent_size, out=out)
    return out


class TileopsMLAImpl(MLACommonImpl):
    def do_kv_cache_update(
        self, latent: Tensor, k_rope: Tensor, cache: Tensor, slots: Tensor, *_: Any
    ) -> None:
        if cache.numel():
            tokens = slots.numel()
            attention.write_mla_cache(latent[:tokens], k_rope[:tokens].flatten(1), cache, slots.flatten())

    def forward_mqa(self, q: Any, cache: Tensor, attn_metadata: Any, layer: Any) -> tuple[Tensor, None]:
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        return _decode(q, cache, attn_metadata.decode, float(self.scale), self.kv_lora_rank), None


class TileopsMLAMetadataBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._warm_up = warmup.ForCache(vllm_config, layer_names, _calls)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        self._warm_up(common_attn_metadata.block_table_tensor)
        return super().build(common_prefix_len, common_attn_metadata, fast_build)

    def _build_decode(
        self, block_table_tensor: Tensor, seq_lens_device: Tensor, query_start_loc_device: Tensor, **_: Any
    ) -> DecodeMetadata:
        return DecodeMetadata(block_table_tensor, seq_lens_device, query_start_loc_device)


class TileopsMLABackend(MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[TileopsMLAImpl]:
        return TileopsMLAImpl

    @staticmethod
    def get_builder_cls() -> type[TileopsMLAMetadataBuilder]:
        return TileopsMLAMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]


register_backend(NAME, f"{__name__}.{TileopsMLABackend.__name__}")


def refusal(layer: Any, arguments: Mapping[str, Any], config: Any) -> str | None:
    """Return why a layer that is about to be constructed from these arguments cannot have this backend."""
    latent_size = arguments["kv_lora_rank"]
    rope_size = arguments["qk_rope_head_dim"]
    fits = 0 < latent_size <= _MOST_LATENT_SIZE and 0 < rope_size <= _MOST_ROPE_SIZE
    is_known = latent_size + rope_size in TileopsMLABackend.get_supported_head_sizes()
    cache = config.cache_config
    return support.first_reason(
        {
            f"it is a {type(layer).__name__}": type(layer) is not MLAAttention,
            "the model chooses its backend": arguments["attn_backend"] is not None,
            "its decode must give the bits of vLLM's prefill": envs.VLLM_BATCH_INVARIANT,
            "it is sparse": arguments["use_sparse"],
            "it has a window": arguments["sliding_window"] is not None,
            "it is not causal": arguments["non_causal_multi_token_decode"],
            f"it has {', '.join(arguments['extra_impl_args'])}": arguments["extra_impl_args"],
            f"its keys are of {latent_size} and {rope_size}": not (fits and is_known) or rope_size % 8,
            f"its cache is {cache.cache_dtype}": cache.cache_dtype != "auto",
            "the block size is no multiple of 16": cache.user_specified_block_size and cache.block_size % 16,
        }
    )


def _calls(layer: Any, table_width: int) -> Iterator[warmup.Call]:
    yield _dry_run, layer.kv_cache, table_width, layer.num_heads, float(layer.scale), layer.kv_lora_rank


def _dry_run(
    config: Any, cache: Tensor, table_width: int, heads: int, scale: float, latent_size: int
) -> None:
    size = cache.shape[-1]
    for tokens in warmup.counts_up_to(config.scheduler_config.max_num_batched_tokens):
        latent, k_rope = cache.new_empty(tokens, size).split([latent_size, size - latent_size], 1)
        attention.write_mla_cache(latent, k_rope, cache, warmup.blank(torch.int64, tokens))
    batches = warmup.counts_up_to(config.scheduler_config.max_num_seqs)
    for batch, queries in product(batches, range(1, max_decode_query_len(config) + 1)):
        step = DecodeMetadata(*warmup.blank_sequences(batch, table_width))
        for tokens in {batch * (queries - 1) + 1, batch * queries}:
            _decode(cache.new_empty(tokens, heads, size), cache, step, scale, latent_size)
