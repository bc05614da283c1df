"""The references of the chunked ops, through the plain functions, against transformers and autograd."""

import inspect
from itertools import pairwise

import pytest
import torch
from torch.nn.functional import softplus
from torch.testing import assert_close

from tileops import linear_attention as la
from tileops.linear_attention import reference


def oracle(model, name):
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    return inspect.unwrap(getattr(module, name))


def draw(batch=2, tokens=70, heads=2, group=2, by_row=False, states=2, dtype=torch.float32):
    """Return q, k, v, g, beta and the initial states."""
    generator = torch.Generator().manual_seed(0)
    shape = (batch, tokens, heads * group)
    q, k = (torch.randn(batch, tokens, heads, 16, generator=generator, dtype=dtype) for _ in "qk")
    v = torch.randn(*shape, 24, generator=generator, dtype=dtype)
    g = -torch.rand(shape + (16,) * by_row, generator=generator, dtype=dtype) / 4
    beta = torch.rand(shape, generator=generator, dtype=dtype)
    return q, k / 8, v, g, beta, torch.randn(states, heads * group, 16, 24, generator=generator, dtype=dtype)


@pytest.mark.parametrize("l2norm", [False, True])
@pytest.mark.parametrize("kind", ["gdn", "kda", "delta_net"])
def test_the_delta_rules_agree_with_transformers(kind, l2norm):
    q, k, v, g, beta, state = draw(by_row=kind == "kda")
    theirs = oracle("qwen3_next", "torch_chunk_gated_delta_rule")
    if kind == "kda":
        theirs = oracle("kimi_linear", "chunk_kimi_delta_attention")
    gates = () if kind == "delta_net" else (g,)
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": l2norm}
    repeated = (x.repeat_interleave(2, 2) for x in (q, k))
    expected = theirs(*repeated, v, g * len(gates), beta, **options)
    actual = getattr(reference, f"{kind}_fwd")(q, k, v, *gates, beta, **options)
    assert_close(actual, expected, atol=2e-5, rtol=1e-4)


