"""``tileops.functional`` over the families of this workspace."""

import importlib
from collections import Counter

import pytest
import torch
from torch import nn

import tileops.functional as F
from tileops import manifest

VOCABULARY, WIDTH, HEADS, TOKENS = 96, 128, 2, 24


class GPT(nn.Module):
    """One GPT-2 block between tied embeddings, written against a module of functions."""

    def __init__(self, functional):
        super().__init__()
        self.functional = functional
        torch.manual_seed(0)
        self.tokens = nn.Parameter(0.1 * torch.randn(VOCABULARY, WIDTH))
        self.positions = nn.Parameter(0.1 * torch.randn(TOKENS, WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        widths = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in widths)

    def forward(self, ids, targets, fused):
        f = self.functional

        def norm(x, at):
            return f.layer_norm(x, (WIDTH,), self.norms[at].weight, self.norms[at].bias, 1e-5)

        def linear(x, at):
            return f.linear(x, self.layers[at].weight, self.layers[at].bias)

        x = f.dropout(self.tokens[ids] + self.positions, 0.0, self.training)
        q, k, v = linear(norm(x, 0), 0).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if fused:
            mixed = f.scaled_dot_product_attention(q, k, v, attn_mask=None, dropout_p=0, is_causal=True)
        else:
            future = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device=x.device).triu(1)
            mixed = f.softmax((q @ k.mT / q.shape[-1] ** 0.5).masked_fill(future, -torch.inf), dim=-1) @ v
        x = x + linear(mixed.transpose(1, 2).flatten(2), 1)
        x = x + linear(f.gelu(linear(norm(x, 1), 2)), 3)
        logits = f.linear(norm(x, 2), self.tokens)
        return f.cross_entropy(logits.view(-1, VOCABULARY), targets.view(-1), ignore_index=-1)


def loss_and_gradients(functional, device, fused, autocast, compiled=False):
    model = GPT(functional).to(device)
    ids = torch.randint(VOCABULARY, (2, TOKENS)).to(device)
    targets = ids.roll(-1, 1).index_fill(1, torch.tensor([TOKENS - 1], device=device), -1)
    call = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        loss = call(ids, targets, fused)
    return torch.cat(
        [loss[None], *(g.flatten() for g in torch.autograd.grad(loss, list(model.parameters())))]
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("fused", "autocast"), [(True, True), (False, False)], ids=["autocast", "float32"])
def test_a_gpt_that_was_written_for_torch_trains_alike(fused, autocast, device):
    truth = loss_and_gradients(nn.functional, device, fused, autocast=False)
    ours, theirs = (
        loss_and_gradients(functional, device, fused, autocast) for functional in (F, nn.functional)
    )
    assert (ours - truth).norm() <= 1.5 * (theirs - truth).norm() + 1e-5 * truth.norm()


def test_it_compiles_as_one_graph():
    for name in set(vars(F)) & set(F.__all__):
        delattr(F, name)  # Dynamo then has to look each one up.
    compiled, eager = (loss_and_gradients(F, "cpu", False, False, compiled) for compiled in (True, False))
    torch.testing.assert_close(compiled, eager)


def test_no_two_families_have_a_function_of_one_name():
    assert [name for name, count in Counter(name for name, _ in F._functions()).items() if count > 1] == []


def test_a_name_that_is_missing_says_what_to_do(monkeypatch):
    with pytest.raises(AttributeError, match="has no embedding: no family has a function of that name"):
        _ = F.embedding
    with pytest.raises(ImportError, match="did you mean layer_norm"):
        from tileops.functional import layernorm  # noqa: F401
    monkeypatch.setattr(manifest, "families", dict)
    monkeypatch.delitem(vars(F), "softplus", raising=False)
    with pytest.raises(AttributeError, match="tileops-elementwise"):
        _ = F.softplus


@pytest.mark.parametrize(
    ("family", "theirs", "ours"),
    [
        ("gemm", "GEMMFwdOp", "GemmFwdOp"),
        ("gemm", "BMMFwdOp", "BmmFwdOp"),
        ("gemm", "GroupedGEMMFwdOp", "GroupedGemmFwdOp"),
        ("elementwise", "ReLUFwdOp", "ReluFwdOp"),
        ("elementwise", "LeakyReLUFwdOp", "LeakyReluFwdOp"),
        ("elementwise", "GELUFwdOp", "GeluFwdOp"),
        ("elementwise", "SiLUFwdOp", "SiluFwdOp"),
        ("elementwise", "SELUFwdOp", "SeluFwdOp"),
        ("elementwise", "ELUFwdOp", "EluFwdOp"),
    ],
)
def test_an_op_in_another_case_is_an_error_that_gives_ours(family, theirs, ours):
    for module in f"tileops.{family}", "tileops.ops":
        with pytest.raises(ImportError, match=rf"has no {theirs}: .*\b{ours}"):
            exec(f"from {module} import {theirs}")
        assert not hasattr(importlib.import_module(module), theirs)
