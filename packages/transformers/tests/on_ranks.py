"""What each rank checks: that sharded calls give what plain ones do, and communicate only if need be."""

import copy
import sys
from contextlib import nullcontext

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from transformers import AutoConfig, AutoModelForCausalLM

from tileops import attention, elementwise, gemm, norm, reduction, sampling
from tileops.records import capture
from tileops.transformers import patch

WHOLE = Replicate()


def new(*shape):
    return (torch.randn(shape) / 4).to(sys.argv[1], torch.bfloat16)


def assert_close(found, expected):
    found = found.full_tensor() if isinstance(found, DTensor) else found
    assert found.shape == expected.shape
    assert (found.float() - expected).norm() <= 0.03 * expected.float().norm()


def check(mesh, function, given, result, *, quiet=True, gradients=True):
    """``given`` has each input with its placement, and ``result`` is the output's."""
    plain = [tensor.clone().requires_grad_(gradients) for tensor, _ in given]
    sharded = [distribute_tensor(tensor, mesh, [where]).requires_grad_(gradients) for tensor, where in given]
    with nullcontext() if quiet is None else CommDebugMode() as watch:
        found = function(*sharded)
    assert found.placements == (result,), found.placements
    assert quiet is None or mesh.size() == 1 or (watch.get_total_counts() == 0) == quiet
    expected = function(*plain)
    assert_close(found, expected)
    if gradients:
        grad = new(*expected.shape)
        ours = torch.autograd.grad(found.full_tensor(), sharded, grad)
        for pair in zip(ours, torch.autograd.grad(expected, plain, grad), strict=True):
            assert_close(*pair)


def check_ops(mesh):
    x, weight, bias = new(3, 48, 256), new(512, 256), new(512)
    compiled = torch.compile(gemm.linear, fullgraph=True, backend="aot_eager")
    for linear, quiet in ((gemm.linear, True), (compiled, None)):  # Dynamo skips a function that is watched.
        check(mesh, linear, [(x, WHOLE), (weight, Shard(0)), (bias, Shard(0))], Shard(2), quiet=quiet)
    check(mesh, gemm.linear, [(x, Shard(2)), (weight, Shard(1))], Partial())
    check(mesh, gemm.linear, [(x, Shard(0)), (weight, WHOLE)], Shard(0))  # Three rows, on two ranks.
    check(mesh, gemm.linear, [(x, WHOLE), (weight, WHOLE)], WHOLE)
    check(mesh, lambda x, w: norm.rms_norm(x, 256, w), [(x, Shard(1)), (new(256), WHOLE)], Shard(1))
    check(mesh, lambda x: reduction.softmax(x, 1), [(x, Shard(2))], Shard(2))
    check(mesh, lambda x: reduction.softmax(x, 1), [(x, Shard(1))], Shard(0), quiet=False)
    check(mesh, lambda x: reduction.amax(x, 0), [(x, Shard(2))], Shard(1), gradients=False)
    check(mesh, elementwise.swiglu, [(x, Shard(2)), (x + 1, Shard(2))], Shard(2))
    check(mesh, elementwise.add, [(x, Shard(1)), (new(256), WHOLE)], Shard(1), gradients=False)
    check(
        mesh,
        lambda x: sampling.sample_from_logits(x, temperature=0),
        [(x, Shard(1))],
        Shard(1),
        gradients=False,
    )
    q, k, v = new(3, 48, 4, 64), new(3, 48, 2, 64), new(3, 48, 2, 64)
    check(mesh, attention.dense_attention, [(q, Shard(2)), (k, Shard(2)), (v, WHOLE)], Shard(2))

    slots, cache = torch.tensor([5, 0, 2], device=x.device), new(2, 4, 2, 64)
    plain = [k[:, 0], v[:, 0], cache.clone(), cache.clone(), slots]
    where = [Shard(1), Shard(1), Shard(2), Shard(0), WHOLE]
    sharded = [
        distribute_tensor(tensor.clone(), mesh, [one]) for tensor, one in zip(plain, where, strict=True)
    ]
    with torch.no_grad():
        for inputs in (plain, sharded):
            attention.write_kv_cache(*inputs)
    assert all(torch.equal(one.full_tensor(), other) for one, other in zip(sharded, plain, strict=True))
    with pytest.raises(TypeError, match="weight must be a DTensor"):
        gemm.linear(distribute_tensor(x, mesh, [WHOLE]), weight)


def tensor_parallel(model, mesh):
    plan = dict.fromkeys(
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"),
        ColwiseParallel(),
    )
    for layer in model.model.layers:
        parallelize_module(
            layer, mesh, plan | dict.fromkeys(("self_attn.o_proj", "mlp.down_proj"), RowwiseParallel())
        )


def fsdp(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)


def check_model(mesh, parallelise):
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config = AutoConfig.for_model("qwen2", num_attention_heads=4, num_key_value_heads=2, **sizes)
    plain = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(sys.argv[1])
    model, ids = copy.deepcopy(plain), torch.randint(512, (3, 48)).to(sys.argv[1])
    patch(model)
    parallelise(model, mesh)
    for one in (plain, model):
        one(ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)
    with torch.no_grad():
        assert_close(model(ids).logits, plain(ids).logits)


def check_sharded_loss(mesh):
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    config = AutoConfig.for_model("llama", num_attention_heads=4, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(sys.argv[1])
    ids = torch.randint(512, (3, 48)).to(sys.argv[1])
    patch(model)
    expected = model(ids, labels=ids).loss
    parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Shard(-1), use_local_output=False))
    with loss_parallel():
        assert_close(model(ids, labels=ids).loss, expected)


if __name__ == "__main__":
    capture.report_to_the_test()
    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo" if sys.argv[1] == "cpu" else "nccl")
    everyone = init_device_mesh(sys.argv[1], (torch.distributed.get_world_size(),))
    check_ops(everyone)
    check_model(everyone, tensor_parallel)
    check_model(everyone, fsdp)
    check_sharded_loss(everyone)
    torch.distributed.destroy_process_group()
    print("all passed")
