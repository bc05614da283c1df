"""The family against torch's own kernels and torch.compile, in the memory format of each row."""

import pytest
import torch

from tileops import bench, pool

CASES = [
    *bench.cases(pool.AvgPool1dFwdOp),
    *bench.cases(pool.AvgPool2dFwdOp),
    *bench.cases(pool.AvgPool3dFwdOp),
    *bench.cases(pool.MaxPool1dFwdOp),
    *bench.cases(pool.MaxPool2dFwdOp),
    *bench.cases(pool.MaxPool3dFwdOp),
    *bench.cases(pool.MaxPool1dIndicesFwdOp),
    *bench.cases(pool.MaxPool2dIndicesFwdOp),
    *bench.cases(pool.MaxPool3dIndicesFwdOp),
    *bench.cases(pool.PoolBwdOp),
    *bench.cases(pool.AdaptiveAvgPool2dFwdOp),
    *bench.cases(pool.AdaptiveMaxPool2dFwdOp),
    *bench.cases(pool.AdaptiveMaxPool2dIndicesFwdOp),
    *bench.cases(pool.AdaptivePool2dBwdOp),
    *bench.cases(pool.MeanPoolingFwdOp),
    *bench.cases(pool.MeanPoolingBwdOp),
]


def max_pool_backward(case):
    """Torch's own kernel. The reference scatters, which is slower."""
    params = case.arguments
    window = [params.get(name) for name in ("kernel_size", "stride", "padding", "dilation")]

    def backward(*inputs):
        grad_y, x, indices = (t.movedim(-1, 1) if params["channels_last"] else t for t in inputs)
        if case.op_type is pool.AdaptivePool2dBwdOp:
            grad_x = torch.ops.aten.adaptive_max_pool2d_backward(grad_y, x, indices)
        elif x.shape[2] == 1:
            rest = *(ints[1:] for ints in window), params["ceil_mode"], indices.squeeze(2)
            grad_x = torch.ops.aten.max_pool2d_with_indices_backward(
                grad_y.squeeze(2), x.squeeze(2), *rest
            ).unsqueeze(2)
        else:
            grad_x = torch.ops.aten.max_pool3d_with_indices_backward(
                grad_y, x, *window, params["ceil_mode"], indices
            )
        return grad_x.movedim(1, -1) if params["channels_last"] else grad_x

    return backward


@pytest.mark.parametrize("case", CASES, ids=str)
def test_pool(case):
    eager = max_pool_backward(case) if case.binding.inputs.get("indices") else case.reference
    peers = {"torch": eager, "torch.compile": case.compiled(eager)}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)
