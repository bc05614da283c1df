"""The convolutions against cuDNN, which tries its algorithms, in both memory formats.

A row in channels last has cuDNN in channels first as a peer too, on copies that are made before the timing.
So its ratio is against cuDNN in the format best for it. One in channels first has only peers in that format.
In float32 both sides have full precision, or both TF32.
"""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional

from tileops import bench
from tileops.convolution import Conv1dFwdOp, Conv2dFwdOp, Conv3dFwdOp, ConvBwdOp, ConvFwdOp
from tileops.core import accuracy

FORWARD = bench.cases(Conv1dFwdOp) + bench.cases(Conv2dFwdOp) + bench.cases(Conv3dFwdOp)
IN_MEMORY = bench.cases(ConvFwdOp) + bench.cases(ConvBwdOp)


@pytest.fixture(autouse=True)
def cudnn_benchmark(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def channels_first(tensor):
    return tensor.contiguous()


class ChannelsLast(bench.Case):
    """A workload whose inputs of these names have their channels innermost, as after ``model.to(...)``."""

    def __init__(self, case, names):
        some = [
            one.name for one in case.binding.spec.inputs if one.optional and case.binding.inputs[one.name]
        ]
        values = {**case.arguments, **case.binding.indices}
        super().__init__(
            case.op_type, values, some=some, id=f"{case.id}-channels-last", group="channels-last"
        )
        self.names = names

    def inputs(self, device="cuda"):
        named = zip(self.binding.inputs, super().inputs(device), strict=True)
        return [channels_last(t) if t is not None and name in self.names else t for name, t in named]


class InTF32(ChannelsLast):
    """A float32 workload on values that TF32 holds, and checked to its precision."""

    def __init__(self, case, names):
        super().__init__(case, names)
        self.id += "-tf32"
        self.reference = lambda *inputs: accuracy.no_finer_than(torch.float16, case.reference(*inputs))

    def inputs(self, device="cuda"):
        return [None if tensor is None else tensor.half().float() for tensor in super().inputs(device)]


def on_copies(function, convert):
    """The timer calls a peer on each set of inputs before it captures, so the copies are made only then."""
    copies = {}

    def peer(*inputs):
        key = inputs[0].data_ptr()
        if key not in copies:  # The inputs are kept, so that no others get their address.
            copies[key] = inputs, [t if t is None or t.dim() < 3 else convert(t) for t in inputs]
        return function(*copies[key][1])

    return peer


def cudnn_forward(case):
    """Sequences go in as images of one row, since torch would copy them to channels first."""
    activation = case.arguments["activation"]
    stride, padding, dilation, groups = (
        case.arguments[n] for n in ("stride", "padding", "dilation", "groups")
    )

    def peer(x, weight, bias, residual):
        if x.dim() == 3:
            x, weight = (
                t.mT[:, None].permute(0, 3, 1, 2) if t.stride(1) == 1 else t[:, :, None] for t in (x, weight)
            )
            pads = padding if isinstance(padding, str) else (0, padding)
            y = functional.conv2d(x, weight, bias, (1, stride), pads, (1, dilation), groups)[:, :, 0]
        else:
            convolve = functional.conv2d if x.dim() == 4 else functional.conv3d
            y = convolve(x, weight, bias, stride, padding, dilation, groups)
        y = y if residual is None else y + residual
        return y if activation is None else getattr(functional, activation)(y)

    return peer


def cudnn_fused_relu(case):
    """cuDNN's own fusion of bias, residual and ReLU."""
    window = [[case.arguments[name]] * 2 for name in ("stride", "padding", "dilation")]

    def peer(x, weight, bias, residual):
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, *window, case.arguments["groups"])
        return torch.cudnn_convolution_add_relu(
            x, weight, residual, 1, bias, *window, case.arguments["groups"]
        )

    return peer


def cudnn_in_memory(case, convert):
    """The peer of `ConvFwdOp` or `ConvBwdOp`. A row of one frame is a 2D convolution to cuDNN."""
    arguments, sizes = case.arguments, case.binding.indices
    axes = 2 if sizes["D"] == 1 else 3
    dilation = arguments["dilation"][-axes:]
    padding = arguments["padding"][-axes:]
    if arguments["padding"] == "same":
        kernel = [sizes[name] for name in ("KD", "KH", "KW")][-axes:]
        padding = [step * (size - 1) // 2 for size, step in zip(kernel, dilation, strict=True)]
    window = arguments["stride"][-axes:], padding, dilation, False, [0] * axes, arguments["groups"]

    def volume(tensor):
        return tensor if tensor is None or axes == 3 else tensor[:, :, None]

    def forward(x, weight):
        return volume(torch.ops.aten.convolution(x, weight, None, *window)).movedim(1, -1)

    def backward(grad_y, x, weight):
        needs = [arguments[f"needs_{name}"] for name in ("x", "weight", "bias")]
        grads = torch.ops.aten.convolution_backward(grad_y, x, weight, [len(weight)], *window, needs)
        grad_x, grad_weight, grad_bias = (
            grad if need else None for grad, need in zip(grads, needs, strict=True)
        )
        return (
            grad_x if grad_x is None else volume(grad_x).movedim(1, -1),
            volume(grad_weight),
            grad_bias,
            None,
        )

    function = on_copies(forward if case.op_type is ConvFwdOp else backward, convert)

    def peer(*inputs):
        *images, weight, _bias, _residual = inputs
        tensors = *(image.movedim(-1, 1) for image in images), weight
        return function(*(tensor if axes == 3 else tensor[:, :, 0] for tensor in tensors))

    return peer


IMAGES = "x", "weight", "residual"
IN_TF32 = [InTF32(case, IMAGES) for case in FORWARD if case.binding.indices["T"] == torch.float32]


@pytest.mark.parametrize("case", [*FORWARD, *(ChannelsLast(c, IMAGES) for c in FORWARD), *IN_TF32], ids=str)
def test_forward(case):
    peers = {"cudnn": cudnn_forward(case), "compiled": case.compiled(cudnn_forward(case))}
    if isinstance(case, ChannelsLast):
        peers["cudnn-channels-first"] = on_copies(cudnn_forward(case), channels_first)
    if case.arguments["activation"] == "relu":
        peers["cudnn-fused"] = cudnn_fused_relu(case)
    with nullcontext() if case in IN_TF32 else accuracy.without_tf32():
        bench.Runner(case.op_type(**case.arguments), case).compare(peers)


@pytest.mark.parametrize("case", [ChannelsLast(case, ("weight",)) for case in IN_MEMORY], ids=str)
def test_forward_alone_and_backward(case):
    peers = {
        "cudnn": cudnn_in_memory(case, channels_last),
        "cudnn-channels-first": cudnn_in_memory(case, channels_first),
    }
    bench.Runner(case.op_type(**case.arguments), case).compare(peers)
