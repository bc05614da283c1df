"""Grouped GEMMs on awkward groups, against each row's own weight."""

import itertools
import math

import pytest
import torch

from tileops import gemm
from tileops.core import accuracy

FP8 = torch.float8_e4m3fn

# The sizes of the groups, and then of the rows that are in none.
SIZES = {
    "empty-groups": [0, 0, 70, 0, 1, 300, 0, 0],
    "eight-each": [8] * 70 + [0],
    "all-in-one": [0] * 40 + [700] + [0] * 30,
    "every-width": [*range(1, 300, 31), 513, 290],
    "no-rows": [0, 0, 9],
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])])
def device(request):
    return request.param


@pytest.fixture(params=SIZES)
def sizes(request):
    return SIZES[request.param]


def normal(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device)


def offsets_of(sizes, device):
    return torch.tensor(list(itertools.accumulate(sizes[:-1])), dtype=torch.int32, device=device)


def row_by_row(sizes, x, weight):
    groups = torch.arange(len(sizes) - 1).repeat_interleave(torch.tensor(sizes[:-1])).to(x.device)
    y = torch.einsum("mk,mnk->mn", x[: len(groups)], weight.float()[groups].to(x.dtype))
    return torch.nn.functional.pad(y, (0, 0, 0, sizes[-1]))


@pytest.mark.parametrize("transposed", [False, True])
def test_results_and_gradients(device, sizes, transposed):
    x, weight, grad = (
        normal(device, *s).bfloat16()
        for s in ((sum(sizes), 72), (len(sizes) - 1, 136, 72), (sum(sizes), 136))
    )
    x[len(x) - sizes[-1] :], grad[len(x) - sizes[-1] :] = math.nan, math.nan

    def ours(x, weight):
        matrices = weight.mT if transposed else weight.mT.contiguous()
        return gemm.grouped_mm(x, matrices, offs=offsets_of(sizes, device))

    def with_gradients(function, grad, *inputs):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        with torch.enable_grad():
            y = function(*leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, grad)

    def theirs(*inputs):
        return with_gradients(lambda x, weight: row_by_row(sizes, x, weight), *inputs)

    accuracy.expect(theirs, [grad, x, weight]).check(with_gradients(ours, grad, x, weight))


def fp8_case(device, sizes, n):
    """Return the inputs of a GEMM on FP8 blocks, and its result."""
    x, weight = (normal(device, *s).to(FP8) for s in ((sum(sizes), 256), (len(sizes) - 1, n, 256)))
    x_scale = normal(device, len(x), 2).exp()
    weight_scale = normal(device, len(weight), math.ceil(n / 128), 2).exp()
    values = x.float() * x_scale[:, torch.arange(256) // 128]
    weights = weight.float() * weight_scale[:, torch.arange(n) // 128][..., torch.arange(256) // 128]
    truth = row_by_row(sizes, values, weights)
    x[len(x) - sizes[-1] :] = math.nan
    return (x, weight, offsets_of(sizes, device), x_scale, weight_scale), truth


def is_close(y, truth):
    return ((y - truth).norm(dim=1) <= 2**-8 * truth.norm(dim=1)).all()


def test_fp8(device, sizes):
    inputs, truth = fp8_case(device, sizes, 136)
    assert is_close(gemm.grouped_fp8_linear(*inputs), truth)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("n", [72, 392])
def test_fp8_in_every_config(sizes, n):
    inputs, truth = fp8_case("cuda", sizes, n)
    op = gemm.GroupedGemmFP8FwdOp()
    op(*inputs)
    (choice,) = op.last_call.choices
    configs = choice.kernel_type.candidates(choice.call)
    assert any(config.unswapped for config in configs)
    for config in configs:
        assert is_close(choice.kernel_type.entry_for(choice.call, config)[1]()(*inputs, None), truth), config


def test_gated_fp8(device, sizes):
    inputs, both = fp8_case(device, sizes, 512 if device == "cuda" else 256)
    gate, up = both.chunk(2, 1)
    truth = (gate / (1 + torch.exp(-gate)) * up).unflatten(1, (-1, 128))
    y, scale = gemm.grouped_gated_fp8_linear(*inputs)
    torch.testing.assert_close(scale, truth.abs().amax(2).clamp(min=2.0**-100) / 448, rtol=2**-8, atol=0)
    # Half a step of FP8, and the tensor cores' error at the scale of the group.
    error = (y.float().unflatten(1, (-1, 128)) * scale[..., None] - truth).abs()
    assert (error <= 2**-4 * truth.abs() + scale[..., None]).all()


@pytest.mark.gpu
@pytest.mark.full
def test_one_graph_serves_any_groups_and_ctas_take_many_tiles():
    x, weight = normal("cuda", 3000, 72).bfloat16(), normal("cuda", 3, 5000, 72).bfloat16()
    op, graph, offsets = gemm.GroupedGemmFwdOp(), torch.cuda.CUDAGraph(), offsets_of([1, 1, 1, 0], "cuda")
    op(x, weight, offsets)
    with torch.cuda.graph(graph):
        y = op(x, weight, offsets)
    for sizes in ([1000, 1000, 1000, 0], [0, 2999, 0, 1], [5, 0, 700, 2295]):
        offsets.copy_(offsets_of(sizes, "cuda"))
        graph.replay()
        accuracy.expect(op.reference, [x, weight, offsets]).check(y)
