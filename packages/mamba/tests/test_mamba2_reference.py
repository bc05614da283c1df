"""Mamba-2's reference against transformers and autograd, and its plain function."""

import inspect

import pytest
import torch
from torch.testing import assert_close

from tileops.mamba import mamba_chunk_scan_combined, reference

PARAMS = {"dt_softplus": True, "dt_min": 0.2, "dt_max": 1.5}


def draw(batch, states, dtype):
    """Return x, dt, A, B, C, dt_bias, the initial states and D."""
    generator = torch.Generator().manual_seed(0)
    heads, groups = (batch, 70, 4), (batch, 70, 2, 16)
    shapes = [(*heads, 8), heads, (4,), groups, groups, (4,), (states, 4, 8, 16), (4,)]
    x, dt, A, *rest = (torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes)
    return x, dt, -A.abs() / 4, *rest


def test_it_agrees_with_transformers():
    theirs = pytest.importorskip("transformers.models.nemotron_h.modeling_nemotron_h").mamba2_chunk_scan
    x, dt, A, B, C, bias, states, D = inputs = draw(2, 2, torch.float32)
    expected = inspect.unwrap(theirs)(x, dt, A, B, C, 16, D, bias, states, True, (0.2, 1.5), True)
    actual = reference.mamba2_fwd(*inputs, output_final_states=True, **PARAMS)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_the_gradients_are_those_of_autograd():
    leaves = [tensor.requires_grad_() for tensor in draw(1, 2, torch.float64)]
    inputs = (*leaves, torch.tensor([0, 3, 69]), torch.arange(70)[None] // 40)
    outputs = reference.mamba2_fwd(*inputs, output_final_states=True, **PARAMS)
    grad_y, grad_states = (output.detach().cos() for output in outputs)
    expected = torch.autograd.grad(outputs, leaves, (grad_y, grad_states))
    with torch.no_grad():
        assert_close(reference.mamba2_bwd(grad_y, *inputs, grad_states, **PARAMS), expected)


def test_seq_idx_and_cu_seqlens_keep_the_same_sequences_apart():
    x, dt, A, B, C, bias, _, D = draw(1, 1, torch.bfloat16)

    def run(tokens=slice(None), **options):
        inputs = (x[:, tokens], dt[:, tokens], A, B[:, tokens], C[:, tokens], 256, D, None, bias)
        return mamba_chunk_scan_combined(*inputs, dt_softplus=True, return_final_states=True, **options)

    (y0, state0), (y1, state1) = run(slice(40)), run(slice(40, None))
    y = torch.cat([y0, y1], 1)
    assert_close(run(seq_idx=torch.arange(70)[None] // 40), (y, state1))
    packed = run(cu_seqlens=torch.tensor([0, 40, 70]), return_varlen_states=True)
    assert_close(packed, (y, state1, torch.cat([state0, state1])))
    with pytest.raises(ValueError, match="needs cu_seqlens"):
        run(return_varlen_states=True)
