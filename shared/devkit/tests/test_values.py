"""The contracts on values accept sound implementations of real ops, and reject slightly wrong ones."""

import math
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from tileops.backend import register_kernel_builder, set_default_target
from tileops.core import accuracy, catalog, stated_facts
from tileops.testing import contract_tests, values
from tileops.testing.calls import Sizes
from tileops.testing.distributions import DISTRIBUTIONS, Sampler
from tileops.testing.subject import Subject

ATTENTION = {"lengths": ("B", "S", "N"), "at_most": {"B": 1, "G": 1, "R": 2}}
ELEMENTWISE = {"lengths": ("rows",), "axes": dict.fromkeys("XYZ", ("rows", "columns"))}
BY_NAME = {distribution.name: distribution for distribution in DISTRIBUTIONS}


def subject_of(name, **options):
    op_type = catalog.op_class(name)
    sizes = Sizes(op_type.spec, **options)
    # In bfloat16, which hides the most, and without attention sinks.
    first = {name: name != "sinks" and one for name, one in sizes.variants[0].items()}
    sizes.variants[0] = {name: torch.bfloat16 if one == torch.float16 else one for name, one in first.items()}
    return Subject(op_type, stated_facts(90), sizes, device="cpu")


def narrow(name, **options):
    """The subject with short rows, which a CPU checks quickly."""
    return subject_of(name, **options, at_most={"columns": 136, "normalized_shape": 136})


@pytest.fixture
def serving(request):
    """Return a context in which a function of an op and its inputs serves every op."""
    current = []

    def run(op, *inputs):
        with _disable_current_modes():  # As with a kernel, torch does not see the arithmetic.
            return current[-1](op, *inputs)

    @contextmanager
    def serve(function):
        current.append(function)
        set_default_target(request.node.nodeid)
        try:
            yield
        finally:
            set_default_target(None)

    register_kernel_builder("*", request.node.nodeid, lambda op, binding, device: partial(run, op))
    return serve


def rms_norm(op, x, weight, *, eps=None):
    assert x.dtype == torch.bfloat16
    eps = (op.eps or 2**-23) if eps is None else eps
    unit = x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (unit * (weight.float() + op.unit_offset)).to(x.dtype)


def gelu(op, x, *, approximate=None):
    assert x.dtype == torch.bfloat16
    wide = x.float()
    if (approximate or op.approximate) == "tanh":
        return (wide * (math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)).sigmoid()).to(x.dtype)
    return (wide * torch.erfc(-wide * math.sqrt(0.5)) / 2).to(x.dtype)


