"""Merging two results of attention by their LSE. A thread takes one vector of a head."""

from typing import Any

import torch
from torch import Tensor

from tileops.attention.kernels.call_spec import MergeFwdInterface
from tileops.attention.kernels.common.arguments import VECTOR
from tileops.core import Kernel, program
from tileops.tiles import T, ceil_div, pin
from tileops.tiles.host import dtype_name
from tileops.tiles.language import EXPLICIT_PASSES, vectors_at, wait_for_previous
from tileops.tiles.maths import PRELUDE, upcast
from tileops.tiles.online_softmax import Normalizer, merge, weighted

_THREADS = 256


class MergeStatesKernel(Kernel, MergeFwdInterface):
    """One program for a head size."""

    general = True
    replayable = True

    def __init__(self, dtype: torch.dtype, width: int, arch: int) -> None:
        self.kernel = merge_states(dtype_name(dtype), width, pdl=arch >= 90)

    def forward(self, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(out_a)
        lse = torch.empty_like(lse_a)
        self.kernel.on(out)(out_a, lse_a, out_b, lse_b, out, lse, out.numel() // VECTOR)
        return out, lse


@program(EXPLICIT_PASSES, by_address=True)
def merge_states(dtype: str, value_dim: int, pdl: bool) -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def main(  # type: ignore[no-untyped-def]
        out_a: T.ptr, lse_a: T.ptr, out_b: T.ptr, lse_b: T.ptr, out: T.ptr, lse: T.ptr, vectors: T.int64
    ):
        part_outs = [vectors_at(address, VECTOR, dtype) for address in (out_a, out_b)]
        part_lses = [vectors_at(address, 1, "float32") for address in (lse_a, lse_b)]
        joint_out = vectors_at(out, VECTOR, dtype)
        joint_lse = vectors_at(lse, 1, "float32")
        ctas = T.cast(ceil_div(vectors, _THREADS), "int32")
        with T.Kernel(ctas, threads=_THREADS, name="merge_states", prelude=PRELUDE) as cta_index:
            values = T.alloc_local((2, VECTOR), dtype)
            vector = pin(T.cast(cta_index, "int64") * _THREADS + T.cast(T.get_thread_binding(), "int64"))
            row = pin(T.truncdiv(vector, value_dim // VECTOR))
            wait_for_previous(pdl)
            if vector < vectors:
                for j in (0, 1):
                    for i in T.vectorized(VECTOR):
                        values[j, i] = part_outs[j][vector, i]
                parts = [Normalizer(pin(part_lses[j][row, 0]), 1) for j in (0, 1)]
                joint, weights = merge(parts)
                for i in T.unroll(VECTOR):
                    terms = [weighted(upcast(values[j, i]), parts[j], weights[j]) for j in (0, 1)]
                    values[0, i] = T.cast(terms[0] + terms[1], dtype)
                for i in T.vectorized(VECTOR):
                    joint_out[vector, i] = values[0, i]
                if vector == row * (value_dim // VECTOR):
                    joint_lse[row, 0] = joint.lse

    return main
