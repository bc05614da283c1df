"""Stable Diffusion's VAE decoder with random weights, on our ops and on torch's, with its channels last."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from tileops.bench import plugin
from tileops.bench.results import Measured, Row
from tileops.convolution import conv2d
from tileops.core import accuracy, roofline, timer
from tileops.records import capture

WIDTHS = 512, 512, 256, 128
GROUPS, EPS = 32, 1e-6


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(GROUPS, width) for width in (inputs, outputs))
        self.convs = nn.ModuleList(nn.Conv2d(width, outputs, 3, padding=1) for width in (inputs, outputs))
        self.shortcut = None if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, ops, x):
        hidden = ops.conv(self.convs[0], ops.norm(self.norms[0], x, "silu"))
        residual = x if self.shortcut is None else ops.conv(self.shortcut, x)
        return ops.conv(self.convs[1], ops.norm(self.norms[1], hidden, "silu"), residual)


class Attention(nn.Module):
    """One head, over all pixels."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.GroupNorm(GROUPS, width), nn.Conv2d(width, 3 * width, 1)
        self.out = nn.Conv2d(width, width, 1)

    def forward(self, ops, x):
        qkv = ops.conv(self.qkv, ops.norm(self.norm, x, None)).movedim(1, -1)
        attended = ops.attend(*qkv.flatten(1, 2)[:, None].chunk(3, -1))
        return ops.conv(self.out, attended.reshape(*qkv.shape[:3], -1).movedim(-1, 1), x)


class Upsample(nn.Conv2d):
    def forward(self, ops, x):
        return ops.conv(self, ops.upsample(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        width = WIDTHS[0]
        self.firsts = nn.ModuleList([nn.Conv2d(4, 4, 1), nn.Conv2d(4, width, 3, padding=1)])
        self.blocks = nn.ModuleList([Block(width, width), Attention(width), Block(width, width)])
        for level, outputs in enumerate(WIDTHS):
            self.blocks += [Block(inputs, outputs) for inputs in (width, outputs, outputs)]
            self.blocks += [Upsample(outputs, outputs, 3, padding=1)] * (level + 1 < len(WIDTHS))
            width = outputs
        self.norm, self.last = nn.GroupNorm(GROUPS, width), nn.Conv2d(width, 3, 3, padding=1)

    def forward(self, ops, x):
        for conv in self.firsts:
            x = ops.conv(conv, x)
        for block in self.blocks:
            x = block(ops, x)
        return ops.conv(self.last, ops.norm(self.norm, x, "silu"))


def torch_conv(layer, x, residual=None):
    y = functional.conv2d(x, layer.weight, layer.bias, padding=layer.padding)
    return y if residual is None else y + residual


def torch_norm(layer, x, activation):
    y = functional.group_norm(x, GROUPS, layer.weight, layer.bias, EPS)
    return functional.silu(y) if activation else y


TORCH = SimpleNamespace(
    conv=torch_conv,
    norm=torch_norm,
    attend=functional.scaled_dot_product_attention,
    upsample=partial(functional.interpolate, scale_factor=2),
)


def our_ops():
    """No op of ours upsamples, so torch copies each pixel four times, as 16-byte elements."""
    norm, attention = (pytest.importorskip(f"tileops.{name}") for name in ("norm", "attention"))

    def upsample(x):
        pixels = x.movedim(1, -1).view(torch.complex128)[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
        return pixels.flatten(3, 4).flatten(1, 2).view(x.dtype).movedim(-1, 1)

    return SimpleNamespace(
        conv=lambda layer, x, residual=None: conv2d(
            x, layer.weight, layer.bias, padding=layer.padding, residual=residual
        ),
        norm=lambda layer, x, activation: norm.group_norm(
            x,
            GROUPS,
            layer.weight,
            layer.bias,
            EPS,
            activation=activation,
            memory_format=torch.preserve_format,
        ),
        attend=attention.scaled_dot_product_attention,
        upsample=upsample,
    )


@pytest.mark.parametrize("side", [512, 1024])
@torch.no_grad()
def test_decoder(side, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.manual_seed(0)
    model = Decoder().to("cuda", torch.bfloat16, memory_format=torch.channels_last)
    latents = torch.randn(1, 4, side // 8, side // 8).to(
        "cuda", torch.bfloat16, memory_format=torch.channels_last
    )
    with monkeypatch.context() as patch, accuracy.without_tf32(), FlopCounterMode(display=False) as counter:
        patch.setattr(torch.backends.cudnn, "benchmark", False)
        truth = model.float()(TORCH, latents.float())
    model.bfloat16()

    torch.compiler.reset()
    eager = partial(model, TORCH)
    functions = {"tileops": partial(model, our_ops()), "eager": eager}
    functions["compiled"] = torch.compile(eager, fullgraph=True, dynamic=False)
    with capture.watching():
        errors = {"tileops": (functions["tileops"](latents) - truth).norm()}
    errors |= {name: (functions[name](latents) - truth).norm() for name in ("eager", "compiled")}
    assert errors["tileops"] <= 1.1 * errors["eager"] < 0.1 * truth.norm()

    timings = timer.compare(functions, [latents], seconds=0.3)
    times = {name: Measured(round(t.median_us, 1), round(t.spread, 4), 0.0) for name, t in timings.items()}
    own, roof = times.pop("tileops"), roofline.tensor_core_roof(torch.bfloat16)
    share = roofline.roofline_share(counter.get_total_flops(), 0, roof, own.device_us, latents.device)
    plugin.report(Row("VAE decoder", f"{side} x {side}", "model", (), own, times, round(share, 4)))
