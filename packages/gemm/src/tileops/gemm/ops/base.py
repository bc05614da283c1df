"""What the dense ops share: their kernels, and the way from operands of any layout to a launch."""

from collections.abc import Mapping
from math import prod
from typing import ClassVar

import torch
from torch import Tensor

from tileops.core import Kernel, Op, tensor_core_roof
from tileops.core.symbolic import setting
from tileops.gemm.kernels.call_spec import Epilogue, GemmCall
from tileops.gemm.kernels.dense.cp_async import GemmCpAsyncKernel
from tileops.gemm.kernels.dense.float32 import GemmFloat32Kernel
from tileops.gemm.kernels.dense.gemv import GemvKernel
from tileops.gemm.kernels.dense.long_k import GemmLongKKernel
from tileops.gemm.kernels.dense.padded import GemmPaddedKernel
from tileops.gemm.kernels.dense.persistent import GemmTMAKernel
from tileops.gemm.kernels.dense.split_k import GemmSplitKKernel
from tileops.tiles.host import check_count


class TensorCoreOp(Op):
    """An op whose FLOPs are priced on the tensor cores, unless they are in full float32."""

    def roof_key(self) -> str:
        dtype = self.last_call.indices["T"]
        return "fp32" if dtype == torch.float32 and not _allows_tf32() else tensor_core_roof(dtype)


class DenseGemmOp(TensorCoreOp):
    """An op that is one call of a dense kernel, through an interface named ``gemm``."""

    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = {
        "gemm_tma": GemmTMAKernel,
        "gemm_split_k": GemmSplitKKernel,
        "gemv": GemvKernel,
        "gemm_cp_async": GemmCpAsyncKernel,
        "gemm_padded": GemmPaddedKernel,
        "gemm_long_k": GemmLongKKernel,
        "gemm_float32": GemmFloat32Kernel,
    }

    def _gemm(
        self,
        a: Tensor,
        b: Tensor,
        trans_a: bool,
        trans_b: bool,
        epilogue: Epilogue = Epilogue(),  # noqa: B008  (immutable)
        *fused: Tensor | None,
    ) -> Tensor:
        call, a, b = prepare_call(a, b, trans_a, trans_b, epilogue)
        d: Tensor = self.kernel_for("gemm", call)(a, b, *fused)
        return d


def dense_kernels_without(*excluded: str) -> dict[str, type[Kernel]]:
    """Return the kernels of an op that has no use for some of the usual ones."""
    return {key: kernel for key, kernel in DenseGemmOp.kernel_types.items() if key not in excluded}


def prepare_call(
    a: Tensor, b: Tensor, trans_a: bool, trans_b: bool, epilogue: Epilogue
) -> tuple[GemmCall, Tensor, Tensor]:
    """Return the call, and the operands as a kernel can read them."""
    if a.data_ptr() % 16 or not a.is_contiguous():
        a, trans_a = _readable(a, trans_a)
    if b.data_ptr() % 16 or not b.is_contiguous():
        b, trans_b = _readable(b, trans_b)
    for name, shape in (("first", a.shape), ("second", b.shape)):
        longest = max(shape[-2:]) * (shape[0] if len(shape) == 3 else 1)
        check_count(f"the {name} operand of a GEMM", "rows or columns, times any batch", longest)
    tf32 = a.dtype == torch.float32 and setting(_allows_tf32)
    return GemmCall.of(a, b, trans_a, trans_b, epilogue, tf32), a, b


def _allows_tf32() -> bool:
    """``torch.set_float32_matmul_precision`` sets this too. Its own getter raises after a mix of both."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def as_matrix(x: Tensor) -> Tensor:
    """Return ``x`` with its leading axes flattened into one."""
    *leading, width = x.shape
    return x if len(leading) == 1 else x.reshape(prod(leading), width)


def with_axes_of(x: Tensor, matrix: Tensor) -> Tensor:
    """Return ``matrix`` with the leading axes of ``x`` in place of its rows."""
    *leading, _ = x.shape
    # Autograd is not to know of this view, or it would restrict writing to the result in place.
    return matrix if len(leading) == 1 else torch.ops.aten._unsafe_view(matrix, (*leading, matrix.shape[1]))


def _readable(operand: Tensor, transposed: bool) -> tuple[Tensor, bool]:
    """Return the operand as a kernel can read it, and whether that is transposed. Copy only if need be."""
    if operand.dim() == 3 and operand.stride(0) == 0:  # One matrix for the whole batch.
        matrix = operand[0]
        if matrix.data_ptr() % 16 or not matrix.is_contiguous():
            matrix, transposed = _readable(matrix, transposed)
        return matrix.expand(operand.shape[0], -1, -1), transposed
    if operand.data_ptr() % 16 == 0:
        if _has_aligned_rows(operand):
            return operand, transposed
        flipped = operand.mT
        if flipped.is_contiguous() or _has_aligned_rows(flipped):
            return flipped, not transposed
    return operand.clone(memory_format=torch.contiguous_format), transposed


def _has_aligned_rows(operand: Tensor) -> bool:
    *batch, row, column = operand.stride()
    return column == 1 and row >= operand.shape[-1] and row % 8 == 0 and not (batch and batch[0] % 8)
