"""What the two-pass channel norms share: a cluster iterates over a group, and caches it in shared memory.

A group is the elements that share one mean: some channels of a sample, or in batch norm one channel of all
samples. It consists of planes of equal size, each of one channel of one sample. The cluster's threads take
interleaved vectors, and each issues ``cp.async`` at once for as many of its own as it can cache. A group that
fits the cache is thus read once. The rest is read in each pass, first, while those copies are in flight.
"""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from tileops.norm.kernels.call_spec import ChannelNormCall
from tileops.tiles import Buffer, Expr, T, cluster, macro, pin
from tileops.tiles.host import VECTOR_BYTES, dtype_name
from tileops.tiles.language import copy_async
from tileops.tiles.maths import fast_divide, fast_divisor

UNROLL = 4
"""The vectors that a thread takes in an iteration."""
_KIB = 1024
_REDUCTION_SHARED_BYTES = 2 * _KIB
_MAX_THREADS = 512


class ChannelNormVariant(NamedTuple):
    """What a channel norm is compiled for; see `ChannelNormCall`.

    Attributes:
        batch_norm: Whether a group is one channel of all samples, whose statistics are returned.
        pdl: Whether it uses programmatic dependent launch.
    """

    dtype: str
    param_dtype: str
    weight: bool
    bias: bool
    running: bool
    batch_norm: bool
    pdl: bool
    silu: bool

    @classmethod
    def of(cls, call: ChannelNormCall) -> "ChannelNormVariant":
        return cls(
            dtype=dtype_name(call.dtype),
            param_dtype=dtype_name(call.param_dtype),
            weight=call.weight,
            bias=call.bias,
            running=call.running,
            batch_norm=call.groups is None,
            pdl=call.arch >= 90,
            silu=call.silu,
        )


@dataclass(frozen=True)
class ClusterConfig:
    """A cluster of ``ctas`` CTAs of ``threads`` takes a group, and caches its first ``cached`` iterations."""

    vector: int
    threads: int
    ctas: int
    cached: int


class _ClusterSize(NamedTuple):
    threads: int
    ctas: int
    cache_kib: int  # In each CTA.


_SINGLE_CTAS = [_ClusterSize(128, 1, 16), _ClusterSize(256, 1, 64), _ClusterSize(512, 1, 112)]
_CLUSTERS = [_ClusterSize(256, 4, 64), _ClusterSize(256, 8, 64), _ClusterSize(512, 8, 112)]


