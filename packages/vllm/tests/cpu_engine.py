"""Makes vLLM's CUDA wheel run its GPU model runner on CPU tensors, with the plugin. Import it before vLLM.

Triton interprets vLLM's own kernels, and the ops run their references. The platform is vLLM's CPU one, marked
as out of tree, so that layers take their plain torch paths and not the C++ kernels that this wheel lacks.
"""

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

from vllm.v1.worker.cpu_worker import CPUWorker  # noqa: E402, I001
from vllm.model_executor.models import registry  # noqa: E402

CPUWorker._maybe_get_memory_pool_context = lambda self, tag: nullcontext()
CPUWorker.count_fused_layers = lambda self: sum(
    getattr(module, "fused", None) is not None for module in self.get_model().modules()
)
registry._run_in_subprocess = lambda function: function()

# What vLLM's own kernels and quantization methods ask of the GPU.
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, fp8  # noqa: E402

torch.cuda.get_device_capability = lambda device=None: (9, 0)
fp8.cutlass_fp8_supported = lambda: True
fp8.select_fp8_moe_backend = lambda **_: (None, None)
auto_gptq.verify_marlin_supported = auto_awq.verify_marlin_supported = lambda **_: None
auto_awq.AutoAWQLinearMethod = auto_awq.AutoAWQMarlinLinearMethod

from tileops import attention, gemm  # noqa: E402
from tileops.core import stated_facts  # noqa: E402
from tileops.vllm import support  # noqa: E402

support.gpu = lambda: stated_facts(90)
support.DTYPES += (torch.float32,)


def _take_float32(kind, at=0):
    """Have an op of 16 bits run its reference if the input at this place is in float32."""
    call = kind.__call__

    def __call__(self, *inputs):
        return self.reference(*inputs) if inputs[at].dtype == torch.float32 else call(self, *inputs)

    kind.__call__ = __call__


_take_float32(attention.GQAPagedOutFwdOp)
_take_float32(attention.PagedKVCacheWriteFwdOp)
_take_float32(gemm.GemmW4A16FwdOp)
_take_float32(gemm.RepackInt4FwdOp, 1)
