"""The host code that the dense kernels share: from a call to a program, and from tensors to its arguments."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from tileops.core import Kernel, Program, is_batch_invariant, per_bucket
from tileops.gemm.kernels.call_spec import GemmCall, ScaledGemmFwdInterface
from tileops.gemm.kernels.common.cost_model import Sizes, row_cost
from tileops.gemm.kernels.dense.arguments import Columns, GemmLaunch, GemmVariant, Strides
from tileops.tiles.arguments import flatten
from tileops.tiles.host import dtype_name

MAX_SCRATCH_BYTES = 256 * 2**20
"""The most that a kernel's copies of its operands may take."""


class GemmKernel(Kernel, ScaledGemmFwdInterface):
    """A schedule at one variant and config. No size is compiled in.

    Attributes:
        supports_joint: Whether it runs the ``further`` GEMMs in the same launch, and not one after another.
    """

    replayable = True
    by_bucket = True
    supports_joint: ClassVar[bool] = False

    def __init__(self, variant: GemmVariant, config: Any, sm_count: int) -> None:
        self.init_config(config)
        self.kernel = self.program(variant, config)
        self.variant = variant
        self._sm_count = sm_count

    @staticmethod
    @abstractmethod
    def program(variant: GemmVariant, config: Any) -> Program:
        """Return the schedule's program."""

    @classmethod
    @abstractmethod
    def config_for(cls, call: GemmCall) -> Any:
        """Return the config that serves ``call`` until it is tuned."""

    @classmethod
    def variant_for(cls, call: GemmCall) -> GemmVariant:
        return GemmVariant(
            dtype=dtype_name(call.dtype),
            trans_a=call.trans_a,
            trans_b=call.trans_b,
            epilogue=call.epilogue,
            load_alignment=call.alignment,
            store_alignment=1 if any(n % 8 for n in (call.n, *call.further)) else 8,
            joint=cls.supports_joint and bool(call.further),
            scale=call.scale,
        )

    def dynamic_block(self, sizes: Sizes) -> int:
        """Return the side of a tile that the schedule takes at run time, if there is one."""
        return 0

    def forward(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        bias: torch.Tensor | None = None,
        extra: torch.Tensor | None = None,
        further: Sequence[tuple[torch.Tensor, torch.Tensor | None]] = (),
    ) -> Any:
        if further and not self.supports_joint:
            return tuple(self.forward(a, *pair) for pair in ((b, bias), *further))
        d = self.new_result(a, b)
        others = [
            Columns(weight, a.new_empty(a.shape[0], len(weight)), its_bias, len(weight))
            for weight, its_bias in further
        ]
        self.run(a, b, d, bias, extra, others)
        return (d, *(other.d for other in others)) if further else d

    def new_result(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Allocate the result of two operands."""
        m = a.shape[-1 if self.variant.trans_a else -2]
        n = b.shape[-2 if self.variant.trans_b else -1]
        return a.new_empty(*a.shape[:-2], m, n)

    def run(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        d: torch.Tensor,
        bias: torch.Tensor | None,
        extra: torch.Tensor | None,
        further: Sequence[Columns] = (),
    ) -> None:
        """`forward`, into the result ``d``."""
        variant = self.variant
        *batch_shape, m, n = d.shape
        batch = batch_shape[0] if batch_shape else 1
        k = a.shape[-2 if variant.trans_a else -1]
        total_n = (2 * n if variant.epilogue.gated else n) + sum(other.n for other in further)
        # All weights have one row stride, which one of a single row would not show.
        weight = next((other.b for other in further if other.n > 1), b)
        a_strides, b_strides = operand_strides(a, batch), operand_strides(weight, batch)
        costs = row_cost(a_strides.row), row_cost(b_strides.row)
        if variant.trans_a:
            block = _block_by_k(k, self, batch, m, total_n, costs)
        else:
            block = _block_by_m(m, self, batch, total_n, k, costs)
        launch = GemmLaunch(
            a=a,
            extra=extra,
            columns=Columns(b, d, bias, n),
            batch=batch,
            m=m,
            k=k,
            a_strides=a_strides,
            b_strides=b_strides,
            d_strides=Strides(d.stride(0), d.stride(-2)) if variant.strided_result else Strides(0, 0),
            sm_count=self._sm_count,
            dynamic_block=block,
        )
        self.launch(launch, further)

    def sizes_of(self, launch: GemmLaunch) -> Sizes:
        """Return the sizes of a launch that has one weight."""
        return Sizes(self._sm_count, launch.batch, launch.m, launch.columns.n, launch.k)

    def launch(self, launch: GemmLaunch, further: Sequence[Columns]) -> None:
        """Launch the schedule's program."""
        self.kernel.on(launch.a)(*flatten((launch, *further)))


def operand_strides(operand: torch.Tensor, batch: int) -> Strides:
    """Return an operand's strides. Torch's may be anything on an axis of one element."""
    *_, rows, columns = operand.shape
    return Strides(operand.stride(0) if batch > 1 else 0, operand.stride(-2) if rows > 1 else columns)


@per_bucket
def _block_by_m(m: int, kernel: GemmKernel, batch: int, n: int, k: int, costs: tuple[float, float]) -> int:
    return kernel.dynamic_block(Sizes(kernel._sm_count, batch, m, n, k, *costs))


@per_bucket
def _block_by_k(k: int, kernel: GemmKernel, batch: int, m: int, n: int, costs: tuple[float, float]) -> int:
    return kernel.dynamic_block(Sizes(kernel._sm_count, batch, m, n, k, *costs))


def dtype_refusal(call: GemmCall) -> str | None:
    """Return why a kernel for 16-bit operands does not take the call, if it does not."""
    return "takes float16 and bfloat16, got float32" if call.dtype == torch.float32 else None


def invariance_refusal() -> str | None:
    """The refusal of a kernel that serves only some token counts, and sums in a way of its own."""
    return "is not batch-invariant" if is_batch_invariant() else None


def alignment_refusal(call: GemmCall) -> str | None:
    """Return why the operands cannot be read eight 16-bit elements at a time, if they cannot."""
    if reason := dtype_refusal(call):
        return reason
    if call.k == 0:
        return "needs K of at least 1"
    if call.alignment < 8:
        return f"needs the operands' rows to be multiples of 8 long, and they share only {call.alignment}"
    return None
