"""The variants that particular models have, against those models' own code in transformers."""

from importlib import import_module

import pytest
import torch

from tileops import rope

transformers = pytest.importorskip("transformers")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def modeling(kind):
    return import_module(f"transformers.models.{kind}.modeling_{kind}")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_rotates_as(kind, embedding, positions, rotate, device, width=128):
    """Compare results and gradients. Transformers' angles are in float32, so positions are kept small."""
    inputs = [normal(2, positions.shape[-1], heads, width).requires_grad_() for heads in (3, 2)]
    grads = [normal(*x.shape).flip(1) for x in inputs]
    tables = embedding(inputs[0], positions)
    expected = modeling(kind).apply_rotary_pos_emb(*inputs, *tables, unsqueeze_dim=2)
    found = [y.cpu() for y in rotate(*[x.to(device) for x in inputs], positions.to(device))]
    results = [[*ys, *torch.autograd.grad(ys, inputs, grads)] for ys in (found, expected)]
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "name", "sections"),
    [
        ("qwen2_5_vl", "Qwen2_5_VLRotaryEmbedding", [16, 24, 24]),
        ("qwen2_5_vl", "Qwen2_5_VLRotaryEmbedding", [5, 30, 29]),
        ("qwen3_vl", "Qwen3VLTextRotaryEmbedding", [24, 20, 20]),
        ("qwen3_vl", "Qwen3VLTextRotaryEmbedding", [31, 22, 11]),
    ],
    ids=str,
)
def test_three_axes(kind, name, sections, device):
    parameters = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    config = transformers.AutoConfig.for_model(f"{kind}_text", head_dim=128, rope_parameters=parameters)
    tables = rope.rope_tables(128, 50, 100.0, device=device)

    def rotate(q, k, positions):
        return rope.apply_mrope(q, k, *tables, positions, sections, interleaved_sections=kind == "qwen3_vl")

    positions = (normal(3, 2, 9).abs() * 12).long()
    assert_rotates_as(kind, getattr(modeling(kind), name)(config), positions, rotate, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tokens", [16, 17])
@pytest.mark.parametrize("has_positions", [True, False])
def test_longrope_on_both_sides_of_the_original_length(tokens, has_positions, device):
    factors = {
        name: (1 + normal(seed, 48)[0].abs()).tolist()
        for seed, name in ((1, "short_factor"), (2, "long_factor"))
    }
    config = transformers.Phi3Config(
        num_attention_heads=24,
        max_position_embeddings=64,
        original_max_position_embeddings=16,
        rope_parameters={
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.75,
            **factors,
        },
    )
    tables = rope.longrope_tables(96, 64, factor=4, original_length=16, device=device, **factors)
    positions = torch.arange(tokens).repeat(2, 1)
    if has_positions:  # One sequence decides for both.
        positions[0] //= 2

    def rotate(q, k, positions):
        return rope.apply_longrope(q, k, *tables, positions if has_positions else None, original_length=16)

    assert_rotates_as("phi3", modeling("phi3").Phi3RotaryEmbedding(config), positions, rotate, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "width"), [("gemma3", 256), ("gemma4", 512)])
def test_gemmas_norms_on_the_way_into_a_cache(kind, width, device):
    source = modeling(kind)
    is_gemma4 = kind == "gemma4"
    norms = [getattr(source, f"{kind.title()}RMSNorm")(width).requires_grad_(False) for _ in "qk"]
    for norm, weight in zip(norms, normal(2, width), strict=True):
        norm.weight.copy_(weight)
    q, k, v = (3 * normal(5, 8, width)).split([4, 2, 2], 1)
    tables = rope.rope_tables(width, 5)
    cos, sin = (table.repeat(1, 2) for table in tables)
    if is_gemma4:
        expected = [
            source.apply_rotary_pos_emb(norm(x), cos, sin) for norm, x in zip(norms, (q, k), strict=True)
        ]
        expected.append(source.Gemma4RMSNorm(width, with_scale=False)(v))
    else:
        expected = [*source.apply_rotary_pos_emb(norms[0](q), norms[1](k), cos, sin), v]

    steps = torch.arange(5)
    given = [
        q,
        k,
        v,
        *torch.zeros(2, 1, 5, 2, width),
        steps,
        *tables,
        steps,
        *[norm.weight for norm in norms],
    ]
    given = [tensor.to(device) for tensor in given]
    rotated = rope.fused_rope_cache_write(*given, unit_offset=not is_gemma4, normalize_v=is_gemma4)
    torch.testing.assert_close([rotated, given[3][0], given[4][0]], expected, check_device=False)