def cluster_config(call: ChannelNormCall, tensors: int) -> ClusterConfig:
    """Return the smallest cluster that caches a whole group of that many tensors, or else the largest."""
    vector = gcd(call.plane, VECTOR_BYTES // call.dtype.itemsize)
    planes = call.batch if call.groups is None else call.channels // call.groups
    # A narrow vector counts as a full one: more would fit, but a thread should not iterate longer for that.
    group_bytes = planes * call.plane // vector * VECTOR_BYTES * tensors
    sizes = _SINGLE_CTAS + _CLUSTERS if cluster.has_clusters(call.arch) else _SINGLE_CTAS
    size = next((size for size in sizes if group_bytes <= size.ctas * size.cache_kib * _KIB), sizes[-1])
    threads = min(size.threads, _MAX_THREADS // tensors)
    cache_bytes = min(size.cache_kib * _KIB, call.smem_budget - _REDUCTION_SHARED_BYTES)
    bytes_per_iteration = threads * UNROLL * vector * call.dtype.itemsize * tensors
    return ClusterConfig(vector, threads, size.ctas, cache_bytes // bytes_per_iteration)


@dataclass(frozen=True)
class GroupLayout:
    """Where a tensor's groups lie, in vectors.

    Attributes:
        groups: How many there are in all.
        planes: Those of one group.
        groups_per_sample: How many groups cover all channels.
        plane_size: A `fast_divisor`.
    """

    groups: Expr
    group_stride: Expr
    planes: Expr
    plane_stride: Expr
    groups_per_sample: Expr
    plane_size: tuple[Expr, Expr, Expr]


def layout_arguments(shape: tuple[int, ...], plane_size: int, groups: int | None) -> tuple[int, ...]:
    """On the host, return the fields of the `GroupLayout` of a tensor, as launch arguments."""
    batch, channels = shape[:2]
    _, multiplier, shift = fast_divisor(max(plane_size, 1))
    if groups is None:
        return channels, plane_size, batch, channels * plane_size, channels, plane_size, multiplier, shift
    planes = channels // groups
    return batch * groups, planes * plane_size, planes, plane_size, groups, plane_size, multiplier, shift


@dataclass(frozen=True)
class Group:
    """The group of this thread's cluster: its ``index``, its size in ``vectors``, and this CTA's ``rank``."""

    config: ClusterConfig
    layout: GroupLayout
    index: Expr
    rank: Expr
    vectors: Expr

    @property
    def iterations(self) -> Expr:
        return T.ceildiv(self.vectors, self.config.threads * self.config.ctas * UNROLL)

    def vector_index(self, iteration: Expr, step: Expr) -> Expr:
        """Return which vector of the group this thread takes."""
        config = self.config
        chunk = (iteration * config.ctas + self.rank) * UNROLL + step
        return chunk * config.threads + T.get_thread_binding()

    def contains(self, iteration: Expr, step: Expr) -> Expr:
        return self.vector_index(iteration, step) < self.vectors

    def locate(self, iteration: Expr, step: Expr) -> tuple[Expr, Expr]:
        """Return that vector's plane, and its index in the tensor. Past the group's end, it is the last."""
        layout = self.layout
        in_group = pin(T.min(self.vector_index(iteration, step), self.vectors - 1))
        plane = fast_divide(in_group, layout.plane_size)
        group_start = T.cast(self.index, "int64") * layout.group_stride
        plane_start = group_start + T.cast(plane, "int64") * layout.plane_stride
        return plane, pin(plane_start + T.cast(in_group - plane * layout.plane_size[0], "int64"))

    def cache_slot(self, iteration: Expr, step: Expr) -> Expr:
        return (iteration * UNROLL + step) * self.config.threads + T.get_thread_binding()


def group_of(config: ClusterConfig, layout: GroupLayout, block: Expr) -> Group:
    vectors = pin(layout.planes * layout.plane_size[0])
    return Group(config, layout, block // config.ctas, block % config.ctas, vectors)


def alloc_cache(config: ClusterConfig, dtype: str) -> Buffer:
    """Allocate the shared memory that caches one tensor's vectors."""
    return T.alloc_shared((max(config.cached * UNROLL * config.threads, 1), config.vector), dtype)


@macro
def fill_cache(group: Group, source: Buffer, cache: Buffer) -> None:
    """Start to copy the vectors that this thread caches."""
    config = group.config
    for iteration in T.serial(T.min(group.iterations, config.cached)):
        for step in T.unroll(UNROLL):
            if group.contains(iteration, step):
                _, index = group.locate(iteration, step)
                slot = group.cache_slot(iteration, step)
                if config.vector * source.dtype.bytes < 4:  # Too little for cp.async.
                    cache[slot, 0] = source[index, 0]
                else:
                    copy_async(cache, (slot, 0), source, (index, 0), config.vector)
    T.ptx_commit_group()


@macro
def load(group: Group, source: Buffer, cache: Buffer, iteration: Expr, values: Buffer) -> None:
    """Load an iteration's vectors into ``values``, from the cache if `fill_cache` has put them there."""
    config = group.config
    if iteration < config.cached:
        T.ptx_wait_group(0)  # Wait for this thread's own copies. It reads no other's.
        for step in T.unroll(UNROLL):
            for v in T.vectorized(config.vector):
                values[step, v] = cache[group.cache_slot(iteration, step), v]
    else:
        for step in T.unroll(UNROLL):
            _, index = group.locate(iteration, step)
            for v in T.vectorized(config.vector):
                values[step, v] = source[index, v]


@macro
def wait_before_exit() -> None:
    """Wait for the cluster's other CTAs, which may still read this one's shared memory."""
    T.cluster_arrive_relaxed()
    T.cluster_wait()
