"""Mamba-2 on the chunked kernels, on inputs that have broken other libraries."""

import math
from functools import partial

import pytest
import torch

from tileops.core import accuracy
from tileops.mamba import Mamba2BwdOp, Mamba2FwdOp, SSDRecurrentFwdOp
from tileops.testing.sanitizer import memcheck, racecheck

pytestmark = pytest.mark.gpu
BY_TOKEN = ("x", "dt", "B", "C")


def draw(tokens, *, batch=1, offsets=None, groups=2, heads=10, size=128, width=64):
    """Return the inputs of both ops by name."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    states = (batch if offsets is None else len(offsets) - 1, heads, width, size)
    inputs = {
        **{name: normal(batch, tokens, heads, width).bfloat16() for name in ("x", "grad_y")},
        **{name: normal(batch, tokens, groups, size).bfloat16() for name in "BC"},
        **{name: normal(states) for name in ("initial_states", "grad_final_states")},
        "dt": normal(batch, tokens, heads).bfloat16(),
        "A": -torch.logspace(-2, 1, heads),
        "dt_bias": normal(heads) - 1,
        "D": normal(heads).bfloat16(),
    }
    if offsets is not None:
        inputs["cu_seqlens"] = torch.tensor(offsets)
    return {name: tensor.cuda() for name, tensor in inputs.items()}


def in_order(op, inputs):
    return [inputs.get(declared.name) for declared in op.spec.inputs]


def check(inputs, **params):
    for op in (Mamba2FwdOp(**params), Mamba2BwdOp(**params)):
        tensors = in_order(op, inputs)
        accuracy.expect(op.reference, tensors).check(op(*tensors))


@pytest.mark.smoke
def test_sequences_start_inside_chunks_or_are_empty_and_padding_follows():
    inputs = draw(300, offsets=[0, 0, 3, 4, 4, 68, 200])
    for name in (*BY_TOKEN, "grad_y"):
        inputs[name][:, 200:] = math.nan
    check(inputs)


@pytest.mark.parametrize("tokens", [1, 2, 64, 65])
def test_one_short_sequence_with_an_initial_state(tokens):
    check(draw(tokens))


@pytest.mark.parametrize("offsets", [None, [0, 70, 150]])
def test_seq_idx_clears_the_state_but_not_a_packed_sequences_first(offsets):
    inputs = draw(150, offsets=offsets)
    inputs["seq_idx"] = torch.bucketize(torch.arange(150), torch.tensor([4, 63, 64, 69, 133]))[None].cuda()
    check(inputs)


@pytest.mark.parametrize("softplus", [True, False])
def test_the_step_is_clamped(softplus):
    check(draw(100, batch=2), dt_softplus=softplus, dt_min=0.1, dt_max=0.7)


@pytest.mark.parametrize("factor", [0.0, 1e9])
def test_gates_of_0_and_very_negative_ones(factor):
    inputs = draw(150, heads=4)
    inputs["A"] *= factor
    check(inputs)


def test_a_state_of_256_for_heads_of_128():
    check(draw(200, groups=1, heads=3, size=256, width=128))


@pytest.mark.full
def test_batch_times_heads_above_65535():
    check(draw(2, batch=4100, heads=16, size=8, width=8))


@pytest.mark.full
def test_65536_tokens_do_not_drift():
    inputs = draw(65536, groups=1, heads=1, width=8)
    inputs["A"] *= 0.01
    op = Mamba2FwdOp()
    tensors = in_order(op, inputs)
    y, states = op(*tensors)
    true_y, true_states = op.reference(*(None if t is None else t.double() for t in tensors))
    for actual, truth in ((y[:, -256:], true_y[:, -256:]), (states, true_states)):
        assert (actual - truth).norm() <= torch.finfo(y.dtype).eps * truth.norm()


def test_a_prefill_in_pieces_and_then_decoding_are_one_pass():
    inputs = draw(173, batch=2)
    op = Mamba2FwdOp()
    states = inputs["initial_states"]
    outputs = []
    for piece in (slice(100), slice(100, 170)):
        part = {name: inputs[name][:, piece] for name in BY_TOKEN}
        y, states = op(*in_order(op, inputs | part | {"initial_states": states}))
        outputs.append(y)
    step = SSDRecurrentFwdOp(dt_softplus=True)
    for token in range(170, 173):
        x, dt, B, C = (inputs[name][:, token] for name in BY_TOKEN)
        outputs.append(step(inputs["A"], dt, x, B, C, states, inputs["D"], None, inputs["dt_bias"])[:, None])
    accuracy.expect(op.reference, in_order(op, inputs)).check((torch.cat(outputs, 1), states))


@pytest.mark.parametrize("name", BY_TOKEN)
def test_nan_shows_and_stays_in_its_sequence_and_group(name):
    inputs = draw(230, offsets=[0, 10, 220, 230], groups=2, heads=2)
    op = Mamba2FwdOp()
    before = op(*in_order(op, inputs))
    inputs[name][0, 100, 1] = math.nan
    tensors = in_order(op, inputs)
    reaches = (0, slice(74, 220), 1), (1, 1)  # From the start of its chunk on.
    for new, old, truth, reach in zip(op(*tensors), before, op.reference(*tensors), reaches, strict=True):
        assert not (new.isfinite() & truth.isnan()).any()
        new[reach] = old[reach]
        assert torch.equal(new, old)


SOURCE = """
import torch
from tileops.mamba import mamba_chunk_scan_combined
new = lambda *shape: torch.rand(shape).bfloat16().cuda().requires_grad_()
x, B, offsets = new(1, 150, 5, 40), new(1, 150, 1, 72), torch.tensor([0, 9, 9, 141]).cuda()
documents = torch.arange(150).cuda()[None] // 50
y, states = mamba_chunk_scan_combined(
    x, new(1, 150, 5), -new(5), B, B, 64, new(5), None, new(5), new(3, 5, 40, 72), documents, offsets,
    return_varlen_states=True,
)
(y.sum() + states.sum()).backward()
torch.cuda.synchronize()
"""


@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck(SOURCE)


@pytest.mark.full
def test_no_access_to_shared_memory_races():
    racecheck(SOURCE)
