"""The decoder's linear layers, against float64 arithmetic on their dequantized weights."""

import pytest
import torch
from torch.nn import functional

from tileops import gemm, quantization
from tileops.transformers.decoder.linear import DenseWeights, FP8Weights, Int4Weights, join
from tileops.transformers.decoder.norm import Hidden, Norm

KINDS = ["dense", "row", "block", "int4", "desc_act"]
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
PLACES = [
    pytest.param("cpu", torch.float32, 3, id="cpu-float32"),
    pytest.param("cpu", torch.bfloat16, 1, id="cpu-bfloat16"),
    pytest.param("cuda", torch.bfloat16, 1, id="cuda-one", marks=pytest.mark.gpu),
    pytest.param("cuda", torch.bfloat16, 20, id="cuda-many", marks=pytest.mark.gpu),
]
WIDTH = 512


def make(kind, outputs, device, dtype, with_bias=False):
    """Return a layer, and the weight that it was made from."""
    weight = (torch.randn(outputs, WIDTH) * WIDTH**-0.5).to(dtype)
    bias = torch.randn(outputs).to(device, dtype) if with_bias else None
    if kind == "dense":
        return DenseWeights(weight.to(device), bias), weight
    if kind in ("row", "block"):
        values, scale = quantization.quantize(weight, per=kind)
        return FP8Weights(values.to(device), scale.to(device), bias, kind), weight
    order = torch.randperm(WIDTH) if kind == "desc_act" else torch.arange(WIDTH)
    stored = quantization.quantize_int4(weight[:, order].half(), layout="awq")
    packed, factors = (
        one.to(device) for one in gemm.repack_int4(*stored, layout="awq", dtype=torch.bfloat16)
    )
    return Int4Weights(
        packed, factors, outputs, bias, order.to(device) if kind == "desc_act" else None
    ), weight


def truth(layer, x):
    y = x.double() @ layer.matrix(x.dtype if x.is_cuda else torch.float32).double().T
    return y if layer.bias is None else y + layer.bias


def normalized(norm, x):
    scaled = functional.rms_norm(x.double(), (WIDTH,), eps=norm.eps) * (
        norm.weight.double() + norm.unit_offset
    )
    return scaled.to(x.dtype)


def assert_near(actual, expected, bound):
    assert actual.shape == expected.shape
    assert (actual.double() - expected).norm() <= bound * expected.norm()


def bound_of(dtype, *kinds):
    """Rounding an input to FP8 moves it by 2.6% in the mean, and to bfloat16 by 0.2%."""
    if {"row", "block"} & set(kinds):
        return 0.04
    return 1e-5 if dtype == torch.float32 else 0.006


def inputs(tokens, device, dtype, unit_offset=False):
    x, residual = torch.randn(2, tokens, WIDTH).to(device, dtype)
    return x, residual, Norm(torch.randn(WIDTH).to(device, dtype), 1e-2, unit_offset)


@pytest.mark.parametrize("kind", KINDS)
def test_matrix_is_the_weight(kind):
    layer, weight = make(kind, 256, "cpu", torch.float32, with_bias=True)
    assert_near(
        layer.matrix(torch.float32), weight.double(), {"dense": 0, "row": 0.03, "block": 0.03}.get(kind, 0.12)
    )


@pytest.mark.parametrize(("device", "dtype", "tokens"), PLACES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_alone_and_added(kind, device, dtype, tokens):
    layer, _ = make(kind, WIDTH, device, dtype)
    x, residual, _ = inputs(tokens, device, dtype)
    assert_near(layer(x), truth(layer, x), bound_of(dtype, kind))
    assert_near(layer.add_to(x, residual).summed(), truth(layer, x) + residual, bound_of(dtype, kind))


@pytest.mark.parametrize(("device", "dtype", "tokens"), PLACES)
@pytest.mark.parametrize("kinds", [*([kind] * 3 for kind in KINDS), ["row", "int4"], ["block"]], ids="-".join)
def test_joined_layers_after_a_norm(kinds, device, dtype, tokens):
    layers = [make(kind, n, device, dtype, True)[0] for kind, n in zip(kinds, (256, 128, 128), strict=False)]
    x, residual, norm = inputs(tokens, device, dtype)
    expected = [truth(layer, normalized(norm, x + residual)) for layer in layers]
    outputs, summed = join(*layers).after_norm(norm, Hidden(x, residual))
    assert torch.equal(summed, x + residual)
    for output, one in zip(outputs, expected, strict=True):
        assert_near(output, one, bound_of(dtype, *kinds))


@pytest.mark.parametrize(("device", "dtype", "tokens"), PLACES)
@pytest.mark.parametrize(
    ("kind", "activation"), [*((kind, "silu") for kind in KINDS), ("row", "gelu_tanh"), ("int4", "gelu")]
)
def test_a_gated_mlp(kind, activation, device, dtype, tokens):
    gate, up, down = (make(kind, WIDTH, device, dtype)[0] for _ in range(3))
    x, _, norm = inputs(tokens, device, dtype, unit_offset=activation != "silu")
    inner = ACTIVATIONS[activation](truth(gate, normalized(norm, x))) * truth(up, normalized(norm, x))
    activated, summed = join(gate, up).gated(norm, Hidden(x), activation)
    assert summed is x
    assert_near(
        down.add_to(activated, None).summed(), truth(down, inner.to(dtype)), 2 * bound_of(dtype, kind)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_join_keeps_one_copy_at_one_address(kind):
    def tensors(tree):
        return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

    layers = [make(kind, n, "cpu", torch.bfloat16, True)[0] for n in (256, 128, 128)]
    with torch.inference_mode():
        first = tensors(join(*layers))
    assert not any(one.is_inference() for one in tensors(layers))
    assert [one.data_ptr() for one in tensors(join(*layers))] == [one.data_ptr() for one in first]
    storages = [{one.untyped_storage().data_ptr() for one in each} for each in (first, tensors(layers))]
    assert storages[0] == storages[1]


@pytest.mark.parametrize("kind", KINDS)
def test_meta_tensors_give_shapes(kind):
    layers = [make(kind, n, "meta", torch.bfloat16)[0] for n in (256, 128, 128)]
    x, residual, norm = inputs(5, "meta", torch.bfloat16)
    outputs, _ = join(*layers).after_norm(norm, Hidden(x, residual))
    assert [one.shape for one in outputs] == [(5, 256), (5, 128), (5, 128)]


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("kind", ["row", "int4"])
def test_a_float32_norm_weight_beside_bfloat16(kind, tokens):
    layer, _ = make(kind, 128, "cpu", torch.bfloat16)
    x, _, norm = inputs(tokens, "cpu", torch.bfloat16)
    (y,), _ = join(layer).after_norm(norm._replace(weight=norm.weight.float()), Hidden(x))
    assert_near(y, truth(layer, normalized(norm, x)), bound_of(x.dtype, kind))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_token_through_a_large_dense_mlp_is_as_among_many(device):
    size = 2048
    gate, up, down = (
        DenseWeights(torch.randn(size, size).mul(size**-0.5).to(device, torch.bfloat16)) for _ in range(3)
    )
    x, residual = torch.randn(2, 3, size).to(device, torch.bfloat16)
    norm = Norm(torch.randn(size).to(x), 1e-2)

    def mlp(tokens):
        return down.add_to(
            *join(gate, up).gated(norm, Hidden(x[:tokens], residual[:tokens]), "silu")
        ).summed()

    assert_near(mlp(1), mlp(3)[:1].double(), bound_of(x.dtype))
