"""The family against a compiled torch pipeline on ``torch._grouped_mm``.

The peer is compiled for a model's widths and any number of tokens, and once more for a single token. The
largest rows come first, so that its launches are tuned for them. It always has the weights in bfloat16.
"""

from functools import cache, partial

import pytest
import torch

from tileops import bench, moe
from tileops.gemm.reference import dequantize_mxfp4, dequantize_repacked
from tileops.moe.reference import moe_activation_bwd, moe_activation_fwd, moe_combine_fwd, moe_permute_fwd
from tileops.quantization import dequantize

BF16 = {"T": torch.bfloat16, "W": torch.bfloat16, "L": torch.float32, "top_k": 8}
DEEPSEEK = {
    "N": 256,
    "E": 32,
    "H": 7168,
    "I": 2048,
    "scoring": "sigmoid",
    "scale": 2.5,
    "groups": 8,
    "top_groups": 4,
}
MODELS = {
    "qwen3-30b": ({"N": 128, "E": 128, "H": 2048, "I": 768}, []),
    "qwen3-235b": ({"N": 128, "E": 128, "H": 4096, "I": 1536}, []),
    "ds-v3": (DEEPSEEK, ["bias"]),
    "ds-v3-fp8": (DEEPSEEK | {"W": torch.float8_e4m3fn}, ["bias", "gate_up_scale", "down_scale"]),
}


class Routed(bench.Case):
    """A model's layer. Skewed routing favours the first experts of each rank, by Zipf's law."""

    def __init__(self, model, tokens, skewed):
        values, some = MODELS[model]
        name = f"{model}-{tokens}-{'skewed' if skewed else 'even'}"
        super().__init__(
            moe.FusedMoEFwdOp, {**BF16, **values, "M": tokens}, some=some, id=name, group="models"
        )
        self.skewed = skewed

    def inputs(self, device="cuda"):
        inputs = super().inputs(device)
        _, logits, gate_up, *_ = inputs
        if self.skewed:
            logits -= (torch.arange(logits.shape[1], device=device) % len(gate_up)).log1p()
        logits[0, :2] = 6  # So that a single token has work for this rank.
        return inputs


def route(logits, bias, *, top_k, scoring, renormalize, scale, groups, top_groups):
    scores = logits.float().sigmoid() if scoring == "sigmoid" else logits.float().softmax(1)
    selection = scores if bias is None else scores + bias
    if groups > 1:
        selection = selection.unflatten(1, (groups, -1))
        group_scores = selection.topk(2).values.sum(2)
        kept = torch.zeros_like(group_scores).scatter(1, group_scores.topk(top_groups).indices, 1)
        selection = selection.masked_fill(kept[..., None] == 0, -torch.inf).flatten(1)
    ids = selection.topk(top_k).indices
    weights = scores.gather(1, ids)
    return scale * (weights / (weights.sum(1, keepdim=True) + 1e-20) if renormalize else weights), ids.int()


def experts(x, weights, ids, gate_up, down, gate_up_bias, down_bias, residual, *, activation):
    rows, offsets, places, _ = moe_permute_fwd(x, ids, experts=gate_up.shape[0], first_expert=0)

    def project(rows, weight, bias):
        rows = torch._grouped_mm(rows, weight.mT, offsets)
        return rows if bias is None else rows + bias[ids.flatten().sort().values]

    rows = moe_activation_fwd(project(rows, gate_up, gate_up_bias), activation=activation)
    return moe_combine_fwd(project(rows, down, down_bias), weights, places, residual)


def dequantized(weight, scale, order, per):
    if weight.dtype == torch.uint8:
        return dequantize_mxfp4(weight, scale, torch.bfloat16)
    if weight.dtype != torch.int32:
        return weight if scale is None else dequantize(weight, scale, per=per)
    weight = torch.stack(
        [dequantize_repacked(*pair, torch.bfloat16) for pair in zip(weight, scale, strict=True)]
    )
    if order is None:
        return weight
    return torch.zeros_like(weight).scatter_add(2, order.long()[:, None].expand_as(weight), weight)


@cache
def compiled(function, **params):
    return torch.compile(partial(function, **params), fullgraph=True, dynamic=False)


def of_any_length(*tensors):
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)


def compiled_route(logits, bias, **routing):
    of_any_length(logits)
    return compiled(route, **routing)(logits, bias)


