"""What the channel norms share: a set of planes, walked by a cluster of blocks that keep what they read.

A set is what one mean is taken over. It consists of planes of equal size, each of one channel. The threads
of a cluster take its vectors in turn, and each keeps the first of its own in shared memory for the second
pass. A set that fits there is thus read once.
"""

from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

from tileops.norm.kernels.call_spec import ChannelNormCall
from tileops.tiles import T, cluster, macro, pin

DEPTH = 4
"""Vectors that a thread has in flight."""
_KIB = 1024


@dataclass(frozen=True)
class PlaneConfig:
    """``split`` blocks of ``threads`` take a set. Each thread keeps ``kept`` turns of `DEPTH` vectors."""

    vector: int
    threads: int
    split: int
    kept: int


class Geometry(NamedTuple):
    """Where the sets of a tensor lie, in vectors, and how many of them cover all channels."""

    sets: Any
    set_stride: Any
    planes: Any
    plane_stride: Any
    plane: Any
    groups: Any


def geometry_of(shape: tuple[int, ...], plane: int, groups: int | None) -> Geometry:
    """Return the geometry of a tensor whose planes have ``plane`` vectors."""
    batch, channels = shape[:2]
    if groups is None:
        return Geometry(channels, plane, batch, channels * plane, plane, channels)
    planes = channels // groups
    return Geometry(batch * groups, planes * plane, planes, plane, plane, groups)


def config_for(call: ChannelNormCall, tensors_kept: int) -> PlaneConfig:
    """Return the smallest cluster that keeps a whole set of that many tensors, or else the largest."""
    vector = gcd(call.plane, 16 // call.dtype.itemsize)
    vectors = (call.batch if call.groups is None else call.channels // call.groups) * call.plane // vector
    if not tensors_kept:  # One pass, whose blocks need not meet.
        return PlaneConfig(vector, 256, 8 if vectors > 32768 else 1, 0)
    shapes = [(128, 1, 16), (256, 1, 64), (512, 1, 112)]
    shapes += [(512, split, 112) for split in (2, 4, 8) if call.arch in (90, 100)]
    # Narrow vectors would fit more turns in the same bytes, but a thread should not take more for that.
    fitting = (shape for shape in shapes if vectors * 16 * tensors_kept <= shape[1] * shape[2] * _KIB)
    threads, split, shared = next(fitting, shapes[-1])
    threads = min(threads, 512 // tensors_kept)
    turn_bytes = threads * DEPTH * vector * call.dtype.itemsize * tensors_kept
    return PlaneConfig(vector, threads, split, min(shared * _KIB, call.smem_budget - 2 * _KIB) // turn_bytes)


@dataclass(frozen=True)
class Walk:
    """This thread's way through its set."""

    config: PlaneConfig
    geometry: Geometry
    index: Any
    rank: Any
    vectors: Any

    @property
    def turns(self) -> Any:
        return T.ceildiv(self.vectors, self.config.threads * self.config.split * DEPTH)

    def number(self, turn: Any, step: Any) -> Any:
        """Return which vector of the set this thread takes."""
        config = self.config
        return ((turn * config.split + self.rank) * DEPTH + step) * config.threads + T.get_thread_binding()


@macro
def start_walk(config: PlaneConfig, geometry: Any, block: Any) -> Walk:
    sizes = Geometry(*geometry)
    return Walk(config, sizes, block // config.split, block % config.split, pin(sizes.planes * sizes.plane))


def vectors_at(address: Any, config: PlaneConfig, dtype: str) -> Any:
    """Return the tensor at ``address`` as rows of one vector. Nothing checks its length."""
    return T.make_tensor(address, (T.int64(2**40), config.vector), dtype)


def keeper(config: PlaneConfig, dtype: str) -> Any:
    """Allocate the shared memory that keeps one tensor's vectors."""
    return T.alloc_shared((max(config.kept * DEPTH * config.threads, 1), config.vector), dtype)


@macro
def locate(walk: Walk, turn: Any, step: Any) -> tuple[Any, Any]:
    """Return the plane of one of this thread's vectors, and its place in the tensor."""
    number, sizes = pin(walk.number(turn, step)), walk.geometry
    plane = pin(T.truncdiv(number, sizes.plane))
    start = T.cast(walk.index, "int64") * sizes.set_stride + T.cast(plane, "int64") * sizes.plane_stride
    return plane, pin(start + T.cast(number - plane * sizes.plane, "int64"))


@macro
def read(walk: Walk, source: Any, kept: Any, turn: Any, values: Any, again: bool) -> None:
    """Read a turn's vectors into ``values``; from shared memory, if this is ``again`` and they were kept."""
    config, thread = walk.config, T.get_thread_binding()
    if again and turn < config.kept:
        for step in T.unroll(DEPTH):
            for v in T.vectorized(config.vector):
                values[step, v] = kept[(turn * DEPTH + step) * config.threads + thread, v]
    else:
        for step in T.unroll(DEPTH):
            if walk.number(turn, step) < walk.vectors:
                _, place = locate(walk, turn, step)
                for v in T.vectorized(config.vector):
                    values[step, v] = source[place, v]


@macro
def keep(walk: Walk, values: Any, kept: Any, turn: Any) -> None:
    """Keep a turn's vectors for the second pass, if there is room."""
    config = walk.config
    if turn < config.kept:
        for step in T.unroll(DEPTH):
            for v in T.vectorized(config.vector):
                kept[(turn * DEPTH + step) * config.threads + T.get_thread_binding(), v] = values[step, v]


@macro
def gather(config: PlaneConfig, mine: Any, theirs: Any) -> None:
    """Set the local array ``theirs`` to block ``lane % split``'s ``mine``, which all its threads agree on.

    Call `leave` once it has been used.
    """
    count, thread = int(mine.shape[0]), T.get_thread_binding()
    shared = T.alloc_shared((count,), "float32", scope="shared")
    if thread == 0:
        for i in T.unroll(count):
            shared[i] = mine[i]
    T.cluster_sync()
    for i in T.unroll(count):
        cluster.read_from_block(theirs[i], shared[i], thread % config.split, 1)


@macro
def leave() -> None:
    """Wait for the cluster at the end of a block, whose shared memory must outlive its readers."""
    T.cluster_arrive_relaxed()
    T.cluster_wait()
