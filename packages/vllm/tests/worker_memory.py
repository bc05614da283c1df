"""An extension of vLLM's worker. Unlike ``nvidia-smi``, it does not count other processes on the GPU."""

import torch


class WorkerMemory:
    def reserved_mib(self):
        return [torch.cuda.memory_reserved() / 2**20]
