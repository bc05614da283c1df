"""The whole layers against every expert run on every token, and under routing that changes."""

import math

import pytest
import torch

from tileops import bench
from tileops.core import accuracy, dispatch
from tileops.core.device import building_for, stated_facts
from tileops.moe import FusedMoEExpertsFwdOp, FusedMoEFwdOp, fused_moe, fused_moe_experts
from tileops.testing import TestBase
from tileops.testing.memory import Watch

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
FP8, SCALES = torch.float8_e4m3fn, ["gate_up_scale", "down_scale"]
PLAIN = {"E": 8, "H": 384, "I": 256, "T": torch.bfloat16, "W": torch.bfloat16}
SCALED = {**PLAIN, "W": FP8, "some": SCALES}
BOTH = pytest.mark.parametrize("weights", [PLAIN, SCALED], ids=["bf16", "fp8"])
ROUTING = {"N": 16, "top_k": 4, "L": torch.float32, "first_expert": 8}


def inputs_of(op_type, device, some=(), **values):
    return bench.Case(op_type, values, some=some).inputs(device)


def linear(x, weight, scale):
    """``x @ weight.T``; with a scale, of what FP8 keeps of ``x`` in groups of 128."""
    if scale is None:
        return x @ weight.T
    groups = x.float().unflatten(1, (-1, 128))
    step = groups.abs().amax(2, keepdim=True) * (1 / 448)
    kept = ((groups / step).to(FP8).float() * step).flatten(1)
    return kept @ (weight.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)).T


def dense(x, weights, ids, gate_up, down, gate_up_scale, down_scale, *, first_expert):
    y = torch.zeros(x.shape, device=x.device)
    for e in range(len(gate_up)):
        scales = (None, None) if down_scale is None else (gate_up_scale[e], down_scale[e])
        both = linear(x, gate_up[e], scales[0]).to(x.dtype)
        gate, up = (both if down_scale is None else both.float()).chunk(2, 1)
        result = linear(gate * gate.sigmoid() * up, down[e], scales[1]).to(x.dtype)
        chosen = ids == first_expert + e
        share = torch.where(chosen, weights, 0).sum(1, keepdim=True)
        y += torch.where(chosen.any(1, keepdim=True), share * result, 0)
    return y.to(x.dtype)


class Experts(TestBase):
    op = FusedMoEExpertsFwdOp

    def ref_program(self, *inputs, first_expert, **_):
        return dense(*inputs[:7], first_expert=first_expert)


class TestSizes(Experts):
    PARAMS = (
        {**PLAIN, "M": 1, "K": 4},
        {**PLAIN, "M": 3, "K": 10},
        {**PLAIN, "M": 0, "K": 4},
        {**PLAIN, "M": 33, "K": 3, "E": 1, "H": 72, "I": 40, "T": torch.float16, "W": torch.float16},
        {**SCALED, "M": 131, "K": 4, "T": torch.float16},
        {**SCALED, "M": 131, "K": 4, "E": 2, "kernel": "gated_fp8"},
    )


class TestForeignIds(Experts):
    PARAMS = tuple(
        {**weights, "M": m, "K": 4, "first_expert": 24} for weights in (PLAIN, SCALED) for m in (15, 131)
    )

    def make_inputs(self, inputs):
        _, weights, ids, *_ = inputs
        ids[0], ids[1] = -1, 32
        weights[:2] = math.nan
        return inputs


class TestOneExpert(Experts):
    PARAMS = tuple({**weights, "M": 131, "K": 4} for weights in (PLAIN, SCALED))

    def make_inputs(self, inputs):
        _, _, ids, gate_up, *_ = inputs
        ids.fill_(5)
        gate_up[:5], gate_up[6:] = math.nan, math.nan
        return inputs


class TestNoExpert(Experts):
    PARAMS = TestOneExpert.PARAMS

    def make_inputs(self, inputs):
        inputs[2].fill_(8)
        return inputs


class TestRowsOfNaN(TestBase):
    op = FusedMoEFwdOp
    PARAMS = tuple({**weights, **ROUTING, "M": 131, "first_expert": 0} for weights in (PLAIN, SCALED))

    def make_inputs(self, inputs):
        x, logits, *_ = inputs
        x[3], logits[70] = math.nan, math.nan
        return inputs

    def ref_program(self, x, logits, gate_up, down, bias, *scales, top_k, first_expert, **_):
        best, ids = logits.nan_to_num().sort(descending=True, stable=True)
        weights = best[:, :top_k].softmax(1) + 0 * logits[:, :1]
        return dense(x, weights, ids[:, :top_k], gate_up, down, *scales[:2], first_expert=first_expert)


