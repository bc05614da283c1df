"""Attention with dropout against torch's kernels. They drop others, so only the results' sizes must agree."""

import pytest
import torch

from tileops import attention, bench

aten = torch.ops.aten


def forward_by(name, q, k, v, params):
    heads = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    if name == "cudnn":
        return aten._scaled_dot_product_cudnn_attention(
            *heads, None, True, params["dropout_p"], params["is_causal"]
        )
    return aten._scaled_dot_product_flash_attention(*heads, params["dropout_p"], params["is_causal"])


def as_large(theirs, ours):
    for other, own in zip(theirs, ours, strict=False):
        assert other.float().norm().item() == pytest.approx(own.float().norm().item(), rel=0.02)


@pytest.mark.parametrize("case", bench.cases(attention.GQADenseDropoutFwdOp), ids=str)
def test_forward(case):
    peers = {
        name: lambda q, k, v, *_, name=name: forward_by(name, q, k, v, case.arguments)[:2]
        for name in ("cudnn", "flash")
    }
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, check_peer=as_large)


@pytest.mark.parametrize("case", bench.cases(attention.GQADenseDropoutBwdOp), ids=str)
def test_backward(case):
    _, q, k, v, _, _, lse = case.inputs()[:7]
    lse, options = lse.mT.contiguous(), (case.arguments["dropout_p"], case.arguments["is_causal"])
    of_cudnn, of_flash = (forward_by(name, q, k, v, case.arguments)[2:8] for name in ("cudnn", "flash"))

    def cudnn(grad, q, k, v, seed, out, *_):
        heads = [tensor.transpose(1, 2) for tensor in (grad, q, k, v, out)]
        saved = lse[..., None], *of_cudnn[4:], None, *of_cudnn[:4]
        return aten._scaled_dot_product_cudnn_attention_backward(*heads, *saved, *options)

    def flash(grad, q, k, v, seed, out, *_):
        heads = [tensor.transpose(1, 2) for tensor in (grad, q, k, v, out)]
        return aten._scaled_dot_product_flash_attention_backward(
            *heads, lse, *of_flash[:4], *options, *of_flash[4:]
        )

    peers = {"cudnn": cudnn, "flash": flash}
    bench.Runner(case.op_type(**case.arguments), case).compare(peers, check_peer=as_large)
