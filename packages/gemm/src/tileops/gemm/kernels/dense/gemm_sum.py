"""The sum of several GEMMs in one accumulator: the persistent schedule, whose K steps run through them all.

No partial result goes through memory, as it would if each GEMM added the one before in its epilogue.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from tileops.core import Kernel, per_bucket, program
from tileops.gemm.kernels.call_spec import MAX_TERMS, GemmSumCall, GemmSumFwdInterface
from tileops.gemm.kernels.common import cost_model
from tileops.gemm.kernels.dense import persistent
from tileops.gemm.kernels.dense.arguments import (
    Columns,
    GemmArgs,
    GemmLaunch,
    GemmVariant,
    Strides,
    make_args,
    make_operand,
)
from tileops.gemm.kernels.dense.base import operand_strides
from tileops.gemm.kernels.dense.persistent import BLOCK_K, GemmTMAKernel, PersistentConfig
from tileops.tiles import Buffer, Expr, T, ceil_div, macro, pin
from tileops.tiles.arguments import Int32, Int64, Pointer, flatten, prim_func
from tileops.tiles.language import EXPLICIT_PASSES
from tileops.tiles.mainloop import Mainloop


class _Term(NamedTuple):
    a: Pointer
    b: Pointer
    k: Int32
    b_row_stride: Int64


class _Arguments(NamedTuple):
    d: Pointer
    bias: Pointer
    extra: Pointer
    m: Int32
    n: Int32
    sm_count: Int32
    block_n: Int32
    first: _Term
    second: _Term
    third: _Term
    fourth: _Term


class GemmSumKernel(Kernel, GemmSumFwdInterface):
    """The persistent TMA and WGMMA schedule, with a pair of tensor maps for each term."""

    supported_archs = (90,)
    replayable = True
    by_bucket = True

    def __init__(self, variant: tuple[GemmVariant, int], config: PersistentConfig, sm_count: int) -> None:
        self.init_config(config)
        self.kernel = gemm_sum(*variant, config)
        self._trans_b = variant[0].trans_b
        self._sm_count = sm_count

    @classmethod
    def variant_for(cls, call: GemmSumCall) -> tuple[GemmVariant, int]:
        return GemmTMAKernel.variant_for(call), call.terms

    @classmethod
    def config_for(cls, call: GemmSumCall) -> PersistentConfig:
        return GemmTMAKernel.config_for(call)

    def forward(
        self, operands: Sequence[tuple[Tensor, Tensor]], bias: Tensor | None, extra: Tensor | None
    ) -> Tensor:
        terms = [_Term(a, b, a.shape[1], operand_strides(b, 1).row) for a, b in operands]
        a, b = operands[0]
        m, n = a.shape[0], b.shape[0 if self._trans_b else 1]
        block_n = _block_n(m, self.config.block_ns, self._sm_count, n, sum(term.k for term in terms))
        d = a.new_empty(m, n)
        terms += [_Term(None, None, 0, 0)] * (MAX_TERMS - len(terms))
        self.kernel.on(a)(*flatten(_Arguments(d, bias, extra, m, n, self._sm_count, block_n, *terms)))
        return d


@per_bucket
def _block_n(m: int, block_ns: range, sm_count: int, n: int, k: int) -> int:
    return cost_model.best_persistent_block_n(cost_model.Sizes(sm_count, 1, m, n, k), block_ns)[1]


@program(EXPLICIT_PASSES, by_address=True)
def gemm_sum(variant: GemmVariant, terms: int, config: PersistentConfig) -> Any:
    def body(launch: _Arguments) -> None:
        args = make_args(variant, _first_gemm(launch))
        others = launch.second, launch.third, launch.fourth
        operands = [_operands_of(args, term) for term in others[: terms - 1]]
        persistent.schedule(args, config, _ConcatenatedK((_Operands(args.a, args.b, args.k), *operands)))

    return prim_func(_Arguments, body)


class _Operands(NamedTuple):
    a: Buffer
    b: Buffer
    k: Expr


def _strides(term: _Term) -> tuple[Strides, Strides]:
    return Strides(T.int64(0), T.cast(term.k, "int64")), Strides(T.int64(0), term.b_row_stride)


def _first_gemm(launch: _Arguments) -> GemmLaunch:
    term = launch.first
    a_strides, b_strides = _strides(term)
    return GemmLaunch(
        a=term.a,
        extra=launch.extra,
        columns=Columns(term.b, launch.d, launch.bias, launch.n),
        batch=T.int32(1),
        m=launch.m,
        k=term.k,
        a_strides=a_strides,
        b_strides=b_strides,
        d_strides=Strides(0, 0),
        sm_count=launch.sm_count,
        dynamic_block=launch.block_n,
    )


def _operands_of(first: GemmArgs, term: _Term) -> _Operands:
    variant = first.variant
    a_strides, b_strides = _strides(term)
    b_shape = (first.n, term.k) if variant.trans_b else (term.k, first.n)
    a = make_operand(variant, term.a, first.batch, (first.m, term.k), a_strides)
    return _Operands(a, make_operand(variant, term.b, first.batch, b_shape, b_strides), term.k)


@dataclass(frozen=True)
class _ConcatenatedK:
    """The `persistent.VariableK` of a sum. TMA fills each term's last K step with zeros."""

    gemms: tuple[_Operands, ...]

    def k_steps(self, batch: Expr) -> Expr:
        return pin(sum(ceil_div(gemm.k, BLOCK_K) for gemm in self.gemms))

    def load(self, mainloop: Mainloop, batch: Expr, row: Expr, column: Expr) -> None:
        for gemm in self.gemms:
            own = replace(
                mainloop, a=replace(mainloop.a, tensor=gemm.a), b=replace(mainloop.b, tensor=gemm.b)
            )
            _load_term(own, gemm.k, row, column)


@macro
def _load_term(mainloop: Mainloop, k: Expr, row: Expr, column: Expr) -> None:
    for step in T.unroll(ceil_div(k, BLOCK_K), unroll_factor=1):
        mainloop.load((0, row), (0, column), step * BLOCK_K)