class Pipeline:
    """The peer of the layers. It dequantizes weights once for each set of inputs, which is not timed."""

    def __init__(self, case):
        self.names = [declared.name for declared in case.op_type.spec.inputs]
        self.params = case.arguments
        self.matrices = {}
        assert not any(self.params.get(name) for name in ("first_expert", "weights_on_input", "transposed"))

    def __call__(self, *inputs):
        given = dict(zip(self.names, inputs, strict=True))
        if "logits" in given:
            routing = {param.name: self.params[param.name] for param in moe.FusedTopKFwdOp.spec.params}
            given["weights"], given["ids"] = compiled_route(given["logits"], given["bias"], **routing)
        key = given["down"].data_ptr()
        if key not in self.matrices:
            self.matrices[key] = [self.matrix(given, name) for name in ("gate_up", "down")]
        tensors = given["x"], given["weights"], given["ids"], *self.matrices[key]
        of_any_length(*tensors)
        optional = given["gate_up_bias"], given["down_bias"], given["residual"]
        return compiled(experts, activation=self.params["activation"])(*tensors, *optional)

    def matrix(self, given, name):
        scale = given.get(f"{name}_scale", given.get(f"{name}_factors"))
        return dequantized(given[name], scale, given.get(f"{name}_order"), self.params.get("per", "block"))


@pytest.fixture(autouse=True)
def room_for_graphs():
    with torch._dynamo.config.patch(recompile_limit=32):
        yield
    torch.cuda.empty_cache()


def close(share, result, ours):
    assert (result.float() - ours.float()).norm() <= share * ours.float().norm()


def same_weights(result, ours):
    close(0.01, result[0], ours[0])  # The ids differ where torch.topk breaks a tie another way.


LAYERS = [
    *(
        Routed(model, tokens, skewed)
        for tokens in (4096, 512, 32, 1)
        for model in MODELS
        for skewed in (False, True)
    ),
    *bench.cases(moe.FusedMoEFwdOp),
    *bench.cases(moe.FusedMoEExpertsFwdOp),
    *bench.cases(moe.FusedMoEExpertsInt4FwdOp),
    *bench.cases(moe.FusedMoEExpertsMXFP4FwdOp),
    *bench.cases(moe.MoEGemvFwdOp),
    *bench.cases(moe.MoEGemvFP8FwdOp),
    *bench.cases(moe.MoEGemvMXFP4FwdOp),
]


@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_layer(case):
    peer = Pipeline(case)
    check = partial(close, 0.1 if case.binding.inputs["down"].dtype == torch.float8_e4m3fn else 0.03)
    bench.Runner(case.op_type(**case.arguments), case).compare({"torch.compile": peer}, check_peer=check)


def training_forward(x, weights, ids, gate_up, down, residual):
    rows, offsets, places, _ = moe_permute_fwd(x, ids, experts=gate_up.shape[0], first_expert=0)
    projected = torch._grouped_mm(rows, gate_up.mT, offsets)
    rows = torch._grouped_mm(moe_activation_fwd(projected, activation="silu"), down.mT, offsets)
    return moe_combine_fwd(rows, weights, places, residual), projected


def training_backward(grad_y, x, weights, ids, gate_up, down, projected):
    permute = partial(moe_permute_fwd, experts=gate_up.shape[0], first_expert=0)
    gate = {"activation": "silu", "scales_output": True}
    grad_rows, offsets, places, _ = permute(grad_y, ids)
    scales = permute(weights.reshape(-1, 1), ids.reshape(-1, 1))[0]
    grad_down = torch._grouped_mm(grad_rows.T, moe_activation_fwd(projected, scales, **gate), offsets)
    grad_rows = torch._grouped_mm(grad_rows, down, offsets)
    grad_rows, grad_scales = moe_activation_bwd(grad_rows, projected, scales, **gate)
    grad_gate_up = torch._grouped_mm(grad_rows.T, permute(x, ids)[0], offsets)
    grad_x = moe_combine_fwd(torch._grouped_mm(grad_rows, gate_up, offsets), weights, places, weighted=False)
    return grad_x, grad_scales[places, 0], grad_gate_up, grad_down, None


@pytest.mark.parametrize(
    "case", [*bench.cases(moe.MoEExpertsFwdOp), *bench.cases(moe.MoEExpertsBwdOp)], ids=str
)
def test_training(case):
    peer = training_forward if case.op_type is moe.MoEExpertsFwdOp else training_backward
    bench.Runner(case.op_type(**case.arguments), case).compare({"torch.compile": case.compiled(peer)})


@pytest.mark.parametrize("case", bench.cases(moe.FusedTopKFwdOp), ids=str)
def test_top_k(case):
    peers = {
        "torch": partial(route, **case.arguments),
        "torch.compile": partial(compiled_route, **case.arguments),
    }
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, check_peer=same_weights)


@pytest.mark.parametrize(
    "case",
    [
        *bench.cases(moe.MoEPermuteFwdOp),
        *bench.cases(moe.MoECombineFwdOp),
        *bench.cases(moe.MoEActivationFwdOp),
        *bench.cases(moe.MoEActivationBwdOp),
        *bench.cases(moe.FusedTopKBwdOp),
        *bench.cases(moe.MoEReorderFwdOp),
    ],
    ids=str,
)
def test_rows(case):
    def peer(*inputs):
        of_any_length(*(tensor for tensor in inputs if tensor is not None))
        return compiled(case.reference.func, **case.arguments)(*inputs)

    bench.Runner(case.op_type(**case.arguments), case).compare(
        {"torch": case.reference, "torch.compile": peer}
    )
