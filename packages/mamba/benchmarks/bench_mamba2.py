"""Mamba-2 against mamba_ssm and the same recurrence in flash-linear-attention, where they are installed.

The backward op repeats the part of the forward pass that it needs, while a peer's backward pass starts from
what its forward pass has saved.
"""

import math

import pytest
import torch
from torch._functorch import config as autograd_config
from torch.nn.functional import softplus

from tileops import bench, mamba
from tileops.bench.peers import backward_of, installed, specialist


def as_peer(case, forward):
    return forward if case.op_type is mamba.Mamba2FwdOp else backward_of(case, forward)


def limits_of(case):
    high = case.arguments["dt_max"]
    return case.arguments["dt_min"], math.inf if high is None else high


def offsets_of(case):
    """Peers read the offsets on the host, and remember what they found for that very tensor."""
    offsets = case.inputs()[list(case.binding.inputs).index("cu_seqlens")]
    return None if offsets is None else offsets.long()


@specialist("FLA", "fla.ops")
def simple_gla(ops, case):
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

    return as_peer(case, forward)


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
