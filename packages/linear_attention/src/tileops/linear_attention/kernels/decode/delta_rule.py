"""One token of Gated DeltaNet or KDA, on the schedule of `state`.

Each warp works out the norms and gates of its head for itself, while its loads of the state are in flight.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, program
from tileops.linear_attention.kernels.call_spec import L2_EPS, DecodeCall, DecodeForm, DecodeFwdInterface
from tileops.linear_attention.kernels.decode import state as states
from tileops.linear_attention.kernels.decode.state import MATHS, VECTOR, Pool, StateLayout, Tile
from tileops.tiles import Buffer, Expr, T, macro, pin
from tileops.tiles.arguments import Float32, Int32, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.maths import upcast
from tileops.tiles.strided import Strided, View, vectorizable


class DeltaRuleDecodeKernel(Kernel, DecodeFwdInterface):
    """The kernel for any head size, and either layout of the state."""

    replayable = True

    def __init__(self, form: DecodeForm, config: StateLayout, pdl: bool, factors: tuple[float, ...]) -> None:
        self.init_config(config)
        self._program = delta_rule_decode(form, config, pdl)
        self._by_key = form.gate_by_key
        self._factors = factors

    @classmethod
    def candidates(cls, call: DecodeCall) -> Sequence[StateLayout]:
        return states.layouts(call.key_size, call.value_size, call.v_first, call.is_small)

    @classmethod
    def pdl_for(cls, call: DecodeCall) -> bool:
        return call.arch >= 90

    @classmethod
    def factors_for(cls, call: DecodeCall) -> tuple[float, ...]:
        return call.scale, call.beta_scale, call.lower_bound

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        state: Tensor,
        slots: Tensor | None,
        A_log: Tensor | None,
        dt_bias: Tensor | None,
    ) -> Tensor:
        o = v.new_empty(v.shape)
        if not v.numel():
            return o
        q, k = vectorizable(q, VECTOR), vectorizable(k, VECTOR)
        if self._by_key:
            g = vectorizable(g, VECTOR)
            dt_bias = None if dt_bias is None else dt_bias.view(g.shape[1:])
        tensors = _Tensors(*map(Strided.of, (q, k, v, g, beta, A_log, dt_bias, o)))
        with states.updating(self.config, state, slots, v.shape[0]) as pool:
            arguments = _Arguments(pool, tensors, v.shape[1] // k.shape[1], *self._factors)
            self._program.on(v)(*flatten(arguments))
        return o


class _Tensors(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    g: Strided
    beta: Strided
    A_log: Strided
    dt_bias: Strided
    o: Strided


class _Arguments(NamedTuple):
    pool: Pool
    tensors: _Tensors
    group: Int32
    scale: Float32
    beta_scale: Float32
    lower_bound: Float32


@dataclass(frozen=True)
class _Params:
    form: DecodeForm
    args: _Arguments
    q: View
    k: View
    v: View
    g: View
    beta: View
    A_log: View
    dt_bias: View


@program(EXPLICIT_PASSES, by_address=True)
def delta_rule_decode(form: DecodeForm, layout: StateLayout, pdl: bool) -> Any:
    def gates(tensor: Strided, dtype: str, rank: int) -> View:
        return tensor.vectors(dtype, rank + 1, VECTOR) if form.gate_by_key else tensor.elements(dtype, rank)

    def body(args: _Arguments) -> None:
        tensors = args.tensors
        params = _Params(
            form,
            args,
            q=tensors.q.vectors(form.dtype, 3, VECTOR),
            k=tensors.k.vectors(form.dtype, 3, VECTOR),
            v=tensors.v.elements(form.dtype, 3),
            g=gates(tensors.g, form.gate_dtype, 2),
            beta=tensors.beta.elements(form.beta_dtype, 2),
            A_log=tensors.A_log.elements(form.rate_dtype or "float32", 1),
            dt_bias=gates(tensors.dt_bias, form.bias_dtype or "float32", 1),
        )
        out = tensors.o.elements(form.dtype, 3)
        dtypes = "float32", form.slot_dtype
        states.decode_kernel(layout, args.pool, dtypes, out, partial(_step, params), pdl, "delta_rule_decode")

    return prim_func(_Arguments, body)


@macro
def _step(p: _Params, tile: Tile) -> Expr:
    form = p.form
    layout = tile.layout
    row = tile.sequence, tile.head

    # Load the token.
    key_row = tile.sequence, pin(T.truncdiv(tile.head, p.args.group))
    q = states.load_keys(layout, p.q, key_row)
    k = states.load_keys(layout, p.k, key_row)
    v = pin(upcast(p.v[(*row, tile.own)]))
    beta = pin(upcast(p.beta[row]))
    rate = pin(MATHS.exp(upcast(p.A_log[(tile.head,)]))) if form.rate_dtype is not None else 1.0

    # Decay the state.
    if form.gate_by_key:
        gates = states.load_keys(layout, p.g, row)
        biases = states.load_keys(layout, p.dt_bias, (tile.head,)) if form.bias_dtype is not None else None
        for i in T.unroll(layout.held):
            decay = _decay(p, gates[i] if biases is None else gates[i] + biases[i], rate)
            for j in T.unroll(VECTOR):
                tile.state[layout.at(i, j)] *= decay
    else:
        gate = (
            upcast(p.g[row]) + upcast(p.dt_bias[(tile.head,)])
            if form.bias_dtype is not None
            else upcast(p.g[row])
        )
        decay = _decay(p, gate, rate)
        for i in T.unroll(layout.held * VECTOR):
            tile.state[i] *= decay

    # Write what the state does not yet predict from the key.
    if form.l2norm:
        _normalise(layout, q, k)
    strength = pin(p.args.beta_scale * MATHS.sigmoid(beta)) if form.beta_sigmoid else beta
    own_write = pin(strength * (v - states.read(tile, k)))
    for j in T.unroll(VECTOR):
        write = tile.of_value(own_write, j)
        for i in T.unroll(layout.held):
            tile.state[layout.at(i, j)] += k[i] * write

    # Read it by the query.
    return states.read(tile, q) * p.args.scale


def _decay(p: _Params, gate: Expr, rate: Expr) -> Expr:
    if p.form.gate == "softplus":
        gate = -rate * states.softplus(pin(gate))
    elif p.form.gate == "sigmoid":
        gate = p.args.lower_bound * MATHS.sigmoid(rate * gate)
    return pin(MATHS.exp(gate))


@macro
def _normalise(layout: StateLayout, q: Buffer, k: Buffer) -> None:
    squares = T.alloc_local((2,), "float32")
    T.clear(squares)
    for i in T.unroll(layout.held):
        squares[0] += q[i] * q[i]
        squares[1] += k[i] * k[i]
    states.sum_over_keys(layout, squares)
    for at, vector in tuple(enumerate((q, k))):
        factor = pin(T.rsqrt(squares[at] + L2_EPS))
        for i in T.unroll(layout.held):
            vector[i] *= factor