def causal_attention(op, q, k, v, *_, late=1.0):
    """One sequence, as a fused kernel has it: the probabilities are rounded before they are normalised."""
    assert op.is_causal
    assert q.dtype == torch.bfloat16
    scores = torch.einsum("qhd,kd->hqk", q.float(), k[:, 0].float()) / math.sqrt(q.shape[-1])
    scores += torch.full((len(q), len(k)), -math.inf).triu(1)
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    out = powers.to(q.dtype).float() @ v[:, 0].float() / powers.sum(-1, keepdim=True)
    out[:, len(q) * 3 // 4 :] *= late
    return out.transpose(0, 1).to(q.dtype).contiguous(), scores.logsumexp(-1).T.contiguous()


@pytest.mark.parametrize(
    ("subject", "sound", "fault", "shown_by"),
    [
        (partial(narrow, "RMSNormFwdOp"), rms_norm, {"eps": 0}, "small"),
        (partial(narrow, "GeluFwdOp", **ELEMENTWISE), gelu, {"approximate": "tanh"}, "tail"),
        (partial(subject_of, "GQAVarlenFwdOp", **ATTENTION), causal_attention, {"late": 1.02}, "ordinary"),
    ],
    ids=["eps-of-0", "tanh-for-erf", "late-rows"],
)
def test_a_planted_error_is_rejected_in_bfloat16(serving, subject, sound, fault, shown_by):
    with serving(sound):
        values.magnitudes(subject())
    with serving(partial(sound, **fault)), pytest.raises(AssertionError, match=f"on {shown_by} inputs"):
        values.magnitudes(subject())


@pytest.mark.parametrize("tokens", [512, 1024])
def test_late_rows_of_causal_attention_are_held_to_their_own_scale(tokens):
    op, draw = catalog.op_class("GQADenseFwdOp")(is_causal=True), torch.Generator().manual_seed(tokens)
    q, k, v = torch.randn(3, tokens, 1, 64, generator=draw).bfloat16()
    expected = accuracy.expect(op.reference, [q[None], k[None], v[None]])
    assert expected.check(causal_attention(op, q, k, v)[0][None]) < 0.6
    with pytest.raises(accuracy.AccuracyError, match="The slack of this row"):
        expected.check(causal_attention(op, q, k, v, late=1.02)[0][None])


@pytest.mark.parametrize(
    ("subject", "sound", "ignored"),
    [
        (partial(narrow, "RMSNormFwdOp"), rms_norm, {"eps": 2**-23}),
        (partial(narrow, "GeluFwdOp", **ELEMENTWISE), gelu, {"approximate": "none"}),
        (partial(narrow, "GeluFwdOp", **ELEMENTWISE), gelu, {"approximate": "tanh"}),
    ],
    ids=["eps", "always-erf", "always-tanh"],
)
def test_an_ignored_param_is_caught(serving, subject, sound, ignored):
    with serving(sound):
        values.params_are_honoured(subject())
    with serving(partial(sound, **ignored)), pytest.raises(AssertionError, match="elements are wrong"):
        values.params_are_honoured(subject())


def test_a_param_that_the_reference_ignores_has_to_be_named(monkeypatch):
    subject = narrow("LeakyReluFwdOp", **ELEMENTWISE)
    excused = replace(subject, inert=frozenset(["LeakyReluFwdOp.negative_slope"]))
    values.params_change_the_output(subject)
    with pytest.raises(AssertionError, match="named as inert, but"):
        values.params_change_the_output(excused)
    with pytest.raises(AssertionError, match="named as inert, but"):
        values.inert_params_change_nothing(excused)
    monkeypatch.setattr(subject.op_type, "reference", lambda op, x: x.relu())
    values.params_change_the_output(excused)
    values.inert_params_change_nothing(excused)
    with pytest.raises(AssertionError, match=r"no value of LeakyReluFwdOp\.negative_slope"):
        values.params_change_the_output(subject)
    with pytest.raises(ValueError, match=r"inert names LeakyReluFwdOp\.slope"):
        contract_tests("elementwise", inert={"LeakyReluFwdOp.slope": "It is misspelt."})


@pytest.mark.parametrize(
    ("name", "options", "param", "inputs"),
    [
        ("LayerNormFwdOp", {}, "eps", "small"),
        ("NanToNumFwdOp", ELEMENTWISE, "neginf", "-inf"),
        ("AddFwdOp", ELEMENTWISE, "scalar", "ordinary"),
        ("GemmFwdOp", {}, "trans_a", "ordinary"),
    ],
)
def test_a_witness_has_the_inputs_that_its_param_needs(name, options, param, inputs):
    subject = subject_of(name, **options)
    found = values.witness(subject, next(one for one in subject.op_type.spec.params if one.name == param))
    first, second = (call.params for call in found.calls)
    assert [name for name in first if first[name] != second[name]] == [param]
    assert str(found.draw).startswith(inputs)


def sampler_of(subject, profile="small", **changes):
    call = subject.call(profile)
    call = replace(call, values={**call.values, **changes})
    return Sampler(subject.op(call), call, "cpu")


def test_magnitudes_go_as_far_as_the_dtype_allows():
    subject = narrow("MulFwdOp", **ELEMENTWISE)
    roomy, tight = (sampler_of(subject, T=dtype, U=dtype) for dtype in (torch.bfloat16, torch.float16))
    assert [roomy.draw(one).exponent for one in DISTRIBUTIONS] == [one.exponent for one in DISTRIBUTIONS]
    small = tight.draw(BY_NAME["small"])
    assert -10 < small.exponent < -4
    assert torch.mul(*small.inputs).abs().max() > torch.finfo(torch.float16).tiny
    (x,) = sampler_of(narrow("ExpFwdOp", **ELEMENTWISE), T=torch.bfloat16).draw(BY_NAME["outlying"]).inputs
    assert 40 < x.max() < 88


def test_magnitudes_stop_where_float32_cannot_give_the_truth():
    sampler = sampler_of(subject_of("CrossEntropyTotalsFwdOp"), "ragged", T=torch.bfloat16)
    # Far apart, the logits' total is 1 and a little, whose logarithm has few true bits.
    assert 0 < sampler.draw(BY_NAME["outlying"]).exponent < 8


def test_stated_values_keep_their_sign_and_indices_stay():
    logarithm = sampler_of(narrow("LogFwdOp", **ELEMENTWISE), T=torch.bfloat16)
    assert logarithm.draw(BY_NAME["tail"]) is None
    (x,) = logarithm.draw(BY_NAME["small"]).inputs
    assert 0 < x.min() <= x.max() < 0.01
    rope = sampler_of(subject_of("RoPEFwdOp", at_most={"B": 2, "H": 2, "G": 2}))
    q, _, *stated = rope.draw(BY_NAME["large"]).inputs
    assert torch.equal(q, 16 * rope.ordinary.inputs[0])
    assert all(map(torch.equal, stated, rope.ordinary.inputs[2:]))


def test_nightly_postpones_only_what_it_names_and_needs_no_gpu():
    tests = contract_tests("transform", nightly=(r"opcheck\[.*Fwd", "workload"))

    def postponed(method):
        cases = method.pytestmark[0].args[1]
        return {case.id for case in cases if any(mark.name == "nightly" for mark in case.marks)}

    on_the_cpu = set() if torch.cuda.is_available() else {"HadamardTransformFwdOp-cpu"}
    assert postponed(tests.test_opcheck) == on_the_cpu
    assert not postponed(tests.test_workload)


def test_a_nan_is_no_witness_among_inputs_on_which_the_other_value_diverges():
    subject = subject_of("SelectiveScanFwdOp", lengths=("Batch", "S"), at_most={"G": 3, "Q": 9})
    found = values.witness(subject, subject.op_type.spec.params[0])
    assert all(tensor is None or tensor.isfinite().all() for tensor in found.draw.inputs)
