"""Mamba-2 against mamba_ssm and the same recurrence in flash-linear-attention, where they are installed.

The backward op repeats the part of the forward pass that it needs, while a peer's backward pass starts from
what its forward pass has saved.
"""

import importlib
import math

import pytest
import torch
from torch._functorch import config as autograd_config
from torch.nn.functional import softplus

from tileops import bench, mamba
from tileops.bench.peers import backward_of, installed, specialist, training_memory


def as_peer(case, forward):
    return forward if case.op_type is mamba.Mamba2FwdOp else backward_of(case, forward)


def limits_of(case):
    high = case.arguments["dt_max"]
    return case.arguments["dt_min"], math.inf if high is None else high


def offsets_of(case):
    """Peers read the offsets on the host, and remember what they found for that very tensor."""
    offsets = case.inputs()[list(case.binding.inputs).index("cu_seqlens")]
    return None if offsets is None else offsets.long()


def with_16_bit_states(function):
    return lambda **arguments: function(**arguments | {"states_in_fp32": False})


@pytest.fixture(autouse=True)
def _let_flas_backward_pass_run(monkeypatch):
    """On Hopper with Triton 3.4 to 3.7.0, FLA refuses its Triton kernel for the gradients of q, k and g.

    Its TileLang kernel takes only 16-bit states, which also spare it time and memory.
    """
    try:
        utils, chunk = map(importlib.import_module, ("fla.utils", "fla.ops.simple_gla.chunk"))
    except ImportError:
        return
    if utils.IS_NVIDIA_HOPPER and utils.TRITON_ABOVE_3_4_0 and not utils.TRITON_ABOVE_3_7_1:
        for name in "chunk_fwd_h", "chunk_bwd_dh":
            monkeypatch.setattr(chunk, name, with_16_bit_states(getattr(chunk, name)))


def on_simple_gla(ops, case):
    offsets = offsets_of(case)
    limits = limits_of(case)

    def before(x, dt, A, B, C, dt_bias):
        step = softplus(dt.float() + dt_bias).clamp(*limits)
        q, k = (tensor.repeat_interleave(x.shape[2] // B.shape[2], 2) for tensor in (C, B))
        return q, k, (x * step[..., None]).to(x.dtype), step * A

    # Compiled graphs give up their saved tensors unless this is off, and the backward pass is repeated.
    autograd_config.donated_buffer = False
    before = case.compiled(before)
    after = torch.compile(lambda y, x, D: y + x * D[:, None], dynamic=False)

    def forward(x, dt, A, B, C, dt_bias, initial_states, D, *_):
        options = {"scale": 1.0, "output_final_state": True, "state_v_first": True, "cu_seqlens": offsets}
        y, states = ops.chunk_simple_gla(
            *before(x, dt, A, B, C, dt_bias), initial_state=initial_states, **options
        )
        return after(y, x, D), states

    return forward


@specialist("FLA", "fla.ops")
def simple_gla(ops, case):
    return as_peer(case, on_simple_gla(ops, case))


@specialist("Triton", "mamba_ssm.ops.triton.ssd_combined")
def ssd_combined(module, case):
    offsets = offsets_of(case)
    options = {"dt_softplus": True, "dt_limit": limits_of(case), "return_final_states": True}
    if offsets is not None:
        documents = torch.repeat_interleave(offsets.diff()).int()[None]
        options |= {"seq_idx": documents, "cu_seqlens": offsets, "return_varlen_states": True}

    def forward(x, dt, A, B, C, dt_bias, initial_states, D, *_):
        y, *states = module.mamba_chunk_scan_combined(
            x, dt, A, B, C, 128, D, None, dt_bias, initial_states, **options
        )
        return y, states[-1].float()

    return as_peer(case, forward)


@pytest.mark.parametrize("case", [*bench.cases(mamba.Mamba2FwdOp), *bench.cases(mamba.Mamba2BwdOp)], ids=str)
def test_mamba2(case):
    bench.Runner(case.op_type(**case.arguments), case).compare(installed(case, [simple_gla, ssd_combined]))


@pytest.mark.parametrize("case", bench.cases(mamba.Mamba2BwdOp), ids=str)
def test_training_takes_no_more_memory_than_flas(case):
    peer = on_simple_gla(pytest.importorskip("fla.ops"), case)
    op = mamba.Mamba2FwdOp(**case.arguments)
    ours = training_memory(case, lambda *inputs: op(*inputs[: len(op.spec.inputs)]))
    assert ours <= training_memory(case, peer)
