"""An eager call: its checks, what `forward` is handed, and what an op remembers."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import toy_family as toy
from toy_family import AccumulateFwdOp, ScaleFwdOp, TwiceFwdOp, ViewFwdOp

from tileops.core import BUILTIN, Op, check, memo
from tileops.manifest import TensorMeta

X = torch.arange(12.0).reshape(3, 4)


@pytest.fixture
def scale():
    return ScaleFwdOp(target=BUILTIN)


def test_inputs_by_position_or_name(scale):
    bias = torch.ones(4)
    for _ in range(2):
        assert torch.equal(scale(X), 2 * X)
        assert torch.equal(scale(X, None), 2 * X)
        assert torch.equal(scale(X, bias), 2 * X + 1)
        assert torch.equal(scale(bias=bias, x=X), 2 * X + 1)


@pytest.mark.filterwarnings("ignore:.*(nested|Sparse)")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda op: op(X.double()), TypeError, "ScaleFwdOp.*'x'.*float64"),
        (lambda op: op(X.flatten()), ValueError, "'x' must have rank 2"),
        (lambda op: op(X, torch.ones(5)), ValueError, "'bias'.*N = 4"),
        (
            lambda op: op(X, torch.ones(4, device="meta")),
            ValueError,
            "bias must be on cpu, as x is, got meta",
        ),
        (lambda op: op(X.tolist()), TypeError, "x must be a tensor, got list"),
        (lambda op: op(X, 1.0), TypeError, "bias must be a tensor, got float"),
        (lambda op: op(X.clone().requires_grad_(), 1.0), TypeError, "bias must be a tensor, got float"),
        (lambda op: op(), TypeError, "x must be a tensor"),
        (lambda op: op(None, X), TypeError, "x must be a tensor"),
        (lambda op: op(X, None, None), TypeError, r"takes the inputs \(x, bias\), got 3"),
        (lambda op: op(X, x=X), TypeError, "two values for x"),
        (lambda op: op(X, baas=X), TypeError, "no input baas"),
        (lambda op: op(X.to_sparse()), TypeError, "x must be a dense tensor"),
        (lambda op: op(X.to_sparse_csr()), TypeError, "x must be a dense tensor"),
        (lambda op: op(X.to_mkldnn()), TypeError, "x must be a dense tensor"),
        (lambda op: op(torch.nested.nested_tensor(list(X))), TypeError, "x must be a dense tensor"),
    ],
)
def test_bad_input_is_refused_even_when_a_good_call_of_its_size_is_cached(scale, call, error, message):
    scale(X)
    scale(X, torch.ones(4))
    toy.launches.clear()
    with pytest.raises(error, match=message):
        call(scale)
    assert not toy.launches


def test_forward_gets_dense_aligned_inputs(scale):
    shifted = torch.arange(13.0)[1:].view(3, 4)
    views = [X, shifted, X.T.contiguous().T, X[:1].expand(3, 4), torch._neg_view(X), X.reshape(4, 3), X]
    for view in views * 2:
        assert torch.equal(scale(view), 2 * view)
        handed = toy.launches[-1][1]
        assert handed.is_contiguous()
        assert handed.data_ptr() % 16 == 0
        assert not handed.is_neg()
    assert handed is X


def test_strided_inputs_arrive_as_they_are_and_written_ones_are_copied_back():
    op = AccumulateFwdOp(target=BUILTIN)
    whole = torch.zeros(4, 6)
    x = X.T
    assert op(whole[:, :3], x) is None
    assert toy.launches[-1][2] is x
    assert torch.equal(whole, torch.cat([x, torch.zeros(4, 3)], 1))
    op(whole[:, :3], torch._neg_view(x))
    assert not whole.any()


def test_a_write_bumps_the_version():
    total = X.clone()
    product = torch.ones(3, 4, requires_grad=True) * total
    AccumulateFwdOp(target=BUILTIN)(total, X)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_a_write_in_inference_mode():
    with torch.inference_mode():
        total = torch.zeros(3, 4)
        AccumulateFwdOp(target=BUILTIN)(total, X)
    assert torch.equal(total, X)


def test_a_broadcast_input_cannot_be_written():
    with pytest.raises(ValueError, match="total is written in place"):
        AccumulateFwdOp(target=BUILTIN)(torch.zeros(4).expand(3, 4), X)


def test_empty_and_meta_calls_reach_no_kernel(scale):
    toy.launches.clear()
    assert scale(torch.ones(0, 4)).shape == (0, 4)
    assert AccumulateFwdOp(target=BUILTIN)(torch.ones(3, 0), torch.ones(3, 0)) is None
    y = scale(X.to("meta"))
    assert (y.device.type, y.shape) == ("meta", (3, 4))
    assert not toy.launches


def test_build_runs_forward_on_stand_ins_of_the_same_layout():
    view = torch.ones(3, 9)[:, 1:5]
    [choice] = AccumulateFwdOp().build(X, view, arch=80)
    handed = toy.launches[-1][2]
    assert (choice.key, choice.call.arch) == ("accumulate", 80)
    assert (handed.is_meta, handed.stride(), handed.data_ptr() % 16) == (True, (9, 1), 4)


def test_build_holds_forward_to_the_spec():
    class Transposing(ScaleFwdOp):
        def forward(self, x, bias=None):
            return x.T

    with pytest.raises(RuntimeError, match=r"forward returned \(\(4, 3\).* for y"):
        Transposing().build(X)


def test_last_call_and_roofline(scale):
    with pytest.raises(RuntimeError, match="has not called it yet"):
        scale.eval_roofline()
    scale(X)
    ScaleFwdOp(target=BUILTIN)(X[:1])
    assert scale.last_call.indices == {"M": 3, "N": 4, "T": torch.float32}
    assert (scale.last_call.kernels, scale.last_call.target) == (("any",), BUILTIN)
    assert scale.eval_roofline() == (24, 96)
    scale(X[:1].clone().requires_grad_())
    assert scale.last_call.kernels == ("row",)


def test_last_call_of_a_composition_has_its_stages_kernels():
    op = TwiceFwdOp(target=BUILTIN)
    assert torch.equal(op(X), 4 * X)
    assert op.last_call.kernels == ("any",)
    op(X[:1].clone().requires_grad_())
    assert (op.last_call.kernels, op.last_call.indices["M"]) == (("row",), 1)


def test_infer_output_shapes():
    op = ViewFwdOp()
    assert op._infer_output_shapes(X) == {"y": (4, 3)}
    assert op._infer_output_shapes(x=TensorMeta((5, 7), torch.float32)) == {"y": (7, 5)}


def test_params_are_checked_normalised_and_frozen():
    with pytest.raises(TypeError, match="'factor' must be float"):
        ScaleFwdOp("2")
    op = ViewFwdOp([1, 0])
    assert op.params == {"axes": (1, 0), "dtype": None}
    for name in ("axes", "target"):
        with pytest.raises(AttributeError, match=f"{name} is frozen"):
            setattr(op, name, None)
    assert repr(ScaleFwdOp(3, target="torch")) == "ScaleFwdOp(factor=3.0, target='torch')"


def test_equal_ops_share_kernels(scale):
    other = ScaleFwdOp(2, target=BUILTIN)
    assert len({scale, other, ScaleFwdOp(2), ScaleFwdOp(3, target=BUILTIN)}) == 3
    scale(X)
    other(torch.ones(7, 7))
    assert scale.last_call.choices[0].kernel is other.last_call.choices[0].kernel


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda op: pickle.loads(pickle.dumps(op))])
def test_a_used_op_can_be_copied(duplicate):
    op = TwiceFwdOp(3.0, target=BUILTIN)
    op(X)
    twin = duplicate(op)
    assert twin == op
    assert torch.equal(twin(X[:2]), 9 * X[:2])
    assert op.last_call.indices["M"] == 3
    with pytest.raises(AttributeError, match="frozen"):
        twin.factor = 1.0


def test_threads_share_an_op_while_its_caches_overflow(scale, monkeypatch):
    monkeypatch.setattr(memo, "LIMIT", 8)

    def work(start):
        for m in range(start, start + 100):
            x = torch.full((m, 2), float(m))
            assert torch.equal(scale(x), 2 * x)
            assert scale.last_call.indices["M"] == m

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(1, 200, 50)))
    assert len(check._checked) <= 8 + 4
    assert len(ScaleFwdOp._tables["scale"]._selectors) <= 8 + 4


def test_a_repeated_call_is_not_checked_or_chosen_again(scale, monkeypatch):
    weight = torch.nn.Parameter(torch.ones(4))
    with torch.no_grad():
        scale(X, weight)
        monkeypatch.setattr(check, "bind", None)
        monkeypatch.setattr(toy.RowKernel, "refusal", None)
        assert torch.equal(scale(X + 1, weight), 2 * X + 3)
    monkeypatch.undo()
    assert scale(X, weight).requires_grad


def test_mistakes_in_an_op_class_are_named(scale):
    class Nameless(Op):
        pass

    class Forgetful(Op):
        spec = ScaleFwdOp.spec

        def __init__(self):
            super().__init__()

    with pytest.raises(TypeError, match="Nameless has no spec"):
        Nameless()
    with pytest.raises(TypeError, match=r"must set self\.factor"):
        Forgetful()
    with pytest.raises(TypeError, match="strided_inputs names z"):
        type("Misspelt", (ScaleFwdOp,), {"strided_inputs": ("z",)})
    with pytest.raises(TypeError, match="is a composition"):
        type("Mixed", (TwiceFwdOp,), {"interfaces": ScaleFwdOp.interfaces})
    with pytest.raises(ValueError, match="interface must be one of 'scale', got 'skale'"):
        scale.kernel_for("skale", None)
    with pytest.raises(TypeError, match="takes a ToyCall, got tuple"):
        scale.kernel_for("scale", (3, 4))


def test_imports_stay_light_and_a_clashing_package_is_named(python):
    source = """
import tileops, torch
tileops.__file__ = "/site/tileops/__init__.py"
try:
    import tileops.core
except ImportError as error:
    print(error)
tileops.__file__ = None
import toy_family
toy_family.ScaleFwdOp()(torch.ones(2, 2))
print({"tilelang", "torch._dynamo"} & set(sys.modules))
"""
    clash, imported = python(source).splitlines()
    assert "pip uninstall tileops" in clash
    assert imported == "set()"
