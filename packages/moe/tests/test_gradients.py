"""The layers' gradients, against autograd through every expert run on every token."""

from functools import partial

import pytest
import torch

from tileops import bench, moe
from tileops.core import accuracy

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
SIZES = {"M": 37, "N": 6, "E": 4, "H": 72, "I": 40, "S": 24, "top_k": 3, "first_expert": 1}
DTYPES = {"T": torch.bfloat16, "W": torch.bfloat16, "L": torch.float32}
ACTIVATIONS = {
    "silu": lambda z: torch.nn.functional.silu(z.chunk(2, 1)[0]) * z.chunk(2, 1)[1],
    "gelu": lambda z: torch.nn.functional.gelu(z.chunk(2, 1)[0]) * z.chunk(2, 1)[1],
    "relu2": lambda z: z.relu() ** 2,
    "clamped_swiglu": lambda z: (
        (z[:, 1::2].clamp(-7, 7) + 1) * z[:, ::2].clamp(max=7) * (1.702 * z[:, ::2].clamp(max=7)).sigmoid()
    ),
}


def dense_layer(params, x, logits, gate_up, down, residual, shared_gate_up, shared_down):
    scores = logits.softmax(1) if params["scoring"] == "softmax" else logits.sigmoid()
    weights = scores * (logits >= logits.topk(params["top_k"]).values[:, -1:])
    weights = params["scale"] * (weights / weights.sum(1, keepdim=True) if params["renormalize"] else weights)
    activate = ACTIVATIONS[params["activation"]]
    y = residual.float() + activate(x @ shared_gate_up.T) @ shared_down.T
    if not params["transposed"]:
        gate_up, down = gate_up.mT, down.mT
    for e in range(len(gate_up)):
        weight = weights[:, params["first_expert"] + e, None]
        if params["weights_on_input"]:
            y = y + (weight > 0) * (activate((x * weight).to(x.dtype) @ gate_up[e]) @ down[e])
        else:
            y = y + weight * (activate(x @ gate_up[e]) @ down[e])
    return y.to(x.dtype)


def with_gradients(layer, grad, *inputs):
    leaves = [tensor.clone().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        y = layer(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, grad)


def check_layer(device, values, wrap=lambda layer: layer):
    case = bench.Case(
        moe.FusedMoEFwdOp, SIZES | DTYPES | values, some=["residual", "shared_gate_up", "shared_down"]
    )
    inputs = [tensor for tensor in case.inputs(device) if tensor is not None]
    inputs.insert(0, inputs[0].flip(0))

    def ours(x, logits, gate_up, down, residual, shared_gate_up, shared_down):
        shared = {"shared_gate_up": shared_gate_up, "shared_down": shared_down}
        return moe.fused_moe(x, logits, gate_up, down, residual=residual, **shared, **case.arguments)

    expected = accuracy.expect(partial(with_gradients, partial(dense_layer, case.arguments)), inputs)
    expected.check(with_gradients(wrap(ours), *inputs))


@DEVICES
@pytest.mark.parametrize(
    "values",
    [
        {},
        {"M": 2},
        {"scoring": "sigmoid", "scale": 2.5, "activation": "gelu"},
        {"renormalize": False, "activation": "relu2"},
        {"scoring": "sigmoid", "renormalize": False, "weights_on_input": True, "transposed": True},
        {"activation": "clamped_swiglu"},
    ],
    ids=lambda values: "-".join(f"{name}={value}" for name, value in values.items()) or "qwen3",
)
def test_a_layer_and_its_router(device, values):
    check_layer(device, values)


def test_a_compiled_layer():
    check_layer("cpu", {}, partial(torch.compile, fullgraph=True, backend="aot_eager"))


def test_one_tensor_with_a_row_for_each_pair_is_saved():
    case = bench.Case(moe.FusedMoEFwdOp, SIZES | DTYPES)
    x, logits, gate_up, down, *_ = case.inputs("cpu")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        moe.fused_moe(x.requires_grad_(), logits.requires_grad_(), gate_up, down, **case.arguments)
    assert [shape for shape in saved if shape[0] == 37 * 3] == [(37 * 3, 2 * 40)]


def test_experts_with_biases_say_that_they_have_no_gradient():
    case = bench.Case(moe.FusedMoEFwdOp, SIZES | DTYPES, some=["gate_up_bias", "down_bias"])
    x, *others = case.inputs("cpu")
    y = moe.FusedMoEFwdOp(**case.arguments)(x.requires_grad_(), *others)
    with pytest.raises(NotImplementedError, match="has no gradient"):
        y.sum().backward()
