"""`compress_kv` against the compressors of transformers' DeepSeek V4."""

import math
from types import SimpleNamespace

import pytest
import torch
from sparse_checks import normal, watched

from tileops import attention

HIDDEN = 24
TOLERANCE = {"rtol": 1e-5, "atol": 1e-5}


def compressor(kind, device):
    """Return a module, a cache for it, and a list that gains the entries that it pools, before their norm."""
    modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    sizes = {"head_dim": 64, "q_lora_rank": HIDDEN, "index_n_heads": 2, "index_head_dim": 64}
    config = modeling.DeepseekV4Config(hidden_size=HIDDEN, **sizes)
    module = getattr(modeling, f"DeepseekV4{kind}Compressor")(config)
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(0, 0.5)
    pooled = []
    module.kv_norm.register_forward_pre_hook(lambda _, inputs: pooled.append(inputs[0]))
    return module.to(device), getattr(modeling, f"DeepseekV4{kind}Cache")(config), pooled


def run(module, hidden, first, cache=None):
    positions = torch.arange(first, first + hidden.shape[1], device=hidden.device).expand(len(hidden), -1)
    module(hidden, hidden, positions, None if cache is None else SimpleNamespace(layers=[cache]), 0)
    return module.kv_proj(hidden), module.gate_proj(hidden)


@pytest.mark.parametrize(("kind", "tokens"), [("CSA", 4), ("CSA", 43), ("HCA", 300)])
def test_it_pools_as_transformers_does(kind, tokens, device):
    module, _, pooled = compressor(kind, device)
    kv, gate = torch.cat(run(module, normal(device, 3, tokens, HIDDEN).float(), 0), -1).chunk(2, -1)
    found = watched(attention.compress_kv, kv, gate, module.position_bias, overlap=kind == "CSA")
    torch.testing.assert_close(found, pooled[0], **TOLERANCE)


def test_a_sequence_goes_on_from_its_last_window(device):
    """As the README describes, against the module's cache."""
    module, cache, pooled = compressor("CSA", device)
    kv, gate = (torch.full((2, 4, 128), value, device=device) for value in (0.0, -math.inf))
    for first, count in (0, 6), (6, 3), (9, 11):
        new_kv, new_gate = run(module, normal(device, 2, count, HIDDEN).float(), first, cache)
        kv, gate = torch.cat([kv, new_kv], 1), torch.cat([gate, new_gate], 1)
        found = attention.compress_kv(kv, gate, module.position_bias, overlap=True)[:, 1:]
        torch.testing.assert_close(found, pooled[-1], **TOLERANCE)
        kv, gate = (tensor[:, 4 * found.shape[1] :] for tensor in (kv, gate))


def test_huge_and_masked_gates_pick_one_token(device):
    kv, gate = normal(device, 1, 256, 8), normal(device, 1, 256, 8)
    gate[0, 77], gate[0, 128:255] = 1e30, -math.inf
    assert torch.equal(watched(attention.compress_kv, kv, gate, normal(device, 128, 8)), kv[:, [77, 255]])
