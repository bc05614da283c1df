"""The mbarrier pipeline: stages of shared memory that producers fill and consumer warps read, in order.

Each stage has a full barrier, on which consumers wait, and an empty barrier, on which producers wait::

    pipeline.producer_acquire()          pipeline.consumer_wait()
    pipeline.producer_expect(nbytes)     ...  # Read the stage.
    ...  # Issue the TMA loads.          pipeline.consumer_release()
    pipeline.advance()                   pipeline.advance()

Each thread keeps its own stage and phase in registers, and only `Pipeline.advance` changes them. Choose a
thread's role by a warp index that ptxas knows to be uniform, so that these can be uniform registers.
"""

from dataclasses import dataclass

from tileops.tiles.language import Buffer, Expr, T, macro, pin

MAX_STAGES = 12
"""The most stages of a `DynamicPipeline`."""
_BARRIER_BYTES = 1024  # Includes the padding that aligns the stages for the swizzle.


def usable_smem(smem_budget: int) -> int:
    """Return the bytes of shared memory that a CTA has left beside its barriers."""
    return smem_budget // 1024 * 1024 - _BARRIER_BYTES


@dataclass(frozen=True)
class Pipeline:
    """``stages`` stages of ``stage_bytes`` each, which lie in shared memory from byte ``start`` on."""

    start: int
    stage_bytes: Expr
    stages: Expr
    full: Buffer
    empty: Buffer
    state: Buffer

    @property
    def count(self) -> Expr:
        """How many times this thread has advanced, as a ``uint32``."""
        return self.state[0]

    @property
    def stage(self) -> Expr:
        """The index of this thread's current stage."""
        return T.cast(T.truncmod(self.count, T.uint32(self.stages)), "int32")

    @property
    def phase(self) -> Expr:
        """The parity of the passes that this thread has completed over all stages."""
        return T.cast(T.truncdiv(self.count, T.uint32(self.stages)) & T.uint32(1), "int32")

    @property
    def offset(self) -> Expr:
        """The first byte of the current stage."""
        return self.start + self.stage * self.stage_bytes

    @property
    def end(self) -> Expr:
        """The byte after the last stage."""
        return self.start + self.stages * self.stage_bytes

    @property
    def full_barrier(self) -> Expr:
        """The barrier that TMA loads into the current stage must signal."""
        return self.full[self.stage]

    @macro
    def advance(self) -> None:
        """Move this thread to the next stage."""
        self.state[0] += 1

    @macro
    def producer_acquire(self) -> None:
        """Wait until every consumer warp has released the stage. On the first pass this returns at once."""
        T.mbarrier_wait_parity(self.empty[self.stage], self.phase ^ 1)

    @macro
    def producer_expect(self, nbytes: Expr) -> None:
        """Arrive at the full barrier, which then also waits for TMA loads of ``nbytes`` in all."""
        T.mbarrier_arrive_expect_tx(self.full_barrier, nbytes)

    def producer_commit(self) -> None:
        """Arrive at the full barrier of a stage that was filled without TMA, or that holds nothing."""
        self.producer_expect(0)

    @macro
    def consumer_wait(self) -> None:
        """Wait until every producer has arrived and the stage's bytes have landed."""
        T.mbarrier_wait_parity(self.full_barrier, self.phase)

    @macro
    def consumer_release(self) -> None:
        """Give the stage back to the producers. A whole warp calls this, and one of its lanes arrives."""
        if T.shuffle_elect(32):
            T.mbarrier_arrive(self.empty[self.stage])

    @macro
    def consumer_release_previous(self) -> None:
        """Release the stage before the current one, for a consumer that keeps a WGMMA in flight."""
        previous = T.Select(self.stage == 0, self.stages, self.stage) - 1
        if T.shuffle_elect(32):
            T.mbarrier_arrive(self.empty[previous])


class DynamicPipeline(Pipeline):
    """A pipeline whose number of stages is a run-time value.

    A division by that would be slow, so a thread holds its stage and phase and has no `count`.
    """

    @property
    def count(self) -> Expr:
        raise TypeError("a DynamicPipeline keeps no count; use make_pipeline, or count in the kernel")

    @property
    def stage(self) -> Expr:
        return self.state[0]

    @property
    def phase(self) -> Expr:
        return self.state[1]

    @macro
    def advance(self) -> None:
        self.state[1] = self.phase ^ T.cast(self.stage == self.stages - 1, "int32")
        self.state[0] = T.Select(self.stage == self.stages - 1, 0, self.stage + 1)


@macro
def make_pipeline(
    start: int, stage_bytes: int, stages: int, consumer_warps: int, producers: int = 1
) -> Pipeline:
    """Allocate a pipeline's barriers. All threads call this, before they take their roles.

    Args:
        consumer_warps: How many warps release each stage.
        producers: How many threads call `Pipeline.producer_expect` or `Pipeline.producer_commit` on each.
    """
    full = T.alloc_barrier([producers] * stages)
    empty = T.alloc_barrier([consumer_warps] * stages)
    state = T.alloc_local((1,), "uint32")
    state[0] = 0
    return Pipeline(start, stage_bytes, stages, full, empty, state)


@macro
def make_dynamic_pipeline(
    start: int, stage_bytes: Expr, total_bytes: Expr, consumer_warps: int, producers: int = 1
) -> DynamicPipeline:
    """Like `make_pipeline`, with as many stages as fit into ``total_bytes``, up to `MAX_STAGES`."""
    full = T.alloc_barrier([producers] * MAX_STAGES)
    empty = T.alloc_barrier([consumer_warps] * MAX_STAGES)
    state = T.alloc_local((2,), "int32")
    state[0] = 0
    state[1] = 0
    stages = pin(T.min(T.truncdiv(total_bytes, stage_bytes), MAX_STAGES))
    return DynamicPipeline(start, stage_bytes, stages, full, empty, state)