def test_gla_is_attention_under_decayed_scores():
    q, k, v, g, _, _ = draw(group=1, by_row=True)
    decay = g.cumsum(1).exp()
    scores = torch.einsum("bihk,bjhk->bhij", q * decay, k / decay).tril()
    o, state = reference.gla_fwd(q, k, v, g, scale=0.5)
    assert_close(o, 0.5 * torch.einsum("bhij,bjhv->bihv", scores, v), atol=2e-5, rtol=1e-4)
    assert_close(state, torch.einsum("bjhk,bjhv->bhkv", k / decay * decay[:, -1:], v), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("bound", [None, -5.0])
def test_fused_gates_are_the_gates_computed_first(bound):
    q, k, v, g, beta, state = draw(by_row=True)
    rate, bias = torch.linspace(-2, 1, 4), torch.linspace(-1, 1, 64)
    x = g + bias.view(4, 16)
    gate = (
        -rate.exp()[:, None] * softplus(x) if bound is None else bound * (rate.exp()[:, None] * x).sigmoid()
    )
    o, final = reference.kda_fwd(q, k, v, gate, 2 * beta.sigmoid(), state)
    fused = dict.fromkeys(["use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval"], True)
    actual = reference.kda_fwd(
        q, k, v, g, beta, state.mT, None, rate, bias, lower_bound=bound, state_v_first=True, **fused
    )
    assert_close(actual, (o, final.mT))


def test_packed_sequences_are_run_one_by_one():
    *tokens, state = draw(batch=1, states=4)
    offsets = [0, 5, 5, 6, 67]
    o, final = reference.gdn_fwd(*tokens, state, torch.tensor(offsets))
    for at, (start, end) in enumerate(pairwise(offsets)):
        alone = reference.gdn_fwd(*(x[:, start:end] for x in tokens), state[at : at + 1])
        assert_close((o[:, start:end], final[at : at + 1]), alone)
    assert not o[:, 67:].any()


@pytest.mark.parametrize(("by_row", "bound"), [(False, None), (True, None), (True, -5.0)])
def test_the_gradients_are_those_of_autograd(by_row, bound):
    *tokens, state = draw(batch=1, by_row=by_row, dtype=torch.float64)
    rate, bias = torch.linspace(-2, 1, 4).double(), torch.linspace(-1, 1, 64 if by_row else 4).double()
    leaves = [x.requires_grad_() for x in (*tokens, state, rate, bias)]
    inputs = (*tokens, state, torch.tensor([0, 3, 69]), rate, bias)
    options = ["use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "use_qk_l2norm_in_kernel"]
    params = dict.fromkeys(options, True) | {"lower_bound": bound}
    outputs = reference.kda_fwd(*inputs, **params)
    grad_o, grad_state = (x.detach().cos() for x in outputs)
    expected = torch.autograd.grad(outputs, leaves, (grad_o, grad_state))
    with torch.no_grad():
        assert_close(reference.kda_bwd(grad_o, *inputs, grad_state, **params), expected)


@pytest.mark.parametrize("name", ["gated_delta_rule", "kda", "gla", "delta_rule"])
def test_both_forms_of_a_function_run_the_op(name):
    q, k, v, g, beta, state = draw(tokens=9, by_row=name in ("kda", "gla"))
    q, k, v = q.bfloat16(), k.bfloat16(), v.bfloat16()
    gates = {"gla": {"g": g}, "delta_rule": {"beta": beta}}.get(name, {"g": g, "beta": beta})
    op = {"kda": la.KDAFwdOp, "gla": la.GLAFwdOp, "delta_rule": la.DeltaNetFwdOp}.get(name, la.GDNFwdOp)
    expected = op(scale=0.5)(q, k, v, *gates.values(), state)
    options = {"scale": 0.5, "initial_state": state, "output_final_state": True}
    assert_close(getattr(la, f"chunk_{name}")(q, k, v, **gates, **options), expected, atol=0, rtol=0)
    assert getattr(la, f"chunk_{name}")(q, k, v, **gates)[1] is None
    gates = {"gk": g} if name == "gla" else gates
    assert_close(
        getattr(la, f"fused_recurrent_{name}")(q, k, v, **gates, **options), expected, atol=0, rtol=0
    )


def test_an_option_that_we_lack_is_refused():
    q, k, v, g, beta, _ = draw(tokens=2)
    with pytest.raises(NotImplementedError, match="head_first"):
        la.chunk_gated_delta_rule(q.bfloat16(), k.bfloat16(), v.bfloat16(), g, beta, head_first=True)


@pytest.mark.parametrize("name", ["fused_recurrent_gated_delta_rule", "fused_recurrent_gla", "chunk_gla"])
def test_misspelt_offsets_are_refused_where_fla_refuses_them(name):
    q, k, v, g, _, _ = draw(tokens=2, by_row="gla" in name)
    with pytest.raises(TypeError, match="cu_seq_lens"):
        getattr(la, name)(q.bfloat16(), k.bfloat16(), v.bfloat16(), g, cu_seq_lens=torch.tensor([0, 1, 2]))


@pytest.mark.parametrize(
    ("name", "between"),
    [
        ("chunk_kda", "g beta - - yes no no no no no - no no"),
        ("fused_recurrent_kda", "g beta - - - - yes no no no no -"),
        ("fused_recurrent_gated_delta_rule", "- g - beta - - yes no no - - no no"),
        ("fused_recurrent_gla", "g - - - yes no"),
    ],
)
def test_the_layout_and_the_offsets_are_taken_at_flas_positions(name, between):
    q, k, v, g, beta, _ = (tensor[:1] for tensor in draw(tokens=9, by_row=True))
    values = {"g": g, "beta": beta, "-": None, "yes": True, "no": False}
    given = [q.bfloat16(), k.bfloat16(), v.bfloat16(), *map(values.get, between.split())]
    function, offsets = getattr(la, name), torch.tensor([0, 4, 9])
    states = function(*given, cu_seqlens=offsets)[1]
    assert len(states) == 2
    assert torch.equal(function(*given, True, offsets)[1], states.mT)
    assert torch.equal(function(*given, cu_seqlens=offsets, transpose_state_layout=True)[1], states.mT)
