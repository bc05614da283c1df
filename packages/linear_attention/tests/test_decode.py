"""The decode steps, against the delta rule written with matrices."""

import pytest
import torch
from torch.nn import functional

from tileops import linear_attention
from tileops.core import accuracy
from tileops.testing.sanitizer import memcheck

BF16, FP32 = torch.bfloat16, torch.float32
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
STEPS = {False: linear_attention.gated_delta_rule_decode, True: linear_attention.kda_decode}


def draw(device, dtype, *shapes):
    generator = torch.Generator(device).manual_seed(len(shapes))
    return [torch.randn(shape, generator=generator, dtype=dtype, device=device) for shape in shapes]


def step(state, q, k, v, g, beta):
    """Return one head's new ``(K, V)`` state and its output."""
    q, k = (x / (x @ x + 1e-6).sqrt() for x in (q, k))
    identity = torch.eye(len(k), dtype=k.dtype, device=k.device)
    state = (identity - beta * torch.outer(k, k)) @ (g.exp().reshape(-1, 1) * state) + beta * torch.outer(
        k, v
    )
    return state, q @ state / len(k) ** 0.5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("by_key", "v_first", "keys", "values", "bound"),
    [
        (False, False, 128, 128, None),
        (False, True, 96, 24, None),
        (True, False, 128, 40, None),
        (True, True, 256, 8, -5.0),
    ],
)
def test_a_step_on_a_fused_projection_updates_only_its_slots(device, by_key, v_first, keys, values, bound):
    slots = [4, -1, 0, 5, 2]  # The pool has five.
    gates = keys if by_key else 1

    def parts_of(projected):
        q, k, v, g, beta = projected.split([2 * keys, 2 * keys, 4 * values, 4 * gates, 4], 1)
        g = g.unflatten(1, (4, keys)) if by_key else g
        return q.unflatten(1, (2, -1)), k.unflatten(1, (2, -1)), v.unflatten(1, (4, -1)), g, beta

    def ours(projected, memory, A_log, dt_bias):
        return STEPS[by_key](
            *parts_of(projected),
            memory[:, :4],  # Slots are further apart than their size, as in a server's pages.
            torch.tensor(slots, device=device),
            A_log=A_log,
            dt_bias=dt_bias,
            use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=True,
            use_gate_in_kernel=True,
            state_v_first=v_first,
            **({"lower_bound": bound} if by_key else {}),
        )

    def theirs(projected, memory, A_log, dt_bias):
        q, k, v, g, beta = parts_of(projected.double())
        pool, o = memory.mT if v_first else memory, torch.zeros_like(v)
        for row, head in ((row, head) for row in (0, 2, 4) for head in range(4)):
            raw, rate = g[row, head] + dt_bias.view(4, -1)[head], A_log[head].double().exp()
            gate = -rate * functional.softplus(raw) if bound is None else bound * torch.sigmoid(rate * raw)
            token = q[row, head // 2], k[row, head // 2], v[row, head], gate, 2 * beta[row, head].sigmoid()
            pool[slots[row], head], o[row, head] = step(pool[slots[row], head].double(), *token)
        return o.to(projected.dtype)

    (projected,) = draw(device, BF16, (5, 4 * (keys + values + gates + 1)))
    shape = (values, keys) if v_first else (keys, values)
    inputs = [projected, *draw(device, FP32, (5, 5, *shape), (4,), (4 * gates,))]
    accuracy.expect(theirs, inputs, [1]).check(ours(*inputs), inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("gate", [-1e-7, -0.1, -1e4, -torch.inf])
def test_a_repeated_key_under_any_gate(device, gate):
    q, k, v, state = draw(device, FP32, (40, 1, 1, 32), (1, 1, 32), (40, 1, 1, 16), (1, 1, 32, 16))
    g, beta = torch.full((1, 1), gate, device=device), torch.full((1, 1), 0.9, device=device)
    truth = state[0, 0].double()
    for query, value in zip(q, v, strict=True):
        o = STEPS[False](query, k, value, g, beta, state, use_qk_l2norm_in_kernel=True)
        truth, expected = step(truth, *(x[0, 0].double() for x in (query, k, value, g, beta)))
        for result, wanted in ((o, expected), (state, truth)):
            assert (result - wanted).abs().max() <= 40 * 2**-23 * truth.abs().max()  # A step for each token.


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("by_key", [False, True])
def test_a_prefill_and_then_decoding_equal_one_pass(device, by_key):
    scan = linear_attention.chunk_kda if by_key else linear_attention.chunk_gated_delta_rule
    q, k, v, beta = draw(device, BF16, (2, 73, 1, 64), (2, 73, 1, 64), (2, 73, 2, 64), (2, 73, 2))
    (g,) = draw(device, FP32, (2, 73, 2, 64) if by_key else (2, 73, 2))
    inputs = q, k, v, -0.1 * g.abs(), beta.sigmoid()
    whole = scan(*inputs, output_final_state=True, use_qk_l2norm_in_kernel=True)
    _, state = scan(*(x[:, :70] for x in inputs), output_final_state=True, use_qk_l2norm_in_kernel=True)
    tokens = ([x[:, at] for x in inputs] for at in range(70, 73))
    o = torch.stack([STEPS[by_key](*token, state, use_qk_l2norm_in_kernel=True) for token in tokens], 1)
    for result, wanted in ((o, whole[0][:, 70:]), (state, whole[1])):
        assert (result - wanted).float().norm() <= 2**-7 * wanted.float().norm()  # A step of bfloat16.


@pytest.mark.gpu
def test_a_slot_far_into_a_pool_of_over_2_to_the_31_elements():
    pool = torch.empty(2**31 // (2 * 128 * 128) + 9, 2, 128, 128, device="cuda")
    slots = torch.tensor([len(pool) - 1, 0], dtype=torch.int32, device="cuda")
    inputs = draw("cuda", BF16, (2, 1, 128), (2, 1, 128), (2, 2, 128), (2, 2), (2, 2))
    (small,) = draw("cuda", FP32, (2, 2, 128, 128))
    pool[slots] = small
    assert torch.equal(STEPS[False](*inputs, pool, slots), STEPS[False](*inputs, small))
    assert torch.equal(pool[slots], small)


@pytest.mark.gpu
def test_more_sequences_times_heads_than_a_grid_axis_holds():
    op = linear_attention.GDNDecodeFwdOp(use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True)
    inputs = draw("cuda", FP32, *[(1025, 64, 8)] * 3, (1025, 64), (1025, 64), (1025, 64, 8, 8))
    accuracy.expect(op.reference, inputs, [5]).check(op(*inputs), inputs)


SOURCE = """
import torch
from tileops import linear_attention as f
new = lambda *shape: torch.rand(shape).cuda()
for batch, v_first in (3, False), (90, False), (3, True):
    q, v, beta = new(batch, 1, 72), new(batch, 3, 24), new(batch, 3)
    pool = new(batch - 1, 3, *((24, 72) if v_first else (72, 24)))
    options = {"slots": torch.arange(batch).cuda() - 1, "state_v_first": v_first}
    f.gated_delta_rule_decode(q, q, v, -beta, beta, pool, **options)
    f.kda_decode(q, q, v, -new(batch, 3, 72), beta, pool, **options)
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck(SOURCE)
