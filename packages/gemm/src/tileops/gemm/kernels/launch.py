"""The host side that all schedules share: from a call to a program, and from tensors to its arguments."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar

import torch

from tileops.core import Kernel, Program
from tileops.gemm.kernels.call_spec import GemmCall, JointGemmFwdInterface
from tileops.gemm.kernels.operands import Variant
from tileops.gemm.kernels.tiling import Sizes
from tileops.tiles.host import dtype_name


class GemmKernel(Kernel, JointGemmFwdInterface):
    """A schedule at one variant and config. No size is compiled in.

    Attributes:
        joins: Whether it takes further matrices in the same launch, and not one after another.
    """

    replayable = True
    joins: ClassVar[bool] = False

    def __init__(self, variant: Variant, config: Any, sm_count: int) -> None:
        self.init_config(config)
        self.kernel = self.program(variant, config)
        self.trans_a, self.trans_b, self._sm_count = variant.trans_a, variant.trans_b, sm_count
        self._weights = 1 + variant.epilogue.gated
        self._width = lru_cache(4096)(lambda *sizes: self.width_for(Sizes(sm_count, *sizes)))

    @staticmethod
    @abstractmethod
    def program(variant: Variant, config: Any) -> Program:
        """Return the schedule's program."""

    @classmethod
    @abstractmethod
    def config_for(cls, call: GemmCall) -> Any:
        """Return the config that serves ``call`` until it is tuned."""

    @classmethod
    def entry_for(cls, call: GemmCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        variant = Variant(
            dtype=dtype_name(call.dtype),
            trans_a=call.trans_a,
            trans_b=call.trans_b,
            epilogue=call.epilogue,
            load_width=call.alignment,
            store_width=1 if any(n % 8 for n in (call.n, *call.further)) else 8,
            joint=cls.joins and bool(call.further),
        )
        config = config or cls.config_for(call)
        return (variant, config), partial(cls, variant, config, call.sm_count)

    def width_for(self, sizes: Sizes) -> int:
        """Return the width of a tile, if the schedule takes it at run time."""
        return 0

    def forward(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None = None,
        extra: torch.Tensor | None = None,
        further: Sequence[tuple[torch.Tensor, torch.Tensor | None]] = (),
    ) -> Any:
        if further and not self.joins:
            return tuple(self.forward(a, *pair) for pair in ((b, bias), *further))
        *batch, a_rows, a_columns = a.shape
        *_, b_rows, b_columns = b.shape
        m, k = (a_columns, a_rows) if self.trans_a else (a_rows, a_columns)
        n = b_rows if self.trans_b else b_columns
        d = a.new_empty(*batch, m, n)
        a_strides, b_strides = a.stride(), b.stride()
        count = batch[0] if batch else 1
        results, more, columns = [d], [], n * self._weights
        for matrix, its_bias in further:
            results.append(a.new_empty(m, len(matrix)))
            more += [matrix, results[-1], its_bias, len(matrix)]
            columns += len(matrix)
            if len(matrix) > 1:  # All have one stride, which a first one of a single row would not show.
                b_rows, b_strides = len(matrix), matrix.stride()
        # The stride of an axis of one element may be anything.
        self.kernel.on(a)(
            *(a, b, d, bias, extra),
            *(count, m, n, k),
            *(a_strides[0] if count > 1 else 0, a_strides[-2] if a_rows > 1 else a_columns),
            *(b_strides[0] if count > 1 else 0, b_strides[-2] if b_rows > 1 else b_columns),
            *(self._sm_count, self._width(count, m, columns, k)),
            *more,
        )
        return tuple(results) if further else d


def vector_refusal(call: GemmCall) -> str | None:
    """Return why the operands cannot be read 16 bytes at a time, if they cannot."""
    if call.k == 0:
        return "needs K of at least 1"
    if call.alignment < 8:
        return f"needs the operands' rows to be multiples of 8 long, and they share only {call.alignment}"
    return None
