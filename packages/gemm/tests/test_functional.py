"""The plain functions, as a model would use them."""

import subprocess
import sys

import pytest
import torch

from tileops.gemm import bmm, linear, lora_linear, matmul, mm

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def whole(*shape, device, dtype=torch.bfloat16):
    """Small whole numbers, whose GEMMs here are exact in any order."""
    return torch.randint(-2, 3, shape, device=device).to(dtype)


@pytest.mark.parametrize("device", DEVICES)
def test_they_take_the_arguments_of_torch(device):
    x, weight, bias = whole(2, 8, 16, device=device), whole(24, 16, device=device), whole(24, device=device)
    assert torch.equal(mm(input=x[0], mat2=weight.T), torch.mm(x[0], weight.T))
    assert torch.equal(bmm(input=x, mat2=x.mT), torch.bmm(x, x.mT))
    assert torch.equal(linear(input=x, weight=weight, bias=bias), torch.nn.functional.linear(x, weight, bias))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [False, True])
def test_float32_weights_train_under_autocast(device, compiled):
    def ours(x, weight, bias):
        return linear(x, weight, bias, activation="relu")

    def theirs(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias).relu()

    shapes = (2, 8, 16), (24, 16), (24,)
    leaves = [whole(*shape, device=device, dtype=torch.float32).requires_grad_() for shape in shapes]
    results = []
    for layer in (torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours, theirs):
        with torch.autocast(device, torch.bfloat16):
            y = layer(*leaves)
        results.append([y, *torch.autograd.grad(y.sum(), leaves)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_residual_keeps_its_precision_under_autocast(device, dtype):
    x, weight = (whole(*shape, device=device, dtype=torch.float32) for shape in ((2, 8, 16), (24, 16)))
    residual = (whole(2, 8, 24, device=device, dtype=torch.float32) * (1 + 2**-10)).to(dtype)
    with torch.autocast(device, torch.bfloat16):
        expected = residual + torch.nn.functional.linear(x, weight)
        torch.testing.assert_close(linear(x, weight, residual=residual), expected, rtol=0, atol=0)
        with pytest.raises(ValueError, match="residual"):
            linear(x, weight, residual=residual[:1])


@pytest.mark.parametrize("device", DEVICES)
def test_a_gradient_can_be_differentiated(device):
    a, b = (whole(8, 8, device=device).requires_grad_() for _ in "ab")

    def penalty(multiply):
        (grad_a,) = torch.autograd.grad(multiply(a, b).sum(), a, create_graph=True)
        return torch.autograd.grad((grad_a * a).sum(), b)[0]

    assert torch.equal(penalty(mm), penalty(torch.mm))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_input_that_cannot_be_flattened_in_place_stays_right(device, mode):
    weight = whole(24, 16, device=device).requires_grad_()
    for _ in range(40):
        x = whole(4, 6, 16, device=device)[:, :-1]
        with mode():
            assert torch.equal(linear(x, weight), torch.nn.functional.linear(x, weight))


@pytest.mark.parametrize("device", DEVICES)
def test_a_matrix_of_odd_sizes_that_a_batch_shares(device):
    a, b = whole(5, 7, 9, device=device), whole(11, 9, device=device).T.expand(5, 9, 11)
    assert torch.equal(bmm(a, b), torch.bmm(a, b))


@pytest.mark.parametrize("device", DEVICES)
def test_a_gradient_that_torch_knows_to_be_zero_has_no_memory(device):
    a = whole(16, 16, device=device).requires_grad_()
    torch.sgn(linear(a, a)).sum().backward()
    assert torch.equal(a.grad, torch.zeros_like(a))


@pytest.mark.parametrize("device", DEVICES)
def test_a_result_made_without_grad_can_be_written_with_it(device):
    with torch.no_grad():
        y = linear(whole(2, 8, 16, device=device), whole(24, 16, device=device))
    y += torch.ones_like(y, requires_grad=True)
    assert y.requires_grad


def test_export_takes_a_length_with_no_bound():
    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return linear(x, weight)

    x, weight = whole(5, 4, 16, device="cpu"), whole(24, 16, device="cpu")
    exported = torch.export.export(Layer(), (x, weight), dynamic_shapes=({0: torch.export.Dim("b")}, None))
    assert torch.equal(exported.module()(x[:3], weight), torch.nn.functional.linear(x[:3], weight))


@pytest.mark.parametrize("activation", ["swish", ["relu"]])
def test_an_unknown_activation_is_refused_by_name(activation):
    with pytest.raises((TypeError, ValueError), match="'activation' must be"):
        linear(whole(2, 8, device="cpu"), whole(8, 8, device="cpu"), activation=activation)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_lora_layer_is_the_layer_of_the_merged_weight(device, compiled):
    def ours(x, weight, a, b, bias):
        return lora_linear(x, weight, a, b, bias, scale=0.5)

    def merged(x, weight, a, b, bias):
        return torch.nn.functional.linear(x, weight + 0.5 * b @ a, bias)

    shapes = (2, 5, 16), (24, 16), (8, 16), (24, 8), (24,)
    leaves = [whole(*shape, device=device, dtype=torch.float16).requires_grad_() for shape in shapes]
    grad = whole(2, 5, 24, device=device, dtype=torch.float16)
    layers = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours, merged
    results = [[y := layer(*leaves), *torch.autograd.grad(y, leaves, grad)] for layer in layers]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_float64_is_refused_by_name():
    with pytest.raises(TypeError, match=r"'x' must have dtype .*float32, got float64"):
        linear(torch.ones(2, 8).double(), torch.ones(8, 8).double())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((8,), (8,)),
        ((5, 8), (8,)),
        ((8,), (8, 3)),
        ((2, 5, 8), (8,)),
        ((8,), (2, 8, 3)),
        ((2, 4, 5, 8), (8, 3)),
        ((5, 8), (2, 8, 3)),
        ((2, 1, 5, 8), (4, 8, 3)),
        ((0, 5, 8), (1, 8, 3)),
        ((2, 5, 0), (2, 0, 3)),
    ],
    ids=str,
)
def test_matmul_broadcasts_as_torch_does(device, left, right):
    leaves = [whole(*shape, device=device, dtype=torch.float32).requires_grad_() for shape in (left, right)]
    ours, theirs = (
        [y, *torch.autograd.grad(y.sum(), leaves)] for y in (matmul(*leaves), torch.matmul(*leaves))
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [((), (8,), "at least one axis"), ((2, 5, 8), (3, 8, 4), "must broadcast"), ((5, 8), (7,), "K")],
)
def test_matmul_names_shapes_that_do_not_fit(left, right, message):
    with pytest.raises(ValueError, match=message):
        matmul(torch.ones(left), torch.ones(right))


