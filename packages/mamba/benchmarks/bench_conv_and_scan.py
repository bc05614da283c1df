"""The convolution, the decode step and the selective scan against torch.compile.

Where they are installed, causal-conv1d, flash-linear-attention and mamba_ssm are peers too.
"""

from contextlib import suppress
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from tileops import bench, mamba
from tileops.bench.peers import installed, per_inputs, specialist


def compare(case, peers, specialists, **options):
    with suppress(pytest.skip.Exception):  # None is installed.
        peers |= installed(case, specialists)
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, **options)


def given(case, name):
    return dict(zip(case.binding.inputs, case.inputs(), strict=True))[name]


def check_unpadded(theirs, ours):
    real = ours.flatten(2).any(2)  # Padding gives zeros.
    assert (theirs - ours)[real].float().norm() <= 0.02 * ours.float().norm()


@specialist("causal_conv1d", "fla.modules.causal_conv1d")
def fla_conv(fla, case):
    # It keeps its table of chunks for as long as it gets the same tensor of offsets.
    options = {"cu_seqlens": given(case, "cu_seqlens"), **case.arguments}
    if case.op_type is mamba.CausalConv1dFwdOp:
        return lambda x, weight, bias, *_: fla.causal_conv1d(x, weight, bias, **options)[0]
    return lambda grad, x, weight, bias, *_: fla.causal_conv1d_bwd(x, grad, None, weight, bias, **options)[:3]


@specialist("causal_conv1d_fn", "causal_conv1d")
def dao_conv(library, case):
    ids, offsets = given(case, "seq_idx"), given(case, "cu_seqlens")
    if offsets is not None:
        ids = torch.repeat_interleave(offsets.diff())[None].int()
    return lambda x, weight, bias, *_: library.causal_conv1d_fn(x.mT, weight, bias, ids, **case.arguments).mT


@pytest.mark.parametrize(
    "case", [*bench.cases(mamba.CausalConv1dFwdOp), *bench.cases(mamba.CausalConv1dBwdOp)], ids=str
)
def test_conv(case):
    able = {fla_conv: given(case, "seq_idx") is None, dao_conv: case.op_type is mamba.CausalConv1dFwdOp}
    compare(case, {"torch.compile": case.compiled()}, filter(able.get, able))


@specialist("causal_conv1d_update", "fla.modules.causal_conv1d")
def fla_update(fla, case):
    """It has no slots, and keeps as many tokens as the filter has taps."""
    taps = case.binding.indices["W"]

    @per_inputs
    def cache(x, state, slots):
        return functional.pad(state[: len(x)] if slots is None else state[slots], (taps, 0))[
            ..., -taps:
        ].clone()

    def step(x, weight, state, bias, slots, *_):
        return fla.causal_conv1d_update(x, cache(x, state, slots), None, weight, bias, **case.arguments)[0]

    return step


@specialist("causal_conv1d_update", "causal_conv1d")
def dao_update(library, case):
    def step(x, weight, state, bias, slots, *_):
        return library.causal_conv1d_update(
            x.mT, state, weight, bias, conv_state_indices=slots, **case.arguments
        ).mT

    return step


@pytest.mark.parametrize("case", bench.cases(mamba.CausalConv1dUpdateFwdOp), ids=str)
def test_conv_update(case):
    specialists = [fla_update, dao_update] if given(case, "cu_seqlens") is None else []
    compare(case, {"torch.compile": case.compiled()}, specialists, check_peer=check_unpadded)


@specialist("selective_state_update", "mamba_ssm.ops.triton.selective_state_update")
def ssm_step(library, case):
    params = case.arguments
    rates = per_inputs(lambda A: -A.exp())

    def step(A, dt, x, B, C, state, D, z, dt_bias, slots):
        A = rates(A) if params["A_is_log"] else A
        if not params["per_channel"]:
            A = A[:, None, None].expand(state.shape[1:])
            dt, D, dt_bias = (t[..., None].expand(*t.shape, x.shape[2]) for t in (dt, D, dt_bias))
        return library.selective_state_update(
            state, x, dt, A, B, C, D, z, dt_bias, params["dt_softplus"], slots
        )

    return step


