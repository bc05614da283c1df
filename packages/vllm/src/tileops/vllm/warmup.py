"""Compiling at start-up, by dry runs on meta tensors, each kernel that a later step can launch."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tileops.core import token_bucket
from tileops.core.program import building_together
from tileops.transformers.engine.runner import signature
from tileops.vllm import support

Tree = TypeVar("Tree")
Call = tuple[Any, ...]
"""A function, and its arguments after the first: nested tuples of tensors and numbers."""


def counts_up_to(most: int) -> list[int]:
    """Return the least and the greatest count of each token bucket. A bucket shares a choice of kernel."""
    counts = []
    least = 1
    while least <= most:
        greatest = min(token_bucket(least), most)
        counts += [least, greatest]
        least = greatest + 1
    return sorted(set(counts))


def most_tokens(config: Any) -> int:
    """Return the most rows of a layer's input. Under data parallelism, some see the tokens of all ranks."""
    return int(config.scheduler_config.max_num_batched_tokens * config.parallel_config.data_parallel_size)


def on_meta(tree: Tree) -> Tree:
    """Return nested tuples with a meta tensor, of the same strides, in the place of each tensor."""

    def stand_in(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    result: Tree = tree_map_only(Tensor, stand_in, tree)
    return result


def blank(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def blank_sequences(batch: int, table_width: int) -> list[Tensor]:
    """Return a block table, the lengths of its sequences, and the offsets of their queries."""
    return [blank(torch.int32, *shape) for shape in [(batch, table_width), (batch,), (batch + 1,)]]


def compile_for(config: Any, calls: Iterable[Call]) -> None:
    """Compile, side by side, all that ``function(config, *arguments)`` launches. Like calls run once."""
    facts = support.gpu()
    assert facts is not None
    distinct: dict[tuple[Callable[..., None], Hashable], Call] = {
        (call[0], signature(call[1:], _layout)): call[1:] for call in calls
    }
    with torch.no_grad(), building_together(facts):
        for (function, _), arguments in distinct.items():
            function(config, *on_meta(arguments))


class ForCache:
    """Compiles what depends on the cache, at the first step that has one. That is of vLLM's own warm-up.

    Args:
        calls_of: Given one of the layers and the width of the block table, returns its dry runs.
    """

    def __init__(self, config: Any, names: list[str], calls_of: Callable[[Any, int], Iterable[Call]]) -> None:
        self._config = config
        self._names = names
        self._calls_of = calls_of
        self._widths: set[int] = set()

    def __call__(self, block_table: Tensor) -> None:
        if (width := block_table.shape[1]) in self._widths:
            return
        layers = [self._config.compilation_config.static_forward_context[name] for name in self._names]
        if all(layer.kv_cache.numel() for layer in layers):
            self._widths.add(width)
            compile_for(self._config, [call for layer in layers for call in self._calls_of(layer, width)])


def _layout(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype
