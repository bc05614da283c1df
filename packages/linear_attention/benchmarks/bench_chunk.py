"""The chunked ops against flash-linear-attention and FlashQLA, where they are installed.

A backward op repeats the part of the forward pass that it needs, while a peer's backward pass starts from
what its forward pass has saved. The time of a training step is the sum of the two rows.
"""

import os

import pytest
import torch
from torch.nn.functional import softplus

from tileops import bench
from tileops import linear_attention as la
from tileops.bench.peers import Specialist, backward_of, installed, training_memory

# Or FLA hands its calls to those libraries.
os.environ.update(FLA_FLASH_QLA="0", FLA_FLASH_KDA="0")
FUNCTIONS = {
    "GDN": "chunk_gated_delta_rule",
    "KDA": "chunk_kda",
    "GLA": "chunk_gla",
    "DeltaNet": "chunk_delta_rule",
}


def kind_of(case):
    return case.op_type.__name__[: -len("FwdOp")]


def with_fused_gates(function):
    """FlashQLA, and FLA's DeltaNet, take only finished gates."""

    def peer(*, beta, use_gate_in_kernel=False, use_beta_sigmoid_in_kernel=False, **others):
        if use_gate_in_kernel:
            others["g"] = -others.pop("A_log").exp() * softplus(others["g"].float() + others.pop("dt_bias"))
        return function(beta=beta.sigmoid() if use_beta_sigmoid_in_kernel else beta, **others)

    return peer


def forward_of(module, case):
    function = getattr(module, FUNCTIONS[kind_of(case)])
    if module.__name__ == "flash_qla" or kind_of(case) == "DeltaNet":
        function = with_fused_gates(function)
    names = [name for name in case.binding.inputs if not name.startswith("grad_")]
    options = {name: value for name, value in case.arguments.items() if value}
    if "lower_bound" in options:
        options["safe_gate"] = True
    if case.binding.inputs["cu_seqlens"] is not None:
        # Peers read the offsets on the host, and remember what they found for that very tensor.
        options["cu_seqlens"] = case.inputs()[list(case.binding.inputs).index("cu_seqlens")].long()

    def forward(*inputs):
        given = {name: tensor for name, tensor in zip(names, inputs, strict=False) if tensor is not None}
        return function(**(given | options))

    return forward


def make_peer(module, case):
    forward = forward_of(module, case)
    return forward if case.op_type.spec.backward else backward_of(case, forward)


CASES = [
    *bench.cases(la.GDNFwdOp),
    *bench.cases(la.GDNBwdOp),
    *bench.cases(la.KDAFwdOp),
    *bench.cases(la.KDABwdOp),
    *bench.cases(la.GLAFwdOp),
    *bench.cases(la.GLABwdOp),
    *bench.cases(la.DeltaNetFwdOp),
    *bench.cases(la.DeltaNetBwdOp),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_chunk(case):
    libraries = [Specialist("FLA", ("fla.ops",), make_peer)]
    indices = case.binding.indices
    if (
        kind_of(case) == "GDN"
        and indices["K"] == indices["V"] == 128
        and torch.cuda.get_device_capability()[0] >= 9
    ):
        libraries.append(Specialist("FlashQLA", ("flash_qla",), make_peer))
    bench.Runner(case.op_type(**case.arguments), case).compare(installed(case, libraries))


@pytest.mark.parametrize("case", [case for case in CASES if not case.op_type.spec.backward], ids=str)
def test_training_takes_no_more_memory_than_flas(case):
    peer = forward_of(pytest.importorskip("fla.ops"), case)
    op = getattr(la, f"{kind_of(case)}FwdOp")(**case.arguments, output_final_state=False)
    ours = training_memory(case, lambda *inputs: op(*inputs[: len(op.spec.inputs)]))
    assert ours <= training_memory(case, peer)
