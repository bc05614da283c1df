"""Means over chunks of tokens, and their gradient."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from tileops.core import Kernel, shared_op
from tileops.pool.kernels.call_spec import Extents, Operands, Packed, Sliding, Windows
from tileops.pool.ops.windowed import SLIDING_KERNELS, Wanted, WindowedOp, shaped_like
from tileops.tiles.host import dense


class _ChunkedOp(WindowedOp):
    kernel_types: ClassVar[Mapping[str, type[Kernel]]] = SLIDING_KERNELS

    chunk_size: int

    def _layout(self, x: Tensor, y: Tensor, cu_seqlens: Tensor | None) -> tuple[Windows, Extents]:
        axis = Sliding(self.chunk_size, self.chunk_size) if cu_seqlens is None else Packed(self.chunk_size)
        batch, tokens, heads, width = x.shape
        return Windows((axis,)), Extents(batch, (tokens,), (y.shape[1],), heads * width)


class MeanPoolingBwdOp(_ChunkedOp):
    """The gradient of `MeanPoolingFwdOp`. Of ``x`` it reads only the shape."""

    def forward(self, grad_y: Tensor, x: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        grad_x = grad_y.new_empty(x.shape)
        self._gather(
            "mean_bwd", *self._layout(x, grad_y, cu_seqlens), Operands(grad_y, grad_x, cu_seqlens=cu_seqlens)
        )
        return grad_x


class MeanPoolingFwdOp(_ChunkedOp):
    """The mean of each ``chunk_size`` tokens of ``(batch, tokens, heads, width)``. A last chunk may be short.

    With ``cu_seqlens``, a batch of one holds packed sequences, and each starts a new chunk. Their chunks
    follow each other without a gap. The output has room for as many as any such offsets could give, and the
    rest of it is zero.
    """

    def forward(self, x: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
        output: Any = self.last_call.binding.outputs["y"]
        y = x.new_empty(output.shape)
        self._gather("mean", *self._layout(x, y, cu_seqlens), Operands(dense(x), y, cu_seqlens=cu_seqlens))
        return y

    def backward(self, wanted: Wanted, /, grad_y: Tensor, cu_seqlens: Tensor | None) -> dict[str, Tensor]:
        op = shared_op(MeanPoolingBwdOp, self.chunk_size, target=self.target)
        return {"x": op(grad_y, shaped_like(wanted["x"].shape, grad_y), cu_seqlens)}
