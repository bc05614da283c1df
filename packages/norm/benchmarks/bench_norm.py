"""The family against torch's own kernels, torch.compile, and Liger where it has the op."""

import pytest
import torch
from torch.nn import functional

from tileops import bench, norm
from tileops.bench import host_time

aten = torch.ops.aten


def liger(name):
    return getattr(pytest.importorskip("liger_kernel.transformers.functional"), f"liger_{name}")


def forward_peers(case):
    """By op, its peers as functions of its inputs. For the others, the reference is torch's own kernel."""
    params = case.arguments
    eps, offset = params.get("eps") or 2**-23, float(params.get("unit_offset", False))
    return {
        norm.RMSNormFwdOp: {"liger": lambda x, weight: liger("rms_norm")(x, weight, eps, offset, "gemma")},
        norm.FusedAddRMSNormFwdOp: {
            "liger": lambda x, residual, weight: liger("fused_add_rms_norm")(
                x, residual, weight, eps, offset, "gemma"
            )
        },
        norm.LayerNormFwdOp: {"liger": lambda x, weight, bias: liger("layer_norm")(x, weight, bias, eps)},
        norm.GroupNormFwdOp: {"torch": lambda *inputs: group_norm(*inputs, **params)},
        norm.InstanceNormFwdOp: {
            "torch": lambda x, *affine: functional.instance_norm(x, None, None, *affine, eps=eps)
        },
        norm.BatchNormFwdOp: {"torch": lambda *inputs: batch_norm(*inputs, **params)},
    }.get(case.op_type, {})


def group_norm(x, weight, bias, *, num_groups, eps, activation, channels_last):
    y = functional.group_norm(x.movedim(-1, 1) if channels_last else x, num_groups, weight, bias, eps)
    y = functional.silu(y) if activation else y
    return y.movedim(1, -1) if channels_last else y


def group_norm_backward(case):
    """Torch's kernel for channels first, with the statistics that its forward pass would have saved."""
    _, x, weight, bias = case.inputs()
    sizes = *x.shape[:2], x[0, 0].numel(), case.arguments.get("num_groups", x.shape[1])
    statistics = aten.native_group_norm(x, weight, bias, *sizes, case.arguments["eps"])[1:]
    return lambda grad, x, weight, _: aten.native_group_norm_backward(
        grad, x, *statistics, weight, *sizes, [True] * 3
    )


def batch_norm(x, running_mean, running_var, weight, bias, *, training, momentum, eps):
    y, mean, rstd = torch.native_batch_norm(
        x, weight, bias, running_mean, running_var, training, momentum, eps
    )
    return y, mean, rstd


def backward_peers(case):
    """Torch's backward kernels, which get the statistics that its forward pass would have saved."""
    if case.op_type in (norm.AdaLayerNormBwdOp, norm.AdaLayerNormZeroBwdOp):
        return {}
    if case.op_type in (norm.GroupNormBwdOp, norm.InstanceNormBwdOp):
        return {} if case.arguments.get("channels_last") else {"torch": group_norm_backward(case)}
    if case.op_type is norm.BatchNormBwdOp:
        return {
            "torch": lambda grad, x, mean, rstd, weight, bias: aten.native_batch_norm_backward(
                grad, x, weight, None, None, mean, rstd, True, 0.0, [True] * 3
            )
        }
    names = list(case.binding.inputs)
    given = dict(zip(names, case.inputs(), strict=True))
    fused, shape, eps = "summed" in given, case.arguments["normalized_shape"], case.arguments["eps"] or 2**-23
    source = "summed" if fused else "x"
    if "bias" in given:
        statistics = torch.native_layer_norm(given[source], shape, None, None, eps)[1:]
    else:
        statistics = aten._fused_rms_norm(given[source], shape, None, eps)[1:]

    def peer(*inputs):
        t = dict(zip(names, inputs, strict=True))
        kernel, params = (
            (aten.native_layer_norm_backward, ("weight", "bias"))
            if "bias" in t
            else (aten._fused_rms_norm_backward, ("weight",))
        )
        grad_x, *others = kernel(
            t["grad_y"], t[source], shape, *statistics, *map(t.get, params), [True] * (1 + len(params))
        )
        return (*[grad_x + t["grad_summed"]] * 2, *others) if fused else (grad_x, *others)

    return {"torch": peer}


def compare(case, peers):
    bench.Runner(case.op_type(**case.arguments), case).compare(
        {"torch": case.reference, "torch.compile": case.compiled(), **peers}
    )


@pytest.mark.parametrize(
    "case",
    [
        *bench.cases(norm.RMSNormFwdOp),
        *bench.cases(norm.FusedAddRMSNormFwdOp),
        *bench.cases(norm.LayerNormFwdOp),
        *bench.cases(norm.FusedAddLayerNormFwdOp),
        *bench.cases(norm.AdaLayerNormFwdOp),
        *bench.cases(norm.AdaLayerNormZeroFwdOp),
        *bench.cases(norm.GroupNormFwdOp),
        *bench.cases(norm.InstanceNormFwdOp),
        *bench.cases(norm.BatchNormFwdOp),
    ],
    ids=str,
)
def test_forward(case):
    compare(case, forward_peers(case))


@pytest.mark.parametrize(
    "case",
    [
        *bench.cases(norm.RMSNormBwdOp),
        *bench.cases(norm.FusedAddRMSNormBwdOp),
        *bench.cases(norm.LayerNormBwdOp),
        *bench.cases(norm.FusedAddLayerNormBwdOp),
        *bench.cases(norm.AdaLayerNormBwdOp),
        *bench.cases(norm.AdaLayerNormZeroBwdOp),
        *bench.cases(norm.GroupNormBwdOp),
        *bench.cases(norm.InstanceNormBwdOp),
        *bench.cases(norm.BatchNormBwdOp),
    ],
    ids=str,
)
def test_backward(case):
    compare(case, backward_peers(case))


@pytest.mark.parametrize("counts", [1000, 8192])
def test_host_time(counts):
    x = torch.randn(8192, 4096, dtype=torch.bfloat16, device="cuda")
    weight = torch.randn(4096, dtype=torch.bfloat16, device="cuda")
    calls = [(x[:tokens], (4096,), weight, 1e-6) for tokens in host_time.token_counts(counts)]
    peers = {"torch": functional.rms_norm}
    host_time.compare("RMSNormFwdOp", f"{counts} token counts", norm.rms_norm, peers, calls)
