"""What the fused GEMV is compiled for, its launch arguments, and its shared memory."""

from dataclasses import dataclass
from typing import NamedTuple

from tileops.gemm.kernels.call_spec import FusedGemvVariant
from tileops.tiles import ceil_div, round_up
from tileops.tiles.arguments import Float32, Int32, Pointer
from tileops.tiles.language import vectors_at
from tileops.tiles.warp import WARP_SIZE

VECTOR = 8
"""The 16-bit values of one load."""
TILE_ROWS = 16
"""The weight rows of one MMA."""
ROW_BYTES = 128
"""What a warp takes of each row in a K step, unless the weight is int4."""
MAX_TILES = 16
"""The most tiles that a CTA takes."""


@dataclass(frozen=True)
class FusedGemvConfig:
    """Each of a CTA's ``warps``, at least 8, has a pipeline of ``stages``.

    Attributes:
        prefetched: The K steps that it prefetches into L2 before the previous kernel has ended.
        early: The stages that it fills before it prepares the input.
    """

    warps: int
    stages: int
    prefetched: int
    early: int


class WeightArgs(NamedTuple):
    values: Pointer
    scales: Pointer
    bias: Pointer
    tiles: Int32


class Arguments(NamedTuple):
    """``y_tiles`` counts the tiles of the output, of which each takes two of the weights under a gate."""

    x: Pointer
    x_residual: Pointer
    norm_weight: Pointer
    residual: Pointer
    y: Pointer
    summed: Pointer
    first: WeightArgs
    second: WeightArgs
    third: WeightArgs
    y_tiles: Int32
    ctas: Int32
    eps: Float32

    def with_tensors(self, dtype: str) -> "Arguments":
        """In a program, return these with a tensor in place of each pointer."""

        def as_bytes(weight: WeightArgs) -> WeightArgs:
            values, scales, bias = (vectors_at(pointer, 1, "uint8") for pointer in weight[:3])
            return WeightArgs(values, scales, bias, weight.tiles)

        return self._replace(
            x=vectors_at(self.x, VECTOR, dtype),
            x_residual=vectors_at(self.x_residual, VECTOR, dtype),
            norm_weight=vectors_at(self.norm_weight, VECTOR, dtype),
            summed=vectors_at(self.summed, VECTOR, dtype),
            residual=vectors_at(self.residual, 1, dtype),
            y=vectors_at(self.y, 1, dtype),
            first=as_bytes(self.first),
            second=as_bytes(self.second),
            third=as_bytes(self.third),
        )


@dataclass(frozen=True)
class Layout:
    """The sizes of a K step, and where things lie in shared memory, in 4-byte words."""

    variant: FusedGemvVariant
    config: FusedGemvConfig

    @property
    def threads(self) -> int:
        return self.config.warps * WARP_SIZE

    @property
    def block_k(self) -> int:
        """The inputs that a warp takes in one K step."""
        return ROW_BYTES // 2 if self.variant.format == "half" else ROW_BYTES

    @property
    def k_blocks(self) -> int:
        return self.variant.k // self.block_k

    @property
    def k_steps(self) -> int:
        """The steps in which the warps together cover K."""
        return ceil_div(self.k_blocks, self.config.warps)

    @property
    def groups(self) -> int:
        """The int4 groups of one K step."""
        return max(self.block_k // self.variant.group_size, 1)

    @property
    def weight_words(self) -> int:
        return TILE_ROWS * ROW_BYTES // (8 if self.variant.format == "int4" else 4)

    @property
    def stage_words(self) -> int:
        """One warp's stage: its weights, and then any int4 factors."""
        return self.weight_words + (self.groups * TILE_ROWS if self.variant.format == "int4" else 0)

    @property
    def block_scales(self) -> int:
        """The room for one row of scales by blocks."""
        return round_up(self.k_blocks, TILE_ROWS) if self.variant.format == "block" else 0

    @property
    def x_start(self) -> int:
        return self.config.stages * self.config.warps * self.stage_words

    @property
    def x_scales_start(self) -> int:
        return self.x_start + self.variant.k // 2

    @property
    def weight_scales_start(self) -> int:
        return self.x_scales_start + self.block_scales

    @property
    def statistics_start(self) -> int:
        """Each warp's sum of squares, and then each warp's largest value."""
        return self.weight_scales_start + MAX_TILES * self.block_scales

    @property
    def partials_start(self) -> int:
        """Each warp's partial sums of each tile."""
        return self.statistics_start + 2 * self.config.warps

    @property
    def words(self) -> int:
        return self.partials_start + MAX_TILES * self.config.warps * TILE_ROWS
