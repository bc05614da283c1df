"""The plain functions, and what the family asks of core."""

import pytest
import torch
from torch.nn import functional

from tileops import attention
from tileops.core import accuracy, building_for, dispatch, memo, stated_facts
from tileops.core.program import Program
from tileops.testing.memory import Watch

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.full])]


def normal(shape, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, torch.bfloat16)


def with_gradients(function):
    def run(grad, *inputs):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        with torch.enable_grad():
            out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, grad)

    return run


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("query", "key", "mask", "options"),
    [
        ((2, 4, 90), (2, 2, 150), None, {"is_causal": True, "enable_gqa": True}),
        ((2, 2, 150), (2, 2, 90), None, {"is_causal": True, "scale": 0.05}),
        ((2, 3, 2, 70), (2, 3, 2, 80), (3, 1, 70, 80), {}),
        ((3, 70), (1, 80), (80,), {}),
        ((70,), (80,), None, {}),
    ],
    ids=str,
)
def test_scaled_dot_product_attention_is_torchs(query, key, mask, options, device):
    q, k, v = normal((*query, 128), device), *normal((2, *key, 128), device)
    mask = mask and normal(mask, device) > -1

    def of(module):
        return with_gradients(lambda q, k, v: module.scaled_dot_product_attention(q, k, v, mask, **options))

    inputs = [q.flip(-1), q, k, v]
    found = of(attention)(*inputs)
    truths = of(functional)(*[tensor.double() for tensor in inputs])
    for ours, truth in zip(found, truths, strict=True):
        assert (ours - truth).norm() < 2**-8 * truth.norm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dropout_p": 1.5}, "dropout_p"),
        ({"dropout_p": 0.1, "enable_gqa": False}, "enable_gqa"),
        ({"enable_gqa": False}, "enable_gqa"),
        ({"scale": -1.0}, "scale"),
        ({"attn_mask": torch.ones(3, 5)}, "attn_mask must broadcast"),
        ({"attn_mask": torch.ones(5, 5, requires_grad=True)}, "attn_mask must not require grad"),
        ({"query": torch.ones(1, 4, 5, 8)}, "dtype"),
        ({"query": torch.ones(2, 4, 5, 8).half()}, "shape"),
        ({"query": torch.ones(4, 5, 8).half()}, "batch axes"),
        ({"value": torch.ones(1, 2, 5, 12).half()}, "% 8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_scaled_dot_product_attention_names_what_it_cannot_do(changes, message):
    q, k = torch.ones(1, 4, 5, 8).half(), torch.ones(1, 2, 5, 8).half()
    with pytest.raises((TypeError, ValueError), match=message):
        attention.scaled_dot_product_attention(
            **{"query": q, "key": k, "value": k, "enable_gqa": True, **changes}
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("packed", [False, True])
def test_gradients_reach_through_the_ops_that_return_only_the_output(packed, device):
    q, k, v = normal((3, 1, 150, 2, 128), device)[:, 0] if packed else normal((3, 1, 150, 2, 128), device)
    places = [torch.tensor([0, 20, 150], dtype=torch.int32, device=device)] * 2 * packed
    op = (attention.GQAVarlenFwdOp if packed else attention.GQADenseFwdOp)(is_causal=True)
    ours, reference = (with_gradients(lambda *t, f=f: f(*t, *places)) for f in (op, op.reference))
    inputs = [q.flip(-1), q, k, v]
    accuracy.expect(reference, inputs).check(ours(*inputs))


def test_one_graph_serves_more_causal_queries_than_keys():
    compiled = torch.compile(
        attention.scaled_dot_product_attention, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for queries in range(20, 31):  # More than Dynamo would compile anew.
        q, k = normal((2, 3, queries, 16), "cpu"), normal((2, 3, 10, 16), "cpu")
        expected = functional.scaled_dot_product_attention(q, k, k, is_causal=True)
        torch.testing.assert_close(compiled(q, k, k, is_causal=True), expected, rtol=0.02, atol=0.02)


def test_views_are_read_in_place():
    fused = torch.empty(2, 300, 12, 128, dtype=torch.float16, device="meta")
    heads_first = [
        torch.empty_like(t.transpose(1, 2), memory_format=torch.contiguous_format) for t in fused.split(4, 2)
    ]
    for inputs in (fused.split([8, 2, 2], 2), [t.transpose(1, 2) for t in heads_first]):
        with building_for(stated_facts(90), compile=False), dispatch.eager(), Watch() as watch:
            out, lse = attention.dense_attention(*inputs, return_lse=True)
        assert watch.allocated == out.nbytes + lse.nbytes


def test_4096_decode_steps_take_one_kernel_of_two_programs(monkeypatch):
    programs = set()
    monkeypatch.setattr(Program, "on", lambda program, tensor: programs.add(program) or (lambda *_: None))
    with building_for(stated_facts(90), compile=False):
        for step in range(4096):
            q, k = (
                torch.empty(1 + step % 67, *shape, 128, dtype=torch.float16, device="meta")
                for shape in ((1, 32), (step + 1, 8))
            )
            attention.dense_attention(q, k, k)
    assert len(programs) == 2


@pytest.mark.parametrize("device", DEVICES)
def test_the_debug_switch_names_a_bad_entry(device, monkeypatch):
    monkeypatch.setenv("TILEOPS_CHECK_CONTENTS", "1")
    memo.forget()
    q, cache = normal((2, 4, 128), device), normal((3, 16, 1, 128), device)
    given = [[0, 99], [2, 1]], [16, 17], [0, 1, 2]
    table, lengths, offsets = (torch.tensor(values, dtype=torch.int32, device=device) for values in given)
    for _ in range(20):  # Enough that a call would get a plan.
        attention.paged_attention(q, cache, cache, table, lengths, offsets)
    table[1, 1] = 3
    with pytest.raises(ValueError, match=r"block_table\[1, 1\] = 3"):
        attention.paged_attention(q, cache, cache, table, lengths, offsets)
    memo.forget()


@pytest.mark.parametrize("device", DEVICES)
def test_latents_go_into_a_cache_and_come_back_packed(device):
    projected = normal((40, 2048), device)
    latent, k_rope = projected[:, 1024:1536], projected[:, 1984:]
    cache = torch.full((9, 8, 576), torch.nan, dtype=torch.bfloat16, device=device)
    table = torch.tensor([[7, 2, 5], [-9, 99, 99], [0, 8, 99]], dtype=torch.int32, device=device)
    slots = [*range(56, 64), *range(16, 24), *range(40, 45), *range(8), 64, *[-1] * 9, 72]
    slots = torch.tensor(slots, device=device)
    with dispatch.eager(), Watch() as watch:
        attention.write_mla_cache(latent, k_rope, cache, slots)
    assert device == "cpu" or watch.allocated == 0
    assert cache.isfinite().sum() == 30 * 576

    offsets = torch.tensor([0, 21, 21, 30], dtype=torch.int32, device=device)
    with dispatch.eager(), Watch():
        packed = attention.gather_kv_cache(cache, table, offsets, 35)
    assert torch.equal(packed[:30], torch.cat([latent, k_rope], 1)[:30])
    assert torch.equal(packed[30:], cache.new_zeros(5, 576))


@pytest.mark.parametrize("device", DEVICES)
def test_latents_go_into_an_fp8_cache_and_are_attended_to(device):
    q, keys = normal((2, 16, 576), device), normal((20, 576), device)
    cache = torch.zeros(2, 16, 576, device=device).to(torch.float8_e4m3fn)
    scale, slots = torch.tensor([0.02], device=device), torch.arange(20, device=device)
    attention.write_mla_cache(*keys.split(512, 1), cache, slots, cache_scale=scale)
    stored = cache.flatten(0, 1)[:20].double() * 0.02
    torch.testing.assert_close(stored, keys.double(), rtol=2**-4, atol=1e-3)

    places = [torch.tensor(ints, dtype=torch.int32, device=device) for ints in ([[0, 1]], [20], [0, 2])]
    out, lse = attention.mla_paged_attention(q, cache, *places, cache_scale=scale, return_lse=True)
    scores = q.double() @ stored.T / 24
    scores[0, :, 19] = -torch.inf
    torch.testing.assert_close(lse.double(), scores.logsumexp(-1), rtol=0, atol=5e-3)
    truth = scores.softmax(-1) @ stored[:, :512]
    assert (out - truth).norm() < 2**-7 * truth.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [1, 32, 33, 1100])
def test_a_gather_finds_each_tokens_sequence(batch, device):
    cache = normal((2 * batch, 3, 2, 5, 24), device)[:, :, 1]
    table = torch.randperm(2 * batch, generator=torch.Generator().manual_seed(0)).view(batch, 2)
    lengths = [(5 + 3 * at) % 7 for at in range(batch)]
    expected = torch.cat([cache[pages].flatten(0, 1)[:n] for pages, n in zip(table, lengths, strict=True)])
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    places = [indices.to(device, torch.int32) for indices in (table, offsets)]
    assert torch.equal(attention.gather_kv_cache(cache, *places, sum(lengths)), expected)


@pytest.mark.parametrize(("tokens", "error"), [(-1, ValueError), (2.0, TypeError)])
def test_a_gather_takes_a_count_of_tokens(tokens, error):
    with pytest.raises(error, match="tokens must"):
        attention.gather_kv_cache(torch.zeros(1, 1, 8), torch.zeros(1, 1), torch.zeros(2), tokens)
