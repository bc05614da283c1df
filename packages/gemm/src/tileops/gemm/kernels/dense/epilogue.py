"""The dense kernels' epilogue of one element: bias, activation, residual or gate, and rounding."""

from tileops.gemm.kernels.dense.arguments import GemmArgs, GemmVariant
from tileops.tiles import Expr, T
from tileops.tiles.activations import activate, backpropagate
from tileops.tiles.maths import maths_for

_TANH_SATURATES = -5.157855  # Below this input of tanh GELU, CUDA's float32 tanh gives exactly -1.


def apply_epilogue(variant: GemmVariant, acc: Expr, bias: Expr, extra: Expr) -> Expr:
    """Return an element of the result, from its accumulator and its elements of the optional inputs.

    Under a gate, ``extra`` is the accumulator of the up projection.
    """
    epilogue = variant.epilogue
    activation = epilogue.activation
    maths = maths_for(variant.dtype)
    if variant.scale != 1:
        acc = acc * T.float32(variant.scale)
    value = acc + T.cast(bias, "float32") if epilogue.bias else acc
    if activation and epilogue.gated:
        value = activate(activation, saturate(activation, value), maths) * extra
    elif activation and epilogue.derivative:
        value = backpropagate(activation, saturate(activation, value), T.cast(extra, "float32"), maths)
    else:
        value = activate(activation, value, maths) if activation else value
        value = value + T.cast(extra, "float32") if epilogue.extra else value
    return T.cast(value, variant.dtype)


def apply_epilogue_at(
    args: GemmArgs, batch: Expr, row: Expr, column: Expr, acc: Expr, up_acc: Expr = None
) -> Expr:
    """`apply_epilogue`, with the optional inputs read from global memory at a place inside the result."""
    bias = None if args.bias is None else args.bias[column]
    extra = up_acc if args.extra is None else args.extra[batch, row, column]
    return apply_epilogue(args.variant, acc, bias, extra)


def saturate(activation: str, value: Expr) -> Expr:
    """Where torch's tanh GELU and its slope are 0, return an input at which ours are 0 too.

    An infinite factor then makes NaN, as in torch.
    """
    if activation != "gelu_tanh":
        return value
    return T.Select(value < _TANH_SATURATES, value - 16, value)
