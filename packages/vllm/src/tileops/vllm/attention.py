"""The attention backend. It reads and writes vLLM's cache in place, in any of its layouts."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tileops import attention
from tileops.transformers.attention import MOST_HEAD_SIZE
from tileops.vllm import support, warmup
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

NAME = "TILEOPS"
_FP8 = ("fp8", "fp8_e4m3")
_MIXED_BATCH_TOKENS = 512  # Up to here, the count of sequences bears on whether a prefill splits its keys.


class Metadata(NamedTuple):
    """A step. The tensors are views of the model runner's persistent buffers, as CUDA graphs need."""

    tokens: int
    block_table: Tensor
    seq_lens: Tensor
    query_start_loc: Tensor


class Pages(NamedTuple):
    """A layer's cache as the ops take it, with the scales of one in FP8."""

    keys: Tensor
    values: Tensor
    scales: Tensor | None

    def write(self, key: Tensor, value: Tensor, slots: Tensor) -> None:
        tokens = len(slots)  # The keys may be padded further.
        attention.write_kv_cache(
            key[:tokens], value[:tokens], self.keys, self.values, slots, cache_scales=self.scales
        )


class Settings(NamedTuple):
    """What a layer computes."""

    heads: int
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None

    def attend(self, query: Tensor, pages: Pages, step: Metadata, output: Tensor) -> None:
        # Without the padding of a piecewise CUDA graph, a decode step has one query for each sequence,
        # which is how the op knows it for one.
        attention.paged_attention(
            query[: step.tokens],
            pages.keys,
            pages.values,
            step.block_table,
            step.seq_lens,
            step.query_start_loc,
            self.sinks,
            out=output[: step.tokens],
            cache_scales=pages.scales,
            is_causal=True,
            window_size_left=(self.window or 0) - 1,
            sm_scale=self.scale,
            softcap=self.softcap,
        )


class TileopsAttention(Attention):
    """vLLM's layer, once it has been given this backend."""

    cache_scales: Tensor | None
    fused: Any = None
    """The `FusedLayer` around it, if there is one. That writes the cache."""

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        if self.cache_scales is not None:
            self.cache_scales.copy_(torch.cat([self._k_scale.reshape(1), self._v_scale.reshape(1)]))

    def pages(self, cache: Tensor) -> Pages:
        """``cache`` is ``(blocks, heads, block size, 2 * head size)``, with each key beside its value."""
        if self.cache_scales is not None:
            cache = cache.view(torch.float8_e4m3fn)
        keys, values = cache.transpose(1, 2).chunk(2, -1)
        return Pages(keys, values, self.cache_scales)

    def calls(self, table_width: int) -> Iterator[warmup.Call]:
        """Yield the dry runs of all that depends on the cache."""
        pages = self.pages(self.kv_cache)
        yield _dry_run, self.impl.settings, pages, table_width, self.dtype
        if self.fused is not None:
            yield self.fused.queries_call(pages)


class TileopsImpl(AttentionImpl):
    """The attributes besides ``settings`` are those that vLLM reads of any backend."""

    def __init__(self, layer: Any, settings: Settings) -> None:
        self.settings = settings
        self.num_heads = layer.num_heads
        self.num_kv_heads = layer.num_kv_heads
        self.head_size = layer.head_size
        self.kv_cache_dtype = layer.kv_cache_dtype
        self.scale = settings.scale

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, cache: Tensor, slots: Tensor
    ) -> None:
        layer.pages(cache).write(key, value, slots)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("tileops' attention does not quantize its output")
        if attn_metadata is None:  # vLLM is measuring memory, before there is a cache.
            return output.zero_()
        self.settings.attend(query, layer.pages(kv_cache), attn_metadata, output)
        return output


