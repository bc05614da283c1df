"""What each rank checks: that a sharded training step runs the fused ops, and gives the right gradients."""

import copy
import sys
from unittest import mock

import peft
import torch
from on_ranks import assert_close
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from tileops.core import Op
from tileops.records import capture
from tileops.transformers import patch, unpatch

DEVICE, FOLDER = sys.argv[1:]
SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
# Each token takes every expert, so that the router has no close call.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}


def new_model(model_type, **settings):
    config = AutoConfig.for_model(model_type, **SIZES, **HEADS, **settings)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(DEVICE)


def ops_of(step):
    with mock.patch.object(Op, "__call__", autospec=True, side_effect=Op.__call__) as called:
        step()
    return {call.args[0].spec.name for call in called.call_args_list}


def check_step(whole, sharded, ops, rows=slice(None)):
    """``rows`` are this rank's part of the batch."""
    ids = torch.randint(512, (4, 48)).to(DEVICE)
    whole.float()(ids, labels=ids).loss.backward()
    found = ops_of(lambda: sharded.train()(ids[rows], labels=ids[rows], skip_logits=True).loss.backward())
    assert found >= ops, found
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if isinstance(ours.grad, DTensor):  # torch cannot gather the interleaved shards of gate and up.
            expected = distribute_tensor(theirs.grad, ours.device_mesh, ours.placements, src_data_rank=None)
            assert_close(ours.grad.redistribute(placements=ours.placements).to_local(), expected.to_local())
        elif ours.grad is not None:
            assert_close(ours.grad, theirs.grad)


def check_fsdp(mesh, whole, ops):
    sharded = copy.deepcopy(whole)
    patch(sharded)
    for module in (*sharded.get_decoder().layers, sharded):
        fully_shard(module, mesh=mesh)
    rows = slice(mesh.get_rank(), None, mesh.size())
    check_step(whole, sharded, {"LinearCrossEntropyFwdOp", *ops}, rows)


def check_plan(mesh, by_expert):
    """transformers' plans split heads and each expert's columns, or else share out the experts."""
    whole = new_model("qwen3_moe", **EXPERTS, attention_bias=True)
    whole.save_pretrained(FOLDER)
    torch.distributed.barrier()
    settings = DistributedConfig(tp_size=mesh.size(), enable_expert_parallel=by_expert)
    sharded = AutoModelForCausalLM.from_pretrained(FOLDER, distributed_config=settings).to(DEVICE)
    patch(sharded)
    assert mesh.size() == 1 or any(isinstance(weight, DTensor) for weight in sharded.parameters())
    check_step(whole, sharded, {"MoEExpertsFwdOp", "LinearFwdOp"})
    ids = torch.randint(512, (2, 20)).to(DEVICE)
    with torch.no_grad():
        assert_close(sharded.eval()(ids).logits, whole(ids).logits)
    unpatch(sharded)
    assert not ops_of(lambda: sharded(ids))


if __name__ == "__main__":
    capture.report_to_the_test()
    torch.manual_seed(0)
    torch.distributed.init_process_group("gloo" if DEVICE == "cpu" else "nccl")
    everyone = init_device_mesh(DEVICE, (torch.distributed.get_world_size(),))
    check_fsdp(everyone, new_model("qwen3", tie_word_embeddings=True), ())
    check_fsdp(everyone, new_model("qwen3_moe", **EXPERTS), {"MoEExpertsFwdOp"})
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(new_model("qwen3"), adapters, autocast_adapter_dtype=False)
    check_fsdp(everyone, adapted, {"ScaledLinearFwdOp"})
    check_plan(everyone, by_expert=False)
    check_plan(everyone, by_expert=True)
    torch.distributed.destroy_process_group()
    print("all passed")
