"""The chunked kernels, on inputs that have broken other libraries."""

import math
from functools import partial

import pytest
import torch

from tileops import linear_attention as la
from tileops.core import accuracy, dispatch
from tileops.linear_attention.kernels.chunk import launch
from tileops.testing.sanitizer import memcheck, racecheck

pytestmark = pytest.mark.gpu
KINDS = ["GDN", "KDA", "GLA", "DeltaNet"]
GATED = KINDS[:3]


def draw(kind, tokens, *, batch=1, offsets=None, heads=2, group=1, size=128, width=72, dtype=torch.bfloat16):
    """Return the inputs of a forward op by name, with keys of length 1 and an initial state."""
    generator = torch.Generator().manual_seed(0)
    normal = partial(torch.randn, generator=generator)
    shape = (batch, tokens, heads * group)
    inputs = {
        "q": normal(batch, tokens, heads, size).to(dtype),
        "k": torch.nn.functional.normalize(normal(batch, tokens, heads, size), dim=3).to(dtype),
        "v": normal(*shape, width).to(dtype),
        "g": -0.1 * torch.rand(shape if kind == "GDN" else (*shape, size), generator=generator),
        "beta": torch.rand(shape, generator=generator).to(dtype),
        "initial_state": normal(batch if offsets is None else len(offsets) - 1, heads * group, size, width),
        "cu_seqlens": None if offsets is None else torch.tensor(offsets, dtype=torch.int32),
    }
    inputs.pop({"GLA": "beta", "DeltaNet": "g"}.get(kind), None)
    return {name: None if tensor is None else tensor.cuda() for name, tensor in inputs.items()}


def calls(kind, inputs, **params):
    """Return the forward op and the backward op, each with its inputs in order."""
    generator = torch.Generator().manual_seed(1)
    grads = {
        f"grad_{name}": torch.randn(like.shape, generator=generator).to(like)
        for name, like in (("o", inputs["v"]), ("final_state", inputs["initial_state"]))
    }
    ops = [getattr(la, f"{kind}{direction}Op")(**params) for direction in ("Fwd", "Bwd")]
    return [(op, [(inputs | grads).get(declared.name) for declared in op.spec.inputs]) for op in ops]


def check(kind, inputs, **params):
    for op, tensors in calls(kind, inputs, **params):
        accuracy.expect(op.reference, tensors).check(op(*tensors))


def check_norms(op, tensors, roundings, tokens=slice(None)):
    """Hold each output to so many roundings to 16 bits, as a whole.

    This is for inputs on which the token-by-token reference rounds far less than any chunked form does.
    """
    truths = op.reference(*(t.double() if t is not None and t.is_floating_point() else t for t in tensors))
    for at, (actual, truth) in enumerate(zip(op(*tensors), truths, strict=True)):
        if truth is not None:
            part = (slice(None), tokens if truth.shape[1] == tensors[0].shape[1] else slice(None))
            error = (actual - truth)[part].norm() / truth[part].norm()
            assert error <= roundings * torch.finfo(tensors[0].dtype).eps / 2, f"output {at} of {op}"


@pytest.mark.smoke
@pytest.mark.parametrize("kind", KINDS)
def test_sequences_start_inside_chunks_or_are_empty_and_padding_follows(kind):
    inputs = draw(kind, 400, offsets=[0, 0, 3, 4, 4, 68, 200, 201, 265], group=2)
    for name in inputs.keys() - {"initial_state", "cu_seqlens"}:
        inputs[name][:, 265:] = math.nan
    check(kind, inputs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [1, 2, 64, 65])
def test_one_short_sequence_with_an_initial_state(kind, tokens):
    check(kind, draw(kind, tokens))


@pytest.mark.parametrize(
    ("kind", "size"), [("GDN", 8), ("GDN", 192), ("GDN", 256), ("KDA", 40), ("GLA", 256)]
)
def test_other_key_sizes_in_float16_with_transposed_states(kind, size):
    inputs = draw(kind, 200, batch=2, heads=1, group=5, size=size, width=136, dtype=torch.float16)
    inputs["initial_state"] = inputs["initial_state"].mT
    check(kind, inputs, state_v_first=True)


@pytest.mark.parametrize(("kind", "params"), [("GDN", {}), ("KDA", {}), ("KDA", {"lower_bound": -5.0})])
def test_fused_gates_and_norms(kind, params):
    inputs = draw(kind, 150, offsets=[0, 70, 140], heads=3, group=2)
    inputs["k"] *= 7
    inputs["A_log"] = torch.linspace(-3, 2, 6).cuda()
    inputs["dt_bias"] = torch.linspace(-4, 4, inputs["g"][0, 0].numel()).bfloat16().cuda()
    fused = [
        "use_qk_l2norm_in_kernel",
        "use_beta_sigmoid_in_kernel",
        "allow_neg_eigval",
        "use_gate_in_kernel",
    ]
    check(kind, inputs, **dict.fromkeys(fused, True), **params)


@pytest.mark.parametrize("kind", ["GDN", "KDA"])
def test_the_programs_for_gpus_without_wgmma(kind, monkeypatch):
    variant = launch.ChunkVariant
    monkeypatch.setattr(launch, "ChunkVariant", lambda **fields: variant(**fields | {"hopper": False}))
    with dispatch.prefer("chunk_backward"):  # This forgets the kernels chosen before, and those chosen here.
        check(kind, draw(kind, 150, offsets=[0, 70, 140], group=3, size=64))


