"""What the family's ops share."""

import torch
from torch import Tensor

from tileops.core import Kernel, Op
from tileops.sampling.kernels.call_spec import RowsCall
from tileops.tiles.host import check_count


class RowsOp(Op):
    """An op without params, which is one kernel call through an interface named ``rows``."""

    def _kernel(self, values: Tensor, rows: int, indices: Tensor | None = None) -> Kernel:
        for what, count in (("rows", rows), ("tokens in a row", values.shape[-1])):
            check_count(self.spec.name, what, count)
        call = RowsCall(
            rows=rows,
            width=values.shape[-1],
            dtype=values.dtype,
            index_dtype=torch.int32 if indices is None else indices.dtype,
            device=values.device,
        )
        return self.kernel_for("rows", call)
