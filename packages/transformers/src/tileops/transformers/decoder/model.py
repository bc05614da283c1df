"""A causal LM's forward pass over packed tokens and a paged cache, for any parts."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from tileops import elementwise
from tileops.sequence_modeling import mhc_post
from tileops.transformers.decoder.batch import Batch, Cache, MixerInputs, PositionTables, State
from tileops.transformers.decoder.hyper_connections import HyperConnection
from tileops.transformers.decoder.linear import Linear
from tileops.transformers.decoder.norm import Hidden, Norm

FULL_ATTENTION = "full_attention"


class Mixer(Protocol):
    """The part of a layer through which tokens see each other."""

    @property
    def cache_shapes(self) -> tuple[tuple[int, ...], ...]:
        """For each tensor of its cache, the shape of one token's entry."""

    @property
    def states(self) -> tuple[State, ...]:
        """What it keeps for each sequence."""

    @property
    def mixes_prefill_and_decode(self) -> bool:
        """Whether it costs no more to run both in one batch."""

    def __call__(self, norm: Norm, hidden: Hidden, inputs: MixerInputs) -> tuple[Tensor, Tensor]:
        """Return the input of the output projection, and the summed hidden states."""


class Block(Protocol):
    """What follows the mixer, token by token."""

    def __call__(self, hidden: Hidden, layer_input: Tensor | None) -> Hidden: ...


class LayerInputs(Protocol):
    def __call__(self, tokens: Tensor, embeddings: Tensor, /) -> Tensor:
        """Return the blocks' ``layer_input``, as ``(tokens, layers, size)``."""


class Layer(NamedTuple):
    """``out(mixer(norm(x)))``, perhaps normalized, is added to ``x``, and the blocks follow.

    Attributes:
        kind: The name of its `PositionTables`.
        connection: With one, ``x`` has several streams, and it takes the place of the addition.
    """

    norm: Norm
    mixer: Mixer
    out: Linear
    blocks: tuple[Block, ...]
    post_norm: Norm | None = None
    kind: str = FULL_ATTENTION
    connection: HyperConnection | None = None

    def through_mixer(self, hidden: Hidden, inputs: MixerInputs) -> tuple[Tensor, ...]:
        """Return the arguments of `projected`, each with a row for each token."""
        if self.connection is None:
            return self.mixer(self.norm, hidden, inputs)
        post, mix, x = self.connection(hidden.x)
        return self.mixer(self.norm, Hidden(x), inputs)[0], hidden.x, post, mix

    def after_mixer(self, heads: Tensor, residual: Tensor, layer_input: Tensor | None) -> Hidden:
        return self.through_blocks(self.projected(heads, residual), layer_input)

    def projected(self, heads: Tensor, residual: Tensor, *post_and_mix: Tensor) -> Hidden:
        if self.connection is not None:
            return Hidden(mhc_post(self.out(heads), residual, *post_and_mix))
        if self.post_norm is None:
            return self.out.add_to(heads, residual)
        return Hidden(self.post_norm(self.out(heads)), residual)

    def through_blocks(self, hidden: Hidden, layer_input: Tensor | None) -> Hidden:
        for block in self.blocks:
            hidden = block(hidden, layer_input)
        return hidden


class SideBySide(NamedTuple):
    """Two mixers of one input. The first has its own output projection, and the layer's is the second's.

    At most one of them has pages, and at most one has states.
    """

    first: Mixer
    first_out: Linear
    second: Mixer

    @property
    def cache_shapes(self) -> tuple[tuple[int, ...], ...]:
        return self.first.cache_shapes + self.second.cache_shapes

    @property
    def states(self) -> tuple[State, ...]:
        return self.first.states + self.second.states

    @property
    def mixes_prefill_and_decode(self) -> bool:
        return self.first.mixes_prefill_and_decode and self.second.mixes_prefill_and_decode

    def __call__(self, norm: Norm, hidden: Hidden, inputs: MixerInputs) -> tuple[Tensor, Tensor]:
        mixed, residual = self.first(norm, hidden, inputs)
        heads, _ = self.second(norm, Hidden(residual), inputs)
        return heads, self.first_out.add_to(mixed, residual).summed()


class Embedding(NamedTuple):
    weight: Tensor
    scale: Tensor | float | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        x = self.weight.index_select(0, tokens)
        if self.scale is None:
            return x
        return elementwise.mul(x, self.scale.to(x.dtype) if isinstance(self.scale, Tensor) else self.scale)


class Decoder(NamedTuple):
    """A model, as nested named tuples of its own tensors and of numbers.

    A CUDA graph is valid while those stay the same, so no part may hold a tensor derived from a weight.

    Attributes:
        tables: Given a tensor of positions, returns the tables for each kind of layer.
        max_length: The most tokens for which the tables hold.
        chunk: The size of a chunk of local attention.
        softcap: That of the logits.
        connection: In a model with several residual streams, it makes one of them for the last norm.
    """

    embedding: Embedding
    layers: tuple[Layer, ...]
    norm: Norm
    head: Linear
    tables: Callable[[Tensor], Mapping[str, PositionTables]]
    max_length: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    layer_inputs: LayerInputs | None = None
    connection: HyperConnection | None = None

    @property
    def vocabulary(self) -> int:
        return len(self.embedding.weight)

    def __call__(self, cache: Cache, batch: Batch) -> Tensor:
        """Add the batch to the cache, and return the logits of its ``last_tokens``."""
        hidden = Hidden(self.embedding(batch.tokens))
        layer_inputs = None if self.layer_inputs is None else self.layer_inputs(batch.tokens, hidden.x)
        if self.connection is not None:
            hidden = Hidden(self.connection.expand(hidden.x))
        by_kind = self._mixer_inputs(cache, batch)
        for index, (layer, pages, states) in enumerate(zip(self.layers, *cache[:2], strict=True)):
            inputs = by_kind[layer.kind]
            inputs = by_kind[layer.kind] = inputs._replace(pages=pages or inputs.pages, states=states)
            mixed = layer.through_mixer(hidden, inputs)
            layer_input = None if layer_inputs is None else layer_inputs[:, index]
            # After the last mixer, no other token bears on the logits.
            if index == len(self.layers) - 1 and (wanted := batch.last_tokens) is not None:
                mixed = tuple(one.index_select(0, wanted) for one in mixed)
                layer_input = None if layer_input is None else layer_input.index_select(0, wanted)
            hidden = layer.projected(*mixed)
            del mixed  # The blocks need its memory.
            hidden = layer.through_blocks(hidden, layer_input)
        if self.connection is not None:
            hidden = Hidden(self.connection.collapse(hidden.x))
        logits = self.head(self.norm.of_sum(hidden)[0])
        if self.softcap is None:
            return logits
        return elementwise.mul(elementwise.tanh(elementwise.div(logits, self.softcap)), self.softcap)

    def _mixer_inputs(self, cache: Cache, batch: Batch) -> dict[str, MixerInputs]:
        last_chunks = None if self.chunk is None else batch.sequences.last_chunks(self.chunk, cache.page_size)
        by_kind = {}
        for kind, tables in cache.tables.items():
            if tables.query_scale is not None:
                scale = tables.query_scale.index_select(0, batch.positions).to(self.embedding.weight.dtype)
                tables = tables._replace(query_scale=scale[:, None, None])
            by_kind[kind] = MixerInputs(batch, tables, (), last_chunks, shared={})
        return by_kind
