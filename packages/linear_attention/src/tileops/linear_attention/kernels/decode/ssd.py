"""One token of Mamba-2 or Mamba-1, on the schedule of `state`, for `tileops.mamba`.

A head's channels are the values, ``B`` is the key and ``C`` the query. The time step, its bias and ``D`` are
read by channel, with a stride of 0 where a head has one.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tileops.core import program
from tileops.linear_attention.kernels.decode import state as states
from tileops.linear_attention.kernels.decode.state import MATHS, VECTOR, Pool, StateLayout, Tile
from tileops.tiles import Expr, T, macro, pin
from tileops.tiles.activations import activate
from tileops.tiles.arguments import Float32, Int32, prim_func
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.maths import upcast
from tileops.tiles.strided import Strided, View


class SSDForm(NamedTuple):
    """What a step is compiled for. The dtype of an input that is not passed is None.

    Attributes:
        rate_by_state: Whether ``A`` has a value for each element of a state, and not one for each head.
    """

    dtype: str
    state_dtype: str
    rate_dtype: str
    skip_dtype: str | None
    bias_dtype: str | None
    slot_dtype: str | None
    gated: bool
    softplus: bool
    rate_is_log: bool
    rate_by_state: bool


class SSDTensors(NamedTuple):
    """``B``, ``C`` and an ``A`` by state are read in vectors."""

    A: Strided
    dt: Strided
    x: Strided
    B: Strided
    C: Strided
    D: Strided
    z: Strided
    dt_bias: Strided
    y: Strided


class SSDArguments(NamedTuple):
    """``group`` heads share a ``B`` and a ``C``."""

    pool: Pool
    tensors: SSDTensors
    group: Int32
    dt_min: Float32
    dt_max: Float32


@dataclass(frozen=True)
class _Params:
    form: SSDForm
    args: SSDArguments
    A: View
    dt: View
    x: View
    B: View
    C: View
    D: View
    z: View
    dt_bias: View


@program(EXPLICIT_PASSES, by_address=True)
def ssd_decode(form: SSDForm, layout: StateLayout, pdl: bool) -> Any:
    def body(args: SSDArguments) -> None:
        tensors = args.tensors
        A = tensors.A
        params = _Params(
            form,
            args,
            A=A.vectors(form.rate_dtype, 3, VECTOR) if form.rate_by_state else A.elements(form.rate_dtype, 1),
            dt=tensors.dt.elements(form.dtype, 3),
            x=tensors.x.elements(form.dtype, 3),
            B=tensors.B.vectors(form.dtype, 3, VECTOR),
            C=tensors.C.vectors(form.dtype, 3, VECTOR),
            D=tensors.D.elements(form.skip_dtype or "float32", 2),
            z=tensors.z.elements(form.dtype, 3),
            dt_bias=tensors.dt_bias.elements(form.bias_dtype or "float32", 2),
        )
        out = tensors.y.elements(form.dtype, 3)
        dtypes = form.state_dtype, form.slot_dtype
        states.decode_kernel(layout, args.pool, dtypes, out, partial(_step, params), pdl, "ssd_decode")

    return prim_func(SSDArguments, body)


@macro
def _step(p: _Params, tile: Tile) -> Expr:
    form = p.form
    layout = tile.layout

    # Load the token.
    group_row = tile.sequence, pin(T.truncdiv(tile.head, p.args.group))
    B = states.load_keys(layout, p.B, group_row)
    C = states.load_keys(layout, p.C, group_row)
    channel = tile.head, pin(tile.own)
    x = pin(upcast(p.x[(tile.sequence, *channel)]))
    dt = pin(upcast(p.dt[(tile.sequence, *channel)]))
    biased = dt if form.bias_dtype is None else pin(dt + upcast(p.dt_bias[channel]))
    skip = None if form.skip_dtype is None else pin(upcast(p.D[channel]))
    z = pin(upcast(p.z[(tile.sequence, *channel)])) if form.gated else None

    # Decay the state, and write to it.
    own_step = _clamped(states.softplus(biased) if form.softplus else biased, p.args)
    own_decay = None if form.rate_by_state else _decay(form, own_step, pin(upcast(p.A[(tile.head,)])))
    for j in T.unroll(VECTOR):
        write = tile.of_value(own_step * x, j)
        if form.rate_by_state:
            step = tile.of_value(own_step, j)
            rates = states.load_keys(layout, p.A, (tile.head, tile.clamped(j)))
        else:
            head_decay = tile.of_value(own_decay, j)
        for i in T.unroll(layout.held):
            decay = _decay(form, step, rates[i]) if form.rate_by_state else head_decay
            tile.state[layout.at(i, j)] = decay * tile.state[layout.at(i, j)] + write * B[i]

    # Read it by C.
    read = states.read(tile, C)
    result = read if skip is None else read + skip * x
    return result if z is None else result * activate("silu", z, MATHS)


def _clamped(step: Expr, args: SSDArguments) -> Expr:
    """NaN stays NaN."""
    step = pin(step)
    return pin(T.Select(step < args.dt_min, args.dt_min, T.Select(step > args.dt_max, args.dt_max, step)))


def _decay(form: SSDForm, step: Expr, rate: Expr) -> Expr:
    return pin(MATHS.exp(step * (-MATHS.exp(rate) if form.rate_is_log else rate)))
