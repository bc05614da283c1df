"""What the two prefill schedules share on the host."""

from abc import abstractmethod
from typing import Any, NamedTuple

from torch import Tensor

from tileops.attention.kernels.call_spec import (
    AttentionCall,
    AttentionFwdInterface,
    Inputs,
    max_decode_queries,
)
from tileops.attention.kernels.common.arguments import ForwardArguments, forward_arguments
from tileops.attention.kernels.common.scheduler import SchedulerArguments, scheduler_arguments
from tileops.attention.kernels.common.variant import AttentionKernel, AttentionVariant
from tileops.attention.kernels.decode.launcher import SplitLauncher, split_config
from tileops.attention.kernels.decode.split_kv import SplitConfig
from tileops.attention.kernels.forward.key_splits import (
    MergeSplitsArguments,
    count_splits,
    estimate_work,
    merge_splits,
    new_parts,
)
from tileops.core import Program
from tileops.tiles import ceil_div
from tileops.tiles.arguments import flatten

# The decode kernel's two launches take 3 to 11 us even with nothing to do: more than a small batch saves.
_MAX_KEYS_WITHOUT_DECODE = 2048
_TILE_OVERHEAD_KEYS = 256


class PrefillArguments(NamedTuple):
    forward: ForwardArguments
    scheduler: SchedulerArguments


class PrefillKernel(AttentionKernel, AttentionFwdInterface):
    """A schedule that takes a tile of queries over all their keys. Its config has ``tile_rows``.

    A paged batch may mix prefill with decode. The decode kernel is launched first, for its short sequences,
    unless the batch is small. Where the tiles would leave half of the SMs idle, `key_splits` shares out the
    keys of each.
    """

    ctas_per_sm = 1

    def __init__(
        self, variant: AttentionVariant, config: Any, sm_count: int, decode_config: SplitConfig | None
    ) -> None:
        super().__init__(variant, config, sm_count)
        # In a paged batch the padding is left to the decode kernel.
        own = variant._replace(padded=variant.layout == "packed")
        self.kernel = self.program(own, config)
        self.split = self.program(own._replace(padded=False, split_keys=True, sinks_dtype=None), config)
        self.merge = merge_splits(
            own._replace(mask_dtype=None, mask_pairs=False, softcap=False, fp8_cache=False)
        )
        self.decode = None if decode_config is None else SplitLauncher(variant, decode_config, sm_count)

    @classmethod
    def decode_config_for(cls, call: AttentionCall) -> SplitConfig | None:
        return split_config(call, 16 if call.group <= 16 else 32) if call.layout == "paged" else None

    @staticmethod
    @abstractmethod
    def program(variant: AttentionVariant, config: Any) -> Program:
        """Return the schedule's program."""

    @abstractmethod
    def arguments(self, forward: ForwardArguments, scheduler: SchedulerArguments) -> tuple[Any, ...]:
        """Return that program's launch arguments."""

    def heads_in_tile(self, heads: int, group: int) -> int:
        """Return how many query heads of one KV head share the rows of a tile."""
        return 1

    def _is_small(self, inputs: Inputs, pack: int) -> bool:
        """Return whether tiles for all sequences, short ones too, leave each SM only a few keys to read."""
        tile_rows = self.config.tile_rows
        tiles, keys = estimate_work(inputs, tile_rows, 0, pack)
        tile_keys = max(keys // count_splits(inputs, tile_rows, self.sm_count, 0, pack), _TILE_OVERHEAD_KEYS)
        rereads = inputs.q.shape[-2] // (inputs.k.shape[-2] * pack)  # Decode reads a KV head's keys once.
        return 0 < ceil_div(tiles, self.sm_count) * tile_keys * rereads <= _MAX_KEYS_WITHOUT_DECODE

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        forward = forward_arguments(inputs)
        q = inputs.q
        tokens, heads, _ = q.shape[-3:]
        tile_rows = self.config.tile_rows
        pack = self.heads_in_tile(heads, forward.inputs.group)
        decode_queries = 0
        if self.decode is not None:
            decode_queries = max_decode_queries(tokens, forward.inputs.batch, heads, forward.inputs.group)
            # The host knows the length of a lone sequence, unless that may have padding.
            may_have_decode = forward.inputs.batch > 1 or tokens <= decode_queries
            if self.variant.padded or (may_have_decode and not self._is_small(inputs, pack)):
                self.decode.launch(q, forward, decode_queries)
            else:
                self.decode.load(q)
                decode_queries = 0
            if 2 * heads <= pack * self.sm_count:  # A server must not compile at its first prefix-cache hit.
                for program in (self.kernel, self.split, self.merge):
                    program.on(q)
        splits = count_splits(inputs, tile_rows, self.sm_count, decode_queries, pack)
        if splits == 1:
            max_ctas = self.sm_count * self.ctas_per_sm
            scheduler = scheduler_arguments(inputs, q, tile_rows, max_ctas, decode_queries, pack)
            self.kernel.on(q)(*flatten(self.arguments(forward, scheduler)))
        else:
            parts, normalizers = new_parts(forward.out, splits)
            scheduler = SchedulerArguments(self.sm_count, paired=0, skip_up_to=decode_queries)
            arguments = self.arguments(forward._replace(out=parts, lse=normalizers), scheduler)
            self.split.on(q)(*flatten(arguments), splits)
            rows = forward.lse.numel()
            self.merge.on(q)(
                *flatten(MergeSplitsArguments(forward, parts, normalizers, splits, rows, decode_queries))
            )
        return forward.out, forward.lse
