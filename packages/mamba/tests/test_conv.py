"""The convolution against torch's `conv1d`, one sequence at a time."""

from itertools import accumulate, groupby, pairwise

import pytest
import torch
from torch.nn import functional

from tileops import mamba
from tileops.core import accuracy

BF16, FP32 = torch.bfloat16, torch.float32
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# Empty, shorter than the window, and ending before, at and after the edge of a kernel's run.
LENGTHS = [0, 1, 2, 29, 32, 0, 0, 3, 70, 1, 33, 0]


def draw(device, dtype, *shapes):
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype, device=device) for shape in shapes]


def conv1d(x, weight, bias, activation="silu", before=None):
    """Convolve ``(channels, tokens)`` that follow ``before``, or zeros."""
    before = x.new_zeros(len(x), weight.shape[1]) if before is None else before
    y = functional.conv1d(torch.cat([before, x], 1), weight[:, None], bias, groups=len(x))
    y = y[:, y.shape[1] - x.shape[1] :]
    return functional.silu(y) if activation else y


def with_gradients(forward):
    def run(grad, *inputs):
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in inputs]
            y = forward(*leaves)
            return y, *torch.autograd.grad(y, leaves, grad)

    return run


def check(ours, theirs, inputs, mutated=()):
    accuracy.expect(theirs, inputs, mutated).check(ours(*inputs), inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("taps", "activation", "dtype"), [(4, "silu", BF16), (3, None, FP32), (8, "silu", FP32)]
)
@pytest.mark.parametrize("packing", ["cu_seqlens", "seq_idx"])
def test_packed_sequences_stay_apart_and_padding_gives_zeros(device, taps, activation, dtype, packing):
    offsets = [0, *accumulate(LENGTHS)]
    padding = 40
    ids = [at for at, length in enumerate(LENGTHS) for _ in range(length)] + [-1] * padding
    assert [len(list(run)) for _, run in groupby(ids)] == [*filter(None, LENGTHS), padding]
    given = {packing: torch.tensor(offsets if packing == "cu_seqlens" else [ids], device=device)}

    def ours(x, weight, bias):
        return mamba.causal_conv1d_fn(x, weight, bias, activation=activation, **given)

    def theirs(x, weight, bias):
        parts = [conv1d(x[0, :, start:end], weight, bias, activation) for start, end in pairwise(offsets)]
        return functional.pad(torch.cat(parts, 1), (0, padding))[None]

    grad, x, weight, bias = draw(device, dtype, (1, len(ids), 24), (1, len(ids), 24), (24, taps), (24,))
    check(with_gradients(ours), with_gradients(theirs), [grad.mT, x.mT, weight, bias])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [1, 2, 45])
def test_initial_and_final_states_have_gradients(device, tokens):
    def ours(x, weight, bias, initial):
        outputs = mamba.causal_conv1d_fn(x, weight, bias, None, initial, True, activation="swish")
        return torch.cat(outputs, 2)

    def theirs(x, weight, bias, initial):
        y = torch.stack([conv1d(row, weight, bias, before=old) for row, old in zip(x, initial, strict=True)])
        return torch.cat([y, torch.cat([initial, x], 2)[..., -3:]], 2)

    inputs = draw(device, BF16, (3, 24, tokens + 3), (3, 24, tokens), (24, 4), (24,), (3, 24, 3))
    check(with_gradients(ours), with_gradients(theirs), inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kept", "channels_last"), [(3, False), (3, True), (4, False), (16, False)])
def test_a_packed_prefill_continues_each_slot(device, kept, channels_last):
    offsets = [0, *accumulate(LENGTHS)]
    slots = [3, 14, 0, -1, 7, 8, -1, 2, 5, 1, 13, 6]
    continued = [at % 3 != 2 for at in range(len(slots))]
    tokens = offsets[-1] + 5

    def pool_of(memory):  # Slots are further apart than their size, as in a server's pages.
        pool = memory[:, : 24 * kept]
        return pool.view(15, kept, 24).mT if channels_last else pool.view(15, 24, kept)

    def ours(x, memory, weight, bias):
        tensors = [torch.tensor(values, device=device) for values in (slots, offsets, continued)]
        named = dict(zip(("conv_state_indices", "cu_seqlens", "has_initial_state"), tensors, strict=True))
        return mamba.causal_conv1d_update(x, pool_of(memory), weight, bias, "silu", **named)

    def theirs(x, memory, weight, bias):
        y, pool = torch.zeros_like(x), pool_of(memory)
        for slot, has_state, (start, end) in zip(slots, continued, pairwise(offsets), strict=True):
            if slot >= 0:
                before = functional.pad(pool[slot] * has_state, (1, 0))
                y[0, :, start:end] = conv1d(x[0, :, start:end], weight, bias, before=before)
                pool[slot] = torch.cat([before, x[0, :, start:end]], 1)[:, -kept:]
        return y

    x, *others = draw(device, BF16, (1, tokens, 40), (15, 24 * kept + 8), (24, 4), (24,))
    check(ours, theirs, [x[..., 8:32].mT, *others], mutated=[1])


@pytest.mark.parametrize("device", DEVICES)
def test_a_prefill_in_pieces_and_then_decoding_equal_one_pass(device):
    x, weight = draw(device, BF16, (2, 24, 80), (24, 4))
    state = x.new_zeros(2, 24, 3)
    pieces = [mamba.causal_conv1d_update(piece, state, weight) for piece in x[..., :75].split([2, 40, 33], 2)]
    steps = [mamba.causal_conv1d_update(token, state, weight)[..., None] for token in x[..., 75:].unbind(2)]
    assert torch.equal(torch.cat(pieces + steps, 2), mamba.causal_conv1d_fn(x, weight))
    assert torch.equal(state, x[..., -3:])


@pytest.mark.gpu
def test_a_slot_far_into_a_pool_of_over_2_to_the_31_elements():
    pool = torch.empty(2**31 // (1024 * 3) + 9, 1024, 3, dtype=BF16, device="cuda")
    slots = torch.tensor([len(pool) - 1, 0], dtype=torch.int32, device="cuda")
    x, small, weight = draw("cuda", BF16, (2, 1024), (2, 1024, 3), (1024, 4))
    pool[slots] = small
    y = mamba.causal_conv1d_update(x, pool, weight, conv_state_indices=slots)
    assert torch.equal(y, mamba.causal_conv1d_update(x, small, weight))
    assert torch.equal(pool[slots], small)


def test_what_is_not_supported_is_refused():
    x, state, weight = draw("cpu", FP32, (1, 8, 5), (1, 8, 3), (8, 4))
    ids = torch.zeros(1, 5, dtype=torch.int32)
    with pytest.raises(ValueError, match="do not go with seq_idx"):
        mamba.causal_conv1d_fn(x, weight, seq_idx=ids, initial_states=state)
    with pytest.raises(NotImplementedError, match="cache_seqlens"):
        mamba.causal_conv1d_update(x, state, weight, cache_seqlens=ids[0, :1])
    with pytest.raises(ValueError, match="W - 1 <= K"):
        mamba.causal_conv1d_update(x, state[..., :2], weight)
    with pytest.raises(ValueError, match="activation"):
        mamba.causal_conv1d_fn(x, weight, activation="gelu")
