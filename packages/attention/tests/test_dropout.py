"""Dropout in attention: which probabilities it drops, and where its seed comes from."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tileops import attention
from tileops.attention import flash_attn
from tileops.core import accuracy
from tileops.testing.sanitizer import memcheck

anywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
KEYS = 64


def heads(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)


def kept(device, seed, p):
    """With equal scores, and values that are the identity, the output is the matrix of probabilities."""
    q, v = torch.zeros(3, 50, 4, KEYS, device=device).half(), torch.eye(KEYS, device=device).half()
    v = v[None, :, None].expand(3, -1, 2, -1)
    out, _ = attention.GQADenseDropoutFwdOp(dropout_p=p)(q, v, v, torch.tensor(seed, device=device))
    assert set(out.unique().tolist()) <= {0, torch.tensor(1 / KEYS / max(1 - p, 1e-3)).half().item()}
    return out != 0


@pytest.mark.parametrize("p", [0.0, 0.25, 0.75, 1.0])
@anywhere
def test_it_drops_at_the_rate(device, p):
    assert kept(device, 1, p).float().mean().item() == pytest.approx(1 - p, abs=0.01)


@anywhere
def test_no_two_probabilities_share_their_fate(device):
    signs = 2 * kept(device, 1, 0.5).float() - 1
    others = [signs.roll(by, axis) for axis in range(4) for by in (1, 2, 8, 16) if by < signs.shape[axis]]
    for other in *others, 2 * kept(device, 2**32 + 1, 0.5).float() - 1:
        assert (signs * other).mean().abs() < 0.02


@pytest.mark.parametrize("keys", [19, 40, 70])
@anywhere
def test_the_gradients_are_those_of_torch_for_the_same_mask(device, keys):
    def attend(query, key, value):
        torch.manual_seed(0)
        return attention.scaled_dot_product_attention(query, key, value, None, 0.3, True)

    q, k, v, grad = heads(device, 4, 2, 3, 72, 72)
    q, k, v, grad = q[..., :40, :], k[..., :keys, :], v[..., :keys, :], grad[..., :40, :]
    is_kept = attend(q * 0, k, torch.eye(keys, 72).to(v).expand_as(v))[..., :keys] != 0
    found = torch.func.vjp(attend, q, k, v)

    def in_torch(query, key, value):
        scores = (query @ key.mT / 72**0.5).masked_fill(torch.ones_like(is_kept).triu(1), -torch.inf)
        return scores.softmax(-1) * is_kept / 0.7 @ value

    truth = torch.func.vjp(in_torch, q.double(), k.double(), v.double())
    for ours, wanted in zip((found[0], *found[1](grad)), (truth[0], *truth[1](grad.double())), strict=True):
        assert (ours - wanted).norm() < 2**-7 * wanted.norm()


@anywhere
def test_the_seed_is_torchs_and_the_same_under_checkpointing(device):
    x = heads(device, 2, 33, 2, 16).requires_grad_()

    def step(call):
        torch.manual_seed(0)
        out = call(lambda x: flash_attn.flash_attn_func(x, x, x, 0.5), x)
        return out, torch.autograd.grad(out, x, x)[0]

    plain = step(lambda function, x: function(x))
    assert all(map(torch.equal, plain, step(lambda *call: checkpoint(*call, use_reentrant=False))))
    assert not torch.equal(plain[0], flash_attn.flash_attn_func(x, x, x, 0.5))


@pytest.mark.gpu
@pytest.mark.parametrize("spoiled", range(4), ids=["grad_out", "q", "k", "v"])
def test_without_a_mask_a_nan_gets_as_far_as_in_the_reference(spoiled):
    tensors, seed = heads("cuda", 4, 2, 70, 2, 72), torch.tensor(3, device="cuda")
    tensors[spoiled, 1, 35, 1, 0] = torch.nan
    forward, inputs = attention.GQADenseDropoutFwdOp(), (*tensors[1:], seed)
    accuracy.expect(forward.reference, inputs).check(results := forward(*inputs))
    backward, inputs = attention.GQADenseDropoutBwdOp(), (*tensors, seed, *results)
    accuracy.expect(backward.reference, inputs).check(backward(*inputs))


@pytest.mark.gpu
def test_each_replay_of_a_graph_drops_others():
    x = heads("cuda", 2, 33, 2, 16)
    attention.dense_attention(x, x, x, dropout_p=0.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention.dense_attention(x, x, x, dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


@pytest.mark.gpu
@pytest.mark.full
def test_no_access_is_out_of_bounds():
    memcheck("""
import torch
from tileops.attention import dense_attention
for size in 72, 512:
    x = torch.randn(2, 70, 2, size).bfloat16().cuda()
    dense_attention(x.clone().requires_grad_(), x[:, 3:], x[:, 3:], dropout_p=0.2).backward(x)
torch.cuda.synchronize()
""")
