"""A fused decoder layer in the place of one of vLLM's.

It is two operators, with vLLM's attention operator between them. They are opaque to torch.compile, so they
may branch on the count of tokens, and vLLM splits its piecewise CUDA graphs at attention as for any model.
"""

import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tileops.transformers.decoder import Batch, Decoder, Hidden, Layer, MixerInputs, PositionTables
from tileops.vllm import warmup
from tileops.vllm.attention import Pages
from tileops.vllm.binding import Match
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)

_library = torch.library.Library("tileops_vllm", "DEF")


class FusedLayer(NamedTuple):
    """A layer, with the tables of its rotary embedding and the sizes of this rank's queries."""

    layer: Layer
    tables: PositionTables
    heads: int

    def queries(self, x: Tensor, positions: Tensor, pages: Pages | None, slots: Tensor | None) -> Tensor:
        """Return the rotated queries, and write the keys and values to ``pages``, if there are any yet."""
        if pages is not None and slots is not None and pages.scales is None:
            return self._queries(x, positions, pages[:2], slots)
        # RoPE writes only a 16-bit cache. It gets one with a page for each token.
        mixer: Any = self.layer.mixer
        keys, values = x.new_empty(2, len(x), 1, mixer.kv_heads, mixer.head_size)
        q = self._queries(x, positions, (keys, values), torch.arange(len(x), device=x.device))
        if pages is not None and slots is not None:
            pages.write(keys[:, 0], values[:, 0], slots)
        return q

    def finish(self, heads: Tensor, x: Tensor) -> Tensor:
        """Return the hidden states after the layer, from the output of attention and those before it."""
        return self.layer.after_mixer(heads, x, None).summed()

    def queries_call(self, pages: Pages | None) -> warmup.Call:
        return _dry_run_queries, self._replace(layer=self.layer._replace(blocks=())), pages

    def calls(self) -> Iterator[warmup.Call]:
        yield self.queries_call(None)
        yield _dry_run_finish, self

    def _queries(self, x: Tensor, positions: Tensor, caches: tuple[Any, ...], slots: Tensor) -> Tensor:
        unused: Any = None
        inputs = MixerInputs(Batch(unused, positions, slots, unused), self.tables, caches, None)
        mixer: Any = self.layer.mixer
        q: Tensor = mixer.queries(self.layer.norm, Hidden(x), inputs)[0]
        return q


def _dry_run_queries(config: Any, fused: FusedLayer, pages: Pages | None) -> None:
    for x in _blank_inputs(config, fused):
        indices = warmup.blank(torch.int64, len(x))
        fused.queries(x, indices, pages, indices)


def _dry_run_finish(config: Any, fused: FusedLayer) -> None:
    mixer: Any = fused.layer.mixer
    for x in _blank_inputs(config, fused):
        fused.finish(x.new_empty(len(x), fused.heads * mixer.head_size), x)


def _blank_inputs(config: Any, fused: FusedLayer) -> Iterator[Tensor]:
    weight: Any = fused.layer.norm.weight
    for tokens in warmup.counts_up_to(config.scheduler_config.max_num_batched_tokens):
        yield weight.new_empty(tokens, len(weight))


def _queries(x: Tensor, positions: Tensor, width: int, name: LayerNameType) -> Tensor:
    _, attention, cache, slots = get_attention_context(_resolve_layer_name(name))
    pages = None if slots is None or cache.numel() == 0 else attention.pages(cache)
    q: Tensor = attention.fused.queries(x, positions, pages, slots)
    return q.view(len(x), width)


def _queries_fake(x: Tensor, positions: Tensor, width: int, name: LayerNameType) -> Tensor:
    return x.new_empty(x.shape[0], width)


def _finish(heads: Tensor, x: Tensor, name: LayerNameType) -> Tensor:
    y: Tensor = get_attention_context(_resolve_layer_name(name))[1].fused.finish(heads, x)
    return y


def _finish_fake(heads: Tensor, x: Tensor, name: LayerNameType) -> Tensor:
    return x.new_empty(x.shape)


direct_register_custom_op("queries", _queries, fake_impl=_queries_fake, target_lib=_library)
direct_register_custom_op("finish", _finish, fake_impl=_finish_fake, target_lib=_library)


class _Forward(nn.Module):
    """The base of the layers' three conventions."""

    attention_path: tuple[str, ...]
    is_last: bool

    def run(self, x: Tensor, positions: Tensor) -> Tensor:
        attention: Any = self
        for name in self.attention_path:
            attention = getattr(attention, name)
        name = _encode_layer_name(attention.layer_name)
        q = torch.ops.tileops_vllm.queries(x, positions, attention.num_heads * attention.head_size, name)
        y: Tensor = torch.ops.tileops_vllm.finish(attention(q, None, None), x, name)
        return y

    def run_with_residual(self, x: Tensor, positions: Tensor, residual: Tensor | None) -> Any:
        """vLLM's own layers leave a residual to be added. The last norm, or the next rank, must get one."""
        y = self.run(x if residual is None else x + residual, positions)
        return y, torch.zeros_like(y) if self.is_last else None


class _PositionsFirst(_Forward):
    def forward(self, positions: Tensor, hidden_states: Tensor, residual: Any, *_: Any, **__: Any) -> Any:
        return self.run_with_residual(hidden_states, positions, residual)


class _PositionsSecond(_Forward):
    def forward(self, hidden_states: Tensor, positions: Tensor, residual: Any) -> Any:
        return self.run_with_residual(hidden_states, positions, residual)


class _AsInTransformers(_Forward):
    def forward(self, hidden_states: Tensor, *_: Any, position_ids: Tensor, **__: Any) -> Tensor:
        return self.run(hidden_states[0], position_ids[0])[None]


@cache
def _fused_class(original: Any) -> type[nn.Module]:
    """Return a subclass of a layer's class. It has a name here, so that a compiled graph can be stored."""
    first, second = list(inspect.signature(original.forward).parameters)[1:3]
    base = _PositionsFirst if first == "positions" else _AsInTransformers
    bases = _PositionsSecond if second == "positions" else base, original
    name = f"Fused_{original.__module__.replace('.', '_')}_{original.__name__}"
    kind = globals()[name] = type(name, bases, {"__module__": __name__})
    return kind


def install(model: nn.Module, matches: list[Match], decoder: Decoder, config: Any, length: int) -> None:
    """Fuse the layers of a loaded model, for sequences of up to ``length`` tokens."""
    positions = torch.arange(length + config.num_speculative_tokens, device=config.device_config.device)
    tables = decoder.tables(positions)
    for kind, table in tables.items():  # As buffers, they outlast vLLM's sleep mode.
        model.register_buffer(f"tileops_cos_{kind}", table.cos, persistent=False)
        model.register_buffer(f"tileops_sin_{kind}", table.sin, persistent=False)
    for match in matches:
        layer = match.bind()
        match.attention.fused = FusedLayer(layer, tables[layer.kind], match.attention.num_heads)
        module: Any = match.module
        path = next(name for name, child in module.named_modules() if child is match.attention)
        module.__class__ = _fused_class(module.__class__)
        module.attention_path = tuple(path.split("."))
        module.is_last = match is matches[-1]