class TileopsMetadataBuilder(AttentionMetadataBuilder):
    """The kernels find their work from the lengths on the GPU, so there is nothing to plan on the host."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._warm_up = warmup.ForCache(vllm_config, layer_names, TileopsAttention.calls)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        common = common_attn_metadata
        if common.causal is not True:
            raise NotImplementedError("tileops' attention backend takes only causal steps")
        table = common.block_table_tensor[: common.num_reqs]
        self._warm_up(table)
        return Metadata(common.num_actual_tokens, table, common.seq_lens, common.query_start_loc)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """The drafter has advanced the lengths in place, and nothing is derived from them."""


class TileopsBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *_FP8]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[TileopsImpl]:
        return TileopsImpl

    @staticmethod
    def get_builder_cls() -> type[TileopsMetadataBuilder]:
        return TileopsMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


register_backend(NAME, f"{__name__}.{TileopsBackend.__name__}")


def refusal(layer: Any, arguments: Mapping[str, Any], config: Any) -> str | None:
    """Return why a layer, just constructed from these arguments, has to keep its backend."""
    is_fp8 = layer.kv_cache_dtype in _FP8
    size = layer.head_size
    extras = {name for name, value in arguments["extra_impl_args"].items() if value is not None} - {"sinks"}
    scheme = getattr(layer.quant_config, "kv_cache_scheme", None) or {}
    cache = config.cache_config
    return support.first_reason(
        {
            f"it is a {type(layer).__name__}": type(layer) is not Attention,
            "the model chooses its backend": arguments["attn_backend"] is not None,
            f"it is {layer.attn_type} attention": layer.attn_type != "decoder",
            "it has ALiBi": arguments["alibi_slopes"] is not None,
            f"it has {', '.join(sorted(extras))}": extras,
            f"it is in {layer.dtype}": layer.dtype not in support.DTYPES,
            f"its heads are of {size}": size % (16 if is_fp8 else 8) or size > MOST_HEAD_SIZE,
            "its keys and values differ in size": layer.head_size_v != size,
            f"its cache is {layer.kv_cache_dtype}": not is_fp8 and layer.kv_cache_torch_dtype != layer.dtype,
            "its cache has a scale for each head": scheme.get("strategy") == "attn_head",
            "its queries are quantized": arguments["query_pre_quantized"],
            "the block size is no multiple of 16": cache.user_specified_block_size and cache.block_size % 16,
        }
    )


def adopt(layer: Any, arguments: Mapping[str, Any]) -> None:
    """Give a layer that has no `refusal` this backend."""
    softcap = arguments["logits_soft_cap"]
    settings = Settings(
        layer.num_heads,
        float(arguments["scale"]),
        layer.sliding_window,
        float(softcap) if softcap else None,
        arguments["extra_impl_args"].get("sinks"),
    )
    layer.__class__ = TileopsAttention
    layer.attn_backend = TileopsBackend
    layer.backend = AttentionBackendEnum[NAME]
    layer.impl = TileopsImpl(layer, settings)
    layer.query_quant = None
    scales = torch.ones(2, dtype=torch.float32) if layer.kv_cache_dtype in _FP8 else None
    layer.register_buffer("cache_scales", scales, persistent=False)


def _dry_run(config: Any, settings: Settings, pages: Pages, table_width: int, dtype: torch.dtype) -> None:
    _, _, kv_heads, size = pages.keys.shape
    counts = warmup.counts_up_to(config.scheduler_config.max_num_batched_tokens)
    batches = warmup.counts_up_to(min(config.scheduler_config.max_num_seqs, counts[-1]))
    for tokens in counts:
        key = warmup.blank(dtype, tokens, kv_heads, size)
        pages.write(key, key, warmup.blank(torch.int64, tokens))
    steps = {(batch, batch) for batch in batches} | {(counts[-1], batch) for batch in batches}
    steps |= set(product(counts, batches[:1]))
    steps |= {step for step in product(counts, batches) if step[1] < step[0] <= _MIXED_BATCH_TOKENS}
    for tokens, batch in steps:
        query = warmup.blank(dtype, tokens, settings.heads, size)
        step = Metadata(tokens, *warmup.blank_sequences(batch, table_width))
        settings.attend(query, pages, step, torch.empty_like(query))