@pytest.mark.parametrize("kind", GATED)
@pytest.mark.parametrize("gate", [-5.0, -60.0, -1e4, -math.inf])
def test_very_negative_gates(kind, gate):
    inputs = draw(kind, 150)
    inputs["g"][:, 40:90] = gate
    inputs["g"][:, 100::7] = gate
    forward, backward = calls(kind, inputs)
    for op, tensors in (forward,) if gate == -60 else (forward, backward):
        accuracy.expect(op.reference, tensors).check(op(*tensors))
    # At -60 a gate's gradient is 1e-26, and a running sum leaves float32's rounding of its neighbours there.
    check_norms(*backward, roundings=2)


@pytest.mark.parametrize("kind", GATED)
@pytest.mark.parametrize("factor", [0.0, 1e-4])
def test_gates_near_0(kind, factor):
    inputs = draw(kind, 300)
    inputs["g"] *= factor
    for op, tensors in calls(kind, inputs):
        check_norms(op, tensors, roundings=2)


@pytest.mark.parametrize("kind", ["GDN", "KDA"])
@pytest.mark.parametrize(("beta", "roundings"), [(0.0, 8), (0.5, 8), (1.0, 8), (1.9, 64)])
def test_repeated_keys(kind, beta, roundings):
    """The errors of a chunk's 64 writes then fall on one row of the state, where they add up at random.

    As beta nears 2 the writes alternate in sign and hardly fade, so their errors may add up in full.
    """
    inputs = draw(kind, 200)
    inputs["k"][:] = inputs["k"][:, :1].clone()
    inputs["g"] *= 0.01
    inputs["beta"].fill_(beta)
    inputs["beta"][:, 0] = 0.5
    for op, tensors in calls(kind, inputs):
        check_norms(op, tensors, roundings)


@pytest.mark.full
@pytest.mark.parametrize("kind", GATED)
def test_65536_tokens_do_not_drift(kind):
    inputs = draw(kind, 65536, heads=1, width=8)
    inputs["g"] *= 1e-3
    check_norms(*calls(kind, inputs)[0], roundings=2, tokens=slice(-256, None))


@pytest.mark.full
@pytest.mark.parametrize("kind", ["GDN", "KDA"])
def test_batch_times_heads_above_65535(kind):
    check(kind, draw(kind, 2, batch=4100, heads=8, group=2, size=8, width=8))


@pytest.mark.parametrize("kind", KINDS)
def test_a_prefill_in_pieces_and_then_single_tokens_are_one_pass(kind):
    inputs = draw(kind, 173, batch=2)
    op, tensors = calls(kind, inputs)[0]
    state = inputs.pop("initial_state")
    outputs = []
    for piece in (slice(100), slice(100, 170), slice(170, 171), slice(171, 172), slice(172, 173)):
        output, state = op(*(tensor[:, piece] for tensor in inputs.values() if tensor is not None), state)
        outputs.append(output)
    accuracy.expect(op.reference, tensors).check((torch.cat(outputs, 1), state))


@pytest.mark.parametrize("kind", GATED)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_shows_and_stays_in_its_sequence_and_head(kind, value):
    """Within those it may also reach tokens of its own chunk that the recurrence would spare."""
    clean = draw(kind, 230, offsets=[0, 10, 220, 230])
    before = [op(*tensors) for op, tensors in calls(kind, clean)]
    for name in clean.keys() - {"initial_state", "cu_seqlens"}:
        inputs = clean | {name: clean[name].clone()}
        inputs[name][(0, 100, 1, 0)[: clean[name].dim()]] = value
        for (op, tensors), olds in zip(calls(kind, inputs), before, strict=True):
            for new, old, truth in zip(op(*tensors), olds, op.reference(*tensors), strict=True):
                if new is not None:
                    assert not (new.isfinite() & ~truth.isfinite()).any(), name
                    first = 74 if op.spec.backward else 10
                    reach = (0, slice(first, 220), 1) if new.shape[1] == 230 else (1, 1)
                    new[reach] = old[reach]
                    assert torch.equal(new, old), name


SOURCE = """
import torch
from tileops import linear_attention as f
new = lambda *shape: (0.1 * torch.rand(shape)).bfloat16().cuda().requires_grad_()
q, v, beta, state = new(1, 150, 1, 72), new(1, 150, 3, 40), new(1, 150, 3), new(3, 3, 72, 40)
offsets = torch.tensor([0, 9, 9, 141]).cuda()
options = {"initial_state": state, "output_final_state": True, "cu_seqlens": offsets}
fused = {"use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True, "A_log": new(3), **options}
for o, last in (
    f.chunk_gated_delta_rule(q, q, v, new(1, 150, 3), beta, dt_bias=new(3), **fused),
    f.chunk_kda(q, q, v, new(1, 150, 3, 72), beta, dt_bias=new(3 * 72), **fused),
    f.chunk_gla(q, q, v, -new(1, 150, 3, 72), **options),
    f.chunk_delta_rule(q, q, v, beta, output_final_state=True),
):
    (o.sum() + last.sum()).backward()
torch.cuda.synchronize()
"""


@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck(SOURCE)


@pytest.mark.full
def test_no_access_to_shared_memory_races():
    racecheck(SOURCE)
