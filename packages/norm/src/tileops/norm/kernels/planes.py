"""What the channel norms share: a set of planes, walked by a cluster of blocks that keep what they read.

A set is what one mean is taken over. It consists of planes of equal size, each of one channel. The threads
of a cluster take its vectors in turn, and each asks at once for as many of its own as it can keep in shared
memory. A set that fits there is thus read once. The rest is read in each pass, ahead of what is kept.
"""

from dataclasses import dataclass
from math import gcd
from typing import Any, NamedTuple

from tileops.norm.kernels.call_spec import ChannelNormCall
from tileops.tiles import T, cluster, macro, pin
from tileops.tiles.language import copy_async
from tileops.tiles.maths import divider, quotient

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
    groups: Any
    plane: Any
    plane_factor: Any
    plane_shift: Any


def geometry_of(shape: tuple[int, ...], plane: int, groups: int | None) -> Geometry:
    """Return the geometry of a tensor whose planes have ``plane`` vectors."""
    batch, channels = shape[:2]
    if groups is None:
        return Geometry(channels, plane, batch, channels * plane, channels, *_divider(plane))
    planes = channels // groups
    return Geometry(batch * groups, planes * plane, planes, plane, groups, *_divider(plane))


def _divider(plane: int) -> tuple[int, int, int]:
    return plane, *divider(max(plane, 1))[1:]


def config_for(call: ChannelNormCall, tensors_kept: int) -> PlaneConfig:
    """Return the smallest cluster that keeps a whole set of that many tensors, or else the largest."""
    vector = gcd(call.plane, 16 // call.dtype.itemsize)
    vectors = (call.batch if call.groups is None else call.channels // call.groups) * call.plane // vector
    shapes = [(128, 1, 16), (256, 1, 64), (512, 1, 112)]
    shapes += [(256, 4, 64), (256, 8, 64), (512, 8, 112)] if cluster.has_clusters(call.arch) else []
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


def keeper(config: PlaneConfig, dtype: str) -> Any:
    """Allocate the shared memory that keeps one tensor's vectors."""
    return T.alloc_shared((max(config.kept * DEPTH * config.threads, 1), config.vector), dtype)


@macro
def locate(walk: Walk, turn: Any, step: Any) -> tuple[Any, Any]:
    """Return the plane of one of this thread's vectors, and its place. Past the set's end, it is the last."""
    number, sizes = pin(T.min(walk.number(turn, step), walk.vectors - 1)), walk.geometry
    plane = quotient(number, (sizes.plane, sizes.plane_factor, sizes.plane_shift))
    start = T.cast(walk.index, "int64") * sizes.set_stride + T.cast(plane, "int64") * sizes.plane_stride
    return plane, pin(start + T.cast(number - plane * sizes.plane, "int64"))


@macro
def fetch(walk: Walk, source: Any, kept: Any) -> None:
    """Ask for the vectors that this thread keeps."""
    config, thread = walk.config, T.get_thread_binding()
    for turn in T.serial(T.min(walk.turns, config.kept)):
        for step in T.unroll(DEPTH):
            if walk.number(turn, step) < walk.vectors:
                _, place = locate(walk, turn, step)
                slot = (turn * DEPTH + step) * config.threads + thread
                if config.vector * source.dtype.bytes < 4:  # Too little for an asynchronous copy.
                    kept[slot, 0] = source[place, 0]
                else:
                    copy_async(kept, (slot, 0), source, (place, 0), config.vector)
    T.ptx_commit_group()


@macro
def read(walk: Walk, source: Any, kept: Any, turn: Any, values: Any) -> None:
    """Read a turn's vectors into ``values``, from shared memory if `fetch` has put them there."""
    config, thread = walk.config, T.get_thread_binding()
    if turn < config.kept:
        T.ptx_wait_group(0)
        for step in T.unroll(DEPTH):
            for v in T.vectorized(config.vector):
                values[step, v] = kept[(turn * DEPTH + step) * config.threads + thread, v]
    else:
        for step in T.unroll(DEPTH):
            _, place = locate(walk, turn, step)
            for v in T.vectorized(config.vector):
                values[step, v] = source[place, v]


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
