"""The operator: tracing, compiling, dispatch modes and subclasses."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from toy_family import AccumulateFwdOp, ScaleBwdOp, ScaleFwdOp, SquareFwdOp, TwiceFwdOp, ViewFwdOp

from tileops.core import BUILTIN, dispatch

X = torch.arange(12.0).reshape(3, 4)


@pytest.fixture(autouse=True)
def _cold():
    torch._dynamo.reset()


class Block(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x)


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **(kwargs or {}))


def grad(*shape):
    return torch.randn(*shape).requires_grad_()


CALLS = {
    "kernel": lambda: (ScaleFwdOp(target=BUILTIN), [X.T, None]),
    "gradients": lambda: (ScaleFwdOp(3.0), [grad(3, 4), grad(4)]),
    "null output": lambda: (ScaleBwdOp(), [X]),
    "write": lambda: (AccumulateFwdOp(target=BUILTIN), [X.clone(), X]),
    "buffer": lambda: (SquareFwdOp(), [grad(3, 4), torch.zeros(1)]),
    "no buffer": lambda: (SquareFwdOp(), [grad(3, 4), None]),
    "tuple and dtype params": lambda: (ViewFwdOp(dtype=torch.bfloat16), [X]),
    "composition": lambda: (TwiceFwdOp(), [grad(3, 4)]),
}


@pytest.mark.parametrize("name", [name for name in CALLS if name != "composition"])
def test_opcheck(name):
    op, inputs = CALLS[name]()
    assert set(torch.library.opcheck(op._operator, (*inputs, op._key)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", CALLS)
def test_compiled_equals_eager(name):
    def outcome(wrap):
        torch.manual_seed(0)
        op, inputs = CALLS[name]()
        result = wrap(op)(*inputs)
        first = result[0] if isinstance(result, tuple) else result
        if first is not None and first.requires_grad:
            first.sum().backward()
        return result, inputs, [tensor.grad for tensor in inputs if tensor is not None]

    compiled = outcome(lambda op: torch.compile(op, fullgraph=True, backend="aot_eager"))
    torch.testing.assert_close(compiled, outcome(lambda op: op), rtol=0, atol=0)


def test_inductor_with_gradients_and_a_null_output():
    x = grad(3, 4)
    torch.compile(ScaleFwdOp(3.0), fullgraph=True)(x).backward(X)
    assert torch.equal(x.grad, 3 * X)


def test_equal_blocks_and_dynamic_sizes_take_one_graph():
    counter = CompileCounterWithBackend("aot_eager")
    for m in range(2, 34):
        block = Block(TwiceFwdOp(target=BUILTIN))
        block.compile(backend=counter, fullgraph=True, dynamic=True)
        assert block(torch.ones(m, 40)).eq(4).all()
    assert counter.frame_count == 1
    block = Block(TwiceFwdOp(3.0, target=BUILTIN))
    block.compile(backend=counter, fullgraph=True, dynamic=True)
    assert block(torch.ones(5, 40)).eq(9).all()


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_op_may_be_constructed_in_a_compiled_function(dynamic):
    @torch.compile(fullgraph=True, backend="aot_eager", dynamic=dynamic)
    def function(x, factor, axes):
        return ViewFwdOp(axes)(TwiceFwdOp(factor)(ScaleFwdOp(factor)(x, bias=x[0])))

    for factor in (2.0, 3.0, 4.0):
        assert torch.equal(function(X, factor, (1, 0)), (factor**2 * (factor * X + X[0])).T)


def test_a_missing_gradient_does_not_stop_a_compiled_forward():
    y = torch.compile(ViewFwdOp(), fullgraph=True, backend="aot_eager")(grad(3, 4))
    with pytest.raises(NotImplementedError, match="ViewFwdOp has no gradient"):
        y.sum().backward()
    total, x = torch.zeros(3, 4), grad(3, 4)
    torch.compile(AccumulateFwdOp(), fullgraph=True, backend="aot_eager")(total, x)
    assert torch.equal(total, x)


def test_bad_input_is_named_when_tracing():
    with pytest.raises(Exception, match="'bias' must have shape"):
        torch.compile(ScaleFwdOp(), fullgraph=True, backend="eager")(X, torch.ones(5))


def test_a_composition_traces_to_its_stages():
    op = TwiceFwdOp()
    op(X)
    for graph in (make_fx(op)(X), make_fx(op, tracing_mode="symbolic")(X), make_fx(op, pre_dispatch=True)(X)):
        called = [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]
        assert called == ["tileops.scale_fwd.default"] * 2


def test_an_exported_program_runs_in_another_process(python, tmp_path):
    shapes = ({0: torch.export.Dim("m")},)
    stored = io.BytesIO()
    torch.export.save(torch.export.export(Block(ScaleFwdOp(5.0)), (X,), dynamic_shapes=shapes), stored)
    (tmp_path / "block.pt2").write_bytes(stored.getvalue())
    load = f"torch.export.load({str(tmp_path / 'block.pt2')!r}).module()"
    assert python(f"import torch, toy_family; print({load}(torch.ones(7, 4)).sum().item())") == "140.0"


def test_a_mode_sees_the_operator_or_under_eager_its_inside():
    op = ScaleFwdOp(target=BUILTIN)
    op(X)
    with Watcher() as inside, dispatch.eager():
        op(X)
    with Watcher() as outside:
        op(X)
    assert "aten.mul.Tensor" in inside.seen
    assert outside.seen == ["tileops.scale_fwd.default"]


def test_subclasses_see_the_operator():
    class Tagged(torch.Tensor):
        pass

    op = ScaleFwdOp(target=BUILTIN)
    for _ in range(2):
        pair = op(TwoTensor(X, -X))
        assert torch.equal(pair.a, -pair.b)
        assert type(op(X.as_subclass(Tagged))) is Tagged
        assert torch.equal(op(X), pair.a)