def test_importing_the_family_does_not_import_tilelang():
    source = "import sys, tileops.gemm; sys.exit('tilelang' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source], check=False).returncode == 0


EVERY_LENGTH = """
import sys, torch
from tileops.core import compile_count
from tileops.gemm import linear
x = torch.randint(-2, 3, (8192, 4096), device="cuda").bfloat16()
weight = torch.randint(-2, 3, (4096, 4096), device="cuda").bfloat16()
truth = (x.float() @ weight.float().T).bfloat16()
wrong = sum((linear(x[:m], weight) != truth[:m]).any() for m in range(1, 8193))
print(int(wrong), compile_count(), int("tilelang" in sys.modules))
"""


@pytest.mark.gpu
@pytest.mark.full
def test_every_length_is_exact_with_few_compiles_and_a_second_process_has_none(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEOPS_CACHE_DIR", str(tmp_path))

    def run():
        output = subprocess.check_output([sys.executable, "-c", EVERY_LENGTH], text=True)
        return tuple(map(int, output.splitlines()[-1].split()))

    wrong, compiles, _ = run()
    print(f"{compiles} compiles")
    assert wrong == 0
    assert 1 <= compiles <= 12
    assert run() == (0, 0, 0)


@pytest.mark.gpu
def test_a_layout_that_keeps_coming_stays_right_on_any_stream():
    """Such calls go by a plan, without the op's forward."""
    weight = whole(24, 64, device="cuda")
    for iteration in range(48):
        x = whole(2, 8, 192, device="cuda")[..., 64 + iteration // 44 : 128 + iteration // 44]
        bias = whole(24, device="cuda")
        late = torch.zeros_like(bias)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(2_000_000)
            y = linear(x, weight, late.copy_(bias), activation="relu")
        torch.cuda.synchronize()
        assert torch.equal(y, torch.nn.functional.linear(x, weight, bias).relu())
