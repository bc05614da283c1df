"""Real weights from the hub, under the Apache 2.0 licence: Microsoft's ResNet-50 and OpenAI's Whisper."""

import copy

import pytest
import torch
from torch import nn

from tileops.convolution import conv1d, conv2d
from tileops.core.accuracy import without_tf32

transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")
pytestmark = pytest.mark.full
CASES = [
    pytest.param("cpu", torch.float32),
    pytest.param("cuda", torch.float32, marks=pytest.mark.gpu),
    pytest.param("cuda", torch.float16, marks=pytest.mark.gpu),
]


def fetched(name):
    try:
        return hub.snapshot_download(
            name, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
        )
    except OSError as error:
        pytest.skip(f"the model cannot be fetched from {hub.constants.ENDPOINT}: {error}")


def by_torch(x, *arguments, residual=None, activation=None):
    y = (nn.functional.conv1d if x.dim() == 3 else nn.functional.conv2d)(x, *arguments)
    y = y if residual is None else y + residual
    return y if activation is None else getattr(nn.functional, activation)(y)


@torch.no_grad()
def assert_as_near_as_torch(truth, forward, convolve, model, x):
    """``truth`` is the unchanged model's output in float64. ``forward`` runs it with a given convolution."""
    with without_tf32():
        error, torchs_error = ((forward(model, x, one).cpu() - truth).norm() for one in (convolve, by_torch))
    assert error < 3 * torchs_error
    assert error < (1e-4 if x.dtype == torch.float32 else 0.05) * truth.norm()


def resnet_logits(model, x, convolve):
    """Each batch norm is folded into its convolution, which also takes the shortcut and the ReLU."""

    def layer(module, x, residual=None, activation="relu"):
        conv = nn.utils.fuse_conv_bn_eval(module.convolution, module.normalization).to(x.dtype)
        return convolve(
            x, conv.weight, conv.bias, conv.stride, conv.padding, residual=residual, activation=activation
        )

    embedder = model.resnet.embedder
    x = embedder.pooler(layer(embedder.embedder, x))
    for block in (block for stage in model.resnet.encoder.stages for block in stage.layers):
        reduce, spatial, expand = block.layer
        shortcut = x if isinstance(block.shortcut, nn.Identity) else layer(block.shortcut, x, activation=None)
        x = layer(expand, layer(spatial, layer(reduce, x)), shortcut)
    assert x.is_contiguous(memory_format=torch.channels_last)
    return model.classifier.to(x.dtype)(model.resnet.pooler(x))


@pytest.mark.parametrize(("device", "dtype"), CASES, ids=str)
def test_resnet_50_gives_torchs_logits(device, dtype):
    model = transformers.ResNetForImageClassification.from_pretrained(fetched("microsoft/resnet-50"))
    coarse = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    side = 224 if device == "cuda" else 64
    images = nn.functional.interpolate(coarse, side, mode="bicubic").contiguous(
        memory_format=torch.channels_last
    )
    truth = copy.deepcopy(model).double()(images.double()).logits.detach()
    assert_as_near_as_torch(truth, resnet_logits, conv2d, model.to(device), images.to(device, dtype))


def whisper_states(encoder, x, convolve):
    """Both convolutions take their GELU. In channels last, their result is in the layers' order."""
    encoder = encoder.to(x.dtype)
    x = x.mT.contiguous().mT
    for conv in encoder.conv1, encoder.conv2:
        x = convolve(x, conv.weight, conv.bias, conv.stride, conv.padding, activation="gelu")
    x = x.mT + encoder.embed_positions.weight
    for layer in encoder.layers:
        x = layer(x, None)
    return encoder.layer_norm(x)


@pytest.mark.parametrize(("device", "dtype"), CASES, ids=str)
def test_whisper_gives_torchs_encoder_states(device, dtype):
    folder = fetched("openai/whisper-tiny")
    encoder = transformers.WhisperModel.from_pretrained(folder, dtype=torch.float32).encoder
    chirp = torch.sin(3000 * torch.linspace(0, 3, 48_000) ** 2).numpy()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    mel = extractor(chirp, sampling_rate=16_000, return_tensors="pt").input_features
    truth = copy.deepcopy(encoder).double().requires_grad_(False)(mel.double()).last_hidden_state
    assert_as_near_as_torch(truth, whisper_states, conv1d, encoder.to(device), mel.to(device, dtype))