@pytest.mark.parametrize("case", bench.cases(mamba.SSDRecurrentFwdOp), ids=str)
def test_step(case):
    compiled = case.compiled()
    gathered = per_inputs(lambda state, slots: state[slots])

    def without_slots(*inputs):
        state, slots = inputs[5], inputs[9]
        return compiled(*inputs[:5], state if slots is None else gathered(state, slots), *inputs[6:9])

    is_clamped = case.arguments["dt_min"] is not None  # mamba_ssm has no limits.
    compare(
        case, {"torch.compile": without_slots}, [] if is_clamped else [ssm_step], check_peer=check_unpadded
    )


def by_doubling(decays, writes):
    """Return each token's state, in as many rounds as the length has bits."""
    for bit in range((writes.shape[1] - 1).bit_length()):
        shift = (0, 0, 0, 0, 1 << bit, -(1 << bit))
        writes = writes + decays * functional.pad(writes, shift)
        decays = decays * functional.pad(decays, shift)
    return writes


def by_associative_scan(decays, writes):
    def combine(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    return torch._higher_order_ops.associative_scan(combine, (decays, writes), 1)[1]


def parallel_scan(states_by, offsets, device="cuda"):
    """The scan of one group, in a form that torch can compile: the reference loops over the tokens."""
    starts = None if offsets is None else torch.tensor(offsets[:-1], device=device)

    def scan(u, delta, A, B, C, D, z, delta_bias, first=None):
        steps = functional.softplus(delta + delta_bias)[..., None]
        decays, writes = (steps * A).exp(), steps * u[..., None] * B
        if offsets is not None:
            writes = writes.index_add(1, starts, decays[:, starts] * first)
            decays = decays.index_fill(1, starts, 0)
        states = states_by(decays, writes)
        y = (((states * C).sum(-1) + D * u) * functional.silu(z)).to(u.dtype)
        return y, states[:, -1] if offsets is None else torch.stack(
            [states[0, b - 1] for _, b in pairwise(offsets)]
        )

    return scan


@specialist("selective_scan_fn", "mamba_ssm.ops.selective_scan_interface")
def ssm_scan(library, case):
    @per_inputs
    def tokens_last(*tensors):
        return [tensor.movedim(1, -1).contiguous() for tensor in tensors]

    def scan(u, delta, A, B, C, D, z, delta_bias, *_):
        u, delta, B, C, z = tokens_last(u, delta, B, C, z)
        y, states = library.selective_scan_fn(u, delta, A, B, C, D, z, delta_bias, True, True)
        return y.mT, states

    return scan


@pytest.mark.parametrize(
    "case", [*bench.cases(mamba.SelectiveScanFwdOp), *bench.cases(mamba.SelectiveScanBwdOp)], ids=str
)
def test_scan(case):
    offsets = given(case, "cu_seqlens")
    offsets = None if offsets is None else offsets.tolist()
    doubling = parallel_scan(by_doubling, offsets)

    def gradients(grad_y, *inputs):
        """As ours does, it starts from the inputs alone."""
        passed = [tensor for tensor in inputs[:9] if tensor is not None]
        return (*torch.func.vjp(lambda *leaves: doubling(*leaves)[0], *passed)[1](grad_y), None)[:9]

    if case.op_type is mamba.SelectiveScanBwdOp:
        compare(case, {"torch.compile": case.compiled(gradients)}, [])
    else:
        associative = parallel_scan(by_associative_scan, offsets)
        peers = {
            "torch.compile": case.compiled(lambda *inputs: doubling(*inputs[:9])),
            "associative_scan": case.compiled(lambda *inputs: associative(*inputs[:9])),
        }
        compare(case, peers, [ssm_scan] if offsets is None else [])
