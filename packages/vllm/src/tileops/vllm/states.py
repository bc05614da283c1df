"""The backend of the recurrent layers: which sequences of a step decode, and where their states are.

vLLM's padding names block 0, which attention reads too, so no state may be written there. The ops take a slot
of -1 for padding. So they get each pool from its second block on, and a slot is a block less one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

MOST_PREFILLS = 64  # A prefill copies its state out of the pool and back. This bounds those copies' memory.


class Prefills(NamedTuple):
    """Neighbouring sequences that run in one call, from the step's token ``start`` to ``stop``.

    Attributes:
        is_new, is_padding: Masks of their states, of four axes.
    """

    start: int
    stop: int
    cu_seqlens: Tensor
    blocks: Tensor
    slots: Tensor
    is_continued: Tensor
    is_new: Tensor
    is_padding: Tensor

    @staticmethod
    def of(start: int, stop: int, offsets: Tensor, seq_lens: Tensor, blocks: Tensor) -> "Prefills":
        is_continued = seq_lens > offsets.diff()
        blocks = blocks.long()
        masks = (mask.view(-1, 1, 1, 1) for mask in (~is_continued, blocks == 0))
        return Prefills(start, stop, offsets - start, blocks, blocks - 1, is_continued, *masks)


class Step(NamedTuple):
    """Its first tokens each decode a sequence. Their slots are in a persistent buffer, for CUDA graphs."""

    decode_slots: Tensor
    prefills: tuple[Prefills, ...]


class TileopsStateBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    reorder_batch_threshold = 1

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._slots = torch.empty(vllm_config.scheduler_config.max_num_seqs, dtype=torch.int32, device=device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        common = common_attn_metadata
        count = common.num_reqs
        seq_lens = common.seq_lens[:count]
        caches_prefixes = self.vllm_config.cache_config.enable_prefix_caching
        table = common.block_table_tensor[:count]
        blocks = mamba_get_block_table_tensor(table, seq_lens, self.kv_cache_spec, caches_prefixes, 0)[:, 0]
        decodes = _count_decodes(common)
        prefills = []
        for first in range(decodes, count, MOST_PREFILLS):
            last = min(first + MOST_PREFILLS, count)
            start, stop = (int(common.query_start_loc_cpu[at]) for at in (first, last))
            offsets = common.query_start_loc[first : last + 1]
            prefills.append(Prefills.of(start, stop, offsets, seq_lens[first:last], blocks[first:last]))
        return Step(torch.sub(blocks[:decodes], 1, out=self._slots[:decodes]), tuple(prefills))


class TileopsStateBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "TILEOPS_STATES"

    @staticmethod
    def get_builder_cls() -> type[TileopsStateBuilder]:
        return TileopsStateBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


def _count_decodes(common: Any) -> int:
    """Count the sequences before the first prefill. A prompt of one token is one, as its block is stale."""
    count: int = common.num_reqs
    queries = common.query_start_loc_cpu[: count + 1].diff()
    is_first = common.is_prefilling[:count] & (common.seq_lens_cpu_upper_bound[:count] == queries)
    is_prefill: list[bool] = ((queries > 1) | is_first).tolist()
    return is_prefill.index(True) if any(is_prefill) else count
