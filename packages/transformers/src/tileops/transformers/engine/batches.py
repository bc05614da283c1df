"""A step as the arrays that the decoder and the sampler read, in one copy to the device."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tileops.core.buckets import token_bucket
from tileops.tiles import ceil_div
from tileops.transformers.decoder import Batch, Sequences
from tileops.transformers.engine.scheduler import PREFILL_CHUNK, Request, Step

_GRANULARITY = 64
_FINE_GRANULARITY = 16
_ALIGNMENT = 16
_MIN_TABLE_WIDTH = 32  # With a narrower block table, attention would select another program.
_DTYPES = {"int32": torch.int32, "int64": torch.int64, "float32": torch.float32, "bool": torch.bool}

Arrays = dict[str, Any]


def padded_size(count: int) -> int:
    """Return the padded token count of a prefill batch. Few occur, so all can be compiled ahead of time."""
    if count > PREFILL_CHUNK:  # Only keys are so many.
        return 1 << (count - 1).bit_length()
    granularity = _FINE_GRANULARITY if count <= _GRANULARITY else _GRANULARITY
    return ceil_div(count, granularity) * granularity


def padded_sizes_in_bucket(count: int) -> list[int]:
    """Return each `padded_size` in the bucket of ``count``: up to 64, or between two powers of two."""
    upper = max(1 << (count - 1).bit_length(), _GRANULARITY)
    lower = upper // 2 if upper > _GRANULARITY else 0
    return sorted({padded_size(size) for size in range(upper, lower, -_FINE_GRANULARITY)})


def padded_rows(count: int) -> int:
    """Return how many rows are sampled for so many requests. Each such number has a graph."""
    return token_bucket(max(count, 1))


def table_width(longest: int, page_size: int) -> int:
    return max(1 << (ceil_div(longest, page_size) - 1).bit_length(), _MIN_TABLE_WIDTH)


class Layout(NamedTuple):
    """What all steps of a call have in common.

    Attributes:
        width: That of the block table.
        spare_row: The row of the state that padding reads and writes.
        chunk: No sequence of a batch has queries on both sides of a multiple of this.
    """

    page_size: int
    width: int
    spare_row: int
    chunk: int | None = None

    def arrays(self, step: Step) -> Arrays:
        """Return a step's arrays by name. A decode row's token is still on the device, and is 0 here."""
        return self._for_decoder(step) | self._for_sampler(step.sampled)

    def _for_decoder(self, step: Step) -> Arrays:
        spans = [(request, range(request.cached - 1, request.cached)) for request in step.decodes]
        spans += [(request, part) for request, span in step.prefills for part in self._within_chunks(span)]
        counts = [len(span) for _, span in spans]
        kv_lens = [span.stop for _, span in spans]
        total = sum(counts)
        # The padding of a prefill is one more sequence, and that of a decode step one a token.
        padding = [padded_size(total) - total] if step.prefills else [1] * (padded_rows(total) - total)
        block_table = np.zeros((len(spans) + len(padding), self.width), np.int32)
        for at, (request, _) in enumerate(spans):
            block_table[at, : len(request.pages)] = request.pages
        cu_seqlens_q = np.cumsum([0, *counts, *padding], dtype=np.int32)
        sequence = np.repeat(np.arange(len(spans)), counts)
        positions = np.arange(total) + (np.array(kv_lens) - cu_seqlens_q[1 : len(spans) + 1])[sequence]
        page, offset = np.divmod(positions, self.page_size)
        size = total + sum(padding)
        arrays = {
            "tokens": np.zeros(size, np.int64),
            "positions": _padded(positions, size, 0, np.int32),
            "slots": _padded(block_table[sequence, page] * self.page_size + offset, size, -1, np.int32),
            "block_table": block_table,
            "kv_lens": _padded(kv_lens, len(block_table), 0, np.int32),
            "cu_seqlens_q": cu_seqlens_q,
            "state_slots": _padded(
                [request.row for request, _ in spans],
                len(block_table),
                self.spare_row if step.prefills else -1,
                np.int32,
            ),
        }
        if step.prefills:
            known = [[*one.prompt, *one.tokens][span.start : span.stop] for one, span in step.prefills]
            arrays["tokens"][len(step.decodes) : total] = np.concatenate(known)
            ends = {request: end for (request, _), end in zip(spans, cu_seqlens_q[1:], strict=False)}
            last_tokens = [ends[request] - 1 for request in step.sampled]
            arrays["last_tokens"] = _padded(last_tokens, padded_rows(len(last_tokens)), 0, np.int32)
            arrays["is_continued"] = np.array([*(span.start > 0 for _, span in spans), False])
            arrays["cu_seqlens_k"] = np.cumsum([0, *kv_lens, 0], dtype=np.int32)
        return arrays

    def _for_sampler(self, requests: Sequence[Request]) -> Arrays:
        size = padded_rows(len(requests))
        settings = [request.settings for request in requests]
        arrays = {
            "rows": _padded([request.row for request in requests], size, self.spare_row, np.int64),
            "seeds": _padded([request.seed + request.sampled - 1 for request in requests], size, 0, np.int64),
            "top_k": _padded([min(one.top_k, 2**31 - 1) for one in settings], size, 0, np.int32),
        }
        for name, neutral in _FLOAT_SETTINGS.items():
            arrays[name] = _padded([getattr(one, name) for one in settings], size, neutral, np.float32)
        return arrays

    def _within_chunks(self, span: range) -> list[range]:
        chunk = self.chunk
        cuts = range((span.start // chunk + 1) * chunk, span.stop, chunk) if chunk else ()
        return [range(*ends) for ends in pairwise([span.start, *cuts, span.stop])]


_FLOAT_SETTINGS = {
    "temperature": 0,
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


def _padded(values: Any, size: int, fill: int, dtype: Any) -> Any:
    array = np.full(size, fill, dtype)
    array[: len(values)] = values
    return array


def _offsets(arrays: Arrays) -> list[int]:
    return [
        *accumulate((ceil_div(one.nbytes, _ALIGNMENT) * _ALIGNMENT for one in arrays.values()), initial=0)
    ]


def packed(arrays: Arrays, *, pinned: bool) -> Tensor:
    """Return the arrays as bytes on the host, each on a 16-byte boundary."""
    *starts, size = _offsets(arrays)
    memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    view = memory.numpy()
    for start, array in zip(starts, arrays.values(), strict=True):
        view[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    return memory


def unpacked(memory: Tensor, arrays: Arrays) -> dict[str, Tensor]:
    """Return views of a copy of what `packed` gave."""
    return {
        name: memory[start : start + array.nbytes].view(_DTYPES[array.dtype.name]).view(array.shape)
        for start, (name, array) in zip(_offsets(arrays), arrays.items(), strict=False)
    }


def batch_of(tensors: dict[str, Tensor], arrays: Arrays) -> Batch:
    return Batch(
        tensors["tokens"],
        tensors["positions"],
        tensors["slots"],
        Sequences(tensors["block_table"], tensors["kv_lens"], tensors["cu_seqlens_q"]),
        tensors.get("last_tokens"),
        tensors.get("cu_seqlens_k"),
        padded_size(int(arrays["cu_seqlens_k"][-1])) if "cu_seqlens_k" in arrays else 0,
        tensors["state_slots"],
        tensors.get("is_continued"),
        int(arrays["kv_lens"].max()) if "cu_seqlens_k" in arrays else 0,
    )


def most_decode_bytes(layout: Layout) -> int:
    """Return room for any decode step: its block table, and under 32 other words for each row."""
    return 4 * (layout.width + 32) * max(padded_rows(layout.spare_row), _ALIGNMENT)
