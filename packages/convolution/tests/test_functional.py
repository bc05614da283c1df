"""The plain functions as stand-ins for torch's: arguments, memory formats, autograd and errors."""

import pytest
import torch
from torch.nn import functional

from tileops.convolution import conv1d, conv2d, conv3d
from tileops.core import accuracy

FUNCTIONS = {1: (conv1d, functional.conv1d), 2: (conv2d, functional.conv2d), 3: (conv3d, functional.conv3d)}


def randn(*shape, device="cpu", grad=False):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(device).requires_grad_(grad)


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", FUNCTIONS)
@pytest.mark.parametrize(
    "arguments",
    [(), ([2], [1], [2], 2), (1, "same", 3), (2, "valid")],
    ids=["defaults", "lists", "same", "valid"],
)
def test_it_takes_torchs_arguments_with_or_without_a_batch(rank, arguments, device):
    ours, theirs = FUNCTIONS[rank]
    inputs = 2 if len(arguments) == 4 else 4
    x, weight, bias = (
        randn(*s, device=device) for s in ((2, 4, *[6] * rank), (6, inputs, *[2] * rank), (6,))
    )
    for image in (x, x[0]):
        expected = accuracy.expect(lambda *tensors: theirs(*tensors, *arguments), [image, weight, bias])
        expected.check(ours(image, weight, bias, *arguments))


@pytest.mark.parametrize("rank", FUNCTIONS)
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["first", "last"])
def test_the_result_and_the_gradient_keep_the_inputs_format(rank, layout, device):
    x = layout(randn(2, 8, *[5] * rank, device=device)).requires_grad_()
    y = FUNCTIONS[rank][0](x, randn(16, 8, *[3] * rank, device=device), padding=1)
    assert y.stride() == layout(y).stride()
    (grad,) = torch.autograd.grad(y, x, torch.ones(y.shape, device=device))
    assert grad.stride() == x.stride()


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last], ids=["first", "last"])
def test_the_result_may_be_changed_in_place(layout, device):
    def gradients(convolve, x, weight):
        leaves = layout(x).detach().requires_grad_(), weight.detach().requires_grad_()
        with torch.enable_grad():
            y = convolve(*leaves, padding=1).tanh_()
            return torch.autograd.grad(y, leaves, torch.ones_like(y))

    inputs = [randn(2, 8, 5, 5, device=device), randn(16, 8, 3, 3, device=device) / 8]
    accuracy.expect(lambda *tensors: gradients(functional.conv2d, *tensors), inputs).check(
        gradients(conv2d, *inputs)
    )


def test_one_graph_keeps_the_format_at_every_size(device):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def layer(x, weight):
        return conv2d(x, weight, None, 2, 1, activation="silu")

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    weight = randn(16, 8, 3, 3, device=device, grad=True)
    for batch, height, width in (2, 9, 11), (5, 14, 21):
        x = channels_last(randn(batch, 8, height, width, device=device)).requires_grad_()
        y, eager = compiled(x, weight), layer(x, weight)
        assert y.is_contiguous(memory_format=torch.channels_last)
        found, expected = ([out, *torch.autograd.grad(out.sum(), (x, weight))] for out in (y, eager))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert len(graphs) == 1


def test_it_follows_autocast():
    x, weight, bias = randn(2, 4, 6, 6), randn(6, 4, 3, 3, grad=True), randn(6)
    with torch.autocast("cpu", torch.bfloat16):
        y, expected = conv2d(x, weight, bias), functional.conv2d(x, weight, bias)
    torch.testing.assert_close(y, expected)
    assert torch.autograd.grad(y.sum(), weight)[0].dtype == torch.float32


def test_an_empty_batch_has_gradients_of_zero(device):
    weight, bias = randn(6, 4, 3, 3, device=device, grad=True), randn(6, device=device, grad=True)
    y = conv2d(randn(0, 4, 6, 6, device=device), weight, bias, activation="relu")
    assert y.shape == (0, 6, 4, 4)
    assert not any(grad.any() for grad in torch.autograd.grad(y.sum(), (weight, bias)))


@pytest.mark.parametrize(
    ("x", "weight", "options", "message"),
    [
        ((1, 4, 6, 6), (6, 4, 3, 3), {"stride": 0}, "stride"),
        ((1, 4, 6, 6), (6, 4, 3, 3), {"stride": (1, 1, 1)}, "stride"),
        ((1, 4, 6, 6), (6, 4, 3, 3), {"padding": -1}, "padding"),
        ((1, 4, 6, 6), (6, 4, 3, 3), {"padding": "full"}, "padding"),
        ((1, 4, 6, 6), (6, 4, 3, 3), {"padding": "same", "stride": 2}, "same"),
        ((1, 4, 6, 6), (6, 4, 3, 3), {"dilation": 0}, "dilation"),
        ((1, 4, 6, 6), (6, 4, 3, 3), {"groups": 0}, "groups"),
        ((1, 4, 6, 6), (6, 1, 3, 3), {"groups": 4}, "groups"),
        ((1, 4, 6, 6), (6, 3, 3, 3), {}, "'weight' must have shape"),
        ((1, 4, 2, 6), (6, 4, 3, 3), {}, "'x' has shape"),
        ((1, 4, 6, 6), (6, 4, 3, 3), {"activation": "tanh"}, "activation"),
        ((1, 4, 6, 6), (6, 4, 3, 3), {"stride": 200}, "32768"),
        ((1, 4, 6, 6), (6, 4, 1, 1), {"dilation": 2**25}, r"2 \*\* 24"),
        ((1, 1, 2**16, 2**15), (1, 1, 1, 1), {}, "2000000000"),
    ],
)
def test_bad_input_is_refused(x, weight, options, message):
    with pytest.raises((TypeError, ValueError), match=f"Conv2dFwdOp.*{message}"):
        conv2d(torch.empty(x, device="meta"), torch.empty(weight, device="meta"), **options)