@DEVICES
def test_the_ranks_add_up_to_the_layer(device):
    x, logits, gate_up, down, *_ = inputs_of(
        FusedMoEFwdOp, device, **PLAIN | ROUTING | {"M": 131, "N": 24, "E": 16}
    )
    logits = logits[:, 3:19]
    whole = fused_moe(x, logits, gate_up, down, top_k=4).float()
    parts = [
        fused_moe(x, logits, gate_up[e : e + 8], down[e : e + 8], top_k=4, first_expert=e) for e in (0, 8)
    ]
    assert (sum(parts) - whole).norm() < 0.01 * whole.norm()


@pytest.mark.gpu
@BOTH
@pytest.mark.parametrize("tokens", [7, 131])
def test_a_graph_replays_under_new_routing(weights, tokens):
    torch.manual_seed(0)
    op, inputs = (
        FusedMoEFwdOp(4, first_expert=8),
        inputs_of(FusedMoEFwdOp, "cuda", **weights, **ROUTING, M=tokens),
    )
    for _ in range(20):  # Core then repeats the launches without `forward`.
        op(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = op(*inputs)
    for favoured in ([], [0, 1, 2, 13], [0, 1, 2, 3], [8, 9, 10, 15]):
        inputs[0].normal_()
        inputs[1].normal_()[:, favoured] += 20
        graph.replay()
        accuracy.expect(op.reference, inputs).check(y)


@DEVICES
@BOTH
def test_one_compiled_graph_serves_every_length(device, weights):
    torch.compiler.reset()
    compiled = torch.compile(fused_moe, fullgraph=True, backend="aot_eager")
    for iteration, tokens in enumerate((7, 131)):
        inputs = inputs_of(FusedMoEFwdOp, device, **weights, **ROUTING, M=tokens)
        torch._dynamo.mark_dynamic(inputs[0], 0)
        torch._dynamo.mark_dynamic(inputs[1], 0)
        with torch.compiler.set_stance("fail_on_recompile" if iteration else "default"):
            assert torch.equal(compiled(*inputs, top_k=4), fused_moe(*inputs, top_k=4))


def dry_run(weights, **sizes):
    """Return the bytes that a call allocates on Hopper, and its kernels."""
    inputs = inputs_of(FusedMoEExpertsFwdOp, "meta", **weights | sizes)
    with building_for(stated_facts(90), compile=False), dispatch.recording() as choices:
        fused_moe_experts(*inputs)
        with dispatch.eager(), Watch() as watch:
            fused_moe_experts(*inputs)
    assert not watch.arithmetic
    return watch.allocated, {id(choice.kernel) for choice in choices}


@BOTH
@pytest.mark.parametrize("experts", [8, 1024])
@pytest.mark.parametrize(("tokens", "top_k"), [(5, 1), (32, 8), (4096, 2), (65536, 8)])
def test_scratch_is_linear_in_the_pairs(weights, experts, tokens, top_k):
    allocated, _ = dry_run(weights, M=tokens, K=top_k, E=experts)
    least, bytes_per_pair = 2 * weights["H"], 2 * (3 * weights["H"] + 3 * weights["I"]) + 64
    assert least * tokens * top_k < allocated <= bytes_per_pair * tokens * top_k + 4 * experts


@BOTH
def test_new_lengths_take_few_kernels(weights):
    sizes = {"K": 8, "E": 128, "H": 2048, "I": 768}
    kernels = [dry_run(weights, M=tokens, **sizes)[1] for tokens in (*range(1, 70), *range(70, 8193, 131))]
    assert len(set().union(*kernels)) <= 24


@pytest.mark.parametrize(
    ("weights", "change", "message"),
    [
        (SCALED, lambda given: given[:6], "down_scale"),
        (SCALED, lambda given: given[:5], "gate_up_scale"),
        (
            SCALED,
            lambda given: [*given[:2], *(w.bfloat16() for w in given[2:4]), *given[4:]],
            "gate_up_scale",
        ),
        (PLAIN, lambda given: [given[0].half(), *given[1:]], "dtypes of 'x', 'gate_up'"),
        (PLAIN, lambda given: [given[0], given[1][:, :15], *given[2:]], "first_expert"),
    ],
)
def test_inputs_that_do_not_fit_each_other_are_refused(weights, change, message):
    given = change(inputs_of(FusedMoEFwdOp, "cpu", **weights, **ROUTING, M=3))
    with pytest.raises((TypeError, ValueError), match=f"FusedMoEFwdOp.*{message}"):
        fused_moe(*given, top_k=4, first_expert=8)
