"""Each sequence's pages in the KV cache, and the prefill and decode batches."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tileops.tiles import ceil_div
from tileops.transformers.decoder import Batch

PAGE_SIZE = 128
PREFILL_CHUNK = 8192
"""The most tokens in one batch of a chunked prefill."""
_GRANULARITY = 64
_FINE_GRANULARITY = 16
_MIN_TABLE_WIDTH = 32  # With a narrower block table, attention would select another program.


def padded_size(count: int) -> int:
    """Return the padded token count of a prefill batch. Few occur, so all can be compiled ahead of time."""
    granularity = _FINE_GRANULARITY if count <= _GRANULARITY else _GRANULARITY
    return ceil_div(count, granularity) * granularity


def padded_sizes_in_bucket(count: int) -> list[int]:
    """Return each `padded_size` in the bucket of ``count``: up to 64, or between two powers of two."""
    upper = max(1 << (count - 1).bit_length(), _GRANULARITY)
    lower = upper // 2 if upper > _GRANULARITY else 0
    return sorted({padded_size(size) for size in range(upper, lower, -_FINE_GRANULARITY)})


class PageLayout:
    """Each prompt has consecutive pages, with room for all of its new tokens."""

    def __init__(self, prompts: Sequence[Sequence[int]], new_tokens: int, device: torch.device) -> None:
        self.prompts = prompts
        self.device = device
        self.longest = max(map(len, prompts)) + new_tokens
        *first_pages, self.pages = accumulate(
            (ceil_div(len(p) + new_tokens, PAGE_SIZE) for p in prompts), initial=0
        )
        self._first_slots = [first * PAGE_SIZE for first in first_pages]
        columns = np.arange(max(ceil_div(self.longest, PAGE_SIZE), _MIN_TABLE_WIDTH))
        self._block_table = np.array(first_pages)[:, None] + columns

    def chunks(self) -> Iterator[list[tuple[int, range]]]:
        """Yield the parts of each prefill batch: a sequence's index, and its positions."""
        parts, budget = [], PREFILL_CHUNK
        for sequence, prompt in enumerate(self.prompts):
            done = 0
            while done < len(prompt):
                taken = min(len(prompt) - done, budget)
                parts.append((sequence, range(done, done + taken)))
                done, budget = done + taken, budget - taken
                if not budget:
                    yield parts
                    parts, budget = [], PREFILL_CHUNK
        if parts:
            yield parts

    def prefill(self, parts: Sequence[tuple[int, range]]) -> tuple[Batch, Tensor]:
        """Return the batch, and the last tokens of the prompts that end in it. The padding has no keys."""
        ends = list(accumulate(len(span) for _, span in parts))
        padding = padded_size(ends[-1]) - ends[-1]
        last_tokens = [
            end - 1
            for end, (sequence, span) in zip(ends, parts, strict=True)
            if span.stop == len(self.prompts[sequence])
        ]
        tokens = [self.prompts[sequence][span.start : span.stop] for sequence, span in parts]
        positions = [np.arange(span.start, span.stop) for _, span in parts]
        slots = [
            self._first_slots[sequence] + own for (sequence, _), own in zip(parts, positions, strict=True)
        ]
        batch = Batch(
            self._to_device(np.concatenate([*tokens, np.full(padding, 0)])),
            self._to_device(np.concatenate([*positions, np.full(padding, 0)])),
            self._to_device(np.concatenate([*slots, np.full(padding, -1)])),
            self._to_device(self._block_table[[sequence for sequence, _ in parts] + [0]]),
            self._to_device([span.stop for _, span in parts] + [0]),
            self._to_device([0, *ends, ends[-1] + padding]),
        )
        return batch, self._to_device(last_tokens)

    def decode(self, tokens: Tensor) -> tuple[Batch, Tensor]:
        """Return the batch of each sequence's first new token, and the counters to increment for the next."""
        lengths = [len(prompt) for prompt in self.prompts]
        count = len(self.prompts)
        rows = (
            lengths,
            [sum(pair) for pair in zip(self._first_slots, lengths, strict=True)],
            [n + 1 for n in lengths],
        )
        counters = self._to_device([row + [0] * (-count % 4) for row in rows])  # Each row starts on 16 bytes.
        positions, slots, kv_lens = counters[:, :count]
        return Batch(
            tokens,
            positions,
            slots,
            self._to_device(self._block_table),
            kv_lens,
            self._to_device(list(range(count + 1))),
        ), counters

    def _to_device(self, values: object) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32)).to(self.device, non_blocking=True)
