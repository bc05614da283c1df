"""The mainloop of a Hopper GEMM: one producer thread issues TMA loads, and consumer warpgroups run WGMMA.

Each stage of the pipeline holds one K step: a tile of A, then a tile of B.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tileops.tiles import tma, wgmma
from tileops.tiles.language import Buffer, Expr, T, macro, pin
from tileops.tiles.pipeline import Pipeline, make_dynamic_pipeline
from tileops.tiles.tile import OperandTile


@dataclass(frozen=True)
class Mainloop:
    """The operands of a GEMM and their pipeline.

    Attributes:
        warp: This thread's warp. Choose roles by it, since ptxas knows that it is uniform.
        descriptors: The WGMMA descriptors of ``a`` and ``b`` in the first stage.
    """

    smem: Buffer
    a: OperandTile
    b: OperandTile
    pipeline: Pipeline
    warp: Expr
    descriptors: tuple[Expr, Expr]

    @macro
    def load(self, a_at: tuple[Expr, Expr], b_at: tuple[Expr, Expr], k: Expr) -> None:
        """As the producer, fill the next stage. Each tile is given by its batch index and its M or N."""
        pipeline = self.pipeline
        pipeline.producer_acquire()
        pipeline.producer_expect(pipeline.stage_bytes)
        tma.load_operand(self.a, *a_at, k, self.smem, pipeline.offset, pipeline.full_barrier)
        tma.load_operand(self.b, *b_at, k, self.smem, pipeline.offset, pipeline.full_barrier)
        pipeline.advance()

    def mma(
        self, k_steps: Expr, acc: Buffer, widths: Sequence[int], loop: Callable[..., None] | None = None
    ) -> None:
        """As a consumer, set ``acc`` to the GEMM over the next ``k_steps`` > 0 stages.

        WGMMA's N is a constant, so the loop is compiled once for each of ``widths``, and a binary search
        picks one at run time.

        Args:
            widths: The values that ``b.mn`` may have, in ascending order.
            loop: Replaces the plain loop, and is called as ``loop(mainloop, k_steps, acc, width)``.
        """
        if len(widths) == 1:
            (loop or _mma_at_width)(self, k_steps, acc, widths[0])
            return
        half = len(widths) // 2
        with T.If(self.b.mn < widths[half]):
            with T.Then():
                self.mma(k_steps, acc, widths[:half], loop)
            with T.Else():
                self.mma(k_steps, acc, widths[half:], loop)

    @macro
    def skip(self, k_steps: Expr) -> None:
        """As a consumer, release the next ``k_steps`` stages unread."""
        for _ in T.unroll(k_steps, unroll_factor=1):
            self.pipeline.consumer_wait()
            self.pipeline.advance()
            self.pipeline.consumer_release_previous()


@macro
def make_mainloop(smem: Buffer, total_bytes: Expr, a: OperandTile, b: OperandTile) -> Mainloop:
    """Fit as many stages as possible into the first ``total_bytes`` of ``smem``. At least two must fit.

    There is one consumer warp for every 16 rows of ``a``, and ``b.offset`` is ``a.end``.
    """
    pipeline = make_dynamic_pipeline(0, b.end, total_bytes, consumer_warps=a.mn // 16)
    warp = pin(T.get_warp_idx_sync())
    descriptors = wgmma.make_descriptor(a, smem, warp), wgmma.make_descriptor(b, smem)
    return Mainloop(smem, a, b, pipeline, warp, descriptors)


@macro
def _mma_at_width(mainloop: Mainloop, k_steps: Expr, acc: Buffer, width: int) -> None:
    """One K step stays in flight while the next is issued, so the tensor cores never wait for a barrier."""
    pipeline = mainloop.pipeline
    T.sync_warp()  # This tells ptxas that the warp has converged, so the loop can use uniform registers.
    for step in T.unroll(k_steps, unroll_factor=1):
        pipeline.consumer_wait()
        b = replace(mainloop.b, mn=width)
        wgmma.issue_stage(acc, mainloop.a, b, mainloop.descriptors, pipeline.stage, step > 0)
        T.wait_wgmma(1)  # The previous K step has finished, so its stage is free.
        if step > 0:
            pipeline.consumer_release_previous()
        pipeline.advance()
    T.wait_wgmma(0)
    T.warpgroup_fence_operand(acc, num_regs=width // 2)
    pipeline.consumer_release_previous()
