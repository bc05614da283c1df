"""Compiling, in parallel, what some steps need, and what steps of a similar size would."""

from collections.abc import Collection, Hashable, Iterable
from functools import cached_property
from itertools import product

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tileops.core import DeviceFacts, is_batch_invariant
from tileops.core.program import building_together
from tileops.transformers.decoder import Decoder
from tileops.transformers.engine import batches
from tileops.transformers.engine.graphs import Workspace
from tileops.transformers.engine.runner import Runner, signature
from tileops.transformers.engine.sampler import Sampler
from tileops.transformers.engine.scheduler import Request, Step
from tileops.transformers.settings import Settings

_META = torch.device("meta")
_FEW_QUERIES = 64
_built: dict[Hashable, tuple[set[int], set[int]]] = {}
"""By GPU and kind of model, the buckets of prefills and the sizes of decode steps that have been compiled."""


def _kind(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype


class DryRun:
    """Steps on meta tensors, of a model with one layer of each kind and its last."""

    def __init__(self, decoder: Decoder, layout: batches.Layout, sampler: Sampler) -> None:
        kinds = {signature(layer, _kind): layer for layer in decoder.layers}
        layers = min(decoder.layers, (*kinds.values(), decoder.layers[-1]), key=len)
        self._decoder = decoder._replace(layers=layers)
        self._layout = layout
        self._sampler = sampler

    def build(self, facts: DeviceFacts, tokens: int, rows: int = 0) -> None:
        """Compile for prefills in the bucket of ``tokens``, and for decoding up to ``rows`` requests."""
        built_prefills, built_decodes = _built.setdefault(
            (facts, self._kind, is_batch_invariant()), (set(), set())
        )
        prefills = set(batches.padded_sizes_in_bucket(tokens)) - built_prefills
        decodes = set(map(batches.padded_rows, range(1, rows + 1))) - built_decodes
        if prefills or decodes:
            with building_together(facts):
                self.prefills([(size,) for size in prefills])
                self.decodes(decodes)
            built_prefills |= prefills
            built_decodes |= decodes

    def prefills(self, batch_lengths: Collection[tuple[int, ...]], start: int = 0) -> None:
        """Run a prefill for each tuple of lengths, from position ``start``."""
        runner = self._runner(start + max(map(max, batch_lengths), default=1))
        for lengths in batch_lengths:
            requests = [Request([0] * (start + length), Settings(), row=0) for length in lengths]
            step = Step([], [(one, range(start, len(one.prompt))) for one in requests], requests)
            runner.launch(step)
            if sum(lengths) <= _FEW_QUERIES and not start:
                self._for_long_sequences.launch(step)

    def decodes(self, sizes: Iterable[int]) -> None:
        for runner, size in product((self._runner(1), self._for_long_sequences), sizes):
            requests = [Request([0], Settings(), cached=1, row=0) for _ in range(size)]
            runner.launch(Step(requests, [], requests))

    @cached_property
    def _for_long_sequences(self) -> Runner:
        """With few queries, attention chooses its kernel by how many keys the block table has room for."""
        return self._runner(2**18)

    @cached_property
    def _kind(self) -> Hashable:
        return signature(self._decoder, _kind), *[tensor is None for tensor in self._sampler]

    def _runner(self, longest: int) -> Runner:
        positions = self._decoder.embedding.weight.new_zeros(2, dtype=torch.int64)
        real = self._decoder, self._sampler, dict(self._decoder.tables(positions))
        decoder, sampler, tables = tree_map_only(Tensor, lambda tensor: tensor.detach().to(_META), real)
        layout = self._layout._replace(width=batches.table_width(longest, self._layout.page_size))
        runner = Runner(decoder._replace(tables=lambda positions: tables), Workspace(_META), layout, sampler)
        runner.reserve(layout.width)
        return runner
