"""Running steps on a device: a prefill eagerly, and a decode step as a CUDA graph."""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from tileops.core import is_batch_invariant
from tileops.transformers.decoder import Cache, Decoder, PositionTables
from tileops.transformers.engine import batches
from tileops.transformers.engine.graphs import Workspace, capture_lock
from tileops.transformers.engine.sampler import Sampler
from tileops.transformers.engine.scheduler import Step


def signature(tree: Any, of_tensor: Callable[[Tensor], Hashable]) -> Hashable:
    """Return a key for nested tuples and dicts of tensors and numbers. Functions do not count."""
    if isinstance(tree, tuple):
        return type(tree), *[signature(child, of_tensor) for child in tree]
    if isinstance(tree, Tensor):
        return of_tensor(tree)
    if isinstance(tree, dict):
        return signature(tuple(tree.items()), of_tensor)
    return None if callable(tree) else tree


def _placement(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class _Key:
    """A large key that is hashed once, and quick to compare with another that a call has just used."""

    def __init__(self, value: Hashable) -> None:
        self._value = value
        self._hash = hash(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Key) or not (self._value is other._value or self._value == other._value):
            return False
        other._value = self._value
        return True


class Runner:
    """The cache and the sampler's state for one call."""

    def __init__(
        self, decoder: Decoder, workspace: Workspace, layout: batches.Layout, sampler: Sampler
    ) -> None:
        self._decoder = decoder
        self._workspace = workspace
        self._layout = layout
        self._most_width = layout.width
        self._sampler = sampler
        self._is_cuda = workspace.device.type == "cuda"
        self._pages = 0
        dtype = decoder.embedding.weight.dtype
        slots = layout.spare_row + 1
        states = tuple(
            tuple(
                workspace.buffer(("state", at, n), (slots, *state.shape), state.dtype or dtype)
                for n, state in enumerate(layer.mixer.states)
            )
            for at, layer in enumerate(decoder.layers)
        )
        self._cache = Cache((), states, {}, layout.page_size)

    def reserve(self, pages: int) -> None:
        """Have the cache hold so many pages, and keep what it has."""
        if pages == self._pages:
            return
        self._pages = pages
        old = [list(tensors) for tensors in self._cache.pages]
        self._cache = self._cache._replace(pages=(), tables={})
        dtype = self._decoder.embedding.weight.dtype
        new = []
        for at, layer in enumerate(self._decoder.layers):
            shapes = [(pages, self._layout.page_size, *shape) for shape in layer.mixer.cache_shapes]
            tensors = tuple(self._workspace.buffer((at, n), shape, dtype) for n, shape in enumerate(shapes))
            for tensor in tensors if old else ():  # A layer at a time, so that there are never two caches.
                tensor[: len(old[at][0])].copy_(old[at][0])
                del old[at][0]
            new.append(tensors)
        # No sequence has more pages than the cache, whatever it may ask for.
        page_size = self._layout.page_size
        width = min(self._most_width, batches.table_width(pages * page_size, page_size))
        self._layout = self._layout._replace(width=width)
        self._cache = self._cache._replace(pages=tuple(new), tables=self._tables())
        for name in "_key", "_step_memory":
            vars(self).pop(name, None)
        if old and self._is_cuda:
            with capture_lock:
                torch.cuda.empty_cache()

    def launch(self, step: Step) -> Callable[[], None]:
        """Start a step, and return a function that waits for it and hands its tokens to their requests."""
        for request, span in step.prefills:
            if span.start == 0:
                self._sampler.admit(request)
        arrays = self._layout.arrays(step)
        host = batches.packed(arrays, pinned=self._is_cuda)
        if step.prefills:
            self._forward(host.to(self._workspace.device, non_blocking=True), arrays, len(step.decodes))
        else:
            size = len(arrays["tokens"])
            memory = self._step_memory[: len(host)].copy_(host, non_blocking=True)
            self._workspace.run((self._key, size), partial(self._forward, memory, arrays, size))
        return self._reader(step)

    def _forward(self, memory: Tensor, arrays: batches.Arrays, decodes: int) -> None:
        inputs = batches.unpacked(memory, arrays)
        if decodes:
            torch.index_select(
                self._sampler.tokens, 0, inputs["rows"][:decodes], out=inputs["tokens"][:decodes]
            )
        self._sampler(self._decoder(self._cache, batches.batch_of(inputs, arrays)), inputs)

    def _reader(self, step: Step) -> Callable[[], None]:
        # By the time that this is read, a request may have left its row to another.
        rows = [(request, request.row) for request in step.sampled]
        copies = [_to_host(one) for one in (self._sampler.tokens, self._sampler.logprobs) if one is not None]
        done = torch.cuda.current_stream().record_event() if self._is_cuda else None

        def read() -> None:
            if done is not None:
                done.synchronize()
            tokens, *logprobs = [copy.tolist() for copy in copies]
            for request, row in rows:
                if not request.has_stopped:  # Else it ran one step too many.
                    request.tokens.append(tokens[row])
                    request.logprobs += [values[row] for values in logprobs]
                    request.has_stopped = tokens[row] in request.settings.stop_tokens

        return read

    def _tables(self) -> dict[str, PositionTables]:
        length = self._layout.width * self._layout.page_size
        positions = torch.arange(
            min(length, self._decoder.max_length or length), device=self._workspace.device
        )

        def kept(name: Hashable, table: Tensor | None) -> Tensor | None:
            return (
                None if table is None else self._workspace.buffer(name, table.shape, table.dtype).copy_(table)
            )

        return {
            kind: PositionTables(*[kept((kind, at), table) for at, table in enumerate(tables)])
            for kind, tables in self._decoder.tables(positions).items()
        }

    @cached_property
    def _step_memory(self) -> Tensor:
        size = batches.most_decode_bytes(self._layout)
        return self._workspace.buffer("step", (size,), torch.uint8)

    @cached_property
    def _key(self) -> _Key:
        used = (
            self._decoder,
            self._cache,
            self._sampler,
            self._layout,
            self._step_memory,
            is_batch_invariant(),
        )
        return _Key(signature(used, _placement))


def _to_host(tensor: Tensor) -> Tensor:
    if tensor.is_meta:  # A dry run.
        return torch.zeros_like(tensor, device="cpu")
    return tensor.to("cpu", non_blocking=True, copy=True)
