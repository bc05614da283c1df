"""The functions against the modules of transformers' models: results, gradients and cached decoding."""

import pytest
import torch

from tileops import sequence_modeling

transformers = pytest.importorskip("transformers")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def modeling(kind):
    return pytest.importorskip(f"transformers.models.{kind}.modeling_{kind}")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + seed))


def randomised(module):
    with torch.no_grad():
        for seed, parameter in enumerate(module.parameters()):
            parameter.copy_(normal(*parameter.shape, seed=seed))
            if parameter.dim() == 2:
                parameter.mul_(parameter.shape[1] ** -0.5)
    return module


def assert_same(found, expected, leaves=()):
    """Compare results, and their gradients, each to a share of its largest element."""
    found = [tensor.cpu() for tensor in found]
    if leaves:
        grads = [normal(*tensor.shape, seed=7) for tensor in expected]
        found, expected = ([*ys, *torch.autograd.grad(ys, leaves, grads)] for ys in (found, expected))
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5 * theirs.abs().max().item())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "prefix", "count", "iters", "eps"),
    [
        ("deepseek_v4", "DeepseekV4", 4, 20, 1e-6),
        ("glm5_next", "Glm5NextText", 4, 20, 1e-6),
        # Far from convergence, the order of the normalisations and the place of eps show.
        ("deepseek_v4", "DeepseekV4", 3, 2, 0.05),
        ("glm5_next", "Glm5NextText", 2, 1, 0.05),
    ],
)
def test_hyper_connection(kind, prefix, count, iters, eps, device):
    model = modeling(kind)
    sizes = {"hidden_size": 72, "hc_mult": count, "hc_sinkhorn_iters": iters}
    config = getattr(model, f"{prefix}Config")(**sizes, hc_eps=eps, rms_norm_eps=0.1)
    module = randomised(getattr(model, f"{prefix}HyperConnection")(config))
    streams = normal(2, 11, count, 72).requires_grad_()
    inputs = streams, module.fn, module.scale, module.base
    params = {"sinkhorn_iters": iters, "eps": eps, "norm_eps": 0.1}
    found = sequence_modeling.mhc_pre(*[tensor.to(device) for tensor in inputs], **params)
    assert_same(found, module(streams), inputs)


class Layer(torch.nn.Module):
    """Stands in for attention or the experts."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, **_):
        return self.function(x)


@pytest.mark.parametrize("device", DEVICES)
def test_a_decoder_layer_of_deepseek_v4(device):
    model = modeling("deepseek_v4")
    config = model.DeepseekV4Config(hidden_size=72)
    with torch.device("meta"):
        layer = model.DeepseekV4DecoderLayer(config, 0)
    layer.self_attn = Layer(lambda x: (x.sin(), None))
    layer.mlp = Layer(torch.cos)
    layer.input_layernorm = layer.post_attention_layernorm = torch.nn.Identity()
    randomised(layer.to_empty(device="cpu"))
    streams = normal(2, 11, 4, 72).requires_grad_()

    found = streams.to(device)
    for connection, function in ((layer.attn_hc, torch.sin), (layer.ffn_hc, torch.cos)):
        parameters = [tensor.to(device) for tensor in (connection.fn, connection.scale, connection.base)]
        post, mix, layer_input = sequence_modeling.mhc_pre(found, *parameters)
        found = sequence_modeling.mhc_post(function(layer_input), found, post, mix)
    assert_same([found], [layer(streams)], [streams, *layer.parameters()])


def engram_layer(**options):
    """Return a PLE layer that takes embeddings in place of token ids, its config, and its last weights."""
    model = modeling("qwen4_exp")
    sizes = {"hidden_size": 40, "ple_embed_dim": 48, "ngram_vocab_size_base": 11, "num_hidden_layers": 4}
    config = model.Qwen4ExpTextConfig(**sizes, ple_layer_ids=[1], eos_token_id=1, **options)
    layer = model.Qwen4ExpTextPLELayer(config, 0, 0)
    del layer.ple_embedding
    layer.ple_embedding = lambda embeddings, _: embeddings
    modules = layer.norm_query, layer.norm_key, layer.norm_conv, layer.conv1d
    return randomised(layer), config, [module.weight for module in modules]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("options", "masked"),
    [({}, False), ({"hc_count": 3, "ngram_size": 2, "ple_conv_kernel_size": 3, "rms_norm_eps": 0.1}, True)],
    ids=["default", "padded"],
)
def test_engram_of_qwen4(options, masked, device):
    layer, config, weights = engram_layer(**options)
    streams = normal(2, 23, config.hc_count * 40).requires_grad_()
    embeddings = normal(2, 23, 48).requires_grad_()
    mask = normal(2, 23) > -0.5 if masked else None
    inputs = streams, layer.key_proj(embeddings), layer.value_proj(embeddings), *weights
    found = sequence_modeling.engram_gate_conv(
        *[tensor.to(device) for tensor in inputs],
        mask=mask.to(device) if masked else None,
        dilation=config.ngram_size,
        eps=config.rms_norm_eps,
    )
    assert_same([found], [layer(streams, embeddings, None, mask)], [streams, embeddings, *layer.parameters()])


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_engram_decodes_as_qwen4_does_from_its_cache(device):
    layer, config, weights = engram_layer()
    weights = [tensor.to(device) for tensor in (layer.key_proj.weight, layer.value_proj.weight, *weights)]
    cache = transformers.DynamicCache(config=config)
    state = torch.zeros(2, 160, 9, device=device)
    # Fewer tokens than the state keeps, as many, up to twice as many, and more.
    for step, length in enumerate((4, 1, 1, 9, 13, 1, 30, 1)):
        streams = normal(2, length, 160, seed=step)
        embeddings = normal(2, length, 48, seed=step)
        found = sequence_modeling.engram_decode(streams.to(device), embeddings.to(device), *weights, state)
        assert_same([found, state], [layer(streams, embeddings, cache), cache.layers[0].conv_states[1]])
