"""The selective scan and the decode step, against the closed form of the recurrence."""

from itertools import accumulate, pairwise

import pytest
import torch
from torch.nn import functional

from tileops import mamba
from tileops.core import accuracy

BF16, FP32 = torch.bfloat16, torch.float32
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def draw(device, dtype, *shapes):
    generator = torch.Generator(device).manual_seed(len(shapes))
    return [torch.randn(shape, generator=generator, dtype=dtype, device=device) for shape in shapes]


def closed_form(u, steps, A, B, C, first):
    """Return the outputs and the last state: each write, decayed by the steps that have come after it.

    Tokens are on the last axis, and ``B`` and ``C`` are ``(channels, N, tokens)``.
    """
    dtype = u.dtype
    u, steps, A, B, C, first = (tensor.double() for tensor in (u, steps, A, B, C, first))
    writes = torch.cat([first[..., None], (steps * u)[:, None] * B], 2)
    elapsed = functional.pad(steps, (1, 0)).cumsum(1)
    since = (elapsed[:, :, None] - elapsed[:, None]).tril()
    states = ((since[:, None] * A[..., None, None]).exp().tril() * writes[:, :, None]).sum(3)
    return (states[..., 1:] * C).sum(1).to(dtype), states[..., -1].to(dtype)


def check(ours, theirs, inputs, mutated=()):
    accuracy.expect(theirs, inputs, mutated).check(ours(*inputs), inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("size", "groups"), [(16, 1), (5, 2), (32, 1)])
