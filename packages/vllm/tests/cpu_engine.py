"""Makes vLLM's CUDA wheel run its GPU model runner on CPU tensors, with the plugin. Import it before vLLM.

Triton interprets vLLM's own kernels, and the ops run their references. The platform is vLLM's CPU one, marked
as out of tree, so that layers take their plain torch paths and not the C++ kernels that this wheel lacks.
"""

# ruff: noqa: E402

import os
from contextlib import nullcontext

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}

import torch
from vllm.platforms import PlatformEnum
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum


def _configure(config):
    config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
    config.scheduler_config.async_scheduling = False


_COMMUNICATOR = "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
CpuPlatform._enum = PlatformEnum.OOT
CpuPlatform.check_and_update_config = staticmethod(_configure)
CpuPlatform.import_kernels = staticmethod(lambda: None)
CpuPlatform.get_attn_backend_cls = staticmethod(lambda *_, **__: AttentionBackendEnum.TRITON_ATTN.get_path())
CpuPlatform.get_device_communicator_cls = staticmethod(lambda: _COMMUNICATOR)
torch.ops._C.init_cpu_memory_env = lambda nodes: None

from vllm.model_executor.models import registry
from vllm.v1.worker.cpu_worker import CPUWorker

CPUWorker._maybe_get_memory_pool_context = lambda self, tag: nullcontext()
CPUWorker.count_fused_layers = lambda self: sum(
    getattr(module, "fused", None) is not None for module in self.get_model().modules()
)
CPUWorker.count_fused_mlps = lambda self: sum(
    isinstance(module.forward, qwen3_5.Forward) for module in self.get_model().modules()
)
CPUWorker.count_recurrent_parts = lambda self: tuple(
    sum(isinstance(module, kind) for module in self.get_model().modules())
    for kind in (recurrent.TileopsRecurrent, recurrent.TileopsNorm)
)
registry._run_in_subprocess = lambda function: function()

# What vLLM's own kernels and quantization methods ask of the GPU.
from vllm import _cpu_ops
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, fp8
from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend


def _gather_latents(src_cache, dst, block_table, cu_seq_lens, seq_starts, **_):
    places = {"block_table": block_table, "starts": seq_starts, "cu_seq_lens": cu_seq_lens}
    _cpu_ops.gather_mla_context_cache_cpu(src_cache=src_cache, dst=dst, **places)


def _every_expert(self, layer, x, router_logits, **_):
    """vLLM's own experts, for a model in which each token takes them all."""
    assert layer.top_k == len(layer.w2_weight)
    gate, up = torch.einsum("th,eih->tei", x, layer.w13_weight).chunk(2, -1)
    weighted = torch.nn.functional.silu(gate) * up * router_logits.softmax(-1).to(x.dtype)[..., None]
    return torch.einsum("tei,ehi->th", weighted, layer.w2_weight)


UnquantizedFusedMoEMethod.is_monolithic = True
UnquantizedFusedMoEMethod.apply_monolithic = _every_expert
torch.ops._C.static_scaled_fp8_quant = lambda out, x, scale, *_: out.copy_((x / scale).clamp(-448, 448))
FixFunctionalizationPass.__call__ = lambda self, graph: None
mla_attention.get_mla_prefill_backend = lambda config: CPUSDPAMLAPrefillBackend
mla_attention.ops.gather_and_maybe_dequant_cache = _gather_latents
torch.cuda.get_device_capability = lambda device=None: (9, 0)
fp8.cutlass_fp8_supported = lambda: True
fp8.select_fp8_moe_backend = lambda **_: (None, None)
auto_gptq.verify_marlin_supported = auto_awq.verify_marlin_supported = lambda **_: None
auto_awq.AutoAWQLinearMethod = auto_awq.AutoAWQMarlinLinearMethod

from tileops import attention, linear_attention, mamba
from tileops.core import stated_facts
from tileops.vllm import qwen3_5, recurrent, support

support.gpu = lambda: stated_facts(90)
support.DTYPES += (torch.float32,)


def _take_float32(kind):
    """Have an op of 16 bits run its reference if its first input is in float32."""
    call = kind.__call__

    def __call__(self, *inputs):
        return self.reference(*inputs) if inputs[0].dtype == torch.float32 else call(self, *inputs)

    kind.__call__ = __call__


_take_float32(attention.GQAPagedOutFwdOp)
_take_float32(attention.PagedKVCacheWriteFwdOp)
_take_float32(attention.MLAPagedOutFwdOp)
_take_float32(attention.MLAKVCacheWriteFwdOp)
_take_float32(linear_attention.GDNFwdOp)
_take_float32(linear_attention.KDAFwdOp)
_take_float32(mamba.Mamba2FwdOp)
