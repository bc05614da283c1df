"""The gated RMS norm against torch.compile, and flash-linear-attention's two kernels if that is installed."""

from contextlib import suppress

import pytest

from tileops import bench, norm
from tileops.bench.peers import installed, per_inputs, specialist


def in_case(case, forward, backward):
    """Return a peer from functions of rows. ``forward`` also gives the ``rstd`` that ``backward`` takes."""

    def rows(*tensors):
        return [tensor.flatten(0, -2) for tensor in tensors]

    if case.op_type is norm.GatedRMSNormFwdOp:
        return lambda x, z, weight: forward(*rows(x, z), weight)[0].view_as(x)
    saved = per_inputs(lambda x, z, weight: forward(*rows(x, z), weight)[2])

    def gradients(grad, x, z, weight):
        grad_x, grad_z, grad_weight = backward(*rows(grad, x, z), weight, saved(x, z, weight))
        return grad_x.view_as(x), grad_z.view_as(x), grad_weight

    return gradients


@specialist("fused_norm_gate", "fla.modules.norm.fused_norm_gate")
def by_head(fla, case):
    params = {name: case.arguments[name] for name in ("activation", "eps")} | {"is_rms_norm": True}

    def backward(grad, x, z, weight, rstd):
        return fla.layer_norm_gated_bwd(grad, x, z, weight, None, rstd=rstd, x_dtype=x.dtype, **params)[:3]

    return in_case(case, lambda *inputs: fla.layer_norm_gated_fwd(*inputs, None, **params), backward)


@specialist("layernorm_gated", "fla.modules.norm.layernorm_gated")
def by_group(fla, case):
    params = {name: case.arguments[name] for name in ("eps", "group_size", "norm_before_gate")}
    params["is_rms_norm"] = True

    def backward(grad, x, z, weight, rstd):
        grad_x, grad_weight, _, grad_z = fla.layer_norm_bwd(
            grad, x, weight, None, mean=None, rstd=rstd, z=z, **params
        )
        return grad_x, grad_z, grad_weight

    return in_case(case, lambda x, z, weight: fla.layer_norm_fwd(x, weight, None, z=z, **params), backward)


@pytest.mark.parametrize(
    "case", [*bench.cases(norm.GatedRMSNormFwdOp), *bench.cases(norm.GatedRMSNormBwdOp)], ids=str
)
def test_gated(case):
    params = case.arguments
    peers = {"torch": case.reference, "torch.compile": case.compiled()}
    able = {
        by_head: params["norm_before_gate"] and params["group_size"] is None,
        by_group: params["activation"] == "silu",
    }
    with suppress(pytest.skip.Exception):  # None is installed.
        peers |= installed(case, filter(able.get, able))
    bench.Runner(case.op_type(**params), case).compare(peers)