def test_packed_sequences_and_their_gradients(device, size, groups):
    offsets = [0, *accumulate([0, 1, 37, 16, 0, 11])]
    channels, tokens, count = 36, offsets[-1], len(offsets) - 1

    def ours(u, delta, A, B, C, D, z, bias, first):
        packed = torch.tensor(offsets, device=device)
        return mamba.selective_scan_fn(
            u, delta, A, B, C, D, z, bias, True, True, initial_states=first, cu_seqlens=packed
        )

    def theirs(u, delta, A, B, C, D, z, bias, first):
        steps = functional.softplus(delta[0] + bias[:, None])
        B, C = (tensor[0].repeat_interleave(channels // groups, 0) for tensor in (B, C))
        parts = [
            closed_form(u[0, :, a:b], steps[:, a:b], A, B[..., a:b], C[..., a:b], state)
            for (a, b), state in zip(pairwise(offsets), first, strict=True)
        ]
        y = (torch.cat([y for y, _ in parts], 1) + D[:, None] * u) * functional.silu(z)
        return y, torch.stack([state for _, state in parts])

    def with_gradients(forward):
        def run(grad_y, grad_states, *inputs):
            with torch.enable_grad():
                leaves = [tensor.detach().requires_grad_() for tensor in inputs]
                outputs = forward(*leaves)
                return *outputs, *torch.autograd.grad(outputs, leaves, (grad_y, grad_states))

        return run

    row, states, projection = (1, channels, tokens), (count, channels, size), (1, groups, size, tokens)
    shapes = row, states, row, row, states[1:], projection, projection, (channels,), row, (channels,), states
    inputs = draw(device, FP32, *shapes)
    inputs[4] = -inputs[4].exp()
    actual = with_gradients(ours)(*inputs)
    for result, truth in zip(actual, with_gradients(theirs)(*(t.double() for t in inputs)), strict=True):
        assert (result - truth).abs().max() <= 2**-19 * truth.abs().max()  # 16 steps of float32.


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rate", [-1e-6, -0.3, -1e4])
def test_a_prefill_in_pieces_and_then_decoding_equal_one_pass(device, rate):
    u, delta, B, C = draw(device, FP32, (1, 36, 50), (1, 36, 50), (1, 16, 50), (1, 16, 50))
    A, steps = torch.full((36, 16), rate, device=device), functional.softplus(delta)
    state, outputs = torch.zeros(1, 36, 16, device=device), []
    for start, end in pairwise([0, 3, 45]):
        x, dt, b, c = (tensor[..., start:end] for tensor in (u, steps, B, C))
        y, state = mamba.selective_scan_fn(x, dt, A, b, c, return_last_state=True, initial_states=state)
        outputs.append(y)
    for at in range(45, 50):
        x, dt, b, c = (tensor[..., at] for tensor in (u, steps, B, C))
        outputs.append(mamba.selective_state_update(state, x, dt, A, b, c)[..., None])
    truths = closed_form(u[0].double(), steps[0], A, B, C, torch.zeros_like(A))
    for result, truth in zip((torch.cat(outputs, 2), state), truths, strict=True):
        assert (result[0] - truth).abs().max() <= 50 * 2**-23 * truth.abs().max()  # A step for each token.


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize(("width", "size", "state_dtype"), [(64, 128, FP32), (7, 260, BF16)])
def test_a_step_of_mamba2_updates_only_its_slots(device, expanded, width, size, state_dtype):
    slots = [4, -1, 0, 5, 2]  # The pool has five.

    def parts_of(projected, memory):
        x, B, C, dt = projected.split([4 * width, 2 * size, 2 * size, 4], 1)
        return memory[:, :4], x.unflatten(1, (4, -1)), dt, B.unflatten(1, (2, -1)), C.unflatten(1, (2, -1))

    def ours(projected, memory, A_log, D, bias):
        state, x, dt, B, C = parts_of(projected, memory)
        indices = torch.tensor(slots, device=device)
        if not expanded:
            return mamba.SSDRecurrentFwdOp(True, A_is_log=True)(
                A_log, dt, x, B, C, state, D, None, bias, indices
            )
        A = (-A_log.exp())[:, None, None].expand(4, width, size)
        dt, D, bias = (tensor[..., None].expand(*tensor.shape, width) for tensor in (dt, D, bias))
        return mamba.selective_state_update(state, x, dt, A, B, C, D, None, bias, True, indices)

    def theirs(projected, memory, A_log, D, bias):
        state, x, dt, B, C = parts_of(projected.to(A_log.dtype), memory)
        y = torch.zeros_like(x)
        for row, head in ((row, head) for row in (0, 2, 4) for head in range(4)):
            step = functional.softplus(dt[row, head] + bias[head])
            kept = (-A_log[head].exp() * step).exp() * state[slots[row], head].to(x.dtype)
            state[slots[row], head] = new = kept + step * torch.outer(x[row, head], B[row, head // 2])
            y[row, head] = new @ C[row, head // 2] + D[head] * x[row, head]
        return y.to(projected.dtype)

    (projected,) = draw(device, BF16, (5, 4 * (width + size + 1)))
    (memory,) = draw(device, state_dtype, (5, 5, width, size))
    check(ours, theirs, [projected, memory, *draw(device, FP32, (4,), (4,), (4,))], mutated=[1])


@pytest.mark.gpu
def test_a_slot_far_into_a_pool_of_over_2_to_the_31_elements():
    pool = torch.empty(2**31 // (4 * 64 * 128) + 9, 4, 64, 128, device="cuda")
    slots = torch.tensor([len(pool) - 1, 0], dtype=torch.int32, device="cuda")
    A, small = draw("cuda", FP32, (4,), (2, 4, 64, 128))
    inputs = A, *draw("cuda", BF16, (2, 4), (2, 4, 64), (2, 2, 128), (2, 2, 128))
    pool[slots] = small
    op = mamba.SSDRecurrentFwdOp(True, A_is_log=True)
    assert torch.equal(op(*inputs, pool, slots=slots), op(*inputs, small))
    assert torch.equal(pool[slots], small)


@pytest.mark.gpu
def test_more_sequences_times_heads_than_a_grid_axis_holds():
    op = mamba.SSDRecurrentFwdOp(True, A_is_log=True)
    inputs = draw(
        "cuda", FP32, (64,), (1025, 64), (1025, 64, 4), (1025, 1, 4), (1025, 1, 4), (1025, 64, 4, 4)
    )
    check(op, op.reference, inputs, mutated=[5])


@pytest.mark.gpu
def test_65536_tokens_do_not_drift():
    """With no decay the last state is a plain sum, whose rounding grows as the root of the length."""
    u, B = draw("cuda", FP32, (1, 2, 65536), (1, 16, 65536))
    A = torch.zeros(2, 16, device="cuda")
    _, state = mamba.selective_scan_fn(u, torch.ones_like(u), A, B, B, return_last_state=True)
    truth = u.double() @ B.double().mT
    assert (state - truth).abs().max() <= 256 * 2**-23 * truth.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("sequences", [4096, 4097, 4223])
def test_the_gradients_of_parameters_sum_over_many_sequences(sequences):
    by_token, by_state = (sequences, 1, 3), (sequences, 1, 1, 2)
    shapes = by_token, by_token, by_token, (3, 2), by_state, by_state, (3,), by_token, (3,), (sequences, 3, 2)
    inputs = draw("cuda", FP32, *shapes)
    inputs[3] = -inputs[3].abs()
    op = mamba.SelectiveScanBwdOp(delta_softplus=True)
    check(op, op.reference, inputs)
