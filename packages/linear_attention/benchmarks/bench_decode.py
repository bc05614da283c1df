"""The decode steps against torch.compile, and flash-linear-attention if that is installed.

A peer gets a copy of the states that the step uses, so it has no slots to look up.
"""

from contextlib import suppress

import pytest

from tileops import bench, linear_attention
from tileops.bench.peers import installed, per_inputs, specialist


@specialist("fused_recurrent_gated_delta_rule", "fla.ops.gated_delta_rule")
def gdn(fla, case):
    def step(*tokens, **inputs):
        q, k, v, g, beta = tokens
        return fla.fused_recurrent_gated_delta_rule(q, k, v, g, beta=beta, output_final_state=True, **inputs)

    return on_one_token(step, case)


@specialist("fused_recurrent_kda_fwd", "fla.ops.kda.fused_recurrent")
def kda(fla, case):
    return on_one_token(fla.fused_recurrent_kda_fwd, case)  # It updates the state in place.


def on_one_token(function, case):
    def step(q, k, v, g, beta, state, slots, A_log, dt_bias):
        tokens = [tensor[:, None] for tensor in (q, k, v, g, beta)]
        return function(*tokens, initial_state=state, A_log=A_log, dt_bias=dt_bias, **case.arguments)[0][:, 0]

    return step


def without_slots(step):
    gathered = per_inputs(lambda state, slots: state[slots])

    def peer(q, k, v, g, beta, state, slots, *others):
        return step(q, k, v, g, beta, state if slots is None else gathered(state, slots), None, *others)

    return peer


def check_peer(theirs, ours):
    real = ours.flatten(1).any(1)  # Padding gives zeros.
    assert (theirs - ours)[real].float().norm() <= 0.02 * ours.float().norm()


@pytest.mark.parametrize(
    "case",
    [*bench.cases(linear_attention.GDNDecodeFwdOp), *bench.cases(linear_attention.KDADecodeFwdOp)],
    ids=str,
)
def test_decode(case):
    peers = {"torch.compile": case.compiled()}
    with suppress(pytest.skip.Exception):  # None is installed.
        peers |= installed(case, [gdn if case.op_type is linear_attention.GDNDecodeFwdOp else kda])
    peers = {name: without_slots(peer) for name, peer in peers.items()}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, check_peer=check_peer)
