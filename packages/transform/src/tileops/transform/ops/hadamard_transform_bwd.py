"""`HadamardTransformBwdOp`."""

from torch import Tensor

from tileops.core import Op
from tileops.transform.ops.hadamard_transform import HadamardTransformFwdOp


class HadamardTransformBwdOp(Op):
    """The same transform of the gradient, as the matrix is symmetric."""

    scale: float = 1.0

    def __post_init__(self) -> None:
        self.transform = HadamardTransformFwdOp(self.scale, target=self.target)

    def forward(self, grad_y: Tensor) -> Tensor:
        grad_x: Tensor = self.transform(grad_y)
        return grad_x
