"""A patch embedding's few channels would be mostly padding. So a patch's width counts as channels too."""

from torch import Tensor

from tileops.convolution.kernels.call_spec import Window
from tileops.convolution.kernels.common.pack import pack, vector_of
from tileops.tiles.host import dense


def is_row_of_patches(x: Tensor, window: Window) -> bool:
    """Return whether the windows tile the width of ``x``, and fill a vector as its channels do not."""
    return (
        x.shape[1] < vector_of(x.dtype) <= window.size
        and (window.stride, window.dilation) == (window.size, 1)
        and x.shape[4] % window.size == 0
    )


def fold_width(tensor: Tensor, size: int) -> Tensor:
    """Return an image or a weight, packed, with each run of ``size`` along its width as one pixel."""
    if not tensor.permute(0, 2, 3, 4, 1).is_contiguous():
        tensor = dense(tensor)
    outer, channels, depth, height, width = tensor.shape
    packed = pack(tensor.view(outer, channels, -1, size).mT)
    return packed.view(outer, depth, height, width // size, -1).permute(0, 4, 1, 2, 3)
