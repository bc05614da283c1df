"""Under `set_batch_invariant`, a token's result is the same bits in any batch."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from tileops import moe
from tileops.core import dispatch, set_batch_invariant

pytestmark = pytest.mark.usefixtures("batch_invariant")

EXPERTS, TOP_K, HIDDEN, INNER = 4, 2, 256, 128
FORMATS = ["bfloat16", "fp8", "int4", "mxfp4"]


def weight(format, n, k):
    """Return the values of one projection, and its scales."""
    if format == "bfloat16":
        return (torch.randn(EXPERTS, n, k) / 16).bfloat16(), None
    if format == "fp8":
        return torch.randn(EXPERTS, n, k).to(torch.float8_e4m3fn), torch.rand(EXPERTS, n // 128, k // 128) / 8
    if format == "int4":
        scales = torch.rand(EXPERTS, k // 128, n) / 32
        packed = torch.randint(-(2**31), 2**31, (EXPERTS, n // 64, k // 64, 512)).int()
        return packed, torch.stack([scales, torch.full_like(scales, 8)], 3).bfloat16()
    shape = EXPERTS, n, k // 32
    return torch.randint(256, (*shape, 16)).byte(), torch.randint(118, 124, shape).byte()


def layer_of(format):
    gate_up, gate_up_scale = weight(format, 2 * INNER, HIDDEN)
    down, down_scale = weight(format, HIDDEN, INNER)
    others = {"int4": moe.fused_moe_experts_int4, "mxfp4": moe.fused_moe_experts_mxfp4}
    experts = others.get(format, moe.fused_moe_experts)
    return lambda x, logits: experts(
        x, *moe.fused_top_k(logits, top_k=TOP_K), gate_up, down, gate_up_scale, down_scale
    )


def tokens_of(count):
    return torch.randn(count, HIDDEN).bfloat16(), torch.randn(count, EXPERTS)


def stages(format):
    with torch.device("meta"):
        layer = layer_of(format)
        return {
            tuple((choice.op, choice.key) for choice in dispatch.explain(layer, *tokens_of(count)))
            for count in (1, 4, 16, 100, 4096)
        }


@pytest.mark.parametrize("format", FORMATS)
def test_every_token_count_takes_the_same_stages(format):
    set_batch_invariant(False)
    assert len(stages(format)) > 1 or format == "int4"
    set_batch_invariant(True)
    assert len(stages(format)) == 1


@pytest.mark.full
def test_a_compiled_layer_follows_the_switch():
    read, staged = [], []

    def backend(graph, inputs):
        read.append(graph.code)
        return aot_autograd(fw_compiler=lambda inner, _: staged.append(inner.code) or inner)(graph, inputs)

    torch.compiler.reset()
    layer = torch.compile(layer_of("bfloat16"), backend=backend, fullgraph=True)
    for enabled in False, True, False:
        set_batch_invariant(enabled)
        layer(*tokens_of(1))
    assert ["gemv" in code for code in staged] == [True, False]
    assert read[0] != read[1]  # Torch's caches go by this graph.


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_token_has_the_same_bits_in_any_batch(format):
    torch.manual_seed(0)
    with torch.device("cuda"):
        layer, tokens = layer_of(format), tokens_of(400)
        whole = layer(*tokens)
        for count in 1, 4, 37, 150:
            rows = torch.randperm(400)[:count]
            assert torch.equal(layer(*(tensor[rows] for tensor in tokens)), whole[rows]), count
