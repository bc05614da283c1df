"""Convolutions of one to three spatial axes, with a fused bias, residual and activation."""

from tileops.convolution.functional import conv1d, conv2d, conv3d
from tileops.convolution.ops.conv import ConvBwdOp, ConvFwdOp
from tileops.convolution.ops.ranks import Conv1dFwdOp, Conv2dFwdOp, Conv3dFwdOp

__all__ = [
    "Conv1dFwdOp",
    "Conv2dFwdOp",
    "Conv3dFwdOp",
    "ConvBwdOp",
    "ConvFwdOp",
    "conv1d",
    "conv2d",
    "conv3d",
]
