"""Merging two results of attention by their log-sum-exp. A thread takes one vector of a head."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileops.attention.kernels.call_spec import MergeCall, MergeFwdInterface
from tileops.attention.kernels.problem import VECTOR
from tileops.attention.kernels.sequences import tiles_of
from tileops.attention.kernels.softmax import log_of, merged, weighted
from tileops.core import Kernel, program
from tileops.tiles import T, pin
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import PRELUDE, wide

_THREADS = 256


class MergeStatesKernel(Kernel, MergeFwdInterface):
    """One program for a head size."""

    general = True
    replayable = True

    def __init__(self, dtype: str, width: int, overlap: bool) -> None:
        self.kernel = merge_states(dtype, width, overlap)

    @classmethod
    def entry_for(cls, call: MergeCall, config: Any = None) -> tuple[Hashable, Callable[[], Kernel]]:
        identity = dtype_name(call.dtype), call.width, call.arch >= 90
        return identity, partial(cls, *identity)

    def forward(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = torch.empty_like(out_a), torch.empty_like(lse_a)
        self.kernel.on(out)(out_a, lse_a, out_b, lse_b, out, lse, out.numel() // VECTOR)
        return out, lse


@program(EXPLICIT_PASSES, by_address=True)
def merge_states(dtype: str, width: int, overlap: bool) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        out_a: T.ptr, lse_a: T.ptr, out_b: T.ptr, lse_b: T.ptr, out: T.ptr, lse: T.ptr, count: T.int64
    ):
        outs = [vectors_at(address, VECTOR, dtype) for address in (out_a, out_b, out)]
        lses = [vectors_at(address, 1, "float32") for address in (lse_a, lse_b, lse)]
        blocks = T.cast(tiles_of(count, _THREADS), "int32")
        with T.Kernel(blocks, threads=_THREADS, name="merge_states", prelude=PRELUDE) as block:
            held = T.alloc_local((2, VECTOR), dtype)
            at = pin(T.cast(block, "int64") * _THREADS + T.cast(T.get_thread_binding(), "int64"))
            row = pin(T.truncdiv(at, width // VECTOR))
            wait_for_previous(overlap)
            if at < count:
                for side in (0, 1):
                    for i in T.vectorized(VECTOR):
                        held[side, i] = outs[side][at, i]
                parts = [(pin(lses[side][row, 0]), 1) for side in (0, 1)]
                joint, shares = merged(parts)
                for i in T.unroll(VECTOR):
                    terms = [weighted(wide(held[side, i]), parts[side], shares[side]) for side in (0, 1)]
                    held[0, i] = T.cast(terms[0] + terms[1], dtype)
                for i in T.vectorized(VECTOR):
                    outs[2][at, i] = held[0, i]
                if at == row * (width // VECTOR):
                    lses[2][row, 0] = log_of(joint)

    return main
