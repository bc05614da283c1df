"""The family against a compiled torch pipeline on ``torch._grouped_mm``.

The peer is compiled for a model's widths and any number of tokens, and once more for a single token. The
largest rows come first, so that its launches are tuned for them. Against FP8 it has the weights in bfloat16.
"""

from functools import cache, partial

import pytest
import torch
from torch.nn.functional import silu

from tileops import bench, moe
from tileops.moe.reference import moe_combine_fwd, moe_permute_fwd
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


def experts(x, weights, ids, gate_up, down):
    rows, offsets, places, _ = moe_permute_fwd(x, ids, experts=gate_up.shape[0], first_expert=0)
    gate, up = torch._grouped_mm(rows, gate_up.mT, offsets).chunk(2, 1)
    return moe_combine_fwd(torch._grouped_mm(silu(gate) * up, down.mT, offsets), weights, places)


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
    """The peer of the two layers. It dequantizes FP8 weights on its first call, which is not timed."""

    def __init__(self, first_expert, **routing):
        assert first_expert == 0
        self.routing, self.dequantized = routing, None

    def from_ids(self, x, weights, ids, gate_up, down, gate_up_scale, down_scale):
        if down_scale is not None:
            stored = (gate_up, gate_up_scale), (down, down_scale)
            gate_up, down = self.dequantized = self.dequantized or [
                dequantize(*pair, per="block") for pair in stored
            ]
        of_any_length(x, weights, ids, gate_up, down)
        return compiled(experts)(x, weights, ids, gate_up, down)

    def from_logits(self, x, logits, gate_up, down, bias, *scales):
        return self.from_ids(x, *compiled_route(logits, bias, **self.routing), gate_up, down, *scales)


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
]


@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_layer(case):
    pipeline = Pipeline(**case.arguments)
    peer = pipeline.from_logits if case.op_type is moe.FusedMoEFwdOp else pipeline.from_ids
    check = partial(close, 0.1 if case.binding.indices["W"] == torch.float8_e4m3fn else 0.03)
    bench.Runner(case.op_type(**case.arguments), case).compare({"torch.compile": peer}, check_peer=check)


@pytest.mark.parametrize("case", bench.cases(moe.FusedTopKFwdOp), ids=str)
def test_top_k(case):
    peers = {
        "torch": partial(route, **case.arguments),
        "torch.compile": partial(compiled_route, **case.arguments),
    }
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, check_peer=same_weights)


@pytest.mark.parametrize(
    "case", [*bench.cases(moe.MoEPermuteFwdOp), *bench.cases(moe.MoECombineFwdOp)], ids=str
)
def test_rows(case):
    def peer(*inputs):
        of_any_length(*(tensor for tensor in inputs if tensor is not None))
        return compiled(case.reference.func, **case.arguments)(*inputs)

    bench.Runner(case.op_type(**case.arguments), case).compare(
        {"torch": case.reference, "torch.compile": peer}
    )
