"""Group norm with its channels last, and the gradients in either layout, as passes over the whole tensor.

With channels last a group is spread over the whole sample, so no cluster can cache it. A thread keeps to one
vector of channels, or with channels first a warp to one channel, over a chunk of the pixels. A pass that
reduces stores each channel's partial result for its chunk, and a small launch merges those of each group in a
fixed order. Passes alternate in direction, so that each starts with what the last one has left in L2.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from tileops.core import Kernel, program
from tileops.core.common_programs import column_sum
from tileops.norm.kernels.call_spec import ChannelNormCall, FusedGroupNormFwdInterface, GroupNormBwdInterface
from tileops.norm.kernels.channel.common import UNROLL, ChannelNormVariant
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.activations import activate, backpropagate
from tileops.tiles.arguments import Float32, Int32, Pointer, flatten, prim_func
from tileops.tiles.host import VECTOR_BYTES, check_count
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import FLUSHING_PRELUDE, cuda, flushing_maths_for, upcast
from tileops.tiles.reduce import State, Values, alloc_state, cta_merge, cta_merge_strided, warp_merge
from tileops.tiles.strided import View
from tileops.tiles.warp import WARP_SIZE, lane_id, warp_id

_THREADS = 256

Pass = Literal["moments", "normalise", "sums", "gradient"]


@dataclass(frozen=True)
class StreamingConfig:
    """A CTA takes ``columns``. Each is a ``vector`` of channels, or one channel in vectors of pixels."""

    channels_last: bool
    vector: int
    columns: int

    @property
    def held(self) -> int:
        """The channels of a column."""
        return self.vector if self.channels_last else 1

    @property
    def rows(self) -> int:
        """The threads of a column."""
        return _THREADS // self.columns

    @property
    def merge_threads(self) -> int:
        """With channels last, a group has partial results from more chunks."""
        return 256 if self.channels_last else 128


class _Arguments(NamedTuple):
    """Each of a sample's ``columns`` has ``length`` vectors, in ``chunks`` of ``chunk``.

    Attributes:
        partials: Three matrices, with a row for each chunk of each sample and a column for each channel.
        statistics: For each group of each sample: its mean, its ``rstd``, and the means of ``g`` and of
            ``g * x_hat``, where ``g`` is the gradient of the normalised ``x_hat``.
    """

    x: Pointer
    grad_y: Pointer
    weight: Pointer
    bias: Pointer
    out: Pointer
    partials: Pointer
    statistics: Pointer
    batch: Int32
    groups: Int32
    group_size: Int32
    columns: Int32
    length: Int32
    chunk: Int32
    chunks: Int32
    group_elements: Int32
    eps: Float32


class _StreamingKernel(Kernel):
    replayable = True
    _ctas_per_sm: ClassVar[int]  # Over all waves.

    def __init__(
        self, variant: ChannelNormVariant, config: StreamingConfig, groups: int, sm_count: int, eps: float
    ) -> None:
        self.init_config(config)
        self._variant = variant
        self._groups = groups
        self._ctas = self._ctas_per_sm * sm_count
        self._eps = eps

    @classmethod
    def variant_for(cls, call: ChannelNormCall) -> ChannelNormVariant:
        return ChannelNormVariant.of(call)

    @classmethod
    def candidates(cls, call: ChannelNormCall) -> Sequence[StreamingConfig]:
        widest = VECTOR_BYTES // call.dtype.itemsize
        if not call.channels_last:
            return [StreamingConfig(False, gcd(call.plane, widest), _THREADS // WARP_SIZE)]
        vector = gcd(call.channels, widest)
        widths = (max(4, gcd(call.channels // vector, most)) for most in (16, 32, 8))
        return [StreamingConfig(True, vector, columns) for columns in dict.fromkeys(widths)]

    def _arguments(self, x: Tensor, grad_y: Tensor | None, *params: Tensor | None) -> _Arguments:
        """Allocate for an ``x`` that has elements."""
        config = self.config
        batch = x.shape[0]
        channels = x.shape[-1 if config.channels_last else 1]
        columns = channels // config.held
        length = x.numel() // (batch * columns * config.vector)
        step = config.rows * UNROLL
        blocks = batch * ceil_div(columns, config.columns)
        wanted_chunks = max(self._ctas // blocks, 1) if config.channels_last else ceil_div(self._ctas, blocks)
        chunk = ceil_div(ceil_div(length, wanted_chunks), step) * step
        chunks = ceil_div(length, chunk)
        check_count("a group norm", "channels", channels)
        check_count("a group norm", "CTAs", chunks * blocks)
        return _Arguments(
            x=x,
            grad_y=grad_y,
            weight=params[0],
            bias=params[1],
            out=x.new_empty(x.shape),
            partials=x.new_empty((3, batch * chunks, channels), dtype=torch.float32),
            statistics=x.new_empty((batch * self._groups, 4), dtype=torch.float32),
            batch=batch,
            groups=self._groups,
            group_size=channels // self._groups,
            columns=columns,
            length=length,
            chunk=chunk,
            chunks=chunks,
            group_elements=x.numel() // (batch * self._groups),
            eps=self._eps,
        )

    def _launch(self, arguments: _Arguments, *passes: Pass) -> None:
        for name in passes:
            # Only the last passes depend on the whole variant.
            variant = self._variant
            if name == "moments":
                variant = variant._replace(param_dtype="float32", weight=False, bias=False, silu=False)
            group_norm_pass(variant, self.config, name).on(arguments.x)(*flatten(arguments))
            if name in ("moments", "sums"):
                weight_dtype = variant.param_dtype if variant.weight else None
                merge = group_norm_merge(name, weight_dtype, self.config.merge_threads, variant.pdl)
                merge.on(arguments.x)(*flatten(arguments))


class StreamingGroupNormKernel(_StreamingKernel, FusedGroupNormFwdInterface):
    """The forward pass, which reads ``x`` twice."""

    general = True
    _ctas_per_sm = 3

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        arguments = self._arguments(x, None, weight, bias)
        self._launch(arguments, "moments", "normalise")
        y: Tensor = arguments.out
        return y


class GroupNormBwdKernel(_StreamingKernel, GroupNormBwdInterface):
    """The backward pass, which reads ``x`` three times and ``grad_y`` twice."""

    _ctas_per_sm = 6

    def forward(
        self, grad_y: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        grads = [None if param is None else param.new_empty(param.shape) for param in (weight, bias)]
        if x.numel():
            arguments = self._arguments(x, grad_y, weight, bias)
            self._launch(arguments, "moments", "sums", "gradient")
            grad_x, partials = arguments.out, arguments.partials
        else:
            grad_x, partials = x.new_empty(x.shape), x.new_empty((2, 0), dtype=torch.float32)
        to_sum = [(partials[at], grad) for at, grad in enumerate(grads) if grad is not None]
        if to_sum:
            add_up = column_sum(self._variant.param_dtype, self._variant.pdl).on(x)
            add_up(*to_sum[0], *to_sum[-1], len(to_sum), partials.shape[1], to_sum[0][1].shape[0])
        return grad_x, grads[0], grads[1]


@program(EXPLICIT_PASSES, by_address=True)
def group_norm_pass(variant: ChannelNormVariant, config: StreamingConfig, name: Pass) -> Any:
    return prim_func(_Arguments, partial(_pass, variant, config, name))


@program(EXPLICIT_PASSES, by_address=True)
def group_norm_merge(name: Pass, weight_dtype: str | None, threads: int, pdl: bool) -> Any:
    return prim_func(_Arguments, partial(_merge, name, weight_dtype, threads, pdl))


def _partials(args: _Arguments) -> View:
    channels = T.cast(args.groups * args.group_size, "int64")
    return View(vectors_at(args.partials, 1, "float32"), (channels * args.batch * args.chunks, channels, 1))


def _new_state(name: Pass, columns: int) -> State:
    """Return a count with its mean and sum of squared deviations, or else two plain sums."""
    if name == "moments":
        return alloc_state([T.float32(0)] * 3, _merge_moments, columns)
    return alloc_state([T.float32(0)] * 2, lambda a, b: [a[0] + b[0], a[1] + b[1]], columns)


def _merge_moments(a: Values, b: Values) -> Values:
    count = pin(a[0] + b[0])
    share = pin(b[0] / T.max(count, 1))
    delta = pin(b[1] - a[1])
    return count, a[1] + delta * share, a[2] + b[2] + delta * share * (delta * a[0])


@dataclass(frozen=True)
class _Channels:
    """What a thread knows of each of its channels. `_Arguments` has the four ``statistics``."""

    variant: ChannelNormVariant
    statistics: Buffer
    weights: Buffer
    biases: Buffer

    def normalised(self, x: Expr, at: Expr) -> Expr:
        return pin((upcast(x) - self.statistics[at * 4]) * self.statistics[at * 4 + 1])

    def output(self, x_hat: Expr, at: Expr) -> Expr:
        y = pin(x_hat * self.weights[at] + self.biases[at])
        return activate("silu", y, flushing_maths_for(self.variant.dtype)) if self.variant.silu else y

    def through_activation(self, grad: Expr, x_hat: Expr, at: Expr) -> Expr:
        if not self.variant.silu:
            return upcast(grad)
        y = pin(x_hat * self.weights[at] + self.biases[at])
        return pin(backpropagate("silu", y, upcast(grad), flushing_maths_for(self.variant.dtype)))

    def gradient(self, grad: Expr, x_hat: Expr, at: Expr) -> Expr:
        # Rounded as in the sums, so that a group of one element gets exactly 0.
        g = cuda("__fmul_rn", self.through_activation(grad, x_hat, at), self.weights[at])
        rstd, mean_g, projection = (self.statistics[at * 4 + i] for i in (1, 2, 3))
        return (g - mean_g - x_hat * projection) * rstd


@macro
def _pass(variant: ChannelNormVariant, config: StreamingConfig, name: Pass, args: _Arguments) -> None:
    vector = config.vector
    held = config.held
    reduces = name in ("moments", "sums")
    is_backward = name in ("sums", "gradient")
    is_reversed = name in ("normalise", "sums")
    x, grad_y, out = [_by_column(config, variant.dtype, args, at) for at in (args.x, args.grad_y, args.out)]
    weight, bias = [vectors_at(at, 1, variant.param_dtype) for at in (args.weight, args.bias)]
    statistics = vectors_at(args.statistics, 4, "float32")
    partials = _partials(args)
    blocks = T.ceildiv(args.columns, config.columns)
    ctas = args.batch * args.chunks * blocks
    prelude = FLUSHING_PRELUDE if variant.silu else None
    with T.Kernel(ctas, threads=_THREADS, name=f"group_norm_{name}", prelude=prelude) as cta:
        T.annotate_min_blocks_per_sm(2 if is_backward and held > 4 else 3)
        values, grads = [T.alloc_local((UNROLL * vector,), variant.dtype) for _ in range(2)]
        channels = _Channels(variant, *[T.alloc_local((held * count,), "float32") for count in (4, 1, 1)])
        pivots = T.alloc_local((held,), "float32")
        sums = T.alloc_local((2, held), "float32")

        # Prologue: find this thread's column and first row, and load what is known of its channels.
        item = pin(ctas - 1 - cta if is_reversed else cta)
        chunk = pin(T.truncdiv(item, blocks))  # Among those of all samples.
        sample = pin(T.truncdiv(chunk, args.chunks))
        thread = T.get_thread_binding()
        in_block = thread % config.columns if config.channels_last else warp_id()
        unclamped = pin((item - chunk * blocks) * config.columns + in_block)
        column = pin(T.min(unclamped, args.columns - 1))
        begin = pin((chunk - sample * args.chunks) * args.chunk)
        end = pin(begin + T.min(args.chunk, args.length - begin))
        lane = thread // config.columns if config.channels_last else lane_id()
        wait_for_previous(variant.pdl)
        T.clear(sums)
        if name == "moments":
            # Sums about one of the values cancel nothing where the mean is far above the deviation.
            x.load((sample, column, T.min(begin + lane, end - 1)), values)
            for at in T.unroll(held):
                pivots[at] = upcast(values[at])
        else:
            for at in T.unroll(held):
                channel = column * held + at
                group = pin(sample * args.groups + T.truncdiv(channel, args.group_size))
                for i in T.unroll(4 if name == "gradient" else 2):
                    channels.statistics[at * 4 + i] = statistics[group, i]
                channels.weights[at] = upcast(weight[channel, 0]) if variant.weight else 1
                channels.biases[at] = upcast(bias[channel, 0]) if variant.bias else 0

        # Mainloop. Rows past the chunk's end repeat its last, and count for nothing.
        for iteration in T.serial(ceil_div(end - begin, config.rows * UNROLL)):
            first = pin(begin + iteration * (config.rows * UNROLL) + lane)
            for step in T.unroll(UNROLL):
                index = sample, column, T.min(first + step * config.rows, end - 1)
                x.load(index, values, step * vector)
                if is_backward:
                    grad_y.load(index, grads, step * vector)
            for i in T.unroll(UNROLL * vector):
                own = i % held
                inside = first + i // vector * config.rows < end
                if name == "moments":
                    deviation = pin(upcast(values[i]) - pivots[own])
                    _add_if(inside, sums, own, deviation, deviation * deviation)
                elif name == "normalise":
                    values[i] = T.cast(
                        channels.output(channels.normalised(values[i], own), own), variant.dtype
                    )
                elif name == "sums":
                    x_hat = channels.normalised(values[i], own)
                    grad = channels.through_activation(grads[i], x_hat, own)
                    _add_if(inside, sums, own, grad * x_hat, grad)
                else:
                    x_hat = channels.normalised(values[i], own)
                    values[i] = T.cast(channels.gradient(grads[i], x_hat, own), variant.dtype)
            if not reduces:
                for step in T.unroll(UNROLL):
                    if T.And(first + step * config.rows < end, unclamped < args.columns):
                        out.store((sample, column, first + step * config.rows), values, step * vector)

        # Epilogue: merge the threads of each column, and store its partial results.
        if reduces:
            state = _new_state(name, held)
            count = pin(upcast(ceil_div(T.max(end - begin - lane, 0), config.rows)) * (vector // held))
            for j in state.columns:
                if name == "moments":
                    shift = pin(sums[0, j] / T.max(count, 1))
                    state.set([count, pivots[j] + shift, sums[1, j] - sums[0, j] * shift], j)
                else:
                    state.set([sums[0, j], sums[1, j]], j)
            if config.channels_last:
                cta_merge_strided(state, _THREADS, config.columns.bit_length() - 1, broadcast=False)
            else:
                warp_merge(state)
            if T.And(lane == 0, unclamped < args.columns):
                for j in state.columns:
                    for matrix, result in tuple(enumerate(state.get(j))):
                        partials.vectors[partials.offset((matrix, chunk, column * held + j)), 0] = result


def _by_column(config: StreamingConfig, dtype: str, args: _Arguments, address: Expr) -> View:
    """Return a tensor by sample, column and row."""
    sample = T.cast(args.columns, "int64") * args.length
    inner = (1, args.columns) if config.channels_last else (args.length, 1)
    return View(vectors_at(address, config.vector, dtype), (sample, *inner))


@macro
def _add_if(condition: Expr, sums: Buffer, at: Expr, *terms: Expr) -> None:
    for row, term in tuple(enumerate(terms)):
        sums[row, at] = T.Select(condition, sums[row, at] + term, sums[row, at])


@macro
def _merge(name: Pass, weight_dtype: str | None, threads: int, pdl: bool, args: _Arguments) -> None:
    """A CTA turns the partial results of one group of one sample into two of its statistics."""
    partials = _partials(args)
    statistics = vectors_at(args.statistics, 4, "float32")
    weight = None if weight_dtype is None else vectors_at(args.weight, 1, weight_dtype)
    with T.Kernel(args.batch * args.groups, threads=threads, name=f"merge_{name}") as group:
        thread = T.get_thread_binding()
        state = _new_state(name, 1)
        sample = pin(T.truncdiv(group, args.groups))
        first_channel = pin((group - sample * args.groups) * args.group_size)
        wait_for_previous(pdl)  # Wait for the partial results.
        for iteration in T.serial(ceil_div(T.max(args.chunks * args.group_size - thread, 0), threads)):
            item = pin(iteration * threads + thread)
            chunk = pin(T.truncdiv(item, args.group_size))
            channel = pin(first_channel + item - chunk * args.group_size)
            factor = 1 if weight is None else upcast(weight[channel, 0])
            row = sample * args.chunks + chunk
            found = [pin(partials[matrix, row, channel] * factor) for matrix in state.words]
            state.set(state.merge(state.get(), found))
        cta_merge(state, threads, threads.bit_length() - 1)
        merged = state.get()
        if thread == 0:
            if name == "moments":
                statistics[group, 0] = merged[1]
                statistics[group, 1] = T.rsqrt(merged[2] / upcast(args.group_elements) + args.eps)
            else:
                statistics[group, 2] = merged[1] / upcast(args.group_elements)
                statistics[group, 3] = merged[0] / upcast(args.group_elements)
